"""The pools."""

import logging
from collections.abc import Callable, Iterable, Mapping
from functools import partial, wraps
from os import getpid
from typing import TYPE_CHECKING, Any, Self, TypeVar
from weakref import finalize, ref

import psycopg
import psycopg_pool
from msgspec import Struct
from psycopg import sql
from psycopg.abc import Params

from .._claim import Claim
from .._deadline import Deadline, GivenDeadline, as_deadline, seconds_from
from .._policy.holders import Holder, calling_line
from .._policy.notifications import Backlog, check_channels
from .._policy.options import DEFAULT_TIMEOUT, Options, forward_options, on_new_pool
from .._policy.settings import NO_TENANT, Tenant, check_settings
from .._policy.stats import Stats
from .._runtime import tasks as runtime
from .._session.restarts import ServerHistory, is_outage
from .._session.retries import Retries
from .._tenancy import check_new_borrow, named_by
from .._values import Result, check_graph_name
from ..errors import PoolClosed, PoolTimeout, ReleasedConnection
from ..http import describe, is_connection_loss, unwrapped
from ..scope import NOTHING, Inherited, Scope, current_scope
from .backend import AsyncBackend
from .borrowing import commits
from .handle.connection import AsyncConnection, give_back, wait_for_reset
from .handle.work import AsyncConnectionWork
from .lending.lender import AsyncLender
from .lending.supply import AsyncKeepingSupply, AsyncNullSupply, AsyncSandboxSupply, AsyncSupply
from .lending.user_hooks import Hook
from .listener import AsyncFeed, AsyncListener, AsyncSubscription

logger = logging.getLogger("agensgraph_pool")

T = TypeVar("T")
GivenSettings = Mapping[str, Any] | None

_inherited: list[AsyncLender] = []
"""A parent process's lenders. Finalizing them could touch its event loop, or wait on its locks."""


class AsyncBorrowContext(Struct, eq=False):
    """`pool.connection()`: commits at its end, rolls back on an exception, and returns."""

    _lend: Callable[[Claim], runtime.Outcome[AsyncConnection]]
    _claim: Claim
    _conn: AsyncConnection | None = None

    async def __aenter__(self) -> AsyncConnection:
        if self._conn:
            raise RuntimeError("this borrow is in use: call pool.connection() for each block")
        self._conn = await self._lend(self._claim)
        return self._conn

    async def __aexit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        conn = self._conn
        assert conn
        borrow = conn.borrow
        if borrow.exit_taker and error_type is None:
            borrow.exit_taker(self.__aexit__)
            await conn.detach()
            return
        try:
            if borrow.follower and error_type is None:
                await conn.commit()  # Which flushes its sessions.
            must_wait = error_type is None and not commits.try_finish(borrow)
            if must_wait and not (borrow.turns.locked() and conn.lock.is_left_unfinished()):
                await commits.finish(borrow)
        finally:
            reset = borrow.end()
            self._conn = None
        if reset and (error_type is None or issubclass(error_type, Exception)):
            await wait_for_reset(reset, borrow)

    def __del__(self) -> None:
        # A KeyboardInterrupt can land before __exit__ has done anything.
        if conn := self._conn:
            conn.borrow.disown()


class _KeepingOptions(Options[Hook]):
    is_async = runtime.IS_ASYNC


class _NullOptions(_KeepingOptions):
    keeps_connections = False


if TYPE_CHECKING:
    _PsycopgPool = object
else:
    _PsycopgPool = psycopg_pool.AsyncConnectionPool


class AsyncConnectionPool(Options[Hook], _PsycopgPool):
    """Keeps between `min_size` and `max_size` connections, and lends them out.

    It is a psycopg pool in type alone, for libraries that ask for one.
    """

    options: Options[Hook]
    _options_class = _KeepingOptions
    _usual_supply: type[AsyncSupply] = AsyncKeepingSupply

    if not TYPE_CHECKING:  # Type checkers see the options as the arguments.

        @wraps(Options.__init__)
        def __init__(self, *args, **kwargs):
            self._set_up(self._options_class(*args, **kwargs))

    def _set_up(self, options: Options[Hook]) -> None:
        self.options, self._supply = options, self._usual_supply
        self._stats, self._history = Stats(), ServerHistory()
        self._lender: AsyncLender | None = None
        self._listener: AsyncListener | None = None
        self._handed_over: list[AsyncBackend] = []
        """Under `rolled_back()`, the connection that the last lender left for the next."""
        self._openings: dict[int, runtime.Mutex] = {}
        """A lock around opening for each process, since a fork may copy one that is held."""
        self._is_open = self._was_opened = options.opens and runtime.IS_ASYNC
        for observer in on_new_pool:
            observer(self)
        if options.opens and not runtime.IS_ASYNC:
            self.open()  # type: ignore[unused-coroutine,unused-ignore]

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r} {'closed' if self.closed else 'open'}>"

    # Borrowing.

    def connection(
        self,
        timeout: float | None = None,
        deadline: GivenDeadline | None = None,
        graph: str | None = None,
        *,
        settings: GivenSettings = None,
        holder: Holder = None,
    ) -> AsyncBorrowContext:
        """Borrow a connection for a `with`. `holder` names the borrower when the pool is busy."""
        claim = _claim(deadline, graph, settings, holder or calling_line(), True, timeout)
        return AsyncBorrowContext(self._lend, claim)

    async def getconn(
        self,
        timeout: float | None = None,
        deadline: GivenDeadline | None = None,
        graph: str | None = None,
        *,
        settings: GivenSettings = None,
        holder: Holder = None,
    ) -> AsyncConnection:
        """Borrow a connection until `putconn()`."""
        claim = _claim(deadline, graph, settings, holder or calling_line(), False, timeout)
        return await self._lend(claim)

    def try_getconn(
        self,
        deadline: GivenDeadline | None = None,
        graph: str | None = None,
        *,
        settings: GivenSettings = None,
        holder: Holder = None,
    ) -> AsyncConnection | None:
        """Like `getconn()`, but None unless a connection can be lent with no waiting or I/O."""
        claim = _claim(deadline, graph, settings, holder or calling_line(), False)
        scope = holder if isinstance(holder, Scope) else current_scope()
        inherited, is_all = scope.known(self.options, bool(graph)) if scope else (NOTHING, True)
        lender = self._lender
        if not (is_all and lender and lender.is_here()):
            return None
        claim = self._admitted(claim, scope, inherited)
        return lender.lend_at_once(claim, pings_later=True)

    async def putconn(self, conn: AsyncConnection) -> None:
        """Return a connection. What it has not committed is rolled back."""
        if not isinstance(conn, AsyncConnection) or conn.borrow.options is not self.options:
            raise ValueError(f"this connection was not borrowed from the pool {self.name!r}")
        if conn.borrow.has_ended:
            raise ReleasedConnection("this connection has already been returned to its pool")
        if conn.borrow.exit_taker:
            conn.borrow.exit_taker(lambda *_: self.putconn(conn))
            await conn.detach(commit=False)
        else:
            await give_back(conn.borrow)

    async def execute_query(
        self,
        query: str | sql.Composable,
        params: Params | None = None,
        deadline: GivenDeadline | None = None,
        graph: str | None = None,
        *,
        settings: GivenSettings = None,
        skip_guards: Iterable[str] = (),
    ) -> Result:
        """Borrow, run one statement, commit and return."""
        claim = _claim(deadline, graph, settings, calling_line(), True)
        async with AsyncBorrowContext(self._lend, claim) as conn:
            lender = self._lender
            conn.borrow.run_one_statement(others_wait=bool(lender and lender.queue.waiters))
            if skip_guards:  # The method of a `connection_class` may not take it.
                return await conn.execute_query(query, params, skip_guards=skip_guards)
            return await conn.execute_query(query, params)

    async def run_transaction(
        self,
        work: Callable[[AsyncConnection], runtime.Outcome[T]],
        deadline: GivenDeadline | None = None,
        graph: str | None = None,
        *,
        settings: GivenSettings = None,
    ) -> T:
        """Run `work(conn)` in a transaction, again after a conflict or a lost connection.

        Work that may have committed is never repeated. With no deadline, the retries end after
        the pool's `timeout`.
        """
        self.options.check_function(work, "the function given to run_transaction()")
        claim, retries = _claim(deadline, graph, settings, calling_line(), True), None
        while True:
            # The scope also hears of what `work` commits on other connections.
            conn, attempt = None, Scope()
            try:
                async with attempt, AsyncBorrowContext(self._lend, claim) as conn:
                    retries = retries or Retries(conn.borrow.deadline, self.options.wait_limit)
                    conn.borrow.transaction.autocommit = True
                    async with conn.transaction() as transaction:
                        result = await work(conn)
                    if transaction.status is not transaction.Status.COMMITTED:
                        raise psycopg.Rollback
                    return result
            except Exception as raised:
                if not isinstance(error := unwrapped(raised), psycopg.Error):
                    raise
                retries = retries or Retries(claim.budget, self.options.wait_limit)
                retries.failures += 1
                merges = conn is not None and conn.borrow.merge_failed
                retryable = retries.lost_race(error, merges) or is_connection_loss(error)
                if not (retryable and retries.has_time()) or attempt.may_have_committed:
                    raise
            await runtime.sleep(retries.pause())

    def scope(
        self,
        deadline: GivenDeadline | None = None,
        graph: str | None = None,
        settings: GivenSettings = None,
        inherit: bool = True,
    ) -> Scope:
        """A scope whose borrows inherit a deadline and, from this pool, a graph and settings."""
        scope = Scope(deadline, inherit=inherit)
        scope.assign(self, graph, settings)
        if (outer := current_scope()) and (request := outer.request) and request.counts_every_scope:
            scope.announce()
        return scope

    async def _lend(self, claim: Claim) -> AsyncConnection:
        scope = claim.holder if isinstance(claim.holder, Scope) else current_scope()
        if scope:
            inherited, is_all = scope.known(self.options, bool(claim.tenant.graph))
            if not is_all:
                inherited = await scope.ainherited(self.options, bool(claim.tenant.graph))
            claim = self._admitted(claim, scope, inherited)
        elif claim.timeout or claim.deadline is None or self.options.chosen_by_requests:
            claim = self._admitted(claim, None, NOTHING)
        lender = self._lender
        if lender is None or lender.pid != getpid() or lender.loop is not runtime.current_loop():
            if runtime.forbids_workers() and self._is_open:
                return await self._lend_and_stop(claim)
            lender = await self._open_lender()
        conn = lender.lend_at_once(claim) or await lender.lend(claim)
        if scope and not claim.is_scopes_own:
            scope.enlist(conn, AsyncConnectionWork)
        return conn

    def _admitted(self, claim: Claim, scope: Scope | None, inherited: Inherited) -> Claim:
        if inherited or self.options.chosen_by_requests:
            check_new_borrow(self.options, scope, inherited, named_by(claim.tenant))
        return claim.resolved(scope, inherited, runtime.current_worker() if scope else None)

    async def _lend_and_stop(self, claim: Claim) -> AsyncConnection:
        """For uWSGI's master, which must have no thread of ours when it forks."""
        lender = self._new_lender(AsyncNullSupply)
        await lender.start(None)
        try:
            return await lender.lend(claim)
        finally:
            await lender.close(1.0)
            await runtime.join_workers(self.name, 1.0)

    def listen(self, *channels: str, max_queued: int = 10_000) -> AsyncFeed:
        """A feed of notifications, to enter with `with`. All feeds share one extra connection."""
        subscription = AsyncSubscription(check_channels(channels), Backlog(max_queued))
        return AsyncFeed(self._find_listener, subscription)

    async def _find_listener(self) -> AsyncListener:
        await self._open_lender()
        assert self._listener
        return self._listener

    # Opening and closing.

    @property
    def closed(self) -> bool:
        return not self._is_open

    async def open(self, wait: bool = False, timeout: float = DEFAULT_TIMEOUT) -> None:
        """Make a first connection, so that a wrong setting fails here, and start the pool."""
        deadline = Deadline(seconds_from(timeout, "timeout"))
        was_open = self._is_open
        await self._start(deadline)
        if wait:
            try:
                await self._fill(deadline)
            except BaseException:
                if not was_open:
                    await self.close(0.1)
                raise
        if runtime.forbids_workers() and (lender := self._detach_lender()):
            await lender.close(1.0)
            await runtime.join_workers(self.name, 1.0)

    async def start(self, wait: bool = False, timeout: float = DEFAULT_TIMEOUT) -> bool:
        """`open()` for an application's startup, which an outage of the database must not stop.

        True if this call opened the pool, and so the caller is the one to close it.
        """
        was_closed = self.closed
        try:
            await self.open(wait, timeout)
            if self._lender:
                await self._lender.require_graph(Deadline(timeout))
        except psycopg.Error as error:
            if not is_outage(error):
                raise
            logger.error("pool %r starts without its database: %s", self.name, describe(error))
            self.open_lazily()
        return was_closed

    def open_lazily(self) -> bool:
        """Open with no I/O: the first borrow connects. True if the pool was closed."""
        was_closed, self._is_open, self._was_opened = self.closed, True, True
        return was_closed

    async def wait(self, timeout: float = DEFAULT_TIMEOUT) -> None:
        """Wait until `min_size` connections exist."""
        await self._fill(Deadline(seconds_from(timeout, "timeout")))

    async def close(self, timeout: float = 5.0) -> None:
        """Close the idle connections now, and the lent ones as they come back."""
        self._is_open = False
        try:
            if self._listener and self._listener.is_here():
                await self._listener.close(timeout)
        finally:
            if self._current_lender() and (lender := self._detach_lender()):
                await lender.close(timeout)

    async def __aenter__(self) -> Self:
        await self.open()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def set_sandboxed(self, sandboxed: bool) -> None:
        """For `testing.rolled_back()`, which may call it from outside the pool's loop."""
        self._supply = AsyncSandboxSupply if sandboxed else self._usual_supply
        self._drop_lender()
        while self._handed_over:
            self._handed_over.pop().slot.shut()

    async def _start(self, connect_by: Deadline | None) -> AsyncLender:
        opening = self._openings.setdefault(getpid(), runtime.Mutex())
        if not opening.try_acquire():
            await opening.acquire(float("inf"))
        try:
            if lender := self._current_lender():
                return lender
            lender = self._new_lender(self._supply)
            await lender.start(connect_by)
            while self._handed_over:
                lender.supply.take_over(self._handed_over.pop())
            if not (self._is_open and self._listener and self._listener.is_here()):
                self._listener = AsyncListener(self.options, self._stats, self._history)
            self._closer = finalize(self, lender.close_soon)
            self._closer.atexit = False
            self._lender, self._is_open, self._was_opened = lender, True, True
            return lender
        finally:
            opening.release()

    def _new_lender(self, supply: type[AsyncSupply]) -> AsyncLender:
        on_long_outage = partial(_report_outage, ref(self))
        return AsyncLender(self.options, self._stats, self._history, supply, on_long_outage)

    async def _open_lender(self) -> AsyncLender:
        """The lender for this process and loop, which is started if there is none."""
        if not self._is_open:
            state = "closed" if self._was_opened else "not open yet: call open() first"
            raise PoolClosed(f"the pool {self.name!r} is {state}")
        return self._current_lender() or await self._start(None)

    async def _fill(self, deadline: Deadline) -> None:
        while (supply := (lender := await self._open_lender()).supply).ready < self.min_size:
            if not isinstance(supply, AsyncKeepingSupply):
                return
            if deadline.expired:
                raise PoolTimeout(
                    f"the pool {self.name!r} had {len(supply.slots)} of {self.min_size} "
                    f"connections after {deadline.total:g} s: {lender.why()}"
                )
            await runtime.sleep(0.002)

    def _own_lender(self) -> AsyncLender | None:
        """This process's lender. The id tells, as some servers fork without telling Python."""
        if (lender := self._lender) and lender.pid != getpid():
            _inherited.append(lender)
            self._detach_lender()
            self._stats = Stats()
            lender.abandon(hang_up=False)
        return self._lender

    def _current_lender(self) -> AsyncLender | None:
        lender = self._own_lender()
        if lender is None or lender.is_here():
            return lender
        if runtime.is_running(lender.loop):
            raise RuntimeError(
                f"the pool {self.name!r} is open on another event loop: make one pool for each loop"
            )
        self._drop_lender()
        return None

    def _drop_lender(self) -> None:
        """Let go of the lender from outside its loop. The next borrow starts another."""
        if self._own_lender() and (lender := self._detach_lender()):
            lender.abandon(hang_up=True)
            lender.close_soon()

    def _detach_lender(self) -> AsyncLender | None:
        lender, self._lender = self._lender, None
        if lender:
            self._closer.detach()
            if lender.pid == getpid():
                self._handed_over += lender.supply.hand_over()
        return lender

    # Upkeep.

    @property
    def generation(self) -> int:
        """Rises by one at each `invalidate()`."""
        return self._history.generation

    def invalidate(self) -> int:
        """Retire every present connection, without waiting, and give the new generation."""
        return self._history.invalidate()

    async def check(self) -> None:
        """Test the idle connections, and replace those that are broken."""
        await (await self._open_lender()).check()

    async def drain(self) -> None:
        """Replace every connection, the lent ones as they come back."""
        await (await self._open_lender()).drain()

    async def resize(self, min_size: int, max_size: int | None = None) -> None:
        self.options.set_sizes(min_size, max_size)
        if lender := self._current_lender():
            await lender.supply.resize()

    # Watching.

    @property
    def connection_error(self) -> str | None:
        """Why the last attempt to connect failed, or None if it succeeded."""
        return lender.connector.failure if (lender := self._own_lender()) else None

    @property
    def connections_lent(self) -> int:
        return len(lender.lent()) if (lender := self._own_lender()) else 0

    def is_held_by(self, scope: Scope) -> bool:
        """Whether the request or job that `scope` belongs to has one of the connections."""
        lent = lender.lent() if (lender := self._own_lender()) else ()
        return any((claim := slot.claim) and claim.root is (scope.root or scope) for slot in lent)

    @property
    def retired(self) -> int:
        """How many connections were closed for being of an older generation."""
        return self.get_stats()["connections_retired"]

    def get_stats(self, *, lifetime: bool = False) -> dict[str, int]:
        """The pool's figures. With `lifetime`, the counters ignore `pop_stats()`."""
        return self._measures() | self._stats.read(lifetime=lifetime)

    def pop_stats(self) -> dict[str, int]:
        """The same as `get_stats()`, after which the `COUNTERS` start again from zero."""
        return self._measures() | self._stats.read(pop=True)

    def _measures(self) -> dict[str, int]:
        lender = self._own_lender()
        return {
            "generation": self.generation,
            "pool_min": self.min_size,
            "pool_max": self.max_size,
            "pool_size": lender.supply.size if lender else 0,
            "pool_available": len(lender.queue.idle) + lender.supply.resting if lender else 0,
            "requests_waiting": len(lender.queue.waiters) if lender else 0,
        }


forward_options(AsyncConnectionPool)


class AsyncNullConnectionPool(AsyncConnectionPool):
    """Keeps no connection: opens one for each borrow, `max_size` at most, and closes it after."""

    _options_class = _NullOptions
    _usual_supply = AsyncNullSupply


def _claim(
    deadline: GivenDeadline | None,
    graph: str | None,
    settings: GivenSettings,
    holder: Holder,
    has_context: bool,
    timeout: float | None = None,
) -> Claim:
    """A borrower's arguments, checked."""
    tenant = NO_TENANT
    if graph is not None or settings is not None:
        tenant = Tenant(
            None if graph is None else check_graph_name(graph),
            () if settings is None else check_settings(settings),
        )
    if timeout is not None:
        timeout = seconds_from(timeout, "timeout")
    budget = None if deadline is None else as_deadline(deadline)
    return Claim(budget, tenant, holder, has_context, timeout)


def _report_outage(find_pool: Callable[[], AsyncConnectionPool | None]) -> None:
    """The pool is found weakly, so that background work does not keep a forgotten one alive."""
    if (pool := find_pool()) and pool.reconnect_failed:
        runtime.spawn(partial(pool.reconnect_failed, pool), f"{pool.name}-reconnect-failed")
