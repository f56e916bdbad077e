"""Starlette, and FastAPI with async and with `def` routes."""

import asyncio
from contextlib import asynccontextmanager, contextmanager
from contextvars import Context, copy_context

from fastapi import Depends, FastAPI, Request
from starlette.applications import Starlette
from starlette.background import BackgroundTask
from starlette.concurrency import run_in_threadpool
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.responses import JSONResponse, Response, StreamingResponse

import agensgraph_starlette
from agensgraph_fastapi import Conn, SyncConn, pool_lifespan
from agensgraph_starlette import PoolMiddleware
from tests.chaos.styles import finish

from .sites import UNSERIALISABLE, AsgiSite, sync_chunks, visit_of


class LifespanSite(AsgiSite):
    is_async = True
    get_conn = staticmethod(agensgraph_starlette.get_conn)
    set_rollback = staticmethod(agensgraph_starlette.set_rollback)
    set_deadline = staticmethod(agensgraph_starlette.set_deadline)

    def __init__(self, *args):
        super().__init__(*args)
        self._events, self._replies = asyncio.Queue(), asyncio.Queue()
        scope = {"type": "lifespan", "state": {}}
        lifespan = self.app(scope, self._events.get, self._replies.put)
        self._lifespan = self.loop.create_task(lifespan, context=Context())
        self._announce("startup")

    def _announce(self, event):
        self._events.put_nowait({"type": f"lifespan.{event}"})
        reply = self.run(self._replies.get())
        assert reply["type"] == f"lifespan.{event}.complete", reply

    @asynccontextmanager
    async def lifespan(self, app):
        self.startup_context = copy_context()
        yield

    def close(self):
        self._announce("shutdown")
        super().close()

    async def chunks(self, visit):
        yield b"<"
        await visit.perform("stream")
        yield b">"


class StarletteSite(LifespanSite):
    def make_app(self):
        async def route(request):
            visit = visit_of(request)
            return self.response(visit, await visit.perform("route", request))

        app = self.add_hooks(Starlette(lifespan=self.lifespan))
        app.add_route("/", route, methods=["POST"])
        app.add_middleware(PoolMiddleware, pool=self.pool, **self.wiring)
        return app

    def add_hooks(self, app):
        async def handler(request, error):
            status = await self.perform(visit_of(request), "handler", request, error=error)
            return Response(status_code=status)

        async def middleware(request, call_next):
            visit = visit_of(request)
            try:
                response = await call_next(request)
            except Exception:
                await self.perform(visit, "middleware", request, status=500)
                raise
            status = await self.perform(visit, "middleware", request, status=response.status_code)
            return Response(status_code=status) if status else response

        if self.options.handles:
            app.add_exception_handler(self.options.handles, handler)
        if self.options.middleware:
            app.add_middleware(BaseHTTPMiddleware, dispatch=middleware)
        return app

    async def perform(self, visit, *args, **given):
        return await visit.perform(*args, **given)

    def response(self, visit, status):
        if status is UNSERIALISABLE:
            return status if isinstance(self.app, FastAPI) else JSONResponse(status)
        task = BackgroundTask(self.perform, visit, "background")
        options = {"status_code": status or 200, "background": task}
        if "background" not in visit.steps:
            del options["background"]
        if "stream" in visit.steps:
            return StreamingResponse(self.chunks(visit), **options)
        return Response(**options)


class FastAPISite(StarletteSite):
    def path_of(self, visit):
        if "dependency" in visit.steps:
            return "/dependency"
        return "/conn" if visit.needs_conn() else "/"

    def make_app(self):
        app = FastAPI(lifespan=pool_lifespan(self.pool, lifespan=self.lifespan, **self.wiring))
        self.add_routes(app)
        return self.add_hooks(app)

    def add_routes(self, app):
        async def dependency(request: Request):
            visit = visit_of(request)
            visit.native = request
            async with asynccontextmanager(visit.steps["dependency"])(visit) as visit.given:
                yield

        @app.post("/")
        @app.post("/dependency", dependencies=[Depends(dependency)])
        async def route(request: Request):
            return await with_conn(request, None)

        @app.post("/conn")
        async def with_conn(request: Request, conn: Conn):
            visit = visit_of(request)
            return self.response(visit, await visit.perform("route", request, conn))


class FastAPIDefSite(FastAPISite):
    is_async = False
    chunks = staticmethod(sync_chunks)

    async def get_conn(self, request):
        asking = agensgraph_starlette.get_sync_conn(request)
        return asyncio.run_coroutine_threadsafe(asking, self.loop).result()

    async def perform(self, visit, *args, **given):
        return await run_in_threadpool(finish, visit.perform(*args, **given))

    def add_routes(self, app):
        def dependency(request: Request):
            visit = visit_of(request)
            visit.native = request
            with _blocking(asynccontextmanager(visit.steps["dependency"])(visit)) as visit.given:
                yield

        @app.post("/")
        @app.post("/dependency", dependencies=[Depends(dependency)])
        def route(request: Request):
            return with_conn(request, None)

        @app.post("/conn")
        def with_conn(request: Request, conn: SyncConn):
            visit = visit_of(request)
            return self.response(visit, finish(visit.perform("route", request, conn)))


@contextmanager
def _blocking(block):
    entered = finish(block.__aenter__())
    try:
        yield entered
    except BaseException as error:
        if not finish(block.__aexit__(type(error), error, error.__traceback__)):
            raise
    else:
        finish(block.__aexit__(None, None, None))
