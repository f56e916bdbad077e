"""One ASGI request, from its arrival to the end of its background tasks.

`agensgraph_pool.request` decides what becomes of its connections. This tells it which status is the
route's, and watches the client.
"""

import asyncio
from collections.abc import Awaitable
from contextlib import suppress
from time import monotonic

import psycopg
from starlette.requests import empty_send
from starlette.types import Message, Receive, Send
from starlette.types import Scope as ASGIScope

from agensgraph_pool import Deadline, errors
from agensgraph_pool.request import FIRST_ERROR_STATUS, AnyConnection, RequestTransaction, Stage
from agensgraph_pool.scope import Scope, current_scope

from ._client import Client
from ._location import SOURCES_KEY, Location
from ._sources import Source

# Other messages, such as early hints, leave the response open to replacement.
BEGINNINGS = frozenset(
    ("http.response.start", "websocket.accept", "websocket.close", "websocket.http.response.start")
)
_CANCEL_TIMEOUT, _LONGEST_TIMER = 2.0, 1e9
_NOT_READING = "the client read nothing for a whole budget, while its request held a connection"
_CALLED_WITHIN = (
    "the app was called with this request's ASGI scope while its route was still running, and one "
    "call's answer would end the other's transaction. Give each call an ASGI scope of its own"
)
_NOT_REPEATABLE = (
    "a middleware called the app again, in a new transaction, which would lack what a middleware "
    "wrote or set on the request's connection before the first try. Write with "
    "pool.execute_query() there, and give a role or a setting with settings="
)


class RequestState:
    handshake = ""
    """The type of the message that last accepted, refused or closed a WebSocket."""
    stalled = False
    """Whether the response was broken off because its client had stopped reading."""
    behind_500: Exception | None = None
    """The database's error, for which a framework that raises none to us is about to answer 500."""
    _route: ASGIScope | None = None
    """The ASGI scope of the route that is running, and has yet to answer."""
    _withheld: list[Message] | None = None
    """The part of a success that waits for a middleware's commit."""
    _is_repeatable = True
    _has_begun = _is_sent = False

    def __init__(self, asgi: ASGIScope, receive: Receive, send: Send, budget: float) -> None:
        self.deadline = deadline = Deadline(budget)
        self.location = Location(asgi)
        self.scope = Scope(deadline, name=self.location, request=True)
        self.transaction = RequestTransaction(self.scope, answered=asgi["type"] == "websocket")
        self.client = Client(receive, deadline)
        self._send, self._arrived = send, monotonic()
        self._is_safe = asgi.get("method") in ("GET", "HEAD")
        self._earlier_tries: list[RequestTransaction] = []
        self._borrowing: dict[Source, asyncio.Event | None] = {}

    @property
    def may_have_committed(self) -> bool:
        """Whether a write is stored, or on its way from a task that outlived an error."""
        conns = self.transaction.conns.values()
        under_way = any(conn.autocommit and not conn.idle for conn in conns)
        return self.scope.may_have_committed or (under_way and not self._is_safe)

    def set_budget(self, seconds: float | str | None) -> None:
        # In place, so that whoever holds the deadline already sees the change.
        self.deadline.total = total = Deadline(seconds).total
        if not self.client.gone:
            self.deadline.expires_at = self._arrived + self.client.upload_seconds + total

    # Borrowing.

    async def conn(self, source: Source, base: Scope) -> AnyConnection:
        while source in self._borrowing:
            borrowed = self._borrowing[source] = self._borrowing[source] or asyncio.Event()
            await borrowed.wait()
        self._borrowing[source] = None
        if self._is_safe and not self._is_sent:
            self.client.when_gone(self._stop_statements)
        try:
            return await self.transaction.conn(source, base)
        finally:
            if waiting := self._borrowing.pop(source):
                waiting.set()

    async def _stop_statements(self) -> None:
        transaction = self.transaction
        if transaction.stage is Stage.ENDING:
            return
        if transaction.stage is not Stage.ANSWERED:
            self.deadline.expires_at = monotonic()
        for source, conn in [*transaction.conns.items()]:
            with suppress(psycopg.Error):  # The statement then ends at its own time limit.
                await source.call(conn.cancel_safe, timeout=_CANCEL_TIMEOUT)

    # The route's beginning and end. `is_route` is False for the layers outside it.

    def enter(self, asgi: ASGIScope, is_route: bool) -> None:
        if self._route is not None and self._route is not asgi:
            raise RuntimeError(_CALLED_WITHIN)
        self.location.move_to(asgi)
        if not self.transaction.is_open and asgi["type"] == "http":
            self._try_again()
        if (scope := current_scope()) and scope is not self.scope and scope.request is self.scope:
            self.transaction.enclose_route(scope)
        if self._route is None and self.transaction.conns:
            self._is_repeatable = not self.transaction.holds_more_than_reads
        if is_route and asgi["type"] == "http":
            self._route = asgi

    def _try_again(self) -> None:
        """A middleware is calling the app after an answer or an exception."""
        if not self._is_repeatable:
            raise RuntimeError(_NOT_REPEATABLE)
        self._earlier_tries.append(self.transaction)
        self.transaction, self.behind_500 = RequestTransaction(self.scope), None
        if not self._has_begun:
            self.scope.stop_streaming()

    @property
    def is_decided(self) -> bool:
        """Whether any status may pass as it is."""
        transaction = self.transaction
        return transaction.stage is Stage.ANSWERED and not (transaction.failure or self.behind_500)

    async def decide(self, start: Message, is_route: bool = False) -> Message:
        """Give the status line that may go on, or raise why the transaction did not commit."""
        status = start["status"]
        if self.behind_500 and status == 500:
            raise self.behind_500
        if self._route is not None and not is_route:
            # A middleware answers for a route that goes on, and whose own end decides.
            if status < FIRST_ERROR_STATUS:
                return start
            await self.transaction.fail()
        self._route = None
        allowed = await self.transaction.answer(status)
        return start if allowed == status else {**start, "status": allowed}

    async def note_exception(self, is_route: bool) -> None:
        if is_route:
            self._route = None
        await self.transaction.fail()

    def note_cancelled(self, is_route: bool) -> None:
        if is_route:
            self._route = None
        self.transaction.cut_short()

    def take_failure(self) -> Exception | None:
        """The failed commit, or the database's error, for which the app has sent no answer."""
        cause, self.behind_500 = self.transaction.failure or self.behind_500, None
        return cause

    # Responding.

    def send(self, message: Message) -> Awaitable[None]:
        kind = message["type"]
        if kind == "http.response.start":
            return self._send_status(message)
        if kind in BEGINNINGS:
            self.handshake = kind
        elif message.get("more_body") or kind == "websocket.send":
            return self._send_piece(message)
        elif self._has_begun:
            self._is_sent = True
            self.client.when_gone(None)  # A server now reports a disconnect in any case.
        return self._pass_on(message)

    def _pass_on(self, message: Message) -> Awaitable[None]:
        if self._withheld is None:
            return self._send(message)
        self._withheld.append(message)
        return asyncio.sleep(0)

    async def release(self) -> None:
        """Send what was withheld: the app has returned without an error, or its body streams."""
        while self._withheld:
            await self._send(self._withheld.pop(0))

    async def _send_status(self, start: Message) -> None:
        if not self.is_decided:
            start = await self.decide(start)
        if self.transaction.forbids_retry(start["status"]):
            headers = [it for it in start.get("headers", ()) if it[0].lower() != b"retry-after"]
            status = 500 if start["status"] == 503 else start["status"]
            start = {**start, "status": status, "headers": headers}
        self._has_begun = True
        is_success = start["status"] < FIRST_ERROR_STATUS
        if is_success and any(it.is_pending() for it in self.scope.enlisted(True)):
            self._withheld = []  # A middleware's `with session.begin()` ends after the response.
        await self._pass_on(start)

    async def _send_piece(self, message: Message) -> None:
        """A client that stops reading may keep a connection for one budget."""
        loop = asyncio.get_running_loop()

        def stop_if_holding() -> None:
            sources = self.location.asgi.get(SOURCES_KEY, ())
            if any(source.pool.is_held_by(self.scope) for source, _ in sources):
                self.stalled = True
                limit.reschedule(loop.time())

        try:
            async with asyncio.timeout(None) as limit:
                timer = loop.call_later(min(self.deadline.total, _LONGEST_TIMER), stop_if_holding)
                try:
                    await self.release()
                    await self._send(message)
                finally:
                    timer.cancel()
        except TimeoutError:
            if limit.expired():
                raise errors.DeadlineExceeded(_NOT_READING) from None
            raise

    async def end(self, completed: bool) -> None:
        self._send = empty_send
        self.client.close()
        try:
            await self.transaction.close(completed and (self._is_sent or bool(self.handshake)))
        finally:
            self.scope.close()
            self.location.leave()
            for earlier in self._earlier_tries:
                await earlier.close(completed=False)
