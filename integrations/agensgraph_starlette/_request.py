"""One request, from its arrival to the end of its background tasks.

Invariants:
- A request has at most one connection for each pool and way of choosing its tenant.
- Before the status line its connections share `deadline`. From then on they are detached.
- A streamed body starts after the commit, even if a middleware keeps the status line back.
- No status below 400 is sent after a failed commit.
"""

import asyncio
from collections.abc import Awaitable
from contextlib import suppress
from copy import copy
from enum import Enum
from time import monotonic
from typing import Any, NamedTuple

import psycopg
from agensgraph_pool.following import Gate, HeldTenant
from starlette.requests import empty_send
from starlette.types import Message, Receive, Send
from starlette.types import Scope as ASGIScope

from agensgraph_pool import Deadline, errors
from agensgraph_pool.pool import DEFAULT_TIMEOUT
from agensgraph_pool.scope import Scope

from ._client import Client
from ._ending import Ending, can_commit
from ._scope import SOURCES_KEY, Location, RequestScope
from ._sources import Source

# Other messages, such as early hints, leave the response open to replacement.
BEGINNINGS = frozenset(
    ("http.response.start", "websocket.accept", "websocket.close", "websocket.http.response.start")
)
_CANCEL_TIMEOUT, _LONGEST_TIMER = 2.0, 1e9
_NOT_READING = "the client read nothing for a whole budget, while its request held a connection"
_SUCCESS_UNDONE = (
    "a middleware called the app several times for one request, which is one transaction, and a "
    "failed call has undone an earlier one. Give each call an ASGI scope of its own"
)
_MIDDLEWARE_UNDONE = (
    "a middleware called the app again after a failure, and undoing the failed try also undoes "
    "what a middleware wrote or set by SQL before it. Commit such a write first, and give a role "
    "or a setting with settings="
)


class Phase(Enum):
    RUNNING = "the status will decide whether to commit"
    ROLLBACK_ONLY = "the app has called set_rollback()"
    RAISED = "the response comes from an exception's handler, whatever its status"
    COMMITTING = "the status line is waiting for the transactions to end"
    RESPONDING = "the transactions are over, and each statement stands alone"
    ANSWERED = "the whole response is sent, and background tasks may be running"
    ENDED = "the connections are dead"


_RUNNING, _ROLLBACK_ONLY, _RAISED, _COMMITTING, _RESPONDING, _ANSWERED, _ENDED = Phase
_BEFORE_STATUS = (_RUNNING, _ROLLBACK_ONLY, _RAISED)


class Failure(NamedTuple):
    """An error whose answer takes the place of the app's response."""

    error: Exception
    withheld: Message


class RequestState:
    phase = _RUNNING
    failure: Failure | None = None
    handshake = ""
    """The type of the message that last accepted, refused or closed a WebSocket."""
    stalled = False
    """Whether the response was broken off because its client had stopped reading."""
    route_status = 0
    """What the route last answered, before any middleware saw it."""
    _has_succeeded = False
    """Whether a middleware has called the app again after a success, whose work must stay."""
    _behind_500: Exception | None = None
    _status = 0
    """The last that was seen on its way out. A middleware may still change it."""
    _deciding = _is_cut_short = False
    _decided: asyncio.Event | None = None
    _gate: Gate | None = None

    def __init__(self, asgi: ASGIScope, receive: Receive, send: Send, budget: float) -> None:
        self.deadline = deadline = Deadline(budget)
        self.location = Location(asgi)
        self.scope = RequestScope(deadline, self.location)
        self.client = Client(receive, deadline)
        self._send, self._arrived = send, monotonic()
        self._is_safe = asgi.get("method") in ("GET", "HEAD")
        self._conns: dict[Source, Any] = {}
        self._tenants: dict[Source, HeldTenant] = {}
        self._before_route: dict[Source, tuple[Any, HeldTenant]] = {}
        """The checkpoint of each connection that a middleware borrowed, for another try."""
        self._pending: dict[Source, asyncio.Event | None] = {}
        if asgi["type"] == "websocket":
            self.phase = _RESPONDING
            self.scope.start_streaming()

    @property
    def may_have_committed(self) -> bool:
        """Whether a write is stored, or on its way from a task that outlived an error."""
        under_way = any(conn.autocommit and not conn.idle for conn in self._conns.values())
        return self.scope.may_have_committed or (under_way and not self._is_safe)

    def set_budget(self, seconds: float | str | None) -> None:
        # In place, so that whoever holds the deadline already sees the change.
        self.deadline.total = total = Deadline(seconds).total
        if not self.client.gone:
            self.deadline.expires_at = self._arrived + self.client.upload_seconds + total

    # Borrowing.

    async def conn(self, source: Source, holder: Scope) -> Any:
        while source in self._pending:
            borrowed = self._pending[source] = self._pending[source] or asyncio.Event()
            await borrowed.wait()
        if self.phase is _ENDED:
            raise errors.ReleasedConnection("this request has ended: borrow from the pool itself")
        if source in self._conns:
            if self.lags_behind(source, holder):
                wanted = await holder.atenant(source.pool)
                self._tenants[source].follow(self._conns[source], holder, wanted)
            return self._conns[source]
        self._pending[source] = None
        if self._is_safe and self.phase is not _ANSWERED:
            self.client.when_gone(self._stop_statements)
        try:
            if source.unopened:
                await source.open(min(max(holder.deadline.remaining(), 0.001), DEFAULT_TIMEOUT))
            conn = await source.borrow(holder)
            self._tenants[source] = HeldTenant(conn, source.pool, holder, source.is_sync)
            if self.phase is not _RUNNING or self.client.gone or self._gate:
                return await self._adopt_late(source, conn)
            self._conns[source] = conn
            return conn
        finally:
            if waiting := self._pending.pop(source):
                waiting.set()

    def lags_behind(self, source: Source, holder: Scope) -> bool:
        """Whether it has a connection from `source` that may lack the tenant of `holder`."""
        return source in self._conns and self._tenants[source].may_differ_in(holder)

    async def _adopt_late(self, source: Source, conn: Any) -> Any:
        before_status = self.phase in _BEFORE_STATUS
        if self.phase is _ENDED or (before_status and self.client.gone):
            await source.give_back(conn)
            raise errors.ReleasedConnection("the request ended while it waited for a connection")
        self._conns[source] = conn
        if not (before_status or conn.try_detach()):
            await source.call(conn.detach)
        self._shut_out_route(source, conn)
        return conn

    async def _stop_statements(self) -> None:
        if self.phase is _COMMITTING:
            return
        if self.phase in _BEFORE_STATUS:
            self.deadline.expires_at = monotonic()
        for source, conn in [*self._conns.items()]:
            with suppress(psycopg.Error):  # The statement then ends at its own time limit.
                await source.call(conn.cancel_safe, timeout=_CANCEL_TIMEOUT)

    # Reasons not to commit.

    def set_rollback(self) -> None:
        if self.phase not in _BEFORE_STATUS:
            raise RuntimeError(
                "it is too late to roll back: after the status line, and in a WebSocket, each "
                "statement commits by itself. Use conn.transaction() there"
            )
        if self.phase is _RUNNING:
            self.phase = _ROLLBACK_ONLY

    async def note_exception(self) -> None:
        """Roll back at once, or a handler that commits would store the route's half-done work."""
        if self.phase not in _BEFORE_STATUS:
            return
        if self.phase is not _RAISED:
            self.phase, self._gate = _RAISED, Gate()
        self.admit_caller()
        await self._undo_work()

    async def _undo_work(self) -> None:
        for source, conn in self._conns.items():
            self._shut_out_route(source, conn)
        for session in self.scope.take_participants():
            self.scope.enlist(session)  # A handler, or the next try, may use it again.
            await Ending(commit=False).finish(session)
        for source, conn in [*self._conns.items()]:
            await source.call(conn.undo_work)

    def admit_caller(self) -> None:
        """The running task answers the request, and is none that a failed route left behind."""
        if self._gate:
            self._gate.admit_caller()

    def note_cut_short(self) -> None:
        self._is_cut_short = True

    def replace_500_for(self, error: Exception) -> None:
        """For a framework that answers every exception itself, and raises none to middleware."""
        self._behind_500 = error

    def note_answer(self, status: int) -> None:
        self.route_status = status
        self.scope.stop_taking_blocks()

    def note_entry(self) -> None:
        """The request goes one layer further in. What it has done so far is no part of a try."""
        self.scope.note_host()
        if self.phase in _BEFORE_STATUS:
            for source, conn in self._conns.items():
                self._before_route[source] = conn.checkpoint(), copy(self._tenants[source])

    async def start_over(self) -> None:
        """A middleware is calling the app again. What a failed try has done must not be stored."""
        status, self.route_status = self.route_status, 0
        if self.phase not in _BEFORE_STATUS:
            return
        if self.phase is not _RAISED and status < 400:
            self._has_succeeded = True
            return
        if self._has_succeeded:
            raise RuntimeError(_SUCCESS_UNDONE)
        if any(checkpoint is None for checkpoint, _ in self._before_route.values()):
            await self.note_exception()
            raise RuntimeError(_MIDDLEWARE_UNDONE)
        self.admit_caller()
        await self._undo_work()
        for source, conn in [*self._conns.items()]:
            if source in self._before_route:
                checkpoint, tenant = self._before_route[source]
                await source.call(conn.return_to, checkpoint)
                self._tenants[source], conn.before_statement = tenant, tenant.catch_up
                self._shut_out_route(source, conn)
            else:
                del self._conns[source]
                with suppress(errors.ReleasedConnection):
                    await source.give_back(conn)
        self.phase = _RUNNING

    def _shut_out_route(self, source: Source, conn: Any) -> None:
        if self._gate:
            self._gate.guard(conn, self._tenants[source])

    # Responding.

    def send(self, message: Message) -> Awaitable[None]:
        kind = message["type"]
        if self.failure:
            raise self.failure.error
        if kind == "http.response.start":
            return self._send_status(message)
        if kind in BEGINNINGS:
            self.handshake = kind
        elif message.get("more_body") or kind == "websocket.send":
            return self._send_piece(message)
        elif self.phase is _RESPONDING:
            self.phase = _ANSWERED
            self.client.when_gone(None)  # A server now reports a disconnect in any case.
        return self._send(message)

    async def _send_piece(self, message: Message) -> None:
        """A client that stops reading may keep a connection for one budget."""
        loop = asyncio.get_running_loop()

        def stop_if_holding() -> None:
            sources = [*self._conns, *(each for each, _ in self.location.asgi.get(SOURCES_KEY, ()))]
            if any(source.pool.is_held_by(self.scope) for source in sources):
                self.stalled = True
                limit.reschedule(loop.time())

        try:
            async with asyncio.timeout(None) as limit:
                timer = loop.call_later(min(self.deadline.total, _LONGEST_TIMER), stop_if_holding)
                try:
                    await self._send(message)
                finally:
                    timer.cancel()
        except TimeoutError:
            if limit.expired():
                raise errors.DeadlineExceeded(_NOT_READING) from None
            raise

    def note_status(self, status: int) -> None:
        self._status = status
        self.admit_caller()

    async def begin_stream(self, start: Message, send: Send) -> None:
        """Send a status from inside the middleware, which may want some of the body first."""
        self._status = start["status"]
        await send(start)
        if self._status < 400 or self.phase not in _BEFORE_STATUS:
            await self._decide(start, self._status)

    async def _send_status(self, start: Message) -> None:
        await self._decide(start, start["status"])
        await self._send(start)

    async def _decide(self, start: Message, status: int) -> None:
        """End the transactions, once. Raises unless a response of this status may go on."""
        error: Exception | None = None
        if self._deciding:
            self._decided = self._decided or asyncio.Event()
            await self._decided.wait()
        if self._gate:
            self.note_status(status)
        if self.phase in _BEFORE_STATUS:
            self._deciding = True
            try:
                error = await self._end_transactions(status < 400)
            finally:
                self._deciding = False
                if self._decided:
                    self._decided.set()
        elif self.phase is _COMMITTING and status < 400:
            error = errors.CommitUnknown("the request's commit was cancelled part-way")
        if error := error or (self._behind_500 if status == 500 else None):
            self.failure = self.failure or Failure(error, start)
        if self.failure:
            raise self.failure.error  # Unwinds the app, so that no background task runs.

    async def _end_transactions(self, succeeded: bool) -> Exception | None:
        """Gives the error that kept them from committing."""
        before, self.phase = self.phase, _COMMITTING
        ending = Ending(commit := succeeded and before is _RUNNING)
        for session in self.scope.take_participants():
            await ending.finish(session)
        borrows = [*self._conns.items()]
        if len(borrows) > 1:
            # A commit that is bound to fail goes first, so that it takes the others with it.
            borrows.sort(key=lambda borrow: can_commit(borrow[1]))
        for source, conn in borrows:
            await ending.detach(source, conn, route_returned=before is not _RAISED)
            if ending.failure and not (conn.autocommit or conn.closed):
                await source.give_back(conn)
            elif not (commit or conn.autocommit):  # An open block kept it from rolling back.
                self.note_cut_short()
        blocks = self.scope.take_blocks()
        for block in blocks if succeeded or before is _ROLLBACK_ONLY else ():
            await ending.finish(block)
        if ending.failure:
            self._gate = Gate()
            for source, conn in borrows:
                self._shut_out_route(source, conn)
        self.scope.start_streaming()
        if self.phase is _COMMITTING:
            self.phase = _RESPONDING
        return ending.failure

    async def admit_handler(self) -> None:
        """The handler of a failed commit gets a transaction, as that of any other error does."""
        self.admit_caller()
        for source, conn in [*self._conns.items()]:
            with suppress(psycopg.Error):
                if conn.broken:
                    await source.call(conn.detach, commit=False)
                await source.call(conn.set_autocommit, False)

    async def dismiss_handler(self) -> None:
        """What it left open is rolled back, and its background task's statements stand alone."""
        for source, conn in [*self._conns.items()]:
            with suppress(psycopg.Error):
                await source.call(conn.detach, commit=False)

    async def commit_rest(self) -> None:
        """What a session has flushed since the status line, if all has gone well to the end."""
        self.admit_caller()
        for source, conn in [*self._conns.items()]:
            is_whole = self.phase is _ANSWERED or self.handshake
            if is_whole and not (self._is_cut_short or conn.autocommit or conn.closed):
                await source.call(conn.commit)

    async def end(self) -> None:
        self.phase, self._send, self.failure, self._behind_500 = _ENDED, empty_send, None, None
        self.client.close()
        self.location.leave()
        self.scope.close()
        interruption = None
        for source, conn in self._conns.items():
            try:
                await source.give_back(conn)
            except errors.ReleasedConnection:
                pass  # The handler returned it.
            except BaseException as error:
                interruption = error
        if interruption:
            raise interruption
