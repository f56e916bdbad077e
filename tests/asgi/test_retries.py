"""A middleware that calls the app again, and handlers that go on after a failure."""

import asyncio
from contextlib import suppress

import psycopg
import pytest
from fastapi import Request, Response
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column
from starlette.background import BackgroundTask

from agensgraph_sqlalchemy import session_on
from tests.asgi.serving import call, run, sell, sold
from tests.driving import ask

pytestmark = pytest.mark.anyio

TENANT = "SELECT current_setting('app.tenant')"


class Base(DeclarativeBase):
    pass


class Seat(Base):
    __tablename__ = "seat"
    number: Mapped[int] = mapped_column(primary_key=True)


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
    "before",
    [sell, add_seat, set_by_hand, lambda conn: run(conn, "SET LOCAL app.tenant = 'north'")],
)
async def test_a_second_try_is_refused_if_it_would_lack_a_middleware_s_work(service, dsn, before):
    s = service()
    add_retry(s, before)

    @s.app.post("/")
    async def route(conn=s.conn):
        await sell(conn, 2)
        return Response(status_code=503)

    async with s.serving() as client:
        with pytest.raises(RuntimeError, match="called the app again"):
            await client.post("/")
    assert sold(dsn) == []


async def test_a_route_that_calls_the_app_with_its_own_scope_is_refused(service, dsn):
    s = service()
    s.app.post("/part")(lambda: None)

    @s.app.post("/")
    async def route(request: Request, conn=s.conn):
        await sell(conn)
        await s.app({**request.scope, "path": "/part"}, request.receive, asyncio.Queue().put)

    async with s.serving() as client:
        with pytest.raises(RuntimeError, match="an ASGI scope of its own"):
            await client.post("/")
    assert sold(dsn) == []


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
    assert (len(calls), sold(dsn)) == (1, [8, 9])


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
