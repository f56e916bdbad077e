"""Django's PostgreSQL backend, with a borrow in place of a connection."""

import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property, partial
from typing import Any, Self, TypeVar, cast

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

from agensgraph_pool import Connection, ConnectionPool, Deadline, Result, SentStatement
from agensgraph_pool.scope import Phase

from . import (
    _checks,  # noqa: F401 (it registers them)
    _cursors,
    _graphs,
    _owners,
    _requests,
    _scopes,
    _settings,
    _sources,
    _testing,
    _time_zones,
)
from ._atomic import Transactions
from ._checkout import Checkout
from ._creation import DatabaseCreation
from ._database_operations import DatabaseIntrospection, DatabaseOperations
from ._errors import ErrorWrapper

__all__ = ["DatabaseWrapper"]

T = TypeVar("T")
Query = str | sql.Composable


class DatabaseWrapper(Transactions):
    creation_class = DatabaseCreation
    introspection_class = DatabaseIntrospection
    ops_class = DatabaseOperations

    _is_new = True

    def __init__(self, settings_dict: dict[str, Any], alias: str = DEFAULT_DB_ALIAS) -> None:
        _settings.convert_strings(settings_dict)
        super().__init__(settings_dict, alias)
        self._begun = {}

    # Cypher.

    def execute_query(
        self, query: Query, params: Params | None = None, *, skip_guards: Iterable[str] = ()
    ) -> Result:
        """Run Cypher, or SQL, on the ORM's connection and in its transaction."""
        with self.cursor() as cursor:
            return _cursors.run_through(cursor, partial(self._run, skip_guards), query, params)

    async def aexecute_query(
        self, query: Query, params: Params | None = None, *, skip_guards: Iterable[str] = ()
    ) -> Result:
        return await self._in_thread(
            lambda it: it.execute_query(query, params, skip_guards=skip_guards)
        )

    def as_sent(
        self, query: Query, params: Params | None = None, *, skip_guards: Iterable[str] = ()
    ) -> SentStatement:
        """What `execute_query()` would send, and the guards that changed it."""
        with self.cursor(), self.wrap_database_errors:
            conn: Connection = self.connection
            return conn.as_sent(query, params, skip_guards=skip_guards)

    def _run(
        self, skip_guards: Iterable[str], query: Query, params: Params | None = None
    ) -> Result:
        checkout = self.checkout
        assert checkout
        conn = checkout.conn
        if checkout.lacks_graph:
            checkout.refuse_other_graph()
        for_the_orm = conn.prepare_threshold
        conn.prepare_threshold = checkout.source.prepare_threshold
        try:
            return conn.execute_query(query, params, skip_guards=skip_guards)
        finally:
            conn.prepare_threshold = for_the_orm

    async def _in_thread(self, call: Callable[[Self], T]) -> T:
        """Async code sees a wrapper of its own. The ORM's is in the thread of `sync_to_async`."""
        return await sync_to_async(lambda: call(cast(Self, connections[self.alias])))()

    # A graph, settings or a deadline of one's own. Under `with`, each holds for the block.

    @async_unsafe("In async code, use `await connection.aset_graph(...)`.")
    def set_graph(self, name: str) -> AbstractContextManager[object]:
        """Another graph, for the rest of the request, the task or the job."""
        self._owner()  # It may open the first request's scope, which must come before ours.
        with _scopes.without_graph(self.alias, self.pool), self.cursor(), self.wrap_database_errors:
            conn: Connection = self.connection
            conn.require_graph(name)
        return self._call(name)

    @async_unsafe("In async code, use `await connection.aset_settings(...)`.")
    def set_settings(self, settings: Mapping[str, object]) -> AbstractContextManager[object]:
        """Settings such as a tenant's `role`, merged by name with those set before."""
        if not isinstance(settings, Mapping):
            raise TypeError(f"set_settings() takes a dict, got {type(settings).__name__}")
        return self._call(settings)

    @async_unsafe("In async code, use `await connection.aset_deadline(...)`.")
    def set_deadline(self, seconds: float | str | None) -> AbstractContextManager[object]:
        """A new budget, counted from now."""
        return self._call(Deadline(seconds))

    async def aset_graph(self, name: str) -> None:
        await self._in_thread(lambda it: it.set_graph(name))

    async def aset_settings(self, settings: Mapping[str, object]) -> None:
        await self._in_thread(lambda it: it.set_settings(settings))

    async def aset_deadline(self, seconds: float | str | None) -> None:
        await self._in_thread(lambda it: it.set_deadline(seconds))

    def _call(self, choice: _scopes.Choice) -> AbstractContextManager[object]:
        if isinstance(self._owner(), _owners.Thread):
            _testing.before_call(self)
        return _scopes.Call(self.alias, self.pool, choice)

    @cached_property
    def wrap_database_errors(self) -> ErrorWrapper:
        return ErrorWrapper(self)

    # The pool.

    @property
    def pool(self) -> ConnectionPool:
        """The pool for the present settings. Asking for it does not open it."""
        return _sources.find(self).pool

    def open_pool(self) -> None:
        """Connect now, so that a wrong setting fails here."""
        with self.wrap_database_errors:
            _sources.find(self).open(_scopes.UNLIMITED)

    def close_pool(self) -> None:
        # Celery asks for this around each task, for fear of a pool that came through its fork.
        if not ((celery := sys.modules.get("celery")) and celery.current_task):
            _sources.close(lambda alias, _: alias == self.alias)

    def get_connection_params(self) -> dict[str, Any]:
        return _settings.without_own(super().get_connection_params())

    # Borrowing.

    def close_if_health_check_failed(self) -> None:
        """The pool checks health."""

    def ensure_connection(self) -> None:
        self._drop_if_ended()
        if not self.in_atomic_block:
            self._find_checkout()
        if self.connection is None:
            super().ensure_connection()
        if (checkout := self.checkout) and checkout.lacks_graph:
            with self.wrap_database_errors:
                checkout.look_for_graph()

    def _owner(self) -> _owners.Owner:
        if self._is_new:
            self._is_new = False
            _requests.notice_running_request()
        if request := _scopes.served_here():
            return request
        if _scopes.current_request():
            return _owners.current_executor_call()
        local: dict[str, _owners.Thread] = vars(self._thread_local)
        return local.get("owner") or local.setdefault("owner", _owners.Thread())

    @cached_property
    def _thread_local(self) -> threading.local:
        """Made at first use, since gevent replaces the class."""
        return threading.local()

    def _find_checkout(self) -> None:
        checkout = self.checkout
        if checkout and checkout.request and checkout.request.phase is Phase.OPEN:
            return
        owner = self._owner()
        if not checkout or not checkout.serves(owner):
            if checkout and self not in getattr(checkout.owner(), "checkouts", ()):
                checkout.end()  # Its owner has ended.
            self.checkout = checkout = owner.checkouts.get(self)
            self.connection = checkout and checkout.conn
            if checkout and self.closed_in_transaction:  # That was another owner's connection.
                self.closed_in_transaction = self.needs_rollback = False
                self.autocommit = checkout.conn.autocommit
        if checkout and (checkout.borrow.has_ended or self._has_moved(checkout)):
            self.return_connection()

    def _has_moved(self, checkout: Checkout) -> bool:
        """The test runner changes NAME in place, and then no borrow may stay, whatever it holds."""
        if checkout.borrow.is_detached and not checkout.in_transaction:
            return checkout.borrow.pool_has_closed or _sources.find(self) is not checkout.source
        return bool(checkout.source.settings["NAME"] != self.settings_dict["NAME"])

    def connect(self) -> None:
        """Django's own, less the work that the pool has done once for all borrows."""
        self.in_atomic_block = self.needs_rollback = False
        self.closed_in_transaction = self.errors_occurred = False
        self.savepoint_ids, self.atomic_blocks, self.run_on_commit = [], [], []
        if self.checkout:
            self.return_connection()
        source, owner = _sources.find(self), self._owner()
        self.checkout = owner.checkouts[self] = checkout = Checkout(source, owner)
        self.connection, self.autocommit = checkout.conn, True
        self.isolation_level = source.isolation_level or psycopg.IsolationLevel.READ_COMMITTED
        if not self.settings_dict["AUTOCOMMIT"]:
            self.set_autocommit(False)
        self.init_connection_state()
        if connection_created.receivers:
            connection_created.send(sender=type(self), connection=self)
        if not checkout.request:
            checkout.detach_if_idle()

    def get_new_connection(self, conn_params: dict[str, Any]) -> Connection:
        """For callers that want a connection besides Django's. Its `close()` returns it."""
        self.open_pool()
        return self.pool.getconn()

    def init_connection_state(self) -> None:
        BaseDatabaseWrapper.init_connection_state(self)

    # Returning.

    def return_connection(self) -> None:
        checkout, self.checkout, self.connection = self.checkout, None, None
        if checkout:
            if owner := checkout.owner():
                owner.checkouts.pop(self, None)
            checkout.end()

    def _drop_if_ended(self) -> None:
        """A borrow ends with its owner or at a fork, after which gevent may refuse `close()`."""
        if self.checkout and self.checkout.borrow.has_ended:
            self.return_connection()
            self.closed_in_transaction = self.needs_rollback = self.in_atomic_block

    def close_if_unusable_or_obsolete(self) -> None:
        self._drop_if_ended()
        if not (checkout := self.checkout):
            _scopes.end_job(self.alias)
        elif not checkout.is_needed_to_the_end:
            self.close()

    def close(self) -> None:
        super().close()
        _scopes.end_job(self.alias)

    def get_autocommit(self) -> bool:
        """Django's own would borrow a connection to answer."""
        if self.checkout and not self.checkout.borrow.has_ended:
            return bool(self.autocommit)
        if self.settings_dict["AUTOCOMMIT"] and not (self.checkout or self.in_atomic_block):
            return True
        return super().get_autocommit()

    # Cursors.

    def create_cursor(self, name: str | None = None) -> psycopg.Cursor[Any]:
        conn: Connection = self.connection
        # Outside a transaction, a pooler may send the next FETCH to another server connection.
        if not name or (conn.autocommit and conn.shares_server):
            return conn.cursor()
        on_server = self.settings_dict["OPTIONS"].get("server_side_binding") is True
        factory = psycopg.ServerCursor if on_server else postgresql.ServerSideCursor
        conn.server_cursor_factory = _cursors.pinning(factory)
        return conn.cursor(name, scrollable=False, withhold=conn.autocommit)

    def make_cursor(self, cursor: object) -> CursorWrapper:
        return (CursorWrapper if hasattr(cursor, "name") else _cursors.FetchedCursor)(cursor, self)

    @contextmanager
    def temporary_connection(self) -> Iterator[CursorWrapper]:
        """Django's own ends with `close()`, which would drop the graph and the settings too."""
        with self.cursor() as cursor:
            yield cursor

    # Where the stock backend assumes a connection of its own.

    def ensure_timezone(self) -> bool:
        if not (checkout := self.checkout):
            return False
        _time_zones.register_loader(checkout.conn, self.timezone, self.timezone_name)
        return _time_zones.set_on_session(checkout.conn, self.timezone_name)

    def prepare_database(self) -> None:
        """`migrate` calls this first."""
        super().prepare_database()
        graph = _sources.find(self).graph
        if graph and not _graphs.graph_exists(self, graph):
            _graphs.create_graph(self, graph)
            self.cursor().close()  # The next cursor finds the graph.
