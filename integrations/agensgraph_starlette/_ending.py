"""Ending a request's transactions, one after another, before its status line."""

from typing import Any

import psycopg
from psycopg.pq import TransactionStatus

from agensgraph_pool.scope import Participant

from ._sources import Source, in_thread

_LEFT_OPEN = (
    "nothing was committed: a transaction() block was still open when the response began. "
    'End it first. For a dependency that yields in one, use Depends(..., scope="function")'
)


class BlockLeftOpen(psycopg.ProgrammingError):
    """A class of our own, so that the log may quote its text."""


class Ending:
    """Commits until something fails, and rolls back the rest. A failed rollback is no failure."""

    __slots__ = ("_commit", "failure")

    def __init__(self, commit: bool) -> None:
        self._commit = commit
        self.failure: Exception | None = None

    async def finish(self, session: Participant) -> None:
        try:
            if session.try_finish(self._commit):
                return
            if session.is_async:
                await session.finish(self._commit)  # type: ignore[misc]
            else:
                await in_thread(session.finish, self._commit)
        except Exception as error:
            if self._commit:
                self._fail(error)

    async def detach(self, source: Source, conn: Any, *, route_returned: bool) -> None:
        try:
            if not conn.try_detach(commit=self._commit):
                await source.call(conn.detach, commit=self._commit)
        except Exception as error:
            # An open block would commit by itself later, even after a status of 400.
            if route_returned and type(error) is psycopg.ProgrammingError and not error.sqlstate:
                self._fail(BlockLeftOpen(_LEFT_OPEN))
            elif self._commit:
                self._fail(error)

    def _fail(self, error: Exception) -> None:
        self._commit, self.failure = False, self.failure or error


def can_commit(conn: Any) -> bool:
    return not (conn.closed or conn.info.transaction_status == TransactionStatus.INERROR)
