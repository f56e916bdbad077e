# Generated from _async/lending/lender.py by `make sync`. Edit that file, not this one.
"""Deciding whether a backend is fit to lend, lending it, and taking it back.

Nothing on the way back suspends, so a cancellation cannot lose a slot.
"""

import logging
from collections.abc import Callable
from functools import partial
from math import inf
from os import getpid
from time import monotonic

import psycopg
import psycopg_pool

from ..._claim import Claim
from ..._deadline import Deadline
from ..._policy import discards
from ..._policy.discards import Discard
from ..._policy.holders import describe_holders
from ..._policy.options import Options
from ..._policy.stats import Stats
from ..._runtime import threads as runtime
from ..._session.ending import send_reset
from ..._session.health import Health
from ..._session.restarts import ServerHistory
from ..._session.wire import BAD
from ...errors import BorrowTimeout, PoolTimeout, TooManyRequests
from ...http import describe
from ...scope import Scope
from ..backend import PING_TIMEOUT, Backend, Slot
from ..handle.connection import Connection, new_handle
from . import deadlock, user_hooks
from .connector import Connector
from .deadlock import Stuck
from .queue import Queue, Waiter
from .supply import Supply

logger = logging.getLogger("agensgraph_pool")

_SUSPECT = Health.SUSPECT
_PING_AFTER = 1.0
_SETTLE_AFTER = 0.25
_LONGEST_DOUBT = 2.0
_DISCARDS = {
    Health.READ_ONLY: discards.READ_ONLY,
    Health.FAILED: discards.BROKEN,
    Health.INTERRUPTED: discards.INTERRUPTED,
}


class Lender:
    """One opening of a pool, in one process, on one event loop."""

    def __init__(
        self,
        options: Options[user_hooks.Hook],
        stats: Stats,
        history: ServerHistory,
        supply: type[Supply],
        on_long_outage: Callable[[], None],
    ) -> None:
        self.loop, self.pid = runtime.current_loop(), getpid()
        self._options, self._stats, self._history = options, stats, history
        self._calls = runtime.Inbox[bool]()
        """For the housekeeper: True to look at the idle connections, False to close."""
        self.queue = Queue(options.name, partial(self._calls.put, True))
        self.connector = Connector(options, stats, history, on_long_outage, self.queue.fail)
        self.supply = supply(options, stats, self.queue, self.connector)
        self._drained_at = self._silent_at = self._identified_at = 0.0
        self._last_seen = dict.fromkeys(Stuck, 0.0)
        """When a look for a deadlock last gave each answer."""
        # psycopg-pool's own check is what check_connections= does.
        is_stock = options.check_hook == psycopg_pool.ConnectionPool.check_connection
        self._check = None if is_stock else options.check_hook

    def start(self, connect_by: Deadline | None) -> None:
        """Only open() looks for the graph. Later, a statement is told at once that it is gone."""
        began = monotonic()
        graph = self._options.graph
        first = self.connector.connect(connect_by, graph) if connect_by else None
        self._has_seen_graph = first is not None
        self.supply.start(first, monotonic() - began)
        runtime.spawn(self._keep_house, f"{self._options.name}-housekeeper")

    def require_graph(self, deadline: Deadline) -> None:
        """Look for the pool's graph, if a borrow started this lender and so nothing has."""
        if self._options.graph and not self._has_seen_graph:
            (self.connector.connect(deadline, self._options.graph)).slot.shut()
            self._has_seen_graph = True

    @property
    def closed(self) -> bool:
        return self.queue.closed

    def is_here(self) -> bool:
        return self.pid == getpid() and self.loop is runtime.current_loop()

    # Lending.

    def lend_at_once(self, claim: Claim, pings_later: bool = False) -> Connection | None:
        """Lend the most recently used backend, if that takes no waiting and no hook.

        One that has the tenant's plans goes on top first, where a later `lend()` also finds it.
        """
        options, now, tenant = self._options, monotonic(), claim.tenant
        if (tenant.graph or tenant.settings) and len(self.queue.idle) > 1:
            self.queue.bring_up(lambda it: it.session.has_plans_for(tenant))
        if options.setup or self._check or not self.queue.idle:
            return None
        if now >= (claim.deadline or claim.budget).expires_at:
            return None
        try:
            backend = self.queue.pop()
        except IndexError:
            return None
        is_fit = not (backend.needs_configure or self._unfit(backend, now))
        if is_fit and self._needs_ping(backend, now):
            backend.session.mark(_SUSPECT)
            is_fit = pings_later and not backend.watcher.readable()
        if not is_fit:
            self.supply.offer(backend)
            return None
        self._stats.totals["requests_num"] += 1
        if options.on_timing:
            options.on_timing("wait", monotonic() - now)
        return new_handle(self, options, claim, backend)

    def lend(self, claim: Claim) -> Connection:
        options, asked_at = self._options, monotonic()
        self._stats.totals["requests_num"] += 1
        try:
            backend = self._acquire(claim, asked_at)
        except BaseException as error:
            if options.tracer:
                options.tracer.on_wait(monotonic() - asked_at, error)
            raise
        if options.tracer:
            options.tracer.on_wait(monotonic() - asked_at, None)
        if options.on_timing:
            options.on_timing("wait", monotonic() - asked_at)
        conn = new_handle(self, options, claim, backend)
        if options.setup or backend.needs_configure:
            del backend  # A traceback must not keep the backend from its finalizer.
            try:
                user_hooks.set_up(conn, options)
            except BaseException:
                conn.borrow.end()
                raise
        return conn

    def attach(self, claim: Claim) -> Backend:
        """Lend a bare backend to a borrow that already has a handle.

        That handle is in the middle of a statement, so the hooks run on a temporary one.
        """
        conn = self.lend_at_once(claim) or self.lend(claim)
        backend = conn.borrow.give_up_backend()
        assert backend
        return backend

    def _unfit(self, backend: Backend, now: float) -> Discard | None:
        """Why a connection that works should be retired, if it should."""
        if backend.generation != self._history.generation:
            reason = discards.RETIRED
        elif backend.opened_at <= self._drained_at:
            reason = discards.DRAINED
        elif now >= backend.expires_at:
            reason = discards.EXPIRED
        else:
            return None
        return reason if self.supply.replaces else None

    def _needs_ping(self, backend: Backend, now: float) -> bool:
        return backend.session.health > 0 or (
            self._options.check_connections
            and (now - backend.heard_at > _PING_AFTER or backend.watcher.readable())
        )

    def _acquire(self, claim: Claim, asked_at: float) -> Backend:
        deadline, options = claim.deadline or claim.budget, self._options
        expires_at = deadline.expires_at
        if claim.timeout is None and (options.timeout or expires_at == inf):
            expires_at = min(expires_at, asked_at + options.wait_limit)
        try:
            if asked_at >= expires_at:
                raise PoolTimeout("the deadline had passed before a connection was asked for")
            again = False
            while True:
                waiter = Waiter(asked_at, deadline.expires_at - asked_at, claim)
                backend = self._next(waiter, expires_at, again)
                if reason := self._unfit(backend, now := monotonic()):
                    self.supply.discard(backend, reason)
                elif not (self._check or self._needs_ping(backend, now)) or self._vet(
                    backend, claim, expires_at
                ):
                    return backend
                if monotonic() >= expires_at:
                    raise self._timed_out(asked_at)
                again = True
        except (PoolTimeout, TooManyRequests) as error:
            self._stats.add("requests_errors")
            is_late = monotonic() >= expires_at == deadline.expires_at
            if type(error) is PoolTimeout and is_late:
                raise BorrowTimeout(*error.args) from None
            raise

    def _next(self, waiter: Waiter, expires_at: float, again: bool) -> Backend:
        queue, supply, began = self.queue, self.supply, monotonic()
        ahead = len(queue.waiters) - supply.on_the_way
        if 0 < self._options.max_waiting <= ahead and not again:
            raise TooManyRequests(
                f"the pool {queue.name!r} already has {ahead} borrowers waiting, its max_waiting"
            )
        try:
            if backend := queue.join(waiter, first=again):
                return backend
            self._stats.totals["requests_queued"] += ahead >= 0 and not again
            supply.demand()
            if deadlock.count_held(waiter.claim, tuple(supply.slots)):
                self._refuse_deadlock(waiter, expires_at)
            waiter.wait(expires_at)
            outcome = waiter.take_outcome() or queue.leave(waiter)
        except BaseException:
            queue.unstick()
            if isinstance(outcome := queue.leave(waiter), Backend):
                supply.offer(outcome)
            raise
        if ahead >= 0:
            self._stats.totals["requests_wait_ms"] += (monotonic() - began) * 1000
        if isinstance(outcome, Backend):
            return outcome
        raise outcome or self._timed_out(waiter.asked_at)

    def _refuse_deadlock(self, waiter: Waiter, expires_at: float) -> None:
        """Fail the waiter in a deadlock. In doubt, first give the holders half of its time."""
        joined_at, last_seen = monotonic(), self._last_seen
        runtime.let_others_run()  # So that one look serves all the waiters of a gather().
        if max(last_seen.values()) <= joined_at:
            self._how_stuck()
        if last_seen[Stuck.NO] <= joined_at < last_seen[Stuck.PERHAPS]:
            doubt_ends_at = monotonic() + min(_LONGEST_DOUBT, (expires_at - monotonic()) / 2)
            while waiter.outcome is None and monotonic() < doubt_ends_at:
                runtime.sleep(0.005)
        if last_seen[Stuck.NO] <= joined_at and self.queue.give_way(waiter, self._how_stuck):
            error = PoolTimeout(
                f"the pool {self.queue.name!r} is deadlocked: every holder of a connection is "
                f"itself waiting for another, and {self.why()}. Use the connection that the "
                "request already holds, or a second pool"
            )
            slots, root = tuple(self.supply.slots), waiter.claim.root
            if deadlock.count_held(waiter.claim, slots) == 1:  # They all block that one holder.
                self.queue.fail(error, lambda claim: claim.root is root)
            # Anyone else would take the freed connection, and then be stuck in the same way.
            self.queue.put_first(lambda claim: deadlock.count_held(claim, slots) > 0)
            raise error

    def _how_stuck(self) -> Stuck:
        looked_at, slots = monotonic(), tuple(self.supply.slots)
        is_full = len(slots) >= self.supply.most
        stuck = deadlock.how_stuck(slots, self.queue.in_line()) if is_full else Stuck.NO
        self._last_seen[stuck] = looked_at
        return stuck

    def _vet(self, backend: Backend, claim: Claim, expires_at: float) -> bool:
        """Hear from the server, and run `check=`, before lending. Or discard the backend."""
        if self._needs_ping(backend, monotonic()):
            if backend.heard_at < self._silent_at:
                # What cut off another connection that was idle as long has cut this one off too.
                self.supply.discard(backend, discards.SILENT)
                return False
            if not self._ping(backend, expires_at):
                return False
        reason = self._unfit(backend, monotonic())
        if self._check and not reason:
            checking = Claim(claim.budget, holder="check=", has_context=True)
            reason = self._run_hook(backend, self._check, checking, discards.CHECK_FAILED)
        if reason:
            self.supply.discard(backend, reason)
        return reason is None

    def _ping(self, backend: Backend, expires_at: float = inf) -> bool:
        """Settle a backend's reset and prove it alive, or discard it.

        A PgBouncer with no free server connection for a second looks like a silent network.
        """
        began = monotonic()
        if began - backend.heard_at > _PING_AFTER:
            backend.session.asks_identity = True
        try:
            backend.ping(expires_at)
        except psycopg.Error as error:
            silent = isinstance(error, psycopg.errors.ConnectionTimeout)
            if silent and monotonic() - began >= PING_TIMEOUT / 4:
                self._silent_at = began - _PING_AFTER
            self.connector.forget_pooler()
            self.supply.discard(backend, discards.SILENT if silent else discards.LOST)
            return False
        except BaseException:
            self.supply.discard(backend, discards.INTERRUPTED)
            raise
        return True

    def _timed_out(self, asked_at: float) -> PoolTimeout:
        waited = f"had no connection after {monotonic() - asked_at:.2f} s"
        return PoolTimeout(f"the pool {self.queue.name!r} {waited}: {self.why()}")

    def lent(self) -> list[Slot]:
        return [slot for slot in tuple(self.supply.slots) if slot.claim]

    def why(self) -> str:
        """Why there is no connection to lend."""
        lent, failure, now = self.lent(), self.connector.failure, monotonic()
        holds = ((claim.holder, now - slot.lent_at) for slot in lent if (claim := slot.claim))
        busy = f"all {len(lent)} connections are busy, held by {describe_holders(holds)}"
        if not self.supply.replaces:
            busy = f"under rolled_back() all borrows share one connection, and {busy}"
        if failure and lent:
            return f"{busy}, and it cannot grow. The last connection error was: {failure}"
        if failure:
            return f"the last connection error was: {failure}"
        if lent and len(lent) >= self.supply.size:
            return busy
        silence = "the server, or a busy pooler in front of it, has not answered in time"
        if self._options.configure or callable(self._options.conninfo):
            silence += ", or the function given as conninfo or configure= is slow"
        return f"{silence}; {busy}" if lent else silence

    # Returning.

    def release(
        self, backend: Backend, budget: float, was_reset: bool = False
    ) -> runtime.Signal | None:
        """Take a backend back. Gives what to wait on for `reset=`, after which this runs again."""
        options, session, supply, now = self._options, backend.session, self.supply, monotonic()
        if not was_reset:
            held_for = now - backend.slot.lent_at
            self._stats.totals["usage_ms"] += held_for * 1000
            if options.on_timing:
                options.on_timing("use", held_for)
            if options.reset and not (session.broken or backend.exchanges):
                reset = partial(
                    self._reset, options.reset, backend, budget, done := runtime.Signal()
                )
                runtime.spawn(reset, f"{options.name}-reset")
                return done
        backend.slot.take_back()
        if session.state.shared:
            self._watch_identity(backend, now)
        if backend.exchanges:
            reason: Discard | None = discards.INTERRUPTED
        elif session.health > _SUSPECT or backend.pgconn.status == BAD:
            reason = _DISCARDS.get(session.health, discards.BROKEN)
            if reason is discards.READ_ONLY and not session.server.greeting.writable:
                self._drained_at = now  # Or each of the others would fail a write too.
        else:
            reason = self._unfit(backend, now) if supply.lends_again else discards.NOT_KEPT
        # A waiting task takes the reset along with its statement, which saves both sides a wake-up.
        rides_along = runtime.IS_ASYNC and session.used and bool(self.queue.waiters)
        if session.used and not reason:
            backend.note_return(now)
            try:
                send_reset(session, budget)
                if not rides_along:
                    backend.pgconn.flush()
            except psycopg.Error:
                reason = discards.BROKEN
        if not reason and len(supply.slots) > options.max_size > 0:
            supply.retire_excess(backend)
        elif reason or not self.queue.offer(backend, returned_at=now, cold=session.health > 0):
            supply.discard(backend, reason or discards.NOT_KEPT)
        elif rides_along:
            runtime.flush_soon(backend.pgconn)
        return None

    def _watch_identity(self, backend: Backend, now: float) -> None:
        """Have a backend behind a pooler ask, along with its next statement, who the server is."""
        if not self._history.has_met(backend.session.identity):
            self.connector.meet(backend)
        if now - self._identified_at > _PING_AFTER:
            self._identified_at = now
            backend.session.asks_identity = True

    def _reset(
        self, hook: user_hooks.Hook, backend: Backend, budget: float, done: runtime.Signal
    ) -> None:
        """Run `reset=` in a worker, so that cancelling the borrower does not cut it short."""
        claim = Claim(Deadline(self._options.wait_limit), holder="reset=", has_context=True)
        backend.session.mark_used()
        try:
            if reason := self._run_hook(backend, hook, claim, discards.RESET_FAILED):
                self.supply.discard(backend, reason)
            else:
                self.release(backend, budget, was_reset=True)
        finally:
            done.set()

    def _run_hook(
        self, backend: Backend, hook: user_hooks.Hook, claim: Claim, if_failed: Discard
    ) -> Discard | None:
        name = str(claim.holder).removesuffix("=")
        try:
            with (
                Scope(inherit=False),
                user_hooks.temporary_handle(backend, self._options, claim) as conn,
            ):
                conn.rollback()
                backend.session.state.forgive_lost_state()
                user_hooks.run_and_commit(conn, hook, name)
        except Exception as error:
            logger.debug("pool %r: %s= raised %s", self._options.name, name, describe(error))
            return if_failed
        return None

    # Upkeep.

    def _keep_house(self) -> None:
        """Sleep until a connection comes back, then tend the idle ones until all is quiet."""
        is_busy = False
        while self._calls.get(_SETTLE_AFTER if is_busy else None) is not False:
            is_busy = self.supply.trim() | self._settle_idle()
            if not is_busy:
                self.queue.watch_idle()
                is_busy = any(backend.session.wire.unread for backend in self.queue.idle[:])
        if not self.queue.closed:
            self.close(5.0)

    def _settle_idle(self) -> bool:
        """Sync the resets of idle sessions, which the server shows as active. False once quiet."""
        quiet_since = monotonic() - _SETTLE_AFTER

        def is_due(backend: Backend) -> bool:
            return backend.heard_at < quiet_since and backend.session.wire.unread > 0

        while due := self.queue.take_idle(is_due, 1):
            if self._ping(due[0]):
                self.supply.offer(due.pop())  # On top again, since its plans are warm.
        return self.supply.lends_again and not self.queue.is_quiet(_SETTLE_AFTER)

    def check(self) -> None:
        self.supply.recall()
        backends = self.queue.take_idle()
        while backends:
            backend = backends.pop()
            if reason := self._unfit(backend, monotonic()):
                self.supply.discard(backend, reason)
            elif self._ping(backend):
                self.supply.offer(backend, cold=True)

    def drain(self) -> None:
        if self.supply.replaces:
            self._drained_at = monotonic()
            self.supply.recall()
            for backend in self.queue.take_idle(lambda it: it.opened_at <= self._drained_at):
                self.supply.discard(backend, discards.DRAINED)

    def close_soon(self) -> None:
        self._calls.put(False)

    def close(self, timeout: float) -> None:
        self.queue.close()
        self.close_soon()
        for backend in self.queue.take_idle():
            self.supply.discard(backend, discards.NOT_KEPT)
        self.supply.close(timeout)

    def abandon(self, *, hang_up: bool) -> None:
        """Stop without this lender's loop or threads. A forked child must not hang up."""
        if not hang_up:
            self.queue.closed = True  # Its lock and its waiters are the parent's.
        for slot in tuple(self.supply.slots):
            slot.watch(None, None)
            if handle := slot.find_handle():
                handle.borrow.disown()
            if hang_up:
                slot.watcher.hang_up()
