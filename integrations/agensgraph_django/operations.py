"""Migration operations for the graph. Migration files name this module and these arguments."""

from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

from django.apps import apps
from django.db import InternalError, migrations, router
from django.db.backends.base.schema import BaseDatabaseSchemaEditor
from django.db.migrations.operations.base import Operation, OperationCategory
from django.db.migrations.state import ProjectState
from psycopg import sql
from psycopg.abc import Params

from agensgraph_pool import to_json

from ._graphs import current_graph
from .base import DatabaseWrapper

__all__ = [
    "CreateEdgeLabel",
    "CreatePropertyIndex",
    "CreateUniqueConstraint",
    "CreateVertexLabel",
    "RunCypher",
    "RunGraphPython",
]

Statements = str | Sequence[str | tuple[str, Params]]

_LONGEST_NAME = 63


class GraphOperation(Operation):
    """Runs on each database of this backend that the routers allow, and changes no model."""

    category = OperationCategory.ADDITION
    _forwards: Statements
    _backwards: Statements | None

    def __init__(self, hints: dict[str, Any] | None) -> None:
        self.hints = hints or {}

    def state_forwards(self, app_label: str, state: ProjectState) -> None:
        pass

    def database_forwards(
        self, app_label: str, schema_editor: BaseDatabaseSchemaEditor, *_: Any, **__: Any
    ) -> None:
        self._run(app_label, schema_editor, self._forwards)

    def database_backwards(
        self, app_label: str, schema_editor: BaseDatabaseSchemaEditor, *_: Any, **__: Any
    ) -> None:
        if self._backwards is None:
            raise NotImplementedError("this RunCypher has no reverse_cypher")
        self._run(app_label, schema_editor, self._backwards)

    def _run(self, app_label: str, editor: BaseDatabaseSchemaEditor, given: Statements) -> None:
        if not (connection := _with_a_graph(editor)):
            return
        if not router.allow_migrate(connection.alias, app_label, **self.hints):
            return
        for query, params in _each(given):
            if editor.collect_sql:
                editor.collected_sql += _printed(query, params)
            else:
                connection.execute_query(query, params)


class _CreateLabel(GraphOperation):
    _keyword: ClassVar[str]
    _element: ClassVar[str]

    def __init__(
        self, name: str, *, inherits: str | Sequence[str] = (), hints: dict[str, Any] | None = None
    ) -> None:
        super().__init__(hints)
        self.name = name
        parents = f" INHERITS ({_quoted_list(inherits)})" if inherits else ""
        # A label's first use in Cypher creates it too.
        self._forwards = f"CREATE {self._keyword} IF NOT EXISTS {_quoted(name)}{parents}"
        self._backwards = f"DROP {self._keyword} {_quoted(name)} CASCADE"

    def describe(self) -> str:
        return f"Create {self._element} label {self.name}"


class CreateVertexLabel(_CreateLabel):
    _keyword, _element = "VLABEL", "vertex"


class CreateEdgeLabel(_CreateLabel):
    _keyword, _element = "ELABEL", "edge"


class CreatePropertyIndex(GraphOperation):
    def __init__(
        self,
        label: str,
        properties: str | Sequence[str],
        *,
        name: str,
        unique: bool = False,
        hints: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(hints)
        self.label, self.name = label, name
        self._forwards = (
            f"CREATE {'UNIQUE ' if unique else ''}PROPERTY INDEX {_quoted(name)} "
            f"ON {_quoted(label)} ({_quoted_list(properties)})"
        )
        self._backwards = f"DROP PROPERTY INDEX {_quoted(name)}"

    def describe(self) -> str:
        return f"Create property index {self.name} on label {self.label}"


class CreateUniqueConstraint(GraphOperation):
    def __init__(
        self, label: str, property: str, *, name: str, hints: dict[str, Any] | None = None
    ) -> None:
        super().__init__(hints)
        self.label, self.name = label, name
        constraint = f"CONSTRAINT {_quoted(name)} ON {_quoted(label)}"
        self._forwards = f"CREATE {constraint} ASSERT {_quoted(property)} IS UNIQUE"
        self._backwards = f"DROP {constraint}"
        self._as_index = f"CreatePropertyIndex({label!r}, {property!r}, name={name!r}, unique=True)"

    def database_forwards(self, *args: Any, **kwargs: Any) -> None:
        try:
            super().database_forwards(*args, **kwargs)
        except InternalError as error:
            if "only superuser" not in str(error):
                raise
            raise InternalError(
                "this server lets only a superuser create a constraint on a label. An index "
                f"refuses duplicates too, and needs none: use {self._as_index}"
            ) from error.__cause__

    def describe(self) -> str:
        return f"Create unique constraint {self.name} on label {self.label}"


class RunCypher(GraphOperation):
    """Takes a string, or a list of strings and of pairs of a string and its parameters."""

    category = OperationCategory.SQL
    noop = ""

    def __init__(
        self,
        cypher: Statements,
        reverse_cypher: Statements | None = None,
        *,
        hints: dict[str, Any] | None = None,
        elidable: bool = False,
    ) -> None:
        super().__init__(hints)
        for statements in (cypher, reverse_cypher or ""):
            _each(statements)
        self._forwards, self._backwards = cypher, reverse_cypher
        self.elidable = elidable
        self.reversible = reverse_cypher is not None  # type: ignore[misc]

    def describe(self) -> str:
        return "Raw Cypher operation"


class RunGraphPython(migrations.RunPython):
    """A `RunPython` that works on the graph alone, so that `migrate_graphs` runs it on each."""

    def database_forwards(
        self, app_label: str, schema_editor: BaseDatabaseSchemaEditor, *args: Any, **kwargs: Any
    ) -> None:
        if _with_a_graph(schema_editor):
            super().database_forwards(app_label, schema_editor, *args, **kwargs)

    def database_backwards(
        self, app_label: str, schema_editor: BaseDatabaseSchemaEditor, *args: Any, **kwargs: Any
    ) -> None:
        if _with_a_graph(schema_editor):
            super().database_backwards(app_label, schema_editor, *args, **kwargs)


def _with_a_graph(editor: BaseDatabaseSchemaEditor) -> DatabaseWrapper | None:
    """None on another backend, and where a project leaves all its graphs to `migrate_graphs`."""
    connection = editor.connection
    if not isinstance(connection, DatabaseWrapper):
        return None
    if editor.collect_sql or not apps.is_installed("agensgraph_django"):
        return connection
    if connection.settings_dict["OPTIONS"].get("graph") or current_graph(connection):
        return connection
    return None


def _each(statements: Statements) -> list[tuple[str, Params | None]]:
    pairs: list[tuple[str, Params | None]] = []
    for statement in [statements] if isinstance(statements, str) else statements:
        match statement:
            case str():
                pairs += [(statement, None)] if statement.strip() else []
            case (str(query), list() | tuple() | dict() as params):
                pairs.append((query, params))
            case _:
                raise TypeError(
                    "RunCypher takes a string, or a list of strings and (string, params)"
                )
    return pairs


def _printed(query: str, params: Params | None) -> Iterable[str]:
    if params is not None:
        yield f"-- Parameters: {to_json(params).decode()}"
    yield query.strip().removesuffix(";") + ";"


def _quoted(name: str) -> str:
    # The server would cut a longer name short, and then index another property.
    if not isinstance(name, str) or "\0" in name or not 0 < len(name.encode()) <= _LONGEST_NAME:
        raise ValueError(f"a name must be a string of 1 to {_LONGEST_NAME} bytes, got {name!r}")
    return sql.Identifier(name).as_string()


def _quoted_list(names: str | Sequence[str]) -> str:
    if not names:
        raise ValueError("an index needs at least one property")
    return ", ".join(map(_quoted, [names] if isinstance(names, str) else names))
