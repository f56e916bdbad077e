"""A request's tenant and deadline reach everything that it does."""

# ruff: noqa: B008
import asyncio
import subprocess
import sys
import time
from contextlib import nullcontext

import pytest
from fastapi import BackgroundTasks, Depends, FastAPI, HTTPException, Request, WebSocket
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.testclient import TestClient

import agensgraph_starlette
from agensgraph_fastapi import Conn, PoolMiddleware, readiness
from agensgraph_pool import AsyncConnectionPool, ConnectionPool, errors
from agensgraph_pool.testing import PgBouncer, Proxy
from tests.asgi.serving import Service, Visit, call, client_of, run, sell, sold, until
from tests.driving import ask

pytestmark = pytest.mark.anyio

GRAPH = "SHOW graph_path"
NOTES = "SELECT coalesce(string_agg(tenant, ',' ORDER BY tenant), '') FROM note"


@pytest.fixture
def notes(dsn):
    """A table under row security. The login role sees every row."""
    ask(
        dsn,
        """
        CREATE TABLE note (tenant text);
        INSERT INTO note VALUES ('north'), ('south');
        ALTER TABLE note ENABLE ROW LEVEL SECURITY;
        CREATE POLICY own ON note USING (tenant = current_setting('app.tenant', true));
        GRANT ALL ON note TO pg_monitor;
        CREATE FUNCTION sign_in(tenant text, locally bool) RETURNS void LANGUAGE plpgsql AS $$
        BEGIN
            PERFORM set_config('app.tenant', tenant, locally);
            PERFORM set_config('role', 'pg_monitor', locally);
        END $$
        """,
    )


@pytest.fixture(params=["direct", "pgbouncer"])
def conninfo(request, server, dsn):
    pooled = request.param == "pgbouncer"
    with (
        PgBouncer(server, settings={"default_pool_size": 2}) if pooled else nullcontext() as bouncer
    ):
        yield bouncer.dsn_for(dsn) if pooled else dsn


def as_tenant(request):
    return {"role": "pg_monitor", "app.tenant": request.path_params["tenant"]}


async def in_time(request):
    await asyncio.sleep(0)
    return as_tenant(request)


def every_way_in(s, query):
    """Adds a route that asks in each way, and gives what its background task is told."""
    told = []

    async def later(tenant, conn):
        told.append((tenant, await run(conn, query), await run(s.pool, query)))

    @s.app.get("/{tenant}")
    async def route(tenant: str, tasks: BackgroundTasks, request: Request):
        seen = [await run(s.pool, query), await s.ask_session(query)]
        seen.append(await asyncio.create_task(run(s.pool, query)))
        conn = await s.get_conn(request)
        seen.append(await run(conn, query))
        await call(conn.rollback)
        seen.append(await run(conn, query))

        async def body():
            streamed = [
                await run(conn, query),
                await run(s.pool, query),
                await s.ask_session(query),
            ]
            yield " ".join(seen + streamed)

        tasks.add_task(later, tenant, conn)
        return StreamingResponse(body())

    return told


async def check_tenants(s, told):
    tenants = ["north", "south"] * 4
    async with s.on_uvicorn() as client:
        answers = await asyncio.gather(*(client.get(f"/{tenant}") for tenant in tenants))
    assert [answer.text.split() for answer in answers] == [[tenant] * 8 for tenant in tenants]
    assert sorted(told) == [(tenant,) * 3 for tenant in sorted(tenants)]


async def test_settings_reach_every_way_in(service, notes, conninfo):
    s = service(conninfo, settings=in_time, max_size=3)
    await check_tenants(s, every_way_in(s, NOTES))


@pytest.mark.cypher
async def test_the_graph_reaches_every_way_in(service, dsn, conninfo):
    for name in ("north", "south"):
        ask(dsn, f"CREATE GRAPH {name}; SET graph_path = {name}; CREATE (:t {{n: '{name}'}})")
    s = service(conninfo, graph=lambda request: request.path_params["tenant"], max_size=3)
    await check_tenants(s, every_way_in(s, "MATCH (t:t) RETURN t.n"))


def test_settings_hold_in_a_websocket(service, notes, wiring):
    s = service(wiring=wiring, settings=as_tenant)

    @s.app.websocket("/{tenant}")
    async def route(socket: WebSocket, conn=s.conn):
        await socket.accept()
        await socket.send_json([await run(each, NOTES) for each in (conn, conn, s.pool)])

    with TestClient(s.asgi) as client, client.websocket_connect("/south") as socket:
        assert socket.receive_json() == ["south"] * 3


async def test_a_mounted_app_adds_to_the_settings_of_its_parent(service, notes):
    s, mounted = service(settings=as_tenant, max_size=2), FastAPI()
    mounted.add_middleware(PoolMiddleware, pool=s.pool, settings={"work_mem": "77MB"})
    s.app.mount("/{tenant}", mounted)

    @mounted.get("/")
    async def route(conn=s.conn):
        return [await run(each, q) for each in (conn, s.pool) for q in (NOTES, "SHOW work_mem")]

    async with s.serving() as client:
        assert (await client.get("/north/")).json() == ["north", "77MB"] * 2


@pytest.mark.parametrize("is_def", [False, True])
async def test_a_dependency_s_scope_reaches_the_request_s_connection(service, notes, is_def):
    s = service(max_size=2, settings={"app.tenant": "north"})

    def def_tenant(request: Request):
        with s.pool.scope(settings=as_tenant(request)):
            yield

    async def tenant(request: Request):
        with s.pool.scope(settings=as_tenant(request)):
            yield

    @s.app.get("/{tenant}", dependencies=[Depends(def_tenant if is_def else tenant)])
    async def route(conn=s.conn):
        return [await run(conn, NOTES), await run(s.pool, NOTES)]

    async with s.serving() as client:
        assert (await client.get("/south")).json() == ["south"] * 2


@pytest.mark.parametrize("by", ["chooser", "scope"])
async def test_conn_takes_the_tenant_that_signing_in_on_it_finds(service, notes, conninfo, by):
    s = service(conninfo, settings=lambda request: getattr(request.state, "settings", None))

    async def user(request: Request, conn=s.conn):
        assert await run(conn, NOTES) == "north,south"
        if by == "chooser":
            request.state.settings = as_tenant(request)
        with s.pool.scope(settings=as_tenant(request)) if by == "scope" else nullcontext():
            yield

    async def loaded(conn=s.conn, _=Depends(user)):
        return await run(conn, NOTES)

    @s.app.get("/{tenant}")
    async def route(conn=s.conn, first=Depends(loaded)):
        async def body(second):
            yield f"{first} {second} {await run(conn, NOTES)}"

        return StreamingResponse(body(await run(conn, NOTES)))

    async with s.serving() as client:
        assert (await client.get("/south")).text == "south south south"


async def test_the_deadline_reaches_every_pool_and_the_tenant_only_the_app_s(service, dsn, notes):
    s, seen = service(settings=as_tenant, deadline=1), []
    async with AsyncConnectionPool(dsn, min_size=1) as other:

        @s.app.get("/{tenant}/{way}")
        async def route(way: str):
            seen.append(await run(other, NOTES))
            sleep = "SELECT pg_sleep(30)"
            await (s.ask_session(sleep) if way == "session" else run(other, sleep))

        async with s.serving() as client:
            answers = await asyncio.gather(*map(client.get, ["/north/session", "/north/other"]))
    assert ([each.status_code for each in answers], seen) == ([504] * 2, ["north,south"] * 2)


async def test_a_chooser_borrows_outside_the_scope_and_only_when_needed(service, notes):
    seen = []

    async def choose(request):
        seen.append(await run(s.pool, NOTES))
        if request.path_params["tenant"] == "nobody":
            raise HTTPException(404)
        return as_tenant(request)

    s = service(settings=choose)
    s.app.get("/ready")(readiness)
    s.app.get("/page")(lambda: None)

    @s.app.get("/{tenant}")
    async def route():
        return [await run(s.pool, NOTES), await s.ask_session(NOTES)]

    async with s.serving() as client:
        assert [(await client.get(path)).status_code for path in ("/ready", "/page")] == [200] * 2
        assert seen == []
        assert (await client.get("/north")).json() == ["north"] * 2
        assert seen == ["north,south"]
        assert (await client.get("/nobody")).status_code == 404


async def test_a_def_chooser_that_queries_a_sync_pool_leaves_the_event_loop_free(dsn):
    def settings(request):
        return {"app.tenant": s.pool.execute_query("SELECT 'north'").scalar()}

    s = Service(ConnectionPool, dsn, settings=settings, max_size=2)

    @s.app.get("/")
    def route(conn=s.conn):
        return conn.execute_query("SHOW app.tenant").scalar()

    async with s.serving() as client:
        answers = await asyncio.gather(*(client.get("/") for _ in range(20)))
    assert [each.json() for each in answers] == ["north"] * 20


async def test_a_chooser_cannot_use_the_connection_that_it_chooses_for(dsn):
    s = Service(AsyncConnectionPool, dsn, settings=agensgraph_starlette.get_conn)
    s.app.get("/", dependencies=[s.conn])(lambda: None)
    async with s.serving() as client:
        with pytest.raises(RuntimeError, match=r"use pool.execute_query\(\) there"):
            await client.get("/")


async def test_16_holders_that_borrow_again_lose_one_request_at_once(service, caplog):
    s, all_hold = service(min_size=16, max_size=16, deadline=30), asyncio.Barrier(16)

    @s.app.get("/twice")
    async def route(conn=s.conn):
        await all_hold.wait()
        return await run(s.pool, "SELECT 1")

    async with s.on_uvicorn() as client, asyncio.timeout(15):
        answers = await asyncio.gather(*(client.get("/twice") for _ in range(16)))
    assert sorted(answer.status_code for answer in answers) == [200] * 15 + [503]
    assert "PoolTimeout" in caplog.text
    assert "GET /twice for" in caplog.text


@pytest.mark.parametrize("locally", [False, True])
async def test_what_a_function_set_holds_in_the_stream_and_the_task(
    service, notes, conninfo, locally
):
    s, told = service(conninfo), []

    async def later(conn):
        told.append(await run(conn, NOTES))

    @s.app.get("/")
    async def route(tasks: BackgroundTasks, conn=s.conn):
        async def body():
            yield await run(conn, NOTES)

        await run(conn, f"SELECT sign_in('north', {locally})")
        tasks.add_task(later, conn)
        return StreamingResponse(body())

    async with s.on_uvicorn() as client:
        assert (await client.get("/")).text == "north"
    assert told == ["north"]


@pytest.mark.cypher
async def test_a_graph_that_a_function_set_holds_in_the_stream(service, dsn, conninfo):
    ask(dsn, "CREATE GRAPH north")
    ask(dsn, "CREATE FUNCTION go() RETURNS text RETURN set_config('graph_path', 'north', true)")
    s = service(conninfo, graph=lambda _: "moviekb")

    @s.app.get("/")
    async def route(conn=s.conn):
        async def body():
            yield await run(conn, GRAPH)

        await run(conn, "SELECT go()")
        return StreamingResponse(body())

    async with s.serving() as client:
        assert (await client.get("/")).text == "north"


@pytest.mark.cypher
async def test_100_tenant_requests_on_one_hot_vertex_all_succeed(service, dsn):
    ask(dsn, "SET graph_path = moviekb; CREATE (:counter {n: 0})")
    s = service(
        graph=lambda _: "moviekb", settings=lambda _: {"app.tenant": "a"}, max_size=8, deadline=60
    )

    @s.app.post("/")
    async def route(conn=s.conn):
        return await run(conn, "MATCH (c:counter) SET c.n = c.n + 1 RETURN c.n")

    async with s.on_uvicorn() as client:
        answers = await asyncio.gather(*(client.post("/") for _ in range(100)))
    assert [answer.status_code for answer in answers] == [200] * 100
    assert sorted(answer.json() for answer in answers) == list(range(1, 101))


@pytest.mark.parametrize("way", ["conn", "pool"])
async def test_a_streamed_export_gets_its_budget_for_each_fetch(dsn, way):
    s = Service(AsyncConnectionPool, dsn, deadline=0.5)

    async def export(conn):
        async for (number,) in conn.stream("SELECT generate_series(1, 4)", size=1):
            await asyncio.sleep(0.2)
            yield str(number)

    async def borrow_and_export():
        async with s.pool.connection() as conn:
            async for piece in export(conn):
                yield piece

    @s.app.get("/")
    async def route(conn: Conn):
        return StreamingResponse(export(conn) if way == "conn" else borrow_and_export())

    async with s.on_uvicorn() as client:
        assert (await client.get("/")).text == "1234"


async def test_a_statement_in_a_background_task_still_has_a_budget(service):
    s = service(deadline=0.2)

    @s.app.get("/")
    async def route(tasks: BackgroundTasks):
        tasks.add_task(run, s.pool, "SELECT pg_sleep(30)")

    async with s.serving() as client:
        with pytest.raises(errors.DeadlineExceeded):
            await client.get("/")


@pytest.mark.skipif(not hasattr(Request, "send_early_hints"), reason="Starlette is too old")
@pytest.mark.parametrize(
    ("error", "status", "stored"),
    [(None, 200, [1]), (HTTPException(303), 303, []), (errors.PoolTimeout(), 503, [])],
    ids=repr,
)
async def test_early_hints_are_not_the_response(dsn, wiring, error, status, stored):
    s = Service(AsyncConnectionPool, dsn, wiring)

    @s.app.post("/")
    async def route(request: Request, conn=s.conn):
        await request.send_early_hints("</site.css>; rel=preload")
        await sell(conn)
        if error:
            raise error

    async with s.serving():
        visit = Visit(s.asgi, "POST", extensions={"http.response.early_hint": {}})
        await visit.task
    hint, start, _ = visit.sent
    assert (hint["type"], start["status"], sold(dsn)) == (
        "http.response.early_hint",
        status,
        stored,
    )


async def test_a_failing_task_behind_a_buffering_middleware_undoes_no_success(service, dsn):
    s = service()

    def buffering(app):
        async def buffer(scope, receive, send):
            if scope["type"] != "http":
                return await app(scope, receive, send)
            messages = asyncio.Queue()
            try:
                await app(scope, receive, messages.put)
            finally:
                while not messages.empty():
                    await send(messages.get_nowait())

        return buffer

    s.app.add_middleware(buffering)

    @s.app.post("/")
    async def route(tasks: BackgroundTasks, conn=s.conn):
        await sell(conn)
        tasks.add_task(time.sleep, "a while")

    async with s.serving(raises=False) as client:
        assert ((await client.post("/")).status_code, sold(dsn)) == (200, [1])


async def test_a_request_made_inside_another_inherits_nothing(service, notes):
    s = service(settings=lambda request: request.path_params and as_tenant(request))

    @s.app.get("/")
    async def inner():
        return await run(s.pool, NOTES)

    @s.app.get("/{tenant}")
    async def outer():
        return [await run(s.pool, NOTES), (await client_of(s.asgi).get("/")).json()]

    async with s.serving() as client:
        assert (await client.get("/north")).json() == ["north", "north,south"]


@pytest.mark.parametrize("settings", [None, lambda _: {"app.tenant": "a"}], ids=["plain", "tenant"])
async def test_a_get_that_reads_is_one_round_trip(service, dsn, settings):
    with Proxy(dsn) as proxy:
        s = service(proxy.dsn, settings=settings)

        @s.app.get("/")
        async def route(conn=s.conn):
            return await run(conn, "SELECT count(*) FROM seat")

        async with s.serving() as client:
            for _ in range(8):
                await client.get("/")
            proxy.delay, before = 0.01, proxy.round_trips
            for _ in range(10):
                assert (await client.get("/")).json() == 0
            assert proxy.round_trips - before <= 12
            await until(lambda: not s.lent)


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("starlette.routing", "wrap_app_handling_exceptions"),
        ("fastapi.dependencies.utils", "_solve_generator"),
    ],
)
def test_a_hook_that_is_gone_stops_the_import(module, name):
    code = f"import fastapi, {module} as m; del m.{name}; import agensgraph_fastapi"
    error = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert "ImportError: this release of" in error
    assert f"{module}.{name}" in error


def test_conn_takes_a_late_sign_in_at_its_next_statement(service, notes):
    s = service(settings=lambda request: getattr(request.state, "settings", None), max_size=2)

    async def signing_in(request, conn):
        before = await run(conn, NOTES)
        request.state.settings = as_tenant(request)
        return [before, await run(conn, NOTES), await run(s.pool, NOTES)]

    @s.app.websocket("/{tenant}")
    async def socket_route(socket: WebSocket, conn=s.conn):
        await socket.accept()
        await socket.send_json(await signing_in(socket, conn))

    @s.app.get("/{tenant}")
    async def route(request: Request, conn=s.conn):
        return await signing_in(request, conn)

    with TestClient(s.asgi) as client, client.websocket_connect("/south") as socket:
        assert socket.receive_json() == ["north,south", "south", "south"]
        assert client.get("/north").json() == ["north,south", "north", "north"]


async def test_conn_takes_the_tenant_of_a_scope_that_it_is_asked_for_in_and_no_other(
    service, notes
):
    s = service()

    @s.app.get("/{tenant}")
    async def route(request: Request):
        held = await s.get_conn(request)
        with s.pool.scope(settings=as_tenant(request)):
            with pytest.raises(errors.TenantError, match="has another"):
                await run(held, NOTES)
            inside = await run(await s.get_conn(request), NOTES)
        with pytest.raises(errors.TenantError, match="that has ended"):
            await s.get_conn(request)
        with s.pool.scope(settings={"app.tenant": "north"}), pytest.raises(errors.TenantError):
            await s.get_conn(request)
        return inside

    async with s.serving() as client:
        assert (await client.get("/south")).json() == "south"


@pytest.mark.parametrize("borrows", [False, True])
@pytest.mark.parametrize("scope", ["request", "function"])
async def test_a_handler_s_connection_has_the_tenant_of_a_dependency(
    service, notes, borrows, scope
):
    s = service()

    async def tenant(request: Request):
        with s.pool.scope(settings=as_tenant(request)):
            yield

    @s.app.exception_handler(KeyError)
    async def handler(request, _):
        return JSONResponse(await run(await s.get_conn(request), NOTES), 409)

    @s.app.get("/{tenant}", dependencies=[s.conn] * borrows + [Depends(tenant, scope=scope)])
    async def route():
        raise KeyError

    async with s.serving() as client:
        assert (await client.get("/south")).json() == "south"


async def test_a_scope_in_a_def_body_lasts_from_piece_to_piece(dsn, notes):
    s = Service(ConnectionPool, dsn)

    def body():
        with s.pool.scope(settings={"role": "pg_monitor", "app.tenant": "south"}):
            for _ in range(2):
                yield s.pool.execute_query(NOTES).records[0][0]

    s.app.get("/")(lambda: StreamingResponse(body()))
    async with s.serving() as client:
        assert (await client.get("/")).text == "southsouth"
