"""Running one statement, and trying again where nothing can be lost or repeated."""

from math import inf
from random import uniform
from time import monotonic

import psycopg
from psycopg import pq
from psycopg.pq.abc import PGresult

from .._policy.options import DEFAULT_TIMEOUT
from .._policy.transactions import effects_for
from .._protocol.failures import NeverRan, is_stale_plan
from .._protocol.session import IDLE
from .._protocol.wire import Arguments
from .._query import Kind, Statement, is_conflict
from .._runtime import Expired
from .._runtime import awaiting as runtime
from ..errors import PoolerLimit
from ..http import is_connection_loss
from .bridge import AsyncBridge
from .link import AsyncLink

_BEGIN, _END = Kind.BEGIN, Kind.END
_LIVENESS_LASTS = 0.002
CHANGED_ENCODING = (
    "the statement ran, but it changed client_encoding, so its rows cannot be read: leave it UTF8"
)


def pause_after(conflicts: int) -> float:
    """Seconds to wait before a retry: random, so that the losers do not meet again."""
    return uniform(0, min(0.05, 0.0005 * 2 ** min(conflicts, 8)))


class AsyncRunner(AsyncBridge):
    async def _run(
        self,
        link: AsyncLink,
        statement: Statement,
        arguments: Arguments,
        threshold: int | None,
        result_format: int = 0,
        *,
        opens: bool = True,
    ) -> PGresult:
        """Run a statement during a turn. With `opens` false it begins no transaction."""
        if self._pipeline or self._stream_transaction:
            await self._before_other_work(link)
        if statement.kind is _END:
            return await self._run_end(link, statement)
        began, failures = monotonic(), 0
        if not link.used and began - link.slot.lent_at > _LIVENESS_LASTS:
            link = await self._still_alive(link)
        while True:
            text = statement.text
            untouched, first = not link.used, link.status == IDLE
            opening = self._opening(link) if opens else ()
            alone = first and not opening
            self._admit(link, statement, arguments[0], not alone)
            if alone and statement.kind is _BEGIN and link.framing.wraps:
                opening, text = (text,), b""
            graph, expires_at = self._graph_for(link), self._deadline.expires_at
            sending = (threshold, self.prepared_max, result_format)
            steps = link.run(
                statement, text, arguments, opening, graph, expires_at, sending, self._last_in
            )
            try:
                result = await link.drive(steps, expires_at)
                break
            except (Expired, psycopg.Error) as error:
                failures += 1
                if alone and link.state.shared and getattr(error, "sqlstate", "") == "25001":
                    return await self._run_unwrapped(link, statement)
                undone = untouched and failures == 1 and (not alone or link.stopped_before_commit)
                if first and self._may_move(error, statement, undone):
                    link = await self._replace_link()
                elif first and self._may_retry(error, statement, failures, began):
                    await self._prepare_retry(link, failures)
                else:
                    self._deferred = () if opening else self._deferred
                    commits = alone and not statement.reads_only
                    self._raise(link, _as_retryable(statement, error), commits)
            except BaseException:
                if alone and not statement.reads_only:
                    self._note_commit()
                raise
        if opening:
            self._deferred = ()
        if not statement.reads_only:
            self._note_write(link)
        if link.garbled and result.ntuples:
            raise psycopg.NotSupportedError(CHANGED_ENCODING)
        if self._detached:
            await self._after_statement(link)
        return result

    async def _still_alive(self, link: AsyncLink) -> AsyncLink:
        """The server may have gone since the lend, while the borrower was doing something else."""
        if self._owner.check_connections and link.watcher.readable():
            return await self._replace_link()
        return link

    def _may_move(self, error: Exception, statement: Statement, undone: bool) -> bool:
        """Whether to send the statement again, on another connection.

        `undone` says that it was the borrow's first and cannot have committed, which matters even
        for a read: a view can write.
        """
        if isinstance(error, NeverRan):
            return self._holder is not None  # In configure= there is no other to move to.
        rereads = undone and statement.reads_only and self._owner.check_connections
        return rereads and is_connection_loss(error)

    def _may_retry(
        self, error: Exception, statement: Statement, failures: int, began: float
    ) -> bool:
        """Whether to send the statement again, on the same connection."""
        if not isinstance(error, psycopg.Error) or self._pipeline or self.closed:
            return False
        if is_stale_plan(error):
            return failures == 1
        if not (statement.cypher and self._guards_updates and is_conflict(error)):
            return False
        if self._deadline.total == inf:
            return monotonic() - began < (self._owner.timeout or DEFAULT_TIMEOUT)
        return self._deadline.remaining() > min(0.06, self._deadline.total / 4)

    async def _prepare_retry(self, link: AsyncLink, retries: int) -> None:
        savepoints = self._deferred
        await self._roll_back(link)
        self._deferred = savepoints
        self._check_connection_ok()
        await runtime.sleep(pause_after(retries))
        self._check_live()

    async def _run_end(self, link: AsyncLink, statement: Statement) -> PGresult:
        end = self._commit if effects_for(statement).commits else self._roll_back
        await end(link, statement.text)
        return link.pgconn.make_empty_result(pq.ExecStatus.COMMAND_OK)

    async def _run_unwrapped(self, link: AsyncLink, statement: Statement) -> PGresult:
        """VACUUM and its like refuse the transaction that a pooler makes us put around them."""
        if statement.cypher or link.state.local_settings:
            raise PoolerLimit(
                "this statement cannot run in a transaction, and behind a pooler in transaction "
                "mode only a transaction carries the graph and settings: connect directly for it"
            )
        self._note_commit()
        return await self._exchange(link, link.run_bare(statement.text))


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
