"""Lets one test drive both kinds of pool, and each way to wire an app."""

import asyncio
import inspect
import socket
from contextlib import asynccontextmanager, nullcontext
from functools import cached_property

import httpx
import uvicorn
from fastapi import Depends, FastAPI
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session
from starlette.concurrency import run_in_threadpool

from agensgraph_fastapi import PoolMiddleware, get_conn, get_sync_conn, pool_lifespan
from agensgraph_pool import ConnectionPool
from agensgraph_sqlalchemy import create_async_engine, create_engine, execute_query
from tests.driving import ask, backends


async def call(method, *args, **kwargs):
    if inspect.iscoroutinefunction(method):
        return await method(*args, **kwargs)
    return await run_in_threadpool(method, *args, **kwargs)


async def run(conn, query, params=None):
    records = (await call(conn.execute_query, query, params)).records
    return records[0][0] if records else None


async def sell(conn, number=1):
    await run(conn, f"INSERT INTO seat VALUES ({number:d})")


def sold(dsn):
    return ask(dsn, "SELECT coalesce(array_agg(number ORDER BY number), '{}') FROM seat")


def sleepers(dsn):
    return backends(dsn, "wait_event = 'PgSleep'")


async def until(condition):
    async with asyncio.timeout(10):
        while not condition():
            await asyncio.sleep(0.01)


@asynccontextmanager
async def lifespan_of(app):
    events, replies = asyncio.Queue(), asyncio.Queue()
    task = asyncio.create_task(app({"type": "lifespan", "state": {}}, events.get, replies.put))
    events.put_nowait({"type": "lifespan.startup"})
    if (await replies.get())["type"] == "lifespan.startup.complete":
        try:
            yield
        finally:
            events.put_nowait({"type": "lifespan.shutdown"})
            assert (await replies.get())["type"] == "lifespan.shutdown.complete"
            await task
    else:
        await task
        raise AssertionError("the startup failed without an exception")


def client_of(app, raises=True):
    transport = httpx.ASGITransport(app, raise_app_exceptions=raises)
    return httpx.AsyncClient(transport=transport, base_url="http://test")


@asynccontextmanager
async def serving(app, raises=True):
    async with lifespan_of(app), client_of(app, raises) as client:
        yield client


@asynccontextmanager
async def on_uvicorn(app):
    """A real server, on this event loop."""
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, lifespan="on"))
    server.capture_signals = nullcontext
    with socket.create_server(("127.0.0.1", 0), backlog=512) as listener:
        task = asyncio.create_task(server.serve([listener]))
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        try:
            await until(lambda: server.started)
            async with httpx.AsyncClient(
                base_url=url, timeout=60, limits=limits, trust_env=False, verify=False
            ) as client:
                yield client
        finally:
            server.should_exit = True
            await task


class Visit:
    """One request, from a client that the test moves by hand."""

    def __init__(self, app, method, path="/", body=b"", **more):
        scope = {"type": "http", "method": method, "path": path, "query_string": b"", "headers": []}
        self.inbox, self.sent = asyncio.Queue(), []
        self.inbox.put_nowait({"type": "http.request", "body": body})
        self.task = asyncio.create_task(app(scope | more, self.inbox.get, self._send))

    async def _send(self, message):
        self.sent.append(message)

    def leave(self):
        self.inbox.put_nowait({"type": "http.disconnect"})


class Service:
    def __init__(self, pool_class, conninfo, wiring="lifespan", deadline=20, **options):
        settings = {name: options.pop(name, None) for name in ("graph", "settings")}
        settings["deadline"] = deadline
        self.pool = pool_class(conninfo, **{"min_size": 1, "max_size": 1} | options)
        self.get_conn = get_sync_conn if isinstance(self.pool, ConnectionPool) else get_conn
        self.conn = Depends(self.get_conn)
        lifespan = pool_lifespan(self.pool, **settings) if wiring == "lifespan" else None
        self.asgi = self.app = FastAPI(lifespan=lifespan)
        if wiring == "added":
            self.app.add_middleware(PoolMiddleware, pool=self.pool, **settings)
        elif wiring == "wrapped":
            self.asgi = PoolMiddleware(self.app, pool=self.pool, **settings)

    def serving(self, raises=True):
        return serving(self.asgi, raises)

    def on_uvicorn(self):
        return on_uvicorn(self.asgi)

    @property
    def is_sync(self):
        return isinstance(self.pool, ConnectionPool)

    @cached_property
    def engine(self):
        return (create_engine if self.is_sync else create_async_engine)(self.pool)

    async def ask_session(self, query):
        """The first value of a query, through a session of its own on the pool's engine."""

        def ask_sync():
            with Session(self.engine) as session:
                return execute_query(session, query)

        if self.is_sync:
            return (await call(ask_sync)).records[0][0]
        async with AsyncSession(self.engine) as session:
            return (await execute_query(session, query)).records[0][0]

    @property
    def lent(self):
        return self.pool.connections_lent

    @asynccontextmanager
    async def exhausted(self):
        conn = await call(self.pool.getconn)
        try:
            yield
        finally:
            await call(self.pool.putconn, conn)
