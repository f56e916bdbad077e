"""One checkout of an engine: the borrow that it asks for, and later changes to it."""

from collections.abc import Mapping
from contextvars import ContextVar
from time import monotonic
from typing import Any

from greenlet import getcurrent  # type: ignore[import-untyped]
from sqlalchemy import Connection, Engine, PoolProxiedConnection, exc

from agensgraph_pool import Deadline
from agensgraph_pool.pool import calling_line
from agensgraph_pool.scope import current_scope

from ._work import ConnectionWork
from .sqlalchemy_hooks import OptionEngine

CHECKOUT = "agensgraph_checkout"
"""In a connection's `info`: its `Checkout`."""

asked: ContextVar["Checkout"] = ContextVar("asked")
"""SQLAlchemy passes nothing from an engine through its pool to the dialect that connects."""

_PLUMBING = ("sqlalchemy.", "sqlmodel.", "agensgraph_sqlalchemy.", "contextlib")


class Checkout:
    """`options` are the execution options in force. The borrow inherits what they do not give."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self.options, self._began, self._scope = options, monotonic(), current_scope()
        self._holder = None if self._scope and self._scope.name else _calling_line()

    def borrow(self, pool: Any) -> Any:
        get, holder = self.options.get, self._holder
        return pool.getconn(
            None, get("deadline"), get("graph"), settings=get("settings"), holder=holder
        )

    def change(self, conn: Any, options: Mapping[str, Any]) -> None:
        """Seconds count from when the connection was asked for, even if they are set after it."""
        held, deadline, graph = self.options.get, options.get("deadline"), options.get("graph")
        if deadline != held("deadline"):
            if not isinstance(deadline, Deadline | None):
                (deadline := Deadline(deadline)).extend(self._began - monotonic())
            conn.deadline = deadline or (self._scope.deadline if self._scope else Deadline(None))
        if options.get("settings") != held("settings"):
            conn.settings = options.get("settings") or {}
        if graph != held("graph"):
            if graph is None:
                raise exc.ArgumentError("a connection that has named a graph must name the next")
            conn.use_graph(graph)
        self.options = options


def _calling_line() -> object:
    """An async engine runs in a greenlet, and the application in its parent."""
    if line := calling_line(_PLUMBING):
        return line
    awaiter = getcurrent().parent
    return calling_line(_PLUMBING, awaiter.gr_frame) if awaiter else None


class BorrowingEngine(Engine):
    """Borrows with its own execution options, so that they cover the wait too."""

    dialect: Any

    def execution_options(self, **options: Any) -> OptionEngine:
        return _Copy(self, options)

    def update_execution_options(self, **options: Any) -> None:
        deadline, graph, settings = map(options.get, ("deadline", "graph", "settings"))
        # Bad values are refused where they are given. A block borrows nothing until it is entered.
        self.dialect.lender.connection(None, deadline, graph, settings=settings)
        if "settings" in options:
            inherited = self.get_execution_options().get("settings") or {}
            options["settings"] = {**inherited, **(settings or {})}
        super().update_execution_options(**options)

    def connect(self) -> Connection:
        connection = super().connect()
        if scope := current_scope():
            scope.enlist(connection, ConnectionWork)
        return connection

    def raw_connection(self) -> PoolProxiedConnection:
        token = asked.set(checkout := Checkout(self.get_execution_options()))
        try:
            connection = self.pool.connect()
        finally:
            asked.reset(token)
        connection.info[CHECKOUT] = checkout
        return connection


class _Copy(BorrowingEngine, OptionEngine):
    pass
