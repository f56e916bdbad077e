"""SQLAlchemy's sessions in a FastAPI request, beyond what tests/contract asks of every adapter."""

# ruff: noqa: B008
import asyncio
import threading
from contextlib import nullcontext, suppress

import pytest
from fastapi import BackgroundTasks, Depends, HTTPException, Request, Response
from fastapi.responses import StreamingResponse
from sqlalchemy import event, exc, func, insert, select, text
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

from agensgraph_fastapi import Conn, SyncConn, set_rollback
from agensgraph_pool import AsyncConnectionPool, ConnectionPool
from agensgraph_pool.testing import Proxy
from agensgraph_sqlalchemy import session_on
from agensgraph_starlette import set_deadline
from tests.asgi.serving import Service, call, sell, sold, until
from tests.chaos.styles import within
from tests.driving import ask

pytestmark = pytest.mark.anyio


class Base(DeclarativeBase):
    pass


class Seat(Base):
    __tablename__ = "seat"
    number: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)


def in_begin(s):
    def sync_session():
        with Session(s.engine) as session, session.begin():
            yield session

    async def async_session():
        async with AsyncSession(s.engine) as session, session.begin():
            yield session

    return Depends(sync_session if s.is_sync else async_session)


def on_conn(s):
    async def session(conn=s.conn):
        return session_on(conn)

    return Depends(session)


def on_conn_in_begin(s):
    def sync_session(conn: SyncConn):
        with session_on(conn) as session, session.begin():
            yield session

    async def async_session(conn: Conn):
        async with session_on(conn) as session, session.begin():
            yield session

    return Depends(sync_session if s.is_sync else async_session)


def on_conn_and_closed(s):
    async def session(conn=s.conn):
        try:
            yield (session := session_on(conn))
        finally:
            await call(session.close)

    return Depends(session, scope="function")


def behind_middleware(s, dependency=in_begin):
    s.app.middleware("http")(lambda request, call_next: call_next(request))
    return dependency(s)


def on_conn_behind_middleware(s):
    return behind_middleware(s, on_conn_in_begin)


def then_commits(s):
    def sync_session():
        with Session(s.engine) as session:
            yield session
            session.commit()

    async def async_session():
        async with AsyncSession(s.engine) as session:
            yield session
            await session.commit()

    return Depends(sync_session if s.is_sync else async_session)


def core_block(s):
    def sync_connection():
        with s.engine.begin() as connection:
            yield connection

    async def async_connection():
        async with s.engine.begin() as connection:
            yield connection

    return Depends(sync_connection if s.is_sync else async_connection)


WHO = text("SELECT current_user || ' ' || current_setting('app.tenant')")


async def sign_in_and_sell(target):
    await call(target.execute, text("SET LOCAL app.tenant = 'north'"))
    await call(target.execute, insert(Seat).values(number=1))
    await call(target.execute, text("SET LOCAL ROLE pg_write_all_data"))


# A write is stored before a success.


@pytest.mark.parametrize(
    "dependency",
    [behind_middleware, on_conn_in_begin, on_conn_and_closed, on_conn_behind_middleware],
)
async def test_a_session_is_stored_before_a_success_and_never_without_one(service, dsn, dependency):
    s, at_status = service(), []

    @s.app.post("/{number}")
    async def route(number: int, then: str = "", session=dependency(s)):
        session.add(Seat(number=number))
        if then == "raise":
            raise HTTPException(303)

    async def outside(scope, receive, send):
        async def spy(message):
            if message["type"] == "http.response.start":
                at_status.append((message["status"], sold(dsn)))
            await send(message)

        await s.app(scope, receive, spy)

    s.asgi = outside
    async with s.on_uvicorn() as client:
        for path in ("/1", "/1", f"/{2**40}", "/2?then=raise", "/3"):
            await client.post(path)
        await until(lambda: not s.lent)
    assert at_status == [(200, [1]), (500, [1]), (500, [1]), (303, [1]), (200, [1, 3])]


async def test_a_session_on_a_dependency_s_connection_is_stored_before_the_status(service, dsn):
    s = service()

    async def session(connection=core_block(s)):
        session = (Session if s.is_sync else AsyncSession)(connection)
        yield session
        await call(session.commit)

    @s.app.post("/")
    async def route(session=Depends(session)):
        session.add(Seat(number=1))

    async with s.serving() as client:
        assert [(await client.post("/")).status_code for _ in range(2)] == [200, 500]
        assert (sold(dsn), s.lent) == ([1], 0)


@pytest.mark.parametrize("dependency", [then_commits, core_block])
async def test_a_write_that_a_function_made_is_stored_before_the_status(service, dsn, dependency):
    s = service()
    ask(dsn, "CREATE FUNCTION sell() RETURNS void AS 'INSERT INTO seat VALUES (1)' LANGUAGE sql")

    @s.app.post("/")
    async def route(target=dependency(s)):
        await call(target.execute, select(func.sell()))

    async with s.serving() as client:
        assert [(await client.post("/")).status_code for _ in range(2)] == [200, 500]


async def test_sqlmodel_s_sessions_share_the_request_s_transaction(service, dsn):
    sqlmodel = pytest.importorskip("sqlmodel")
    from sqlalchemy.orm import registry
    from sqlmodel.ext.asyncio.session import AsyncSession

    class Model(sqlmodel.SQLModel, registry=registry()):
        pass

    class Seat(Model, table=True):
        number: int = sqlmodel.Field(primary_key=True)

    s = service()

    @s.app.post("/")
    async def route(conn=s.conn):
        session = session_on(conn, sqlmodel.Session if s.is_sync else AsyncSession)
        await sell(conn, 1)
        seats = (await call(session.exec, sqlmodel.select(Seat))).all()
        session.add(Seat(number=2))
        return seats

    async with s.serving() as client:
        assert ((await client.post("/")).json(), sold(dsn)) == ([{"number": 1}], [1, 2])


async def test_half_of_a_job_s_block_is_never_committed(service, dsn):
    s, jobs, halfway, go_on = service(), [], threading.Event(), threading.Event()

    def sync_job():
        with suppress(KeyError), Session(s.engine) as session, session.begin():
            session.execute(insert(Seat).values(number=1))
            halfway.set()
            go_on.wait(10)
            raise KeyError

    async def async_job():
        with suppress(KeyError):
            async with AsyncSession(s.engine) as session, session.begin():
                await session.execute(insert(Seat).values(number=1))
                halfway.set()
                await until(go_on.is_set)
                raise KeyError

    @s.app.post("/")
    async def route():
        jobs.append(asyncio.create_task(call(sync_job if s.is_sync else async_job)))
        await until(halfway.is_set)

    async with s.serving() as client:
        assert (await client.post("/")).status_code == 200
        go_on.set()
        await jobs[0]
    assert sold(dsn) == []


# A failure or a rollback.


async def test_a_before_commit_listener_can_still_refuse_the_success(service, dsn):
    s = service()

    @s.app.post("/")
    async def route(session=in_begin(s)):
        event.listen(getattr(session, "sync_session", session), "before_commit", lambda _: 1 / 0)
        session.add(Seat(number=1))

    async with s.serving() as client:
        assert ((await client.post("/")).status_code, sold(dsn)) == (500, [])


@pytest.mark.parametrize("number", [1, 2**40], ids=["the commit", "its flush"])
@pytest.mark.parametrize("way", ["commit", "flush", "begin", "connection"])
async def test_a_failure_that_a_dependency_swallows_is_no_success(service, dsn, way, number):
    s = service()
    ask(dsn, "INSERT INTO seat VALUES (1)")

    async def dependency():
        session = (Session if s.is_sync else AsyncSession)(s.engine)
        with suppress(exc.DBAPIError):
            async with within(s.engine.begin() if way == "connection" else session) as target:
                async with within(session.begin() if way == "begin" else nullcontext()):
                    yield target
                    if way == "flush":
                        await call(session.flush)
                    if way in ("commit", "flush"):
                        await call(session.commit)

    @s.app.post("/")
    async def route(target=Depends(dependency)):
        if way == "connection":
            await call(target.execute, insert(Seat).values(number=1))
        else:
            target.add(Seat(number=number))

    async with s.serving() as client:
        assert ((await client.post("/")).status_code, sold(dsn), s.lent) == (500, [1], 0)


@pytest.mark.parametrize("number", [1, 2**40], ids=["the commit", "its flush"])
async def test_a_route_answers_for_a_failure_that_it_caught(service, dsn, number):
    s = service()
    ask(dsn, "INSERT INTO seat VALUES (1)")

    async def dependency():
        async with within((Session if s.is_sync else AsyncSession)(s.engine)) as session:
            yield session

    @s.app.post("/")
    async def route(session=Depends(dependency)):
        session.add(Seat(number=number))
        with suppress(exc.DBAPIError):
            await call(session.commit)
        return Response(status_code=409)

    async with s.serving() as client:
        assert ((await client.post("/")).status_code, s.lent) == (409, 0)


@pytest.mark.parametrize("dependency", [in_begin, on_conn])
async def test_a_deadline_spent_just_before_the_commit_answers_504(service, dsn, dependency):
    with Proxy(dsn) as proxy:
        s = service(proxy.dsn)

        @s.app.post("/")
        async def route(request: Request, session=dependency(s)):
            await call(session.execute, text("SET LOCAL app.tenant = 'north'"))
            await call(session.execute, insert(Seat).values(number=1))
            proxy.silence()
            set_deadline(request, 0.001)

        async with s.serving() as client:
            answer = await client.post("/")
            proxy.resume()
    assert (answer.status_code, sold(dsn)) == (504, [])


@pytest.mark.filterwarnings("ignore:Session's state has been changed")
@pytest.mark.parametrize("dependency", [in_begin, on_conn])
async def test_a_failed_flush_puts_no_query_or_value_in_the_log(service, caplog, dependency):
    s = service()

    @s.app.post("/")
    async def route(session=dependency(s)):
        session.add(Seat(number="private"))
        with suppress(exc.DataError):
            await call(session.flush)
        if dependency is on_conn:
            session.add(Seat(number=1))

    async with s.serving() as client:
        assert (await client.post("/")).status_code == 500
    assert "POST / answered 500: PendingRollbackError" in caplog.text
    assert "private" not in caplog.text and "INSERT" not in caplog.text


@pytest.mark.parametrize("dependency", [in_begin, on_conn_in_begin])
async def test_set_rollback_reaches_a_session(service, dsn, dependency):
    s = service()

    @s.app.post("/")
    async def route(request: Request, session=dependency(s)):
        await call(session.execute, insert(Seat).values(number=1))
        session.add(Seat(number=2))
        set_rollback(request)

    async with s.serving() as client:
        assert ((await client.post("/")).status_code, sold(dsn)) == (200, [])


async def test_what_is_pending_at_a_returned_error_is_never_stored(dsn):
    s = Service(AsyncConnectionPool, dsn)

    async def session(conn: Conn):
        async with session_on(conn) as session:
            yield session

    @s.app.post("/")
    async def route(session=Depends(session)):
        session.add(Seat(number=1))
        return Response(status_code=400)

    async with s.serving() as client:
        assert ((await client.post("/")).status_code, sold(dsn)) == (400, [])


async def test_an_add_that_another_task_s_block_could_undo_is_refused(dsn):
    s, entered, added = Service(AsyncConnectionPool, dsn), asyncio.Event(), asyncio.Event()

    @s.app.post("/")
    async def route(conn: Conn):
        async def roll_back():
            async with conn.transaction(force_rollback=True):
                entered.set()
                await added.wait()

        (session := session_on(conn)).add(Seat(number=1))
        task = asyncio.create_task(roll_back())
        await entered.wait()
        with pytest.raises(exc.InvalidRequestError, match="another task"):
            session.add(Seat(number=2))
        added.set()
        await task

    async with s.serving() as client:
        assert (await client.post("/")).status_code == 200
    assert sold(dsn) == [1]


# Streams and background tasks.


@pytest.mark.parametrize("dependency", [in_begin, then_commits])
async def test_a_stream_has_the_route_s_objects_and_holds_no_connection(service, dsn, dependency):
    s = service()

    @s.app.post("/")
    async def route(session=dependency(s)):
        async def body():
            yield f"{seat.number} {seat in session} {s.lent}"
            seat.number = 2

        session.add(seat := Seat(number=1))
        return StreamingResponse(body())

    async with s.serving() as client:
        assert (await client.post("/")).text == "1 True 0"
    assert sold(dsn) == [2]


async def test_a_block_that_only_read_keeps_its_cursor_and_renews_its_budget(dsn):
    s = Service(AsyncConnectionPool, dsn, deadline=0.5)

    @s.app.get("/")
    async def route(session=in_begin(s)):
        query = select(func.generate_series(1, 4)).execution_options(yield_per=1)
        numbers = await session.stream_scalars(query)

        async def body():
            async for number in numbers:
                await asyncio.sleep(0.2)
                yield str(number)

        return StreamingResponse(body())

    async with s.serving() as client:
        assert (await client.get("/")).text == "1234"


async def test_a_session_on_conn_serves_a_stream_and_a_task(dsn):
    s = Service(AsyncConnectionPool, dsn, settings={"app.tenant": "north"})

    async def later(session):
        session.add(Seat(number=2))
        await session.commit()

    @s.app.post("/")
    async def route(tasks: BackgroundTasks, session=on_conn(s)):
        async def body():
            yield await session.scalar(select(func.current_setting("app.tenant")))
            yield str(s.lent)
            async with session.begin():
                async for seat in await session.stream_scalars(select(Seat)):
                    yield str(seat.number)

        session.add(Seat(number=1))
        tasks.add_task(later, session)
        return StreamingResponse(body())

    async with s.serving() as client:
        assert (await client.post("/")).text == "north01"
    assert sold(dsn) == [1, 2]


async def test_a_task_can_commit_what_its_dependency_does_not(dsn):
    s = Service(AsyncConnectionPool, dsn)

    async def session():
        async with AsyncSession(s.engine) as session:
            yield session

    @s.app.post("/")
    async def route(tasks: BackgroundTasks, session=Depends(session)):
        await session.execute(insert(Seat).values(number=1))
        session.add(Seat(number=2))
        tasks.add_task(session.commit)

    async with s.serving() as client:
        assert ((await client.post("/")).status_code, sold(dsn), s.lent) == (200, [1, 2], 0)


async def test_what_a_task_has_closed_is_not_committed(service, dsn):
    s = service()

    async def task(session):
        await call(session.execute, insert(Seat).values(number=2))
        await call(session.close)

    @s.app.post("/")
    async def route(tasks: BackgroundTasks, session=then_commits(s)):
        session.add(Seat(number=1))
        tasks.add_task(task, session)

    async with s.serving() as client:
        assert ((await client.post("/")).status_code, sold(dsn)) == (200, [1])


# The tenant.


async def test_a_session_takes_the_tenant_that_signing_in_on_it_finds(service, graph):
    async def settings(request):
        return {"role": "pg_monitor"} if request.state.signed_in else None

    s = service(settings=settings, graph=lambda request: graph if request.state.signed_in else None)
    session = in_begin(s)
    who = select(func.current_user(), func.nullif(func.current_setting("graph_path", True), ""))

    async def arrive(request: Request):
        request.state.signed_in = False

    async def sign_in(request: Request, session=session):
        assert (await call(session.execute, who)).one() == ("postgres", None)
        request.state.signed_in = True

    @s.app.get("/", dependencies=[Depends(arrive), Depends(sign_in)])
    async def route(session=session):
        return tuple((await call(session.execute, who)).one())

    async with s.serving() as client:
        assert (await client.get("/")).json() == ["pg_monitor", graph]


@pytest.mark.parametrize("dependency", [in_begin, then_commits, core_block])
async def test_a_stream_and_a_task_keep_the_role_and_local_settings(service, dsn, dependency):
    s = service()

    @s.app.post("/")
    async def route(tasks: BackgroundTasks, target=dependency(s)):
        async def body():
            yield str(sold(dsn))
            for _ in range(2):
                yield f" {await call(target.scalar, WHO)}"
                await call(target.commit)

        await sign_in_and_sell(target)
        tasks.add_task(call, target.execute, insert(Seat).values(number=2))
        return StreamingResponse(body())

    async with s.serving() as client:
        assert (await client.post("/")).text == "[1]" + " pg_write_all_data north" * 2
        assert (sold(dsn), s.lent) == ([1, 2], 0)


async def test_the_role_outlasts_set_rollback(service, dsn):
    s = service()

    @s.app.post("/")
    async def route(request: Request, session=then_commits(s)):
        async def body():
            yield await call(session.scalar, WHO)

        await sign_in_and_sell(session)
        set_rollback(request)
        return StreamingResponse(body())

    async with s.serving() as client:
        assert ((await client.post("/")).text, sold(dsn)) == ("pg_write_all_data north", [])


@pytest.mark.filterwarnings("ignore:transaction already deassociated")
@pytest.mark.parametrize("why", ["another tenant", "an unreadable name"])
async def test_a_task_is_refused_where_the_role_cannot_be_kept(service, dsn, why):
    s, refused = service(), []

    async def task(session):
        with s.pool.scope(settings={"app.tenant": "south"} if why == "another tenant" else None):
            with pytest.raises(exc.InvalidRequestError, match="cannot be kept"):
                await call(session.scalar, WHO)
        refused.append(await call(session.rollback))

    @s.app.post("/")
    async def route(tasks: BackgroundTasks, session=then_commits(s)):
        await sign_in_and_sell(session)
        if why == "an unreadable name":
            await call(session.execute, text("SELECT set_config('a.' || 'b', 'c', true)"))
        tasks.add_task(task, session)

    async with s.serving() as client:
        assert ((await client.post("/")).status_code, sold(dsn), refused) == (200, [1], [None])


# Round trips and threads.


@pytest.mark.parametrize("dependency", [in_begin, on_conn])
async def test_a_session_that_reads_is_one_round_trip(service, dsn, dependency):
    with Proxy(dsn) as proxy:
        s = service(proxy.dsn)

        @s.app.get("/")
        async def route(session=dependency(s)):
            return await call(session.scalar, select(Seat.number))

        async with s.serving() as client:
            for _ in range(8):
                await client.get("/")
            proxy.delay, before = 0.01, proxy.round_trips
            for _ in range(10):
                assert (await client.get("/")).status_code == 200
            assert proxy.round_trips - before <= 12


async def test_100_def_routes_with_a_session_on_a_pool_of_4_all_succeed(dsn):
    s = Service(ConnectionPool, dsn, deadline=60, min_size=4, max_size=4)

    def session(conn: SyncConn):
        with session_on(conn) as session:
            yield session

    @s.app.post("/{number}")
    def route(number: int, session=Depends(session)):
        session.execute(select(func.pg_sleep(0.005)))
        session.add(Seat(number=number))

    async with s.on_uvicorn() as client:
        answers = await asyncio.gather(*(client.post(f"/{number}") for number in range(100)))
    assert {answer.status_code for answer in answers} == {200}
    assert sold(dsn) == list(range(100))


async def test_16_def_routes_that_hold_conn_and_open_a_session_lose_one_at_once(dsn):
    async def settings(request):
        return {"app.tenant": "north"}

    s = Service(ConnectionPool, dsn, deadline=30, min_size=16, max_size=16, settings=settings)
    engine, all_hold = s.engine, threading.Barrier(16)

    @s.app.get("/")
    def route(conn: SyncConn):
        all_hold.wait(15)
        with Session(engine) as session:
            return session.scalar(text("SHOW app.tenant"))

    async with s.on_uvicorn() as client, asyncio.timeout(15):
        answers = await asyncio.gather(*(client.get("/") for _ in range(16)))
    assert sorted(answer.status_code for answer in answers) == [200] * 15 + [503]
    assert [answer.json() for answer in answers if answer.is_success] == ["north"] * 15
