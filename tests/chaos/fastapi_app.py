"""A FastAPI application, with `async def` routes on an async pool or `def` routes on a sync one."""

import asyncio
import inspect
from contextlib import asynccontextmanager
from functools import partial

from anyio import from_thread
from fastapi import Depends, FastAPI, HTTPException, Request, Response, WebSocket
from fastapi.concurrency import run_in_threadpool
from fastapi.requests import HTTPConnection
from fastapi.responses import StreamingResponse
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column
from starlette.background import BackgroundTask

import agensgraph_sqlalchemy as orm
from agensgraph_fastapi import conn_from, pool_lifespan, route_deadline
from agensgraph_pool import Deadline, errors
from agensgraph_starlette import get_conn, get_sync_conn

from .jobs import ChangedMind, Entrance, job
from .ledger import Fault
from .styles import awaits, done, styled
from .tenants import FAIL_AT_COMMIT
from .web import JOB, ConnViews

TRY_AGAIN_LATER, INTERNAL_ERROR = 1013, 1011


class Base(DeclarativeBase):
    pass


class Note(Base):
    __tablename__, __table_args__ = "note", ({"schema": "public"},)
    k: Mapped[int] = mapped_column(primary_key=True)
    tenant: Mapped[int]


class FastAPIJob(ConnViews):
    def __init__(self, *args):
        super().__init__(*args)
        self._loop, self._is_over = asyncio.get_running_loop(), asyncio.Event()
        self._outliving = None

    async def perform(self):
        if self.traits.method == "WEBSOCKET":
            return await self._call_websocket()
        try:
            setback = await self.call_asgi(self.entrance.app)
        finally:
            self._is_over.set()
        if self._outliving:
            await asyncio.wrap_future(self._outliving)
        return setback

    async def _call_websocket(self):
        message = {"type": "websocket.receive", "text": "go on"}
        arriving, sent = iter([{"type": "websocket.connect"}, message, message]), []

        async def receive():
            return next(arriving, {"type": "websocket.disconnect", "code": 1000})

        async def send(message):
            sent.append(message)

        await self.entrance.app(self.asgi_scope("websocket"), receive, send)
        code = sent[-1].get("code")
        if code not in (None, TRY_AGAIN_LATER, INTERNAL_ERROR):
            self.ledger.violate(Fault.UNDOCUMENTED, f"{self.name} was sent {sent}")
        return code and f"WebSocket {code}"

    def stream(self, chunks):
        return StreamingResponse(chunks)

    def redirect(self):
        return HTTPException(303, headers={"Location": "/"})

    def _then(self, run):
        work = styled(self.pool, self.look_and_write_alone)
        return Response(background=BackgroundTask(work, self.renewing(run)))

    async def from_the_loop(self, step, run):
        work = styled(self.pool, step)
        await (work(run) if awaits(self.pool) else run_in_threadpool(work, run))

    async def _write_through(self, session):
        """The last note is left for the request to flush."""
        run, keys = partial(orm.execute_query, session), self.in_transaction(3)
        await self.look(run)
        await self.write(run, keys)
        session.add(Note(k=keys[2], tenant=self.tenant.number))

    @job(2)
    async def write_in_a_session_block(self, begun_session):
        await self._write_through(begun_session)

    @job(1, status=500)
    async def fail_to_commit_a_session_block(self, begun_session):
        await self._write_through(begun_session)
        await done(orm.execute_query(begun_session, FAIL_AT_COMMIT))

    @job(2)
    async def write_in_a_session_that_commits_later(self, committing_session):
        await self._write_through(committing_session)

    @job(2)
    async def write_in_a_block_of_the_pool(self, pools_conn):
        await self.write(pools_conn.execute_query, self.in_transaction())

    @job(1, status=500)
    async def fail_to_commit_a_block_of_the_pool(self, pools_conn):
        await self.write(pools_conn.execute_query, self.in_transaction())
        await done(pools_conn.execute_query(FAIL_AT_COMMIT))

    @job(2)
    async def write_in_a_session_on_conn(self, session_on_conn):
        await self._write_through(session_on_conn)

    @job(2)
    async def work_in_the_background(self, conn):
        await self.write(conn.execute_query, self.in_transaction())
        return self._then(self.random.choice([conn, self.pool]).execute_query)

    @job(2, signs_in=True)
    async def sign_in_and_work_in_the_background(self, conn):
        await self.sign_in(conn.execute_query)
        return self._then(conn.execute_query)

    @job(1)
    async def outlive_the_request(self, request):
        self._outliving = asyncio.run_coroutine_threadsafe(self._work_afterwards(), self._loop)

    async def _work_afterwards(self):
        await self._is_over.wait()
        self.deadline = Deadline(None)
        try:
            await self.from_the_loop(self.expect_refusal, self.pool.execute_query)
            with self.pool.scope(graph=self.graph, settings=self.settings):
                await self.from_the_loop(self.look_and_write_alone, self.pool.execute_query)
        except errors.DeadlineExceeded as error:
            self.ledger.violate(Fault.LEAKED, f"{self.name} still had a deadline: {error!r}")

    @job(1, status=303)
    async def hint_early_and_redirect(self, conn):
        # The message itself, since older releases of Starlette have no send_early_hints().
        hint = {"type": "http.response.early_hint", "links": [b"</site.css>; rel=preload"]}
        await done(self.send(hint) if awaits(self.pool) else from_thread.run(self.send, hint))
        await self.raise_a_redirect(conn)

    @job(1.5, method="WEBSOCKET")
    async def talk_over_a_websocket(self, websocket, conn):
        await websocket.accept()
        async for _ in websocket.iter_text():
            run = self.renewing(self.random.choice([conn, self.pool]).execute_query)
            await self.from_the_loop(self.look_and_write_alone, run)
            await websocket.send_text("done")


class KeepSend:
    """Gives a job the `send` that a route's `Request` has."""

    def __init__(self, app):
        self.app = app

    async def __call__(self, scope, receive, send):
        scope[JOB].send = send
        await self.app(scope, receive, send)


async def _audit(request, error):
    job = request.scope[JOB]
    conn = await (get_conn if awaits(job.pool) else get_sync_conn)(request)
    await job.from_the_loop(job.look_and_write_alone, conn.execute_query)
    return Response(status_code=303)


async def _set_budget(request: HTTPConnection):
    await route_deadline(request.scope[JOB].budget)(request)


def _dependencies(pool):
    """What a view can ask for, by the name of its argument."""
    conn = Depends(conn_from(pool))
    engine = (orm.create_async_engine if awaits(pool) else orm.create_engine)(pool)

    async def get_request(request: Request):
        return request

    async def async_session():
        async with AsyncSession(engine) as session, session.begin():
            yield session

    def sync_session():
        with Session(engine) as session, session.begin():
            yield session

    async def async_committing_session():
        async with AsyncSession(engine) as session:
            yield session
            await session.commit()

    def sync_committing_session():
        with Session(engine) as session:
            yield session
            session.commit()

    async def async_block():
        async with pool.connection() as conn:
            yield conn

    def sync_block():
        with pool.connection() as conn:
            yield conn

    async def session_on_conn(conn=conn):
        return orm.session_on(conn)

    return {
        "conn": conn,
        "request": Depends(get_request),
        "begun_session": Depends(async_session if awaits(pool) else sync_session),
        "committing_session": Depends(
            async_committing_session if awaits(pool) else sync_committing_session
        ),
        "pools_conn": Depends(async_block if awaits(pool) else sync_block),
        "session_on_conn": Depends(session_on_conn),
    }


def _add_route(app, pool, view, dependency):
    async def endpoint(request: Request, given=dependency):
        return await view(request.scope[JOB], given)

    async def websocket_endpoint(websocket: WebSocket, given=dependency):
        await view(websocket.scope[JOB], websocket, given)

    path, method = f"/{view.__name__}", view.traits.method
    if method == "WEBSOCKET":
        app.add_api_websocket_route(path, websocket_endpoint)
    else:
        app.add_api_route(path, styled(pool, endpoint), methods=[method])


class FastAPIEntrance(Entrance):
    def __init__(self, pool, has_cypher):
        super().__init__("FastAPI-async" if awaits(pool) else "FastAPI-def", pool, FastAPIJob)
        self.is_async = True
        lifespan = pool_lifespan(
            pool,
            # With a function, work that outlives a request would have to name a graph.
            graph=(lambda request: request.scope[JOB].graph) if has_cypher else None,
            settings=lambda request: request.scope[JOB].settings,
        )
        self.app = FastAPI(lifespan=lifespan, dependencies=[Depends(_set_budget)])
        self.app.add_middleware(KeepSend)
        self.app.add_exception_handler(ChangedMind, _audit)
        dependencies = _dependencies(pool)
        for view in FastAPIJob.methods():
            *_, needed = inspect.signature(view).parameters
            _add_route(self.app, pool, view, dependencies[needed])

    @asynccontextmanager
    async def serving(self):
        async with self.app.router.lifespan_context(self.app):
            yield
