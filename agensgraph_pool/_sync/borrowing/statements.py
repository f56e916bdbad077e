# Generated from _async/borrowing/statements.py by `make sync`. Edit that file, not this one.
"""Running one statement, and trying again where nothing can be lost or repeated."""

from collections.abc import Sequence
from time import monotonic
from typing import NoReturn

import psycopg
from msgspec.structs import replace
from psycopg import pq
from psycopg.abc import Buffer
from psycopg.pq.abc import PGresult

from ..._policy import queries
from ..._policy.holders import name_of
from ..._query import Kind, Statement, move_caret, settings_named
from ..._runtime import Expired
from ..._runtime import threads as runtime
from ..._session import running
from ..._session.effects import effects_for
from ..._session.failures import NeverRan, has_failed_for
from ..._session.framing import NESTED
from ..._session.functions import NEW_FUNCTION
from ..._session.health import Health
from ..._session.read_only import check_read_only
from ..._session.retries import Retries, as_retryable, most_savepoints
from ..._session.session import Session
from ..._session.transaction import IDLE, NO_OPENING, Footprint, TransactionState
from ..._session.wire import Execution, Rows, rows_of
from ...errors import GraphNotFound, PoolerLimit
from ...http import is_connection_loss
from ..backend import Backend
from . import commits, session_state
from .borrow import DETACHED, HOOK, Borrow

_QUERY, _END = Kind.QUERY, Kind.END
CHANGED_ENCODING = (
    "the statement ran, but it changed client_encoding, so its rows cannot be read: leave it UTF8"
)
_ENDS_WITH_STATEMENT = (
    "each statement on this connection is a borrow of its own, as on a WebSocket or after the "
    "status line, so a local setting, a LISTEN, a session's lock or a temporary table would end "
    "with it. Use SET or settings=, put the work in `conn.transaction()`, or borrow from the pool"
)


def run(
    borrow: Borrow,
    backend: Backend,
    execution: Execution,
    opening: TransactionState | None = None,
) -> PGresult:
    """Run a statement during a turn, again where nothing can be lost or repeated.

    `opening` stands in for the borrower's own choice of whether to begin a transaction.
    """
    statement, transaction = execution.statement, opening or borrow.transaction
    options = borrow.options
    if (options.on_query or options.tracer or options.slow_query) and execution.query:
        return _run_observed(borrow, backend, execution, opening)
    if borrow.sync_pipeline or borrow.transaction.is_for_stream:
        commits.finish_other_work(borrow, backend)
    if statement.kind is _END:
        return _run_end(borrow, backend, statement)
    is_plain = statement.kind is _QUERY and statement.reads_only and not statement.sets
    retries, saves, finds = None, False, False
    while True:
        session = backend.session
        untouched, first, pending = not session.used, session.status == IDLE, transaction.pending
        alone = first and transaction.autocommit and not transaction.depth
        if not is_plain or borrow.phase is HOOK:
            if alone and not (untouched or session.state.shared) and backend.watcher.readable():
                borrow.exchange(backend, session.ask(b""))  # A loss now leaves no doubt.
            admit(borrow, session, statement, execution.values, not alone)
            finds = bool(statement.calls) and _finds_settings(borrow, session, statement)
            saves = not first and (saves or _gets_savepoint(borrow, statement))
        tenant = execution.tenant or (borrow.tenant_in_force() if borrow.carried else borrow.tenant)
        expires_at = borrow.deadline.expires_at
        steps = running.run(
            session, execution, transaction, tenant, expires_at, borrow.reset_for, finds, saves
        )
        try:
            result = backend.drive(steps, expires_at)
            break
        except (Expired, psycopg.Error) as error:
            if alone and session.state.shared and getattr(error, "sqlstate", "") == "25001":
                return _run_unwrapped(borrow, backend, statement)
            retries = retries or Retries(borrow.deadline, borrow.options.wait_limit)
            retries.failures += 1
            undone = untouched and (not alone or session.stopped_before_commit)
            if first and _may_move(borrow, error, statement, retries, undone, untouched):
                session.mark(Health.READ_ONLY if session.health else Health.FAILED)
                backend = borrow.replace_backend()
            elif first and _may_repeat(borrow, error, statement, retries):
                _prepare_retry(borrow, backend, retries)
            elif saves and _undone_alone(borrow, backend, error, statement, retries):
                continue
            else:
                if first and pending and isinstance(error, GraphNotFound):
                    commits.roll_back(borrow, backend)  # Its savepoints were never made.
                    transaction.pending = pending
                _fail_statement(borrow, error, statement, alone)
            borrow.transaction.end()
            transaction.pending += pending
        except BaseException:
            if alone and not statement.reads_only:
                borrow.note_commit()
            raise
    is_usual = is_plain and borrow.last_was_read and session.outlasted is not None
    if session.footprint or session.plans.overrides or not is_usual:
        _after_statement(borrow, backend, statement, is_plain)
    if session.rows_unreadable and result.ntuples:
        raise psycopg.NotSupportedError(CHANGED_ENCODING)
    return result


def ask(borrow: Borrow, query: bytes, values: Sequence[bytes] | None = None) -> Rows:
    """Run a read of the pool's own, as a statement of this borrow."""
    backend = borrow.enter_turn()
    try:
        statement = Statement(query, _QUERY, reads_only=True)
        execution = Execution(statement, values, (0,) * len(values or ()))
        return rows_of(run(borrow, backend, execution))
    finally:
        borrow.leave_turn()


def send_opening(borrow: Borrow, backend: Backend) -> None:
    """Send the BEGIN and savepoints that would have travelled with the next statement."""
    run(borrow, backend, running.ONLY_PREAMBLE)


def fetch(borrow: Borrow, backend: Backend, execution: Execution) -> PGresult:
    """Unlike any other statement, a stream's own leaves its transaction open."""
    transaction = borrow.transaction
    is_for_stream, transaction.is_for_stream = transaction.is_for_stream, False
    try:
        return run(borrow, backend, execution, NO_OPENING)
    finally:
        transaction.is_for_stream = is_for_stream


def admit(
    borrow: Borrow,
    session: Session,
    statement: Statement,
    values: Sequence[Buffer | None] | None,
    lasts: bool,
) -> None:
    """Note what a statement will leave behind, or refuse it if that cannot last."""
    if borrow.transaction.read_only and borrow.phase is not HOOK:
        check_read_only(statement, values, lasts)
    if statement.kind is not _QUERY or statement.session_state or statement.sets:
        session.mark_used()
        session.state.admit(statement, lasts)
    if "setseed" in statement.calls or (statement.sets and b"seed" in statement.text.lower()):
        session.reset.distrust_seed()
    if statement.session_state or statement.calls:
        borrow.note_state()
    if borrow.phase is HOOK:
        borrow.note_sent_by_hook(statement, values)
    elif statement.sets and (statement.session_state or borrow.phase is not DETACHED):
        borrow.ensure_carried().note_names(
            settings_named(statement, values), statement.session_state
        )
    elif borrow.is_trusted:
        pass  # Its connection is no handle, and behaves as one that is never given back.
    elif borrow.phase is DETACHED and not lasts and (statement.sets or statement.session_state):
        raise psycopg.ProgrammingError(_ENDS_WITH_STATEMENT)


def _finds_settings(borrow: Borrow, session: Session, statement: Statement) -> bool:
    """What a function sets matters only to a borrow that will go on elsewhere."""
    matters = borrow.reset_for is None and borrow.goes_on_elsewhere(session)
    return matters and statement.kind is _QUERY and session.server.greeting.reads_functions


def _after_statement(
    borrow: Borrow, backend: Backend, statement: Statement, is_plain: bool
) -> None:
    session = backend.session
    # Under a transaction of the pool's, the id may be that of an earlier borrow's write.
    wrote = session.footprint is Footprint.WROTE and session.framing is not NESTED
    borrow.note_ran(was_read=is_plain and not wrote)
    borrow.writes += statement.writes or (wrote and bool(statement.calls))
    if wrote or not statement.reads_only:
        borrow.note_write(session)
    elif session.status != IDLE and (session.footprint or not is_plain):
        borrow.transaction.note(Footprint.UNKNOWN)
    if borrow.phase is not HOOK and session.overridden():
        borrow.ensure_carried()
    seen = None
    if session.function_settings is None and statement.calls:
        borrow.note_unwatched(statement)
    elif session.function_settings:
        seen = borrow.ensure_carried().note_functions(session.function_settings)
    if session.status == IDLE:
        session_state.keep_settings(borrow, backend, seen)


def _may_move(
    borrow: Borrow,
    error: Exception,
    statement: Statement,
    retries: Retries,
    undone: bool,
    untouched: bool,
) -> bool:
    """Whether to send the statement again, on another connection.

    `undone` says that it was the borrow's first and cannot have committed, which matters even
    for a read: a view can write.
    """
    if not (borrow.can_move and borrow.backend):
        return False
    session = borrow.backend.session
    if isinstance(error, NeverRan):
        return untouched or session.state.shared
    if session.health is Health.READ_ONLY:  # A connection made since then may find a primary.
        return undone and borrow.backend.opened_at < retries.began
    rereads = undone and retries.failures == 1 and borrow.options.check_connections
    return rereads and statement.reads_only and is_connection_loss(error)


def _may_repeat(borrow: Borrow, error: Exception, statement: Statement, retries: Retries) -> bool:
    if not isinstance(error, psycopg.Error) or borrow.closed:
        return False
    if has_failed_for(NEW_FUNCTION, error):
        return True
    guards = borrow.options.guard_updates
    return not borrow.sync_pipeline and retries.may_repeat(error, statement, guards)


def _gets_savepoint(borrow: Borrow, statement: Statement) -> bool:
    """A Cypher write fails where SQL's would wait and read the row again, so we do that for it."""
    may_conflict = statement.cypher and statement.writes and statement.kind is _QUERY
    if not (may_conflict and borrow.options.guard_updates) or borrow.sync_pipeline:
        return False
    return borrow.transaction.take_savepoint(most_savepoints(statement))


def _undone_alone(
    borrow: Borrow,
    backend: Backend,
    error: Exception,
    statement: Statement,
    retries: Retries,
) -> bool:
    """A deadlock would only come again, since both sides keep their earlier locks."""
    if not backend.session.is_saved or isinstance(error, psycopg.errors.DeadlockDetected):
        return False
    if not _may_repeat(borrow, error, statement, retries):
        return False
    runtime.sleep(retries.pause())  # While aborted, so that a cancellation leaves it so.
    borrow.check_live()
    try:
        borrow.exchange(backend, running.undo_statement(backend.session))
    except psycopg.ProgrammingError:
        return False
    return True


def _prepare_retry(borrow: Borrow, backend: Backend, retries: Retries) -> None:
    commits.roll_back(borrow, backend)
    if backend.session.broken:
        raise psycopg.OperationalError("the connection was lost before a statement's retry")
    runtime.sleep(retries.pause())
    borrow.check_live()


def _fail_statement(
    borrow: Borrow, error: Exception, statement: Statement, alone: bool
) -> NoReturn:
    if borrow.status != IDLE:
        borrow.transaction.note(Footprint.UNKNOWN)
    borrow.note_failed(statement, error)
    move_caret(error, statement)
    try:
        if isinstance(error, NeverRan):
            raise psycopg.OperationalError(str(error)) from error
        borrow.fail(as_retryable(statement, error), alone and not statement.reads_only)
    finally:
        del error


def _run_end(borrow: Borrow, backend: Backend, statement: Statement) -> PGresult:
    words = statement.commands[0].words
    if words[0] == b"prepare" and backend.session.framing is NESTED:
        raise PoolerLimit("a transaction under rolled_back() is a savepoint, and cannot prepare")
    if words[0] == b"prepare" or (b"chain" in words and b"no" not in words):
        if borrow.status == IDLE:  # Unlike a plain end, these need a transaction.
            if borrow.transaction.autocommit and not borrow.transaction.depth:
                raise psycopg.errors.NoActiveSqlTransaction("no transaction is in progress")
            send_opening(borrow, backend)
            backend = borrow.backend or backend
        if words[0] == b"prepare":
            borrow.transaction.note(Footprint.WROTE)
    end = commits.commit_now if effects_for(statement).commits else commits.roll_back
    end(borrow, backend, statement.text)
    return backend.pgconn.make_empty_result(pq.ExecStatus.COMMAND_OK)


def _run_unwrapped(borrow: Borrow, backend: Backend, statement: Statement) -> PGresult:
    """VACUUM and its like refuse the transaction that a pooler makes us put around them."""
    session = backend.session
    if statement.cypher or session.state.local_settings or borrow.tenant_in_force().settings:
        raise PoolerLimit(
            "this statement cannot run in a transaction, and behind a pooler in transaction "
            "mode only a transaction carries the graph and settings. Connect directly for it, "
            'or give the pool pooler="session" if the pooler is in session mode'
        )
    borrow.note_commit()
    return borrow.exchange(backend, session.run_bare(statement.text))


def _run_observed(
    borrow: Borrow,
    backend: Backend,
    execution: Execution,
    opening: TransactionState | None,
) -> PGresult:
    query, guards, began = execution.query, execution.statement.guards, monotonic()
    try:
        result = run(borrow, backend, replace(execution, query=None), opening)
    except BaseException as error:
        report(borrow, backend, query, guards, began, error)
        raise
    report(borrow, backend, query, guards, began, None)
    return result


def report(
    borrow: Borrow,
    backend: Backend,
    query: object,
    guards: tuple[str, ...],
    began: float,
    error: BaseException | None,
) -> None:
    """Tell `on_query`, `slow_query=` and the tracer of a statement."""
    options, seconds = borrow.options, monotonic() - began
    is_slow = options.slow_query is not None and seconds >= options.slow_query
    if not (is_slow or options.on_query or options.tracer):
        return
    event = queries.QueryEvent(
        query=queries.text_of(query),
        graph=borrow.tenant.graph or backend.session.state.baseline.graph or None,
        seconds=seconds,
        error=error,
        holder=name_of(borrow.claim.holder),
        pool=options.name,
        guards=guards,
        **backend.address,
    )
    if is_slow:
        queries.log_slow(event)
    if options.tracer:
        queries.tell(options.tracer.on_query, event)
    if options.on_query:
        queries.tell(options.on_query, event)
