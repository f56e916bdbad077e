"""A session in a borrow's own transaction."""

import asyncio
import sys
from collections.abc import Callable
from functools import cache
from operator import call
from typing import Any, TypeVar, cast, overload
from weakref import WeakKeyDictionary

import sqlalchemy
from sqlalchemy import event, exc
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session, SessionTransaction
from sqlalchemy.util import greenlet_spawn

from agensgraph_pool import AsyncConnection, Connection
from agensgraph_pool.request import AnyConnection

from ._dialect import Dialect
from ._joined import Joined, joined_engine
from .sqlalchemy_internals import settle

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
def session_on(
    conn: AnyConnection, class_: type | None = None, **options: Any
) -> Session | AsyncSession:
    """A session in the transaction of `conn`. It is flushed whenever that commits.

    `class_` is a subclass of Session or AsyncSession, such as SQLModel's, and takes `options`.
    """
    is_async = isinstance(conn, AsyncConnection)
    if not (is_async or isinstance(conn, Connection)):
        raise TypeError(
            "session_on() takes a borrowed connection, such as a request's `conn`, got "
            f"{type(conn).__module__}.{type(conn).__name__}"
        )
    session: _JoinedSession | _JoinedAsyncSession = _session_class(class_, is_async)(**options)
    (session if isinstance(session, Session) else session.sync_session).join(conn, is_async)
    return session


@cache
def _session_class(given: Any, is_async: bool) -> type:
    base = AsyncSession if is_async else Session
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


def _has_changes(session: Session) -> bool:
    return bool(session.new or session.dirty or session.deleted)


class _Sessions:
    """A connection's `follower`: tells its sessions of each block, commit and rollback."""

    def __init__(self, is_async: bool) -> None:
        self._run: Callable[..., Any] = greenlet_spawn if is_async else call
        self.all: WeakKeyDictionary[_JoinedSession, None] = WeakKeyDictionary()
        self.in_use: set[_JoinedSession] = set()
        """Kept alive, or the garbage collector would decide whether their objects are stored."""

    def add(self, session: "_JoinedSession") -> None:
        self.all[session] = None
        self.in_use = {each for each in self.in_use if each.identity_map or each.new}

    def holds_work(self) -> bool:
        return any(map(_has_changes, self.all))

    def flush(self) -> Any:
        return self._run(self._tell, lambda session: session.flush())

    def began(self, block: object) -> Any:
        return self._run(self._tell, lambda session: session.block_began(block))

    def ended(self, block: object, kept: bool) -> Any:
        return self._run(self._tell, lambda session: session.block_ended(block, kept))

    def _tell(self, news: Callable[["_JoinedSession"], None]) -> None:
        sessions = [*self.all]
        if any(session.joined.is_ending_read for session in sessions):
            return  # That transaction only carried one read, and is none of the borrower's.
        for session in sessions:
            if session.in_transaction() and not session.joined.is_asking:
                news(session)


class _JoinedSession(Session):
    def join(self, conn: AnyConnection, is_async: bool) -> None:
        engine = joined_engine(is_async)
        self.joined = Joined(conn, cast(Dialect, engine.dialect))
        self.bind = sqlalchemy.Connection(engine, cast(Any, self.joined))
        if engine.dialect.server_version_info is None:
            engine.dialect.initialize(self.bind)
        self._handled = sys.exception()
        self._mirrors: dict[object, SessionTransaction] = {}
        """For each open `conn.transaction()`, a savepoint of the session's that sends nothing."""
        self._sessions = cast(_Sessions, conn.follower or _Sessions(is_async))
        conn.follower = self._sessions
        self._sessions.add(self)

    def get_bind(self, *args: Any, **options: Any) -> sqlalchemy.Engine | sqlalchemy.Connection:
        self._sessions.in_use.add(self)  # The statement may load objects.
        return super().get_bind(*args, **options)

    def before_attach(self, _: object) -> None:
        conn = self.joined.driver_connection
        conn.borrow.check_live()  # Or nothing would ever flush the object.
        if conn.is_in_others_block:
            raise exc.InvalidRequestError(_OTHERS_BLOCK)
        self._sessions.in_use.add(self)

    def block_began(self, block: object) -> None:
        if _has_changes(self):  # Made since the flush, while the block waited for its turn.
            raise exc.InvalidRequestError(_OTHERS_BLOCK)
        with self.joined.keeping_work():
            self._mirrors[block] = super().begin(nested=True)
            self.connection()

    def block_ended(self, block: object, kept: bool) -> None:
        """`block` is None for the whole transaction."""
        mirror = self._mirrors.pop(block, None)
        if mirror and mirror is self.get_nested_transaction():
            with self.joined.keeping_work():
                (mirror.commit if kept else mirror.rollback)()
        elif not (kept and block):  # With no mirror, all the session's work was inside the block.
            self._settle(kept)
        if block is None:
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
            if not self.joined.exits:
                if self.is_active:
                    self.flush()
                self.joined.end_own(commit=True)
        finally:
            self.discard()

    def discard(self) -> None:
        """Forget what has not been flushed, and roll back a transaction of its own."""
        with self.joined.keeping_work():
            super().close()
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
