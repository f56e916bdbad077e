"""An engine and its dialect, for which connecting is a borrow and closing is a return."""

import weakref
from collections.abc import Mapping
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from time import monotonic
from typing import Any, cast

from greenlet import getcurrent  # type: ignore[import-untyped]
from psycopg.pq import TransactionStatus
from psycopg.rows import tuple_row
from psycopg.types.json import set_json_dumps, set_json_loads
from psycopg.types.string import TextLoader
from sqlalchemy import URL, Connection, Engine, NullPool, PoolProxiedConnection, event, exc
from sqlalchemy.dialects.postgresql.psycopg import PGDialectAsync_psycopg
from sqlalchemy.engine import ExceptionContext
from sqlalchemy.engine.interfaces import DBAPIConnection
from sqlalchemy.util import asbool

from agensgraph_pool import AsyncConnectionPool, ConnectionPool, Deadline
from agensgraph_pool.errors import DeadlineExceeded, GraphNotFound, ReleasedConnection, TenantError
from agensgraph_pool.pool import calling_line
from agensgraph_pool.request import AnyConnection
from agensgraph_pool.scope import current_scope

from ._dialect import BORROW_OPTIONS, Dialect, conn_of, wrapping_errors
from ._url import make_pool
from ._work import OF_SESSION, ConnectionWork, watch_sessions
from .sqlalchemy_internals import OptionEngine, as_dbapi

_getconn_arguments: ContextVar[dict[str, Any]] = ContextVar("getconn_arguments")
"""SQLAlchemy passes nothing from an engine through its pool to the dialect that connects."""

_CHECKOUT = "agensgraph_checkout"
"""In a connection's `info`: its borrow's execution options, and when that was asked for."""
_PLUMBING = ("sqlalchemy.", "sqlmodel.", "agensgraph_sqlalchemy.", "contextlib")
_OF_POOL = ("pool_", "poolclass", "max_overflow", "connect_args", "creator")
_GRAPH_IS_DUE = """SELECT pg_catalog.to_regnamespace(pg_catalog.quote_ident(%s)) IS NOT NULL
    OR pg_catalog.current_setting('graph_path', true) IS DISTINCT FROM ''"""
"""Whether a graph exists, or else Cypher would reach the one that is the server's default."""


class _BorrowingEngine(Engine):
    """Borrows with its own execution options, so that they cover the wait too."""

    dialect: "BorrowingDialect"

    def execution_options(self, **options: Any) -> OptionEngine:
        return _OptionEngine(self, options)

    def update_execution_options(self, **options: Any) -> None:
        # This refuses a bad value where it is given, and borrows nothing until it is entered.
        self.dialect.lender.connection(**{name: options.get(name) for name in BORROW_OPTIONS})
        if "settings" in options:
            inherited = self.get_execution_options().get("settings") or {}
            options["settings"] = {**inherited, **(options["settings"] or {})}
        super().update_execution_options(**options)

    def connect(self) -> Connection:
        connection = super().connect()
        if scope := current_scope():
            scope.enlist(connection, ConnectionWork)
        return connection

    def raw_connection(self) -> PoolProxiedConnection:
        options, asked_at = self.get_execution_options(), monotonic()
        arguments = {name: options[name] for name in options if name in BORROW_OPTIONS}
        if not ((scope := current_scope()) and scope.name):
            holder = calling_line(_PLUMBING)
            if not holder and (awaiter := getcurrent().parent):  # As for an async engine.
                holder = calling_line(_PLUMBING, awaiter.gr_frame)
            arguments["holder"] = holder
        token = _getconn_arguments.set(arguments)
        try:
            connection = self.pool.connect()
        finally:
            _getconn_arguments.reset(token)
        connection.info[_CHECKOUT] = options, asked_at
        return connection


class _OptionEngine(_BorrowingEngine, OptionEngine):  # type: ignore[misc]
    pass


class _Borrows(NullPool):
    """SQLAlchemy's pool, which keeps nothing."""

    _dialect: "BorrowingDialect"

    def __init__(self, creator: object, dialect: "BorrowingDialect", **options: Any) -> None:
        options["reset_on_return"] = None  # _end_transaction() does it.
        # SQLAlchemy's `creator` would ask the do_connect listeners at every checkout.
        super().__init__(dialect.borrow, dialect=dialect, **options)

    def dispose(self) -> None:
        if (dialect := self._dialect).owns_pool:
            dialect.finish(dialect.lender.close())
            dialect.lender.open_lazily()


class BorrowingDialect(Dialect):
    supports_statement_cache = True
    lender: ConnectionPool | AsyncConnectionPool
    _awaits_graph = False

    def __init__(
        self,
        # SQLAlchemy hands a dialect the arguments of create_engine() that it names here.
        pool: ConnectionPool | AsyncConnectionPool | None = None,
        deadline: object = None,
        graph: object = None,
        settings: object = None,
        hide_parameters: bool | str = True,
        connect_args: Mapping[str, Any] | None = None,
        creator: object = None,
        poolclass: object = None,
        pool_size: object = None,
        max_overflow: object = None,
        pool_timeout: object = None,
        pool_recycle: object = None,
        pool_pre_ping: object = None,
        pool_use_lifo: object = None,
        pool_reset_on_return: object = None,
        **options: Any,
    ) -> None:
        given = {name: it for name, it in locals().items() if it is not None}
        super().__init__(**options)
        self._given = {name: given[name] for name in given if name.startswith(_OF_POOL)}
        self.fixed = {name: given[name] for name in BORROW_OPTIONS & given.keys()}
        self.lender, self.owns_pool = pool, pool is None  # type: ignore[assignment]
        self.hides_parameters = asbool(hide_parameters)
        self._dumps, self._loads = options.get("json_serializer"), options.get("json_deserializer")
        self._native_inet = options.get("native_inet_types")

    # Making the engine.

    @classmethod
    def get_async_dialect_cls(cls, url: URL) -> type["AsyncBorrowingDialect"]:
        return AsyncBorrowingDialect

    @classmethod
    def get_pool_class(cls, url: URL) -> type[_Borrows]:
        return _Borrows

    def create_connect_args(self, url: URL) -> Any:
        if self.owns_pool:
            _, params = super().create_connect_args(url)  # type: ignore[no-untyped-call]
            del params["context"]  # Each borrow is given the engine's adapters.
            params |= self._given.get("connect_args", {})
            pool = self.lender = make_pool(params, self._given, self.is_async)
            pool.kwargs = partial(_ask_listeners, weakref.proxy(self), params)
            pool.open_lazily()
            self._awaits_graph = pool.graph is not None
        elif not isinstance(self.lender, AsyncConnectionPool if self.is_async else ConnectionPool):
            raise TypeError(
                "create_engine() takes a ConnectionPool of agensgraph_pool, and "
                f"create_async_engine() an AsyncConnectionPool, got {type(self.lender).__name__}. "
                "A URL goes to SQLAlchemy's own functions of those names"
            )
        elif self._given:
            names = "=, ".join(self._given)
            raise TypeError(f"the engine is given its pool, whose own options replace {names}=")
        return (), {}

    @classmethod
    def engine_created(cls, engine: Engine) -> None:
        """create_engine() has no argument for the engine's class."""
        if type(dialect := engine.dialect) is cls:  # The sync class hears of an async engine too.
            engine.__class__, engine.hide_parameters = _BorrowingEngine, dialect.hides_parameters
            engine.update_execution_options(**dialect.fixed | {**engine.get_execution_options()})
            event.listen(engine, "reset", _end_transaction)
            event.listen(engine, "handle_error", _keep_after_deadline)
            watch_sessions()

    # A borrow.

    def borrow(self) -> DBAPIConnection:
        arguments, is_first = _getconn_arguments.get({}), self.server_version_info is None
        if is_first and self.owns_pool and not (current_scope() or "deadline" in arguments):
            # A script learns at once that the database is down, where a borrow would wait for it.
            with suppress(GraphNotFound):
                self.finish(self.lender.open(timeout=self.lender.options.wait_limit))
        conn: AnyConnection = self.finish(self.lender.getconn(**arguments))
        # SQLAlchemy counts on these, whatever the pool's other borrowers prefer.
        conn.managed, conn.row_factory = True, tuple_row
        if conn.autocommit:
            self.finish(conn.set_autocommit(False))
        if self._dumps:
            set_json_dumps(self._dumps, conn)
        if self._loads:
            set_json_loads(self._loads, conn)
        if self._native_inet is False:
            conn.adapters.register_loader("inet", TextLoader)
            conn.adapters.register_loader("cidr", TextLoader)
        return as_dbapi(self, conn)

    def do_commit(self, dbapi_connection: PoolProxiedConnection) -> None:
        try:
            if not _ends_with_reset(dbapi_connection, commit=True):
                dbapi_connection.commit()
        except TenantError:
            dbapi_connection.rollback()  # SQLAlchemy takes a failed commit to have done so.
            raise

    def do_rollback(self, dbapi_connection: PoolProxiedConnection) -> None:
        if not _ends_with_reset(dbapi_connection, commit=False):
            dbapi_connection.rollback()

    def do_close(self, dbapi_connection: DBAPIConnection) -> None:
        with suppress(ReleasedConnection):  # Under close_returns, closing it has returned it.
            self.finish(self.lender.putconn(self.get_driver_connection(dbapi_connection)))

    def do_terminate(self, dbapi_connection: DBAPIConnection) -> None:
        dbapi_connection.close()
        self.do_close(dbapi_connection)

    def set_connection_execution_options(
        self, connection: Connection, opts: Mapping[str, Any]
    ) -> None:
        super().set_connection_execution_options(connection, opts)
        with wrapping_errors():
            self.before_statement(connection, connection.get_execution_options())

    def before_statement(self, connection: Connection, options: Mapping[str, Any]) -> None:
        """A connection that was lost has borrowed again by now, with its engine's options."""
        conn = conn_of(connection)
        # The connection on which SQLAlchemy reads the server's version has no options.
        if options and (checkout := connection.info[_CHECKOUT])[0] is not options:
            _change_borrow(conn, options, *checkout)
            connection.info[_CHECKOUT] = options, checkout[1]
        if (self._awaits_graph and not current_scope()) or conn.graph_name == "":
            self._look_for_graph(conn)

    def _look_for_graph(self, conn: AnyConnection) -> None:
        """Until the URL's graph exists a statement has none, so that a migration can create it."""
        if not conn.graph_name and conn.info.transaction_status != TransactionStatus.INERROR:
            conn.borrow.use_graph("")
            if self.finish(conn.execute_query(_GRAPH_IS_DUE, [self.lender.graph]))[0][0]:
                conn.borrow.use_graph(None)
                self._awaits_graph = False


class AsyncBorrowingDialect(BorrowingDialect, PGDialectAsync_psycopg):
    supports_statement_cache = True


def _ends_with_reset(proxy: PoolProxiedConnection, commit: bool) -> bool:
    """End a session's read and return its backend, in one write to the socket in place of two."""
    conn = cast(AnyConnection, proxy.driver_connection)
    if OF_SESSION not in (proxy.record_info or ()) or conn.idle:
        return False
    if commit:
        conn.borrow.check_commit()
    if has_ended := conn.try_detach(commit=commit):
        conn.borrow.transaction.autocommit = False  # In case it is used again after all.
    return has_ended


def _change_borrow(
    conn: AnyConnection, options: Mapping[str, Any], held: Mapping[str, Any], asked_at: float
) -> None:
    """Seconds count from when the connection was asked for, even if they are set after that."""
    if (deadline := options.get("deadline")) != held.get("deadline"):
        if not isinstance(deadline, Deadline | None):
            (deadline := Deadline(deadline)).extend(asked_at - monotonic())
        scope = current_scope()
        conn.deadline = deadline or (scope.deadline if scope else Deadline(None))
    if options.get("settings") != held.get("settings"):
        conn.settings = options.get("settings") or {}
    if (graph := options.get("graph")) != held.get("graph"):
        if graph is None:
            raise exc.ArgumentError("a connection that has named a graph must name the next")
        conn.use_graph(graph)


def _ask_listeners(dialect: Dialect, params: dict[str, Any]) -> dict[str, Any]:
    """A `do_connect` listener may change each new connection's arguments, as for a token."""
    params = dict(params)
    for listener in dialect.dispatch.do_connect:
        if listener(dialect, None, [], params) is not None:
            raise TypeError("the pool makes its own connections, so do_connect must return None")
    return params


def _end_transaction(dbapi_connection: DBAPIConnection, record: Any, _: object) -> None:
    if record is not None and record.fairy_ref and record.fairy_ref() is None:
        # The garbage collector may have interrupted the pool itself, so a return could deadlock.
        # The pool reclaims a handle that nothing refers to.
        record.dbapi_connection = None
    elif record and not (record.driver_connection.idle or dbapi_connection.closed):
        dbapi_connection.rollback()


def _keep_after_deadline(context: ExceptionContext) -> None:
    """SQLAlchemy takes any TimeoutError for a lost connection, and would close a good one."""
    connection = context.connection
    late = isinstance(context.original_exception, DeadlineExceeded)
    if late and connection and not connection.invalidated:
        context.is_disconnect = connection.connection.closed
