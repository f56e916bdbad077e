# Generated from _async/runner.py by `make sync`. Edit that file, not this one.
"""Running one statement, and trying again where nothing can be lost or repeated."""

from random import uniform
from time import monotonic

import psycopg
from psycopg import pq
from psycopg.pq.abc import PGresult

from .._policy.framing import first_keyword
from .._policy.options import DEFAULT_TIMEOUT
from .._protocol.session import IDLE, NeverRan, is_stale_plan
from .._protocol.wire import Arguments
from .._runtime import Expired
from .._runtime import blocking as runtime
from .._values import Kind, Statement, is_conflict
from ..errors import PoolerLimit
from ..http import is_connection_loss
from .bridge import Bridge
from .link import Link

_QUERY = Kind.QUERY
_LIVENESS_LASTS = 0.002


def pause_after(conflicts: int) -> float:
    """Seconds to wait before a retry: random, so that the losers do not meet again."""
    return uniform(0, min(0.05, 0.0005 * 2 ** min(conflicts, 8)))


class Runner(Bridge):
    def _run(
        self,
        link: Link,
        statement: Statement,
        arguments: Arguments,
        threshold: int | None,
        result_format: int = 0,
        *,
        opens: bool = True,
    ) -> PGresult:
        """Run a statement during a turn. With `opens` false it begins no transaction."""
        if self._pipeline or self._stream_transaction:
            self._before_other_work(link)
        if statement.kind is Kind.END:
            return self._run_end(link, statement)
        text = (statement.cypher and self._guards_updates and statement.guarded) or statement.text
        retries, began = 0, monotonic()
        if not link.used and began - link.slot.lent_at > _LIVENESS_LASTS:
            link = self._still_alive(link)
        while True:
            untouched, first = not link.used, link.status == IDLE
            opening = self._opening(link) if opens else ()
            commits = first and not opening and not statement.reads_only
            if (
                statement.kind is not _QUERY
                or statement.session_state
                or self._recording is not None
            ):
                self._admit(link, statement, arguments[0], not first or bool(opening))
                if statement.kind is Kind.BEGIN and first and not opening and link.framing.wraps:
                    opening, text = (text,), b""
            steps = link.run(
                statement,
                text,
                arguments,
                opening,
                self._graph_for(link),
                self.deadline.expires_at,
                threshold,
                self.prepared_max,
                result_format,
            )
            try:
                result = link.drive(steps, self.deadline.expires_at)
                break
            except (Expired, psycopg.Error) as error:
                retries += 1
                if isinstance(error, NeverRan) or self._lost_a_read(
                    error, statement, untouched, retries
                ):
                    link = self._replace_link()
                elif (
                    first and not link.broken and self._may_retry(statement, error, retries, began)
                ):
                    self._prepare_retry(link, retries)
                elif commits and link.state.shared and getattr(error, "sqlstate", "") == "25001":
                    return self._run_unwrapped(link, statement)
                else:
                    self._sent(opening)
                    self._raise(link, _as_retryable(statement, error), commits)
            except BaseException:
                if commits:
                    self._note_commit()
                raise
        if opening:
            self._deferred = ()
        if not statement.reads_only:
            self._note_write(link)
        return result

    def _sent(self, opening: object) -> None:
        if opening:
            self._deferred = ()

    def _still_alive(self, link: Link) -> Link:
        """The server may have gone since the lend, while the borrower was doing something else."""
        if self._owner.check_connections and link.watcher.readable():
            return self._replace_link()
        return link

    def _lost_a_read(
        self, error: Exception, statement: Statement, untouched: bool, retries: int
    ) -> bool:
        """A borrow's first statement, if it plainly only reads, can be sent once more."""
        lost = is_connection_loss(error)
        return (
            lost
            and untouched
            and retries == 1
            and statement.reads_only
            and self._owner.check_connections
        )

    def _may_retry(
        self, statement: Statement, error: Exception, retries: int, began: float
    ) -> bool:
        if not isinstance(error, psycopg.Error) or self._pipeline:
            return False
        if is_stale_plan(error):
            return retries == 1
        if not (statement.cypher and self._guards_updates and is_conflict(error)):
            return False
        if self.deadline.total == float("inf"):
            return monotonic() - began < (self._owner.timeout or DEFAULT_TIMEOUT)
        return self.deadline.remaining() > min(0.06, self.deadline.total / 4)

    def _prepare_retry(self, link: Link, retries: int) -> None:
        savepoints = self._deferred
        self._roll_back(link)
        self._deferred = savepoints
        self._check_connection_ok()
        runtime.sleep(pause_after(retries))
        self._check_live()

    def _run_end(self, link: Link, statement: Statement) -> PGresult:
        end = (
            self._roll_back
            if first_keyword(statement.text) in (b"ROLLBACK", b"ABORT")
            else self._commit
        )
        end(link, statement.text)
        return link.pgconn.make_empty_result(pq.ExecStatus.COMMAND_OK)

    def _run_unwrapped(self, link: Link, statement: Statement) -> PGresult:
        """VACUUM and its like refuse the transaction that a pooler makes us put around them."""
        if statement.cypher or link.state.local_settings:
            raise PoolerLimit(
                "this statement cannot run in a transaction, and behind a pooler in transaction "
                "mode only a transaction carries the graph and settings: connect directly for it"
            )
        self._note_commit()
        return self._exchange(link, link.run_bare(statement.text))


def _as_retryable(statement: Statement, error: Exception) -> Exception:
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
