"""Creating graphs at run time, and running the project's graph migrations on them.

Each graph lists what it has had in a view inside its own schema, so that the list is dumped,
renamed and dropped with it. The server allows no table there.
"""

import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

from django.db import DEFAULT_DB_ALIAS, connections, transaction
from django.db.migrations import Migration, SeparateDatabaseAndState
from django.db.migrations.loader import MigrationLoader
from django.db.migrations.operations.base import Operation
from django.db.migrations.state import ProjectState
from psycopg import sql

from agensgraph_pool.scope import Scope

from ._graphs import ask, create_graph, graph_exists, on_agensgraph
from ._settings import check_new_graph
from .base import DatabaseWrapper
from .operations import GraphOperation, RunGraphPython

__all__ = ["known_graphs", "migrate_graphs"]

_VIEW = "django_graph_migrations"
_KNOWN = """
SELECT graphname::text FROM pg_catalog.ag_graph JOIN pg_catalog.pg_class c ON relnamespace = nspid
WHERE c.relname = %s AND c.relkind = 'v' ORDER BY 1
"""
_LOCK_KEY = "hashtext('agensgraph_django.migrate_graphs'), hashtext(%s)"
_LOCK_POLL = 0.02


def migrate_graphs(*names: str, using: str = DEFAULT_DB_ALIAS) -> dict[str, list[str]]:
    """Create the named graphs and bring them up to date, or with no name all the known ones.

    Gives the migrations that were run on each. After a failure it can be called again.
    """
    connection = _connection(using)
    for name in names:
        _check_name(connection, name)
    plan = _Plan()
    return {name: _Graph(connection, name).migrate(plan) for name in names or known_graphs(using)}


def known_graphs(using: str = DEFAULT_DB_ALIAS) -> list[str]:
    """The graphs that `migrate_graphs` has been given, less those that were dropped."""
    connection = _connection(using)
    rows = connection.execute_query(_KNOWN, [_VIEW]).records if on_agensgraph(connection) else []
    return [name for (name,) in rows if name != connection.settings_dict["OPTIONS"].get("graph")]


def _connection(alias: str) -> DatabaseWrapper:
    if not isinstance(connection := connections[alias], DatabaseWrapper):
        raise ValueError(f'the database {alias!r} does not use the ENGINE "agensgraph_django"')
    return connection


def _check_name(connection: DatabaseWrapper, name: str) -> None:
    if not isinstance(name, str):
        raise TypeError(f"give each graph's name as a str of its own, got {type(name).__name__}")
    Scope().assign(connection.pool, name)  # Refuses what can be no graph's name.
    check_new_graph(name, "a graph's name")
    if name == connection.settings_dict["OPTIONS"].get("graph"):
        raise ValueError(f"{name!r} is the configured graph: `manage.py migrate` keeps it current")


class _Step(NamedTuple):
    """What is run, and recorded, as a whole."""

    name: str
    migration: Migration
    operations: Sequence[Operation] = ()


class _Plan:
    """The project's migrations, as far as they concern a graph."""

    def __init__(self) -> None:
        self._loader = loader = MigrationLoader(None)
        if conflicts := loader.detect_conflicts():
            raise ValueError(
                f"the migrations of {', '.join(conflicts)} conflict: run `makemigrations --merge`"
            )
        apps = {key[0] for key, it in loader.disk_migrations.items() if _graph_operations(it)}
        order = (key for it in loader.graph.leaf_nodes() for key in loader.graph.forwards_plan(it))
        self._keys = [key for key in dict.fromkeys(order) if key[0] in apps]

    def steps(self, done: set[str]) -> list[tuple[_Step, tuple[str, str]]]:
        """Those still to run, each with the node of Django's plan that it belongs to."""
        steps = [(step, key) for key in self._keys for step in self._steps_of(key, done)]
        return [(step, key) for step, key in steps if step.name not in done]

    def _steps_of(self, key: tuple[str, str], done: set[str]) -> list[_Step]:
        name = ".".join(key)
        if name in done:
            return []
        if not (migration := self._loader.disk_migrations.get(key)):
            raise ValueError(f"a graph still needs {name}, which was squashed and deleted")
        if self._was_begun(migration.replaces, done):
            parts = [step for it in migration.replaces for step in self._steps_of(it, done)]
            return [*parts, _Step(name, migration)]
        operations = _graph_operations(migration)
        if migration.atomic:
            return [_Step(name, migration, operations)]
        singly = [_Step(f"{name}#{n}", migration, [it]) for n, it in enumerate(operations, 1)]
        return [*singly, _Step(name, migration)]

    def _was_begun(self, keys: Iterable[tuple[str, str]], done: set[str]) -> bool:
        on_disk = self._loader.disk_migrations
        return any(
            not done.isdisjoint({".".join(key), ".".join(key) + "#1"})
            or (key in on_disk and self._was_begun(on_disk[key].replaces, done))
            for key in keys
        )

    def state_before(self, operation: Operation, step: _Step, key: tuple[str, str]) -> ProjectState:
        """The models as `RunPython` would see them. Slow, so only Python code is given them."""
        if not isinstance(operation, RunGraphPython):
            return ProjectState()
        if step.migration is not self._loader.graph.nodes[key]:  # A part of a squashed one.
            return self._loader.project_state(key)
        state = self._loader.project_state(key, at_end=False)
        for earlier in step.migration.operations:
            if earlier is operation:
                break
            earlier.state_forwards(key[0], state)
        return state


def _graph_operations(migration: Migration) -> list[Operation]:
    return list(_flattened(migration.operations))


def _flattened(operations: Iterable[Operation]) -> Iterator[Operation]:
    for operation in operations:
        if isinstance(operation, SeparateDatabaseAndState):
            yield from _flattened(operation.database_operations)
        elif isinstance(operation, GraphOperation | RunGraphPython):
            yield operation


class _Graph:
    def __init__(self, connection: DatabaseWrapper, name: str) -> None:
        self._connection, self._name = connection, name
        self._view = sql.Identifier(name, _VIEW).as_string()

    def migrate(self, plan: _Plan) -> list[str]:
        with self._locked_transaction():
            self._create()
        ran: list[str] = []
        with self._connection.set_graph(self._name):
            # Another process may be at work too, so each step is chosen anew under the lock.
            while steps := plan.steps(self._done()):
                step, key = steps[0]
                with self._lock_for(step):
                    if plan.steps(done := self._done())[:1] == [(step, key)]:
                        self._run(plan, step, key)
                        self._record(done | {step.name})
                        ran += [step.name.partition("#")[0]] if step.operations else []
        return list(dict.fromkeys(ran))

    def _create(self) -> None:
        if not graph_exists(self._connection, self._name):
            create_graph(self._connection, self._name)
        if not ask(self._connection, "SELECT to_regclass(%s) IS NOT NULL", self._view):
            self._record(set())

    def _run(self, plan: _Plan, step: _Step, key: tuple[str, str]) -> None:
        try:
            with self._connection.schema_editor(atomic=False) as editor:
                for operation in step.operations:
                    state = plan.state_before(operation, step, key)
                    operation.database_forwards(step.migration.app_label, editor, state, state)
        except Exception as error:
            error.add_note(f"while running {step.name} on the graph {self._name!r}")
            raise

    def _done(self) -> set[str]:
        return set(ask(self._connection, f"SELECT array_agg(name) FROM {self._view}") or ())

    def _record(self, names: set[str]) -> None:
        items = ", ".join(map(sql.quote, sorted(names)))
        with self._connection.cursor() as cursor:
            cursor.execute(
                f"CREATE OR REPLACE VIEW {self._view} AS SELECT unnest(ARRAY[{items}]::text[]) name"
            )

    def _lock_for(self, step: _Step) -> AbstractContextManager[None]:
        in_transaction = step.migration.atomic or not step.operations
        if in_transaction or self._connection.in_atomic_block:
            return self._locked_transaction()
        return self._locked_session()

    # An index that is built concurrently waits for older transactions. So nobody may wait for its
    # builder's lock inside one, and each try is a transaction of its own.

    @contextmanager
    def _locked_transaction(self) -> Iterator[None]:
        is_outermost = self._connection.get_autocommit()
        while True:
            with transaction.atomic(self._connection.alias):
                if is_outermost:  # An older snapshot would hide a graph that another has just made.
                    self._connection.execute_query("SET TRANSACTION ISOLATION LEVEL READ COMMITTED")
                if self._call("pg_try_advisory_xact_lock"):
                    yield
                    return
            time.sleep(_LOCK_POLL)

    @contextmanager
    def _locked_session(self) -> Iterator[None]:
        while not self._call("pg_try_advisory_lock"):
            time.sleep(_LOCK_POLL)
        try:
            yield
        finally:
            self._call("pg_advisory_unlock")

    def _call(self, lock_function: str) -> bool:
        return bool(ask(self._connection, f"SELECT {lock_function}({_LOCK_KEY})", self._name))
