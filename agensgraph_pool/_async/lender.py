"""Deciding whether a link is fit to lend, and taking it back.

Nothing on the way back suspends, so a cancellation cannot lose a slot. What a finalizer or a return
must not do itself goes to one worker.
"""

import logging
from abc import abstractmethod
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING

import psycopg

from .._policy import discards
from .._policy.discards import Discard
from .._policy.holders import describe_holders
from .._protocol.session import BAD
from .._runtime import awaiting as runtime
from .dialer import AsyncDialer
from .link import AsyncLink, AsyncSlot
from .waiting import AsyncWaitingLine

if TYPE_CHECKING:
    from .pool import AsyncConnectionPool

logger = logging.getLogger("agensgraph_pool")

PING_AFTER = 1.0
PING_TIMEOUT = 1.0
_SERVING_WITHIN = 0.1
_TICK = 0.125

Chore = Callable[[], runtime.Outcome[None]]


class AsyncLender(AsyncWaitingLine):
    """One opening of a pool, in one process, on one event loop. Subclasses supply the links."""

    def __init__(self, pool: "AsyncConnectionPool") -> None:
        super().__init__(pool)
        self.loop = runtime.current_loop()
        self.dialer = AsyncDialer(self.pool)
        self.slots: set[AsyncSlot] = set()
        """Every open connection, lent or not."""
        self.drained_at = 0.0
        self._chores = runtime.Inbox[Chore | None]()
        self._ticking = self._done = False
        self._served_at = 0.0
        self._silent_at = self._identified_at = 0.0

    # What a supply of links provides.

    def keep(self, link: AsyncLink) -> Discard | None:
        """A reason of the supply's own not to lend a returned link again."""
        return None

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

    def take(self, now: float) -> AsyncLink | None:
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

    async def acquire(self, expires_at: float) -> AsyncLink:
        again, began = False, monotonic()
        while True:
            link = await self._next(expires_at, again, began)
            now = monotonic()
            if reason := self._unfit(link, now):
                self.discard(link, reason)
            elif not self._needs_ping(link, now) or await self._vet(link, expires_at):
                link.slot.lent_at = monotonic()
                return link
            if monotonic() >= expires_at:
                raise self._timed_out(began)
            again = True

    def _unfit(self, link: AsyncLink, now: float) -> Discard | None:
        if link.generation != self.pool.generation:
            return discards.RETIRED
        if link.opened_at <= self.drained_at:
            return discards.DRAINED
        if now >= link.expires_at:
            return discards.EXPIRED
        return None

    def _needs_ping(self, link: AsyncLink, now: float) -> bool:
        return link.suspect or (
            self.pool.check_connections
            and (now - link.heard_at > PING_AFTER or link.watcher.readable())
        )

    async def _vet(self, link: AsyncLink, expires_at: float) -> bool:
        """Hear from the server before lending. Half the budget is kept for a new connection."""
        now = monotonic()
        if link.heard_at < self._silent_at:
            self.discard(link, discards.SILENT)  # Whatever silenced its sibling has had it too.
            return False
        if not await self.ping(link, min(PING_TIMEOUT, max(0.02, (expires_at - now) / 2))):
            return False
        if reason := self._unfit(link, now):
            self.discard(link, reason)
        return reason is None

    async def ping(self, link: AsyncLink, timeout: float = PING_TIMEOUT) -> bool:
        """Settle a link's reset and prove it alive, or discard it."""
        began = monotonic()
        try:
            await link.drive_own(link.settle(), began + timeout)
            link.asks_identity = link.state.shared
        except psycopg.Error as error:
            silent = isinstance(error, psycopg.errors.ConnectionTimeout)
            if silent and timeout >= PING_TIMEOUT / 4:
                self._silent_at = began - PING_AFTER
            self.dialer.pooling = None
            self.discard(link, discards.SILENT if silent else discards.LOST)
            return False
        except BaseException:
            self.discard(link, discards.INTERRUPTED)
            raise
        link.heard_at = monotonic()
        return True

    def _watch_identity(self, link: AsyncLink, now: float) -> None:
        """Have a link behind a pooler ask, along with its next statement, who the server is."""
        if not self.pool._history.has_met(link.identity):
            self.dialer.meet(link)
        if link.suspect or now - self._identified_at > PING_AFTER:
            link.asks_identity, self._identified_at = True, now

    def lent(self) -> list[AsyncSlot]:
        return [slot for slot in tuple(self.slots) if slot.holder is not None]

    def why(self) -> str:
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
        silence = "the server, or a busy pooler in front of it, has not answered in time"
        if self.pool.configure or callable(self.pool.conninfo):
            silence += ", or the function given as conninfo or configure= is slow"
        return f"{silence}; {busy}" if lent else silence

    def in_outage(self) -> bool:
        return self.dialer.failure is not None and self.is_urgent()

    def is_urgent(self) -> bool:
        """Whether someone waits whom no returning connection is serving."""
        return bool(self.waiters) and monotonic() - self._served_at > _SERVING_WITHIN

    # Returning.

    def release(self, link: AsyncLink, budget: float) -> None:
        slot, now = link.slot, monotonic()
        held_for = now - slot.lent_at
        slot.handle = slot.holder = None
        self.totals["usage_ms"] += held_for * 1000
        if link.interrupted or link.busy or link.cancels:
            return self.discard(link, discards.INTERRUPTED)
        if link.failed or link.pgconn.status == BAD:
            return self.discard(link, discards.BROKEN)
        if link.retires:
            return self.discard(link, discards.STANDBY)
        if link.state.shared:
            self._watch_identity(link, now)
        if reason := self._unfit(link, now) or self.keep(link):
            return self.discard(link, reason)
        if not link.used:
            return self.offer(link, held_for)
        link.heard_at = self._served_at = now
        link.needs_configure = link.reconfigures
        # A waiting task takes the reset along with its statement, which saves both sides a wake-up.
        rides_along = runtime.AWAITS and bool(self.waiters)
        try:
            link.send_reset(budget)
            if not rides_along:
                link.pgconn.flush()
        except psycopg.Error:
            return self.discard(link, discards.BROKEN)
        self.offer(link, held_for)
        return runtime.flush_soon(link.pgconn) if rides_along else None

    def adopt(self, link: AsyncLink) -> None:
        """Take charge of a link, so that its slot comes back even if the link is lost."""
        link.lender = self
        self.slots.add(link.slot)
        link.slot.on_close, link.slot.on_dropped = self.forget, self.reclaim

    def forget(self, slot: AsyncSlot) -> None:
        self.slots.discard(slot)

    def discard(self, link: AsyncLink, reason: Discard) -> None:
        self.discard_slot(link.slot, reason, cancel=link.busy)

    def discard_slot(self, slot: AsyncSlot, reason: Discard, cancel: bool = False) -> None:
        slot.shut(cancel=cancel)
        self.on_discard(slot)
        if reason.counter:
            self.totals[reason.counter] += 1
        logger.log(reason.level, "pool %r discarded a connection: %s", self.name, reason.reason)

    # Upkeep.

    async def start(self, first: AsyncLink | None) -> None:
        runtime.spawn(self._do_chores, f"{self.name}-chores")

    async def _do_chores(self) -> None:
        while not self._done:
            if chore := await self._chores.get(_TICK if self._ticking else None):
                with suppress(ReferenceError):  # The pool is gone, and its close is next.
                    await chore()
            if self._ticking:
                self._tick()

    def _tick(self) -> None:
        """Called a few times a second while `_ticking` is set."""

    def reclaim(self, slot: AsyncSlot) -> None:
        """Called by a finalizer, at any moment and in any thread, so it may take no lock."""
        self._chores.put(partial(self._discard_dropped, slot))

    async def _discard_dropped(self, slot: AsyncSlot) -> None:
        if slot.on_dropped:
            self.discard_slot(slot, discards.DROPPED)

    def on_discard(self, slot: AsyncSlot) -> None:
        self._chores.put(partial(self._free_once, slot))

    async def _free_once(self, slot: AsyncSlot) -> None:
        """The link's finalizer reports the slot too, in case the discard was cut short."""
        if slot.on_dropped:
            slot.on_dropped = None
            await self._free(slot)

    @abstractmethod
    async def _free(self, slot: AsyncSlot) -> None:
        """A closed slot can be filled again."""

    def close_soon(self) -> None:
        self._chores.put(partial(self.close, 5.0))

    async def check(self) -> None:
        for link in self.take_idle():
            if await self.ping(link):
                self.offer(link)

    async def drain(self) -> None:
        self.drained_at = monotonic()
        for link in self.take_idle():
            self.discard(link, discards.DRAINED)

    async def resize(self) -> None:
        if self.waiters:
            self.summon()

    async def close(self, timeout: float) -> None:
        self._close_line()
        for link in self.take_idle():
            self.discard(link, discards.NOT_KEPT)
        self._done = True
        self._chores.put(None)

    def abandon(self, *, hang_up: bool) -> None:
        """Stop without this lender's loop or threads, which are gone. A child must not hang up."""
        self.closed = True
        for slot in tuple(self.slots):
            slot.on_dropped = None
            if slot.handle and (handle := slot.handle()):
                handle._disown()
            if hang_up:
                slot.watcher.hang_up()
