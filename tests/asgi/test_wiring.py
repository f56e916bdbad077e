import asyncio
import subprocess
import sys
from contextlib import asynccontextmanager

import psycopg
import pytest
from fastapi import BackgroundTasks, FastAPI, Request
from starlette.applications import Starlette
from starlette.background import BackgroundTask
from starlette.middleware import Middleware
from starlette.routing import Route
from starlette.testclient import TestClient

import agensgraph_fastapi
from agensgraph_fastapi import Conn, SyncConn, pool_lifespan
from agensgraph_pool import (
    AsyncConnectionPool,
    ConnectionPool,
    Deadline,
    Edge,
    GraphId,
    Path,
    Result,
    Vertex,
)
from agensgraph_sqlalchemy import create_async_engine
from agensgraph_starlette import GraphResponse, PoolMiddleware, get_conn
from tests.asgi.serving import Service, Visit, call, client_of, run, sell, serving, sold, until
from tests.driving import backends, eventually

pytestmark = pytest.mark.anyio


def with_a_route(service):
    @service.app.post("/{number}")
    async def route(number: int, conn=service.conn):
        await sell(conn, number)

    return service


async def test_startup_fails_with_the_real_reason(service, dsn, wiring):
    s = service(psycopg.conninfo.make_conninfo(dsn, dbname="nowhere"), wiring=wiring)
    with pytest.raises(psycopg.OperationalError, match='"nowhere" does not exist'):
        async with s.serving():
            pass


def test_one_app_starts_twice_and_leaves_no_connection(service, dsn, wiring):
    s = with_a_route(service(wiring=wiring))
    for number in (1, 2):
        with TestClient(s.asgi) as client:
            client.post(f"/{number}")
        eventually(lambda: backends(dsn) == 0)
    assert sold(dsn) == [1, 2]


def test_a_pool_that_was_found_open_is_left_open(dsn, wiring):
    s = with_a_route(Service(ConnectionPool, dsn, wiring))
    with s.pool:
        with TestClient(s.asgi) as client:
            client.post("/1")
        assert s.pool.execute_query("TABLE seat").records == [(1,)]


async def test_shutdown_waits_for_requests_and_their_background_tasks(service, dsn, wiring):
    s = service(wiring=wiring)

    @s.app.post("/")
    async def route(tasks: BackgroundTasks, conn=s.conn):
        await run(conn, "INSERT INTO seat SELECT 1 FROM pg_sleep(0.2)")
        tasks.add_task(sell, conn, 2)

    async with s.serving():
        visits = [Visit(s.asgi, "POST")]
        await until(lambda: s.lent)
    assert (visits[0].task.done(), sold(dsn)) == (True, [1, 2])
    await until(lambda: backends(dsn) == 0)


@pytest.mark.parametrize("nested", [False, True])
def test_the_apps_own_lifespan_runs_while_the_pool_is_open(dsn, nested):
    pool = AsyncConnectionPool(dsn, min_size=1)

    @asynccontextmanager
    async def own(app):
        await sell(pool, 1)
        yield {"greeting": "hello"}
        await sell(pool, 2)

    @asynccontextmanager
    async def both(app):
        async with pool_lifespan(pool)(app), own(app) as state:
            yield state

    app = FastAPI(lifespan=both if nested else pool_lifespan(pool, lifespan=own))

    @app.get("/")
    async def route(request: Request, conn: Conn):
        return request.state.greeting, conn.deadline.total

    with TestClient(app) as client:
        assert client.get("/").json() == ["hello", 30]
    assert (sold(dsn), pool.closed) == ([1, 2], True)


@pytest.mark.parametrize("wiring", ["added", "wrapped"])
def test_the_middleware_needs_no_lifespan(service, dsn, wiring):
    client = TestClient(with_a_route(service(wiring=wiring)).asgi)
    client.post("/1")
    client.post("/2")
    assert sold(dsn) == [1, 2]


@pytest.mark.parametrize("mounted", [False, True])
async def test_with_no_lifespan_a_route_may_use_the_pool_itself(service, dsn, mounted):
    parent, s = service(wiring="added"), service(wiring="added")
    parent.app.mount("/", s.app)

    @s.app.post("/")
    async def route():
        await sell(s.pool)

    await client_of(parent.app if mounted else s.app).post("/")
    assert sold(dsn) == [1]
    for each in (parent, s):
        await call(each.pool.close)


async def test_with_no_lifespan_and_no_database_other_routes_are_served(service, dsn, caplog):
    s = service(psycopg.conninfo.make_conninfo(dsn, dbname="nowhere"), wiring="added")
    s.app.get("/")(lambda: "a page")
    assert (await client_of(s.app).get("/")).json() == "a page"
    assert (await client_of(with_a_route(s).app).post("/1")).status_code == 503
    assert '"nowhere" does not exist' in caplog.text
    await call(s.pool.close)


async def test_without_its_lifespan_the_error_names_a_fix_that_works(service, dsn):
    app = with_a_route(service()).app
    with pytest.raises(RuntimeError, match=r"async with app.router.lifespan_context\(app\)"):
        await client_of(app).post("/1")
    async with app.router.lifespan_context(app):
        await client_of(app).post("/2")
    assert sold(dsn) == [2]


async def test_a_bare_asgi_app_that_knows_no_lifespan_is_served(dsn):
    async def bare(scope, receive, send):
        assert scope["type"] == "http"
        try:
            raise KeyError
        except KeyError:
            await sell(await get_conn(scope))
            await send({"type": "http.response.start", "status": 201, "headers": []})
        await send({"type": "http.response.body"})

    pool = AsyncConnectionPool(dsn, min_size=1)
    async with serving(PoolMiddleware(bare, pool=pool)) as client:
        assert not pool.closed
        assert (await client.post("/")).status_code == 201
    assert (sold(dsn), pool.closed) == ([1], True)


async def test_a_request_may_first_ask_in_its_background_task(dsn):
    async def later(request):
        await sell(await get_conn(request))

    async def route(request):
        return GraphResponse(request.path_params, background=BackgroundTask(later, request))

    app = Starlette(
        routes=[Route("/{id:graphid}", route)],
        middleware=[Middleware(PoolMiddleware, pool=AsyncConnectionPool(dsn, min_size=1))],
    )
    async with serving(app) as client:
        assert (await client.get("/3.10")).json() == {"id": "3.10"}
        assert (await client.get("/99999.1")).status_code == 404
    assert sold(dsn) == [1]


async def test_the_wrong_kind_of_connection_names_the_right_one(dsn):
    s = Service(AsyncConnectionPool, dsn)

    @s.app.get("/")
    def route(conn: SyncConn):
        pass

    async with s.serving() as client:
        with pytest.raises(RuntimeError, match=r"no sync pool.*`get_conn`"):
            await client.get("/")


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"deadline": 0}, "more than 0 seconds"),
        ({"deadline": Deadline(5)}, "in seconds"),
        ({"graph": "moviekb"}, "give a fixed graph to the pool"),
        ({"settings": {"role": None}}, "role"),
        ({"settings": "role=north"}, "settings"),
        ({"pool": "dbname=films"}, "pass an AsyncConnectionPool"),
    ],
)
def test_a_wrong_setting_is_refused_where_it_is_given(settings, words):
    with pytest.raises((TypeError, ValueError), match=words):
        pool_lifespan(**{"pool": AsyncConnectionPool()} | settings)


async def test_an_overridden_dependency_needs_no_pool():
    app = FastAPI(lifespan=pool_lifespan(AsyncConnectionPool()))
    app.dependency_overrides[agensgraph_fastapi.get_conn] = lambda: "stand-in"

    @app.get("/")
    async def route(conn: Conn):
        return conn

    assert (await client_of(app).get("/")).json() == "stand-in"


@pytest.mark.parametrize("options", [{}, {"kwargs": {"autocommit": True}}], ids=str)
def test_the_rollback_fixture_keeps_writes_from_the_database(
    service, dsn, agensgraph_rollback, options
):
    s = with_a_route(service(**options))

    @s.app.get("/")
    async def count(conn=s.conn):
        return await run(conn, "SELECT count(*) FROM seat")

    agensgraph_rollback(s.pool)
    with TestClient(s.app) as client:
        client.post("/1")
        assert (client.get("/").json(), sold(dsn)) == (1, [])
    assert sold(dsn) == []


@pytest.mark.cypher
async def test_graph_values_are_returned_and_described(dsn, graph):
    app = FastAPI(lifespan=pool_lifespan(AsyncConnectionPool(dsn, graph=graph, min_size=1)))

    @app.post("/")
    async def make(conn: Conn) -> Path:
        return await run(conn, "CREATE p = (:film {n: 1})-[:sequel]->(:film) RETURN p")

    @app.get("/vertex/{id}")
    async def vertex(id: GraphId, conn: Conn) -> Vertex:
        return await run(conn, "MATCH (v) WHERE id(v) = %s RETURN v", [id])

    @app.get("/edge")
    async def edge(conn: Conn) -> Edge:
        return await run(conn, "MATCH ()-[e]->() RETURN e")

    async def result(conn: Conn):
        return await conn.execute_query("MATCH ()-[e]->() RETURN e")

    app.get("/bare")(result)
    app.get("/result", response_model=Result)(result)
    async with serving(app) as client:
        path = (await client.post("/")).json()
        first = {"id": "3.1", "label": "film", "properties": {"n": 1}}
        assert (await client.get("/vertex/3.1")).json() == path["vertices"][0] == first
        assert (await client.get("/vertex/three")).status_code == 422
        assert (await client.get("/edge")).json() == path["edges"][0]
        for answer in await asyncio.gather(client.get("/bare"), client.get("/result")):
            assert answer.json() == {"records": [path["edges"]], "keys": ["e"]}
    operation = app.openapi()["paths"]["/vertex/{id}"]["get"]
    assert [(p["name"], p["schema"]["type"]) for p in operation["parameters"]] == [("id", "string")]
    schema = operation["responses"]["200"]["content"]["application/json"]["schema"]
    assert schema["properties"]["id"]["type"] == "string"


@pytest.mark.parametrize("framework", ["fastapi", "starlette"])
def test_an_adapter_without_its_framework_names_the_extra(framework):
    code = f"import sys; sys.modules['{framework}'] = None; import agensgraph_{framework}"
    error = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert f"install agensgraph-pool[{framework}]" in error


async def test_a_busy_pool_behind_sqlalchemy_answers_503(dsn):
    s = Service(AsyncConnectionPool, dsn, timeout=0.05)
    engine = create_async_engine(s.pool)

    @s.app.get("/")
    async def route():
        async with engine.connect():
            pass

    async with s.serving() as client, s.exhausted():
        assert (await client.get("/")).status_code == 503
