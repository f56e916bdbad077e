# Generated from _async/lender.py by `make sync`. Edit that file, not this one.
"""Who gets which connection next: a stack of just-returned links, and a queue of waiters.

Invariants:
- `hot` is empty whenever someone waits, so nobody overtakes the queue.
- Nothing on the way back suspends, so a cancellation cannot lose a slot.
"""

import logging
from collections import OrderedDict
from threading import Lock
from time import monotonic
from typing import TYPE_CHECKING
from weakref import proxy

import psycopg

from .._policy import discards
from .._policy.admission import QueuePace
from .._policy.discards import Discard
from .._policy.holders import describe_holders
from .._protocol.session import BAD
from .._runtime import blocking as runtime
from ..errors import Overloaded, PoolClosed, PoolTimeout, TooManyRequests
from .dialer import Dialer
from .link import Link, Slot

if TYPE_CHECKING:
    from .pool import ConnectionPool

logger = logging.getLogger("agensgraph_pool")

PING_AFTER = 1.0
PING_TIMEOUT = 1.0
_SERVING_WITHIN = 0.1


class _Waiter:
    __slots__ = ("expires_at", "outcome", "signal")

    def __init__(self, expires_at: float) -> None:
        self.expires_at = expires_at
        self.outcome: Link | Exception | None = None
        self.signal = runtime.Signal()


class Lender:
    """One opening of a pool, in one process, on one event loop. Subclasses supply the links."""

    def __init__(self, pool: "ConnectionPool") -> None:
        # Weak, so that background work does not keep a forgotten pool alive.
        self.pool: ConnectionPool = proxy(pool)
        self.name = pool.name
        self.totals = pool._stats.totals
        self.loop = runtime.current_loop()
        self.dialer = Dialer(self.pool)
        self.closed = False
        self.hot: list[Link] = []
        self.slots: set[Slot] = set()
        """Every open connection, lent or not."""
        self.waiters: OrderedDict[_Waiter, None] = OrderedDict()
        self.drained_at = 0.0
        self._lock = Lock()
        self._pace = QueuePace()
        self._served_at = 0.0
        self._silent_at = self._identified_at = 0.0

    # What a supply of links provides.

    def start(self, first: Link | None) -> None:
        raise NotImplementedError

    def summon(self) -> None:
        """Someone waits: get a link on its way, if there is room for one."""
        raise NotImplementedError

    def on_the_way(self) -> int:
        """How many waiters will be served without any borrow ending."""
        raise NotImplementedError

    def keep(self, link: Link) -> Discard | None:
        """A reason of the supply's own not to lend a returned link again."""
        return None

    def on_rest(self) -> None:
        """A link was put on the stack."""

    def on_discard(self, slot: Slot) -> None:
        """A closed slot is free."""
        raise NotImplementedError

    @property
    def least(self) -> int:
        """How many connections to keep open."""
        return 0

    @property
    def size(self) -> int:
        return len(self.slots)

    @property
    def available(self) -> int:
        return len(self.hot)

    # Lending.

    def take(self, now: float) -> Link | None:
        """The hottest link, if it is fit to lend as it is."""
        try:
            link = self.hot.pop()
        except IndexError:
            return None
        if link.needs_configure or self._unfit(link, now) or self._needs_ping(link, now):
            self.offer(link)
            return None
        link.slot.lent_at = now
        return link

    def acquire(self, expires_at: float) -> Link:
        again = False
        while True:
            link = self._next(expires_at, again)
            now = monotonic()
            if reason := self._unfit(link, now):
                self.discard(link, reason)
            elif not self._needs_ping(link, now) or self._vet(link, expires_at):
                link.slot.lent_at = monotonic()
                return link
            again = True

    def _unfit(self, link: Link, now: float) -> Discard | None:
        if link.generation != self.pool.generation:
            return discards.RETIRED
        if link.opened_at <= self.drained_at:
            return discards.DRAINED
        if now >= link.expires_at:
            return discards.EXPIRED
        return None

    def _needs_ping(self, link: Link, now: float) -> bool:
        return link.suspect or (
            self.pool.check_connections
            and (now - link.heard_at > PING_AFTER or link.watcher.readable())
        )

    def _vet(self, link: Link, expires_at: float) -> bool:
        """Hear from the server before lending. Half the budget is kept for a new connection."""
        now = monotonic()
        if link.heard_at < self._silent_at:
            self.discard(link, discards.LOST)  # Whatever silenced its sibling has had it too.
            return False
        if not self.ping(link, min(PING_TIMEOUT, max(0.02, (expires_at - now) / 2))):
            return False
        if reason := self._unfit(link, now):
            self.discard(link, reason)
        return reason is None

    def ping(self, link: Link, timeout: float = PING_TIMEOUT) -> bool:
        """Settle a link's reset and prove it alive, or discard it."""
        began = monotonic()
        try:
            link.drive_own(link.settle(), began + timeout)
            link.asks_identity = link.state.shared
        except psycopg.Error as error:
            if isinstance(error, psycopg.errors.ConnectionTimeout) and timeout >= PING_TIMEOUT / 4:
                self._silent_at = began - PING_AFTER
            self.dialer.pooling = None
            self.discard(link, discards.LOST)
            return False
        except BaseException:
            self.discard(link, discards.INTERRUPTED)
            raise
        link.heard_at = monotonic()
        return True

    def _watch_identity(self, link: Link, now: float) -> None:
        """Have a link behind a pooler ask, along with its next statement, who the server is."""
        if not self.pool._history.has_met(link.identity):
            self.dialer.meet(link)
        if link.suspect or now - self._identified_at > PING_AFTER:
            link.asks_identity, self._identified_at = True, now

    def _next(self, expires_at: float, again: bool) -> Link:
        began = monotonic()
        waiter = _Waiter(expires_at)
        try:
            with self._lock:
                if self.closed:
                    raise PoolClosed(f"the pool {self.name!r} is closed")
                if self.hot:
                    try:
                        return self.hot.pop()
                    except IndexError:
                        pass  # take() does not hold the lock.
                ahead = len(self.waiters) - self.on_the_way()
                if ahead >= 0 and not again:
                    self._admit(ahead, expires_at - began)
                self.waiters[waiter] = None
                if again:
                    self.waiters.move_to_end(waiter, last=False)
            self.summon()
            waiter.signal.wait(expires_at)
        except BaseException:
            if isinstance(outcome := self._leave(waiter), Link):
                self.offer(outcome)
            raise
        outcome = waiter.outcome or self._leave(waiter)
        waiter.outcome = None
        if ahead >= 0:
            self.totals["requests_wait_ms"] += (monotonic() - began) * 1000
        if isinstance(outcome, Link):
            return outcome
        raise outcome or PoolTimeout(
            f"the pool {self.name!r} had no connection after {monotonic() - began:.2f} s: "
            + self.why()
        )

    def _admit(self, ahead: int, remaining: float) -> None:
        if 0 < self.pool.max_waiting <= ahead:
            raise TooManyRequests(
                f"the pool {self.name!r} already has {ahead} borrowers waiting, its max_waiting"
            )
        if not ahead or (self.dialer.failure and self.is_urgent()):
            self._pace.reset()
        elif self._pace.too_long(ahead, remaining):
            raise self._overloaded()
        self.totals["requests_queued"] += 1

    def _overloaded(self) -> Overloaded:
        return Overloaded(
            f"the pool {self.name!r} is overloaded: with {len(self.waiters)} borrowers waiting, "
            "this one could not be served within its budget"
        )

    def _leave(self, waiter: _Waiter) -> Link | Exception | None:
        with self._lock:
            self.waiters.pop(waiter, None)
            outcome, waiter.outcome = waiter.outcome, None
        return outcome

    def lent(self) -> list[Slot]:
        return [slot for slot in tuple(self.slots) if slot.holder is not None]

    def why(self) -> str:
        """Why there is no connection to lend."""
        lent = self.lent()
        failure = self.dialer.failure
        holders = describe_holders((slot.holder, monotonic() - slot.lent_at) for slot in lent)
        busy = f"all {len(lent)} connections are busy, held by {holders}"
        if failure and lent:
            return f"{busy}, and it cannot grow. The last connection error was: {failure}"
        if failure:
            return f"the last connection error was: {failure}"
        if lent and len(lent) >= self.size:
            return busy
        return "the server has not yet answered an attempt to connect" + (
            f"; {busy}" if lent else ""
        )

    def is_urgent(self) -> bool:
        """Whether someone waits whom no returning connection is serving."""
        return bool(self.waiters) and monotonic() - self._served_at > _SERVING_WITHIN

    # Returning.

    def release(self, link: Link, budget: float) -> None:
        slot, now = link.slot, monotonic()
        held_for = now - slot.lent_at
        slot.handle = slot.holder = None
        self.totals["usage_ms"] += held_for * 1000
        if link.interrupted or link.busy or link.cancels:
            return self.discard(link, discards.INTERRUPTED)
        if link.failed or link.pgconn.status == BAD:
            return self.discard(link, discards.BROKEN)
        if link.state.shared:
            self._watch_identity(link, now)
        if reason := self._unfit(link, now) or self.keep(link):
            return self.discard(link, reason)
        if link.used:
            link.heard_at = self._served_at = now
            link.needs_configure = link.reconfigures
            try:
                link.send_reset(budget)
                if not (runtime.AWAITS and self.waiters):
                    link.pgconn.flush()
                    return self.offer(link, held_for)
            except psycopg.Error:
                return self.discard(link, discards.BROKEN)
        self.offer(link, held_for)
        return runtime.flush_soon(link.pgconn)

    def offer(self, link: Link, held_for: float | None = None) -> None:
        """Hand a link to the first waiter, or put it on the stack."""
        with self._lock:
            while self.waiters:
                waiter = self.waiters.popitem(False)[0]
                if held_for is not None:
                    now = monotonic()
                    if self.waiters and self._pace.too_late(waiter.expires_at - now):
                        waiter.outcome = self._overloaded()
                        waiter.signal.set()
                        continue
                    self._pace.note_handover(now, held_for)
                waiter.outcome = link
                waiter.signal.set()
                return
            if not (closed := self.closed):
                self.hot.append(link)
        if closed:
            self.discard(link, discards.NOT_KEPT)
        else:
            self.on_rest()

    def adopt(self, link: Link) -> None:
        """Take charge of a link, so that its slot comes back even if the link is lost."""
        link.lender = self
        self.slots.add(link.slot)
        link.slot.on_close, link.slot.on_dropped = self.forget, self.reclaim

    def forget(self, slot: Slot) -> None:
        self.slots.discard(slot)

    def reclaim(self, slot: Slot) -> None:
        """Called by a finalizer, at any moment and in any thread, so it may take no lock."""
        raise NotImplementedError

    def discard(self, link: Link, reason: Discard) -> None:
        self.discard_slot(link.slot, reason, cancel=link.busy)

    def discard_slot(self, slot: Slot, reason: Discard, cancel: bool = False) -> None:
        slot.shut(cancel=cancel)
        self.on_discard(slot)
        if reason.counter:
            self.totals[reason.counter] += 1
        logger.log(reason.level, "pool %r discarded a connection: %s", self.name, reason.reason)

    # Upkeep.

    def take_idle(self, since: float = float("inf")) -> list[Link]:
        """Remove from the stack the links that were last heard from before `since`."""
        idle = []
        for link in [link for link in self.hot[:] if link.heard_at < since]:
            try:
                self.hot.remove(link)
            except ValueError:
                continue  # Just lent.
            idle.append(link)
        return idle

    def check(self) -> None:
        for link in self.take_idle():
            if self.ping(link):
                self.offer(link)

    def drain(self) -> None:
        self.drained_at = monotonic()
        for link in self.take_idle():
            self.discard(link, discards.DRAINED)

    def resize(self) -> None:
        if self.waiters:
            self.summon()

    def close(self, timeout: float) -> None:
        with self._lock:
            self.closed = True
            waiters, self.waiters = self.waiters, OrderedDict()
            for waiter in waiters:
                waiter.outcome = PoolClosed(f"the pool {self.name!r} is closed")
                waiter.signal.set()
        for link in self.take_idle():
            self.discard(link, discards.NOT_KEPT)

    def abandon(self, *, hang_up: bool) -> None:
        """Stop without this lender's loop or threads, which are gone. A child must not hang up."""
        self.closed = True
        for slot in tuple(self.slots):
            slot.on_dropped = None
            if slot.handle and (handle := slot.handle()):
                handle._disown()
            if hang_up:
                slot.watcher.hang_up()
