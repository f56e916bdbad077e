"""Django's PostgreSQL backend, with a borrow in place of a connection."""

import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from typing import Any, cast

import psycopg
from asgiref.sync import sync_to_async
from django.db import DEFAULT_DB_ALIAS, connections
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.postgresql import base as postgresql
from django.db.backends.signals import connection_created
from django.db.backends.utils import CursorWrapper
from django.utils.asyncio import async_unsafe
from psycopg import sql
from psycopg.abc import Params

from agensgraph_pool import Connection, ConnectionPool, Deadline, Result

from . import (
    _callbacks,
    _checks,  # noqa: F401 (it registers them)
    _cursors,
    _graphs,
    _requests,
    _scopes,
    _settings,
    _sources,
    _testing,
    _threads,
    _time_zones,
)
from ._borrow import Borrow
from ._creation import DatabaseCreation
from ._database_operations import DatabaseIntrospection, DatabaseOperations
from ._errors import ErrorWrapper
from .django_hooks import PooledBackend

__all__ = ["DatabaseWrapper"]

_READ_COMMITTED = psycopg.IsolationLevel.READ_COMMITTED


class DatabaseWrapper(PooledBackend):
    creation_class = DatabaseCreation
    introspection_class = DatabaseIntrospection
    ops_class = DatabaseOperations

    borrow: Borrow | None = None
    _source: _sources.Source | None = None
    _thread_watch: object = None
    _is_preparing = False
    """Whether Django is between asking for a connection and the cursor or block that uses it."""

    def __init__(self, settings_dict: dict[str, Any], alias: str = DEFAULT_DB_ALIAS) -> None:
        _settings.convert_strings(settings_dict)
        super().__init__(settings_dict, alias)
        self._thread = threading.get_ident()

    # Cypher.

    def execute_query(self, query: str | sql.Composable, params: Params | None = None) -> Result:
        """Run Cypher, or SQL, on the ORM's connection and in its transaction."""
        with self.cursor() as cursor:
            return _cursors.run_through(cursor, self._run_query, query, params)

    async def aexecute_query(
        self, query: str | sql.Composable, params: Params | None = None
    ) -> Result:
        # Async code sees a wrapper of its own. The ORM's is in the thread of `sync_to_async`.
        return await sync_to_async(lambda: self._of_this_thread().execute_query(query, params))()

    def _run_query(self, query: str | sql.Composable, params: Params | None = None) -> Result:
        borrow = self.borrow
        assert borrow
        conn = borrow.conn
        if borrow.lacks_graph:
            borrow.refuse_other_graph()
        for_the_orm = conn.prepare_threshold
        conn.prepare_threshold = borrow.source.options.prepare_threshold
        try:
            return conn.execute_query(query, params)
        finally:
            conn.prepare_threshold = for_the_orm

    def _of_this_thread(self) -> "DatabaseWrapper":
        return cast(DatabaseWrapper, connections[self.alias])

    # A graph, settings or a deadline of one's own. Under `with`, each holds for the block.

    @async_unsafe("In async code, use `await connection.aset_graph(...)`.")
    def set_graph(self, name: str) -> AbstractContextManager[object]:
        """Another graph, for the rest of the request, the task or the job."""
        with self.cursor(), self.wrap_database_errors:
            assert self.borrow
            self.borrow.require_graph(name)
        return self._change("graph", name)

    @async_unsafe("In async code, use `await connection.aset_settings(...)`.")
    def set_settings(self, settings: Mapping[str, object]) -> AbstractContextManager[object]:
        """Settings such as a tenant's `role`, merged by name with those set before."""
        if not isinstance(settings, Mapping):
            raise TypeError(f"set_settings() takes a dict, got {type(settings).__name__}")
        return self._change("settings", dict(settings))

    @async_unsafe("In async code, use `await connection.aset_deadline(...)`.")
    def set_deadline(self, seconds: float | str | None) -> AbstractContextManager[object]:
        """A new budget, counted from now."""
        return self._change("deadline", Deadline(seconds))

    async def aset_graph(self, name: str) -> None:
        await self._set_for_task("set_graph", name)

    async def aset_settings(self, settings: Mapping[str, object]) -> None:
        await self._set_for_task("set_settings", settings)

    async def aset_deadline(self, seconds: float | str | None) -> None:
        await self._set_for_task("set_deadline", seconds)

    @sync_to_async
    def _set_for_task(self, method: str, value: object) -> None:
        getattr(self._of_this_thread(), method)(value)
        _scopes.keep_past_job()

    def _change(self, name: str, value: object) -> AbstractContextManager[object]:
        self._watch_thread()
        if not (request := _requests.served_here()):
            _testing.undo_after_each_test()
        pool = (self.borrow.source if self.borrow else self._find_source()).pool
        return _scopes.Change(self.alias, pool, request).apply(name, value)

    @cached_property
    def wrap_database_errors(self) -> ErrorWrapper:
        return ErrorWrapper(self, before=self._follow_scope)

    def _follow_scope(self) -> None:
        if self.borrow:
            self.borrow.follow_scope()

    # The pool.

    @property
    def pool(self) -> ConnectionPool:
        """The pool for the present settings. Asking for it does not open it."""
        return self._find_source().pool

    def _find_source(self) -> _sources.Source:
        source = _sources.find(self)
        if source is not self._source:
            self._source = source
            _scopes.move_choice(self.alias, source.pool)
        return source

    def open_pool(self) -> None:
        """Connect now, so that a wrong setting fails here."""
        source = self._find_source()
        with self.wrap_database_errors:
            source.open(_scopes.UNLIMITED)

    def close_pool(self) -> None:
        # Celery asks for this around each task, for fear of a pool that came through its fork.
        if not ((celery := sys.modules.get("celery")) and celery.current_task):
            _sources.close(lambda alias, _: alias == self.alias)

    def get_connection_params(self) -> dict[str, Any]:
        params = super().get_connection_params()
        return {key: value for key, value in params.items() if key not in _settings.OWN_OPTIONS}

    # Borrowing.

    def close_if_health_check_failed(self) -> None:
        """The pool checks health. Django calls this before it makes a cursor or a transaction."""
        self._is_preparing = True

    def ensure_connection(self) -> None:
        is_preparing = self._is_preparing
        if self.borrow and self._must_return(self.borrow):
            self._abandon()
        super().ensure_connection()
        borrow = self.borrow
        assert borrow
        if borrow.lacks_graph:
            with self.wrap_database_errors:
                borrow.look_for_graph()
        if not is_preparing:
            borrow.keep()  # The caller is about to use `connection.connection`.

    def _must_return(self, borrow: Borrow) -> bool:
        if borrow.process != os.getpid():
            return True
        if self.in_atomic_block:
            return False
        if borrow.serves_request:
            return borrow.hand_over()
        return not borrow.is_needed or borrow.source.settings["NAME"] != self.settings_dict["NAME"]

    def connect(self) -> None:
        """Django's own, less the work that the pool has done once for all borrows."""
        self.in_atomic_block = self.needs_rollback = False
        self.closed_in_transaction = self.errors_occurred = False
        self.savepoint_ids, self.atomic_blocks, self.run_on_commit = [], [], []
        self._watch_thread()
        source = self._find_source()
        if self.borrow:
            self.return_connection()
        self.borrow = borrow = Borrow(source)
        self.connection, self.autocommit = borrow.conn, True
        self.isolation_level = source.options.isolation_level or _READ_COMMITTED
        if borrow.request:
            borrow.request.return_at_end(self.return_connection_if_idle)
        self._set_up(borrow)

    def _set_up(self, borrow: Borrow) -> None:
        is_preparing = self._is_preparing
        borrow.open_cursor()  # So that the cursors of receivers do not end the borrow.
        try:
            if not self.settings_dict["AUTOCOMMIT"]:
                self.set_autocommit(False)
            self.init_connection_state()
            if connection_created.receivers:
                connection_created.send(sender=type(self), connection=self)
                borrow.forget_state()
        finally:
            borrow.close_cursor()
            self._is_preparing = is_preparing
        if not is_preparing:
            borrow.keep()

    def get_new_connection(self, conn_params: dict[str, Any]) -> Connection:
        """For callers that want a connection besides Django's. Its `close()` returns it."""
        source = self._find_source()
        if source.pool.closed:
            source.open(_scopes.UNLIMITED)
        return source.pool.getconn()

    def init_connection_state(self) -> None:
        BaseDatabaseWrapper.init_connection_state(self)

    def _watch_thread(self) -> None:
        if self._thread_watch is None:
            self._thread_watch = _threads.on_thread_end(self._end_with_thread)
            _requests.notice_running_request()

    # Returning.

    def return_connection(self) -> None:
        borrow, self.borrow, self.connection = self.borrow, None, None
        if borrow:
            borrow.end()

    def return_connection_if_idle(self) -> None:
        """The collector may call this, in any thread and at any moment."""
        borrow = self.borrow
        if not borrow or self.in_atomic_block or self._is_preparing:
            return
        if self._thread == threading.get_ident() and not borrow.is_needed:
            self.return_connection()

    def close_if_unusable_or_obsolete(self) -> None:
        if self.borrow and self.borrow.process != os.getpid():
            self._abandon()
        if self.borrow:
            self.close()
        else:
            _scopes.end_job(self.alias)

    def close(self) -> None:
        super().close()
        _scopes.end_job(self.alias)

    def _end_with_thread(self) -> None:
        if not self.allow_thread_sharing:
            self._abandon()

    def _abandon(self) -> None:
        self.return_connection()
        self.closed_in_transaction = self.needs_rollback = self.in_atomic_block

    # Transactions.

    def get_autocommit(self) -> bool:
        if self.borrow and self.borrow.process == os.getpid():
            return bool(self.autocommit)
        if self.settings_dict["AUTOCOMMIT"] and not (self.borrow or self.in_atomic_block):
            return True
        return super().get_autocommit()

    def set_autocommit(self, autocommit: bool, *args: Any, **kwargs: Any) -> None:
        try:
            super().set_autocommit(autocommit, *args, **kwargs)
        finally:
            self._is_preparing = False
        if autocommit:
            self.return_connection_if_idle()
        elif self.borrow:
            self.borrow.before_transaction()

    def commit(self) -> None:
        if self.borrow:
            with self.wrap_database_errors:
                self.borrow.before_commit()
        super().commit()

    def rollback(self) -> None:
        super().rollback()
        if self.borrow:
            self.borrow.after_rollback()

    def on_commit(self, func: Callable[[], object], robust: bool = False) -> None:
        if self.in_atomic_block and callable(func):
            func = _callbacks.under_present_tenant(func)
        super().on_commit(func, robust)

    def run_and_clear_commit_hooks(self) -> None:
        self.run_on_commit = [
            (savepoints, _callbacks.ready_to_run(func), robust)
            for savepoints, func, robust in self.run_on_commit
        ]
        super().run_and_clear_commit_hooks()

    # Cursors.

    def create_cursor(self, name: str | None = None) -> Any:
        borrow = self.borrow
        assert borrow
        borrow.refuse_unknown_tenant()
        conn = borrow.conn
        # Outside a transaction, a pooler may send the next FETCH to another server connection.
        if not name or (conn.autocommit and conn.shares_server):
            cursor: psycopg.Cursor[Any] = conn.cursor()
        else:
            on_server = self.settings_dict["OPTIONS"].get("server_side_binding") is True
            factory: Any = psycopg.ServerCursor if on_server else postgresql.ServerSideCursor
            conn.server_cursor_factory = factory
            cursor = conn.cursor(name, scrollable=False, withhold=conn.autocommit)
        return cursor

    def make_cursor(self, cursor: Any) -> Any:
        kind = CursorWrapper if self.borrow and self.borrow.request else _cursors.Cursor
        wrapped = kind(cursor, self)
        self._is_preparing = False
        return wrapped

    def make_debug_cursor(self, cursor: Any) -> Any:
        wrapped = _cursors.DebugCursor(cursor, self)
        self._is_preparing = False
        return wrapped

    @contextmanager
    def temporary_connection(self) -> Iterator[Any]:
        """Django's own ends with `close()`, which would drop the graph and the settings too."""
        with self.cursor() as cursor:
            yield cursor

    # Where the stock backend assumes a connection of its own.

    def ensure_timezone(self) -> bool:
        if not (borrow := self.borrow):
            return False
        _time_zones.register_loader(borrow.conn, self.timezone, self.timezone_name)
        return _time_zones.set_on_session(borrow.conn, self.timezone_name)

    def prepare_database(self) -> None:
        """`migrate` calls this first."""
        super().prepare_database()
        graph = self._find_source().options.graph
        if graph and not _graphs.graph_exists(self, graph):
            _graphs.create_graph(self, graph)
            self.cursor().close()  # The next cursor finds the graph.
