"""A FastAPI dependency that commits after its `yield` does so before the status line."""

# ruff: noqa: B008
import asyncio
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
from fastapi import BackgroundTasks, Depends, Request
from fastapi.responses import RedirectResponse, StreamingResponse

from agensgraph_fastapi import set_rollback
from agensgraph_pool import AsyncConnectionPool
from tests.asgi.serving import Service, run, sell, sold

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


def in_transaction(s):
    def sync_block(conn=s.conn):
        with conn.transaction():
            yield conn

    async def block(conn=s.conn):
        async with conn.transaction():
            yield conn

    return Depends(sync_block if s.is_sync else block)


@pytest.mark.parametrize("dependency", [borrowing, in_transaction])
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
        if not (autocommit and dependency is borrowing):  # There the statement itself fails.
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
