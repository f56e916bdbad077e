"""A FastAPI dependency that commits after its `yield` does so before the status line."""

# ruff: noqa: B008
import asyncio
from contextlib import nullcontext
from contextvars import Context
from types import SimpleNamespace

import psycopg
import pytest
from fastapi import BackgroundTasks, Depends, Request, Response
from fastapi.responses import RedirectResponse, StreamingResponse

from agensgraph_fastapi import set_rollback
from agensgraph_pool import AsyncConnectionPool, ConnectionPool, errors
from tests.asgi.serving import Service, Visit, call, lifespan_of, run, sell, sold

pytestmark = pytest.mark.anyio

TENANT = "SELECT current_setting('app.tenant', true)"


def borrowing(s, wrap=lambda conn: conn, scope=nullcontext):
    def sync_block():
        with scope(), s.pool.connection() as conn:
            yield wrap(conn)

    async def block():
        with scope():
            async with s.pool.connection() as conn:
                yield wrap(conn)

    return Depends(sync_block if s.is_sync else block)


def putting_back(s):
    async def by_hand():
        conn = await call(s.pool.getconn)
        try:
            yield conn
            await call(conn.commit)
        finally:
            await call(s.pool.putconn, conn)

    return Depends(by_hand)


def in_transaction(s):
    def sync_block(conn=s.conn):
        with conn.transaction():
            yield conn

    async def block(conn=s.conn):
        async with conn.transaction():
            yield conn

    return Depends(sync_block if s.is_sync else block)


@pytest.mark.parametrize("dependency", [borrowing, putting_back, in_transaction])
@pytest.mark.parametrize("autocommit", [False, True])
async def test_a_failed_commit_is_no_success_and_a_failed_task_undoes_nothing(
    service, dsn, dependency, autocommit
):
    s = service(kwargs={"autocommit": autocommit})
    s.app.add_exception_handler(Exception, lambda *_: RedirectResponse("/"))

    async def later(conn):
        await sell(conn, 2)
        raise KeyError

    @s.app.post("/")
    async def route(tasks: BackgroundTasks, conn=dependency(s)):
        await sell(conn, 1)
        tasks.add_task(later, conn)

    async with s.serving(raises=False) as client:
        assert ((await client.post("/")).status_code, sold(dsn)) == (200, [1, 2])
        if not (autocommit and dependency is not in_transaction):  # Or the INSERT fails.
            assert (await client.post("/")).status_code == 500
        assert s.lent == 0


async def test_a_connection_inside_another_object_is_committed_in_time(service, dsn):
    s = service()

    @s.app.post("/")
    async def route(seats=borrowing(s, lambda conn: SimpleNamespace(conn=conn))):
        await sell(seats.conn)

    async with s.serving() as client:
        assert [(await client.post("/")).status_code for _ in range(2)] == [200, 500]


async def test_the_stream_keeps_other_dependencies_and_the_tenant(service, dsn):
    s = service(max_size=2)

    async def open_file():
        file = SimpleNamespace(state="open")
        yield file
        file.state = "closed"

    as_north = borrowing(s, scope=lambda: s.pool.scope(settings={"app.tenant": "north"}))

    @s.app.post("/")
    async def route(
        first=Depends(open_file), conn=as_north, last=Depends(open_file, use_cache=False)
    ):
        async def body():
            seen = [await run(conn, TENANT), await run(s.pool, TENANT), first.state, last.state]
            yield f"{' '.join(seen)} {sold(dsn)}"

        await sell(conn)
        return StreamingResponse(body())

    async with s.serving() as client:
        assert (await client.post("/")).text == "north north open open [1]"


@pytest.mark.parametrize("dependency", [borrowing, in_transaction])
async def test_set_rollback_reaches_a_dependency_s_work(service, dsn, dependency):
    s = service()

    @s.app.post("/")
    async def route(request: Request, conn=dependency(s)):
        await sell(conn)
        set_rollback(request)

    async with s.serving() as client:
        assert ((await client.post("/")).status_code, sold(dsn)) == (200, [])


async def test_the_half_done_work_of_another_task_is_left_alone(dsn):
    s, began, states = Service(AsyncConnectionPool, dsn), asyncio.Event(), []

    async def job():
        async with s.pool.connection() as conn:
            await sell(conn)
            began.set()
            await asyncio.Future()

    async def watched():
        yield
        states.append("exited")

    @s.app.post("/", dependencies=[Depends(watched)])
    async def route(tasks: BackgroundTasks):
        task = asyncio.create_task(job())
        await began.wait()
        tasks.add_task(states.append, "answered")
        tasks.add_task(asyncio.get_running_loop().call_soon_threadsafe, task.cancel)

    async with s.serving() as client:
        await client.post("/")
    assert (states, sold(dsn)) == (["answered", "exited"], [])


# A dependency or a middleware that gives the tenant.


def north(s):
    return s.pool.scope(settings={"app.tenant": "north"})


def as_north(s, **options):
    async def tenant():
        with north(s):
            yield

    return Depends(tenant, **options)


@pytest.mark.parametrize("giver", ["dependency", "function's dependency", "middleware"])
async def test_a_scope_round_the_route_lasts_for_its_stream_and_tasks(service, giver):
    s, seen = service(max_size=2), []

    async def middleware(request, call_next):
        with north(s):
            return await call_next(request)

    async def look():
        await asyncio.sleep(0.02)
        seen.append(await run(s.pool, TENANT))

    if giver == "middleware":
        s.app.middleware("http")(middleware)
    lifetime = "request" if giver == "dependency" else "function"

    @s.app.post("/", dependencies=[] if giver == "middleware" else [as_north(s, scope=lifetime)])
    async def route(tasks: BackgroundTasks):
        async def body():
            yield "a"
            await look()

        tasks.add_task(look)
        return StreamingResponse(body())

    async with s.serving() as client:
        await client.post("/")
    assert seen == ["north", "north"]


async def test_once_a_dependency_gives_tenants_a_plain_thread_must_name_one(dsn):
    s = Service(ConnectionPool, dsn)

    @s.app.post("/", dependencies=[as_north(s)])
    async def route():
        await asyncio.to_thread(Context().run, s.pool.execute_query, TENANT)

    async with s.serving() as client:
        with pytest.raises(errors.TenantError, match="outside any request"):
            await client.post("/")


async def test_a_handler_never_runs_without_the_failed_route_s_tenant(service):
    s, seen = service(max_size=2), []

    @s.app.exception_handler(KeyError)
    async def handler(request, error):
        with pytest.raises(errors.TenantError, match="get_conn"):
            await run(s.pool, TENANT)
        seen.append(await run(await s.get_conn(request), TENANT))
        with s.pool.scope(inherit=False):
            seen.append(await run(s.pool, TENANT) or None)
        return Response(status_code=409)

    @s.app.post("/", dependencies=[as_north(s)])
    async def route():
        raise KeyError

    async with s.serving() as client:
        assert (await client.post("/")).status_code == 409
    assert seen == ["north", None]


@pytest.mark.parametrize("yields_inside", [True, False])
async def test_conn_gains_a_dependency_s_tenant_only_if_it_yields_in_it(service, yields_inside):
    s = service()

    async def tenant(conn=s.conn):
        with north(s):
            assert await run(conn, TENANT) == "north"
            if yields_inside:
                yield conn
                return
        yield conn

    @s.app.post("/")
    async def route(conn=Depends(tenant)):
        return await run(conn, TENANT)

    async with s.serving() as client:
        with nullcontext() if yields_inside else pytest.raises(errors.TenantError, match="ended"):
            assert (await client.post("/")).json() == "north"


# A middleware that commits after the response.


@pytest.mark.parametrize("inner", [False, True])
@pytest.mark.parametrize("kind", [Response, StreamingResponse])
async def test_no_whole_success_hides_a_middleware_s_failed_commit(dsn, inner, kind):
    s = Service(AsyncConnectionPool, dsn)

    def borrowing(app):
        async def serve(scope, receive, send):
            async with s.pool.connection() if scope["type"] == "http" else nullcontext() as conn:
                await app(scope | {"db": conn}, receive, send)

        return serve

    if inner:
        s.app.middleware("http")(lambda request, call_next: call_next(request))
    s.app.add_middleware(borrowing)

    @s.app.post("/")
    async def route(request: Request):
        await sell(request["db"])
        return kind("sold")

    async with lifespan_of(s.app):
        await (first := Visit(s.app, "POST")).task
        with pytest.raises(psycopg.IntegrityError):
            await (second := Visit(s.app, "POST")).task
    assert (first.sent[0]["status"], first.sent[-1].get("more_body", False)) == (200, False)
    assert all(message.get("more_body") for message in second.sent[1:])
    assert sold(dsn) == [1]
