"""Ending a transaction. A commit that returns has committed, and a rollback cannot fail."""

import logging
import sys
from contextlib import suppress
from time import monotonic

import psycopg
from psycopg.abc import PQGen

from ..._runtime import Expired
from ..._session import ending
from ..._session.health import Health
from ..._session.transaction import ABORTED, IDLE, Footprint
from ..._session.wire import BAD
from ...errors import DeadlineExceeded, ReleasedConnection, TransactionAborted
from ..backend import AsyncBackend
from . import session_state
from .borrow import DETACHED, ENDED, HOOK, AsyncBorrow

logger = logging.getLogger("agensgraph_pool")


def check_may_end(borrow: AsyncBorrow, action: str) -> None:
    borrow.check_live()
    if borrow.transaction.two_phase:
        raise psycopg.ProgrammingError(
            f"{action}() cannot end a two-phase transaction: use tpc_commit()"
        )
    if borrow.transaction.depth and not borrow.turns.excludes_caller():
        raise psycopg.ProgrammingError(
            f"{action}() is not allowed inside a transaction() block, which ends by itself: "
            "leave the block, or raise psycopg.Rollback"
        )


async def end_transaction(borrow: AsyncBorrow, commit: bool) -> None:
    error, borrow.transaction.deferred_error = borrow.transaction.deferred_error, None
    if error and commit:
        await end_transaction(borrow, commit=False)
        raise error
    await borrow.take_turn(past_blocks=False)
    try:
        if borrow.has_ended:
            raise ReleasedConnection
        if backend := borrow.backend:
            await end_in_turn(borrow, backend, commit)
    finally:
        borrow.leave_turn()


async def end_in_turn(borrow: AsyncBorrow, backend: AsyncBackend, commit: bool) -> None:
    if borrow.sync_pipeline or borrow.transaction.is_for_stream:
        try:
            await finish_other_work(borrow, backend)
        except psycopg.Error:
            if commit:
                raise
    elif _end_without_waiting(borrow, backend, commit):
        with suppress(psycopg.OperationalError):  # The next statement finds out.
            backend.pgconn.flush()  # Or its locks would be held until then.
        return
    await (commit_now(borrow, backend) if commit else roll_back(borrow, backend))


def _end_without_waiting(
    borrow: AsyncBorrow, backend: AsyncBackend, commit: bool, reset_for: float = 0.0
) -> bool:
    """A transaction that only read has nothing that its end could fail to store."""
    session, transaction = backend.session, borrow.transaction
    if transaction.footprint or session.status == IDLE or session.status == ABORTED:
        return False
    if session.health or borrow.carried or monotonic() >= borrow.deadline.expires_at:
        return False
    if session.state.shared and not borrow.options.keeps_connections:
        return False  # A pooler drops what a client sent just before it hung up.
    if transaction.pending:
        transaction.end()
    return borrow.pgconn.status != BAD and ending.end_without_waiting(session, commit, reset_for)


async def commit_now(borrow: AsyncBorrow, backend: AsyncBackend, text: bytes | None = None) -> None:
    session, carried = backend.session, borrow.carried
    wrote = borrow.transaction.end() is Footprint.WROTE
    if session.status == IDLE:
        return
    if session.status == ABORTED:
        await roll_back(borrow, backend)
        raise TransactionAborted
    seen = None
    if not (carried and carried.has_unread):
        carried = None
    elif borrow.goes_on_elsewhere(session):
        seen = await session_state.read_settings(backend, carried, borrow.wind_up_by())
    if session.broken:
        session.status = IDLE  # The server has rolled back, or soon will.
        interrupted = session.health is Health.INTERRUPTED
        cause = "a statement was interrupted" if interrupted else "the connection was lost"
        is_late = interrupted and borrow.deadline.expired
        kind = DeadlineExceeded if is_late else psycopg.OperationalError
        raise kind(f"nothing was committed: {cause} first")
    if borrow.deadline.expired:
        await roll_back(borrow, backend)
        raise DeadlineExceeded("nothing was committed: the deadline had passed")
    if backend.watcher.readable():
        await borrow.exchange(backend, session.ask(b""))  # A loss now is no unknown outcome.
    await borrow.exchange(backend, ending.end(session, True, text), commits=wrote)
    if wrote:
        borrow.note_commit()
    if carried and borrow.goes_on_elsewhere(session):
        carried.committed(seen, borrow.phase is DETACHED or session.state.shared)
    await session_state.keep_lasting_parts(borrow, backend)


async def roll_back(borrow: AsyncBorrow, backend: AsyncBackend, text: bytes | None = None) -> None:
    session = backend.session
    borrow.transaction.end()
    if session.status != IDLE:
        await undo(borrow, backend, ending.end(session, False, text))
    if session.broken:
        session.status = IDLE  # The server has rolled back, or soon will.


async def undo(borrow: AsyncBorrow, backend: AsyncBackend, steps: PQGen[object]) -> None:
    """Rolling back never fails: where the server will not say so, closing does it."""
    if backend.session.broken:
        return
    try:
        await backend.drive(steps, borrow.wind_up_by())
    except (Expired, psycopg.Error):
        backend.session.mark(Health.FAILED)
        backend.watcher.hang_up()


async def finish_other_work(borrow: AsyncBorrow, backend: AsyncBackend) -> None:
    """Finish what is under way in a pipeline, and the transaction that only a stream needs."""
    if borrow.sync_pipeline:
        await borrow.sync_pipeline()
    await end_stream_transaction(borrow, backend)


async def end_stream_transaction(borrow: AsyncBorrow, backend: AsyncBackend) -> None:
    if borrow.transaction.is_for_stream:
        borrow.transaction.is_for_stream = False
        await (roll_back if borrow.status == ABORTED else commit_now)(borrow, backend)


async def keep_streams_write(borrow: AsyncBorrow) -> None:
    """In autocommit a stream that was left early must still commit, as any statement does."""
    transaction = borrow.transaction
    if transaction.autocommit and not transaction.depth and borrow.status != IDLE:
        await borrow.take_turn()  # The stream's finalizer may be committing at this moment.
        try:
            if borrow.backend:
                await end_stream_transaction(borrow, borrow.backend)
        finally:
            borrow.leave_turn()


def try_finish(borrow: AsyncBorrow, commit: bool = True) -> bool:
    """End the transaction if that needs no waiting. The backend's return must follow."""
    backend, transaction = borrow.backend, borrow.transaction
    if (
        transaction.deferred_error
        or transaction.depth
        or transaction.two_phase
        or borrow.turns.locked()
    ):
        return False
    if backend is None or backend.session.status == IDLE:
        return borrow.phase is not ENDED
    if borrow.pins:
        return False
    options, budget = borrow.options, borrow.current_deadline().total
    # reset= must come first, and another thread's statement could miss what a hook has set.
    has_hooks = options.reset or options.setup or backend.reconfigures
    resets = options.keeps_connections and not has_hooks
    return _end_without_waiting(borrow, backend, commit, budget if resets else 0.0)


async def finish(borrow: AsyncBorrow) -> None:
    """Commit at the end of a borrow's block."""
    if not borrow.transaction.deferred_error:
        if borrow.backend is None:
            return borrow.check_live()
        borrow.backend.session.dead_cursors += borrow.transaction.cursors
        check_may_end(borrow, "commit")
        borrow.check_commit()
    if borrow.status != IDLE and not borrow.claim.is_scopes_own:
        borrow.drop_carried()
    return await end_transaction(borrow, commit=True)


def try_detach(borrow: AsyncBorrow, commit: bool) -> bool:
    if (
        borrow.phase is HOOK
        or borrow.may_have_state
        or (borrow.follower and borrow.follower.holds_work())
        or session_state.has_unread_settings(borrow)
        or not try_finish(borrow, commit)
    ):
        return False
    borrow.become_detached()
    return True


async def detach(borrow: AsyncBorrow, commit: bool) -> None:
    check_may_end(borrow, "detach")
    if borrow.phase is HOOK:
        raise psycopg.ProgrammingError("a hook cannot detach() the connection it is setting up")
    if borrow.was_detached and borrow.is_trusted and borrow.carried:
        borrow.carried.seen_before_commit = None  # Only a route's local settings outlast a commit.
    try:
        if session_state.has_unread_settings(borrow):
            await session_state.keep_all_settings(borrow, borrow.ensure_carried())
        await end_transaction(borrow, commit)
        if borrow.may_have_state:
            await session_state.look_for_state(borrow)
    finally:
        borrow.become_detached()


def warn_of_lost_write(borrow: AsyncBorrow) -> None:
    if borrow.has_uncommitted_write and not borrow.closed and sys.exception() is None:
        name = borrow.options.name
        logger.warning("pool %r rolled back a transaction left open at putconn()", name)
