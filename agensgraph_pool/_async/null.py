"""The supplies that keep nothing: a connection for each borrow, or one for a whole test."""

from time import monotonic
from typing import TYPE_CHECKING

import psycopg

from .._policy import discards
from .._policy.discards import Discard
from .._runtime import awaiting as runtime
from .lender import AsyncLender
from .link import AsyncLink, AsyncSlot

if TYPE_CHECKING:
    from .pool import AsyncConnectionPool


class AsyncNullLender(AsyncLender):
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
        except ReferenceError:
            return  # The pool is gone.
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

    async def drain(self) -> None:
        """The connection holds what the test has written."""

    def why(self) -> str:
        return f"under rolled_back() all borrows share one connection, and {super().why()}"
