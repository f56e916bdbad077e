"""A session in a borrow's own transaction."""

import asyncio
import sys
from functools import cache
from typing import Any, TypeVar, overload

import sqlalchemy
from sqlalchemy import event, exc
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session, SessionTransaction
from sqlalchemy.util import greenlet_spawn

from agensgraph_pool import AsyncConnection, Connection

from ._following import Sessions
from ._joined import Joined, joined_engine
from .sqlalchemy_hooks import is_clean, settle

S = TypeVar("S", bound=Session)
A = TypeVar("A", bound=AsyncSession)

_OTHERS_BLOCK = (
    "another task has a transaction() block open on this session's connection, and its rollback "
    "would undo this change too: use the session from one task at a time"
)


@overload
def session_on(conn: Connection, **options: Any) -> Session: ...
@overload
def session_on(conn: AsyncConnection, **options: Any) -> AsyncSession: ...
@overload
def session_on(conn: Connection, class_: type[S], **options: Any) -> S: ...
@overload
def session_on(conn: AsyncConnection, class_: type[A], **options: Any) -> A: ...
def session_on(conn: Any, class_: Any = None, **options: Any) -> Any:
    """A session in the transaction of `conn`. It is flushed whenever that commits.

    `class_` is a subclass of Session or AsyncSession, such as SQLModel's, and takes `options`.
    """
    is_async = isinstance(conn, AsyncConnection)
    if not (is_async or isinstance(conn, Connection)):
        raise TypeError(
            "session_on() takes a borrowed connection, such as a request's `conn`, got "
            f"{type(conn).__module__}.{type(conn).__name__}"
        )
    joined = Joined(conn, joined_engine(is_async))
    session = _session_class(class_, is_async)(**options)
    sync_session = session.sync_session if is_async else session
    conn.borrow.follower = conn.borrow.follower or Sessions(is_async)
    sync_session.join(joined, conn.borrow.follower)
    return session


@cache
def _session_class(given: Any, is_async: bool) -> Any:
    base: Any = AsyncSession if is_async else Session
    given = given or base
    if base not in getattr(given, "__mro__", ()):
        raise TypeError(
            f"{'an async' if is_async else 'a sync'} connection takes a subclass of "
            f"{base.__name__}, got {given!r}"
        )
    if not is_async:
        return type(given.__name__, (_JoinedSession, given), {})
    inner = _session_class(given.sync_session_class, False)
    return type(given.__name__, (_JoinedAsyncSession, given), {"sync_session_class": inner})


class _JoinedSession(Session):
    joined: Joined

    def join(self, joined: Any, sessions: Sessions) -> None:
        self.joined, self.bind = joined, sqlalchemy.Connection(joined.engine, joined)
        if joined.engine.dialect.server_version_info is None:
            joined.engine.dialect.initialize(self.bind)
        self._sessions, self._handled = sessions, sys.exception()
        self._mirrors: dict[object, SessionTransaction] = {}
        """For each open `conn.transaction()`, a savepoint of the session's that sends nothing."""
        sessions.add(self)

    def before_attach(self, _: object) -> None:
        conn = self.joined.driver_connection
        conn.borrow.check_live()  # Or nothing would ever flush it.
        if conn.is_in_others_block:
            raise exc.InvalidRequestError(_OTHERS_BLOCK)
        self._sessions.hold(self)

    def follow_into(self, block: object) -> None:
        if not is_clean(self):  # Since the flush, while the block waited for its turn.
            raise exc.InvalidRequestError(_OTHERS_BLOCK)
        with self.joined.keeping_work():
            self._mirrors[block] = super().begin(nested=True)
            self.connection()

    def follow_out_of(self, block: object, kept: bool) -> None:
        mirror = self._mirrors.pop(block, None)
        if mirror and mirror is self.get_nested_transaction():
            with self.joined.keeping_work():
                (mirror.commit if kept else mirror.rollback)()
        elif not (kept and block):  # With no mirror, all its work was inside the block.
            self._settle(kept)
        if block is None:
            self._sessions.release(self)
            self.joined.end_own(commit=kept)

    def _settle(self, kept: bool) -> None:
        """The borrow has stored, or undone, all that the session has done."""
        with self.joined.keeping_work():
            while savepoint := self.get_nested_transaction():
                savepoint.rollback()
            if not self.is_active:
                super().rollback()
            elif transaction := self.get_transaction():
                settle(transaction, kept)

    def begin(self, nested: bool = False) -> SessionTransaction:
        """A savepoint, as `conn.transaction()` is: the borrow's transaction is under way."""
        transaction = super().begin(nested=True)
        try:
            self.connection()  # At once, so that it covers statements on `conn` too.
        except BaseException:
            transaction.close()
            raise
        return transaction

    def commit(self) -> None:
        self.connection()  # Also when only `conn` has been used.
        super().commit()

    def rollback(self) -> None:
        with self.joined.keeping_work():
            super().rollback()
        self.joined.roll_back_borrow()

    def is_unwinding(self) -> bool:
        """Whether an exception is under way, other than one whose handler made the session."""
        return sys.exception() not in (None, self._handled)

    def close(self) -> None:
        (self.discard if self.is_unwinding() else self.complete)()

    def complete(self) -> None:
        """Flush, and leave the transaction to the borrow. One of its own is committed."""
        try:
            if not self.joined.blocks:
                if self.is_active:
                    self.flush()
                self.joined.end_own(commit=True)
        finally:
            self.discard()

    def discard(self) -> None:
        """Forget what has not been flushed, and roll back a transaction of its own."""
        with self.joined.keeping_work():
            super().close()
        self._sessions.release(self)
        self.joined.end_own(commit=False)

    reset = discard

    def __exit__(self, error_type: Any, error: Any, traceback: Any) -> None:
        (self.discard if error_type else self.complete)()


event.listen(_JoinedSession, "before_attach", _JoinedSession.before_attach)


class _JoinedAsyncSession(AsyncSession):
    sync_session: _JoinedSession

    async def close(self) -> None:
        """The greenlet that runs the sync session cannot see this task's exception."""
        session = self.sync_session
        await greenlet_spawn(session.discard if session.is_unwinding() else session.complete)

    async def __aexit__(self, error_type: Any, error: Any, traceback: Any) -> None:
        await asyncio.shield(greenlet_spawn(self.sync_session.__exit__, error_type, None, None))
