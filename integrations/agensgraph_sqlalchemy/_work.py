"""An engine's sessions and connections, as work that a request's dependency may yet commit.

Such a dependency is exited before the status line, so that a failed commit is no success. A stream
or a background task may still use what it yielded. So that keeps its objects, its role and its
local settings, and the dependency's close() is put off to the end of the request.
"""

from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from functools import cache, partial
from itertools import chain
from operator import call
from typing import Generic, TypeVar, cast

import psycopg
from sqlalchemy import Connection, Engine, event, exc
from sqlalchemy.ext.asyncio import async_session
from sqlalchemy.orm import Session, SessionTransaction
from sqlalchemy.util import greenlet_spawn

from agensgraph_pool.scope import Phase, Tenant, current_scope

from ._dialect import Dialect, conn_of, wrapping_errors
from .sqlalchemy_internals import connections_of

S = TypeVar("S", bound=Connection | Session)

OF_SESSION = "agensgraph_of_session"
"""In a connection's `record_info`: a session made it, and closes it when its transaction ends."""
_NOT_KEPT = (
    "the route set a role or settings by SQL, and they cannot be kept for this later transaction: "
    "they could not be read, or it has another tenant. Give them as settings="
)


@cache
def watch_sessions() -> None:
    event.listen(Session, "after_transaction_create", _enlist)
    event.listen(Session, "after_begin", _mark)


def _enlist(session: Session, transaction: SessionTransaction) -> None:
    if (scope := current_scope()) and not transaction.parent:
        scope.enlist(session, SessionWork)


def _mark(session: Session, transaction: SessionTransaction, connection: Connection) -> None:
    if _is_ours(connection) and (connection, True) in connections_of(session):
        cast(dict[str, bool], connection.connection.record_info)[OF_SESSION] = True


class _Work(Generic[S]):
    _begin_event: str
    _committing = _committed = _closed = False
    """What the dependency has done with the session or connection."""

    def __init__(self, subject: S, is_async: bool) -> None:
        scope = current_scope()
        assert scope and scope.request
        self.subject, self._request, self.is_async = subject, scope.request, is_async
        self._run: Callable[..., Awaitable[None] | None] = greenlet_spawn if is_async else call
        self._listeners = ExitStack()

    def connections(self) -> list[Connection]:
        raise NotImplementedError

    def has_failed(self) -> bool:
        return self._committing

    def is_same(self, value: object) -> bool:
        inner = getattr(value, "sync_session", None) or getattr(value, "sync_connection", value)
        return inner is self.subject

    def rollback(self) -> Awaitable[None] | None:
        return self._run(self._rollback)

    def hold(self) -> Awaitable[None] | None:
        return self._run(self._hold)

    def finish(self, commit: bool) -> Awaitable[None] | None:
        return self._run(self._finish, commit)

    def _rollback(self) -> None:
        self._keep_tenants()
        self.subject.rollback()

    def _hold(self) -> None:
        self._keep_tenants()
        # SQLAlchemy has no event that can put off a close().
        vars(self.subject)["close"] = partial(self._close, self.subject.close)

    def _listen(self, name: str, listener: Callable[..., None]) -> None:
        event.listen(self.subject, name, listener)
        self._listeners.callback(event.remove, self.subject, name, listener)

    def _close(self, close: Callable[[], None]) -> None:
        if self._request.phase is Phase.OPEN:
            self._closed = True
        else:
            close()

    def _keep_tenants(self) -> None:
        self._tenants = {each.engine: _read_tenant(each) for each in self.connections()}
        self._listen(self._begin_event, self._resume)

    def _resume(self, *given: object) -> None:
        """Give the route's tenant to a later transaction. Each event gives its connection last."""
        connection = cast(Connection, given[-1])
        asked, kept = self._tenants.get(connection.engine, (None, None))
        if kept == asked or self._request.phase is Phase.ENDED:
            return
        if (conn := conn_of(connection)).borrow.tenant != kept:
            if kept is None or conn.borrow.tenant != asked:
                connection.close()  # Or the next statement would run, with no such event.
                raise exc.InvalidRequestError(_NOT_KEPT)
            conn.use_tenant(kept)

    def _finish(self, commit: bool) -> None:
        """A session or connection that no dependency committed or closed is left to its owner."""
        subject = self.subject
        del vars(subject)["close"]
        try:
            with self._listeners:
                if commit and self._committed and subject.in_transaction():
                    subject.commit()
        finally:
            if self._committed or self._closed:
                subject.close()


class ConnectionWork(_Work[Connection]):
    _begin_event = "begin"

    def __init__(self, connection: Connection) -> None:
        super().__init__(connection, connection.dialect.is_async)

    def connections(self) -> list[Connection]:
        return [self.subject]

    def is_pending(self) -> bool:
        connection = self.subject
        if self._closed or connection.closed or connection.invalidated:
            return not self._closed and _has_written(connection)
        if OF_SESSION in (connection.connection.record_info or ()):
            return False  # It is a part of that session's work.
        sessions = (each for each in self._request.enlisted() if isinstance(each, SessionWork))
        # A session that is bound to it will flush when its own dependency exits.
        is_due = any(each.subject.bind is connection and each.is_pending() for each in sessions)
        return is_due or _has_written(connection)

    def _hold(self) -> None:
        self._listen("commit", self._commit)
        super()._hold()

    def _commit(self, connection: Connection) -> None:
        """No event follows a connection's commit, so it is made here, where its outcome is seen."""
        if self._request.phase is Phase.OPEN:
            self._committing = True
            with wrapping_errors():
                connection.dialect.do_commit(connection.connection)
            self._committing, self._committed = False, True


class SessionWork(_Work[Session]):
    _begin_event = "after_begin"

    def __init__(self, session: Session) -> None:
        super().__init__(session, async_session(session) is not None)
        self._expires, self._was_active = session.expire_on_commit, session.is_active

    def connections(self) -> list[Connection]:
        return [each for each, _ in connections_of(self.subject) if _is_ours(each)]

    def is_pending(self) -> bool:
        session = self.subject
        if self._closed or not session.is_active:  # A failed flush has undone the earlier ones.
            return not self._closed and bool(self.connections())
        kinds = {type(each) for each in chain(session.new, session.dirty, session.deleted)}
        is_unflushed = any(_is_ours(session.get_bind(kind)) for kind in kinds)
        return is_unflushed or any(map(_has_written, self.connections()))

    def _hold(self) -> None:
        transaction = self.subject.get_transaction()
        if transaction and transaction.origin.name == "BEGIN" and not transaction.is_active:
            transaction.commit()  # Raises, and names the flush. Its `with` would end in silence.
        self._listen("before_commit", self._before_commit)
        self._listen("after_commit", self._after_commit)
        super()._hold()

    def has_failed(self) -> bool:
        """A failure that the route has caught, and answered for, is the route's business."""
        return self._committing or (self._was_active and not self.subject.is_active)

    def _before_commit(self, session: Session) -> None:
        self._committing = not session.in_nested_transaction()

    def _after_commit(self, session: Session) -> None:
        """The response may need the objects, which SQLAlchemy expires after this event."""
        is_dependencys = self._request.phase is Phase.OPEN
        self._committed |= is_dependencys and self._committing
        self._committing = False
        session.expire_on_commit = self._expires and not is_dependencys

    def _finish(self, commit: bool) -> None:
        self.subject.expire_on_commit = self._expires
        super()._finish(commit)


def _is_ours(bind: Engine | Connection) -> bool:
    """Whether it is of our engines. A session_on() session commits with its borrow."""
    return hasattr(bind.dialect, "lender")


def _has_written(connection: Connection) -> bool:
    """A transaction whose connection was lost may have written, and its commit will say so."""
    return connection.in_transaction() and (
        connection.invalidated or conn_of(connection).borrow.has_uncommitted_write
    )


def _read_tenant(connection: Connection) -> tuple[Tenant, Tenant | None]:
    """The tenant that its borrow was given, and the one in force, which SQL may have changed."""
    with suppress(psycopg.Error, exc.PendingRollbackError):
        conn = conn_of(connection)
        return conn.borrow.tenant, cast(Dialect, connection.dialect).finish(conn.read_tenant())
    return Tenant(), None
