"""One request's borrows, from its arrival to the end of its background tasks.

Invariants:
- A request has at most one handle for each pool and way of choosing its graph.
- Before the status line the handles share `deadline`. From then on they are detached.
- No status below 400 is sent after a failed commit.
"""

import asyncio
from collections.abc import Awaitable
from contextlib import suppress
from inspect import isawaitable
from time import monotonic
from typing import Any

import psycopg
from psycopg.pq import TransactionStatus
from starlette.requests import HTTPConnection, empty_receive, empty_send
from starlette.types import Message, Receive, Scope, Send

from agensgraph_pool import Deadline, errors

from ._client import Client
from ._sources import DEFAULT_DEADLINE, Source

SCOPE_KEY = "agensgraph_pool.request"
SOURCES_KEY = "agensgraph_pool.sources"
_CANCEL_TIMEOUT = 2.0
_LEFT_OPEN = (
    "nothing was committed: a transaction() block was still open when the response began. "
    'End it first. For a dependency that yields in one, use Depends(..., scope="function")'
)


def route_of(scope: Scope) -> str:
    """A name for logs: the route's pattern, since the URL itself holds parameters."""
    # FastAPI's own route lacks the prefix that include_router() gave it.
    included = scope.get("fastapi", {}).get("effective_route_context")
    route = getattr(included or scope.get("route"), "path", None)
    name = route or getattr(scope.get("endpoint"), "__qualname__", "request")
    return f"{scope.get('method', 'WebSocket')} {name}"


class RequestBorrows(Client):
    detached = False
    """Whether the request's transaction is over, so that each statement stands alone."""
    raised = False
    """Whether the response comes from an exception, whatever its status."""
    unwound = False
    """Whether that exception left the route unhandled, so that no task of it should go on."""
    ended = False
    may_have_committed = False
    """Set by the core, for every borrow that the request makes, also from the pool itself."""
    commit_error: Exception | None = None
    withheld: Message | None = None
    """The status line that `commit_error` kept from the client."""
    _committing = False

    def __init__(self, scope: Scope, receive: Receive, send: Send, budget: float) -> None:
        self.scope, self._receive, self._send = scope, receive, send
        self.deadline = Deadline(budget)
        self.began = monotonic()
        self.conns: dict[Source, Any] = {}
        self._pending: dict[Source, asyncio.Event | None] = {}
        if scope["type"] == "websocket":
            self.detached = True

    @property
    def is_repeatable(self) -> bool:
        """Whether no write is stored, nor on its way from a task that outlived an error."""
        under_way = any(conn.autocommit and not conn.idle for conn in self.conns.values())
        return not (self.may_have_committed or (under_way and not self.is_safe))

    def set_budget(self, seconds: float | str | None) -> None:
        # In place, so that whoever holds the deadline already sees the change.
        self.deadline.total = total = Deadline(seconds).total
        if self.detached:
            for conn in self.conns.values():
                conn.statement_budget = total
        if not self.gone:
            self.deadline.expires_at = self.began + total

    def on_upload(self, seconds: float) -> None:
        self.began += seconds
        self.deadline.extend(seconds)

    async def conn(self, source: Source, scope: Scope) -> Any:
        while source in self._pending:
            borrowed = self._pending[source] = self._pending[source] or asyncio.Event()
            await borrowed.wait()
        if self.ended:
            raise errors.ReleasedConnection("this request has ended: borrow from the pool itself")
        if source in self.conns:
            return self.conns[source]
        self.scope, self._pending[source] = scope, None
        self.uses_database = True
        try:
            deadline = Deadline(self.deadline.total) if self.detached else self.deadline
            graph = await _choose_graph(source, scope) if source.choose_graph else None
            if source.unopened:
                await source.open(min(max(deadline.remaining(), 0.001), DEFAULT_DEADLINE))
            conn = await source.borrow(deadline, graph, route_of(scope))
            if self.detached or self.gone:
                return await self._adopt_late(source, conn)
            self.conns[source] = conn
            return conn
        finally:
            if waiting := self._pending.pop(source):
                waiting.set()

    async def _adopt_late(self, source: Source, conn: Any) -> Any:
        if self.ended or not self.detached:
            await source.give_back(conn)
            raise errors.ReleasedConnection("the request ended while it waited for a connection")
        self.conns[source] = conn
        await source.detach(conn, True)
        conn.statement_budget = self.deadline.total
        return conn

    def send(self, message: Message) -> Awaitable[None]:
        kind = message["type"]
        if self.commit_error:
            raise self.commit_error
        if kind == "http.response.start":
            self.detached = True
            if self.conns:
                return self._send_status(message)
        elif not message.get("more_body"):
            self.answered = True
        return self._send(message)

    async def _send_status(self, message: Message) -> None:
        commit = message["status"] < 400 and not self.raised
        borrows = [*self.conns.items()]
        if len(borrows) > 1:
            # A commit that is bound to fail goes first, so that it takes the others with it.
            borrows.sort(key=lambda borrow: not _is_doomed(borrow[1]))
        self._committing = True
        for source, conn in borrows:
            try:
                await source.detach(conn, commit)
            except Exception as error:
                left_open = type(error) is psycopg.ProgrammingError and not error.sqlstate
                if commit or (left_open and not (self.raised or self.commit_error)):
                    self.commit_error = psycopg.ProgrammingError(_LEFT_OPEN) if left_open else error
                    commit, self.withheld = False, message
            conn.statement_budget = self.deadline.total
            if (self.unwound or self.commit_error) and not conn.closed:
                # What is left of a gather() would otherwise carry on in autocommit.
                await source.give_back(conn)
        self._committing = False
        if self.commit_error:
            raise self.commit_error  # Unwinds the app, so that no background task runs.
        await self._send(message)

    async def start_over(self) -> None:
        """A middleware is trying the route again after an exception."""
        for source, conn in [*self.conns.items()]:
            await source.call(conn.rollback)
        self.raised = self.unwound = False

    async def on_gone(self) -> None:
        if self._committing:
            return
        if not self.detached:
            self.deadline.expires_at = monotonic()
        for source, conn in [*self.conns.items()]:
            with suppress(psycopg.Error):  # The statement then ends at its own time limit.
                await source.call(conn.cancel_safe, timeout=_CANCEL_TIMEOUT)

    async def end(self) -> None:
        self.ended = self.detached = True
        if self._ahead is not None:
            self.stop_watching()
        # The scope points here, and a cycle would keep the request's body until a collection.
        self.scope, self._receive, self._send = {}, empty_receive, empty_send
        interruption = None
        for source, conn in self.conns.items():
            try:
                await source.give_back(conn)
            except errors.ReleasedConnection:
                pass  # The handler returned it.
            except BaseException as error:
                interruption = error
        if interruption:
            raise interruption


def _is_doomed(conn: Any) -> bool:
    return bool(conn.closed or conn.info.transaction_status == TransactionStatus.INERROR)


async def _choose_graph(source: Source, scope: Scope) -> str | None:
    assert source.choose_graph
    graph = source.choose_graph(HTTPConnection(scope))
    return await graph if isawaitable(graph) else graph
