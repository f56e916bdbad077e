"""An engine's dialect, for which connecting is a borrow and closing is a return."""

from collections.abc import Mapping
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

from psycopg.rows import tuple_row
from psycopg.types.json import set_json_dumps, set_json_loads
from psycopg.types.string import TextLoader
from sqlalchemy import URL, Connection
from sqlalchemy.dialects.postgresql.psycopg import PGDialectAsync_psycopg
from sqlalchemy.util import await_only

from agensgraph_pool.errors import ReleasedConnection

from ._checkout import Checkout
from ._dialect import Dialect, wrapping_errors
from .sqlalchemy_hooks import OptionEngine, adapt_async, type_options

asked: ContextVar[Checkout] = ContextVar("asked")
"""SQLAlchemy passes nothing from an engine through its pool to the dialect that connects."""

CHECKOUT = "agensgraph_checkout"
"""In a connection's `info`: its `Checkout`."""


class BorrowingDialect(Dialect):
    supports_statement_cache = True

    def __init__(self, lender: Any = None, **options: Any) -> None:
        super().__init__(**options)
        self._lender = lender
        self._dumps, self._loads, self._native_inet = type_options(self)

    @classmethod
    def get_async_dialect_cls(cls, url: URL) -> type["AsyncBorrowingDialect"]:
        return AsyncBorrowingDialect

    def connect(self, *_: Any, **__: Any) -> Any:
        conn = (asked.get(None) or Checkout({})).borrow(self._lender, self.finish)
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
            self.finish(self._lender.putconn(self.get_driver_connection(dbapi_connection)))

    def do_terminate(self, dbapi_connection: Any) -> None:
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
        if not isinstance(connection.engine, OptionEngine):
            return  # SQLAlchemy's own, on which it reads the server's version.
        proxy = connection.connection
        checkout: Checkout = proxy.info[CHECKOUT]
        if checkout.lags_behind(options):
            checkout.follow(proxy.driver_connection, options)


class AsyncBorrowingDialect(BorrowingDialect, PGDialectAsync_psycopg):
    supports_statement_cache = True
    finish = staticmethod(await_only)

    def connect(self, *_: Any, **__: Any) -> Any:
        return adapt_async(self.loaded_dbapi, super().connect())
