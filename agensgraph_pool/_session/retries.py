"""When a failed statement, or a failed transaction, can be tried again unobserved."""

import re
from random import uniform
from time import monotonic

import psycopg

from .._deadline import Deadline
from .._query import Statement, is_conflict
from .failures import is_stale_plan

_DUPLICATE_KEY = ("23505", "23P01")
_UPDATES = re.compile(rb"\b(?:set|remove|delete|merge)\b", re.IGNORECASE)


def most_savepoints(statement: Statement) -> int:
    """A savepoint takes a transaction id, and over 64 in one transaction slow the whole server.

    A plain CREATE conflicts only at a label's first use, so it leaves some to the others.
    """
    return 32 if _UPDATES.search(statement.text) else 8


class Retries:
    """The failures of one piece of work."""

    def __init__(self, deadline: Deadline, wait_limit: float) -> None:
        self.failures, self.began = 0, monotonic()
        unlimited = deadline.total == float("inf")
        margin = min(0.06, deadline.total / 4)
        self._ends_at = self.began + wait_limit if unlimited else deadline.expires_at - margin
        self._duplicates: set[str | None] = set()

    def has_time(self) -> bool:
        return monotonic() < self._ends_at

    def pause(self) -> float:
        """Seconds to wait before a retry: random, so that the losers do not meet again."""
        return uniform(0, min(0.05, 0.0005 * 2 ** min(self.failures, 8)))

    def lost_race(self, error: psycopg.Error, merges: bool) -> bool:
        """A MERGE that meets one duplicate key twice has lost no race: the key is taken."""
        if merges and error.sqlstate in _DUPLICATE_KEY and not is_conflict(error):
            is_new = error.diag.message_detail not in self._duplicates
            self._duplicates.add(error.diag.message_detail)
            return is_new
        return is_conflict(error)

    def may_repeat(self, error: psycopg.Error, statement: Statement, guards: bool) -> bool:
        """For a statement that is alone, first in its transaction, or under a savepoint."""
        if is_stale_plan(error):
            return self.failures == 1
        lost = statement.cypher and guards and self.lost_race(error, statement.merges)
        return lost and self.has_time()


def as_retryable(statement: Statement, error: Exception) -> Exception:
    """The server reports some conflicts between Cypher writers as internal or unique errors."""
    if not (isinstance(error, psycopg.Error) and statement.cypher and is_conflict(error)):
        return error
    if isinstance(error, psycopg.errors.SerializationFailure | psycopg.errors.DeadlockDetected):
        return error
    conflict = psycopg.errors.SerializationFailure(
        "a concurrent transaction changed the same graph element: try the transaction again"
    )
    conflict.__cause__ = error
    return conflict
