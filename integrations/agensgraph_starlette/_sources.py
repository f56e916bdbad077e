"""The two kinds of pool behind one awaiting face, so that a request's borrow is written once."""

import asyncio
import sys
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from math import inf
from time import monotonic
from typing import Any, TypeAlias, TypeVar

from starlette.requests import HTTPConnection

from agensgraph_pool import AsyncConnectionPool, Connection, ConnectionPool, Deadline

T = TypeVar("T")
Pool: TypeAlias = AsyncConnectionPool | ConnectionPool
GraphChooser: TypeAlias = Callable[[HTTPConnection], str | Awaitable[str | None] | None]

DEFAULT_DEADLINE = 30.0
_MOST_WAITING_THREADS = 32
_LAST_CHANCE = 0.01


class Source:
    """An awaiting pool, whose methods need no help."""

    blocks = False

    def __init__(self, pool: Pool, choose_graph: GraphChooser | None) -> None:
        self.pool: Any = pool
        self.choose_graph = choose_graph
        self.unopened = True
        """Whether a request has to open the pool, because no lifespan has."""
        self.probe: asyncio.Task[str] | None = None

    def defers_to(self, outer: "Source") -> bool:
        """Whether an outer middleware's borrow serves this one too, and so keeps its tenant."""
        return outer.pool is self.pool and self.choose_graph in (None, outer.choose_graph)

    def call(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Awaitable[Any]:
        """Run a method of the pool, or of one of its connections."""
        return method(*args, **kwargs)  # type: ignore[no-any-return]

    async def open(self, timeout: float) -> None:
        await self.call(self.pool.open, timeout=timeout)
        self.unopened = False

    def borrow(self, deadline: Deadline, graph: str | None, holder: str) -> Awaitable[Any]:
        return self.pool.getconn(None, deadline, graph, holder=holder)  # type: ignore[no-any-return]

    def detach(self, conn: Any, commit: bool) -> Awaitable[None]:
        return conn.detach(commit=commit)  # type: ignore[no-any-return]

    def give_back(self, conn: Any) -> Awaitable[None]:
        return self.pool.putconn(conn)  # type: ignore[no-any-return]


class BlockingSource(Source):
    """Waits and commits outside the framework's thread pool, which the routes need to finish."""

    blocks = True

    def __init__(self, pool: Pool, choose_graph: GraphChooser | None) -> None:
        super().__init__(pool, choose_graph)
        # The gate and the pool's size bound how many of these are ever started.
        self._threads = ThreadPoolExecutor(sys.maxsize, f"{pool.name}-requests")
        self._gate: tuple[asyncio.AbstractEventLoop, asyncio.Semaphore] | None = None

    def _submit(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        return self._threads.submit(copy_context().run, partial(function, *args, **kwargs))

    def call(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Awaitable[Any]:
        return asyncio.wrap_future(self._submit(method, *args, **kwargs))

    def _current_gate(self) -> asyncio.Semaphore:
        loop, gate = asyncio.get_running_loop(), self._gate
        if gate is None or gate[0] is not loop:
            # With max_waiting, enough pass for the pool itself to refuse the excess.
            room = self.pool.max_size + self.pool.max_waiting + _MOST_WAITING_THREADS
            gate = self._gate = loop, asyncio.Semaphore(room)
        return gate[1]

    async def borrow(self, deadline: Deadline, graph: str | None, holder: str) -> Connection:
        conn: Connection | None = self.pool.try_getconn(deadline, graph, holder=holder)
        return conn or await self._wait_for_conn(deadline, graph, holder)

    async def _wait_for_conn(
        self, deadline: Deadline, graph: str | None, holder: str
    ) -> Connection:
        gate, timeout, admitted = self._current_gate(), None, False
        if gate.locked():
            patience = min(deadline.remaining(), self.pool.timeout or inf)
            gives_up_at = monotonic() + (DEFAULT_DEADLINE if patience == inf else patience)
            with suppress(TimeoutError):
                async with asyncio.timeout(gives_up_at - monotonic()):
                    admitted = await gate.acquire()
            # Even one who ran out of time asks the pool, which knows why it is busy.
            timeout = max(gives_up_at - monotonic(), _LAST_CHANCE)
        else:
            admitted = await gate.acquire()
        try:
            conn = await self._getconn(timeout, None if timeout else deadline, graph, holder=holder)
        finally:
            if admitted:
                gate.release()
        conn.deadline = deadline
        return conn

    async def _getconn(self, *args: Any, holder: str) -> Connection:
        lending: Future[Connection] = self._submit(self.pool.getconn, *args, holder=holder)
        try:
            return await asyncio.wrap_future(lending)
        except asyncio.CancelledError:
            lending.add_done_callback(self._return_unclaimed)
            raise

    def _return_unclaimed(self, lending: Future[Connection]) -> None:
        if not lending.cancelled() and lending.exception() is None:
            self._submit(self.pool.putconn, lending.result())

    async def detach(self, conn: Connection, commit: bool) -> None:
        if conn.idle and not conn.changed_settings:
            conn.detach(commit=commit)
        else:
            await self.call(conn.detach, commit=commit)

    async def give_back(self, conn: Connection) -> None:
        if self.pool.reset:
            await asyncio.shield(self.call(self.pool.putconn, conn))
        else:
            self.pool.putconn(conn)


def source_for(pool: Pool, choose_graph: GraphChooser | None) -> Source:
    if isinstance(pool, AsyncConnectionPool):
        return Source(pool, choose_graph)
    if isinstance(pool, ConnectionPool):
        return BlockingSource(pool, choose_graph)
    raise TypeError(
        f"expected a pool of agensgraph_pool, got {type(pool).__module__}.{type(pool).__name__}: "
        "pass an AsyncConnectionPool or a ConnectionPool"
    )
