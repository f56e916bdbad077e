"""SQLAlchemy's psycopg dialect, for which connecting is a borrow and closing is a return."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import psycopg
from psycopg.rows import tuple_row
from psycopg.types.json import set_json_dumps, set_json_loads
from psycopg.types.string import TextLoader
from sqlalchemy import URL, Connection, exc
from sqlalchemy.dialects.postgresql import psycopg as stock
from sqlalchemy.util import await_only

from agensgraph_pool.errors import ReleasedConnection

from ._terms import Terms, asked, calling_line
from .sqlalchemy_hooks import adapt_async

TERMS = "agensgraph_terms"
"""The key, in a connection's `info`, of the terms in force."""
IN_PLACE = "agensgraph_in_place"
"""An execution option: a function of the handle and the text, to run in place of the cursor."""


class _Context(stock.PGExecutionContext_psycopg):
    dialect: "Dialect"

    def create_cursor(self) -> Any:
        if "deadline" in self.execution_options or "graph" in self.execution_options:
            self._check_terms(self.root_connection)
        return super().create_cursor()

    def _check_terms(self, connection: Connection) -> None:
        if Terms.of(self.execution_options) != Terms.of(connection.get_execution_options()):
            raise exc.ArgumentError(
                "deadline= and graph= hold for a whole borrow: set them on the engine, the "
                "connection or the session, not on a statement"
            )
        # A connection that was lost has borrowed again by now, on its engine's terms.
        self.dialect.follow_options(connection)


class Dialect(stock.PGDialect_psycopg):
    supports_statement_cache = True
    execution_ctx_cls = _Context

    def __init__(self, lender: Any = None, **options: Any) -> None:
        # Native hstore is registered when connecting, which is the pool's business.
        super().__init__(**options | {"use_native_hstore": False})  # type: ignore[no-untyped-call]
        self._lender = lender

    @classmethod
    def get_async_dialect_cls(cls, url: URL) -> type["AsyncDialect"]:
        return AsyncDialect

    def finish(self, outcome: Any) -> Any:
        """The result of a call to the pool or to a handle."""
        return outcome

    def connect(self, *_: Any, **__: Any) -> Any:
        terms = asked.get(None) or Terms(None, None)
        handle = self.finish(
            self._lender.getconn(None, terms.budget(), terms.graph, holder=calling_line())
        )
        # SQLAlchemy counts on these, whatever the pool's other borrowers prefer.
        handle.row_factory = tuple_row
        if handle.autocommit:
            self.finish(handle.set_autocommit(False))
        self._adapt_types(handle)
        return handle

    def _adapt_types(self, handle: Any) -> None:
        if self._json_serializer:
            set_json_dumps(self._json_serializer, handle)
        if self._json_deserializer:
            set_json_loads(self._json_deserializer, handle)  # type: ignore[arg-type]
        if self._native_inet_types is False:
            handle.adapters.register_loader("inet", TextLoader)
            handle.adapters.register_loader("cidr", TextLoader)

    def do_close(self, dbapi_connection: Any) -> None:
        with suppress(ReleasedConnection):  # Under close_returns, closing it has returned it.
            self.finish(self._lender.putconn(self.get_driver_connection(dbapi_connection)))

    def do_terminate(self, dbapi_connection: Any) -> None:
        dbapi_connection.close()
        self.do_close(dbapi_connection)

    def do_execute(self, cursor: Any, statement: str, parameters: Any, context: Any = None) -> None:
        if context and (run := context.execution_options.get(IN_PLACE)):
            run(context.root_connection.connection.driver_connection, statement)
        else:
            cursor.execute(statement, parameters)

    def set_connection_execution_options(
        self, connection: Connection, opts: Mapping[str, Any]
    ) -> None:
        super().set_connection_execution_options(connection, opts)
        try:
            self.follow_options(connection)
        except psycopg.Error as error:
            raise exc.DBAPIError.instance(None, None, error, psycopg.Error) from error

    def follow_options(self, connection: Connection) -> None:
        """Bring the borrow to the terms that the connection's options ask for."""
        proxy: Any = connection.connection
        held: Terms = proxy.info[TERMS]
        wanted = Terms.of(connection.get_execution_options())
        if wanted.deadline != held.deadline:
            proxy.driver_connection.deadline = replace(wanted, began=held.began).budget()
            held.deadline = wanted.deadline
        if wanted.graph != held.graph:
            graph = self._lender.graph if wanted.graph is None else wanted.graph
            self.finish(proxy.driver_connection.graph(graph))
            held.graph = wanted.graph


class AsyncDialect(Dialect, stock.PGDialectAsync_psycopg):
    supports_statement_cache = True

    def finish(self, outcome: Any) -> Any:
        return await_only(outcome)

    def connect(self, *_: Any, **__: Any) -> Any:
        return adapt_async(self.loaded_dbapi, super().connect())
