"""Where links come from and go to rest: psycopg-pool, nowhere, or one for a whole test."""

import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING

import psycopg
import psycopg_pool

from .._policy import discards
from .._policy.discards import Discard
from .._runtime import awaiting as runtime
from ..errors import PoolClosed, PoolTimeout
from .lender import AsyncLender
from .link import AsyncLink, AsyncSlot

if TYPE_CHECKING:
    from .pool import AsyncConnectionPool

_REST_AFTER = 0.25
_FETCH_TIMEOUT = 0.25

Chore = Callable[[], runtime.Outcome[None]]


class _Unwanted(psycopg.OperationalError):
    """The pool closed while psycopg-pool was waiting for a connection."""


def _is_news(record: logging.LogRecord) -> bool:
    """psycopg-pool would log again, without the reason, each discard that we have logged."""
    args = record.args if isinstance(record.args, tuple) else ()
    return not any(isinstance(arg, AsyncSlot | _Unwanted) for arg in args)


logging.getLogger("psycopg.pool").addFilter(_is_news)


class AsyncTendedLender(AsyncLender):
    """A lender with one worker, for what a finalizer or a return must not do itself."""

    def __init__(self, pool: "AsyncConnectionPool") -> None:
        super().__init__(pool)
        self._chores = runtime.Inbox[Chore | None]()
        self._ticking = False
        self._done = False

    async def start(self, first: AsyncLink | None) -> None:
        runtime.spawn(self._do_chores, f"{self.name}-chores")

    async def _do_chores(self) -> None:
        while not self._done:
            if chore := await self._chores.get(_REST_AFTER / 2 if self._ticking else None):
                with suppress(ReferenceError):  # The pool is gone, and its close is next.
                    await chore()
            if self._ticking:
                self._tick()

    def _tick(self) -> None:
        pass

    def reclaim(self, slot: AsyncSlot) -> None:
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

    async def _free(self, slot: AsyncSlot) -> None:
        raise NotImplementedError

    def close_soon(self) -> None:
        self._chores.put(partial(self.close, 5.0))

    async def close(self, timeout: float) -> None:
        await super().close(timeout)
        self._done = True
        self._chores.put(None)

    def _wants_links(self) -> bool:
        return not self.closed


class AsyncKeepingLender(AsyncTendedLender):
    """psycopg-pool opens, grows, shrinks and expires the connections.

    Only workers call it: it serves first-in-first-out, which wastes a hot connection, and a
    KeyboardInterrupt inside it would lose a slot.
    """

    def __init__(self, pool: "AsyncConnectionPool") -> None:
        super().__init__(pool)
        self._first: list[AsyncLink] = []
        self._resting: set[AsyncSlot] = set()
        self._fetching = False
        self._calls = runtime.Inbox[bool]()
        self._store = psycopg_pool.AsyncConnectionPool(
            connection_class=AsyncSlot,
            kwargs={"supply": self._supply},
            open=False,
            name=pool.name,
            min_size=pool.min_size,
            max_size=pool.max_size,
            max_lifetime=pool.max_lifetime,
            max_idle=pool.max_idle,
            num_workers=pool.num_workers,
        )

    async def start(self, first: AsyncLink | None) -> None:
        if first and self.pool.min_size:
            self._first.append(first)
            self.dialer.count(first)
        elif first:
            first.slot.shut()
        await self._store.open()
        runtime.spawn(self._fetch, f"{self.name}-fetcher")
        await super().start(None)

    async def _supply(self) -> AsyncSlot:
        try:
            link: AsyncLink | None = self._first.pop()
        except IndexError:
            link = await self.dialer.keep_trying(self._wants_links, self.is_urgent)
        if link is None:
            raise _Unwanted
        self.adopt(link)
        return self._put_to_rest(link)

    def _put_to_rest(self, link: AsyncLink) -> AsyncSlot:
        slot = link.slot
        link.watcher.unwatch()
        slot.resting, slot.on_dropped = link, None
        self._resting.add(slot)
        return slot

    def _wake(self, slot: AsyncSlot) -> AsyncLink:
        link, slot.resting = slot.resting, None
        assert link
        self._resting.discard(slot)
        self.adopt(link)
        return link

    def forget(self, slot: AsyncSlot) -> None:
        super().forget(slot)
        self._resting.discard(slot)

    def on_the_way(self) -> int:
        return len(self._resting)

    @property
    def least(self) -> int:
        return self._store.min_size

    @property
    def size(self) -> int:
        return self._store.get_stats()["pool_size"]

    @property
    def available(self) -> int:
        return len(self.hot) + len(self._resting)

    def summon(self) -> None:
        if not self._fetching:
            self._calls.put(True)

    async def _fetch(self) -> None:
        """Stand in psycopg-pool's queue for all our waiters, which also makes it grow."""
        while await self._calls.get():
            while self.waiters:
                self._fetching = True
                try:
                    self.offer(self._wake(await self._store.getconn(_FETCH_TIMEOUT)))
                except PoolTimeout:
                    pass
                except PoolClosed:
                    return
                finally:
                    self._fetching = False

    def offer(self, link: AsyncLink, held_for: float | None = None) -> None:
        if held_for is not None and len(self.slots) > self.pool.max_size:
            self.slots.discard(link.slot)  # psycopg-pool closes what a resize() left over.
            self._rest_soon(link)
        else:
            super().offer(link, held_for)

    def on_rest(self) -> None:
        if not self._ticking:
            self._ticking = True
            self._chores.put(None)

    def _tick(self) -> None:
        rested_since = monotonic() - _REST_AFTER
        for link in self.take_idle(rested_since):
            self._rest_soon(link)
        if self._served_at < rested_since:
            self._ticking = False  # An idle pool sleeps, and the next return wakes it.
            if self.hot:
                self._ticking = True

    def _rest_soon(self, link: AsyncLink) -> None:
        runtime.spawn(partial(self._rest, link), f"{self.name}-rest")

    async def _rest(self, link: AsyncLink) -> None:
        if not link.wire.unread or await self.ping(link):
            await self._store.putconn(self._put_to_rest(link))

    async def _free(self, slot: AsyncSlot) -> None:
        await self._store.putconn(slot)

    async def check(self) -> None:
        links = self.take_idle()
        for _ in range(len(self._resting)):
            try:
                links.append(self._wake(await self._store.getconn(0.01)))
            except PoolTimeout:
                break
        while links:
            link = links.pop()
            if reason := self._unfit(link, monotonic()):
                self.discard(link, reason)
            elif await self.ping(link):
                self.offer(link)

    async def drain(self) -> None:
        await super().drain()
        await self._store.drain()

    async def resize(self) -> None:
        await self._store.resize(self.pool.min_size, self.pool.max_size)
        for _ in range(min(len(self._resting), len(self.slots) - self.pool.max_size)):
            try:
                await self._store.putconn(await self._store.getconn(0.01))
            except PoolTimeout:
                break

    async def close(self, timeout: float) -> None:
        await super().close(timeout)
        self._calls.put(False)
        await self._store.close(timeout)
        while self._first:
            self._first.pop().slot.shut()


class AsyncNullLender(AsyncTendedLender):
    """A new connection for each borrow. Workers connect, so no borrower outstays its deadline."""

    def __init__(self, pool: "AsyncConnectionPool") -> None:
        super().__init__(pool)
        self._dialling = 0

    @property
    def _most(self) -> float:
        return self.pool.max_size or float("inf")

    async def start(self, first: AsyncLink | None) -> None:
        if first:
            first.slot.shut()
        await super().start(None)

    def on_the_way(self) -> int:
        return 0 if self.dialer.failure else int(min(self._most - len(self.slots), 1e9))

    @property
    def size(self) -> int:
        return len(self.slots) + self._dialling

    def summon(self) -> None:
        self._chores.put(self._dial_for_waiters)  # Out of the reach of a KeyboardInterrupt.

    async def _dial_for_waiters(self) -> None:
        if not self.waiters:
            return
        with self._lock:
            missing = int(min(len(self.waiters) - self._dialling, self._most - self.size))
            self._dialling += max(0, missing)
        for _ in range(missing):
            runtime.spawn(self._dial, f"{self.name}-dial")

    async def _dial(self) -> None:
        link = None
        try:
            if link := await self.dialer.keep_trying(self._wants_links, self.is_urgent):
                link = await self._ready(link)
        finally:
            with self._lock:
                if link:
                    self.adopt(link)
                self._dialling -= 1
        if link:
            self.offer(link)
        await self._dial_for_waiters()

    async def _ready(self, link: AsyncLink) -> AsyncLink | None:
        link.wire.prepares = False  # Nothing here is used often enough to repay it.
        return link

    def _wants_links(self) -> bool:
        return bool(self.waiters)

    def keep(self, link: AsyncLink) -> Discard | None:
        return discards.NOT_KEPT

    def on_rest(self) -> None:
        for link in self.take_idle():
            self.discard(link, discards.NOT_KEPT)

    async def _free(self, slot: AsyncSlot) -> None:
        await self._dial_for_waiters()


class AsyncSandboxLender(AsyncNullLender):
    """One connection for every borrow, in a transaction that is never committed."""

    @property
    def _most(self) -> float:
        return 1

    async def _ready(self, link: AsyncLink) -> AsyncLink | None:
        try:
            await link.drive_own(link.nest(), monotonic() + 5)
        except psycopg.Error:
            link.slot.shut()
            return None
        return link

    def _unfit(self, link: AsyncLink, now: float) -> Discard | None:
        return None

    def keep(self, link: AsyncLink) -> Discard | None:
        return None

    def on_rest(self) -> None:
        pass

    def why(self) -> str:
        return f"under rolled_back() all borrows share one connection, and {super().why()}"
