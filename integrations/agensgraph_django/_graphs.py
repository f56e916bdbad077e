"""Finding, creating and emptying graphs."""

from typing import Any

import psycopg
from django import db
from django.core.exceptions import ImproperlyConfigured
from django.db import transaction
from django.db.backends.base.base import BaseDatabaseWrapper
from psycopg import sql

from agensgraph_pool.errors import GraphNotFound


def ask(connection: BaseDatabaseWrapper, query: str, *params: object) -> Any:
    """The first value that a query gives."""
    with connection.cursor() as cursor:
        cursor.execute(query, params or None)  # type: ignore[arg-type]
        return cursor.fetchone()[0]


def on_agensgraph(connection: BaseDatabaseWrapper) -> bool:
    with connection.cursor():
        return bool(connection.connection.info.parameter_status("agversion"))


def current_graph(connection: BaseDatabaseWrapper) -> str | None:
    return ask(connection, "SELECT current_setting('graph_path', true)") or None


def graph_exists(connection: BaseDatabaseWrapper, graph: str) -> bool:
    query = "SELECT count(*) FROM pg_catalog.ag_graph WHERE graphname = %s"
    return on_agensgraph(connection) and bool(ask(connection, query, graph))


def configured_graph_if_there(connection: BaseDatabaseWrapper) -> str | None:
    graph: str | None = connection.settings_dict["OPTIONS"].get("graph")
    return graph if graph and graph_exists(connection, graph) else None


def create_graph(connection: BaseDatabaseWrapper, graph: str) -> None:
    """A graph is a schema. Over an existing one, IF NOT EXISTS would damage the catalog."""
    if not on_agensgraph(connection):
        with connection.wrap_database_errors:
            raise GraphNotFound.named(graph, on_agensgraph=False)
    try:
        with transaction.atomic(connection.alias), connection.cursor() as cursor:
            cursor.execute(f"CREATE GRAPH {sql.Identifier(graph).as_string()}")
            if ask(connection, "SELECT current_schema()") == graph:
                raise _name_clash(graph)
    except db.ProgrammingError as error:
        if not isinstance(error.__cause__, psycopg.errors.DuplicateSchema):
            raise
        # Unlike a query of the catalog, to_regclass() sees past the transaction's snapshot.
        vertices = sql.Identifier(graph, "ag_vertex").as_string()
        if ask(connection, "SELECT to_regclass(%s) IS NULL", vertices):
            raise _name_clash(graph) from error
        with connection.wrap_database_errors:
            raise psycopg.errors.SerializationFailure(
                f"another transaction has just created the graph {graph!r}: run this one again"
            ) from error


def _name_clash(graph: str) -> ImproperlyConfigured:
    return ImproperlyConfigured(
        f"the graph cannot be named {graph!r}: that is an existing schema, or the one that "
        "Django's tables would go in, as a schema named like the user is. Choose another"
    )


def emptying(graph: str) -> list[str]:
    """For a transaction. The server refuses TRUNCATE on a label."""
    return [f"SET LOCAL graph_path = {sql.quote(graph)};", "MATCH (n) DETACH DELETE n;"]
