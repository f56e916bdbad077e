"""Both kinds of pool behind one async interface: the sources of a request's connections."""

import asyncio
import sys
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from math import inf
from typing import Any, TypeAlias, TypeVar

import anyio

from agensgraph_pool import AsyncConnectionPool, Connection, ConnectionPool, Deadline
from agensgraph_pool.pool import DEFAULT_TIMEOUT
from agensgraph_pool.request import AnyConnection
from agensgraph_pool.scope import Scope

from ._tenants import Choosers

T = TypeVar("T")
Pool: TypeAlias = AsyncConnectionPool | ConnectionPool

_MOST_WAITING_THREADS = 32
_LAST_CHANCE = 0.05

# Not the framework's threads, which the routes need in order to finish and free a connection.
# The pools' sizes and SyncSource's gate bound how many of these are ever started.
_threads = ThreadPoolExecutor(sys.maxsize, "agensgraph-requests")


def _submit(function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
    return _threads.submit(copy_context().run, partial(function, *args, **kwargs))


def in_thread(function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Awaitable[T]:
    return asyncio.wrap_future(_submit(function, *args, **kwargs))


class Source:
    """One of a middleware's pools. An async pool's methods need no help."""

    is_sync = False

    def __init__(self, pool: Pool, choosers: Choosers) -> None:
        self.pool, self.choosers = pool, choosers

    def defers_to(self, outer: "Source") -> bool:
        """Whether an outer middleware's borrow serves this one too, and so keeps its tenant."""
        return outer.pool is self.pool and self.choosers.add_nothing_to(outer.choosers)

    def call(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Awaitable[Any]:
        """Run a method of the pool, or of one of its connections."""
        return method(*args, **kwargs)  # type: ignore[no-any-return]

    async def close(self) -> None:
        with anyio.CancelScope(shield=True):
            await self.call(self.pool.close)

    def borrow(self, holder: Scope) -> Awaitable[AnyConnection]:
        return self.call(self.pool.getconn, holder=holder)

    def give_back(self, conn: AnyConnection) -> Awaitable[None]:
        return self.call(self.pool.putconn, conn)


class SyncSource(Source):
    is_sync = True
    pool: ConnectionPool
    _gate: tuple[asyncio.AbstractEventLoop, asyncio.Semaphore] | None = None

    def call(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Awaitable[Any]:
        return in_thread(method, *args, **kwargs)

    async def borrow(self, holder: Scope) -> Connection:
        # A tenant function may query, which on the event loop would stall every other request.
        is_known = holder.known(self.pool.options)[1]
        conn = self.pool.try_getconn(holder=holder) if is_known else None
        return conn or await self._wait_for_conn(holder)

    def _current_gate(self) -> asyncio.Semaphore:
        loop, gate = asyncio.get_running_loop(), self._gate
        if gate is None or gate[0] is not loop:
            # With max_waiting, enough pass for the pool itself to refuse the excess.
            room = self.pool.max_size + self.pool.max_waiting + _MOST_WAITING_THREADS
            gate = self._gate = loop, asyncio.Semaphore(room)
        return gate[1]

    async def _wait_for_conn(self, holder: Scope) -> Connection:
        gate = self._current_gate()
        if not gate.locked():
            async with gate:
                return await self._receive(_submit(self.pool.getconn, holder=holder))
        seconds = min(holder.deadline.remaining(), self.pool.timeout or inf)
        wait = Deadline(DEFAULT_TIMEOUT if seconds == inf else max(seconds, _LAST_CHANCE))
        admitted = False
        with suppress(TimeoutError):
            async with asyncio.timeout(wait.total):
                admitted = await gate.acquire()
        try:
            # Even a request that ran out of time asks the pool, which knows why it is busy.
            seconds = max(wait.remaining(), _LAST_CHANCE)
            return await self._receive(_submit(self._getconn_within, seconds, holder))
        finally:
            if admitted:
                gate.release()

    def _getconn_within(self, seconds: float, holder: Scope) -> Connection:
        """Once the inner scope has ended, the borrow has the holder's deadline."""
        holder.activate()
        with Scope(seconds) as waiting:
            return self.pool.getconn(holder=waiting)

    async def _receive(self, lending: Future[Connection]) -> Connection:
        try:
            return await asyncio.wrap_future(lending)
        except asyncio.CancelledError:
            lending.add_done_callback(self._return_unclaimed)
            raise

    def _return_unclaimed(self, lending: Future[Connection]) -> None:
        if not lending.cancelled() and lending.exception() is None:
            _submit(self.pool.putconn, lending.result())

    async def give_back(self, conn: AnyConnection) -> None:
        assert isinstance(conn, Connection)
        if self.pool.reset:
            await asyncio.shield(in_thread(self.pool.putconn, conn))
        else:
            self.pool.putconn(conn)


def source_for(pool: Pool, choosers: Choosers) -> Source:
    if isinstance(pool, AsyncConnectionPool):
        return Source(pool, choosers)
    if isinstance(pool, ConnectionPool):
        return SyncSource(pool, choosers)
    raise TypeError(
        f"expected a pool of agensgraph_pool, got {type(pool).__module__}.{type(pool).__name__}: "
        "pass an AsyncConnectionPool or a ConnectionPool"
    )
