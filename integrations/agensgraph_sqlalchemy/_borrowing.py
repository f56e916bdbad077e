"""An engine's dialect, for which connecting is a borrow and closing is a return."""

from collections.abc import Mapping
from contextlib import suppress
from contextvars import ContextVar
from time import monotonic
from typing import Any

from greenlet import getcurrent  # type: ignore[import-untyped]
from psycopg.rows import tuple_row
from psycopg.types.json import set_json_dumps, set_json_loads
from psycopg.types.string import TextLoader
from sqlalchemy import URL, Connection
from sqlalchemy.dialects.postgresql.psycopg import PGDialectAsync_psycopg
from sqlalchemy.util import await_only

from agensgraph_pool import Deadline
from agensgraph_pool.errors import ReleasedConnection
from agensgraph_pool.pool import calling_line
from agensgraph_pool.scope import current_scope

from ._dialect import Dialect, wrapping_errors
from ._options import BorrowOptions
from .sqlalchemy_hooks import adapt_async, type_options

asked: ContextVar["Checkout"] = ContextVar("asked")
"""SQLAlchemy passes nothing from an engine through its pool to the dialect that connects."""

CHECKOUT = "agensgraph_checkout"
"""In a connection's `info`: its `Checkout`."""

_PLUMBING = ("sqlalchemy.", "sqlmodel.", "agensgraph_sqlalchemy.", "contextlib")


def _calling_line() -> object:
    """An async engine runs in a greenlet, and the application in its parent."""
    if line := calling_line(_PLUMBING):
        return line
    awaiter = getcurrent().parent
    return calling_line(_PLUMBING, awaiter.gr_frame) if awaiter else None


class Checkout:
    """The options that are in force on a borrow. Seconds count from when it was asked for."""

    __slots__ = ("_began", "_scope", "holder", "options")

    def __init__(self, options: BorrowOptions) -> None:
        self.options, self._began, self._scope = options, monotonic(), current_scope()
        self.holder = None if self._scope and self._scope.name else _calling_line()

    def change(self, conn: Any, wanted: BorrowOptions, dialect: "BorrowingDialect") -> None:
        if wanted.deadline != self.options.deadline:
            inherited = self._scope.deadline if self._scope else Deadline(None)
            conn.deadline = wanted.budget(monotonic() - self._began) or inherited
        if wanted.settings != self.options.settings:
            conn.settings = {**conn.settings, **(wanted.settings or {})}
        if wanted.graph != self.options.graph:
            dialect.finish(conn.graph(wanted.graph or self._inherited_graph(dialect)))
        self.options = wanted

    def _inherited_graph(self, dialect: "BorrowingDialect") -> str | None:
        if not self._scope:
            return None
        choose = self._scope.atenant if dialect.is_async else self._scope.tenant
        return dialect.finish(choose(dialect.lender)).graph  # type: ignore[no-any-return]


class BorrowingDialect(Dialect):
    supports_statement_cache = True

    def __init__(self, lender: Any = None, **options: Any) -> None:
        super().__init__(**options)
        self.lender = lender
        self._dumps, self._loads, self._native_inet = type_options(self)

    @classmethod
    def get_async_dialect_cls(cls, url: URL) -> type["AsyncBorrowingDialect"]:
        return AsyncBorrowingDialect

    def connect(self, *_: Any, **__: Any) -> Any:
        checkout = asked.get(None) or Checkout(BorrowOptions())
        options, holder = checkout.options, checkout.holder
        conn = self.finish(
            self.lender.getconn(
                None, options.budget(), options.graph, settings=options.settings, holder=holder
            )
        )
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
        return conn

    def do_close(self, dbapi_connection: Any) -> None:
        with suppress(ReleasedConnection):  # Under close_returns, closing it has returned it.
            self.finish(self.lender.putconn(self.get_driver_connection(dbapi_connection)))

    def do_terminate(self, dbapi_connection: Any) -> None:
        dbapi_connection.close()
        self.do_close(dbapi_connection)

    def set_connection_execution_options(
        self, connection: Connection, opts: Mapping[str, Any]
    ) -> None:
        super().set_connection_execution_options(connection, opts)
        with wrapping_errors():
            self.follow(connection, BorrowOptions.of(connection.get_execution_options()))

    def follow(self, connection: Connection, wanted: BorrowOptions) -> None:
        checkout: Checkout = connection.info[CHECKOUT]
        if wanted != checkout.options:
            checkout.change(connection.connection.driver_connection, wanted, self)


class AsyncBorrowingDialect(BorrowingDialect, PGDialectAsync_psycopg):
    supports_statement_cache = True
    finish = staticmethod(await_only)

    def connect(self, *_: Any, **__: Any) -> Any:
        return adapt_async(self.loaded_dbapi, super().connect())
