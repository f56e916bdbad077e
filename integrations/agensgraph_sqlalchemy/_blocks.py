"""A begin() block that is still open when a response begins, as in a FastAPI dependency.

Left alone it would commit after the status line, and a failed commit would answer 200. Where it
can, the commit is made underneath SQLAlchemy, so that a stream or a background task can go on
using the block.
"""

import weakref
from collections.abc import Awaitable
from functools import cache
from itertools import chain
from typing import Any

from psycopg import IsolationLevel
from sqlalchemy import Connection, event
from sqlalchemy.ext.asyncio import async_session
from sqlalchemy.orm import Session, SessionTransaction, SessionTransactionOrigin
from sqlalchemy.util import greenlet_spawn

from agensgraph_pool.scope import current_scope

from ._borrowing import BorrowingDialect
from ._dialect import STREAMED, wrapping_errors
from .sqlalchemy_hooks import connections_of, is_in_with_block

_ONE_SNAPSHOT = (IsolationLevel.REPEATABLE_READ, IsolationLevel.SERIALIZABLE)


@cache
def watch_sessions() -> None:
    event.listen(Session, "after_transaction_create", _offer_session)


def _offer_session(session: Session, transaction: SessionTransaction) -> None:
    if transaction.origin is SessionTransactionOrigin.BEGIN and (scope := current_scope()):
        (scope.root or scope).enlist_block(_SessionBlock(transaction, bool(async_session(session))))


def offer_connection(connection: Connection) -> None:
    if scope := current_scope():
        (scope.root or scope).enlist_block(
            _ConnectionBlock(connection, connection.dialect.is_async)
        )


class _Block:
    __slots__ = ("_subject", "is_async")

    def __init__(self, subject: Any, is_async: bool) -> None:
        self._subject, self.is_async = weakref.ref(subject), is_async

    def _open_transaction(self) -> Any:
        raise NotImplementedError

    def _commit(self, transaction: Any) -> None:
        raise NotImplementedError

    def try_finish(self, commit: bool) -> bool:
        return self._open_transaction() is None

    def finish(self, commit: bool) -> Awaitable[None] | None:
        return greenlet_spawn(self._end, commit) if self.is_async else self._end(commit)  # type: ignore[func-returns-value]

    def _end(self, commit: bool) -> None:
        transaction = self._open_transaction()
        if not commit:
            transaction.rollback()
            return
        try:
            self._commit(transaction)
        except Exception:
            if transaction.is_active:
                transaction.rollback()
            raise


class _ConnectionBlock(_Block):
    __slots__ = ()

    def _open_transaction(self) -> Any:
        connection = self._subject()
        transaction = connection and connection.get_transaction()
        return transaction if transaction and is_in_with_block(transaction) else None

    def _commit(self, transaction: Any) -> None:
        if transaction.connection.in_nested_transaction() or hasattr(transaction, "xid"):
            transaction.commit()
        else:
            _commit_underneath(transaction.connection)


class _SessionBlock(_Block):
    __slots__ = ()

    def _open_transaction(self) -> Any:
        transaction = self._subject()
        if not (transaction and is_in_with_block(transaction)):
            return None
        is_current = transaction.session.get_transaction() is transaction
        return transaction if is_current and _uses_our_engine(transaction) else None

    def _commit(self, transaction: Any) -> None:
        session = transaction.session
        if not transaction.is_active:
            transaction.commit()  # Raises, and names the flush that failed.
        session.flush()
        connections = connections_of(transaction)
        is_plain = all(made and _is_ours(each) for each, made in connections.items())
        has_more = (
            session.twophase or session.in_nested_transaction() or session.dispatch.before_commit
        )
        if has_more or not is_plain:
            transaction.commit()
            return
        for connection in connections:
            _commit_underneath(connection)


def _is_ours(bind: Any) -> bool:
    return isinstance(bind.dialect, BorrowingDialect)


def _uses_our_engine(transaction: SessionTransaction) -> bool:
    session = transaction.session
    if any(map(_is_ours, connections_of(transaction))):
        return True
    pending = {type(each) for each in chain(session.new, session.dirty, session.deleted)}
    return any(_is_ours(session.get_bind(kind)) for kind in pending)


def _commit_underneath(connection: Connection) -> None:
    """Detaching keeps the role and the local settings for the statements that follow."""
    conn: Any = connection.connection.driver_connection
    if conn.autocommit:
        return
    if STREAMED in connection.info or conn.isolation_level in _ONE_SNAPSHOT:
        wrote = connection.exec_driver_sql("SELECT pg_catalog.pg_current_xact_id_if_assigned()")
        if wrote.scalar() is None:
            return  # There is nothing to store, and the response may need the cursor or snapshot.
    finish = connection.dialect.finish  # type: ignore[attr-defined]
    with wrapping_errors():
        finish(conn.detach())
    finish(conn.set_autocommit(False))
