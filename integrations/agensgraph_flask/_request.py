"""One request's scope and connection, from its arrival to the end of its response."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from contextvars import Context, ContextVar, copy_context
from functools import partial
from threading import Lock
from typing import Any

import flask
import psycopg
from agensgraph_pool.following import Gate, HeldTenant

from agensgraph_pool import Connection, ConnectionPool, Deadline
from agensgraph_pool.errors import ReleasedConnection
from agensgraph_pool.scope import Participant, Phase, Scope, current_scope

from ._stalls import StallWatch

_current: ContextVar["Request | None"] = ContextVar("agensgraph_flask_request", default=None)


class Request:
    def __init__(
        self, pool: ConnectionPool, deadline: float | str | None, graph: Any, settings: Any
    ) -> None:
        self.scope = Scope(Deadline(deadline), name=self, inherit=False)
        self.scope.assign(pool, self._bound(graph), self._bound(settings))
        self.commit_failed = False
        self._gate: Gate | None = None
        self._pool, self._route = pool, "a request"
        self._conn: Connection | None = None
        self._tenant: HeldTenant
        self._watch: StallWatch | None = None
        self._flask_contexts: Mapping[ContextVar[Any], Any] = {}
        self._borrowing = Lock()
        self._view_context: Context | None = None

    def __str__(self) -> str:
        return self._route

    def open(self) -> None:
        self.scope.open(as_root=True)
        _current.set(self)

    def note_route(self) -> None:
        """Logs get the route's pattern, since the URL itself holds parameters."""
        self._route = f"{flask.request.method} {flask.request.url_rule or '(no route)'}"

    @property
    def is_dispatched(self) -> bool:
        return bool(self._flask_contexts) or self.scope.phase is Phase.ENDED

    def note_flask_contexts(self, contexts: Mapping[ContextVar[Any], Any]) -> None:
        self._flask_contexts = contexts

    def context_without_flask(self) -> Context:
        context = Context()
        for variable, value in copy_context().items():
            if variable not in self._flask_contexts:
                context.run(variable.set, value)
        return context

    def note_failure(self) -> None:
        """Roll back at once, or a handler that commits would store the view's half-done work."""
        self._gate = gate = self._gate or Gate()
        gate.admit_caller()
        if self.scope.phase is not Phase.OPEN or not (conn := self._conn):
            return
        gate.guard(conn, self._tenant)
        for session in self._take_participants():
            with suppress(Exception):
                session.finish(False)
        conn.undo_work()

    @property
    def failed(self) -> bool:
        """Whether the response comes from an exception, whatever its status."""
        return self._gate is not None

    def _take_participants(self) -> list[Participant]:
        # An async session is on some other borrow, which has ended with its view's event loop.
        return [each for each in self.scope.take_participants() if not each.is_async]

    def _bound(self, choice: Any) -> Any:
        return partial(self._ask, choice) if callable(choice) else choice

    def _ask(self, chooser: Callable[[flask.Request], Any]) -> Any:
        scope = current_scope()  # The core's for a chooser: it has the deadline, and no tenant.
        assert scope

        def ask() -> Any:
            _current.set(None)  # Its own get_conn() would wait for its answer.
            for variable, context in self._flask_contexts.items():
                variable.set(context)  # A nested app_context() has an empty `g`.
            scope.activate()
            return flask.current_app.ensure_sync(chooser)(flask.request)

        # A streamed body runs after Flask has put `request`, `session` and `g` away.
        return (self._view_context or copy_context()).copy().run(ask)

    def conn(self) -> Connection:
        with self._borrowing:
            if self.scope.phase is Phase.ENDED:
                raise ReleasedConnection("this request has ended: borrow from the pool itself")
            holder = current_scope() or self.scope
            if self._conn is None:
                self._conn = self._pool.getconn(holder=holder)
                self._tenant = HeldTenant(self._conn, self._pool, holder, is_sync=True)
                if self._gate:
                    self._gate.guard(self._conn, self._tenant)
                if self.scope.phase is Phase.STREAMING:
                    self._conn.detach()
            elif self._tenant.may_differ_in(holder):
                self._tenant.follow(self._conn, holder, holder.tenant(self._pool))
            return self._conn

    def sending(self) -> AbstractContextManager[None]:
        """Round a piece of the body. A client that stops reading may keep `conn` for one budget."""
        if not (self._conn and self._pool.is_held_by(self.scope)):
            return nullcontext()
        self._watch = self._watch or StallWatch(self.scope.deadline.total, self._give_back)
        return self._watch.sending()

    def finish(self, commit: bool) -> None:
        """End the transaction, once. From here on each statement borrows for itself."""
        if self.scope.phase is not Phase.OPEN:
            return
        participants = self._take_participants()
        try:
            while participants:
                participants[0].finish(commit)
                del participants[0]
            if self._conn:
                self._conn.detach(commit=commit)
        except Exception:
            for participant in participants:
                with suppress(Exception):
                    participant.finish(False)
            if commit:  # The request stays open for the error's handler, and is finished again.
                self.commit_failed = True
                self._begin_anew()
                raise
            self._give_back()
        self._view_context = copy_context()
        self.scope.start_streaming()

    def _begin_anew(self) -> None:
        if self._conn:
            with suppress(psycopg.Error):
                self._conn.set_autocommit(False)

    def commit_rest(self) -> None:
        """What a session has flushed since the status line, once the whole body is made."""
        if self._conn and not (self._conn.closed or self._conn.autocommit):
            self._conn.commit()

    def close(self) -> None:
        try:
            self.finish(commit=False)
        finally:
            self.scope.close()
            self._view_context, self._flask_contexts = None, {}
            if self._watch:
                self._watch.close()
            self._give_back()

    def _give_back(self) -> None:
        if self._conn:
            with suppress(ReleasedConnection):
                self._pool.putconn(self._conn)


def new_context() -> Context:
    """For a request. One that another makes in-process would otherwise share that one's `g`."""
    return outer.context_without_flask() if (outer := _current.get()) else copy_context()


def undispatched_request() -> Request | None:
    request = _current.get()
    return None if request is None or request.is_dispatched else request


def current_request() -> Request:
    if request := _current.get():
        return request
    raise RuntimeError(
        "this works only in a request of an app given to init_app(), and not in the function that "
        "chooses its graph or settings. Elsewhere, use pool.connection() or pool.execute_query()"
    )


def get_conn() -> Connection:
    """The request's connection. The first call borrows it."""
    return current_request().conn()


def get_deadline() -> Deadline:
    return current_request().scope.deadline


def set_deadline(seconds: float | str | None) -> None:
    """Give the request a new budget, counted from now."""
    current_request().scope.deadline = Deadline(seconds)


def may_have_committed() -> bool:
    """Whether a write of this request may be stored, so that repeating it is not safe."""
    return current_request().scope.may_have_committed
