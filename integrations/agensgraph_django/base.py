"""Django's PostgreSQL backend, with a borrow in place of a connection."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from functools import cached_property
from traceback import walk_stack
from typing import Any

import psycopg
from asgiref.sync import sync_to_async
from django.core.exceptions import ImproperlyConfigured
from django.db import DEFAULT_DB_ALIAS, connections
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.postgresql import base as postgresql
from django.db.backends.postgresql import psycopg_any
from django.db.backends.signals import connection_created
from django.utils.asyncio import async_unsafe
from psycopg import sql
from psycopg.abc import Params

from agensgraph_pool import Connection, ConnectionPool, Deadline, Result
from agensgraph_pool.errors import GraphNotFound, ReleasedConnection

from . import _checks, _requests, _settings, _sources, _threads  # noqa: F401 (_checks registers)
from ._creation import DatabaseCreation
from ._errors import ErrorWrapper
from ._flush import DatabaseIntrospection, DatabaseOperations, existing_graph
from ._terms import Terms

__all__ = ["DatabaseWrapper"]

_NOT_THE_CALLER = ("django.", "agensgraph_django.", "contextlib")
_AROUND_CELERY_TASKS = ("DjangoWorkerFixup.on_task_prerun", "DjangoWorkerFixup.on_task_postrun")
_READ_COMMITTED = psycopg.IsolationLevel.READ_COMMITTED


class DatabaseWrapper(postgresql.DatabaseWrapper):
    creation_class = DatabaseCreation
    introspection_class = DatabaseIntrospection
    ops_class = DatabaseOperations

    _source: _sources.Source
    """Where the present or the last borrow came from."""
    _has_borrowed = False

    def __init__(self, settings_dict: dict[str, Any], alias: str = DEFAULT_DB_ALIAS) -> None:
        _settings.convert_strings(settings_dict)
        super().__init__(settings_dict, alias)
        self._terms = Terms(self)

    # Cypher.

    @async_unsafe
    def execute_query(self, query: str | sql.Composable, params: Params | None = None) -> Result:
        """Run Cypher, or SQL, on the ORM's connection and in its transaction."""
        # Test cases forbid queries, and profilers watch them, by replacing cursor().
        if self.execute_wrappers or "cursor" in self.__dict__ or self.queries_logged:
            return self._execute_watched(query, params)
        self._borrow()
        self.validate_thread_sharing()
        return self._execute(query, params)

    async def aexecute_query(
        self, query: str | sql.Composable, params: Params | None = None
    ) -> Result:
        result: Result = await self._in_request_thread("execute_query", query, params)
        return result

    def _execute_watched(self, query: str | sql.Composable, params: Params | None) -> Result:
        text = query if isinstance(query, str) else query.as_string()
        cursor: Any
        with self.cursor() as cursor:
            logs = hasattr(cursor, "debug_sql")
            with cursor.debug_sql(text, params) if logs else nullcontext():
                result: Result = cursor._execute_with_wrappers(text, params, False, self._execute)
        return result

    def _execute(self, query: str | sql.Composable, params: Params | None, *_: object) -> Result:
        self.validate_no_broken_transaction()
        conn: Connection = self.connection
        with self.wrap_database_errors:
            if self._terms.graph_is_due:
                self._terms.refuse_other_graph()
            for_the_orm = conn.prepare_threshold
            conn.prepare_threshold = self._source.options.prepare_threshold
            try:
                return conn.execute_query(query, params)
            finally:
                conn.prepare_threshold = for_the_orm

    async def _in_request_thread(self, method: str, *args: object) -> Any:
        """Awaiting code sees a wrapper of its own. The ORM's is in the request's thread."""
        return await sync_to_async(lambda: getattr(connections[self.alias], method)(*args))()

    # A deadline or a graph of one's own.

    @async_unsafe("In awaiting code, use `await connection.aset_deadline(...)`.")
    def set_deadline(self, seconds: float | str | None) -> AbstractContextManager[object]:
        """A new budget from now, for the rest of the request or, under `with`, for the block."""
        self._join_request()
        self._terms.keep_to_test()
        undo = _undoing(self._terms.set_deadline, self._terms.deadline)
        self._terms.set_deadline(Deadline(seconds))
        return undo

    @async_unsafe("In awaiting code, use `await connection.aset_graph(...)`.")
    def set_graph(self, name: str) -> AbstractContextManager[object]:
        """Another graph, for the rest of the request or, under `with`, for the block."""
        self._borrow()
        with self.wrap_database_errors:
            self.connection.graph(name)
        self._terms.keep_to_test()
        undo = _undoing(self._terms.restore_graph, self._terms.graph)
        self._terms.note_graph(name, is_due=False)
        return undo

    async def aset_deadline(self, seconds: float | str | None) -> None:
        await self._in_request_thread("set_deadline", seconds)

    async def aset_graph(self, name: str) -> None:
        await self._in_request_thread("set_graph", name)

    # The pool.

    @property
    def pool(self) -> ConnectionPool:
        """The pool for the present settings. Asking for it does not open it."""
        return _sources.find(self).pool

    def open_pool(self) -> None:
        """Connect now, so that a wrong setting fails here."""
        with self.wrap_database_errors:
            _sources.find(self).open(Deadline(None))

    def close_pool(self) -> None:
        # Celery asks for this around each task, for fear of a pool that came through its fork.
        if not _threads.locals_of(*_AROUND_CELERY_TASKS):
            _sources.close(lambda alias, _: alias == self.alias)

    def get_connection_params(self) -> dict[str, Any]:
        params = super().get_connection_params()
        return {key: value for key, value in params.items() if key not in _settings.OWN_OPTIONS}

    # The borrow.

    def _borrow(self) -> None:
        self.close_if_health_check_failed()
        self.ensure_connection()

    @async_unsafe
    def connect(self) -> None:
        """Django's own, less the work that the pool has done once for all borrows."""
        self.in_atomic_block = self.needs_rollback = False
        self.closed_in_transaction = self.errors_occurred = False
        self.savepoint_ids, self.atomic_blocks, self.run_on_commit = [], [], []
        source = self._source = _sources.find(self)
        self._join_request(source)
        self.connection = self.get_new_connection(source.params)
        self.isolation_level = source.options.isolation_level or _READ_COMMITTED
        self.autocommit = True
        if self._terms.request is None:
            _threads.end_with_side_job(self)
        self._terms.begin_borrow(source)
        if not self.settings_dict["AUTOCOMMIT"]:
            self.set_autocommit(False)
        self.init_connection_state()
        connection_created.send(sender=type(self), connection=self)

    def get_new_connection(self, conn_params: dict[str, Any]) -> Connection:
        source, terms = getattr(self, "_source", None), self._terms
        if source is None or conn_params is not source.params:  # Not called by connect().
            source = _sources.find(self)
        deadline = terms.deadline_to_borrow()
        if source.pool.closed:
            source.open(deadline)
        holder: Any = terms.request or _calling_line()
        return source.pool.getconn(None, deadline, terms.graph or source.graph, holder=holder)

    def init_connection_state(self) -> None:
        BaseDatabaseWrapper.init_connection_state(self)

    def _join_request(self, source: _sources.Source | None = None) -> None:
        if not self._has_borrowed:
            self._has_borrowed = True
            _threads.watch(self)
            _requests.notice_running_request()
        if self._terms.before_tests:
            self._terms.leave_ended_tests()
        request = _requests.in_thread()
        if self._terms.request is not None:
            return
        if request is None:
            self._terms.follow(_requests.in_context())
        else:
            self._terms.join(request, (source or _sources.find(self)).options.deadline)

    def close_if_health_check_failed(self) -> None:
        """The pool checks health. Django calls this before each cursor, so update a held borrow."""
        if self.connection is None:
            return
        if self._source.settings["NAME"] != self.settings_dict["NAME"]:
            self.close_if_idle()  # The test runner has moved on from the real database.
        self._join_request()
        if self._terms.graph_is_due and self.connection is not None:
            with self.wrap_database_errors:
                self._terms.settle_graph(self._source)

    def close_if_unusable_or_obsolete(self) -> None:
        if self.connection is not None:
            self.close()

    def close_if_idle(self) -> None:
        if not self.in_atomic_block:
            self.close()

    def close(self) -> None:
        super().close()
        self._terms.closed()

    def _close(self) -> None:
        conn, self.connection = self.connection, None
        if conn is None:
            return
        with suppress(ReleasedConnection):  # By a fork, or by the handle's own close().
            self._source.pool.putconn(conn)

    def abandon(self) -> None:
        """End the borrow on behalf of a thread or a process that is no longer there."""
        if self.connection is not None:
            self._close()
            self.closed_in_transaction = self.needs_rollback = self.in_atomic_block

    @cached_property
    def wrap_database_errors(self) -> ErrorWrapper:
        return ErrorWrapper(self)

    # Where the stock backend assumes a connection of its own.

    @async_unsafe
    def create_cursor(self, name: str | None = None) -> Any:
        conn: Connection = self.connection
        # Outside a transaction, a pooler may send the next FETCH to another server connection.
        if not name or (conn.autocommit and conn.shares_server):
            cursor: psycopg.Cursor[Any] = conn.cursor()
        else:
            on_server = self.settings_dict["OPTIONS"].get("server_side_binding") is True
            factory: Any = psycopg.ServerCursor if on_server else postgresql.ServerSideCursor
            conn.server_cursor_factory = factory
            cursor = conn.cursor(name, scrollable=False, withhold=conn.autocommit)
        if self.timezone != self._source.timezone:
            psycopg_any.register_tzloader(self.timezone, cursor)
        return cursor

    def ensure_timezone(self) -> bool:
        if self.connection is None:
            return False
        if self.timezone != self._source.timezone:
            psycopg_any.register_tzloader(self.timezone, self.connection)
        return bool(self._configure_timezone(self.connection))  # type: ignore[attr-defined]

    def prepare_database(self) -> None:
        """`migrate` calls this first."""
        super().prepare_database()
        graph = _sources.find(self).options.graph
        if graph and not existing_graph(self):
            with self.wrap_database_errors:
                if not self.connection.info.parameter_status("agversion"):
                    raise GraphNotFound.named(graph, on_agensgraph=False)
                self._create_graph(graph)
            self._borrow()

    def _create_graph(self, graph: str) -> None:
        """A graph is a schema. Over an existing one, IF NOT EXISTS would damage the catalog."""
        conn: Connection = self.connection
        with conn.transaction():
            try:
                conn.execute(sql.SQL("CREATE GRAPH {}").format(sql.Identifier(graph)))
                clashes = conn.execute_query("SELECT current_schema()").records == [(graph,)]
            except psycopg.errors.DuplicateSchema:
                clashes = True
            if clashes:
                raise ImproperlyConfigured(
                    f"the graph cannot be named {graph!r}: that is an existing schema, or the one "
                    "that Django's tables would go in, as a schema named like the user is. Choose "
                    f'another name in DATABASES[{self.alias!r}]["OPTIONS"]["graph"]'
                )

    def _nodb_cursor(self) -> AbstractContextManager[Any]:
        """Creating and dropping databases needs no pool, and must leave none behind."""
        settings = _settings.snapshot(self.settings_dict)
        for name in _settings.OWN_OPTIONS:
            settings["OPTIONS"].pop(name, None)
        stock: Any = postgresql.DatabaseWrapper(settings, self.alias)
        cursor: AbstractContextManager[Any] = stock._nodb_cursor()
        return cursor


def _undoing(restore: Callable[[Any], None], before: object) -> ExitStack:
    stack = ExitStack()
    stack.callback(restore, before)
    return stack


def _calling_line() -> str | None:
    for frame, line in walk_stack(sys._getframe()):
        if not frame.f_globals.get("__name__", "").startswith(_NOT_THE_CALLER):
            return f"{frame.f_code.co_filename}:{line} in {frame.f_code.co_name}"
    return None
