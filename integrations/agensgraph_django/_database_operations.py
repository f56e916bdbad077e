"""Django's SQL helpers: `flush` empties the graph too, and the ORM marks its own statements."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from django.core.management.color import Style
from django.db.backends.postgresql import introspection, operations

from ._cursors import orm_is_running, runs_execute_query
from ._graphs import configured_graph_if_there, emptying


class _EveryTable(list[str]):
    """Tells a whole flush from a caller who truncates a few tables, and must keep the graph."""


class DatabaseIntrospection(introspection.DatabaseIntrospection):
    def django_table_names(self, *args: Any, **kwargs: Any) -> list[str]:
        return _EveryTable(super().django_table_names(*args, **kwargs))


class DatabaseOperations(operations.DatabaseOperations):
    def sql_flush(self, style: Style, tables: Sequence[str], **options: Any) -> list[str]:
        statements = super().sql_flush(style, tables, **options)
        if isinstance(tables, _EveryTable) and (it := configured_graph_if_there(self.connection)):
            statements += emptying(it)
        return statements

    def compiler(self, compiler_name: str) -> Any:
        compiler: Any = super().compiler(compiler_name)
        return _marking(compiler)

    def last_executed_query(self, cursor: Any, sql: Any, params: Any) -> Any:
        if runs_execute_query(cursor):
            return sql  # Its parameters are not SQL's, so Django cannot put them in.
        return super().last_executed_query(cursor, sql, params)


@cache
def _marking(compiler: Any) -> type:
    """The compiler, made to mark its statements as the ORM's."""

    def execute_sql(self: Any, *args: Any, **kwargs: Any) -> Any:
        token = orm_is_running.set(True)
        try:
            return compiler.execute_sql(self, *args, **kwargs)
        finally:
            orm_is_running.reset(token)

    return type(compiler.__name__, (compiler,), {"execute_sql": execute_sql})
