"""Who gets which connection next: a stack of just-returned links, and a queue of waiters.

The stack is empty whenever someone waits, so nobody overtakes the queue.
"""

from abc import ABC, abstractmethod
from collections import OrderedDict
from contextlib import suppress
from math import inf
from threading import RLock
from time import monotonic
from typing import TYPE_CHECKING
from weakref import proxy

from .._policy import discards
from .._policy.admission import QueuePace
from .._policy.discards import Discard
from .._runtime import awaiting as runtime
from ..errors import Overloaded, PoolClosed, PoolTimeout, TooManyRequests
from .link import AsyncLink

if TYPE_CHECKING:
    from .pool import AsyncConnectionPool


class _Waiter:
    __slots__ = ("expires_at", "outcome", "signal")

    def __init__(self, expires_at: float) -> None:
        self.expires_at = expires_at
        self.outcome: AsyncLink | Exception | None = None
        self.signal = runtime.Signal()


class AsyncWaitingLine(ABC):
    def __init__(self, pool: "AsyncConnectionPool") -> None:
        # Weak, so that background work does not keep a forgotten pool alive.
        self.pool: AsyncConnectionPool = proxy(pool)
        self.name = pool.name
        self.totals = pool._stats.totals
        self.closed = False
        self.hot: list[AsyncLink] = []
        self.waiters: OrderedDict[_Waiter, None] = OrderedDict()
        self._lock = RLock()
        self._pace = QueuePace()

    @abstractmethod
    def summon(self) -> None:
        """Someone waits: get a link on its way, if there is room for one."""

    @abstractmethod
    def on_the_way(self) -> int:
        """How many waiters will be served without any borrow ending."""

    @abstractmethod
    def on_rest(self) -> None:
        """A link was put on the stack."""

    @abstractmethod
    def discard(self, link: AsyncLink, reason: Discard) -> None: ...

    @abstractmethod
    def in_outage(self) -> bool: ...

    @abstractmethod
    def why(self) -> str:
        """Why there is no connection to lend."""

    async def _next(self, expires_at: float, again: bool, asked_at: float) -> AsyncLink:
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
            await waiter.signal.wait(expires_at)
            outcome = waiter.outcome or self._leave(waiter)
        except BaseException:
            self._unstick()
            if isinstance(outcome := self._leave(waiter), AsyncLink):
                self.offer(outcome)
            raise
        waiter.outcome = None
        if ahead >= 0:
            self.totals["requests_wait_ms"] += (monotonic() - began) * 1000
        if isinstance(outcome, AsyncLink):
            return outcome
        raise outcome or self._timed_out(asked_at)

    def _timed_out(self, began: float) -> PoolTimeout:
        waited = f"had no connection after {monotonic() - began:.2f} s"
        return PoolTimeout(f"the pool {self.name!r} {waited}: {self.why()}")

    def _admit(self, ahead: int, remaining: float) -> None:
        if 0 < self.pool.max_waiting <= ahead:
            raise TooManyRequests(
                f"the pool {self.name!r} already has {ahead} borrowers waiting, its max_waiting"
            )
        if not ahead or self.in_outage():
            self._pace.reset()
        elif self._pace.too_long(ahead, remaining):
            raise self._overloaded()
        self.totals["requests_queued"] += 1

    def _overloaded(self) -> Overloaded:
        return Overloaded(
            f"the pool {self.name!r} is overloaded: with {len(self.waiters)} borrowers waiting, "
            "this one could not be served within its budget"
        )

    def _unstick(self) -> None:
        """From Python 3.14 an interrupt can land between `with` taking a lock and its block."""
        with suppress(RuntimeError):  # This thread does not hold it.
            self._lock.release()

    def _leave(self, waiter: _Waiter) -> AsyncLink | Exception | None:
        with self._lock:
            self.waiters.pop(waiter, None)
            outcome, waiter.outcome = waiter.outcome, None
        return outcome

    def offer(self, link: AsyncLink, held_for: float | None = None) -> None:
        """Hand a link to the first waiter, or put it on the stack."""
        try:
            with self._lock:
                if self.waiters:
                    return self._hand_over(link, held_for)
                if not (closed := self.closed):
                    self.hot.append(link)
        except BaseException:
            self._unstick()
            raise
        if closed:
            self.discard(link, discards.NOT_KEPT)
        else:
            self.on_rest()
        return None

    def _hand_over(self, link: AsyncLink, held_for: float | None) -> None:
        waiter = self.waiters.popitem(False)[0]
        if held_for is not None:
            while self.waiters and self._pace.too_late(waiter.expires_at - monotonic()):
                waiter.outcome = self._overloaded()
                waiter.signal.set()
                waiter = self.waiters.popitem(False)[0]
            self._pace.note_handover(held_for, self.pool.max_size)
        waiter.outcome = link
        waiter.signal.set()

    def take_idle(self, since: float = inf) -> list[AsyncLink]:
        """Remove from the stack the links that were last heard from before `since`."""
        idle = []
        for link in [link for link in self.hot[:] if link.heard_at < since]:
            try:
                self.hot.remove(link)
            except ValueError:
                continue  # Just lent.
            idle.append(link)
        return idle

    def _close_line(self) -> None:
        with self._lock:
            self.closed = True
            waiters, self.waiters = self.waiters, OrderedDict()
            for waiter in waiters:
                waiter.outcome = PoolClosed(f"the pool {self.name!r} is closed")
                waiter.signal.set()
