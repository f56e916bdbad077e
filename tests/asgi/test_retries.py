"""A middleware that calls the app again, and handlers that go on after a failure."""

import asyncio
from contextlib import suppress

import psycopg
import pytest
from fastapi import Request, Response
from starlette.background import BackgroundTask

from agensgraph_sqlalchemy import session_on
from tests.asgi.serving import call, run, sell, sold
from tests.asgi.test_sessions import Seat
from tests.driving import ask

pytestmark = pytest.mark.anyio

TENANT = "SELECT current_setting('app.tenant')"


def add_retry(s, before=None):
    """`before` is what a middleware does with the request's connection ahead of the first try."""

    def retrying(app):
        async def discard(message):
            pass

        async def retry(scope, receive, send):
            if scope["type"] == "http":
                if before:
                    await before(await s.get_conn(Request(scope)))
                with suppress(KeyError):
                    await app(scope, receive, discard)
            await app(scope, receive, send)

        return retry

    s.app.add_middleware(retrying)


async def set_by_hand(conn):
    conn.settings = {"app.tenant": "south"}


async def add_seat(conn):
    session_on(conn).add(Seat(number=7))


async def set_for_good(conn):
    await run(conn, "SET app.tenant = 'south'")
    await call(conn.commit)


@pytest.mark.parametrize("before", [None, lambda conn: run(conn, "SELECT 1")], ids=["own", "held"])
@pytest.mark.parametrize(
    "mishap",
    [
        lambda conn: run(conn, "SET LOCAL app.tenant = 'south'"),
        set_for_good,
        set_by_hand,
        add_seat,
        lambda conn: call(conn.detach),
        lambda conn: run(conn, "SELECT pg_terminate_backend(pg_backend_pid())"),
    ],
    ids=["local", "committed", "by hand", "session", "detached", "lost"],
)
async def test_a_second_try_starts_as_the_first_did(service, dsn, before, mishap):
    s, seen = service(settings={"app.tenant": "north"}), []
    add_retry(s, before)

    @s.app.post("/")
    async def route(conn=s.conn):
        seen.append((await run(conn, TENANT), conn.autocommit))
        if len(seen) == 1:
            await mishap(conn)
            raise KeyError
        await sell(conn, 2)

    async with s.serving() as client:
        assert (await client.post("/")).status_code == 200
        assert s.lent == 0
    assert (seen, sold(dsn)) == ([("north", False)] * 2, [2])


@pytest.mark.parametrize(
    "before", [sell, add_seat, lambda conn: run(conn, "SET LOCAL app.tenant = 'north'")]
)
async def test_a_second_try_is_refused_if_it_would_lack_a_middleware_s_work(service, dsn, before):
    s = service()
    add_retry(s, before)

    @s.app.post("/")
    async def route(conn=s.conn):
        await sell(conn, 2)
        return Response(status_code=503)

    async with s.serving() as client:
        with pytest.raises(RuntimeError, match="Commit such a write first"):
            await client.post("/")
    assert sold(dsn) == []


async def test_a_second_try_keeps_what_a_middleware_committed_and_chose(service, dsn):
    s, seen = service(), []

    async def before(conn):
        await sell(conn, 1)
        await call(conn.commit)
        await set_by_hand(conn)

    add_retry(s, before)

    @s.app.post("/")
    async def route(conn=s.conn):
        seen.append(await run(conn, TENANT))
        await sell(conn, 1 + len(seen))
        return Response(status_code=503 if len(seen) == 1 else 200)

    async with s.serving() as client:
        assert (await client.post("/")).status_code == 200
    assert (seen, sold(dsn)) == (["south"] * 2, [1, 3])


@pytest.mark.parametrize("wiring", ["lifespan", "wrapped"])
@pytest.mark.parametrize("kind", [psycopg.IntegrityError, Exception])
@pytest.mark.parametrize("fails_at", ["route", "commit"])
async def test_a_handler_runs_once_and_its_task_s_write_is_stored(
    service, dsn, wiring, kind, fails_at
):
    s, calls = service(wiring=wiring), []

    async def handler(request, error):
        calls.append(error)
        await sell(conn := await s.get_conn(request), 8)
        return Response(status_code=409, background=BackgroundTask(sell, conn, 9))

    s.app.add_exception_handler(kind, handler)

    @s.app.post("/")
    async def route(conn=s.conn):
        await run(conn, "INSERT INTO seat VALUES (1), (1)")
        if fails_at == "route":
            await run(conn, "SET CONSTRAINTS ALL IMMEDIATE")

    async with s.serving(raises=False) as client:
        assert (await client.post("/")).status_code == 409
    assert (len(calls), sold(dsn)) == (1, [9])


@pytest.mark.parametrize(
    "then", [lambda conn: sell(conn, 2), lambda conn: asyncio.sleep(0), lambda conn: {}[0]]
)
async def test_the_handler_of_a_lost_connection_gets_another(service, dsn, then):
    s = service(settings={"app.tenant": "north"})

    async def handler(request, _):
        await sell(conn := await s.get_conn(request), 9)
        await call(conn.commit)
        return Response(await run(conn, TENANT), 503)

    s.app.add_exception_handler(psycopg.OperationalError, handler)
    s.app.add_exception_handler(KeyError, handler)

    @s.app.post("/")
    async def route(conn=s.conn):
        await sell(conn, 1)
        ask(dsn, f"SELECT pg_terminate_backend({conn.info.backend_pid}, 5000)")
        await then(conn)

    async with s.serving() as client:
        assert (await client.post("/")).text == "north"
    assert sold(dsn) == [9]


@pytest.mark.parametrize("action", ["commit", "detach", "rollback", "add"])
async def test_a_failed_route_s_task_cannot_end_or_join_the_handler_s_work(service, dsn, action):
    s, handling, tasks = service(), asyncio.Event(), []

    async def handler(request, _):
        await sell(conn := await s.get_conn(request), 9)
        handling.set()
        [outcome] = await asyncio.gather(*tasks, return_exceptions=True)
        stored_early = sold(dsn)
        await call(conn.commit)
        return Response(f"{type(outcome).__name__} {stored_early}", 502)

    s.app.add_exception_handler(KeyError, handler)

    @s.app.post("/")
    async def route(conn=s.conn):
        session = session_on(conn)

        async def left_behind():
            await handling.wait()
            session.add(Seat(number=3)) if action == "add" else await call(getattr(conn, action))

        tasks.append(asyncio.create_task(left_behind()))
        await sell(conn, 1)
        raise KeyError

    async with s.serving() as client:
        outcome = "NoneType" if action == "rollback" else "ReleasedConnection"
        assert (await client.post("/")).text == f"{outcome} []"
    assert sold(dsn) == [9]
