"""What psycopg sends by itself (scripts, COPY, executemany, pipelines, named cursors), kept within
the borrow's promises. The bridge is the handle's `lock`, which psycopg takes for each operation."""

from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from enum import Enum
from math import inf
from time import monotonic
from typing import Any, TypeVar

import psycopg
from psycopg import generators, pq
from psycopg.abc import PQGen
from psycopg.pq.abc import PGconn

from ... import _psycopg_internals as psycopg_internals
from ..._policy.settings import Tenant
from ..._query import Statement, move_caret
from ..._runtime import Expired
from ..._session.effects import (
    COMMIT,
    NO_STATEMENT,
    ROLLBACK,
    TransactionEffects,
    effects_for,
    goes_on_after_rollback,
    runs_query,
    starts_with_commit,
)
from ..._session.failures import WRITABLE_CHECK, refused_write
from ..._session.framing import NESTED
from ..._session.health import Health
from ..._session.retries import as_retryable
from ..._session.running import preamble
from ..._session.session import Session
from ..._session.transaction import ABORTED, IDLE, IN_TRANSACTION, Footprint
from ...errors import CommitUnknown, PoolerLimit, TransactionAborted
from ..backend import AsyncBackend
from ..borrowing import commits, session_state, statements
from ..borrowing.borrow import AsyncBorrow

T = TypeVar("T")

_ACTIVE = pq.TransactionStatus.ACTIVE
_PIPELINE_ABORTED = pq.PipelineStatus.ABORTED
_MOST_UNANSWERED = 1000
_TRANSACTION_ID = b"SELECT pg_catalog.pg_current_xact_id_if_assigned()"
_ENDS_ELSEWHERE = (
    "behind a pooler in transaction mode, or under rolled_back(), the pool has to end each "
    "transaction itself: use conn.commit() or conn.transaction(), not a BEGIN, COMMIT or ROLLBACK "
    "in a script or a pipeline, nor two-phase commit. If the pooler is in session mode, give the "
    'pool pooler="session"'
)
_UNDOES_TENANT = (
    "a ROLLBACK inside a script could undo this borrow's graph or settings for the rest of the "
    "script: use conn.rollback(), or send the statements one by one"
)
_SWALLOWED = (
    "an error in this pipeline was swallowed, and it also undid the statements since the sync "
    "before it. Call sync() after a write that must stand alone"
)
_UNFINISHED = (
    "notifies(), or a cursor's stream() or copy(), was left unfinished. Finish or close it inside "
    "the block"
)


class _Operation(Enum):
    STATEMENT = "one that psycopg reads to its end"
    STREAM = "cursor.stream()"
    COPY = "cursor.copy()"


class AsyncBridge:
    is_sending = False
    """Whether psycopg has begun a statement in this turn."""
    effects = NO_STATEMENT
    _operation = _Operation.STATEMENT
    _query: object = None
    _statement: Statement | None = None
    """The last statement that psycopg was seen to send."""
    _cypher: Statement | None = None
    """The Cypher that an error may belong to."""
    _may_hide_write = False
    """Whether a statement reads by its text, though a view or a row policy may write."""
    _began = 0.0
    _is_writable = False
    """Whether the server has just confirmed that the transaction may write."""
    listeners = 0
    """How many calls of `notifies()` are under way."""
    _lone_transaction = False
    """Whether a transaction is open only to carry one statement of psycopg's."""
    _pipeline: Any = None
    _unsynced = 0
    """How many statements the pipeline has taken since its last sync."""
    _pipeline_wrote = _pipeline_lost_write = False
    """In autocommit, an error also undoes the statements since the pipeline's last sync."""

    def __init__(self, borrow: AsyncBorrow) -> None:
        self._borrow = borrow
        self._unanswered: deque[tuple[object, tuple[str, ...], float]] = deque()

    @property
    def _session(self) -> Session:
        backend = self._borrow.backend
        self._borrow.check_live()
        assert backend
        return backend.session

    # The two ends of an operation.

    async def __aenter__(self) -> None:
        borrow = self._borrow
        backend = await borrow.enter_turn()
        try:
            backend = await borrow.settled(backend)
            backend.session.mark_used()
            await commits.end_stream_transaction(borrow, backend)
        except BaseException:
            borrow.leave_turn()
            raise

    async def __aexit__(self, error_type: object, error: BaseException | None, _: object) -> None:
        borrow = self._borrow
        query, self._query = self._query, None
        self._is_writable = False
        has_streamed = self._operation is _Operation.STREAM
        self.is_sending, self._operation = False, _Operation.STATEMENT
        # A stream that is closed early has not failed, unless closing it aborted something.
        if isinstance(error, GeneratorExit) and borrow.status != ABORTED:
            error = None
        try:
            if backend := borrow.backend:
                self._report(backend, query, error)
                if has_streamed and borrow.pgconn.transaction_status != _ACTIVE:
                    await commits.undo(borrow, backend, _leave_single_row_mode(backend.pgconn))
                await self._after_operation(backend, error is None)
        finally:
            borrow.leave_turn()

    def _report(self, backend: AsyncBackend, query: object, error: BaseException | None) -> None:
        """A pipeline's statements, those of executemany() too, end when their answers are in."""
        if query is not None:
            guards = self._statement.guards if self._statement else ()
            self._unanswered.append((query, guards, self._began))
        is_busy = self._borrow.sync_pipeline and backend.pgconn.transaction_status == _ACTIVE
        if error or not is_busy or len(self._unanswered) >= _MOST_UNANSWERED:
            while self._unanswered:
                statements.report(self._borrow, backend, *self._unanswered.popleft(), error)

    async def _after_operation(self, backend: AsyncBackend, succeeded: bool) -> None:
        borrow, session, effects = self._borrow, backend.session, self.effects
        self._note_effects(session, succeeded)
        if (pipeline := self._pipeline) and not pipeline.is_synced:
            # Only a sync tells the transaction's status, on which the next preamble depends.
            if succeeded and (effects.begins or effects.ends or effects.rolls_back):
                await self._sync_pipeline()
            return
        lone = self._lone_transaction
        self._forget_statements()
        if backend.pgconn.transaction_status == _ACTIVE and session.health < Health.INTERRUPTED:
            borrow.interrupt()  # A COPY was left half read.
            if succeeded and effects.writes and session.status == IDLE:
                raise CommitUnknown("this COPY's write may not be stored: read it to its end")
        if self._may_hide_write and succeeded:
            await self._look_for_write(backend)
        if lone:
            # In a pipeline, the error that aborted it has been raised already.
            stands = succeeded and not (pipeline and session.status == ABORTED)
            await (
                commits.commit_now(borrow, backend)
                if stands
                else commits.roll_back(borrow, backend)
            )
        elif session.status == IDLE:
            session.state.committed()
            if not borrow.transaction.depth:  # A script may have ended the transaction.
                borrow.transaction.end()
            if succeeded:
                await session_state.keep_settings(borrow, backend)

    def _forget_statements(self) -> None:
        self.effects, self._cypher, self._unsynced = NO_STATEMENT, None, 0
        self._lone_transaction = self._pipeline_wrote = False

    async def _look_for_write(self, backend: AsyncBackend) -> None:
        borrow, session = self._borrow, backend.session
        self._may_hide_write = False
        if session.status != IN_TRANSACTION or session.broken or session.framing is NESTED:
            return
        is_known = borrow.transaction.footprint is Footprint.WROTE
        if not is_known and any(await borrow.exchange(backend, session.ask(_TRANSACTION_ID))):
            borrow.note_write(session)

    def _note_effects(self, session: Session, succeeded: bool) -> None:
        borrow, effects = self._borrow, self.effects
        if effects.spoils_prepared:
            session.reset.distrust_prepared()
            session.state.reports_stale = True
        if effects.rolls_back or not succeeded:
            session.state.rolled_back(to_savepoint=session.status != IDLE and not effects.ends)
        if effects.commits:
            borrow.note_commit()
        if effects.writes:
            borrow.writes += succeeded
            borrow.note_write(session)
        if session.status != IDLE:
            borrow.transaction.note(Footprint.UNKNOWN)

    @asynccontextmanager
    async def pinned(self) -> AsyncIterator[None]:
        """Keep one backend, ready for psycopg, across several turns."""
        async with self:
            self._borrow.pin()
        try:
            yield
        finally:
            self._borrow.unpin()

    # What psycopg is about to send.

    async def check_writable(self) -> None:
        await statements.ask(self._borrow, WRITABLE_CHECK)
        self._is_writable = True

    def expect_stream(self) -> None:
        self._operation = _Operation.STREAM

    def expect_copy(self, query: object) -> None:
        """Keep the query as written, since psycopg puts a COPY's parameters into its text."""
        self._operation, self._query = _Operation.COPY, query

    def preamble(self, tenant: Tenant | None = None) -> tuple[list[bytes], bool]:
        """The commands that must come first, and whether they begin a transaction."""
        borrow, session = self._borrow, self._session
        transaction, was_idle = borrow.transaction, session.status == IDLE
        alone = was_idle and transaction.autocommit and not transaction.depth
        # In autocommit psycopg would not notice a stream's commit that fails after the last row.
        wrapped = alone and (session.framing.wraps or self._operation is _Operation.STREAM)
        # A limit on the server would count all of an export's fetches together.
        exports = self._operation is not _Operation.STATEMENT and borrow.renews_deadline
        expires_at = inf if exports else borrow.deadline.expires_at
        opens = bool(transaction.pending) or (was_idle and (wrapped or not alone))
        # A session that has ended already must be found out before a write is sent.
        pings = alone and not (wrapped or self._pipeline) and self._has_news()
        tenant = borrow.tenant_in_force() if tenant is None else tenant
        commands = preamble(session, transaction, tenant, expires_at, wrapped)
        if session.plans.is_due and session.status != ABORTED:
            commands += session.plans.discard()
        self._lone_transaction |= wrapped
        self.is_sending, self._began = True, monotonic()
        if not self._unsynced:
            self.effects = NO_STATEMENT
        borrow.note_failed(None, None)
        return [b"SELECT"] * pings + commands, opens or pings

    def _has_news(self) -> bool:
        backend = self._borrow.backend
        return backend is not None and backend.watcher.readable()

    def see(self, statement: Statement, values: Any, query: object) -> None:
        """Note what the statement that psycopg is about to send will do, or refuse it."""
        borrow, session, effects = self._borrow, self._session, effects_for(statement)
        lasts = session.status != IDLE and not self._lone_transaction
        # In a pipeline, which executemany() has too, the preamble stands or falls with the rest.
        if session.status == IDLE and not session.pgconn.pipeline_status:
            session.state.committed()
        statements.admit(borrow, session, statement, values, lasts)
        if effects.ends or effects.rolls_back or effects.begins:
            self._check_transaction_control(statement, effects)
        if statement.refused_read_only and self._is_read_only(session):
            raise refused_write()
        borrow.note_unwatched(statement)
        session.plans.note(statement, values)
        session.plans.ran_unwatched(may_have_planned=True)
        if statement.cypher and not (self._cypher and self._cypher.merges):
            self._cypher = statement
        if statement.reads_only and runs_query(statement):
            self._may_hide_write = session.status != IDLE
            if session.status == IDLE and self._operation is _Operation.STATEMENT:
                borrow.note_commit()  # Its transaction will be over before we can ask.
        if self._pipeline:
            self._unsynced += 1
            self._pipeline_wrote |= effects.writes
            effects = effects._replace(writes=True)  # An earlier statement may have written.
        self.effects, self._statement = effects, statement
        self._query = query if self._query is None else self._query

    def _is_read_only(self, session: Session) -> bool:
        """For a cursor made by calling its class, which unlike ours has not asked the server."""
        if self._is_writable or session.pgconn.pipeline_status:
            return False
        begin = b"" if session.status == IDLE else self._borrow.transaction.begin
        by_default = session.pgconn.parameter_status(b"default_transaction_read_only") == b"on"
        return b"READ ONLY" in begin or (by_default and b"READ WRITE" not in begin)

    def _check_transaction_control(self, statement: Statement, effects: TransactionEffects) -> None:
        session, tenant = self._session, self._borrow.tenant_in_force()
        if effects.ends or (effects.begins and self._lone_transaction):
            self.check_psycopg_may_end()
        if session.status == ABORTED and starts_with_commit(statement):
            raise TransactionAborted
        # An aborted transaction takes no preamble.
        is_unsent = session.status == ABORTED and tenant != session.tenant
        if (is_unsent or session.state.rollback_undoes_tenant) and goes_on_after_rollback(
            statement
        ):
            raise psycopg.ProgrammingError(_UNDOES_TENANT)

    def check_psycopg_may_end(self) -> None:
        if self._session.framing.wraps:
            raise PoolerLimit(_ENDS_ELSEWHERE)

    def expect_end(self, commit: bool) -> None:
        """A two-phase transaction ends with no cursor, so `see` is not told."""
        if commit and self._borrow.status == ABORTED:
            raise TransactionAborted
        self.effects = COMMIT if commit else ROLLBACK

    # Waiting.

    async def wait(self, steps: PQGen[T], timeout: float | None, pipeline: Any) -> T:
        """Run one of psycopg's exchanges under the deadline."""
        borrow = self._borrow
        backend = borrow.backend  # Read first, since another thread may end the borrow at any time.
        borrow.check_usable()
        assert backend
        session, expires_at = backend.session, borrow.current_deadline().expires_at
        gives_up_at = expires_at if timeout is None else monotonic() + max(timeout, 0.001)
        backend.exchanges += 1
        try:
            return await backend.watcher.drive(steps, min(expires_at, gives_up_at))
        except psycopg.Error as error:
            _abandon(steps)
            session.lose_track()
            if pipeline and backend.pgconn.pipeline_status == _PIPELINE_ABORTED:
                is_implicit = session.status == IDLE or self._lone_transaction
                had_company = self._pipeline_wrote and self._unsynced > 1
                self._pipeline_lost_write |= is_implicit and had_company
            borrow.note_failed(self._cypher, error)
            borrow.fail(self._explain(session, error), self._may_commit(session))
        except BaseException as error:
            if backend.pgconn.transaction_status == _ACTIVE or pipeline:
                borrow.interrupt()
                if pipeline:
                    pipeline.pgconn = borrow.pgconn
            else:  # psycopg meets a missing or extra reply with a bare ValueError or IndexError.
                session.mark(Health.SUSPECT)
            _abandon(steps)
            if not isinstance(error, Expired):
                raise
            if gives_up_at < expires_at:
                raise psycopg_internals.WaitTimeout from None
            interrupted = session.health is Health.INTERRUPTED
            borrow.fail(error, interrupted and self._may_commit(session))
        finally:
            backend.exchanges -= 1
            session.refresh()

    def _explain(self, session: Session, error: psycopg.Error) -> Exception:
        if self._statement:
            move_caret(error, self._statement)
        explained = session.explain(error)
        return as_retryable(self._cypher, explained) if self._cypher else explained

    def _may_commit(self, session: Session) -> bool:
        return self.effects.commits or (self.effects.writes and session.status == IDLE)

    # Blocks that span several turns.

    @asynccontextmanager
    async def around_pipeline(self, theirs: Any) -> AsyncIterator[Any]:
        borrow = self._borrow
        async with self.pinned():
            blocks = borrow.turns.open_block()
            try:
                async with theirs if self._pipeline else self._outermost(theirs) as pipeline:
                    yield pipeline
            finally:
                borrow.turns.close_block(blocks)

    @asynccontextmanager
    async def _outermost(self, theirs: Any) -> AsyncIterator[Any]:
        self._pipeline_lost_write = False
        first_error = None
        try:
            async with theirs as self._pipeline:
                self._borrow.sync_pipeline = self._sync_pipeline
                try:
                    yield self._pipeline
                except BaseException as error:
                    first_error = error
                    raise
        except psycopg.OperationalError as error:
            # psycopg touches the connection as it unwinds, which must not hide the caller's error.
            if first_error is None or first_error is error:
                raise
            raise first_error from first_error.__cause__
        finally:
            del first_error  # A cycle through the traceback would keep a dropped handle's slot.
            await self._end_pipeline()
        if self._pipeline_lost_write:
            raise TransactionAborted(_SWALLOWED)

    async def _sync_pipeline(self) -> None:
        """Sync the open pipeline. The caller has the turn."""
        pipeline, backend = self._pipeline, self._borrow.backend
        succeeded = False
        try:
            await self.wait(psycopg_internals.sync_steps(pipeline), None, pipeline)
            succeeded = True
        finally:
            if backend and pipeline.is_synced:
                await self._after_operation(backend, succeeded)

    async def _end_pipeline(self) -> None:
        borrow, self._pipeline = self._borrow, None
        borrow.sync_pipeline = None
        if borrow.closed:
            self._forget_statements()
        else:
            with suppress(psycopg.OperationalError):
                borrow.pgconn.exit_pipeline_mode()  # Its last turn has entered it again.
            async with self:
                pass

    def is_left_unfinished(self) -> bool:
        """Whether an abandoned generator has the turn. Raises if that may have lost a write."""
        borrow = self._borrow
        if borrow.backend is None or (borrow.backend.exchanges and not self.listeners):
            return False
        if borrow.status != IDLE and not self._lone_transaction:
            raise TransactionAborted(f"nothing was committed: {_UNFINISHED}")
        if self.effects.writes:
            borrow.note_commit()
            raise CommitUnknown(f"the last statement may not be stored: {_UNFINISHED}")
        return True


def _leave_single_row_mode(pgconn: PGconn) -> PQGen[None]:
    """Only a query outside a pipeline ends the mode, and every batch of ours is a pipeline."""
    pgconn.send_query(b"")
    yield from generators.execute(pgconn)


def _abandon(steps: PQGen[Any]) -> None:
    """Close a generator of psycopg's now: its clean-up may fail, noisily if it is collected."""
    with suppress(psycopg.Error, RuntimeError):
        steps.close()
