# Generated from _async/handle/connection_class.py by `make sync`. Edit that file, not this one.
"""`connection_class=`: a user's class, joined with the pool's handle."""

from collections.abc import Callable
from functools import lru_cache, wraps
from typing import Any

from ..._runtime import threads as runtime
from .connection import Connection


@lru_cache(maxsize=16)
def handle_class(theirs: Any) -> type[Connection]:
    """The user's overrides come first, then ours, then psycopg's."""
    if issubclass(Connection, theirs):
        return Connection
    if issubclass(theirs, Connection):
        return theirs  # type: ignore[no-any-return]
    members = {"__module__": theirs.__module__}
    if callable(their_deadline := getattr(theirs, "deadline", None)):
        # Their method of this name stays, and an adapter can still replace the budget.
        set_deadline = vars(Connection)["deadline"].fset
        members["deadline"] = property(their_deadline.__get__, set_deadline)
    if hasattr(theirs, "label_table"):
        members |= {"graph": _graph, "use_graph": _use_graph}
    if hasattr(theirs, "pipeline_query"):
        members["pipeline_query"] = _settling_first(theirs.pipeline_query)
    return type(theirs.__name__, (theirs, Connection), members)


def _settling_first(method: Any) -> Any:
    """For a method that asks libpq for the status, which is "busy" until a reset has been read."""

    @wraps(method)
    def settled(conn: Connection, *args: Any, **kwargs: Any) -> Any:
        with conn.lock.pinned():
            return method(conn, *args, **kwargs)

    return settled


# The official driver's bulk loads and schema helpers go to the graph of its label table, so that
# table has to change with the borrow's graph.


class _DriverConnection(Connection):
    """For type checkers: what is used of the official driver's class."""

    label_table: Any
    refresh_labels: Callable[[], runtime.Outcome[None]]


def _graph(conn: _DriverConnection, name: str | None) -> None:
    """Unlike the driver's own, it outlasts a rollback and works behind a pooler."""
    Connection.graph(conn, name)
    conn.label_table.invalidate()
    was_idle = conn.idle
    conn.refresh_labels()
    if was_idle and not conn.borrow.transaction.depth:
        # The borrower can then still choose how its transaction begins.
        Connection.rollback(conn)


def _use_graph(conn: _DriverConnection, name: str | None) -> None:
    Connection.use_graph(conn, name)
    conn.label_table.invalidate()
