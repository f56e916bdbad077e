"""A job as a request. Its method is the view, and the status says what became of its writes."""

import asyncio
from http import HTTPStatus
from wsgiref.util import setup_testing_defaults

from .jobs import BUDGETS, ChangedMind, Job, job
from .ledger import ALLOWED_LATENESS, Fault
from .styles import awaits, done, finish, within
from .tenants import WITNESSED

JOB = "chaos.job"
"""The key under which an application finds the job, in the ASGI scope or the WSGI environ."""
CLIENT_GONE = 499
LEAVING_SHARE = 0.1
TOO_LONG = max(BUDGETS) + ALLOWED_LATENESS + 0.5
MAY_BE_SAVED = b"may have been saved"


class WebJob(Job):
    status = None
    body = b""
    has_left = False
    view_error = None

    def __init__(self, *args):
        super().__init__(*args)
        self.path = f"/{self.method.__name__}"
        self._in_transaction, self._on_their_own = [], []

    def in_transaction(self, entries=2, counter=WITNESSED):
        """Keys for a write that the request itself is to commit."""
        write = self.ledger.begin(self.tenant.number, self.name, entries, counter)
        self._in_transaction.append(write)
        return write.keys

    def writing(self, entries=1, counter=None, commits=True):
        write = self.ledger.begin(self.tenant.number, self.name, entries, counter)
        self._on_their_own.append(write)
        return write.recording(commits)

    def _answered(self, status):
        self.status = status
        self.ledger.answered(status, self._in_transaction, self._on_their_own)
        self.renew()

    def _setback(self):
        if self.status == 500 and MAY_BE_SAVED in self.body:
            return "HTTP 500"
        if self.status == self.traits.status:
            return "client left" if self.has_left else None
        if self.has_left and self.status in (None, CLIENT_GONE):
            return "client left"
        if self.status not in (503, 504):
            detail = f"{self.name} answered {self.status} {self.body[:200]}: {self.view_error!r}"
            self.ledger.violate(Fault.UNDOCUMENTED, detail)
        return f"HTTP {self.status}"

    def call_wsgi(self, app):
        environ = {"REQUEST_METHOD": self.traits.method, "PATH_INFO": self.path, JOB: self}
        setup_testing_defaults(environ)
        body = app(environ, lambda status, *_: self._answered(int(status[:3])))
        try:
            for chunk in body:
                self.body += chunk
                if self.status == HTTPStatus.OK and self.random.random() < LEAVING_SHARE:
                    self.has_left = True
                    break
        finally:
            body.close()
        return self._setback()

    def asgi_scope(self, kind):
        return {
            "type": kind,
            "asgi": {"version": "3.0", "spec_version": "2.3"},
            JOB: self,
            "path": self.path,
            "query_string": b"",
            "headers": [(b"host", b"127.0.0.1")],
        }

    async def call_asgi(self, app):
        leaves = self.random.random() < LEAVING_SHARE
        patience = self.random.expovariate(1 / 0.01) if leaves else None
        arriving, complete = [{"type": "http.request"}], asyncio.Event()

        async def receive():
            if arriving:
                return arriving.pop()
            try:
                async with asyncio.timeout(patience):
                    await complete.wait()
            except TimeoutError:
                self.has_left = True
            return {"type": "http.disconnect"}

        async def send(message):
            if message["type"] == "http.response.start":
                self._answered(message["status"])
            elif message["type"] == "http.response.body":
                self.body += message.get("body", b"")
                if not message.get("more_body"):
                    complete.set()

        http = {"method": self.traits.method, "extensions": {"http.response.early_hint": {}}}
        await app(self.asgi_scope("http") | http, receive, send)
        return self._setback()

    def chunks(self, *steps, is_async):
        """A response's body, which takes one step for each chunk."""

        async def async_chunks():
            for step in steps:
                await step()
                yield b"."

        def sync_chunks():
            for step in steps:
                finish(step())
                yield b"."

        return async_chunks() if is_async else sync_chunks()


class ConnViews(WebJob):
    """For the frameworks that give a request a `conn`. A view's argument names what it needs."""

    def stream(self, chunks):
        raise NotImplementedError

    def redirect(self):
        """An exception that the framework answers with 303."""
        raise NotImplementedError

    def _streamed_work(self, conn):
        return self.chunks(
            lambda: self.look_through_streams(conn),
            lambda: self.write_alone(self.renewing(conn.execute_query)),
            is_async=awaits(self.pool),
        )

    @job(2, method="GET")
    async def read_on_conn(self, conn):
        await self.look(conn.execute_query)

    @job(3)
    async def write_on_conn(self, conn):
        await self.write(conn.execute_query, self.in_transaction())
        await self.linger()

    @job(2)
    async def use_the_pool(self, request):
        await self.look_and_write_alone(self.pool.execute_query)

    @job(2)
    async def use_conn_and_the_pool(self, conn):
        await self.look_and_write_alone(self.pool.execute_query)
        await self.write(conn.execute_query, self.in_transaction())

    @job(1)
    async def commit_and_go_on(self, conn):
        with self.writing(2, WITNESSED) as keys:
            await self.write(conn.execute_query, keys)
            await done(conn.commit())
        async with within(conn.transaction()):
            await self.write(conn.execute_query, self.in_transaction())

    @job(1, status=303)
    async def raise_a_redirect(self, conn):
        await self.write(conn.execute_query, self.in_transaction())
        raise self.redirect()

    @job(1, status=303)
    async def raise_for_a_handler_to_audit(self, conn):
        await self.write(conn.execute_query, self.in_transaction())
        raise ChangedMind

    @job(0.3, can_succeed=False)
    async def outstay_the_deadline(self, conn):
        await done(conn.execute_query(self.tenant.entered.add, self._one_entry()))
        await done(self.pool.execute_query(f"SELECT pg_sleep({TOO_LONG})"))

    def _one_entry(self):
        return (*self.in_transaction(1, None), self.tenant.number)

    @job(2, method="GET")
    async def stream_a_response(self, conn):
        return self.stream(self._streamed_work(conn))

    @job(1, method="GET")
    async def stream_from_the_pool(self, request):
        run = self.renewing(self.pool.execute_query)
        steps = (lambda: self.look(run), lambda: self.write_alone(run))
        return self.stream(self.chunks(*steps, is_async=awaits(self.pool)))

    @job(2, signs_in=True)
    async def sign_in_and_stream(self, conn):
        await self.sign_in(conn.execute_query)
        await self.write(conn.execute_query, self.in_transaction())
        return self.stream(self._streamed_work(conn))
