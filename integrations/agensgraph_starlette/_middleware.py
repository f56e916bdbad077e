"""The ASGI middleware."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from contextvars import ContextVar

from starlette.applications import Starlette
from starlette.middleware.errors import ServerErrorMiddleware
from starlette.types import ASGIApp, Receive, Send
from starlette.types import Scope as ASGIScope

from agensgraph_pool import Deadline
from agensgraph_pool.pool import DEFAULT_TIMEOUT
from agensgraph_pool.scope import Phase, Scope, leave_alone

from . import starlette_internals  # noqa: F401 (it installs them)
from ._answers import AnswerErrors, Place
from ._client import InFlight
from ._lifespan import run_lifespan
from ._litestar import watch_litestar
from ._location import REQUEST_KEY, SOURCES_KEY
from ._request import RequestState
from ._sources import Pool, Source, source_for
from ._tenants import Choosers, GraphChooser, Settings, SettingsChooser

_lifespans: Counter[Pool] = Counter()
"""How many running lifespans use each pool that one of them opened. The last one closes it."""

_in_lifespan = ContextVar("agensgraph_pool_lifespan", default=False)
leave_alone(_in_lifespan.get)


class PoolMiddleware:
    """Opens and closes the pools with the app, and makes each request a scope.

    `deadline` is a request's budget in seconds. `graph` and `settings` choose a request's tenant.
    """

    def __init__(
        self,
        app: ASGIApp,
        pool: Pool | Sequence[Pool],
        deadline: float | str | None = DEFAULT_TIMEOUT,
        graph: GraphChooser | None = None,
        settings: SettingsChooser | Settings | None = None,
    ) -> None:
        if isinstance(deadline, Deadline):
            raise TypeError("each request gets a Deadline of its own: give deadline= in seconds")
        pools = pool if isinstance(pool, list | tuple) else [pool]
        if not pools:
            raise ValueError("pool= is empty: give at least one pool")
        self.app = app
        # starlette_internals puts an AnswerErrors inside these.
        answers_itself = isinstance(app, Starlette | ServerErrorMiddleware)
        self._answering = app if answers_itself else AnswerErrors(app, Place.OUTERMOST)
        self._choosers = Choosers(graph, settings)
        self._chooses = graph is not None or settings is not None
        self._sources = [source_for(each, self._choosers) for each in pools]  # type: ignore[arg-type]
        for source in self._sources:
            self._choosers.check(source.pool)
        self._budget = Deadline(deadline).total
        self._in_flight: InFlight | None = None

    async def __call__(self, scope: ASGIScope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await run_lifespan(self.lifespan(), self.drain, self.app, scope, receive, send)
        in_flight = self._in_flight
        if in_flight is None or in_flight.loop is not asyncio.get_running_loop():
            in_flight = self._start_serving(scope)
        if REQUEST_KEY in scope and scope[REQUEST_KEY].scope.phase is not Phase.ENDED:
            return await self._serve_within(scope, receive, send)
        request = scope[REQUEST_KEY] = RequestState(scope, receive, send, self._budget)
        scope[SOURCES_KEY] = [self._enter(each, request.scope, request) for each in self._sources]
        if scope["type"] == "http":
            in_flight.add(request.client)
        request.scope.open()
        completed = False
        try:
            await self._answering(scope, request.client.receive, request.send)
            await request.release()
            completed = True
        finally:
            try:
                await request.end(completed)
            finally:
                in_flight.discard(request.client)

    def _enter(self, source: Source, scope: Scope, request: RequestState) -> tuple[Source, Scope]:
        if self._chooses:
            self._choosers.assign(scope, source.pool, request.location)
        return source, scope

    async def _serve_within(self, asgi: ASGIScope, receive: Receive, send: Send) -> None:
        """Serve a request that an outer PoolMiddleware has begun.

        Our pools go in a copy of `asgi`, so that middleware outside this one does not get them.
        """
        request: RequestState = asgi[REQUEST_KEY]
        request.set_budget(self._budget)
        asgi.setdefault("state", {})
        outer, inner = asgi[SOURCES_KEY], {**asgi}
        request.location.move_to(inner)
        with Scope() as scope:
            inner[SOURCES_KEY] = [
                next((each for each in outer if source.defers_to(each[0])), None)
                or self._enter(source, scope, request)
                for source in self._sources
            ] + outer
            try:
                await self._answering(inner, receive, send)
            finally:
                asgi.update(inner | {SOURCES_KEY: outer})
                request.scope.failed_route = None  # Its tenant is nothing to the outer app.

    def _start_serving(self, asgi: ASGIScope) -> InFlight:
        for source in self._sources:
            source.pool.open_lazily()  # Where no lifespan runs, as in a mounted app.
        watch_litestar(self.app)
        watch_litestar(asgi.get("app"))
        self._in_flight = InFlight(asyncio.get_running_loop())
        return self._in_flight

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        """Keep the pools open until the `async with` ends."""
        _in_lifespan.set(True)
        async with AsyncExitStack() as stack:
            for source in self._sources:
                if await source.call(source.pool.start) or source.pool in _lifespans:
                    _lifespans[source.pool] += 1
                    stack.push_async_callback(_close, source)
            yield

    async def drain(self) -> None:
        """Wait for the HTTP requests in flight and their background tasks, for 30 s at most."""
        grace = Deadline(DEFAULT_TIMEOUT)
        while self._in_flight and self._in_flight.clients and not grace.expired:
            await asyncio.sleep(0.01)


async def _close(source: Source) -> None:
    _lifespans[source.pool] -= 1
    if not _lifespans[source.pool]:
        del _lifespans[source.pool]
        await source.close()
