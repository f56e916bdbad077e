"""The end of a transaction, and of a borrow, on one server session."""

from collections.abc import Sequence

import psycopg
from psycopg.abc import PQGen
from psycopg.errors import error_from_result
from psycopg.pq.abc import PGresult

from ..errors import PoolerLimit
from .baseline import NO_LIMIT
from .carried import PARTS_QUERY, differing_parts, parts_in
from .failures import NeverRan, from_server, pooler_had_no_server
from .framing import DIRECT, NESTED, SHARED, PoolMode
from .health import Health
from .reset import APART, UNDER_OURS, WITH_COMMIT_OF_READS
from .restarts import IDENTITY_COLUMNS, identity_from
from .session import Session
from .transaction import IDLE
from .wire import BAD, first_row


def end(session: Session, commit: bool, text: bytes | None = None) -> PQGen[None]:
    """End the borrower's transaction. `text` is their own COMMIT or ROLLBACK, if any."""
    framing, plans = session.framing, session.plans
    commands = framing.commit if commit else framing.rollback
    if text and framing is not NESTED:
        commands = (*commands[:-1], text)
    session.start_batch()
    ended = send_end(session, commands, asks=commit and bool(plans.is_unsure or plans.overrides))
    results = yield from session.wire.read()
    session.take_notifications(stale=False)
    if 0 <= session.wire.failed_at < ended:
        yield from fail(session, results, 0, commit and framing.wraps)
    take_end(session)
    (session.state.committed if commit else session.state.rolled_back)()


def end_without_waiting(session: Session, commit: bool, reset_for: float = 0.0) -> bool:
    """Queue the end of a transaction that only read. The caller flushes, or ends the borrow.

    With a budget in `reset_for`, the reset may go inside the transaction and share its COMMIT.
    A view that calls pg_notify() looks like a read, so a failure of its commit is not reported.
    """
    framing, state = session.framing, session.state
    has_question = session.plans.overrides or (framing is SHARED and session.asks_identity)
    if has_question or framing is NESTED:
        return False
    is_whole_borrow = reset_for and session.in_first_transaction and not state.reports_stale
    if is_whole_borrow and commit and framing is DIRECT:
        session.wire.start()
        state.restored(session.reset.send(reset_for, WITH_COMMIT_OF_READS, state.baseline))
        session.status, session.reset_sent = IDLE, True
    else:
        _queue_end(session, framing.commit if commit else framing.rollback)
        (state.committed if commit else state.rolled_back)()
    return True


def _queue_end(session: Session, commands: Sequence[bytes]) -> None:
    session.wire.start()
    send_end(session, commands)
    session.status = IDLE
    if session.framing is SHARED:
        # Until a Sync the pooler keeps its server for us, and a batch behind one could lose it.
        session.wire.sync()
        session.mark(Health.SUSPECT)


def send_end(session: Session, commands: Sequence[bytes], asks: bool = False) -> int:
    """Send the end of a transaction, and give the number of results up to it.

    `asks` is to learn, before a pooler's reset hides it, what of the tenant outlasts the end.
    """
    wire = session.wire
    if session.framing is SHARED:
        return _hand_back(session, commands, asks)
    for command in commands:
        (wire.send_own if commands is DIRECT.commit else wire.send_once)(command)
    return wire.unread


def _hand_back(session: Session, commands: Sequence[bytes], asks: bool) -> int:
    wire, greeting = session.wire, session.server.greeting
    in_force = session.state.in_force() if asks else {}
    changed: dict[str, str] = {}

    # Another client may have left a value, which shows once ours has ended. So both sides count.
    def take_before(result: PGresult) -> None:
        changed.update(differing_parts(parts_in(result), in_force, greeting))

    def take_after(result: PGresult) -> None:
        lasting = differing_parts(parts_in(result), {}, greeting)
        session.outlasted = {name: it for name, it in lasting.items() if name in changed}

    def take_identity(result: PGresult) -> None:
        session.identity = identity_from(first_row(result), session.identity.address)
        session.asks_identity = False

    session.outlasted = None if asks else {}
    if asks:
        wire.ask(PARTS_QUERY, take_before)
    for command in commands:
        wire.send_once(command)
    ended = wire.unread
    if asks:
        wire.ask(PARTS_QUERY, take_after)
    session.reset.send_for_pooler(session.plans.handed_back(session.server.pooler_settings))
    if session.asks_identity:
        wire.ask(b"SELECT " + IDENTITY_COLUMNS, take_identity)
    session.state.handed_back()
    return ended


def take_end(session: Session) -> None:
    """The transaction has ended, though the pooler's reset behind it may have failed."""
    if session.wire.failed_at >= 0:
        session.mark(Health.FAILED)
    session.status, session.in_first_transaction = IDLE, False
    session.refresh()  # COMMIT AND CHAIN begins another.


def fail(
    session: Session, results: list[PGresult], behind: int, wrapped: bool, is_saved: bool = False
) -> PQGen[None]:
    """Raise the error of a batch whose first `behind` results nobody had waited for."""
    place = session.wire.failed_at
    error = error_from_result(results[place])
    if place < behind:
        session.mark(Health.FAILED)
    if (place < behind and from_server(results[place])) or (
        place == 0 and pooler_had_no_server(error)
    ):
        raise NeverRan(str(error)) from error
    session.lose_track(is_saved)
    if wrapped and session.pgconn.status != BAD:
        try:
            yield from end(session, commit=False)
        except psycopg.Error:
            session.mark(Health.FAILED)
    if wrapped:
        session.status = IDLE
    try:
        raise session.explain(error)
    finally:
        del error  # A cycle through the traceback would keep a dropped handle's slot.


def send_reset(session: Session, budget: float) -> None:
    """Queue the clean-up for the next borrower, whose budget is guessed to be the same."""
    state = session.state
    if not session.reports_are_usual():
        session.mark(Health.SUSPECT)
    session.dead_cursors.clear()
    if session.status != IDLE:
        _queue_end(session, session.framing.rollback)
    if state.shared:  # Each transaction has had its own reset.
        state.restored(NO_LIMIT)
    elif session.reset.deallocates or not session.reset_sent:
        session.wire.start()
        steps = APART if session.framing is DIRECT else UNDER_OURS
        state.restored(session.reset.send(budget, steps, state.baseline))
    session.used = session.reset_sent = False


def nest(session: Session) -> PQGen[None]:
    """Open a transaction of ours, in which the borrower's become savepoints."""
    if session.server.mode is PoolMode.STATEMENT:
        raise PoolerLimit(
            "configure= and setup= need a transaction, which the pooler in front of the server "
            "does not allow in statement mode: drop the hook, or use another mode"
        )
    yield from session.ask(b"BEGIN")
    session.framing, session.state.shared = NESTED, False


def unnest(session: Session) -> PQGen[None]:
    session.share()
    yield from end(session, commit=True)
