"""An engine's sessions and connections, as work that a request's dependency may yet commit.

Such a dependency is exited before the status line, so that a failed commit is no success. A stream
or a background task may still use what it yielded. So while it exits, the end of a transaction
keeps the objects, the role and the local settings, and close() is put off to the request's end.
"""

from collections.abc import Awaitable, Callable
from functools import cache, partial
from itertools import chain
from typing import Any, cast
from weakref import WeakSet

from sqlalchemy import Connection, Engine, event, exc
from sqlalchemy.ext.asyncio import async_session
from sqlalchemy.orm import Session, SessionTransaction
from sqlalchemy.util import greenlet_spawn

from agensgraph_pool.scope import Phase, current_scope

from ._dialect import Dialect, wrapping_errors
from .sqlalchemy_hooks import connections_of, is_in_with_block, settle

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
    """SQLAlchemy has no event that can put off a close(), so the held object's own is replaced."""

    is_async: bool
    committed = closed = False
    """What the dependency has done to it."""

    def __init__(self, subject: Any) -> None:
        self.subject, self._request = subject, (scope := current_scope()) and scope.request

    def is_same(self, value: object) -> bool:
        inner = getattr(value, "sync_session", None) or getattr(value, "sync_connection", value)
        return inner is self.subject

    def rollback(self) -> Awaitable[None] | None:
        return self._run(self._undo)

    def hold(self) -> Awaitable[None] | None:
        return self._run(self.take)

    def finish(self, commit: bool) -> Awaitable[None] | None:
        return self._run(partial(self._end, commit))

    def _run(self, step: Callable[[], None]) -> Awaitable[None] | None:
        return greenlet_spawn(step) if self.is_async else step()

    @property
    def _is_exiting(self) -> bool:
        return self._request is not None and self._request.phase is Phase.OPEN

    def _undo(self) -> None:
        while savepoint := self.subject.get_nested_transaction():
            savepoint.rollback()

    def take(self) -> None:
        self.subject.close = partial(self._close, self.subject.close)

    def _close(self, close: Callable[[], None]) -> None:
        if self._is_exiting:
            self.closed = True
        else:
            close()

    def let_go(self) -> None:
        self._request = None
        del self.subject.close

    def _end(self, commit: bool) -> None:
        """What no dependency has committed or closed is left to its owner."""
        self.let_go()
        try:
            if commit and self.committed and self.subject.in_transaction():
                self.subject.commit()
        finally:
            if self.committed or self.closed:
                self.subject.close()


class ConnectionWork(_Work):
    subject: Connection

    def __init__(self, connection: Connection) -> None:
        super().__init__(connection)
        self.is_async = connection.dialect.is_async

    def is_pending(self) -> bool:
        return not (self.closed or self.subject in _of_sessions) and _has_written(self.subject)

    def _undo(self) -> None:
        super()._undo()
        _detach(self.subject, commit=False)

    def take(self) -> None:
        super().take()
        event.listen(self.subject, "commit", partial(self._before_end, commit=True))
        event.listen(self.subject, "rollback", partial(self._before_end, commit=False))

    def _before_end(self, connection: Connection, commit: bool) -> None:
        if self._is_exiting:
            _detach(connection, commit)
            self.committed |= commit


class SessionWork(_Work):
    subject: Session

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self.is_async = async_session(session) is not None

    def _connections(self) -> dict[Connection, bool]:
        transaction = self.subject.get_transaction()
        return connections_of(transaction) if transaction else {}

    def is_pending(self) -> bool:
        session, connections = self.subject, self._connections()
        if self.closed:
            return False
        if not session.is_active:  # A flush has failed, and has undone the earlier ones.
            return any(map(_is_ours, connections))
        if any(map(_has_written, connections)):
            return True
        kinds = {type(each) for each in chain(session.new, session.dirty, session.deleted)}
        return any(_is_ours(session.get_bind(kind)) for kind in kinds)

    def _undo(self) -> None:
        """Underneath SQLAlchemy, which would refuse all further work in a begin() block."""
        super()._undo()
        session, transaction = self.subject, self.subject.get_transaction()
        if not (transaction and session.is_active and all(map(_is_ours, self._connections()))):
            return session.rollback()
        for connection in self._connections():
            _detach(connection, commit=False)
        return settle(transaction, kept=False)

    def take(self) -> None:
        session, transaction = self.subject, self.subject.get_transaction()
        if transaction and is_in_with_block(transaction) and not transaction.is_active:
            transaction.commit()  # Raises, and names the flush. The block would end in silence.
        super().take()
        made = [each for each, is_made in self._connections().items() if is_made and _is_ours(each)]
        self._held = {each.engine: ConnectionWork(each) for each in made}
        for work in self._held.values():
            work.take()
        self._expires = session.expire_on_commit
        session.get_bind = partial(self._get_bind, session.get_bind)  # type: ignore[method-assign]
        event.listen(session, "after_commit", self._after_commit)

    def _get_bind(self, get_bind: Callable[..., Any], *args: Any, **options: Any) -> Any:
        """The next transaction runs on the connection that the last one meant to close."""
        held = self._held.get(bind := get_bind(*args, **options))
        if held and held.closed and self.subject.twophase:
            raise exc.InvalidRequestError("this request's two-phase session has ended")
        return held.subject if held and held.closed else bind

    def _after_commit(self, session: Session) -> None:
        """SQLAlchemy expires the objects next."""
        self.committed |= self._is_exiting and not session.in_nested_transaction()
        session.expire_on_commit = self._expires and not self._is_exiting

    def _end(self, commit: bool) -> None:
        for work in self._held.values():
            work.let_go()
        try:
            super()._end(commit)
        finally:
            event.remove(self.subject, "after_commit", self._after_commit)
            self.subject.expire_on_commit = self._expires
            del self.subject.get_bind
            for work in self._held.values():
                if work.closed:
                    work.subject.close()


def _is_ours(bind: Engine | Connection) -> bool:
    """Of our engines. A session_on() session follows its connection by itself."""
    return hasattr(bind.dialect, "lender")


def _has_written(connection: Connection) -> bool:
    """A transaction whose connection was lost may have, and its commit will say so."""
    if not (_is_ours(connection) and connection.in_transaction()):
        return False
    conn: Any = connection.invalidated or connection.connection.driver_connection
    return connection.invalidated or bool(conn.borrow.has_uncommitted_write)


def _detach(connection: Connection, commit: bool) -> None:
    """End the transaction so that the next has its role and its local settings."""
    conn: Any = connection.invalidated or connection.connection.driver_connection
    if not (connection.invalidated or conn.autocommit):
        finish = cast(Dialect, connection.dialect).finish
        with wrapping_errors():
            finish(conn.detach(commit=commit))
            finish(conn.set_autocommit(False))
