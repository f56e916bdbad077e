"""One borrow by one of Django's connections: what it follows, and when it may end."""

import os
from contextlib import suppress
from weakref import ref

import psycopg
from psycopg.pq import TransactionStatus

from agensgraph_pool import Connection
from agensgraph_pool.errors import GraphNotFound, ReleasedConnection
from agensgraph_pool.pool import calling_line
from agensgraph_pool.scope import Phase, Scope, Tenant, current_scope

from . import _scopes, _threads
from ._errors import graph_is_missing
from ._requests import served_here
from ._scopes import Stage, ViewTenant
from ._sources import Source

_NOT_THE_CALLER = ("django.", "agensgraph_django.", "asgiref.", "contextlib")
_NO_TENANT = Tenant()
_UNKNOWN = Scope()
_NOT_READ = (
    "the view set a setting whose name was not plain to see, so its streamed body cannot be given "
    "the same tenant. Give it to `connection.set_settings()`"
)


class Borrow:
    """A request's own lasts to its end. Any other ends once nothing on the connection is needed."""

    _open_cursors = 0
    _keeps_state = False
    """Whether something ran that may have left state on the session, such as a `SET`."""
    _kept_state_before_transaction = _last_is_trusted = False
    _job: "ref[_threads.Job] | None" = None
    _default_graph: str | None = None
    """The configured graph, where the connection may not start on it."""

    def __init__(self, source: Source) -> None:
        self.source, self.process = source, os.getpid()
        self.request = request = served_here()
        self._changes_seen = request.changes if request else 0
        scope = current_scope()
        # The core follows one scope by itself: the holder, or else the one that was current.
        inherited = request or scope
        follows = scope is inherited and source.alias == _scopes.main_alias()
        self._deadline_from = self._followed = inherited if follows else _UNKNOWN
        if source.pool.closed:
            source.open(_scopes.deadline_of(scope, source.alias))
        self.conn: Connection = source.pool.getconn(
            deadline=None if follows else _scopes.deadline_of(scope, source.alias),
            holder=request or (scope and scope.name) or calling_line(_NOT_THE_CALLER),
        )
        self._unreturned = [self.conn]
        self._tenant = (inherited and inherited.known_tenant(source.pool)) or _NO_TENANT
        self.lacks_graph = source.lacks_graph
        if source.found_graph_late:
            self._default_graph, self._followed = source.graph, _UNKNOWN
        if request and request.view_tenants:
            self._followed = _UNKNOWN
        if request is None:
            self.conn.managed = True
            self.trust_last_statement()
            self._join_job()

    def _join_job(self) -> None:
        """What a request runs in another thread must leave nothing for that thread's next job."""
        if _scopes.current_request():
            job = _threads.current_job()
            job.on_end(self.source, self.end_job)
            self._job = ref(job)

    # The graph, the settings and the deadline.

    def follow_scope(self) -> None:
        """Take those of the running context, since one connection serves all tasks of a thread."""
        scope = current_scope()
        changes = self.request.changes if self.request else 0
        if scope is self._followed and changes == self._changes_seen:
            return
        chosen = scope.tenant(self.source.pool) if scope else _NO_TENANT
        # A lost connection follows too: behind a pooler, its next statement gets a new one.
        with suppress(ReleasedConnection):
            self._use(Tenant(chosen.graph or self._default_graph, chosen.settings))
        self._changes_seen = changes
        self._followed = scope if scope is self._deadline_from else _UNKNOWN
        if self._followed is _UNKNOWN:
            self._deadline_from = _UNKNOWN
            self.conn.deadline = _scopes.deadline_of(scope, self.source.alias)

    def _use(self, tenant: Tenant) -> None:
        """Change as little as will do, so that a graph that the program has `SET` can stay."""
        old = self._tenant
        if view := self._view_tenant():
            tenant = view.applied_to(tenant)
        if tenant != old:
            settings = dict(tenant.settings)
            drops_some = not settings.keys() >= dict(old.settings).keys()
            if view or drops_some:
                self.conn.use_tenant(tenant)
            elif tenant.settings != old.settings:
                self.conn.settings = settings  # This merges.
            if tenant.graph != old.graph:
                self.conn.use_graph(tenant.graph)
        self._tenant = tenant

    def before_commit(self) -> None:
        """The commit ends a view's local role and settings, and its streamed body is yet to run."""
        request = served_here()
        if request and request.has_streamed_body and request.phase is Phase.OPEN:
            self._note_view_tenant(request)

    def _note_view_tenant(self, request: _scopes.Request) -> None:
        if (alias := self.source.alias) not in request.view_tenants:
            request.view_tenants[alias] = ViewTenant(self._tenant, None)
            with suppress(psycopg.ProgrammingError):
                request.view_tenants[alias] = ViewTenant(self._tenant, self.conn.read_tenant())

    def _view_tenant(self) -> ViewTenant | None:
        """What the view ran under, if the running code is its streamed body."""
        request = served_here()
        if request and request.phase is Phase.STREAMING:
            return request.view_tenants.get(self.source.alias)
        return None

    def refuse_unknown_tenant(self) -> None:
        if (view := self._view_tenant()) and view.seen is None:
            raise psycopg.ProgrammingError(_NOT_READ)

    def hand_over(self) -> bool:
        """Whether to end for a new request, while its own has a body that may never be read."""
        request = self.request
        if not request or request.stage is not Stage.PAUSED:
            return False
        if served_here() in (None, request.caller):
            return False
        with suppress(psycopg.Error):  # Then its body is refused.
            self._note_view_tenant(request)
        return True

    def require_graph(self, graph: str | None) -> None:
        """Raises GraphNotFound, and then changes nothing."""
        self.check_last_statement()
        self.conn.graph(graph)
        self.trust_last_statement()
        self._tenant, self._followed = Tenant(graph, self._tenant.settings), _UNKNOWN

    def look_for_graph(self) -> None:
        """The configured graph is waiting for `migrate`, which needs no restart of the server."""
        if self._tenant.graph or self.conn.info.transaction_status == TransactionStatus.INERROR:
            return
        with suppress(GraphNotFound):
            self.require_graph(self.source.options.graph)
            self._default_graph, self.lacks_graph = self.source.options.graph, False
            if self.conn.autocommit:  # A transaction may yet roll its new graph back.
                self.source.found_graph()

    def refuse_other_graph(self) -> None:
        """While ours is missing, Cypher must not fall to a default of the database or the role."""
        query = "SELECT current_setting('graph_path', true)"
        if not self._tenant.graph and self.conn.execute_query(query).records[0][0]:
            raise graph_is_missing(self.source.alias, self.source.options.graph)

    # What keeps it from ending.

    def open_cursor(self) -> None:
        self._open_cursors += 1

    def close_cursor(self) -> None:
        self._open_cursors -= 1

    def keep(self) -> None:
        self._keeps_state = True

    def forget_state(self) -> None:
        """What has run so far is run again for each borrow, or is no longer needed."""
        self._keeps_state = False
        self.trust_last_statement()

    def before_transaction(self) -> None:
        if self.request is None:
            self.check_last_statement()
            self._kept_state_before_transaction = self._keeps_state

    def after_rollback(self) -> None:
        """What a lost transaction set is not missed, so a new connection can take over."""
        if self.conn.closed and not self._kept_state_before_transaction:
            self.forget_state()

    def trust_last_statement(self) -> None:
        """It was the ORM's or ours. After a read, one that bypasses Django can still be noticed."""
        self._last_is_trusted = not self.conn.last_was_read

    def check_last_statement(self) -> None:
        if not (self._last_is_trusted or self.conn.last_was_read):
            self._keeps_state = True

    def check_new_statement(self) -> None:
        self._last_is_trusted = False
        self.check_last_statement()

    @property
    def serves_request(self) -> bool:
        return self.request is not None and self.request.phase is not Phase.ENDED

    @property
    def is_needed(self) -> bool:
        if self.serves_request:
            return True
        if not self._unreturned:
            return False
        if self._is_in_use:
            return True
        if self.request or self._is_of_another_job():
            return False
        self.check_last_statement()
        return self._keeps_state

    @property
    def _is_in_use(self) -> bool:
        conn = self.conn
        return bool(self._open_cursors) or not conn.autocommit or not (conn.idle or conn.closed)

    def _is_of_another_job(self) -> bool:
        if self._job:
            return not _scopes.current_request() or self._job() is not _threads.current_job()
        return bool(_scopes.current_request() and not served_here())

    # Its end, which may come from any thread.

    def end_job(self) -> None:
        if not self._is_in_use:
            self.end()

    def end(self) -> None:
        try:
            conn = self._unreturned.pop()  # Of two threads, only one gets it.
        except IndexError:
            return
        if self.process == os.getpid():  # After a fork the socket is still the parent's.
            conn.close()  # Which returns it, unless the program has done that itself.
