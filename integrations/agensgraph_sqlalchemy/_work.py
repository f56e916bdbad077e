"""An engine's sessions and connections, as work that a request's dependency may yet commit.

Such a dependency is exited before the status line, so that a failed commit is no success. A stream
or a background task may still use what it yielded. So that keeps its objects, its role and its
local settings, and the dependency's close() is put off to the end of the request.
"""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import cache, partial
from itertools import chain
from operator import call
from typing import Any, cast
from weakref import WeakSet

import psycopg
from sqlalchemy import Connection, Engine, event, exc
from sqlalchemy.ext.asyncio import async_session
from sqlalchemy.orm import Session, SessionTransaction
from sqlalchemy.util import greenlet_spawn

from agensgraph_pool.scope import Phase, Tenant, current_scope

from .sqlalchemy_hooks import connections_of

_NOT_KEPT = (
    "the route set a role or settings by SQL, and they cannot be kept for this later transaction: "
    "they could not be read, or it has another tenant. Give them as settings="
)
_of_sessions: WeakSet[Connection] = WeakSet()
"""Those that a session has made, which are a part of its work."""


@cache
def watch_sessions() -> None:
    event.listen(Session, "after_transaction_create", _enlist)
    event.listen(Session, "after_begin", _claim)


def _enlist(session: Session, transaction: SessionTransaction) -> None:
    if (scope := current_scope()) and not transaction.parent:
        scope.enlist(session, SessionWork)


def _claim(session: Session, transaction: SessionTransaction, connection: Connection) -> None:
    if current_scope() and connections_of(transaction).get(connection):
        _of_sessions.add(connection)


class _Work:
    _begin_event: str
    _commit_event: str
    _committed = _closed = False
    """What the dependency has done to it."""

    def __init__(self, subject: Any, is_async: bool) -> None:
        scope = current_scope()
        assert scope and scope.request
        self._subject, self._request, self.is_async = subject, scope.request, is_async
        self._run: Callable[..., Awaitable[None] | None] = greenlet_spawn if is_async else call

    def is_same(self, value: object) -> bool:
        inner = getattr(value, "sync_session", None) or getattr(value, "sync_connection", value)
        return inner is self._subject

    def rollback(self) -> Awaitable[None] | None:
        return self._run(self._rollback)

    def hold(self) -> Awaitable[None] | None:
        return self._run(self._hold)

    def finish(self, commit: bool) -> Awaitable[None] | None:
        return self._run(self._finish, commit)

    def _connections(self) -> list[Connection]:
        return [self._subject]

    def _rollback(self) -> None:
        self._keep_tenants()
        self._subject.rollback()

    def _hold(self) -> None:
        self._keep_tenants()
        event.listen(self._subject, self._commit_event, self._note_commit)
        # SQLAlchemy has no event that can put off a close().
        self._subject.close = partial(self._close, self._subject.close)

    def _note_commit(self, subject: Any) -> None:
        self._committed |= self._request.phase is Phase.OPEN

    def _close(self, close: Callable[[], None]) -> None:
        if self._request.phase is Phase.OPEN:
            self._closed = True
        else:
            close()

    def _keep_tenants(self) -> None:
        self._tenants = {each.engine: _read_tenant(each) for each in self._connections()}
        event.listen(self._subject, self._begin_event, self._resume)

    def _resume(self, *given: Any) -> None:
        """A later transaction begins, on the connection that each event gives last."""
        connection = given[-1]
        asked, kept = self._tenants.get(connection.engine, (None, None))
        if kept == asked or self._request.phase is Phase.ENDED:
            return
        if (conn := connection.connection.driver_connection).borrow.tenant != kept:
            if kept is None or conn.borrow.tenant != asked:
                connection.close()
                raise exc.InvalidRequestError(_NOT_KEPT)
            conn.use_tenant(kept)

    def _finish(self, commit: bool) -> None:
        """What no dependency has committed or closed is left to its owner."""
        subject = self._subject
        del subject.close
        event.remove(subject, self._commit_event, self._note_commit)
        try:
            if commit and self._committed and subject.in_transaction():
                subject.commit()
        finally:
            event.remove(subject, self._begin_event, self._resume)
            if self._committed or self._closed:
                subject.close()


class ConnectionWork(_Work):
    _begin_event, _commit_event = "begin", "commit"

    def __init__(self, connection: Connection) -> None:
        super().__init__(connection, connection.dialect.is_async)

    def is_pending(self) -> bool:
        if self._closed or self._subject in _of_sessions:
            return False
        # A session on it will flush when its own dependency exits.
        sessions = (each for each in self._request.enlisted() if isinstance(each, SessionWork))
        is_due = any(each.bind is self._subject and each.is_pending() for each in sessions)
        return is_due or _has_written(self._subject)


class SessionWork(_Work):
    _begin_event, _commit_event = "after_begin", "after_commit"

    def __init__(self, session: Session) -> None:
        super().__init__(session, async_session(session) is not None)
        self.bind, self._expires = session.bind, session.expire_on_commit

    def _connections(self) -> list[Connection]:
        transaction = self._subject.get_transaction()
        return [*filter(_is_ours, connections_of(transaction))] if transaction else []

    def is_pending(self) -> bool:
        session: Session = self._subject
        if self._closed or not session.is_active:  # A failed flush has undone the earlier ones.
            return not self._closed and bool(self._connections())
        kinds = {type(each) for each in chain(session.new, session.dirty, session.deleted)}
        is_unflushed = any(_is_ours(session.get_bind(kind)) for kind in kinds)
        return is_unflushed or any(map(_has_written, self._connections()))

    def _hold(self) -> None:
        transaction = self._subject.get_transaction()
        if transaction and transaction.origin.name == "BEGIN" and not transaction.is_active:
            transaction.commit()  # Raises, and names the flush. The block would end in silence.
        super()._hold()

    def _note_commit(self, session: Session) -> None:
        """SQLAlchemy expires the objects next."""
        is_dependencys = self._request.phase is Phase.OPEN
        self._committed |= is_dependencys and not session.in_nested_transaction()
        session.expire_on_commit = self._expires and not is_dependencys

    def _finish(self, commit: bool) -> None:
        self._subject.expire_on_commit = self._expires
        super()._finish(commit)


def _is_ours(bind: Engine | Connection) -> bool:
    """Of our engines. A session_on() session follows its connection by itself."""
    return hasattr(bind.dialect, "lender")


def _has_written(connection: Connection) -> bool:
    """A transaction whose connection was lost may have, and its commit will say so."""
    if connection.invalidated or not connection.in_transaction():
        return connection.in_transaction()
    return bool(cast(Any, connection.connection.driver_connection).borrow.has_uncommitted_write)


def _read_tenant(connection: Any) -> tuple[Tenant, Tenant | None]:
    """The one that its borrow was given, and the one in force, which SQL may have changed."""
    with suppress(psycopg.Error, exc.PendingRollbackError):
        conn = connection.connection.driver_connection
        return conn.borrow.tenant, connection.dialect.finish(conn.read_tenant())
    return Tenant(), None
