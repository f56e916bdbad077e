"""When a request commits or rolls back, and what becomes of its connections.

| Stage         | Its connections                  | Next                                      |
|---------------|----------------------------------|-------------------------------------------|
| RUNNING       | Each holds one transaction       | ROLLBACK_ONLY, ENDING, RAISED             |
| ROLLBACK_ONLY | The same, which will not commit  | ENDING, RAISED                            |
| ENDING        | Are committing or rolling back   | ANSWERED, or ROLLBACK_ONLY if that fails  |
| RAISED        | Are dead. New ones are detached  | ANSWERED, at the handler's status         |
| ANSWERED      | Are detached                     | CLOSED                                    |
| CLOSED        | Are dead                         |                                           |

It is written once, as coroutines. A sync adapter runs them with `run()`.
"""

import logging
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from enum import Enum, auto
from typing import Any, Protocol, TypeAlias, TypeVar

import psycopg

from ._async.handle.connection import AsyncConnection
from ._async.handle.work import AsyncConnectionWork
from ._policy.settings import Tenant
from ._session.transaction import ABORTED
from ._sync.handle.connection import Connection
from ._sync.handle.work import ConnectionWork
from ._sync.pool import ConnectionPool
from .errors import CommitUnknown, ReleasedConnection, TenantError
from .scope import Scope, Work, current_scope

__all__ = [
    "FIRST_ERROR_STATUS",
    "AnyConnection",
    "BlockingSource",
    "RequestTransaction",
    "Source",
    "Stage",
    "run",
]

T = TypeVar("T")
AnyConnection: TypeAlias = AsyncConnection | Connection

logger = logging.getLogger("agensgraph_pool")

FIRST_ERROR_STATUS = 400
"""A lower status reports success, and so commits."""

_TOO_LATE = (
    "it is too late to roll back: once the route has answered, and in a WebSocket, each statement "
    "commits by itself. Check in a dependency or in the route, or use conn.transaction()"
)
_LEFT_OPEN = (
    "nothing was committed: a transaction() block was still open when the response began. "
    "End it first"
)


class Stage(Enum):
    RUNNING = auto()
    ROLLBACK_ONLY = auto()
    ENDING = auto()
    RAISED = auto()
    ANSWERED = auto()
    CLOSED = auto()


_RUNNING, _ROLLBACK_ONLY, _ENDING, _RAISED, _ANSWERED, _CLOSED = Stage


class BlockLeftOpen(psycopg.ProgrammingError):
    """A class of our own, so that the log may quote its text."""


class Source(Protocol):
    """One of a request's pools, and the way in which its adapter waits for it."""

    def borrow(self, holder: Scope) -> Awaitable[AnyConnection]: ...

    def give_back(self, conn: AnyConnection) -> Awaitable[None]: ...

    def call(self, method: Callable[..., Any], /, **options: Any) -> Awaitable[Any]:
        """Run a method of one of its connections."""


class BlockingSource:
    """A sync pool in a sync framework. Its coroutines never suspend."""

    def __init__(self, pool: ConnectionPool) -> None:
        self.pool = pool

    async def borrow(self, holder: Scope) -> Connection:
        return self.pool.getconn(holder=holder)

    async def give_back(self, conn: AnyConnection) -> None:
        assert isinstance(conn, Connection)
        self.pool.putconn(conn)

    async def call(self, method: Callable[..., Any], /, **options: Any) -> Any:
        return method(**options)


def run(steps: Coroutine[Any, Any, T]) -> T:
    """Run a method of a `RequestTransaction` whose sources are all blocking."""
    try:
        steps.send(None)
    except StopIteration as done:
        return done.value  # type: ignore[no-any-return]
    raise TypeError("run() takes only the steps of blocking sources")


class RequestTransaction:
    """At most one connection from each source. They commit in the order they were borrowed."""

    stage = _RUNNING
    failure: Exception | None = None
    """Why the commit failed. No success may be reported after it."""
    _has_stored = _is_cut_short = False
    route_scope: Scope | None = None
    """The innermost that a dependency or a middleware has opened around the route."""

    def __init__(self, scope: Scope, answered: bool = False) -> None:
        """A WebSocket is `answered` from the start: it has no transaction."""
        self.scope, scope.failed_route = scope, None
        if answered:
            self.stage = _ANSWERED
            scope.start_streaming()
        self.conns: dict[Source, AnyConnection] = {}
        self._dead: dict[Source, tuple[AnyConnection, Tenant | str]] = {}
        """The connections of a route that raised, each with its tenant or why that is unknown."""

    @property
    def is_open(self) -> bool:
        return self.stage is _RUNNING or self.stage is _ROLLBACK_ONLY

    @property
    def holds_more_than_reads(self) -> bool:
        """Whether its connections have work or a tenant that new ones would lack."""
        return any(
            borrow.has_uncommitted_write
            or borrow.carried
            or borrow.tenancy.named
            or (borrow.follower and borrow.follower.holds_work())
            for borrow in (conn.borrow for conn in self.conns.values())
        )

    # While the route runs.

    async def conn(self, source: Source, base: Scope) -> AnyConnection:
        """The request's connection from `source`, whose tenant is in the scope `base`.

        The adapter must let only one task or thread call this at a time.
        """
        if self.stage is _CLOSED:
            raise ReleasedConnection("this request has ended: borrow from the pool itself")
        scope, was_open = current_scope() or base, self.is_open
        # Under inherit=False it is still the request's connection, with its tenant and deadline.
        holder = scope if scope is base or base in scope.lineage() else base
        if not (conn := self.conns.get(source)):
            if not was_open and self.route_scope and holder in self.route_scope.lineage():
                holder = self.route_scope
            conn = await source.borrow(holder)
            if self.stage is _CLOSED or (was_open and self.stage is _RAISED):
                await source.give_back(conn)
                raise ReleasedConnection("the request ended while it waited for a connection")
            if not self.is_open:
                await self._start_detached(source, conn)
            self.conns[source] = conn
            if holder is scope and self.is_open:
                return conn
        if scope.request is base.request and not conn.closed:
            conn.borrow.take_tenant(scope, checks_lapsed=self.is_open)
        return conn

    async def _start_detached(self, source: Source, conn: AnyConnection) -> None:
        """A connection that is asked for after the route has the tenant that the route had."""
        try:
            if source in self._dead:
                dead, tenant = self._dead[source]
                if isinstance(tenant, str):
                    raise TenantError(tenant)
                conn.borrow.succeed(dead.borrow.tenancy, tenant)
            if not conn.try_detach():
                await source.call(conn.detach)
        except BaseException:
            await source.give_back(conn)
            raise

    def enclose_route(self, scope: Scope) -> None:
        """`scope` is a dependency's or a middleware's, whose parts the connections gain."""
        scope.enclose_route()
        self.route_scope = scope
        for conn in self.conns.values():
            if not conn.closed:
                conn.borrow.take_tenant(scope, checks_lapsed=True)

    def pending_work(self) -> list[Work]:
        """What a dependency may yet commit, though a success is about to be reported."""
        own = [
            ConnectionWork(conn) if isinstance(conn, Connection) else AsyncConnectionWork(conn)
            for conn in self.conns.values()
            if conn.borrow.transaction.depth
        ]
        return [work for work in (*own, *self.scope.enlisted()) if work.is_pending()]

    def note_failure(self, error: Exception) -> None:
        """Other work of the request has failed to commit."""
        self.failure = error

    def set_rollback(self) -> None:
        if self.is_open:
            self.stage = _ROLLBACK_ONLY
        elif self.stage is not _RAISED:
            raise RuntimeError(_TOO_LATE)

    # The route's end.

    async def answer(self, status: int) -> int:
        """The first status ends the transactions, or raises why not. Gives the status to send."""
        is_success = status < FIRST_ERROR_STATUS
        if self.is_open:
            await self._end(commit=is_success and self.stage is _RUNNING)
        if is_success and (self.stage is _ENDING or self.failure):
            status = 500
        if self.stage is _RAISED:
            self.stage = _ANSWERED
        if self.stage is _ANSWERED:
            self.scope.start_streaming()
        return status

    async def _end(self, commit: bool) -> None:
        self.stage, conns = _ENDING, [*self.conns.items()]
        if len(conns) > 1:
            # A commit that is bound to fail goes first, so that it takes the others with it.
            conns.sort(key=lambda each: not (each[1].closed or each[1].borrow.status == ABORTED))
        try:
            for source, conn in conns:
                if not conn.try_detach(commit=commit):
                    await self._detach(source, conn, commit)
        except BaseException as error:
            cancelled = CommitUnknown("the request's commit was cancelled part-way")
            self.failure = error if isinstance(error, Exception) else cancelled
            if self.stage is _ENDING:
                self.stage = _ROLLBACK_ONLY
            raise
        self._has_stored = commit and self.scope.may_have_committed
        if self.stage is _ENDING:
            self.stage = _ANSWERED

    async def _detach(self, source: Source, conn: AnyConnection, commit: bool) -> None:
        if conn.borrow.transaction.depth and not conn.is_in_others_block and not self.failure:
            raise BlockLeftOpen(_LEFT_OPEN)  # It would commit by itself later, whatever the status.
        try:
            await source.call(conn.detach, commit=commit)
        except Exception:
            if commit:
                raise
            with suppress(ReleasedConnection):  # A rollback that fails is done by returning.
                await source.give_back(conn)

    async def fail(self) -> None:
        """An exception has left the route. Its connections die, so its tasks cannot write on."""
        if not self.is_open:
            self._is_cut_short = self.stage is _ANSWERED
            return
        self.stage, conns, self.conns = _RAISED, self.conns, {}
        self.scope.failed_route = self.route_scope
        try:
            for source, conn in conns.items():
                self._dead[source] = conn, await _tenant_of(source, conn)
                if conn.autocommit and not (conn.idle or conn.closed):
                    self.scope.note_commit()  # A task's statement is under way.
        finally:
            await _give_back(conns)

    def cut_short(self) -> None:
        """The route or its response was cancelled, so what is still open must not be committed."""
        self._is_cut_short = True
        if self.is_open:
            self.stage = _ROLLBACK_ONLY

    def forbids_retry(self, status: int) -> bool:
        """Whether the client's status is an error after the route's write was stored. Logs it."""
        if is_misleading := self._has_stored and status >= FIRST_ERROR_STATUS:
            logger.error("%s answered %d after its write was committed", str(self.scope), status)
        return is_misleading

    async def close(self, completed: bool) -> None:
        """If the whole response was `completed`, commit what a session has written since."""
        conns, commits = self.conns, completed and self.stage is _ANSWERED
        self.stage, self.route_scope = _CLOSED, None
        try:
            for source, conn in conns.items() if commits and not self._is_cut_short else ():
                follower = conn.borrow.follower
                if (
                    not conn.autocommit or (follower and follower.holds_work())
                ) and not conn.closed:
                    await source.call(conn.commit)
        finally:
            await _give_back(conns)


async def _tenant_of(source: Source, conn: AnyConnection) -> Tenant | str:
    if not (conn.borrow.carried or conn.changed_settings):
        return conn.borrow.tenant
    try:
        return await source.call(conn.read_tenant)  # type: ignore[no-any-return]
    except psycopg.Error:
        return (
            "the role or the settings that the route set by SQL could not be read after it failed, "
            "so no connection can have its tenant. Give them as settings="
        )


async def _give_back(conns: dict[Source, AnyConnection]) -> None:
    """Return every connection, also if the task is cancelled meanwhile."""
    interruption = None
    for source, conn in conns.items():
        try:
            await source.give_back(conn)
        except ReleasedConnection:
            pass  # The route returned it.
        except BaseException as error:
            interruption = error
    if interruption:
        raise interruption
