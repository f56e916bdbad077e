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
from psycopg import pq
from psycopg.abc import PQGen

from .. import _psycopg_hooks as psycopg_hooks
from .._query import Kind, Statement
from .._runtime import Expired
from .._session.effects import COMMIT, NO_STATEMENT, ROLLBACK, effects_for
from .._session.health import Health
from .._session.session import Session
from .._session.transaction import ABORTED, IDLE, Footprint
from ..errors import CommitUnknown, PoolerLimit, TransactionAborted
from .backend import AsyncBackend
from .borrow import AsyncBorrow

T = TypeVar("T")

_ACTIVE = pq.TransactionStatus.ACTIVE
_PIPELINE_ABORTED = pq.PipelineStatus.ABORTED
_MOST_UNANSWERED = 1000
_ENDS_ELSEWHERE = (
    "behind a pooler in transaction mode, or under rolled_back(), the pool has to end each "
    "transaction itself: use conn.commit() or conn.transaction(), not a COMMIT or ROLLBACK in a "
    "script or a pipeline, nor two-phase commit. If the pooler is in session mode, give the pool "
    'pooler="session"'
)
_UNDOES_TENANT = (
    "a ROLLBACK inside a script would undo this borrow's graph or settings for the rest of the "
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
    _began = 0.0
    _listeners = 0
    _lone_transaction = False
    """Whether a transaction is open only to carry one statement of psycopg's."""
    _pipeline_wrote = _pipeline_lost_write = False
    """In autocommit, an error also undoes the statements since the pipeline's last sync."""

    def __init__(self, borrow: AsyncBorrow) -> None:
        self._borrow = borrow
        self._unanswered: deque[tuple[object, float]] = deque()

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
            await borrow.end_stream_transaction(backend)
        except BaseException:
            borrow.leave_turn()
            raise

    async def __aexit__(self, error_type: object, error: BaseException | None, _: object) -> None:
        borrow = self._borrow
        query, self._query = self._query, None
        self.is_sending, self._operation = False, _Operation.STATEMENT
        # A stream that is closed early has not failed, unless closing it aborted something.
        if isinstance(error, GeneratorExit) and borrow.status != ABORTED:
            error = None
        try:
            if backend := borrow.backend:
                self._report(backend, query, error)
                await self._after_operation(backend, error is None)
        finally:
            borrow.leave_turn()

    def _report(self, backend: AsyncBackend, query: object, error: BaseException | None) -> None:
        """A pipeline's statements, those of executemany() too, end when their answers are in."""
        if query is not None:
            self._unanswered.append((query, self._began))
        is_busy = self._borrow.in_pipeline and backend.pgconn.transaction_status == _ACTIVE
        if error or not is_busy or len(self._unanswered) >= _MOST_UNANSWERED:
            while self._unanswered:
                self._borrow.report(backend, *self._unanswered.popleft(), error)

    async def _after_operation(self, backend: AsyncBackend, succeeded: bool) -> None:
        borrow, session, effects = self._borrow, backend.session, self.effects
        if effects.spoils_prepared:
            session.reset.distrust_prepared()
            session.state.forget_reports()
        if effects.rolls_back or not succeeded:
            session.state.rolled_back(to_savepoint=session.status != IDLE and not effects.ends)
        if effects.commits:
            borrow.note_commit()
        if effects.writes:
            borrow.note_write(session)
        if session.status != IDLE:
            borrow.transaction.note(Footprint.UNKNOWN)
        if borrow.in_pipeline:
            return
        self.effects = NO_STATEMENT
        lone, self._lone_transaction = self._lone_transaction, False
        if backend.pgconn.transaction_status == _ACTIVE and session.health < Health.INTERRUPTED:
            borrow.interrupt()  # A COPY was left half read.
            if succeeded and effects.writes and session.status == IDLE:
                raise CommitUnknown("this COPY's write may not be stored: read it to its end")
        if lone:
            await (borrow.commit(backend) if succeeded else borrow.roll_back(backend))
        elif session.status == IDLE:
            session.state.committed()
            borrow.note_transaction_ended()
            if succeeded:
                await borrow.keep_settings(backend)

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

    def expect_stream(self) -> None:
        self._operation = _Operation.STREAM

    def expect_copy(self, query: object) -> None:
        """By the time that we see its text, its parameters are in it."""
        self._operation, self._query = _Operation.COPY, query

    def preamble(self) -> tuple[list[bytes], bool]:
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
        commands = session.preamble(
            transaction, borrow.tenant_in_force(), expires_at, True, wrapped
        )
        session.state.forget_plans()  # Nothing will show whether this statement switches graph.
        self._lone_transaction |= wrapped
        self.is_sending, self.effects, self._began = True, NO_STATEMENT, monotonic()
        return commands, opens

    def see(self, statement: Statement, values: Any, query: object) -> None:
        borrow, session, effects = self._borrow, self._session, effects_for(statement)
        self.effects = NO_STATEMENT
        lasts = session.status != IDLE and not self._lone_transaction
        if session.status == IDLE and not borrow.in_pipeline:
            session.state.committed()  # psycopg has sent the preamble by itself.
        borrow.admit(session, statement, values, lasts)
        if effects.ends:
            self._check_can_end(effects.commits and not effects.rolls_back)
        undoes = effects.ends and effects.rolls_back and session.state.rollback_undoes_tenant
        if undoes and statement.kind is Kind.SCRIPT and statement.commands[-1].kind is not Kind.END:
            raise psycopg.ProgrammingError(_UNDOES_TENANT)
        borrow.note_unwatched(statement)
        self._pipeline_wrote |= effects.writes
        self.effects = effects._replace(writes=True) if borrow.in_pipeline else effects
        self._query = query if self._query is None else self._query

    def _check_can_end(self, commits: bool) -> None:
        if self._session.framing.wraps:
            raise PoolerLimit(_ENDS_ELSEWHERE)
        if commits and self._session.status == ABORTED:
            raise TransactionAborted

    def expect_two_phase(self) -> None:
        self._check_can_end(commits=False)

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
        backend.begin_exchange()
        try:
            return await backend.watcher.drive(steps, min(expires_at, gives_up_at))
        except psycopg.Error as error:
            _abandon(steps)
            session.lose_track()
            if pipeline and backend.pgconn.pipeline_status == _PIPELINE_ABORTED:
                self._pipeline_lost_write |= self._pipeline_wrote and session.status == IDLE
            borrow.fail(session.explain(error), self._may_commit(session))
        except BaseException as error:
            if backend.pgconn.transaction_status == _ACTIVE or pipeline:
                borrow.interrupt()
                if pipeline:
                    pipeline.pgconn = borrow.pgconn
            _abandon(steps)
            if not isinstance(error, Expired):
                raise
            if gives_up_at < expires_at:
                raise psycopg_hooks.WaitTimeout from None
            interrupted = session.health is Health.INTERRUPTED
            borrow.fail(error, interrupted and self._may_commit(session))
        finally:
            backend.end_exchange()
            session.refresh()

    def _may_commit(self, session: Session) -> bool:
        return self.effects.commits or (self.effects.writes and session.status == IDLE)

    # Blocks that span several turns.

    @asynccontextmanager
    async def around_pipeline(self) -> AsyncIterator[None]:
        borrow = self._borrow
        async with self.pinned():
            blocks, is_outermost = borrow.turns.open_block(), not borrow.in_pipeline
            if is_outermost:
                self._pipeline_wrote = self._pipeline_lost_write = False
            try:
                yield
            finally:
                borrow.turns.close_block(blocks)
            if self._pipeline_lost_write and is_outermost:
                raise TransactionAborted(_SWALLOWED)

    async def end_pipeline(self) -> None:
        """What each of its turns left for its end is done now."""
        borrow = self._borrow
        borrow.set_pipeline(None)
        if not borrow.closed:
            with suppress(psycopg.OperationalError):
                borrow.pgconn.exit_pipeline_mode()  # Its last turn has entered it again.
            async with self:
                pass

    def count_listener(self, change: int) -> None:
        self._listeners += change

    def is_left_unfinished(self) -> bool:
        """At the end of a block whose turn is taken. Raises if that may have lost a write."""
        borrow = self._borrow
        if borrow.backend is None or (borrow.backend.exchanges and not self._listeners):
            return False
        if borrow.status != IDLE and not self._lone_transaction:
            raise TransactionAborted(f"nothing was committed: {_UNFINISHED}")
        if self.effects.writes:
            borrow.note_commit()
            raise CommitUnknown(f"the last statement may not be stored: {_UNFINISHED}")
        return True


def _abandon(steps: PQGen[Any]) -> None:
    """Its clean-up may fail, and would do so noisily when collected."""
    with suppress(psycopg.Error, RuntimeError):
        steps.close()
