"""The ASGI middleware."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager

import anyio
from starlette.types import ASGIApp, Receive, Scope, Send

from agensgraph_pool import Deadline, http

from ._answers import AnswerErrors, answer_failed_commit
from ._client import InFlight
from ._lifespan import run_lifespan
from ._request import SCOPE_KEY, SOURCES_KEY, RequestBorrows
from ._routes import prepare_routes
from ._sources import DEFAULT_DEADLINE, GraphChooser, Pool, Source, source_for

_lifespans: Counter[Pool] = Counter()
"""How many running lifespans use each pool. The last one closes it."""


class PoolMiddleware:
    """Opens and closes the pools with the app, and makes each request a borrow.

    `deadline` is a request's budget in seconds. `graph` chooses a request's graph.
    """

    def __init__(
        self,
        app: ASGIApp,
        pool: Pool | Sequence[Pool],
        deadline: float | str | None = DEFAULT_DEADLINE,
        graph: GraphChooser | None = None,
    ) -> None:
        if isinstance(deadline, Deadline):
            raise TypeError("each request gets a Deadline of its own: give deadline= in seconds")
        if graph is not None and not callable(graph):
            raise TypeError("graph= is a function of the request: give a fixed graph to the pool")
        pools = pool if isinstance(pool, list | tuple) else [pool]
        if not pools:
            raise ValueError("pool= is empty: give at least one pool")
        self.app = app
        self._answering = AnswerErrors(app)
        self._sources = tuple(source_for(each, graph) for each in pools)  # type: ignore[arg-type]
        self._budget = Deadline(deadline).total
        self._in_flight: InFlight | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await run_lifespan(self.lifespan(), self.drain, self.app, scope, receive, send)
        in_flight = self._in_flight
        if in_flight is None or in_flight.loop is not asyncio.get_running_loop():
            in_flight = self._start_serving(scope)
        if (outer := scope.get(SCOPE_KEY)) and not outer.ended:
            outer.set_budget(self._budget)
            return await self._serve_within(scope, receive, send)
        request = scope[SCOPE_KEY] = RequestBorrows(scope, receive, send, self._budget)
        scope[SOURCES_KEY] = self._sources
        if not request.detached:
            in_flight.add(request)
        witnessing = http.commits.set(request)
        try:
            await self._answering(scope, request.receive, request.send)
        except Exception:
            if not request.commit_error:
                raise
        finally:
            try:
                if request.commit_error:
                    await answer_failed_commit(request, send)
            finally:
                in_flight.requests.discard(request)
                await request.end()
                http.commits.reset(witnessing)

    async def _serve_within(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Inside another of these. Our pools go in a copy of the scope, for no one outside it."""
        outer: tuple[Source, ...] = scope[SOURCES_KEY]
        own = [next(filter(each.defers_to, outer), each) for each in self._sources]
        scope.setdefault("state", {})
        inner = {**scope, SOURCES_KEY: (*own, *outer)}
        try:
            await self._answering(inner, receive, send)
        finally:
            scope.update(inner | {SOURCES_KEY: outer})

    def _start_serving(self, scope: Scope) -> InFlight:
        for app in (self.app, scope.get("app")):
            prepare_routes(app, PoolMiddleware)
        self._in_flight = InFlight(asyncio.get_running_loop())
        return self._in_flight

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        """Keep the pools open for a block."""
        async with AsyncExitStack() as stack:
            for source in self._sources:
                await source.open(DEFAULT_DEADLINE)
                _lifespans[source.pool] += 1
                stack.push_async_callback(_close, source)
            yield

    async def drain(self) -> None:
        """Wait for the HTTP requests in flight and their background tasks, for 30 s at most."""
        patience = Deadline(DEFAULT_DEADLINE)
        while self._in_flight and self._in_flight.requests and not patience.expired:
            await asyncio.sleep(0.01)


async def _close(source: Source) -> None:
    _lifespans[source.pool] -= 1
    if not _lifespans[source.pool]:
        del _lifespans[source.pool]
        with anyio.CancelScope(shield=True):
            await source.call(source.pool.close)
        source.unopened = True
