"""One server session: the ends of its transactions, its failures, and its reset between borrows.

The reset is sent at the return with no Sync and no wait. Its replies arrive with those of the next
statement, and if it failed the server skips that statement, so nothing runs on an unclean session.
"""

from collections.abc import Sequence
from time import monotonic

import psycopg
from psycopg import pq
from psycopg.abc import PQGen
from psycopg.errors import error_from_result
from psycopg.pq.abc import PGconn, PGresult

from .._policy.baseline import NO_LIMIT, WIPE, Baseline, pooler_settings, restore_command
from .._policy.framing import DIRECT, NESTED, SHARED, Pooling
from .._policy.restarts import IDENTITY_COLUMNS, Identity, identity_from
from .._policy.state import SessionState, Wipe, plan_wipe
from .._query import explain_error
from ..errors import DeadlineExceeded, GraphNotFound, PoolerLimit
from .failures import NeverRan, from_server, is_stale_plan, pooler_had_no_server
from .wire import Wire

IDLE = int(pq.TransactionStatus.IDLE)
IN_TRANSACTION = int(pq.TransactionStatus.INTRANS)
ABORTED = int(pq.TransactionStatus.INERROR)
BAD = int(pq.ConnStatus.BAD)

_BETWEEN_STATEMENTS = (IDLE, IN_TRANSACTION, ABORTED)


class Session:
    def __init__(self, pgconn: PGconn) -> None:
        self.pgconn = pgconn
        self.wire = Wire(pgconn)
        self.has_graphs = pgconn.parameter_status(b"agversion") is not None
        self.state = SessionState(Baseline("", NO_LIMIT), "", self.has_graphs)
        self.pooling = Pooling.SESSION
        self.framing = DIRECT
        self.status = IDLE
        """The borrower's transaction status. It outlives a lost connection."""
        self.used = False
        """Whether anything was sent since the last reset."""
        self.failed = False
        """Whether the session can no longer be trusted, though it may still answer."""
        self.retires = False
        """Whether to close it at the end of this borrow."""
        self.suspect = False
        """Whether to hear from the server before lending it again."""
        self.identity = Identity(False, "", "", "")
        self.asks_identity = False
        """Behind a pooler the server can change while we stay connected, so we ask now and then."""
        self.for_want_of_a_primary = False
        """Whether this is a standby, chosen from several hosts of which none was the primary."""
        self.dead_cursors: list[bytes] = []
        self._deallocates = self._wiped = False
        self._wipe = Wipe(0.0, DIRECT, (), (), 0)
        self._asked_graph = ""

    def speaks_utf8(self) -> bool:
        return self.pgconn.parameter_status(b"client_encoding") == b"UTF8"

    def share(self, pooling: Pooling) -> None:
        """From now on, leave nothing on the server connection after any transaction."""
        self.pooling, self.framing, self.wire.prepares = pooling, SHARED, False
        self.wire.syncs_late = pooling is Pooling.STATEMENT
        self.state.shared = True
        self.state.handed_back()
        restore = restore_command(pooler_settings(self.pgconn))
        self._shared_reset = (*WIPE, restore, b"DISCARD PLANS")

    def nest(self) -> PQGen[None]:
        """Open a transaction of ours, in which the borrower's become savepoints."""
        if self.pooling is Pooling.STATEMENT:
            raise PoolerLimit(
                "configure= and setup= need a transaction, which the pooler in front of the server "
                "does not allow in statement mode: drop the hook, or use another mode"
            )
        yield from self.ask(b"BEGIN")
        self.framing, self.state.shared = NESTED, False

    def unnest(self) -> PQGen[None]:
        self.share(self.pooling)
        yield from self.end(commit=True)

    def run_bare(self, query: bytes) -> PQGen[PGresult]:
        """Run a statement with nothing before or after it."""
        self.wire.start()
        self.wire.send_once(query)
        results = yield from self.wire.read()
        self._raise_any(results)
        return results[-1]

    def ask(self, query: bytes) -> PQGen[list[str]]:
        """Run a query of the pool's own, and give its first row as text."""
        return _first_row((yield from self.run_bare(query)))

    def settle(self) -> PQGen[None]:
        """Read what the reset left unread. With nothing unread, this is a ping."""
        self.wire.start()
        try:
            self._raise_any((yield from self.wire.read()))
        except psycopg.Error as error:
            self.failed = True
            raise NeverRan(str(error)) from error
        self.suspect = False
        self._take_notifications(stale=True)

    def _raise_any(self, results: list[PGresult]) -> None:
        if self.wire.failed_at >= 0:
            raise self.explain(error_from_result(results[self.wire.failed_at]))

    def _take_notifications(self, stale: bool, notification: pq.PGnotify | None = None) -> None:
        """Those that come with a reset's replies were the last borrower's."""
        while notification := notification or self.pgconn.notifies():
            if not stale and self.pgconn.notify_handler:
                self.pgconn.notify_handler(notification)
            notification = None

    def _fail(self, results: list[PGresult], behind: int, first: int, wrapped: bool) -> PQGen[None]:
        """Raise the error of a batch in which the borrower's part began at `first`."""
        place = self.wire.failed_at
        error = error_from_result(results[place])
        self.failed |= place < behind
        if (place < behind and from_server(results[place])) or (
            place == 0 and pooler_had_no_server(error)
        ):
            raise NeverRan(str(error)) from error
        self.refresh()
        self.state.lose_track()
        if wrapped and self.pgconn.status != BAD:
            try:
                yield from self.end(commit=False)
            except psycopg.Error:
                self.failed = True
        if wrapped:
            self.status = IDLE
        if place < first and error.sqlstate == "22023":
            raise GraphNotFound.named(self._asked_graph) from error
        try:
            raise self.explain(error)
        finally:
            del error  # A cycle through the traceback would keep a dropped handle's slot.

    def explain(self, error: psycopg.Error) -> psycopg.Error:
        """What a server error means for the borrow and the session."""
        if error.sqlstate == "57014" and monotonic() >= self.state.limit_ends_at - 0.001:
            exceeded = DeadlineExceeded("the server stopped the statement to meet the deadline")
            exceeded.__cause__ = error
            return exceeded
        if type(error) is psycopg.DatabaseError and self.pgconn.status == BAD:
            return psycopg.OperationalError(str(error))
        if error.sqlstate == "25006":
            self.suspect = True  # The primary may have become a standby.
            self.retires = self.for_want_of_a_primary  # And one may have come up since.
        elif is_stale_plan(error):
            self.distrust_prepared()
        return explain_error(error) or error

    def distrust_prepared(self) -> None:
        """DDL, PREPARE and DEALLOCATE spoil prepared statements: all go at the return."""
        self.wire.prepares = False
        self._deallocates = True

    def refresh(self) -> None:
        status = self.pgconn.transaction_status
        if status == IN_TRANSACTION and self.framing is NESTED and self.status == IDLE:
            return  # That transaction is ours.
        if status in _BETWEEN_STATEMENTS:
            self.status = status

    def _close_dead_cursors(self) -> None:
        while self.dead_cursors:
            self.wire.close_portal(self.dead_cursors.pop())

    def end(self, commit: bool, text: bytes | None = None) -> PQGen[PGresult]:
        """End the borrower's transaction. `text` is their own COMMIT or ROLLBACK, if any."""
        wire, framing = self.wire, self.framing
        commands = framing.commit if commit else framing.rollback
        if text and framing is not NESTED:
            commands = (*commands[:-1], text)
        wire.start()
        self._close_dead_cursors()
        ended = self._send_end(commands, prepared=commit and not text)
        results = yield from wire.read()
        self._take_notifications(stale=False)
        if 0 <= wire.failed_at < ended:
            yield from self._fail(results, 0, 0, commit and framing.wraps)
        self._ended(results)
        if commit:
            self.state.committed()
        else:
            self.state.rolled_back()
        return results[ended - 1]

    def _send_end(self, commands: Sequence[bytes], prepared: bool = False) -> int:
        """Send the end of a transaction, and give the number of results up to it."""
        wire = self.wire
        for command in commands:
            (wire.send_own if prepared else wire.send_once)(command)
        ended = wire.unread
        if self.framing is SHARED:
            if self._deallocates:
                wire.deallocate_all()
                self._deallocates = False
            for command in self._shared_reset:
                wire.send_once(command)
            if self.asks_identity:
                wire.send_once(b"SELECT " + IDENTITY_COLUMNS)
            self.state.handed_back()
        return ended

    def _ended(self, results: list[PGresult]) -> None:
        if self.asks_identity and self.framing is SHARED and self.wire.failed_at < 0:
            self.identity = identity_from(_first_row(results[-1]), self.identity.address)
            self.asks_identity = False
        self.status = IDLE
        self.failed |= self.wire.failed_at >= 0
        self.refresh()  # COMMIT AND CHAIN begins another.

    def start_from_baseline(self) -> None:
        """The baseline was just read from this session, so it is in force without a reset."""
        state = self.state
        state.restored(state.baseline.limit)
        state.plans_for, self.used = None, False
        if state.shared:
            state.local_settings = state.baseline.settings
            state.handed_back()

    def send_reset(self, budget: float) -> None:
        """Queue the clean-up for the next borrower, whose budget is guessed to be the same."""
        wire, state = self.wire, self.state
        if state.reports_stale or not self.speaks_utf8():
            self.suspect = True
        if self.dead_cursors:
            self.dead_cursors.clear()
        if self.framing is SHARED:
            self._reset_shared()
        elif self._deallocates or not self._wiped:
            wire.start()
            if self.status != IDLE:
                self._send_end(self.framing.rollback)
            if self._deallocates:
                wire.deallocate_all()
                wire.prepares, self._deallocates = True, False
            state.restored(self._send_wipe(budget))
        self.status, self.used, self._wiped = IDLE, False, False

    def _reset_shared(self) -> None:
        state = self.state
        if self.status != IDLE:
            self.wire.start()
            self._send_end(SHARED.rollback)
            self.wire.sync()  # The pooler keeps the server connection ours until then.
            self.suspect = True
        state.restored(NO_LIMIT)
        state.local_settings = state.baseline.settings
        state.handed_back()

    def _send_wipe(self, budget: float) -> int:
        """Gives the limit that it leaves in force."""
        if self._wipe.budget != budget or self._wipe.framing is not self.framing:
            self._wipe = plan_wipe(self.state.baseline, self.framing, budget)
        wipe = self._wipe
        self.wire.send_series(wipe.commands, wipe.values)
        return wipe.limit


def _first_row(result: PGresult) -> list[str]:
    columns = range(result.nfields if result.ntuples else 0)
    return [(result.get_value(0, column) or b"").decode() for column in columns]
