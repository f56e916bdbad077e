"""Making engines."""

from collections.abc import Mapping
from typing import Any

import sqlalchemy
from sqlalchemy import Connection, Engine, NullPool, PoolProxiedConnection, PoolResetState, event
from sqlalchemy.dialects import registry
from sqlalchemy.engine import ExceptionContext
from sqlalchemy.ext import asyncio

from agensgraph_pool import AsyncConnectionPool, ConnectionPool, Deadline
from agensgraph_pool.errors import DeadlineExceeded
from agensgraph_pool.scope import Scope

from ._blocks import offer_connection, watch_sessions
from ._borrowing import CHECKOUT, BorrowingDialect, asked
from ._checkout import Checkout
from ._options import BorrowOptions
from .sqlalchemy_hooks import OptionEngine

registry.register(
    "postgresql.agensgraph_pool", BorrowingDialect.__module__, BorrowingDialect.__name__
)
_URL = "postgresql+agensgraph_pool://"

_INSTEAD = {
    "pool_size": "give the pool min_size=",
    "max_overflow": "give the pool max_size=, the sum of pool_size and max_overflow",
    "pool_timeout": "give the pool timeout=, or the engine deadline=",
    "pool_pre_ping": "the pool's check_connections= does it, and is on by default",
    "pool_recycle": "give the pool max_lifetime=",
    "pool_use_lifo": "the pool always lends the connection that came back last",
    "pool_reset_on_return": "the pool always rolls back and resets; its reset= hook can do more",
    "poolclass": "choose the pool's class, such as NullConnectionPool",
    "connect_args": "give the pool kwargs=",
    "client_encoding": "give the pool kwargs={'client_encoding': ...}",
    "creator": "give the pool a function as its conninfo",
    "async_creator": "give the pool a function as its conninfo",
}


def create_engine(
    pool: ConnectionPool,
    *,
    deadline: float | str | None = None,
    graph: str | None = None,
    settings: Mapping[str, object] | None = None,
    **options: Any,
) -> Engine:
    """An engine whose every connection is a borrow. `options` are SQLAlchemy's own."""
    if not isinstance(pool, ConnectionPool):
        raise _wrong_pool(pool, "create_engine", "a ConnectionPool", "create_async_engine")
    plain = sqlalchemy.create_engine(_URL, **_arguments(pool, options))
    return _borrowing(plain, BorrowOptions(deadline, graph, settings))


def create_async_engine(
    pool: AsyncConnectionPool,
    *,
    deadline: float | str | None = None,
    graph: str | None = None,
    settings: Mapping[str, object] | None = None,
    **options: Any,
) -> asyncio.AsyncEngine:
    """The same as `create_engine()`, for an async pool."""
    if not isinstance(pool, AsyncConnectionPool):
        raise _wrong_pool(pool, "create_async_engine", "an AsyncConnectionPool", "create_engine")
    plain = asyncio.create_async_engine(_URL, **_arguments(pool, options))
    return asyncio.AsyncEngine(
        _borrowing(plain.sync_engine, BorrowOptions(deadline, graph, settings))
    )


def _wrong_pool(given: object, function: str, wanted: str, other: str) -> TypeError:
    return TypeError(
        f"{function}() takes {wanted} of agensgraph_pool, got {type(given).__name__}. "
        f"A connection string goes to the pool, and the other kind of pool to {other}()"
    )


def _arguments(pool: object, options: dict[str, Any]) -> dict[str, Any]:
    if refused := [f"{name}= ({_INSTEAD[name]})" for name in options if name in _INSTEAD]:
        raise TypeError(f"the engine has no pool of its own, so leave out {'; '.join(refused)}")
    ours = {"lender": pool, "poolclass": NullPool, "pool_reset_on_return": None}
    return {"hide_parameters": True} | options | ours


def _borrowing(plain: Engine, options: BorrowOptions) -> Engine:
    if callable(options.graph) or callable(options.settings):
        raise TypeError(
            "an engine's graph= and settings= are fixed. To choose them for each request, give the "
            "function to `pool_lifespan` or `PoolMiddleware`: the engine inherits its answer"
        )
    # Bad values are refused where they are given.
    Deadline(options.deadline)  # type: ignore[arg-type]
    Scope().assign(None, options.graph, options.settings)
    event.listen(plain, "reset", _end_transaction)
    event.listen(plain, "handle_error", _keep_after_deadline)
    watch_sessions()
    given = zip(("deadline", "graph", "settings"), options, strict=True)
    return _BorrowingEngine(plain, {name: value for name, value in given if value is not None})


class _BorrowingEngine(OptionEngine):
    """Borrows with its own execution options, so that they cover the wait too."""

    def execution_options(self, **options: Any) -> "_BorrowingEngine":
        if "settings" in options:
            inherited = self.get_execution_options().get("settings") or {}
            options["settings"] = {**inherited, **(options["settings"] or {})}
        return _BorrowingEngine(self, options)

    def connect(self) -> Connection:
        connection = super().connect()
        offer_connection(connection)
        return connection

    def raw_connection(self) -> PoolProxiedConnection:
        checkout = Checkout(self.get_execution_options())
        token = asked.set(checkout)
        try:
            connection = self.pool.connect()
        finally:
            asked.reset(token)
        connection.info[CHECKOUT] = checkout
        return connection


def _end_transaction(dbapi_connection: Any, record: Any, state: PoolResetState) -> None:
    if record is not None and record.fairy_ref and record.fairy_ref() is None:
        # The garbage collector may have interrupted the pool itself, so a return could deadlock.
        # The pool reclaims a handle that nothing refers to.
        record.dbapi_connection = None
    elif not (state.transaction_was_reset or dbapi_connection.closed):
        dbapi_connection.rollback()


def _keep_after_deadline(context: ExceptionContext) -> None:
    """SQLAlchemy takes any TimeoutError for a lost connection, and would close a good one."""
    connection = context.connection
    late = isinstance(context.original_exception, DeadlineExceeded)
    if late and connection and not connection.invalidated:
        context.is_disconnect = connection.connection.closed
