"""A streamed body runs after the commit, whatever middleware stands in its way."""

import asyncio
import gc
from contextlib import nullcontext, suppress

import psycopg
import pytest
from fastapi import BackgroundTasks, HTTPException
from fastapi.responses import JSONResponse, Response, StreamingResponse
from sqlalchemy import text
from starlette.background import BackgroundTask
from starlette.middleware.gzip import GZipMiddleware
from starlette.requests import ClientDisconnect

from agensgraph_pool import AsyncConnectionPool, errors
from agensgraph_pool.scope import current_scope
from agensgraph_sqlalchemy import session_on
from agensgraph_starlette import get_conn
from tests.asgi.serving import Service, run, sell, serving, sold, until

pytestmark = pytest.mark.anyio


async def passing(request, call_next):
    return await call_next(request)


async def reading(request, call_next):
    response = await call_next(request)
    return Response(b"".join([piece async for piece in response.body_iterator]))


async def raising(request, call_next):
    await call_next(request)
    raise KeyError


async def refusing(request, call_next):
    await call_next(request)
    await asyncio.sleep(0.02)
    return JSONResponse("no", 403)


async def relabelling(request, call_next):
    response = await call_next(request)
    response.status_code = 403
    return response


def queueing(app):
    """Another way to run the app in a task of its own."""

    async def relay(scope, receive, send):
        if scope["type"] != "http":
            return await app(scope, receive, send)
        messages = asyncio.Queue()
        task = asyncio.create_task(app(scope, receive, messages.put))
        task.add_done_callback(lambda _: messages.put_nowait(None))
        try:
            while message := await messages.get():
                await send(message)
        finally:
            await task

    return relay


def behind(s, layers):
    """The innermost first."""
    for layer in layers:
        if layer in (GZipMiddleware, queueing):
            s.app.add_middleware(layer)
        else:
            s.app.middleware("http")(layer)
    return s


def names(layers):
    return "-".join(layer.__name__ for layer in layers)


PASSING = [
    *([layer] for layer in (passing, reading, GZipMiddleware, queueing)),
    *([passing, passing], [GZipMiddleware, passing], [passing, GZipMiddleware]),
]


@pytest.mark.parametrize("layers", PASSING, ids=names)
async def test_the_body_starts_after_the_commit_and_never_after_a_failed_one(dsn, layers):
    s, seen = behind(Service(AsyncConnectionPool, dsn, deadline=5), layers), []

    @s.app.post("/")
    async def route(conn=s.conn):
        async def body():
            seen.append(sold(dsn))
            with suppress(psycopg.DataError):
                await run(conn, "SELECT 1/0")
            async with conn.transaction():
                async for (number,) in conn.stream("SELECT generate_series(1, 3)", size=1):
                    yield str(number)

        await sell(conn)  # The second time, its commit fails.
        return StreamingResponse(body())

    async with s.serving() as client:
        first, second = await client.post("/"), await client.post("/")
    assert (first.status_code, first.text, second.status_code, seen) == (200, "123", 500, [[1]])


@pytest.mark.parametrize(
    "layers", [[raising], [passing, refusing], [relabelling, GZipMiddleware]], ids=names
)
async def test_a_middleware_cannot_undo_a_streamed_success(service, dsn, layers, caplog):
    s = behind(service(), layers)

    @s.app.post("/")
    async def route(conn=s.conn):
        await sell(conn)
        return StreamingResponse(iter("ab"))

    async with s.serving(raises=False) as client:
        assert ((await client.post("/")).status_code >= 400, sold(dsn)) == (True, [1])
    assert "after its write was committed" in caplog.text


@pytest.mark.parametrize(("status", "stored"), [(202, [1, 2]), (504, [])])
async def test_a_middleware_that_answers_for_a_slow_route_stores_all_or_nothing(
    service, dsn, status, stored
):
    s, answered, began = service(), asyncio.Event(), asyncio.Event()

    def impatient(app):
        async def discard(message):
            pass

        async def answer(scope, receive, send):
            route = asyncio.create_task(app(scope, receive, discard))
            await began.wait()
            await Response(status_code=status)(scope, receive, send)
            answered.set()
            await asyncio.gather(route, return_exceptions=True)

        return lambda scope, *more: (answer if scope["type"] == "http" else app)(scope, *more)

    s.app.add_middleware(impatient)

    @s.app.post("/")
    async def route(conn=s.conn):
        await sell(conn, 1)
        began.set()
        await answered.wait()
        await sell(conn, 2)

    async with s.serving() as client:
        assert ((await client.post("/")).status_code, sold(dsn)) == (status, stored)


async def test_a_cancelled_route_is_not_committed_whatever_a_middleware_answers(service, dsn):
    s, began = service(), asyncio.Event()

    def impatient(app):
        async def answer(scope, receive, send):
            route = asyncio.create_task(app(scope, receive, send))
            await began.wait()
            route.cancel()
            await asyncio.wait([route])
            await Response("from the cache")(scope, receive, send)

        return lambda scope, *more: (answer if scope["type"] == "http" else app)(scope, *more)

    s.app.add_middleware(impatient)

    @s.app.post("/")
    async def route(conn=s.conn):
        await sell(conn)
        began.set()
        await asyncio.Future()

    async with s.serving() as client:
        assert ((await client.post("/")).text, sold(dsn)) == ("from the cache", [])


@pytest.mark.parametrize("closes", [False, True])
@pytest.mark.parametrize("fails", [False, True])
async def test_a_background_task_s_session_is_stored_whole_or_not_at_all(dsn, closes, fails):
    s = Service(AsyncConnectionPool, dsn)

    async def task(session):
        with suppress(KeyError) if closes else nullcontext():
            async with session if closes else nullcontext():
                await session.execute(text("INSERT INTO seat VALUES (1)"))
                if fails:
                    raise KeyError

    @s.app.post("/")
    async def route(tasks: BackgroundTasks, conn=s.conn):
        tasks.add_task(task, session_on(conn))

    async with s.serving(raises=False) as client:
        assert ((await client.post("/")).status_code, sold(dsn)) == (200, [] if fails else [1])


@pytest.mark.parametrize("layers", [[], [passing]], ids=names)
@pytest.mark.parametrize("way", ["conn", "pool", "no database"])
async def test_a_client_that_stops_reading_holds_a_connection_for_one_budget(dsn, layers, way):
    s, reads = behind(Service(AsyncConnectionPool, dsn, deadline=0.3), layers), asyncio.Event()

    @s.app.get("/")
    async def route(conn=s.conn):
        async def body():
            async with s.pool.connection() if way == "pool" else nullcontext(conn) as source:
                async for (number,) in source.stream("SELECT generate_series(1, 9)", size=1):
                    yield str(number)

        return StreamingResponse(iter("ab") if way == "no database" else body())

    async def stalling(scope, receive, send):
        async def stall(message):
            if message.get("more_body"):
                await reads.wait()
            await send(message)

        await s.app(scope, receive, stall)

    async with serving(stalling) as client, asyncio.timeout(10):
        if way == "no database":
            asyncio.get_running_loop().call_later(0.5, reads.set)
            assert (await client.get("/")).text == "ab"
        else:
            with pytest.raises((errors.DeadlineExceeded, ExceptionGroup)) as raised:
                await client.get("/")
            assert "read nothing" in repr(raised.value)  # Starlette 0.40 raises it in a group.
            await until(lambda: not s.lent)


@pytest.mark.parametrize("layers", [[], [passing]], ids=names)
async def test_after_a_handled_exception_only_its_answer_can_use_conn(service, dsn, layers):
    s, answered, rest = behind(service(), layers), asyncio.Event(), []

    @s.app.exception_handler(KeyError)
    async def handler(request, error):
        async def record():
            answered.set()
            await asyncio.wait(rest)
            await sell(await s.get_conn(request), 3)

        return JSONResponse("no", 409, background=BackgroundTask(record))

    @s.app.post("/")
    async def route(conn=s.conn):
        async def second_half():
            await answered.wait()
            await sell(conn, 2)

        await sell(conn, 1)
        rest.append(asyncio.create_task(second_half()))
        raise KeyError

    async with s.serving() as client:
        assert ((await client.post("/")).status_code, sold(dsn)) == (409, [3])
    assert isinstance(rest[0].exception(), errors.ReleasedConnection)


async def test_a_block_that_outlasts_a_handled_exception_is_not_committed_at_the_end(dsn):
    s = Service(AsyncConnectionPool, dsn)

    def enclosing(app):
        async def enclose(scope, receive, send):
            if scope["type"] != "http":
                return await app(scope, receive, send)
            async with (await get_conn(scope)).transaction():
                return await app(scope, receive, send)

        return enclose

    s.app.add_middleware(enclosing)

    @s.app.post("/")
    async def route(conn=s.conn):
        await sell(conn)
        raise HTTPException(409)

    async with s.serving(raises=False) as client:
        assert ((await client.post("/")).status_code, sold(dsn)) == (409, [])


@pytest.mark.parametrize("layers", [[], [passing]], ids=names)
@pytest.mark.parametrize("spec", ["2.3", "2.4"])
@pytest.mark.parametrize("kind", ["async", "sync"])
async def test_the_body_of_a_client_that_left_cleans_up_as_its_tenant(dsn, layers, spec, kind):
    s = behind(
        Service(AsyncConnectionPool, dsn, settings=lambda _: {"app.tenant": "south"}), layers
    )
    seen, messages = [], asyncio.Queue()

    async def async_body():
        try:
            while True:
                yield "row"
        finally:
            seen.append((await s.pool.execute_query("SHOW app.tenant")).scalar())

    def sync_body():
        try:
            while True:
                yield "row"
        finally:
            seen.append(dict(current_scope().tenant(s.pool).settings)["app.tenant"])

    @s.app.get("/")
    async def route():
        await s.pool.execute_query("SELECT 1")
        return StreamingResponse(async_body() if kind == "async" else sync_body())

    async def leaving(scope, receive, send):
        async def leave(message):
            if not message.get("body"):
                return
            if spec == "2.4":
                raise OSError
            messages.put_nowait({"type": "http.disconnect"})
            await asyncio.sleep(0.2)

        if scope["type"] != "http":
            await s.app(scope, receive, send)
            return
        messages.put_nowait({"type": "http.request"})
        with suppress(OSError, ClientDisconnect, ExceptionGroup):
            await s.app({**scope, "asgi": {"spec_version": spec}}, messages.get, leave)
        await Response()(scope, receive, send)

    gc.disable()  # The collector must not be what closes it.
    try:
        async with serving(leaving) as client, asyncio.timeout(20):
            await client.get("/")
            assert seen == ["south"]
    finally:
        gc.enable()
