"""Test databases: no pool outlives one, and `serialized_rollback` covers the graph."""

import json
from typing import Any

from django.db import transaction
from django.db.backends.postgresql import creation
from psycopg import sql

from . import _sources
from ._graphs import configured_graph_if_there, emptying

_GRAPH_FOLLOWS = "\0"  # JSON never holds one.
_LABELS = """
SELECT labname FROM pg_catalog.ag_label JOIN pg_catalog.ag_graph g ON g.oid = graphid
WHERE graphname = %s
"""


class DatabaseCreation(creation.DatabaseCreation):
    def create_test_db(self, *args: Any, **kwargs: Any) -> str:
        self._leave_database()
        return super().create_test_db(*args, **kwargs)

    def clone_test_db(self, *args: Any, **kwargs: Any) -> None:
        self._leave_database()
        super().clone_test_db(*args, **kwargs)

    def destroy_test_db(self, *args: Any, **kwargs: Any) -> None:
        self._leave_database()
        super().destroy_test_db(*args, **kwargs)

    def set_as_test_mirror(self, primary_settings_dict: Any) -> None:
        self._leave_database()
        super().set_as_test_mirror(primary_settings_dict)
        graph = self.connection.settings_dict["OPTIONS"].get("graph")
        if graph != primary_settings_dict["OPTIONS"].get("graph"):
            self.connection.prepare_database()  # A mirror is not migrated.

    def _leave_database(self) -> None:
        """Other aliases may be on it too, and the server copies or drops only an unused one."""
        self.connection.close()
        name = self.connection.settings_dict["NAME"]
        _sources.close(lambda _, settings: bool(settings["NAME"] == name))

    def serialize_db_to_string(self) -> str:
        models = super().serialize_db_to_string()
        if not (graph := configured_graph_if_there(self.connection)):
            return models
        with self.connection.cursor() as cursor:
            cursor.execute(_LABELS, [graph])
            labels = cursor.fetchall()
        rows = {label: self._dump(graph, label) for (label,) in labels}
        return models + _GRAPH_FOLLOWS + json.dumps(rows) if any(rows.values()) else models

    def deserialize_db_from_string(self, data: str) -> None:
        models, _, labels = data.partition(_GRAPH_FOLLOWS)
        super().deserialize_db_from_string(models)
        if labels and (graph := configured_graph_if_there(self.connection)):
            with transaction.atomic(self.connection.alias), self.connection.cursor() as cursor:
                for statement in emptying(graph):
                    cursor.execute(statement)
                for label, rows in json.loads(labels).items():
                    with cursor.copy(_copy(graph, label, "FROM STDIN")) as copy:
                        copy.write(rows)

    def _dump(self, graph: str, label: str) -> str:
        with (
            self.connection.cursor() as cursor,
            cursor.copy(_copy(graph, label, "TO STDOUT")) as it,
        ):
            return b"".join(it).decode()


def _copy(graph: str, label: str, direction: str) -> str:
    return f"COPY {sql.Identifier(graph, label).as_string()} {direction}"
