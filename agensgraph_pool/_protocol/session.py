"""One server session: statements with their prelude, transactions, and the reset between borrows.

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
from .._values import Kind, Statement
from ..errors import DeadlineExceeded, GraphNotFound, PoolerLimit
from .failures import NeverRan, from_server, is_stale_plan, pooler_had_no_server
from .wire import Arguments, Wire

IDLE = int(pq.TransactionStatus.IDLE)
IN_TRANSACTION = int(pq.TransactionStatus.INTRANS)
ABORTED = int(pq.TransactionStatus.INERROR)
BAD = int(pq.ConnStatus.BAD)

_BETWEEN_STATEMENTS = (IDLE, IN_TRANSACTION, ABORTED)
_QUERY = Kind.QUERY
_BEGIN = (b"BEGIN",)
# SHOW takes no snapshot, so a SET TRANSACTION can still follow it.
_SHOW_GRAPH = b"SHOW graph_path"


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
        self.suspect = False
        """Whether to hear from the server before lending it again."""
        self.identity = Identity(False, "", "", "")
        self.asks_identity = False
        """Behind a pooler the server can change while we stay connected, so we ask now and then."""
        self.dead_cursors: list[bytes] = []
        self._deallocates = self._wiped = False
        self._wipe = Wipe(0.0, DIRECT, (), (), 0)
        self._asked_graph = ""

    @property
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
            raise PoolerLimit(_NO_TRANSACTIONS)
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

    def preamble(
        self, opening: Sequence[bytes], graph: str, expires_at: float, wrapped: bool = False
    ) -> list[bytes]:
        """Everything that must precede a statement: BEGIN, savepoints, the graph, the limit."""
        now = monotonic()
        if now >= expires_at:
            raise DeadlineExceeded("the deadline had passed before the statement was sent")
        if self.status == ABORTED:
            return [*opening]
        if opening and self.status == IDLE:
            opening = self._begin(opening, wrapped)
        self.used, self._wiped, self._asked_graph = True, False, graph
        prelude = self.state.prelude(graph, now, expires_at)
        return [*opening, *prelude] if opening else prelude

    def _begin(self, opening: Sequence[bytes], wrapped: bool) -> Sequence[bytes]:
        if self.pooling is Pooling.STATEMENT and not wrapped:
            raise PoolerLimit(_NO_TRANSACTIONS)
        if self.state.lost_state:
            raise PoolerLimit(_STATE_WAS_LOST)
        self.status = IN_TRANSACTION
        return (self.framing.begin, *opening[1:]) if self.framing.begin else opening

    def run(
        self,
        statement: Statement,
        text: bytes,
        arguments: Arguments,
        opening: Sequence[bytes],
        graph: str,
        expires_at: float,
        sending: tuple[int | None, int | None, int],
        last_in: float = 0.0,
    ) -> PQGen[PGresult]:
        """Run one statement in one round trip. With `opening`, a transaction begins or deepens.

        `sending` is the threshold to prepare at, the most to keep prepared, and the result format.
        `last_in` is the budget of a borrow that ends with this statement, whose reset can trail it.
        """
        threshold, most_prepared, result_format = sending
        wire, kind = self.wire, statement.kind
        alone = self.status == IDLE and not opening
        wrapped = alone and self.framing.wraps
        if kind is not _QUERY:
            threshold = None
            if kind is Kind.OTHER:
                self.distrust_prepared()
                if alone and not wrapped:
                    # VACUUM and its like refuse to share their transaction with a prelude.
                    yield from self._run_apart(self.preamble((), graph, expires_at))
        behind = wire.unread
        commands = self.preamble(_BEGIN if wrapped else opening, graph, expires_at, wrapped)
        wire.start()
        if self.dead_cursors:
            self._close_dead_cursors()
        for command in commands:
            (wire.send_own if command == b"BEGIN" else wire.send_once)(command)
        first = wire.unread
        place = wire.send(text, arguments, result_format, threshold, most_prepared)
        if self.has_graphs and not wrapped:
            wire.send_own(_SHOW_GRAPH)
        ended = self._send_end(self.framing.commit) if wrapped else 0
        if trails := last_in and alone and kind is _QUERY and not (wrapped or self._deallocates):
            wire.sync()
            limit = self._send_wipe(last_in)
        results = yield from wire.read()
        if notification := self.pgconn.notifies():
            self._take_notifications(behind > 0, notification)
        try:
            if wrapped and not 0 <= wire.failed_at < ended:
                self._ended(results)
            elif wire.failed_at >= 0:
                yield from self._fail(results, behind, first, wrapped)
            elif kind is _QUERY:
                self.state.ran(results[-1].get_value(0, 0) if self.has_graphs else None, alone)
            else:
                self._after_command(results[place], results[-1])
        finally:
            if trails:
                self.state.restored(limit)
                self._wiped = True
        return results[place]

    def _after_command(self, result: PGresult, probe: PGresult) -> None:
        self.refresh()
        if result.command_status == b"ROLLBACK":
            self.state.rolled_back()
        else:
            self.state.ran(probe.get_value(0, 0) if self.has_graphs else None, self.status == IDLE)

    def _run_apart(self, commands: Sequence[bytes]) -> PQGen[None]:
        if (behind := self.wire.unread) or commands:
            self.wire.start()
            for command in commands:
                self.wire.send_once(command)
            results = yield from self.wire.read()
            self._take_notifications(behind > 0)
            if self.wire.failed_at >= 0:
                yield from self._fail(results, behind, len(results), False)

    def roll_back_to(self, savepoint: bytes) -> PQGen[None]:
        yield from self._run_apart((b"ROLLBACK TO " + savepoint, b"RELEASE " + savepoint))
        self.refresh()
        self.state.rolled_back()

    def _fail(self, results: list[PGresult], behind: int, first: int, wrapped: bool) -> PQGen[None]:
        """Raise the error of a batch in which the borrower's part began at `first`."""
        place = self.wire.failed_at
        error = error_from_result(results[place])
        self.failed |= place < behind
        if (place < behind and from_server(error)) or (place == 0 and pooler_had_no_server(error)):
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
        elif is_stale_plan(error):
            self.distrust_prepared()
        return error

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
        if state.reports_stale or self.pgconn.parameter_status(b"client_encoding") != b"UTF8":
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


_NO_TRANSACTIONS = (
    "the pooler in front of the server is in statement mode, which allows no transactions. Use "
    'single statements with kwargs={"autocommit": True}, or transaction or session mode'
)
_STATE_WAS_LOST = (
    "an earlier transaction of this borrow left session state (such as SET, LISTEN or a temporary "
    "table), which the pooler in front of the server has not kept. Keep such work in one "
    "transaction, put settings in configure= or setup=, or connect through session mode"
)
