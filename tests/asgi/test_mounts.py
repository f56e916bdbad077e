from contextlib import asynccontextmanager

import pytest
from fastapi import APIRouter, FastAPI, HTTPException, Request
from starlette.applications import Starlette
from starlette.endpoints import HTTPEndpoint
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.responses import Response
from starlette.routing import Mount, Route, Router

from agensgraph_fastapi import Conn, pool_lifespan
from agensgraph_pool import AsyncConnectionPool
from agensgraph_starlette import PoolMiddleware, get_conn
from tests.asgi.serving import Service, run, sell, serving, sold, until
from tests.driving import ask, backends

pytestmark = pytest.mark.anyio

PASSING = [Middleware(BaseHTTPMiddleware, dispatch=lambda request, call_next: call_next(request))]


def named(dsn, name):
    return AsyncConnectionPool(dsn, min_size=1, kwargs={"application_name": name})


async def pool_name(conn: Conn):
    return await run(conn, "SHOW application_name")


async def test_a_mounted_app_uses_its_own_pool_or_else_its_parents(dsn):
    parent, child = named(dsn, "parent"), named(dsn, "child")
    app, plain, own = FastAPI(lifespan=pool_lifespan(parent, child)), FastAPI(), FastAPI()
    own.add_middleware(PoolMiddleware, pool=child)
    for path, mounted in {"/plain": plain, "/own": own}.items():
        mounted.get("/")(pool_name)
        app.mount(path, mounted)
    async with serving(app) as client:
        assert [(await client.get(p)).json() for p in ("/plain/", "/own/")] == ["parent", "child"]
    await until(lambda: backends(dsn) == 0)


async def test_a_mounted_app_is_served_whatever_its_own_lifespan_is_called(dsn, wiring):
    s = Service(AsyncConnectionPool, dsn, wiring)

    @asynccontextmanager
    async def pool_lifespan(app):
        yield

    mounted = FastAPI(lifespan=pool_lifespan)
    mounted.get("/")(pool_name)
    s.app.mount("/", mounted)
    async with s.serving() as client:
        assert (await client.get("/")).status_code == 200


@pytest.mark.parametrize("where", ["app", "app with a router", "router"])
async def test_a_mounted_app_with_a_pool_lifespan_never_gets_its_parents_pool(dsn, wiring, where):
    s, own = Service(AsyncConnectionPool, dsn, wiring), pool_lifespan(named(dsn, "child"))
    mounted = FastAPI(lifespan=None if where == "router" else own)
    if where != "app":
        mounted.include_router(APIRouter(lifespan=own if where == "router" else None))
    mounted.get("/")(pool_name)
    s.app.get("/")(pool_name)
    s.app.mount("/own", mounted)
    async with s.serving() as client:
        assert (await client.get("/")).status_code == 200
        with pytest.raises(RuntimeError, match="a mounted app's lifespan never runs"):
            await client.get("/own/")
        async with mounted.router.lifespan_context(mounted):
            assert (await client.get("/own/")).json() == "child"


async def test_a_second_pool_lifespan_on_a_router_fails_at_startup(dsn):
    app = FastAPI(lifespan=pool_lifespan(named(dsn, "app")))
    app.include_router(APIRouter(lifespan=pool_lifespan(named(dsn, "router"))))
    with pytest.raises(RuntimeError, match="one `pool_lifespan` between them"):
        async with serving(app):
            pass


async def test_middleware_outside_a_mounted_app_keeps_its_own_pool(dsn):
    parent, child = named(dsn, "parent"), named(dsn, "child")
    app, mounted = FastAPI(lifespan=pool_lifespan(parent, child)), FastAPI()
    mounted.add_middleware(PoolMiddleware, pool=child)
    mounted.get("/")(pool_name)
    app.mount("/", mounted)

    @app.middleware("http")
    async def audit(request: Request, call_next):
        response = await call_next(request)
        response.headers["audited-in"] = await pool_name(await get_conn(request))
        return response

    async with serving(app) as client:
        answer = await client.get("/")
    assert (answer.json(), answer.headers["audited-in"]) == ("child", "parent")


@pytest.mark.cypher
@pytest.mark.parametrize("borrowed_outside", [False, True])
@pytest.mark.parametrize(("inner", "expected"), [(None, "north"), (lambda _: "south", "south")])
async def test_a_mounted_app_keeps_the_tenant_unless_it_chooses_one(
    dsn, borrowed_outside, inner, expected
):
    ask(dsn, "CREATE GRAPH north; CREATE GRAPH south")
    pool = named(dsn, "shared")
    app, mounted = FastAPI(lifespan=pool_lifespan(pool, graph=lambda _: "north")), FastAPI()
    mounted.add_middleware(PoolMiddleware, pool=pool, deadline=9, graph=inner)
    app.mount("/", mounted)

    @app.middleware("http")
    async def authenticate(request: Request, call_next):
        if borrowed_outside:
            await get_conn(request)
        return await call_next(request)

    @mounted.get("/")
    async def route(conn: Conn):
        return await run(conn, "SHOW graph_path")

    async with serving(app) as client:
        assert (await client.get("/")).json() == expected


async def sell_then_redirect(request):
    number = request.path_params["number"]
    await sell(await get_conn(request), number)
    if number == 1:
        raise HTTPException(303)
    return Response(status_code=303)


class Endpoint(HTTPEndpoint):
    post = staticmethod(sell_then_redirect)


def hidden(app):
    async def wrapper(scope, receive, send):
        await app(scope, receive, send)

    return wrapper


def routes(**options):
    return [Route("/{number:int}", sell_then_redirect, methods=["POST"], **options)]


@pytest.mark.parametrize(
    "mount",
    [
        lambda: Mount("", FastAPI(routes=routes(), middleware=PASSING)),
        lambda: Mount("", routes=[Mount("", Starlette(routes=routes(), middleware=PASSING))]),
        lambda: Mount("", Router(routes(), middleware=PASSING)),
        lambda: Mount("", routes=routes(), middleware=PASSING),
        lambda: Mount("", routes=routes(middleware=PASSING)),
        lambda: Mount("", hidden(Starlette(routes=routes(), middleware=PASSING))),
        lambda: Route("/{number:int}", Endpoint, middleware=PASSING),
    ],
    ids=["app", "nested-app", "router", "mount", "route", "in-a-closure", "endpoint-class"],
)
async def test_a_handled_exception_rolls_back_behind_middleware_anywhere(dsn, wiring, mount):
    s = Service(AsyncConnectionPool, dsn, wiring)
    async with s.serving() as client:
        await client.get("/")
        s.app.router.routes.append(mount())  # Also after the first request.
        assert [(await client.post(f"/{n}")).status_code for n in (1, 2)] == [303, 303]
    assert sold(dsn) == [2]


async def test_a_mounted_app_of_another_kind_is_left_alone(dsn):
    class Bridge:
        def __init__(self, app):
            self.app = app

        async def __call__(self, scope, receive, send):
            await Response(self.app())(scope, receive, send)

    s = Service(AsyncConnectionPool, dsn)
    s.app.mount("/", Bridge(lambda: "not ASGI"))
    async with s.serving() as client:
        assert (await client.get("/")).text == "not ASGI"
