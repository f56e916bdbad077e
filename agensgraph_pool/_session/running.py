"""A borrower's statement, and all that must precede and follow it, in one round trip."""

from collections.abc import Sequence
from functools import cache
from time import monotonic

from psycopg.abc import PQGen
from psycopg.pq.abc import PGresult

from .._policy.settings import Tenant
from .._query import Kind, Statement
from ..errors import DeadlineExceeded, GraphNotFound, PoolerLimit
from .carried import FUNCTIONS_QUERY, differing_parts, name_list
from .dates import DATE_SETTINGS
from .ending import fail, send_end, take_end
from .failures import WRITABLE_CHECK, check_runs_alone, failing_if, from_server
from .framing import PoolMode
from .plans import FIRST_WATCHED_VALUES, WATCHED_VALUES, runs_plans, watched_values
from .read_only import STAY_READ_ONLY
from .reset import APART
from .session import Session
from .transaction import ABORTED, IDLE, IN_TRANSACTION, Footprint, TransactionState
from .wire import Execution, rows_of

ONLY_PREAMBLE = Execution(Statement(b"", Kind.BEGIN, reads_only=True))

_QUERY, _OTHER = Kind.QUERY, Kind.OTHER
_PREPARED = (b"BEGIN", WRITABLE_CHECK)
# The probe follows each query. It takes a snapshot, so it cannot follow anything else.
_PROBE = b"""SELECT CASE WHEN pg_catalog.pg_current_xact_id_if_assigned() IS NOT NULL THEN 'wrote'
WHEN %b THEN 'unknown' END, %b"""
# A write to a foreign table takes no transaction id here.
_COMMIT_MAY_FAIL = b"""pg_catalog.current_setting('transaction_isolation') = 'serializable'
OR EXISTS (SELECT FROM pg_catalog.pg_foreign_table)"""
_FOOTPRINTS = {None: Footprint.READ, b"unknown": Footprint.UNKNOWN, b"wrote": Footprint.WROTE}
_SAVEPOINT, _RELEASE = b"SAVEPOINT agensgraph_pool_retry", b"RELEASE agensgraph_pool_retry"
# Above READ COMMITTED a retry is of no use, and this leaves the transaction aborted.
_CHECK_LEVEL = failing_if(
    b"pg_catalog.current_setting('transaction_isolation') !~ 'committed'",
    "a conflict that needs its whole transaction repeated",
)
_NO_TRANSACTIONS = (
    "the pooler in front of the server is in statement mode, which allows no transactions. Use "
    'single statements with kwargs={"autocommit": True}, or transaction or session mode'
)
_STATE_WAS_LOST = (
    "an earlier transaction of this borrow left session state (such as SET, LISTEN or a temporary "
    "table), which the pooler in front of the server has not kept. Keep such work in one "
    "transaction, or put settings in settings=, configure= or setup=. If the pooler is in session "
    'mode, give the pool pooler="session"'
)


def preamble(
    session: Session,
    transaction: TransactionState,
    tenant: Tenant,
    expires_at: float,
    wrapped: bool = False,
) -> list[bytes]:
    """Everything that must precede a statement: BEGIN, settings, savepoints, graph and limit.

    `wrapped` asks for a transaction even in autocommit.
    """
    now, state, status = monotonic(), session.state, session.status
    if now >= expires_at:
        raise DeadlineExceeded("the deadline had passed before the statement was sent")
    graph = session.graph_of(tenant)
    if graph and not session.has_graphs:
        raise GraphNotFound.named(graph, on_agensgraph=False)
    if status == IDLE and state.shared:
        if session.server.mode is PoolMode.STATEMENT and not wrapped:
            raise PoolerLimit(_NO_TRANSACTIONS)
        if state.lost_state:
            raise PoolerLimit(_STATE_WAS_LOST)
    commands = [b"BEGIN"] if wrapped else transaction.take_opening(status)
    if status == ABORTED:
        return commands
    begins = status == IDLE and bool(commands)
    if begins:
        session.status, commands[0] = IN_TRANSACTION, session.framing.begin or commands[0]
    if status == IDLE:
        session.in_first_transaction = not session.used
    if (lacks := state.lacks(graph, tenant.settings)) or tenant != session.tenant or state.shared:
        session.plans.serve(session.settings_for(tenant), resent=lacks)
    if lacks:
        # Ahead of the savepoints, whose rollback would otherwise undo them. But a missing graph
        # must not abort the earlier work of a transaction.
        settings = state.put_in_force(tenant.settings, status != IDLE)
        choice = state.graph_command(graph, status != IDLE)
        if begins:
            commands[1:1] = settings + choice
        else:
            commands = settings + commands + choice
    if transaction.read_only and session.status == IN_TRANSACTION:
        commands.append(STAY_READ_ONLY)
    session.used, session.reset_sent, session.tenant = True, False, tenant
    return commands + state.limit_command(now, expires_at)


def run(
    session: Session,
    execution: Execution,
    transaction: TransactionState,
    tenant: Tenant,
    expires_at: float,
    reset_for: float | None,
    finds_settings: bool,
    savepoint: bool,
) -> PQGen[PGresult]:
    """`reset_for` is the budget of a borrow that ends with this statement, so that the reset can
    trail it. `finds_settings` asks what the statement's functions have set."""
    wire, plans, statement = session.wire, session.plans, execution.statement
    is_query, fresh = statement.kind is _QUERY, not session.used
    first = session.status == IDLE
    alone = first and transaction.autocommit and not transaction.depth
    wrapped = alone and session.framing.wraps
    session.stopped_before_commit, session.date_settings = False, None
    if alone and not is_query:
        check_runs_alone(statement)
        if wrapped and statement.kind is Kind.BEGIN:  # The framing has to stand in for it.
            transaction, execution = TransactionState(False, statement.text), ONLY_PREAMBLE
            wrapped = alone = False
    commands = preamble(session, transaction, tenant, expires_at, wrapped)
    planned = is_query or runs_plans(statement)
    if is_due := plans.is_due and planned and session.status != ABORTED:
        if plans.is_unsure and wire.prepares:  # The answer decides whose plan to use.
            yield from ask_watched(session, commands, fresh, wrapped)
            commands = []
        commands += plans.discard(may_fail=first and is_query)
    if statement.kind is _OTHER:
        session.reset.distrust_prepared()
        if alone and not wrapped:  # VACUUM and its like refuse to share their transaction.
            yield from _run_apart(session, commands, fresh)
            commands, is_due = [], False
    if statement.refused_read_only:
        commands.append(WRITABLE_CHECK)

    behind = session.start_batch()
    for command in commands:
        (wire.send_own if command in _PREPARED else wire.send_once)(command)
    if is_due:
        plans.send_questions()
    if savepoint:
        wire.send_once(_SAVEPOINT)
    saved_from = wire.unread
    place = wire.send(execution, plans.key)
    if probes := is_query or wrapped or execution.takes_snapshot:
        is_plain = is_query and statement.reads_only and not plans.is_unsure
        wire.send_own(_probe(session.server.greeting.reads_catalogs, alone, wrapped, is_plain))
    probed = wire.unread - 1
    if finds_settings:
        wire.send_own(FUNCTIONS_QUERY, [name_list(statement.calls)])
    found = wire.unread - 1
    if savepoint:
        wire.send_once(_RELEASE)
    if statement.sets or statement.calls:
        plans.note(statement, execution.values)
    if wrapped:
        in_force = session.state.in_force()
        ended = send_end(session, session.framing.commit, asks=not statement.reads_only)
    elif reset_for and alone and is_query and not session.reset.deallocates:
        wire.sync()
        limit = session.reset.send(reset_for, APART, session.state.baseline)
        session.reset_sent = True

    try:
        results = yield from wire.read()
        session.take_notifications(stale=fresh and behind > 0)
        if (failed_at := wire.failed_at) >= 0 and not (wrapped and failed_at >= ended):
            session.stopped_before_commit = failed_at <= place and from_server(results[failed_at])
            is_saved = savepoint and saved_from <= failed_at <= place
            yield from fail(session, results, behind, wrapped, is_saved)
        session.function_settings = rows_of(results[found]) if finds_settings else None
        session.footprint = _FOOTPRINTS[results[probed].get_value(0, 0) if probes else b"unknown"]
        if wrapped:
            _after_wrapped(session, statement, results[probed], in_force)
        elif probes:
            plans.see(results[probed].get_value(0, 1) or b"")
        elif statement.sets or statement.calls or statement.kind is _OTHER:
            plans.ran_unwatched(planned)
        if not (wrapped or (is_query and statement.reads_only)):
            session.refresh()
        if not is_query and results[place].command_status == b"ROLLBACK":
            session.state.rolled_back(to_savepoint=True)
        elif session.status == IDLE and not wrapped:
            session.state.committed()
    finally:
        if session.reset_sent:
            session.state.restored(limit)
    return results[place]


@cache
def _probe(reads_catalogs: bool, alone: bool, wrapped: bool, is_plain: bool) -> bytes:
    """The commit of a statement that is alone is waited for in any case."""
    shown = FIRST_WATCHED_VALUES if is_plain and not wrapped else WATCHED_VALUES
    if wrapped:
        shown += b", pg_catalog.current_setting('client_encoding')"
    return _PROBE % (b"false" if alone else _COMMIT_MAY_FAIL if reads_catalogs else b"true", shown)


def _after_wrapped(
    session: Session, statement: Statement, probe: PGresult, in_force: dict[str, str | None]
) -> None:
    """The reset has hidden what the statement ran under from all but the probe."""
    shown, reported = watched_values(probe.get_value(0, 1)), session.pgconn.parameter_status
    take_end(session)
    if not session.state.shared:
        session.plans.see(probe.get_value(0, 1) or b"")
    elif statement.reads_only and differing_parts(shown, in_force, session.server.greeting):
        session.outlasted = None  # A view has set it, and nobody asked whether it lasts.
    session.rows_unreadable = probe.get_value(0, 2) != b"UTF8"
    if any(shown[name.lower()].encode() != reported(name.encode()) for name in DATE_SETTINGS):
        session.date_settings = shown


def ask_watched(
    session: Session, commands: Sequence[bytes] = (), fresh: bool = False, wrapped: bool = False
) -> PQGen[None]:
    """Have the server show the watched settings, after `commands`."""
    commands = [*commands, b"SELECT " + WATCHED_VALUES]
    results = yield from _run_apart(session, commands, fresh, wrapped)
    session.plans.see(results[-1].get_value(0, 0) or b"", session.status != IDLE)


def undo_statement(session: Session) -> PQGen[None]:
    """Go back to just before the statement that failed under its savepoint."""
    session.is_saved = False
    yield from _run_apart(session, [b"ROLLBACK TO agensgraph_pool_retry", _CHECK_LEVEL, _RELEASE])
    session.refresh()


def roll_back_to(session: Session, savepoint: bytes, pending: Sequence[bytes]) -> PQGen[None]:
    """An inner savepoint of the same name must be released first, or it would be the one."""
    yield from _run_apart(session, [*pending, b"ROLLBACK TO " + savepoint, b"RELEASE " + savepoint])
    session.refresh()
    session.state.rolled_back(to_savepoint=True)


def _run_apart(
    session: Session, commands: Sequence[bytes], fresh: bool = False, wrapped: bool = False
) -> PQGen[list[PGresult]]:
    results = []
    if commands or session.wire.unread:
        behind = session.start_batch()
        for command in commands:
            session.wire.send_once(command)
        results = yield from session.wire.read()
        session.take_notifications(stale=fresh and behind > 0)
        if session.wire.failed_at >= 0:
            yield from fail(session, results, behind, wrapped)
    if session.status == IDLE:
        session.state.committed()
    return results
