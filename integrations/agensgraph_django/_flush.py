"""Making `flush`, and so TransactionTestCase, empty the graph too."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from django.core.management.color import Style
from django.db.backends.postgresql import introspection, operations
from psycopg import sql

if TYPE_CHECKING:
    from .base import DatabaseWrapper


class _EveryTable(list[str]):
    """Tells a whole flush from a caller who truncates a few tables, and must keep the graph."""


class DatabaseIntrospection(introspection.DatabaseIntrospection):
    def django_table_names(self, *args: Any, **kwargs: Any) -> list[str]:
        return _EveryTable(super().django_table_names(*args, **kwargs))


class DatabaseOperations(operations.DatabaseOperations):
    connection: "DatabaseWrapper"

    def sql_flush(self, style: Style, tables: Sequence[str], **options: Any) -> list[str]:
        statements = super().sql_flush(style, tables, **options)
        if isinstance(tables, _EveryTable) and (graph := existing_graph(self.connection)):
            statements += emptying(graph)
        return statements


def existing_graph(wrapper: "DatabaseWrapper") -> str | None:
    """The configured graph, if the database has it."""
    graph: str | None = wrapper.settings_dict["OPTIONS"].get("graph")
    if not graph:
        return None
    with wrapper.cursor() as cursor:
        if not wrapper.connection.info.parameter_status("agversion"):
            return None
        cursor.execute("SELECT FROM pg_catalog.ag_graph WHERE graphname = %s", [graph])
        return graph if cursor.rowcount else None


def emptying(graph: str) -> list[str]:
    """For a transaction. The server refuses TRUNCATE on a label."""
    return [f"SET LOCAL graph_path = {sql.quote(graph)};", "MATCH (n) DETACH DELETE n;"]
