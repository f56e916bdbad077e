# ruff: noqa: B008
import asyncio
from contextlib import nullcontext, suppress

import psycopg
import pytest
from fastapi import BackgroundTasks, Depends, FastAPI, HTTPException, Request, WebSocket
from fastapi.responses import RedirectResponse, StreamingResponse
from starlette.testclient import TestClient

import agensgraph_starlette
from agensgraph_fastapi import (
    Conn,
    SyncConn,
    conn_from,
    get_deadline,
    pool_lifespan,
    route_deadline,
)
from agensgraph_pool import AsyncConnection, AsyncConnectionPool, Connection, ConnectionPool, errors
from agensgraph_pool.testing import PgBouncer
from tests.asgi.serving import Service, Visit, call, run, sell, serving, sleepers, sold, until
from tests.driving import ask

pytestmark = pytest.mark.anyio


async def test_a_request_borrows_once_and_only_if_it_asks(service, wiring):
    s, seen = service(wiring=wiring), []

    async def other(conn=s.conn):
        seen.append(conn)

    @s.app.get("/asks", dependencies=[Depends(other)])
    async def asks(conn=s.conn, again=Depends(s.get_conn, use_cache=False)):
        seen.extend([conn, again])

    s.app.get("/does-not")(lambda: None)
    async with s.serving() as client:
        await client.get("/asks")
        await client.get("/does-not")
        assert s.pool.get_stats()["requests_num"] == 1
    assert seen[0] is seen[1] is seen[2]
    assert type(seen[0]) in (Connection, AsyncConnection)


@pytest.mark.parametrize("behind_middleware", [False, True])
@pytest.mark.parametrize("error", [KeyError(), LookupError(), HTTPException(303)], ids=repr)
async def test_an_exception_rolls_back_whatever_its_handler_answers(
    service, dsn, wiring, error, behind_middleware
):
    s = service(wiring=wiring)
    s.app.add_exception_handler(KeyError, lambda *_: RedirectResponse("/login"))
    if behind_middleware:
        s.app.middleware("http")(lambda request, call_next: call_next(request))

    @s.app.post("/")
    async def route(conn=s.conn):
        await sell(conn)
        raise error

    async with s.serving(raises=False) as client:
        assert (await client.post("/")).status_code in (303, 307, 500)
        assert s.lent == 0
    assert sold(dsn) == []


async def test_on_an_autocommit_pool_each_statement_stands_alone(service, dsn):
    s = service(kwargs={"autocommit": True})

    @s.app.post("/")
    async def route(conn=s.conn):
        await sell(conn)
        raise HTTPException(400)

    async with s.serving() as client:
        await client.post("/")
    assert sold(dsn) == [1]


async def test_a_failing_background_task_is_raised_and_undoes_nothing(service, dsn):
    s = service()

    @s.app.post("/")
    async def route(tasks: BackgroundTasks, conn=s.conn):
        await sell(conn)
        tasks.add_task(run, conn, "SELECT 1 / 0")

    async with s.serving() as client:
        with pytest.raises(psycopg.errors.DivisionByZero):
            await client.post("/")
        assert s.lent == 0
    assert sold(dsn) == [1]


async def test_a_handler_can_hand_its_connection_back_early(service, dsn):
    s = service()

    @s.app.post("/")
    async def route(conn=s.conn):
        await sell(conn)
        await call(conn.detach)
        return [s.lent, sold(dsn), await run(conn, "SELECT 7"), s.lent]

    async with s.serving() as client:
        assert (await client.post("/")).json() == [0, [1], 7, 0]


def test_a_websocket_borrows_for_each_statement(service, dsn, wiring):
    s = service(wiring=wiring, deadline=0.5)

    @s.app.websocket("/")
    async def route(socket: WebSocket, conn=s.conn):
        await socket.accept()
        await asyncio.sleep(0.6)
        await sell(conn)
        await socket.send_json([s.lent, sold(dsn)])
        await run(conn, "SELECT pg_sleep(30)")

    with TestClient(s.asgi) as client, client.websocket_connect("/") as socket:
        assert socket.receive_json() == [0, [1]]
        assert socket.receive()["code"] == 1011


async def test_two_tasks_of_a_request_share_a_borrow_and_get_their_own_answers(dsn):
    s = Service(AsyncConnectionPool, dsn, max_size=4)

    @s.app.get("/")
    async def route(request: Request):
        async def echo(number):
            return await run(await agensgraph_starlette.get_conn(request), f"SELECT {number}")

        return await asyncio.gather(*map(echo, range(20)))

    async with s.serving() as client:
        assert (await client.get("/")).json() == list(range(20))
        assert s.pool.get_stats()["requests_num"] == 1


async def test_the_rest_of_a_failed_gather_writes_nothing(dsn):
    s = Service(AsyncConnectionPool, dsn)

    @s.app.post("/")
    async def route(conn: Conn):
        async def keep_selling():
            for number in range(1000):
                await sell(conn, number)

        async def fail():
            raise errors.PoolTimeout

        await asyncio.gather(keep_selling(), fail())

    async def slow_client(scope, receive, send):
        async def slowly(message):
            await asyncio.sleep(0.05)
            await send(message)

        await s.app(scope, receive, slowly)

    async with serving(slow_client) as client:
        assert (await client.post("/")).status_code == 503
    assert sold(dsn) == []


async def test_the_deadline_counts_from_arrival_less_the_upload(service):
    s = service(deadline="20")

    @s.app.middleware("http")
    async def dawdle(request, call_next):
        await asyncio.sleep(0.2)
        return await call_next(request)

    @s.app.post("/")
    async def route(request: Request, deadline=Depends(get_deadline), conn=s.conn):
        await request.body()
        assert conn.deadline is deadline
        return deadline.remaining()

    async def upload():
        yield b"a"
        await asyncio.sleep(1.5)
        yield b"b"

    async with s.serving() as client:
        assert 18.6 < (await client.post("/", content=upload())).json() < 19.81


async def test_a_route_sets_its_own_deadline_before_or_after_it_borrows(service):
    s = service(deadline=0.2)

    async def route(conn=s.conn):
        await run(conn, "SELECT pg_sleep(0.4)")

    s.app.get("/usual")(route)
    s.app.get("/before", dependencies=[Depends(route_deadline(20))])(route)
    s.app.get("/after", dependencies=[s.conn, Depends(route_deadline(None))])(route)
    async with s.serving() as client:
        answers = [await client.get(path) for path in ("/before", "/after", "/usual")]
    assert [answer.status_code for answer in answers] == [200, 200, 504]


@pytest.mark.cypher
@pytest.mark.parametrize("pooled", [False, True], ids=["direct", "pgbouncer"])
async def test_each_tenant_gets_its_own_graph_and_deadline(service, server, dsn, pooled):
    for tenant in "ab":
        ask(dsn, f"CREATE GRAPH {tenant}; SET graph_path = {tenant}; CREATE (:t {{n: '{tenant}'}})")
    with (
        PgBouncer(server, settings={"default_pool_size": 2}) if pooled else nullcontext() as bouncer
    ):
        s = service(
            bouncer.dsn_for(dsn) if pooled else dsn,
            max_size=4,
            graph=lambda request: request.path_params.get("tenant"),
        )

        @s.app.get("/slow", dependencies=[Depends(route_deadline(0.3))])
        async def slow(conn=s.conn):
            await run(conn, "SELECT pg_sleep(30)")

        @s.app.get("/{tenant}")
        async def route(conn=s.conn):
            async def body(first):
                yield first + await run(conn, "MATCH (t:t) RETURN t.n")

            return StreamingResponse(body(await run(conn, "MATCH (t:t) RETURN t.n")))

        async with s.serving() as client:
            answers = await asyncio.gather(*(client.get(f"/{tenant}") for tenant in "ab" * 20))
            assert [answer.text for answer in answers] == ["aa", "bb"] * 20
            assert (await client.get("/slow")).status_code == 504
            await until(lambda: not sleepers(dsn))


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("behind_middleware", [False, True])
async def test_a_safe_request_is_stopped_when_its_client_leaves(
    service, dsn, caplog, behind_middleware, streams
):
    s = service(deadline=60)
    if behind_middleware:
        s.app.middleware("http")(lambda request, call_next: call_next(request))

    @s.app.get("/")
    async def route(conn=s.conn):
        async def body():
            yield await run(conn, "SELECT pg_sleep(60)")

        return StreamingResponse(body()) if streams else await anext(body())

    async with s.serving():
        visit = Visit(s.asgi, "GET")
        await until(lambda: sleepers(dsn))
        visit.leave()
        await asyncio.wait_for(visit.task, 10)
        await until(lambda: not sleepers(dsn) and not s.lent)
    assert "answered 5" not in caplog.text


async def test_an_unsafe_request_runs_to_its_end_without_its_client(service, dsn):
    s = service()

    @s.app.post("/")
    async def route(conn=s.conn):
        await run(conn, "SELECT pg_sleep(0.4)")
        await sell(conn)

    async with s.serving():
        visit = Visit(s.asgi, "POST")
        visit.leave()
        await visit.task
    assert sold(dsn) == [1]


async def test_watching_the_client_costs_a_get_neither_its_body_nor_its_background(service, dsn):
    s = service()

    @s.app.get("/")
    async def route(request: Request, tasks: BackgroundTasks, conn=s.conn):
        await run(conn, "SELECT pg_sleep(0.3)")
        tasks.add_task(run, conn, "INSERT INTO seat SELECT 1 FROM pg_sleep(0.3)")
        return [await request.body(), await request.is_disconnected()]

    async with s.serving() as client:
        assert (await client.request("GET", "/", content="kept")).json() == ["kept", False]
    assert sold(dsn) == [1]


async def test_cancelled_requests_lose_no_slot(service, dsn):
    s = service()

    @s.app.post("/")
    async def route(conn=s.conn):
        await run(conn, "SELECT pg_sleep(0.5)")

    async with s.serving() as client:
        visits = [Visit(s.asgi, "POST") for _ in range(5)]
        await until(lambda: s.pool.get_stats()["requests_waiting"] == 4)
        for visit in visits:
            visit.task.cancel()
        await asyncio.wait([visit.task for visit in visits])
        assert (await client.post("/")).status_code == 200
        assert s.lent == 0


async def test_200_sync_requests_on_a_pool_of_4_all_succeed(dsn):
    s = Service(ConnectionPool, dsn, deadline=60, min_size=4, max_size=4)

    @s.app.post("/{number}")
    def route(number: int, conn: SyncConn):
        conn.execute("INSERT INTO seat SELECT %s FROM pg_sleep(0.005)", [number])

    async with s.serving() as client:
        answers = await asyncio.gather(*(client.post(f"/{number}") for number in range(200)))
    assert {answer.status_code for answer in answers} == {200}
    assert sold(dsn) == list(range(200))


@pytest.mark.parametrize(("second", "stored"), [("deferred", [1]), ("aborted", [])])
async def test_when_one_of_two_pools_cannot_commit_no_retry_is_invited(dsn, second, stored):
    one, two = AsyncConnectionPool(dsn, min_size=1), ConnectionPool(dsn, min_size=1)
    app = FastAPI(lifespan=pool_lifespan(one, two))

    @app.post("/")
    async def route(a: Conn, b=Depends(conn_from(two))):
        await sell(a, 1)
        if second == "aborted":
            with suppress(psycopg.Error):
                await run(b, "SELECT 1 / 0")
        else:
            await sell(b, 2)
            ask(dsn, f"SELECT pg_terminate_backend({b.info.backend_pid}, 5000)")

    async with serving(app) as client:
        answer = await client.post("/")
    assert (answer.status_code, sold(dsn)) == (500, stored)
    assert "retry-after" not in answer.headers


async def test_a_read_pool_on_a_standby_serves_beside_a_write_pool(own_server):
    standby = own_server.standby()
    primary, replica = (AsyncConnectionPool(each.dsn, min_size=1) for each in (own_server, standby))
    app = FastAPI(lifespan=pool_lifespan(primary, replica))

    @app.get("/")
    async def route(writer: Conn, reader=Depends(conn_from(replica))):
        return [await run(conn, "SELECT pg_is_in_recovery()") for conn in (writer, reader)]

    async with serving(app) as client:
        assert (await client.get("/")).json() == [False, True]


@pytest.mark.parametrize("autocommit", [False, True])
async def test_a_request_s_role_holds_for_its_stream_and_its_tasks(service, autocommit):
    s, seen = service(kwargs={"autocommit": autocommit}), []

    async def note(conn):
        seen.append(await run(conn, "SELECT current_user"))

    @s.app.get("/")
    async def route(tasks: BackgroundTasks, conn=s.conn):
        async def body():
            await note(conn)
            yield b""

        await run(conn, "SET ROLE pg_monitor")
        tasks.add_task(note, conn)
        return StreamingResponse(body())

    async with s.serving() as client:
        await client.get("/")
    assert seen == ["pg_monitor"] * 2
