"""What a borrower can do: the handle, which is a psycopg connection that holds a borrow."""

from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from functools import cached_property
from time import monotonic
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, TypeVar
from weakref import ref

import psycopg
from psycopg import pq, sql
from psycopg.abc import AdaptContext, Params, PQGen
from psycopg.pq.abc import PGresult
from psycopg.rows import TupleRow

from ... import _psycopg_internals as psycopg_internals
from ..._claim import Claim
from ..._deadline import Deadline, GivenDeadline, as_deadline
from ..._policy.options import Options
from ..._policy.settings import Tenant, check_settings, merged
from ..._query import UNKNOWN_SETTING, Dialect, Kind, SentStatement, Statement, bind
from ..._runtime import tasks as runtime
from ..._session.dates import reading_under
from ..._session.health import Health
from ..._session.transaction import IDLE, NO_OPENING
from ..._session.wire import Execution
from ..._values import Result, check_graph_name, load, load_batches
from ...errors import DeadlineExceeded, GraphNotFound
from ...scope import GRAPH
from ..backend import AsyncBackend
from ..borrowing import commits, session_state, statements
from ..borrowing.borrow import AsyncBorrow, Follower, Owner
from .bridge import AsyncBridge
from .cursor import cursor_class
from .info import AsyncBorrowInfo
from .stream import AsyncStream
from .transaction import AsyncTransaction

T = TypeVar("T")

_SCRIPT = Kind.SCRIPT
_DECODED_AT_ONCE = 2000
_LONGEST_STALL = 0.01
_RESET_WAIT = 1.0
_GRAPH_EXISTS = Statement(
    b"SELECT FROM pg_catalog.ag_graph WHERE graphname = $1", Kind.QUERY, reads_only=True
)


class AsyncConnection(psycopg_internals.ConnectionOverrides, psycopg.AsyncConnection[TupleRow]):
    """A borrowed connection: psycopg's, with Cypher. It is dead for good once returned."""

    borrow: AsyncBorrow
    first_dialect: Dialect
    """The dialect of its first backend, for while it is detached and has none."""
    cursor_factory: Any = psycopg.AsyncCursor
    server_cursor_factory: Any = psycopg.AsyncServerCursor

    # Statements.

    async def execute_query(
        self,
        query: str | sql.Composable,
        params: Params | None = None,
        *,
        skip_guards: Iterable[str] = (),
    ) -> Result:
        """Run Cypher, or SQL, and give all its rows. `skip_guards` adds to the pool's."""
        borrow = self.borrow
        backend = await borrow.enter_turn()
        try:
            session = backend.session
            dialect = session.dialect.without(skip_guards) if skip_guards else session.dialect
            statement = dialect.statement_for(query, params)
            if statement.kind is not _SCRIPT:
                if session.state.reports_stale and not session.speaks_utf8():
                    raise psycopg.NotSupportedError("execute_query() needs client_encoding UTF8")
                values, types, formats = bind(statement, params, self)
                threshold, most = self.prepare_threshold, self.prepared_max
                execution = Execution(statement, values, types, formats, query, threshold, most)
                result = await statements.run(borrow, backend, execution)
                if result.ntuples and borrow.pgconn.parameter_status(b"client_encoding") != b"UTF8":
                    borrow.check_live()
                    raise psycopg.NotSupportedError(statements.CHANGED_ENCODING)
                dates = borrow.backend and borrow.backend.session.date_settings
                context = reading_under(dates, self) if dates else self
                if result.ntuples > _DECODED_AT_ONCE:
                    return await _load_in_steps(borrow, result, context)
                return load(result, context)
        finally:
            borrow.leave_turn()
        return await _execute_script(self, query, params, skip_guards)

    def as_sent(
        self,
        query: str | sql.Composable,
        params: Params | None = None,
        *,
        skip_guards: Iterable[str] = (),
    ) -> SentStatement:
        """What `execute_query()` would send, with no I/O. It raises what that would refuse."""
        self.borrow.check_live()
        dialect = (
            backend.session.dialect if (backend := self.borrow.backend) else self.first_dialect
        )
        statement = dialect.without(skip_guards).statement_for(query, params)
        bind(statement, params, self)
        return SentStatement(statement.text.decode(), statement.guards)

    def stream(
        self, query: str | sql.Composable, params: Params | None = None, *, size: int = 1000
    ) -> AsyncGenerator[tuple[Any, ...]]:
        """Yield the rows of `execute_query()`, holding only `size` of them at a time."""
        self.borrow.check_live()
        return AsyncStream(self.borrow, self, size).open(query, params)

    if not TYPE_CHECKING:  # Type checkers keep psycopg's overloads.

        def cursor(self, name="", *, binary=False, scrollable=None, withhold=False, **options):
            self.borrow.check_live()
            if name:
                kind = cursor_class(self.server_cursor_factory, True)
                cursor = kind(self, name, scrollable=scrollable, withhold=withhold, **options)
            else:
                cursor = cursor_class(self.cursor_factory, False)(self, **options)
            if binary:
                cursor.format = pq.Format.BINARY
            return cursor

    @asynccontextmanager
    async def pipeline(self) -> AsyncIterator[psycopg.AsyncPipeline]:
        try:
            async with self.lock.around_pipeline(super().pipeline()) as pipeline:
                yield pipeline
        finally:
            if not self.borrow.sync_pipeline:
                psycopg_internals.forget_pipeline(self)

    async def notifies(
        self, *, timeout: float | None = None, stop_after: int | None = None
    ) -> AsyncGenerator[psycopg.Notify]:
        notifications = super().notifies(timeout=timeout, stop_after=stop_after)
        self.lock.listeners += 1
        try:
            async for notification in notifications:
                yield notification
                self.borrow.check_live()
        finally:
            self.lock.listeners -= 1
            await notifications.aclose()

    async def register_vectors(self) -> None:
        """Adapt the types of the pgvector extension. Call it from `configure=`."""
        try:
            from pgvector.psycopg import register_vector_async
        except ImportError as error:
            raise ImportError("vectors need an extra: install agensgraph-pool[vector]") from error
        await register_vector_async(self)

    # The tenant and the budget.

    async def graph(self, name: str | None) -> None:
        """Use another graph, or the pool's own, for the rest of this borrow, rollbacks or not."""
        if name is not None:
            await self.require_graph(name)
        self.use_graph(name)

    async def require_graph(self, name: str) -> None:
        """Raise GraphNotFound if there is none of that name."""
        await _require_graph(self.borrow, check_graph_name(name))

    def use_graph(self, name: str | None) -> None:
        """`graph()` with no I/O: a missing graph fails at the next statement."""
        self.borrow.check_live()
        self.borrow.use_graph(None if name is None else check_graph_name(name))
        self.borrow.tenancy.named.add(GRAPH)

    async def read_tenant(self) -> Tenant:
        """The graph, role and settings in force, local ones and those of functions included."""
        return await session_state.read_tenant(self.borrow)

    def use_tenant(self, tenant: Tenant) -> None:
        """Put what `read_tenant()` gave in force, from the next statement on."""
        self.use_graph(tenant.graph)
        self.borrow.tenancy.named.update(dict(self.borrow.tenant.settings + tenant.settings))
        self.borrow.use_settings(tenant.settings)

    @property
    def graph_name(self) -> str | None:
        """The graph that was chosen for this borrow, or None for the pool's own."""
        return self.borrow.tenant.graph

    @property
    def settings(self) -> Mapping[str, Any]:
        """The borrow's `settings=`. Those assigned are merged by name, so none can drop a role."""
        return MappingProxyType(dict(self.borrow.tenant.settings))

    @settings.setter
    def settings(self, settings: Mapping[str, Any]) -> None:
        self.borrow.check_live()
        checked = check_settings(settings)
        self.borrow.use_settings(merged(self.borrow.tenant.settings, checked))
        self.borrow.tenancy.named.update(dict(checked))

    @property
    def deadline(self) -> Deadline:
        """The budget in force. It may be replaced."""
        return self.borrow.current_deadline()

    @deadline.setter
    def deadline(self, deadline: GivenDeadline) -> None:
        self.borrow.set_deadline(as_deadline(deadline))

    @property
    def statement_budget(self) -> float | None:
        """When set, each statement, stream or transaction gets a new deadline of this length."""
        return self.borrow.statement_budget

    @statement_budget.setter
    def statement_budget(self, seconds: float | None) -> None:
        self.borrow.statement_budget = seconds

    # Transactions.

    def transaction(  # type: ignore[override]
        self, savepoint_name: str | None = None, force_rollback: bool = False
    ) -> AsyncTransaction:
        """A transaction, or a savepoint if the borrow is one already."""
        self.borrow.check_live()
        return AsyncTransaction(self, savepoint_name, force_rollback)

    async def commit(self) -> None:
        commits.check_may_end(self.borrow, "commit")
        self.borrow.check_commit()
        await _end(self.borrow, commits.end_transaction, commit=True)

    async def rollback(self) -> None:
        commits.check_may_end(self.borrow, "rollback")
        await _end(self.borrow, commits.end_transaction, commit=False)

    @property
    def follower(self) -> Follower | None:
        """An adapter's object that hears of each block, commit, rollback and `detach()`."""
        return self.borrow.follower

    @follower.setter
    def follower(self, follower: Follower | None) -> None:
        self.borrow.follower = follower

    @property
    def is_in_others_block(self) -> bool:
        """Whether another task has a `transaction()` open, whose end a statement would wait for."""
        return self.borrow.turns.excludes_caller()

    @property
    def managed(self) -> bool:
        """Whether a `with` or a framework ends the transaction, so `transaction()` cannot."""
        return self.borrow.managed

    @managed.setter
    def managed(self, managed: bool) -> None:
        self.borrow.is_managed = managed

    async def set_autocommit(self, value: bool) -> None:
        self.borrow.check_between_transactions("autocommit")
        self.borrow.transaction.autocommit = bool(value)

    async def set_isolation_level(self, value: psycopg.IsolationLevel | None) -> None:
        psycopg_internals.set_characteristic(self, "isolation_level", value)

    async def set_read_only(self, value: bool | None) -> None:
        psycopg_internals.set_characteristic(self, "read_only", value)

    async def set_deferrable(self, value: bool | None) -> None:
        psycopg_internals.set_characteristic(self, "deferrable", value)

    async def tpc_begin(self, xid: psycopg.Xid | str) -> None:
        async with self.lock.pinned():
            self.lock.check_psycopg_may_end()
            await super().tpc_begin(xid)

    async def tpc_prepare(self) -> None:
        self.lock.expect_end(commit=True)
        await super().tpc_prepare()

    async def tpc_commit(self, xid: psycopg.Xid | str | None = None) -> None:
        self.lock.expect_end(commit=True)
        await super().tpc_commit(xid)

    async def tpc_rollback(self, xid: psycopg.Xid | str | None = None) -> None:
        self.lock.expect_end(commit=False)
        await super().tpc_rollback(xid)

    # Its condition.

    @property
    def may_have_committed(self) -> bool:
        """Whether a write may be stored by now, so that repeating the work is not safe."""
        return self.borrow.may_have_committed

    @property
    def last_was_read(self) -> bool:
        """Whether the last statement plainly only read, and left nothing on the session."""
        return self.borrow.last_was_read

    @property
    def changed_settings(self) -> frozenset[str]:
        """The settings whose values `detach()` has yet to read. "" stands for unknown ones."""
        names = self.borrow.carried.names if self.borrow.carried else ()
        return frozenset(
            names or [UNKNOWN_SETTING][: session_state.has_unread_settings(self.borrow)]
        )

    @property
    def shares_server(self) -> bool:
        """Whether a pooler may run each transaction on another server connection."""
        backend = self.borrow.backend
        return backend.session.state.shared if backend else self.borrow.last_was_shared

    @property
    def idle(self) -> bool:
        """Whether no transaction is open and no statement is running."""
        return self.borrow.status == IDLE and not self.borrow.turns.locked()

    @property
    def closed(self) -> bool:
        return self.borrow.closed

    @property
    def broken(self) -> bool:
        return self.borrow.broken

    @property
    def info(self) -> psycopg.ConnectionInfo:
        self.borrow.check_live()
        return AsyncBorrowInfo(self.borrow)

    def fileno(self) -> int:
        self.borrow.check_live()
        return super().fileno()

    # Stopping and ending.

    async def detach(self, *, commit: bool = True) -> None:
        """End the transaction and give the connection back, but stay usable.

        From here on each statement, stream or `transaction()` is a borrow of its own, with the
        settings and the role that the borrower has set.
        """
        if self.borrow.follower:
            commits.check_may_end(self.borrow, "detach")
        if commit and not self.borrow.claim.is_scopes_own:
            self.borrow.check_commit()
        await _end(self.borrow, _detach, commit)

    def try_detach(self, *, commit: bool = True) -> bool:
        """Like `detach()`, but does nothing and gives False if that would have to wait."""
        return commits.try_detach(self.borrow, commit)

    async def close(self) -> None:
        """Close the connection, so that it is not lent again. With `close_returns`, return it."""
        if self.borrow.options.close_returns and not self.borrow.has_ended:
            await give_back(self.borrow)
        elif not self.closed:
            self.borrow.close()

    def cancel(self) -> None:
        """Stop the running statement. It fails with QueryCanceled, and the connection is kept."""
        with _cancelling(self.borrow):
            super().cancel()

    async def cancel_safe(self, *, timeout: float = 30.0) -> None:
        with _cancelling(self.borrow):
            await super().cancel_safe(timeout=timeout)

    # psycopg does all its own I/O through these two.

    @cached_property
    def lock(self) -> AsyncBridge:  # type: ignore[override]
        return AsyncBridge(self.borrow)

    async def wait(self, gen: PQGen[T], interval: float = 0.1, timeout: float | None = None) -> T:
        return await self.lock.wait(gen, timeout, psycopg_internals.pipeline_of(self))


def new_handle(
    owner: Owner | None, options: Options[Any], claim: Claim, backend: AsyncBackend
) -> AsyncConnection:
    client = backend.client
    conn: AsyncConnection = object.__new__(client.connection_class)
    conn.borrow = AsyncBorrow(owner, options, claim, backend, ref(conn))
    conn.first_dialect = backend.session.dialect
    if client.attributes or client.is_custom:
        client.initialise(conn)
    return conn


async def _end(
    borrow: AsyncBorrow, end: Callable[[AsyncBorrow, bool], runtime.Outcome[None]], commit: bool
) -> None:
    """End the transaction by `end`, and with it the work that its follower holds."""
    if not (follower := borrow.follower):
        return await end(borrow, commit)
    await borrow.wait_for_others()
    if commit:
        try:
            await follower.flush()
        except Exception:
            await _end(borrow, end, commit=False)
            raise
    kept = False
    try:
        await end(borrow, commit)
        kept = commit
    finally:
        await follower.ended(None, kept)


async def _detach(borrow: AsyncBorrow, commit: bool) -> None:
    if not commits.try_detach(borrow, commit):
        await commits.detach(borrow, commit)


async def give_back(borrow: AsyncBorrow) -> None:
    """End a borrow by hand. What it has not committed is rolled back."""
    try:
        if borrow.pins and not borrow.last_was_read:
            await commits.keep_streams_write(borrow)
        commits.warn_of_lost_write(borrow)
    finally:
        reset = borrow.end()
    if reset:
        await wait_for_reset(reset, borrow)


async def wait_for_reset(done: runtime.Signal, borrow: AsyncBorrow) -> None:
    """A quick `reset=` has run when the return ends, and a slow one holds nobody up for long."""
    await done.wait(min(borrow.deadline.expires_at, monotonic() + _RESET_WAIT))


async def _execute_script(
    conn: AsyncConnection, query: Any, params: Params | None, skip_guards: Iterable[str]
) -> Result:
    if params or skip_guards:
        needs = "parameters need" if params else "skip_guards= needs"
        raise psycopg.ProgrammingError(
            f"{needs} a single statement: send each with its own execute_query()"
        )
    async with conn.lock.pinned():
        cursor = await conn.execute(query, params)
        await cursor.set_result(-1)
        assert cursor.pgresult
        return load(cursor.pgresult, conn)


async def _load_in_steps(borrow: AsyncBorrow, result: PGresult, context: AdaptContext) -> Result:
    """A large result must neither stall the event loop nor outlast the deadline."""
    paused_at = monotonic()
    # DeadlineExceeded would tell the caller of a committed write that nothing was stored.
    may_give_up = borrow.last_was_read or borrow.status != IDLE
    batches = load_batches(result, context)
    loaded = next(batches)
    for batch in batches:
        loaded.records.extend(batch.records)
        if (now := monotonic()) - paused_at > _LONGEST_STALL:
            if may_give_up and now >= borrow.deadline.expires_at:
                raise DeadlineExceeded("the deadline passed while the rows were being decoded")
            await runtime.let_others_run()
            paused_at = monotonic()
    return loaded


async def _require_graph(borrow: AsyncBorrow, name: str) -> None:
    backend = await borrow.enter_turn()
    chosen, has_graphs = borrow.tenant.graph, backend.session.has_graphs
    is_between = borrow.status == IDLE
    if is_between:
        borrow.use_graph(None)  # The borrow's present graph need not exist.
    try:
        asking = Execution(_GRAPH_EXISTS, [name.encode()], (0,), prepare_threshold=0)
        if not (has_graphs and (await statements.run(borrow, backend, asking, NO_OPENING)).ntuples):
            raise GraphNotFound.named(name, on_agensgraph=has_graphs)
    finally:
        if is_between:
            borrow.use_graph(chosen)
        borrow.leave_turn()


@contextmanager
def _cancelling(borrow: AsyncBorrow) -> Iterator[None]:
    """A cancel request on its way must not meet the next borrower's statement."""
    backend = borrow.backend
    borrow.check_live()
    if backend:
        backend.exchanges += 1
    try:
        yield
    finally:
        if backend:
            backend.exchanges -= 1
            backend.session.mark(Health.SUSPECT)
