"""Opening, watching and closing a pool, and starting it anew after a fork or on another loop."""

import os
from collections.abc import Callable
from threading import Lock
from typing import TYPE_CHECKING, Self, cast
from weakref import WeakSet, finalize

from .._deadline import Deadline, seconds_from
from .._policy.options import DEFAULT_TIMEOUT, Options
from .._policy.restarts import ServerHistory
from .._policy.stats import Stats
from .._runtime import awaiting as runtime
from ..errors import PoolClosed, PoolTimeout
from .hooks import Hook
from .keeping import AsyncKeepingLender
from .lender import AsyncLender
from .null import AsyncNullLender, AsyncSandboxLender

if TYPE_CHECKING:
    from .pool import AsyncConnectionPool

_pools: "WeakSet[AsyncLifecycle]" = WeakSet()
_inherited: list[AsyncLender] = []
"""The parent's lenders. Finalizing them could touch its event loop, or wait on its locks."""


class AsyncLifecycle(Options[Hook]):
    _awaits = runtime.AWAITS

    def __post_init__(self) -> None:
        super().__post_init__()
        self.generation = 0
        """Rises by one at each `invalidate()`."""
        self.on_timing: Callable[[str, float], None] | None = None
        """Told the seconds of each "create", "wait" and "use" of a connection."""
        self._stats = Stats()
        self._history = ServerHistory()
        self._lender: AsyncLender | None = None
        self._is_open = self._was_opened = self._sandboxed = False
        self._new_locks()
        _pools.add(self)

    def _new_locks(self) -> None:
        self._opening = runtime.Mutex()
        self._generations = Lock()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r} {'closed' if self.closed else 'open'}>"

    @property
    def closed(self) -> bool:
        return not self._is_open

    async def open(self, wait: bool = False, timeout: float = DEFAULT_TIMEOUT) -> None:
        """Make a first connection, so that a wrong setting fails here, and start the pool."""
        deadline = Deadline(seconds_from(timeout, "timeout"))
        was_open = self._is_open
        await self._start(deadline)
        if wait:
            try:
                await self._fill(deadline)
            except BaseException:
                if not was_open:
                    await self.close(0.1)
                raise

    async def _start(self, connect_by: Deadline | None) -> AsyncLender:
        if not self._opening.try_acquire():
            await self._opening.acquire(float("inf"))
        try:
            if lender := self._current_lender():
                return lender
            lender = self._make_lender()
            # Only open() looks for the graph. Later, a statement is told at once that it is gone.
            first = await lender.dialer.connect(connect_by, self.graph) if connect_by else None
            await lender.start(first)
            self._closer = finalize(self, lender.close_soon)
            self._closer.atexit = False
            self._lender, self._is_open, self._was_opened = lender, True, True
            return lender
        finally:
            self._opening.release()

    def _make_lender(self) -> AsyncLender:
        pool = cast("AsyncConnectionPool", self)
        if self._sandboxed:
            return AsyncSandboxLender(pool)
        return AsyncKeepingLender(pool) if self._keeps_connections else AsyncNullLender(pool)

    def _current_lender(self) -> AsyncLender | None:
        lender = self._lender
        if lender is None or lender.loop is runtime.current_loop():
            return lender
        if lender.loop.is_running():
            raise RuntimeError(
                f"the pool {self.name!r} is open on another event loop: make one pool for each loop"
            )
        self._drop_lender()
        return None

    def _drop_lender(self) -> None:
        """Let go of the lender from outside its loop. The next borrow starts another."""
        if lender := self._detach_lender():
            lender.abandon(hang_up=True)
            lender.close_soon()

    def _set_sandboxed(self, sandboxed: bool) -> None:
        self._sandboxed = sandboxed
        self._drop_lender()

    def _detach_lender(self) -> AsyncLender | None:
        lender, self._lender = self._lender, None
        if lender:
            self._closer.detach()
        return lender

    async def _revive(self) -> AsyncLender:
        """The lender for this process and loop."""
        if not self._is_open:
            state = "closed" if self._was_opened else "not open yet: call open() first"
            raise PoolClosed(f"the pool {self.name!r} is {state}")
        return self._current_lender() or await self._start(None)

    async def wait(self, timeout: float = DEFAULT_TIMEOUT) -> None:
        """Wait until `min_size` connections exist."""
        await self._fill(Deadline(seconds_from(timeout, "timeout")))

    async def _fill(self, deadline: Deadline) -> None:
        while len((lender := await self._revive()).slots) < lender.least:
            if deadline.expired:
                raise PoolTimeout(
                    f"the pool {self.name!r} had {len(lender.slots)} of {self.min_size} "
                    f"connections after {deadline.total:g} s: {lender.why()}"
                )
            await runtime.sleep(0.002)

    async def close(self, timeout: float = 5.0) -> None:
        """Close the idle connections now, and the lent ones as they come back."""
        self._is_open = False
        if self._current_lender() and (lender := self._detach_lender()):
            await lender.close(timeout)

    async def __aenter__(self) -> Self:
        await self.open()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def invalidate(self) -> int:
        """Retire every present connection, without waiting, and give the new generation."""
        with self._generations:
            self.generation += 1
            return self.generation

    async def check(self) -> None:
        """Test the idle connections, and replace those that are broken."""
        await (await self._revive()).check()

    async def drain(self) -> None:
        """Replace every connection, the lent ones as they come back."""
        await (await self._revive()).drain()

    async def resize(self, min_size: int, max_size: int | None = None) -> None:
        self._set_sizes(min_size, max_size)
        if lender := self._current_lender():
            await lender.resize()

    @property
    def connection_error(self) -> str | None:
        """Why the last attempt to connect failed, or None if it succeeded."""
        return self._lender.dialer.failure if self._lender else None

    @property
    def connections_lent(self) -> int:
        return len(self._lender.lent()) if self._lender else 0

    def get_stats(self, *, lifetime: bool = False) -> dict[str, int]:
        """The pool's figures. With `lifetime`, the counters ignore `pop_stats()`."""
        return self._measures() | self._stats.read(lifetime=lifetime)

    def pop_stats(self) -> dict[str, int]:
        """The same as `get_stats()`, after which the `COUNTERS` start again from zero."""
        return self._measures() | self._stats.read(pop=True)

    def _measures(self) -> dict[str, int]:
        lender = self._lender
        return {
            "generation": self.generation,
            "pool_min": self.min_size,
            "pool_max": self.max_size,
            "pool_size": lender.size if lender else 0,
            "pool_available": lender.available if lender else 0,
            "requests_waiting": len(lender.waiters) if lender else 0,
        }


def _after_fork() -> None:
    for pool in _pools:
        pool._new_locks()
        pool._stats = Stats()
        if lender := pool._detach_lender():
            _inherited.append(lender)
            lender.abandon(hang_up=False)


os.register_at_fork(after_in_child=_after_fork)
