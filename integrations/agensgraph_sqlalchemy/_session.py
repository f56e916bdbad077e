"""A session in a borrow's own transaction."""

import asyncio
from collections.abc import Awaitable
from contextvars import Context, copy_context
from functools import cache
from typing import Any, TypeVar, overload

import sqlalchemy
from sqlalchemy import event, exc
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session, SessionTransaction
from sqlalchemy.util import greenlet_spawn

from agensgraph_pool import AsyncConnection, Connection
from agensgraph_pool.scope import current_scope

from ._dialect import wrapping_errors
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
    """A session in the transaction of `conn`. A request flushes it before it commits.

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
    conn.follower = conn.follower or Sessions(is_async)
    sync_session.join(joined, conn.follower)
    if scope := current_scope():
        scope.enlist(_Flush(sync_session, is_async))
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
    block_context: Context | None = None
    """That of the task which entered the last begin() block."""

    def join(self, joined: Any, sessions: Sessions) -> None:
        self.joined, self.bind = joined, sqlalchemy.Connection(joined.engine, joined)
        self._sessions = sessions
        self._mirrors: dict[object, SessionTransaction] = {}
        """For each open `conn.transaction()`, a savepoint of the session's that sends nothing."""
        sessions.add(self)

    def before_attach(self, _: object) -> None:
        conn = self.joined.driver_connection
        if conn.check_caller:
            conn.check_caller()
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
            self.settle(kept)
        if block is None:
            self._sessions.release(self)
            self.joined.end_own(commit=kept)

    def settle(self, kept: bool) -> None:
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
        self.block_context = copy_context()
        return transaction

    def commit(self) -> None:
        self.connection()  # Also when only `conn` has been used.
        super().commit()

    def rollback(self) -> None:
        with self.joined.keeping_work():
            super().rollback()
        self.joined.roll_back_borrow()

    def close(self) -> None:
        """Flush, and leave the transaction to the borrow. One of its own is committed."""
        try:
            if not self.joined.has_blocks:
                if self.is_active:
                    self.flush()
                with wrapping_errors():
                    self.joined.end_own(commit=True)
        finally:
            self.discard()

    def discard(self) -> None:
        """Forget what has not been flushed, and roll back a transaction of its own."""
        with self.joined.keeping_work():
            super().close()
        self._sessions.release(self)
        self.joined.end_own(commit=False)

    def reset(self) -> None:
        with self.joined.keeping_work():
            super().reset()
        self.joined.end_own(commit=False)

    def __exit__(self, error_type: Any, error: Any, traceback: Any) -> None:
        if error_type:
            self.discard()
        else:
            self.close()


event.listen(_JoinedSession, "before_attach", _JoinedSession.before_attach)


class _JoinedAsyncSession(AsyncSession):
    async def __aexit__(self, error_type: Any, error: Any, traceback: Any) -> None:
        if error_type:
            await asyncio.shield(self.run_sync(_JoinedSession.discard))  # type: ignore[arg-type]
        await super().__aexit__(error_type, error, traceback)


class _Flush:
    """Brings what a session holds into the request's transaction, before that ends."""

    __slots__ = ("_session", "is_async")

    def __init__(self, session: _JoinedSession, is_async: bool) -> None:
        self._session, self.is_async = session, is_async

    def try_finish(self, commit: bool) -> bool:
        return is_clean(self._session) and not self._session.in_nested_transaction()

    def finish(self, commit: bool) -> Awaitable[None] | None:
        if not self.is_async:
            return self._end(commit)  # type: ignore[func-returns-value]
        # An open block keeps out other tasks, and a middleware may send the status from one.
        context, ending = self._session.block_context, greenlet_spawn(self._end, commit)
        return asyncio.create_task(ending, context=context) if context else ending

    def _end(self, commit: bool) -> None:
        session = self._session
        if not commit:
            session.settle(kept=False)
            return session.joined.end_own(commit=False)
        try:
            while savepoint := session.get_nested_transaction():
                savepoint.commit()
            session.flush()
        except Exception:
            session.discard()
            raise
