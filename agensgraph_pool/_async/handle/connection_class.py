"""`connection_class=`: a user's class, joined with the pool's handle."""

from collections.abc import Callable
from functools import lru_cache, wraps
from typing import Any

from ..._runtime import tasks as runtime
from .connection import AsyncConnection


@lru_cache(maxsize=16)
def handle_class(theirs: Any) -> type[AsyncConnection]:
    """The user's overrides come first, then ours, then psycopg's."""
    if issubclass(AsyncConnection, theirs):
        return AsyncConnection
    if issubclass(theirs, AsyncConnection):
        return theirs  # type: ignore[no-any-return]
    members = {"__module__": theirs.__module__}
    if callable(their_deadline := getattr(theirs, "deadline", None)):
        # Their method of this name stays, and an adapter can still replace the budget.
        set_deadline = vars(AsyncConnection)["deadline"].fset
        members["deadline"] = property(their_deadline.__get__, set_deadline)
    if hasattr(theirs, "label_table"):
        members |= {"graph": _graph, "use_graph": _use_graph}
    if hasattr(theirs, "pipeline_query"):
        members["pipeline_query"] = _settling_first(theirs.pipeline_query)
    return type(theirs.__name__, (theirs, AsyncConnection), members)


def _settling_first(method: Any) -> Any:
    """For a method that asks libpq for the status, which is "busy" until a reset has been read."""

    @wraps(method)
    async def settled(conn: AsyncConnection, *args: Any, **kwargs: Any) -> Any:
        async with conn.lock.pinned():
            return await method(conn, *args, **kwargs)

    return settled


# The official driver's bulk loads and schema helpers go to the graph of its label table, so that
# table has to change with the borrow's graph.


class _AsyncDriverConnection(AsyncConnection):
    """For type checkers: what is used of the official driver's class."""

    label_table: Any
    refresh_labels: Callable[[], runtime.Outcome[None]]


async def _graph(conn: _AsyncDriverConnection, name: str | None) -> None:
    """Unlike the driver's own, it outlasts a rollback and works behind a pooler."""
    await AsyncConnection.graph(conn, name)
    conn.label_table.invalidate()
    was_idle = conn.idle
    await conn.refresh_labels()
    if was_idle and not conn.borrow.transaction.depth:
        # The borrower can then still choose how its transaction begins.
        await AsyncConnection.rollback(conn)


def _use_graph(conn: _AsyncDriverConnection, name: str | None) -> None:
    AsyncConnection.use_graph(conn, name)
    conn.label_table.invalidate()
