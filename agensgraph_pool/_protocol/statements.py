"""A borrower's statement and everything that must precede it, in one round trip."""

from collections.abc import Sequence
from time import monotonic

from psycopg.abc import PQGen
from psycopg.pq.abc import PGresult

from .._policy.framing import Pooling
from .._policy.state import PLANS, needs_of
from .._query import Kind, Statement
from ..errors import DeadlineExceeded, PoolerLimit
from .failures import from_server
from .session import ABORTED, IDLE, IN_TRANSACTION, Session
from .wire import Arguments

_QUERY = Kind.QUERY
_BEGIN = (b"BEGIN",)
# SHOW takes no snapshot, so a SET TRANSACTION can still follow it.
_SHOW_GRAPH = b"SHOW graph_path"
_SHOW_ENCODING = b"SHOW client_encoding"
_NO_TRANSACTIONS = (
    "the pooler in front of the server is in statement mode, which allows no transactions. Use "
    'single statements with kwargs={"autocommit": True}, or transaction or session mode'
)
_STATE_WAS_LOST = (
    "an earlier transaction of this borrow left session state (such as SET, LISTEN or a temporary "
    "table), which the pooler in front of the server has not kept. Keep such work in one "
    "transaction, put settings in configure= or setup=, or connect through session mode"
)


class StatementSession(Session):
    stopped_before_commit = False
    """Whether the server itself said that the last statement failed."""
    garbled = False
    """Whether the last statement's rows came in an encoding that libpq has not heard of."""

    def preamble(
        self,
        opening: Sequence[bytes],
        graph: str,
        expires_at: float,
        wrapped: bool = False,
        needs: int = PLANS,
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
        prelude = self.state.prelude(graph, now, expires_at, needs)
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
        needs = PLANS
        if kind is not _QUERY:
            threshold, needs = None, needs_of(statement)
            if kind is Kind.OTHER:
                self.distrust_prepared()
                if alone and not wrapped:
                    # VACUUM and its like refuse to share their transaction with a prelude.
                    yield from self._run_apart(self.preamble((), graph, expires_at))
        behind = wire.unread
        commands = self.preamble(_BEGIN if wrapped else opening, graph, expires_at, wrapped, needs)
        wire.start()
        if self.dead_cursors:
            self._close_dead_cursors()
        for command in commands:
            (wire.send_own if command == b"BEGIN" else wire.send_once)(command)
        first = wire.unread
        place = wire.send(text, arguments, result_format, threshold, most_prepared)
        if wrapped:
            wire.send_own(_SHOW_ENCODING)  # The reset that follows would hide a change.
        elif self.has_graphs:
            wire.send_own(_SHOW_GRAPH)
        shown = wire.unread
        ended = self._send_end(self.framing.commit) if wrapped else 0
        if trails := last_in and alone and kind is _QUERY and not (wrapped or self._deallocates):
            wire.sync()
            limit = self._send_wipe(last_in)
        self.stopped_before_commit = self.garbled = False
        results = yield from wire.read()
        if notification := self.pgconn.notifies():
            self._take_notifications(behind > 0, notification)
        try:
            if wrapped and not 0 <= wire.failed_at < ended:
                self._ended(results)
                self.garbled = results[shown - 1].get_value(0, 0) != b"UTF8"
            elif wire.failed_at >= 0:
                self.stopped_before_commit = wire.failed_at <= place and from_server(
                    results[wire.failed_at]
                )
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
