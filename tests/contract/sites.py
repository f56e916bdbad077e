"""An application whose one route runs what a scenario gives it, and a client for it.

The event loop runs in the main thread, as under uvicorn, and only while a test waits for it.
"""

import asyncio
import inspect
import threading
from concurrent.futures import Future
from contextlib import asynccontextmanager
from contextvars import Context, copy_context
from dataclasses import dataclass
from functools import cached_property, partial
from wsgiref.util import setup_testing_defaults

import pytest
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session

from agensgraph_pool import AsyncConnectionPool, ConnectionPool
from agensgraph_sqlalchemy import create_async_engine, create_engine, session_on
from tests.chaos.styles import finish, within

from .database import Handle, SessionHandle, on_a_loop, until

VISIT = "contract.visit"
"""Where an application finds the visit, in the ASGI scope or the WSGI environ."""
POOL_SIZE = 4


class Declined(Exception):
    """An application's own error."""


@dataclass(frozen=True)
class Options:
    tenants: bool = True
    """Whether requests choose one. If not, the adapter is given a fixed setting."""
    require_scope: bool = True
    handles: type | None = None
    """The class of error that the app gives to a visit's `handler`."""
    middleware: bool = False


class Visit:
    """One request. It holds what the application is to run for it, and what the client got.

    Each step is an async function. Its parameters name what it needs: `request`, which is this,
    and `db`, the request's connection by the visit's way. A step answers with a status.
    """

    def __init__(self, site, route, tenant="north", way="conn", reads=None, **steps):
        self.site, self.tenant, self.way, self.reads = site, tenant, way, reads
        self.steps = {"route": route, **steps}
        self.status, self.headers, self.body = None, {}, b""
        self.sold_at_status = self.error = self.failure = self.native = self.given = None

    def needs_conn(self):
        return self.way != "engine" and "db" in inspect.signature(self.steps["route"]).parameters

    async def perform(self, name, native=None, conn=None, **given):
        self.native = native or self.native
        wanted = inspect.signature(step := self.steps[name]).parameters
        given["request"] = self
        if "db" in wanted:
            given["db"] = await self.db(conn)
        try:
            return await step(**{each: given[each] for each in wanted})
        except (AssertionError, pytest.fail.Exception) as failure:
            self.failure = self.failure or failure  # The framework would make a 500 of it.
            raise RuntimeError("the scenario failed") from failure
        finally:
            if "db" in wanted and self.way == "engine":
                await given["db"].close()

    async def db(self, conn=None):
        if self.way == "engine":
            return self.site.session()
        return self.site.handle(conn or await self.site.get_conn(self.native), self.way)

    async def sign_in(self, tenant):
        self.tenant = tenant
        self.site.signed_in(tenant)

    def set_rollback(self):
        self.site.set_rollback(self.native)

    def set_deadline(self, seconds):
        self.site.set_deadline(self.native, seconds)

    def answered(self, status, headers):
        self.status, self.sold_at_status = status, self.site.database.sold()
        self.headers = {name.lower(): value for name, value in headers}

    def wait(self):
        self.site.run(self.task)
        if self.failure:
            raise self.failure
        return self

    def __repr__(self):
        return f"<answered {self.status} {self.body[:200]}, raised {self.error!r}>"


UNSERIALISABLE = object()
"""A route's result that no framework can make a response of."""


class Site:
    """A subclass gives `app`, and the framework's `get_conn`, `set_rollback` and `set_deadline`."""

    is_async = False

    def __init__(self, database, options):
        self.database, self.options = database, options
        self.loop = asyncio.new_event_loop()
        self.pool = self.make_pool()
        self.app = self.make_app()

    def make_pool(self):
        options = {} if self.options.require_scope else {"require_scope": False}
        pool_class = AsyncConnectionPool if self.is_async else ConnectionPool
        return pool_class(self.database.dsn, min_size=1, max_size=POOL_SIZE, **options)

    @property
    def wiring(self):
        """The adapter's arguments."""
        if not self.options.tenants:
            return {"settings": {"app.fixed": "yes"}}
        database = self.database
        wiring = {"settings": lambda request: database.settings(visit_of(request).tenant)}
        if database.has_graphs:
            wiring["graph"] = lambda request: visit_of(request).tenant
        return wiring

    def signed_in(self, tenant):
        pass

    def close(self):
        self.do(lambda: Handle(self.database, self.pool).close())
        self.run(_cancel_the_rest())
        self.loop.close()

    # The client.

    def run(self, work):
        return self.loop.run_until_complete(work)

    def start(self, route, **options):
        visit = Visit(self, route, **options)
        visit.task = self.loop.create_task(self._call(visit), context=Context())
        return visit

    def get(self, route, **options):
        return self.start(route, **options).wait()

    async def _call(self, visit):
        try:
            await self.call(visit)
        except Exception as error:
            visit.error = error

    def until(self, condition):
        self.run(until(condition))

    def result(self, future):
        self.until(future.done)
        return future.result()

    # Work beside the requests.

    def do(self, work):
        """Run `work` in the main thread, outside any request."""
        return self.run(work()) if self.is_async else copy_context().run(finish, work())

    def spawn(self, work):
        """Start `work` in a copy of the caller's context: a task, or a thread on a sync pool."""
        if self.is_async:
            return asyncio.ensure_future(work())
        return in_thread(copy_context().run, lambda: finish(work()))

    def blocking(self, work):
        """`work` as a plain function, for another thread or process."""
        return lambda: asyncio.run(work()) if self.is_async else finish(work())

    # The ways to the database.

    @cached_property
    def engine(self):
        return (create_async_engine if self.is_async else create_engine)(self.pool)

    def session(self, **options):
        engine = self.engine.execution_options(**options) if options else self.engine
        return SessionHandle(self.database, (AsyncSession if self.is_async else Session)(engine))

    def handle(self, conn, way="conn"):
        if way == "session_on":
            return SessionHandle(self.database, session_on(conn))
        return Handle(self.database, conn)

    @asynccontextmanager
    async def borrow(self, way, **named):
        """A new borrow, which is not the request's own. It commits at the end of the block."""
        if way == "engine":
            db = self.session(**{name: part for name, part in named.items() if part})
            async with within(db.target):
                yield db
                await db.commit()
        else:
            async with within(self.pool.connection(**named)) as conn:
                yield self.handle(conn, way)

    async def who(self, way, **named):
        """The tenant of a new borrow."""
        async with self.borrow(way, **named) as db:
            return await db.who()

    def scope(self, tenant, **options):
        return self.pool.scope(**self.database.parts(tenant), **options)


class WsgiSite(Site):
    async def call(self, visit):
        await asyncio.wrap_future(in_thread(self._serve, visit))

    def _serve(self, visit):
        environ = {"REQUEST_METHOD": "POST", "PATH_INFO": "/", VISIT: visit}
        setup_testing_defaults(environ)
        body = self.app(environ, lambda line, headers, *_: visit.answered(int(line[:3]), headers))
        try:
            for chunk in body:
                visit.body += chunk
                if visit.reads:
                    finish(until(visit.reads))
        finally:
            body.close()


class AsgiSite(Site):
    def path_of(self, visit):
        return "/"

    async def call(self, visit):
        arriving, complete = [{"type": "http.request", "body": b""}], asyncio.Event()

        async def receive():
            if arriving:
                return arriving.pop()
            await complete.wait()
            return {"type": "http.disconnect"}

        async def send(message):
            if message["type"] == "http.response.start":
                headers = [(name.decode(), value.decode()) for name, value in message["headers"]]
                visit.answered(message["status"], headers)
                return
            visit.body += message.get("body", b"")
            if visit.reads:
                await until(visit.reads)
            if not message.get("more_body"):
                complete.set()

        path = self.path_of(visit)
        scope = {
            "type": "http",
            "asgi": {"version": "3.0", "spec_version": "2.3"},
            "state": {},
            "method": "POST",
            "path": path,
            "raw_path": path.encode(),
            "query_string": b"",
            "scheme": "http",
            "headers": [(b"host", b"127.0.0.1")],
            VISIT: visit,
        }
        await self.app(scope, receive, send)


def visit_of(request):
    return (request.scope if hasattr(request, "scope") else request.environ)[VISIT]


def in_thread(function, *args):
    """A plain thread, which begins with an empty context."""
    future = Future()

    def run():
        try:
            future.set_result(function(*args))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=partial(Context().run, run), daemon=True).start()
    return future


async def result_of(future):
    """Waits in a task or in a thread, whichever runs it."""
    if not on_a_loop():
        return future.result(10)
    return await asyncio.wait_for(asyncio.wrap_future(future), 10)


def sync_chunks(visit):
    """A body that sends a first piece, runs the visit's `stream` step, and sends a last."""
    yield b"<"
    finish(visit.perform("stream"))
    yield b">"


async def _cancel_the_rest():
    others = asyncio.all_tasks() - {asyncio.current_task()}
    for task in others:
        task.cancel()
    await asyncio.gather(*others, return_exceptions=True)
