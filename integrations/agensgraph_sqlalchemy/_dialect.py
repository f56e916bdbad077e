"""SQLAlchemy's psycopg dialect, as an engine and `session_on()` both need it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, cast

import psycopg
from sqlalchemy import ARRAY, Connection, exc
from sqlalchemy.dialects.postgresql.psycopg import PGDialect_psycopg, PGExecutionContext_psycopg
from sqlalchemy.engine import reflection
from sqlalchemy.util import await_only

from agensgraph_pool.request import AnyConnection

from ._types import Array

BORROW_OPTIONS = frozenset(("deadline", "graph", "settings"))
IN_PLACE = "agensgraph_in_place"
"""An execution option: a function of the borrow and the text, to run in place of the cursor."""


def conn_of(connection: Connection) -> AnyConnection:
    """The pool's connection under SQLAlchemy's."""
    return cast(AnyConnection, connection.connection.driver_connection)


@contextmanager
def wrapping_errors() -> Iterator[None]:
    """Raise the driver's errors as SQLAlchemy's, where SQLAlchemy does not do it itself."""
    try:
        yield
    except psycopg.Error as error:
        raise exc.DBAPIError.instance(None, None, error, psycopg.Error) from error


class _Context(PGExecutionContext_psycopg):
    dialect: "Dialect"

    def create_cursor(self) -> Any:
        options = self.root_connection.get_execution_options()
        own = self.execution_options
        if [*map(own.get, BORROW_OPTIONS)] != [*map(options.get, BORROW_OPTIONS)]:
            raise exc.ArgumentError(
                "deadline=, graph= and settings= hold for a whole borrow: set them on the engine, "
                "the connection or the session, not on a statement"
            )
        self.dialect.before_statement(self.root_connection, options)
        return super().create_cursor()


class Dialect(PGDialect_psycopg):
    supports_statement_cache = True
    execution_ctx_cls = _Context
    colspecs = {**PGDialect_psycopg.colspecs, ARRAY: Array}  # noqa: RUF012

    def __init__(self, **options: Any) -> None:
        # Native hstore is registered when connecting, which is the pool's business.
        super().__init__(**options | {"use_native_hstore": False})  # type: ignore[no-untyped-call]

    def finish(self, outcome: Any) -> Any:
        """The result of a call to the pool or to a borrow."""
        return await_only(outcome) if self.is_async else outcome

    def before_statement(self, connection: Connection, options: Mapping[str, Any]) -> None:
        """Make the borrow ready for a statement. `options` are those of `connection`."""

    def do_execute(self, cursor: Any, statement: str, parameters: Any, context: Any = None) -> None:
        if context and IN_PLACE in context.execution_options:
            context.execution_options[IN_PLACE](conn_of(context.root_connection), statement)
        else:
            cursor.execute(statement, parameters)

    # A graph is a schema, and its labels are tables. Alembic would propose to drop them.

    @reflection.cache
    def get_schema_names(self, connection: Connection, **options: Any) -> list[str]:
        graphs = _from_graph_catalog(connection, "SELECT graphname FROM pg_catalog.ag_graph")
        names = super().get_schema_names(connection, **options)  # type: ignore[no-untyped-call]
        return [name for name in names if name not in graphs]

    @reflection.cache
    def get_table_names(
        self, connection: Connection, schema: str | None = None, **options: Any
    ) -> list[str]:
        """A graph's tables are listed only by its name, even when it is on the search path."""
        names = super().get_table_names(connection, schema, **options)  # type: ignore[no-untyped-call]
        labels = () if schema else _from_graph_catalog(connection, _VISIBLE_LABELS)
        return [name for name in names if name not in labels]


_VISIBLE_LABELS = (
    "SELECT labname FROM pg_catalog.ag_label WHERE pg_catalog.pg_table_is_visible(relid)"
)


def _from_graph_catalog(connection: Connection, query: str) -> set[str]:
    """Empty on plain PostgreSQL."""
    catalog = connection.exec_driver_sql("SELECT pg_catalog.to_regclass('pg_catalog.ag_graph')")
    return set(connection.exec_driver_sql(query).scalars()) if catalog.scalar() else set()
