import asyncio

import psycopg
import pytest
from fastapi import APIRouter, BackgroundTasks, Depends, FastAPI, Request, WebSocket
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.middleware.cors import CORSMiddleware
from starlette.testclient import TestClient, WebSocketDenialResponse

from agensgraph_fastapi import Conn, may_have_committed, readiness, route_deadline
from agensgraph_pool import AsyncConnectionPool, errors
from agensgraph_pool.testing import Proxy
from tests.asgi.serving import Service, call, run, sell, sold, until
from tests.driving import ask

pytestmark = pytest.mark.anyio

CONFLICT = "DO $$ BEGIN RAISE 'hush' USING ERRCODE = '40001'; END $$"


def invites_retry(answer):
    return answer.status_code == 503 and "retry-after" in answer.headers


async def test_a_busy_pool_answers_503_and_the_log_names_routes_not_urls(service, wiring, caplog):
    s, leave = service(wiring=wiring, timeout=0.2), asyncio.Event()
    router = APIRouter(prefix="/films")

    @router.get("/{title}")
    async def route(conn=s.conn):
        await leave.wait()

    s.app.include_router(router, prefix="/v1")
    async with s.serving() as client:
        holder = asyncio.create_task(client.get("/v1/films/hush?token=hush"))
        await until(lambda: s.lent)
        answer = await client.get("/v1/films/hush?token=hush")
        leave.set()
        await holder
    assert invites_retry(answer)
    assert "held by GET /v1/films/{title} for" in caplog.text
    assert "hush" not in caplog.text + answer.text


@pytest.mark.parametrize("limit", [{"deadline": 1}, {"timeout": 1}], ids=str)
async def test_a_long_queue_keeps_its_time_limit_and_its_reason(service, caplog, limit):
    caplog.set_level("INFO", "agensgraph_pool")
    s = service(**limit)
    s.app.get("/", dependencies=[s.conn])(lambda: None)
    async with s.serving() as client, s.exhausted(), asyncio.timeout(15):
        answers = await asyncio.gather(*(client.get("/") for _ in range(100)))
    assert all(map(invites_retry, answers))
    busy, too_late = map(caplog.text.count, ("connections are busy", "had passed before"))
    assert busy and busy + too_late == 100  # On a loaded machine a request may start late.


async def test_max_waiting_refuses_the_excess_at_once(service):
    s = service(max_waiting=50, deadline=60)
    s.app.get("/", dependencies=[s.conn])(lambda: None)
    async with s.serving() as client:
        async with s.exhausted():
            tasks = [asyncio.create_task(client.get("/")) for _ in range(150)]
            await until(lambda: sum(task.done() for task in tasks) == 100)
        statuses = [answer.status_code for answer in await asyncio.gather(*tasks)]
    assert (statuses.count(200), statuses.count(503)) == (50, 100)


async def test_a_deadline_spent_in_the_database_answers_504(service, wiring, caplog):
    s = service(wiring=wiring, deadline=0.3)

    @s.app.get("/")
    async def route(conn=s.conn):
        await run(conn, "SELECT pg_sleep(30), %s", ["hush"])

    async with s.serving() as client:
        answer = await client.get("/")
    assert (answer.status_code, answer.headers.get("retry-after")) == (504, None)
    assert "DeadlineExceeded" in caplog.text
    assert "hush" not in caplog.text + answer.text


@pytest.mark.parametrize("earlier", ["nothing", "commit", "the pool itself"])
async def test_a_conflict_invites_a_retry_unless_a_write_was_committed(service, caplog, earlier):
    s = service(max_size=2)

    @s.app.post("/")
    async def route(conn=s.conn):
        await sell(s.pool if earlier == "the pool itself" else conn)
        if earlier == "commit":
            await call(conn.commit)
        await run(conn, CONFLICT)

    async with s.serving() as client:
        answer = await client.post("/")
    assert answer.status_code == (503 if earlier == "nothing" else 500)
    assert ("retry-after" in answer.headers) == (earlier == "nothing")
    assert "40001" in caplog.text
    assert "hush" not in caplog.text + answer.text


async def test_a_commit_whose_answer_is_lost_invites_no_retry(service, dsn):
    with Proxy(dsn) as proxy:
        s = service(proxy.dsn)

        @s.app.post("/")
        async def route(conn=s.conn):
            await sell(conn)
            proxy.cut(replies_only=True)

        async with s.serving() as client:
            answer = await client.post("/")
    assert (answer.status_code, answer.headers.get("retry-after"), sold(dsn)) == (500, None, [1])


@pytest.mark.parametrize("kind", ["plain", "streaming", "behind middleware"])
async def test_a_failed_commit_replaces_the_response_and_its_background_tasks(
    service, dsn, wiring, kind
):
    s, mailed = service(wiring=wiring), []
    if kind == "behind middleware":
        s.app.middleware("http")(lambda request, call_next: call_next(request))

    @s.app.post("/")
    async def route(tasks: BackgroundTasks, conn=s.conn):
        await sell(conn)
        await sell(conn)
        tasks.add_task(mailed.append, "ticket")
        response = StreamingResponse(["sold"]) if kind == "streaming" else JSONResponse("sold")
        response.set_cookie("ticket", "1")
        return response

    async with s.serving() as client:
        answer = await client.post("/")
    assert (answer.status_code, sold(dsn), mailed, dict(answer.cookies)) == (500, [], [], {})
    assert answer.json() == {"detail": "The request's changes could not be committed."}


async def test_a_block_that_a_middleware_keeps_open_is_no_success(dsn, caplog):
    s = Service(AsyncConnectionPool, dsn, kwargs={"autocommit": True})

    def enclosing(app):
        async def enclose(scope, receive, send):
            async with (await s.get_conn(Request(scope))).transaction():
                await app(scope, receive, send)

        return lambda scope, *more: (enclose if scope["type"] == "http" else app)(scope, *more)

    s.app.add_middleware(enclosing)

    @s.app.post("/")
    async def route(conn=s.conn):
        await sell(conn)

    async with s.serving() as client:
        assert ((await client.post("/")).status_code, sold(dsn)) == (500, [])
    assert "still open" in caplog.text


@pytest.mark.parametrize("handled", [psycopg.IntegrityError, Exception])
async def test_users_handlers_answer_for_a_failed_commit(service, wiring, handled):
    s = service(wiring=wiring)

    @s.app.exception_handler(handled)
    async def taken(request, error):
        return JSONResponse([type(error).__name__, may_have_committed(request)], 409)

    @s.app.post("/")
    async def route(conn=s.conn):
        await sell(conn)
        await sell(conn)

    async with s.serving() as client:
        answer = await client.post("/")
    assert (answer.status_code, answer.json()) == (409, ["UniqueViolation", False])


@pytest.mark.parametrize("mounted", [False, True])
@pytest.mark.parametrize(("handled", "status"), [(errors.PoolTimeout, 429), (Exception, 503)])
async def test_a_handler_for_our_error_wins_and_a_catch_all_does_not(
    service, wiring, mounted, handled, status
):
    s = service(wiring=wiring, timeout=0.05)
    app = FastAPI() if mounted else s.app
    app.add_exception_handler(handled, lambda *_: JSONResponse("mine", 429))
    app.get("/", dependencies=[s.conn])(lambda: None)
    if mounted:
        s.app.mount("/", app)
    async with s.serving() as client, s.exhausted():
        assert (await client.get("/")).status_code == status


async def test_other_errors_stay_the_apps_own(service, wiring):
    s = service(wiring=wiring)
    s.app.add_exception_handler(Exception, lambda *_: JSONResponse("mine", 500))

    @s.app.get("/")
    async def route(conn=s.conn):
        await run(conn, "SELECT 1 / 0")

    async with s.serving(raises=False) as client:
        assert (await client.get("/")).json() == "mine"


async def test_a_browser_may_read_our_answers(service):
    s = service(timeout=0.5)
    s.app.add_middleware(CORSMiddleware, allow_origins=["*"])

    @s.app.post("/")
    async def route(conn=s.conn):
        await run(conn, CONFLICT)

    async with s.serving() as client:
        answers = [await client.post("/", headers={"origin": "http://page"})]
        async with s.exhausted():
            answers.append(await client.post("/", headers={"origin": "http://page"}))
    allowed = [(each.status_code, each.headers["access-control-allow-origin"]) for each in answers]
    assert allowed == [(503, "*"), (503, "*")]


async def test_errors_of_a_task_group_are_answered_too(dsn):
    s = Service(AsyncConnectionPool, dsn)

    @s.app.get("/", dependencies=[Depends(route_deadline(0.3))])
    async def route(conn: Conn):
        async with asyncio.TaskGroup() as group:
            for _ in range(2):
                group.create_task(run(conn, "SELECT pg_sleep(30)"))

    async with s.serving() as client:
        assert (await client.get("/")).status_code == 504


def test_a_websocket_is_refused_with_503_when_the_database_is_away(service, own_server):
    s = service(own_server.dsn, deadline=0.3)

    @s.app.websocket("/")
    async def route(socket: WebSocket, conn=s.conn):
        await socket.accept()

    with TestClient(s.asgi) as client:
        own_server.stop()
        with pytest.raises(WebSocketDenialResponse) as refusal, client.websocket_connect("/"):
            pass
    assert refusal.value.status_code == 503


async def state_of(client):
    async with asyncio.timeout(5):
        answer = await client.get("/ready")
    return answer.status_code, answer.json()["status"]


async def test_readiness_tells_busy_from_down(service, own_server):
    s = service(own_server.dsn, deadline=60)
    s.app.get("/ready")(readiness)
    s.app.get("/", dependencies=[Depends(route_deadline(0.3)), s.conn])(lambda: None)
    async with s.serving() as client:
        assert await state_of(client) == (200, "ready")
        async with s.exhausted():
            assert await state_of(client) == (200, "busy")
            own_server.stop()
            assert await state_of(client) == (503, "down")
        assert await state_of(client) == (503, "down")
        assert invites_retry(await client.get("/"))
        own_server.start()
        await run(s.pool, "SELECT 1")
        assert await state_of(client) == (200, "ready")


async def test_readiness_finds_a_silent_network_down(service, dsn):
    with Proxy(dsn) as proxy:
        s = service(proxy.dsn, deadline=60)
        s.app.get("/ready")(readiness)
        async with s.serving() as client:
            proxy.silence()
            assert await state_of(client) == (503, "down")
            proxy.resume()


async def test_readiness_finds_a_full_server_busy(service, own_server):
    ask(own_server.dsn, "CREATE ROLE app LOGIN CONNECTION LIMIT 1")
    s = service(psycopg.conninfo.make_conninfo(own_server.dsn, user="app"))
    s.app.get("/ready")(readiness)
    async with s.serving() as client, s.exhausted():
        assert await state_of(client) == (200, "busy")
