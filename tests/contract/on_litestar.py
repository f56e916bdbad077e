"""Litestar, wrapped in the ASGI middleware."""

from collections.abc import AsyncGenerator
from contextlib import asynccontextmanager

from litestar import Litestar, Request, Response, post
from litestar.background_tasks import BackgroundTask
from litestar.di import Provide
from litestar.response import Stream

from agensgraph_starlette import PoolMiddleware
from tests.chaos.styles import finish

from .on_starlette import LifespanSite
from .sites import UNSERIALISABLE, VISIT, visit_of


class LitestarSite(LifespanSite):
    def path_of(self, visit):
        return "/dependency" if "dependency" in visit.steps else "/"

    def make_app(self):
        async def dependency(request: Request) -> AsyncGenerator[int, None]:
            visit = visit_of(request)
            visit.native = request
            async with asynccontextmanager(visit.steps["dependency"])(visit) as visit.given:
                yield 0

        @post("/")
        async def route(request: Request) -> Response:
            return await self.respond(request)

        @post("/dependency", dependencies={"given": Provide(dependency)})
        async def with_dependency(request: Request, given: int) -> Response:
            return await self.respond(request)

        def handler(request, error):
            status = finish(visit_of(request).perform("handler", request, error=error))
            return Response("", status_code=status)

        app = Litestar(
            [route, with_dependency],
            exception_handlers={self.options.handles: handler} if self.options.handles else {},
            middleware=[_middleware] * self.options.middleware,
            lifespan=[self.lifespan],
            logging_config=None,
            openapi_config=None,
        )
        return PoolMiddleware(app, pool=self.pool, **self.wiring)

    async def respond(self, request):
        visit = visit_of(request)
        status = await visit.perform("route", request)
        if status is UNSERIALISABLE:
            return Response({"value": status})
        options = {"status_code": status or 200}
        if "background" in visit.steps:
            options["background"] = BackgroundTask(visit.perform, "background")
        if "stream" in visit.steps:
            return Stream(self.chunks(visit), **options)
        return Response("", **options)


def _middleware(app):
    async def middleware(scope, receive, send):
        visit, messages = scope[VISIT], []

        async def keep(message):
            messages.append(message)

        try:
            await app(scope, receive, keep)
        except Exception:
            await visit.perform("middleware", scope, status=500)
            raise
        start = messages[0]
        status = await visit.perform("middleware", scope, status=start["status"])
        start["status"] = status or start["status"]
        for message in messages:
            await send(message)

    return middleware
