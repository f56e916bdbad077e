"""The pools."""

import logging
import sys
from collections.abc import Callable
from functools import partial
from math import inf
from time import monotonic
from typing import Self, TypeVar

import psycopg
from psycopg import sql
from psycopg.abc import Params

from .._deadline import UNLIMITED, Deadline, check_deadline, seconds_from
from .._policy import discards
from .._policy.holders import Holder
from .._policy.options import DEFAULT_TIMEOUT
from .._protocol.session import IDLE
from .._query import is_conflict
from .._runtime import awaiting as runtime
from .._values import Result, check_graph_name
from ..errors import BorrowTimeout, PoolTimeout, ReleasedConnection, TooManyRequests
from ..http import describe, is_connection_loss
from . import carrying, hooks
from .borrow import AsyncBorrow, wait_for_reset
from .connection import AsyncConnection
from .handle import AsyncHandle
from .lifecycle import AsyncLifecycle
from .link import AsyncLink
from .runner import pause_after

T = TypeVar("T")

logger = logging.getLogger("agensgraph_pool")


def _caller() -> Holder:
    frame = sys._getframe(2)
    return frame.f_code, frame.f_lasti


class AsyncConnectionPool(AsyncLifecycle):
    """Keeps between `min_size` and `max_size` connections, and lends them out."""

    def connection(
        self,
        timeout: float | None = None,
        deadline: Deadline | None = None,
        graph: str | None = None,
        *,
        holder: str | None = None,
    ) -> AsyncBorrow:
        """Borrow a connection for a block. `holder` names the borrower when the pool is busy."""
        if timeout is not None:
            timeout = seconds_from(timeout, "timeout")
        if graph is not None:
            check_graph_name(graph)
        return AsyncBorrow(self, timeout, deadline, graph, holder or _caller())

    async def getconn(
        self,
        timeout: float | None = None,
        deadline: Deadline | None = None,
        graph: str | None = None,
        *,
        holder: str | None = None,
    ) -> AsyncConnection:
        """Borrow a connection until `putconn()`."""
        return await self._borrow(timeout, deadline, graph, holder or _caller())

    def try_getconn(
        self, deadline: Deadline, graph: str | None = None, *, holder: str | None = None
    ) -> AsyncConnection | None:
        """Like `getconn()`, but None unless a connection can be lent with no waiting or I/O."""
        return self._borrow_at_once(deadline, graph, holder or _caller())

    async def putconn(self, conn: AsyncConnection) -> None:
        """Return a connection. What it has not committed is rolled back."""
        if getattr(conn, "_owner", None) is not self:
            raise ValueError(f"this connection was not borrowed from the pool {self.name!r}")
        if conn._released:
            raise ReleasedConnection("this connection has already been returned to its pool")
        if conn._wrote and conn._status != IDLE and not conn.closed and sys.exception() is None:
            logger.warning("pool %r rolled back a transaction left open at putconn()", self.name)
        if reset := self._end(conn):
            await wait_for_reset(reset, conn)

    async def execute_query(
        self,
        query: str | sql.Composable,
        params: Params | None = None,
        deadline: Deadline | None = None,
        graph: str | None = None,
    ) -> Result:
        """Borrow, run one statement, commit and return."""
        async with AsyncBorrow(self, None, deadline, graph, _caller()) as conn:
            link = conn._link
            assert link
            if not conn._autocommit and link.status == IDLE:
                # One statement is a transaction by itself, unless BEGIN has options to carry.
                conn._autocommit = conn._get_tx_start_command() == b"BEGIN"
            # The reset can follow at once, unless a waiter will carry it, reset= must come first,
            # or a retry of the statement would miss what a hook set up.
            if not (self.reset or self.setup or link.reconfigures or link.lender.waiters):
                conn._last_in = conn._deadline.total
            return await conn.execute_query(query, params)

    async def run_transaction(
        self,
        work: Callable[[AsyncConnection], runtime.Outcome[T]],
        deadline: Deadline | None = None,
        graph: str | None = None,
    ) -> T:
        """Run `work(conn)` in a transaction, again after a conflict or a lost connection.

        Work that may have committed is never repeated. With no deadline, the retries end after
        the pool's `timeout`.
        """
        self._check_function(work, "the function given to run_transaction()")
        retrying = deadline or Deadline(self.timeout or DEFAULT_TIMEOUT)
        holder, failures = _caller(), 0
        while True:
            conn = None
            try:
                async with AsyncBorrow(self, None, deadline, graph, holder) as conn:
                    conn._autocommit = True
                    async with conn.transaction() as transaction:
                        result = await work(conn)
                    if transaction.status is not transaction.Status.COMMITTED:
                        raise psycopg.Rollback
                    return result
            except psycopg.Error as error:
                failures += 1
                pause = pause_after(failures)
                retryable = is_conflict(error) or is_connection_loss(error)
                if (
                    not retryable
                    or (conn and conn.may_have_committed)
                    or retrying.remaining() < 2 * pause
                ):
                    raise
            await runtime.sleep(pause)

    def _borrow_at_once(
        self, deadline: Deadline, graph: str | None, holder: Holder
    ) -> AsyncConnection | None:
        if graph is not None:
            check_graph_name(graph)
        lender, now = self._lender, monotonic()
        if lender is None or lender.loop is not runtime.current_loop() or self.setup:
            return None
        if now >= deadline.expires_at or (link := lender.take(now)) is None:
            return None
        lender.totals["requests_num"] += 1
        if self.on_timing:
            self.on_timing("wait", monotonic() - now)
        return AsyncConnection._lend(link, self, deadline, graph, holder)

    async def _borrow(
        self, timeout: float | None, deadline: Deadline | None, graph: str | None, holder: Holder
    ) -> AsyncConnection:
        if timeout is not None or type(deadline) is not Deadline:
            deadline = _budget(timeout, deadline)
        if conn := self._borrow_at_once(deadline, graph, holder):
            return conn
        asked_at = monotonic()
        link = await self._wait_for_link(deadline, timeout is not None)
        if self.on_timing:
            self.on_timing("wait", monotonic() - asked_at)
        conn = AsyncConnection._lend(link, self, deadline, graph, holder)
        if self.setup or link.needs_configure:
            try:
                await self._set_up(conn, link)
            except BaseException:
                self._end(conn)
                raise
        return conn

    async def _wait_for_link(self, deadline: Deadline, overrides_timeout: bool) -> AsyncLink:
        lender = self._lender
        if lender is None or lender.loop is not runtime.current_loop():
            lender = await self._revive()
        lender.totals["requests_num"] += 1
        expires_at, now = deadline.expires_at, monotonic()
        if expires_at == inf and not overrides_timeout:
            expires_at = now + (self.timeout or DEFAULT_TIMEOUT)
        elif self.timeout and not overrides_timeout:
            expires_at = min(expires_at, now + self.timeout)
        try:
            if now >= expires_at:
                raise PoolTimeout("the deadline had passed before a connection was asked for")
            return await lender.acquire(expires_at)
        except (PoolTimeout, TooManyRequests) as error:
            lender.totals["requests_errors"] += 1
            if type(error) is PoolTimeout and expires_at == deadline.expires_at:
                raise BorrowTimeout(*error.args) from None
            raise

    async def _set_up(self, conn: AsyncConnection, link: AsyncLink) -> None:
        if link.needs_configure and self.configure:
            link.needs_configure = False
            graph, conn._graph = conn._graph, None
            await hooks.set_up(conn, link, self.configure, "configure")
            conn._graph = graph
        if self.setup:
            await hooks.set_up(conn, conn._link or link, self.setup, "setup")

    async def _attach(self, handle: AsyncHandle) -> AsyncLink:
        """Give a live handle a new link. Its turn is taken, so the hooks get another handle."""
        lent = await self._borrow(None, handle._deadline, handle._graph, handle._holder)
        try:
            if lent._status != IDLE and handle._autocommit and not handle._num_transactions:
                raise psycopg.ProgrammingError(
                    "setup= used SET LOCAL, which cannot last into a statement in autocommit. Use "
                    "SET: the pool undoes it when the connection is returned"
                )
            if handle._carried != ():
                await carrying.restore(handle, lent)
        except BaseException:
            self._end(lent)
            raise
        link = lent._kill()
        assert link
        if handle._released:
            self._take_back(link, inf)
            raise ReleasedConnection
        handle._hold(link)
        return link

    def _end(self, conn: AsyncConnection) -> runtime.Signal | None:
        """End a borrow without suspending. Gives what to wait on for `reset=` to finish."""
        link = conn._kill()
        return self._take_back(link, conn._deadline.total) if link else None

    def _take_back(self, link: AsyncLink, budget: float) -> runtime.Signal | None:
        if self.on_timing:
            self.on_timing("use", monotonic() - link.slot.lent_at)
        if self.reset is None or link.broken or link.busy:
            link.lender.release(link, budget)
            return None
        done = runtime.Signal()
        runtime.spawn(partial(self._reset, self.reset, link, budget, done), f"{self.name}-reset")
        return done

    async def _reset(
        self, hook: hooks.Hook, link: AsyncLink, budget: float, done: runtime.Signal
    ) -> None:
        """Apart from the borrower, so that it runs to its end whatever becomes of them."""
        conn = AsyncConnection._lend(
            link, self, Deadline(self.timeout or DEFAULT_TIMEOUT), holder="reset="
        )
        conn._pins, link.used = 1, True
        try:
            await conn.rollback()
            link.state.forgive_lost_state()
            await hooks.call(conn, hook, "reset")
            await conn.commit()
        except Exception as error:
            logger.debug("pool %r: reset= raised %s", self.name, describe(error))
            if held := conn._kill():
                held.lender.discard(held, discards.RESET_FAILED)
        else:
            if held := conn._kill():
                held.lender.release(held, budget)
        finally:
            done.set()

    def _itself(self) -> Self:
        """The pool, from behind a weak proxy."""
        return self


class AsyncNullConnectionPool(AsyncConnectionPool):
    """Keeps no connection: opens one for each borrow, `max_size` at most, and closes it after."""

    _keeps_connections = False


def _budget(timeout: float | None, deadline: Deadline | None) -> Deadline:
    if deadline is not None:
        check_deadline(deadline)
    if timeout is None:
        return deadline or UNLIMITED
    own = Deadline(timeout)
    return deadline if deadline and deadline.expires_at < own.expires_at else own
