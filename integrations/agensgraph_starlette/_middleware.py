"""The ASGI middleware."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager

import anyio
from starlette.applications import Starlette
from starlette.types import ASGIApp, Receive, Scope, Send

from agensgraph_pool import Deadline, http

from ._answers import AnswerErrors, answer_failed_commit
from ._client import InFlight
from ._lifespan import run_lifespan
from ._request import SCOPE_KEY, RequestBorrows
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
            outer.join(self._sources, self._budget)
            return await self._answering(scope, receive, send)
        request = scope[SCOPE_KEY] = RequestBorrows(
            scope, receive, send, self._sources, self._budget
        )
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

    def _start_serving(self, scope: Scope) -> InFlight:
        app = self.app if isinstance(self.app, Starlette) else scope.get("app")
        if isinstance(app, Starlette):
            _answer_at_the_routes(app)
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


def _answer_at_the_routes(app: Starlette) -> None:
    """Let our answers pass through the app's middleware, such as CORS, and by its last resort."""
    kinds: list[object] = [each.cls for each in app.user_middleware]
    in_between = any(kind is not PoolMiddleware for kind in kinds)
    has_last_resort = app.debug or app.exception_handlers.keys() & {Exception, 500}
    routes = app.router.middleware_stack
    if (in_between or has_last_resort) and not isinstance(routes, AnswerErrors):
        app.router.middleware_stack = AnswerErrors(routes)


async def _close(source: Source) -> None:
    _lifespans[source.pool] -= 1
    if not _lifespans[source.pool]:
        del _lifespans[source.pool]
        with anyio.CancelScope(shield=True):
            await source.call(source.pool.close)
        source.unopened = True
