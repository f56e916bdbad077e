"""One server session: a statement and all that must precede it in one round trip, the ends of its
transactions, and what its failures mean."""

from collections.abc import Iterable, Sequence
from functools import partial
from os import urandom
from time import monotonic
from typing import NamedTuple

import psycopg
from psycopg import pq
from psycopg.abc import PQGen
from psycopg.errors import error_from_result
from psycopg.pq.abc import PGconn, PGresult

from .._policy.settings import Settings, Tenant
from .._query import Dialect, Kind, Statement, dialect_for, explain_error, guard_names
from ..errors import DeadlineExceeded, GraphNotFound, PoolerLimit
from .baseline import NO_LIMIT, Baseline
from .carried import PARTS, PARTS_QUERY, differing_parts, functions_query, name_array
from .dates import DATE_SETTINGS
from .failures import (
    WRITABLE_CHECK,
    NeverRan,
    check_runs_alone,
    explain_writable_check,
    from_server,
    is_refused_write,
    is_stale_plan,
    pooler_had_no_server,
)
from .framing import DIRECT, NESTED, SHARED, PoolMode
from .functions import NEW_FUNCTION
from .greeting import Greeting
from .health import Health
from .plans import WATCHED_VALUES, Plans, runs_plans, watched_values
from .read_only import STAY_READ_ONLY
from .reset import Reset
from .restarts import IDENTITY_COLUMNS, identity_from
from .state import SessionState
from .transaction import ABORTED, IDLE, IN_TRANSACTION, Footprint, TransactionState
from .wire import OUT_OF_STEP, Execution, Wire, abandon_pooled_statements, sever

BAD = int(pq.ConnStatus.BAD)

Rows = list[list[str | None]]

_QUERY = Kind.QUERY
_NONE: dict[str, str | None] = {}
_BETWEEN_STATEMENTS = (IDLE, IN_TRANSACTION, ABORTED)
_NOTHING = Execution(Statement(b"", Kind.BEGIN, reads_only=True))
# Follows each query. It takes a snapshot, so it cannot follow anything else.
_PROBE = b"""SELECT CASE WHEN pg_catalog.pg_current_xact_id_if_assigned() IS NOT NULL THEN 'wrote'
WHEN pg_catalog.current_setting('transaction_isolation') = 'serializable' OR %b THEN 'unknown' END,
%b"""
# A write to one takes no transaction id here, and can fail at the commit.
_HAS_FOREIGN_TABLES = b"EXISTS (SELECT FROM pg_catalog.pg_foreign_table)"
# The reset that follows a wrapped statement would hide a change of encoding.
_ENCODING = b", pg_catalog.current_setting('client_encoding')"
# From 1.21 it can prepare statements on whichever server connection needs them, under such names.
_POOLER_PREPARES = b"""SELECT FROM pg_catalog.pg_prepared_statements
WHERE statement = pg_catalog.current_query() AND name ^@ 'PGBOUNCER_' """
_SAVEPOINT, _RELEASE = b"SAVEPOINT agensgraph_pool_retry", b"RELEASE agensgraph_pool_retry"
_UNDO = (
    b"ROLLBACK TO agensgraph_pool_retry",
    # At any other level a retry is of no use, and this leaves the transaction aborted.
    b"SELECT pg_catalog.current_setting('a conflict that needs its whole transaction repeated') "
    b"WHERE pg_catalog.current_setting('transaction_isolation') !~ 'committed'",
    _RELEASE,
)
_PREPARED = (b"BEGIN", WRITABLE_CHECK)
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


class Server(NamedTuple):
    """What connecting has learned of the other end."""

    greeting: Greeting
    mode: PoolMode | None
    """None when there is no pooler."""
    pooler_settings: Settings
    faults_absent: frozenset[str]
    expects_primary: bool
    """Whether a new connection might reach a primary, should this one refuse a write."""


class Extras(NamedTuple):
    """What else is to travel with a statement."""

    reset_for: float = 0.0
    """The budget of a borrow that ends with this statement, whose reset can trail it."""
    looks_into_calls: bool = False
    savepoint: bool = False


NO_EXTRAS = Extras()


class Session:
    dialect: Dialect
    server: Server
    footprint = Footprint.READ
    """What the probe after the last statement showed of its transaction."""
    function_settings: Rows | None = None
    """What the last statement's functions may have set, if that was asked."""
    stopped_before_commit = False
    """Whether the server itself said that the last statement failed."""
    is_saved = False
    """Whether the last error is one that `undo_statement()` can undo."""
    unreported: dict[str, bytes] | None = None
    """The settings that the last statement's dates were written under, if libpq lacks them."""
    outlasted: dict[str, str] | None
    """Behind a pooler, what SQL set of the tenant beyond the last commit. None if unknown."""
    rows_unreadable = False
    """Whether the last statement's rows came in an encoding that libpq has not heard of."""

    def __init__(self, pgconn: PGconn) -> None:
        self.pgconn = pgconn
        self.wire = Wire(pgconn)
        self.reset, self.plans = Reset(self.wire), Plans(self.wire)
        self.agversion = (pgconn.parameter_status(b"agversion") or b"").decode() or None
        self.has_graphs = self.agversion is not None
        self.state = SessionState(Baseline("", NO_LIMIT), "", self.has_graphs, self.plans)
        self.framing = DIRECT
        self.health = Health.SOUND
        self.status = IDLE
        """The borrower's transaction status. It outlives a lost connection."""
        self.used = False
        """Whether anything was sent since the last reset."""
        self._asks_identity = self._reset_sent = False
        self._dead_cursors: list[bytes] = []
        self._asked_graph = ""
        self._asked_at: tuple[int, int] | None = None
        self.outlasted = {}

    def start(
        self, server: Server, graph: str | None, guard_updates: bool, skipped: Iterable[str]
    ) -> None:
        """Take the state that the greeting found as the one that borrows start in."""
        self.server, greeting = server, server.greeting
        self.identity = greeting.identity
        self._dialect_for = partial(
            dialect_for,
            self.agversion,
            server.faults_absent | guard_names(skipped),
            guard_updates=guard_updates,
        )
        self.reset = Reset(self.wire, server.pooler_settings)
        foreign = _HAS_FOREIGN_TABLES if greeting.reads_catalogs else b"true"
        self._probe = _PROBE % (foreign, WATCHED_VALUES)
        if server.mode in (None, PoolMode.SESSION):
            role = (("role", greeting.role),) if greeting.role != "none" else ()
            settings = server.pooler_settings + role
            baseline = Baseline(graph or greeting.graph, greeting.limit, settings)
            self.state = SessionState(baseline, greeting.graph, self.has_graphs, self.plans)
        else:
            baseline = Baseline(graph or "", greeting.limit)
            self.state = SessionState(baseline, "", self.has_graphs, self.plans)
            self.wire.set_prepares(False)
            self._share()
        self.refresh()
        self._usual_dialect = self.dialect

    def start_keeping_plans(self) -> PQGen[None]:
        """For a connection that will be lent many times."""
        wire = self.wire
        if self.server.mode is PoolMode.TRANSACTION:
            name = b"_agp" + urandom(8).hex().encode()
            wire.start()
            wire.send_named(name, _POOLER_PREPARES)
            wire.set_prepares((yield from wire.read())[1].ntuples > 0, pooled=True)
        if wire.prepares and self.server.greeting.reads_catalogs:
            wire.start()
            self.plans.send_look()
            self._raise_any(results := (yield from wire.read()))
            self.plans.take_answers(results)
        if self.state.shared:
            self.plans.handed_back(self.server.pooler_settings)

    def rebase(self, baseline: Baseline) -> None:
        """After configure=."""
        self.state.rebase(baseline)
        self.refresh()
        self.used, self._usual_dialect = False, self.dialect

    def _share(self) -> None:
        """From now on, leave nothing on the server connection after any transaction."""
        self.framing = SHARED
        self.plans.handed_back(self.server.pooler_settings)
        if self.server.mode is PoolMode.STATEMENT:
            self.wire.sync_late()
        self.state.set_shared(True)

    def nest(self) -> PQGen[None]:
        """Open a transaction of ours, in which the borrower's become savepoints."""
        if self.server.mode is PoolMode.STATEMENT:
            raise PoolerLimit(
                "configure= and setup= need a transaction, which the pooler in front of the server "
                "does not allow in statement mode: drop the hook, or use another mode"
            )
        yield from self.ask(b"BEGIN")
        self.framing = NESTED
        self.state.set_shared(False)

    def unnest(self) -> PQGen[None]:
        self._share()
        yield from self.end(commit=True)

    # Its condition.

    @property
    def broken(self) -> bool:
        return self.health >= Health.FAILED or self.pgconn.status == BAD

    def mark(self, health: Health) -> None:
        self.health = max(self.health, health)

    def mark_used(self) -> None:
        self.used, self._reset_sent = True, False

    def speaks_utf8(self) -> bool:
        return self.pgconn.parameter_status(b"client_encoding") == b"UTF8"

    def ask_identity_soon(self) -> None:
        """Behind a pooler the server can change while we stay connected."""
        self._asks_identity = self.state.shared

    def refresh(self) -> None:
        """Take in what the server has reported to libpq."""
        status = self.pgconn.transaction_status
        is_ours = status == IN_TRANSACTION and self.framing is NESTED and self.status == IDLE
        if status in _BETWEEN_STATEMENTS and not is_ours:
            self.status = status
        if self.pgconn.status != BAD and hasattr(self, "server"):
            strings = self.pgconn.parameter_status(b"standard_conforming_strings")
            self.dialect = self._dialect_for(standard_strings=strings != b"off")

    def give_up_transaction(self) -> None:
        """The connection is broken, so the server has rolled back or soon will."""
        self.status = IDLE

    def close_cursor_soon(self, name: bytes) -> None:
        self._dead_cursors.append(name)

    # The pool's own exchanges.

    def run_bare(self, query: bytes, values: Sequence[bytes] | None = None) -> PQGen[PGresult]:
        """Run a statement with nothing before or after it."""
        self.wire.start()
        self.wire.send_once(query, values)
        results = yield from self.wire.read()
        self._raise_any(results)
        return results[-1]

    def ask(self, query: bytes) -> PQGen[list[str]]:
        """Run a query, and give its first row as text."""
        return _first_row((yield from self.run_bare(query)))

    def settle(self) -> PQGen[None]:
        """Read the replies that nobody waited for. With none, this is a ping."""
        self.wire.start()
        try:
            self._raise_any((yield from self.wire.read()))
        except psycopg.Error as error:
            self.mark(Health.FAILED)
            raise NeverRan(str(error)) from error
        if self.health is Health.SUSPECT:
            self.health = Health.SOUND
        self.refresh()
        self._take_notifications(stale=not self.used)

    def _raise_any(self, results: list[PGresult]) -> None:
        if self.wire.failed_at >= 0:
            raise self.explain(error_from_result(results[self.wire.failed_at]))

    def _take_notifications(self, stale: bool, notification: pq.PGnotify | None = None) -> None:
        """Those that come with a reset's replies were the last borrower's."""
        while notification := notification or self.pgconn.notifies():
            if not stale and self.pgconn.notify_handler:
                self.pgconn.notify_handler(notification)
            notification = None

    # A borrower's statement.

    def preamble(
        self,
        transaction: TransactionState,
        tenant: Tenant,
        expires_at: float,
        wrapped: bool = False,
    ) -> list[bytes]:
        """Everything that must precede a statement: BEGIN, settings, savepoints, graph and limit.

        `wrapped` asks for a transaction even in autocommit.
        """
        now, state, status = monotonic(), self.state, self.status
        if now >= expires_at:
            raise DeadlineExceeded("the deadline had passed before the statement was sent")
        graph = self._graph_of(tenant)
        if graph and not self.has_graphs:
            raise GraphNotFound.named(graph, on_agensgraph=False)
        if status == IDLE and state.shared:
            self._check_can_begin(wrapped)
        commands = [b"BEGIN"] if wrapped else []
        if transaction.pending or (
            status == IDLE and (transaction.depth or not transaction.autocommit)
        ):
            commands = [*transaction.take_opening(status)]
        if status == ABORTED:
            return commands
        begins = status == IDLE and bool(commands)
        if begins:
            self.status, commands[0] = IN_TRANSACTION, self.framing.begin or commands[0]
        self.plans.serve(self._given(tenant), state.lacks(graph, tenant.settings))
        if tenant.settings != state.settings:
            # Ahead of the savepoints, whose rollback would otherwise undo them.
            commands[begins:begins] = state.put_in_force(tenant.settings, status != IDLE)
        if self.status == IN_TRANSACTION and transaction.read_only:
            commands.append(STAY_READ_ONLY)
        self.used, self._reset_sent, self._asked_graph = True, False, graph
        return commands + state.prelude(graph, now, expires_at)

    def _graph_of(self, tenant: Tenant) -> str:
        """An empty name asks for no graph, not even the pool's."""
        return self.state.baseline.graph if tenant.graph is None else tenant.graph

    def _given(self, tenant: Tenant) -> Settings:
        state, graph = self.state, ("graph_path", self._graph_of(tenant))
        usual = self.server.pooler_settings + state.baseline.settings + state.local_settings
        return (*usual, *tenant.settings, graph)

    def has_plans_for(self, tenant: Tenant) -> bool:
        return self.plans.has_served(self._given(tenant))

    def look_ahead(self, tenant: Tenant) -> PQGen[None]:
        """What psycopg sends by itself cannot be repeated, so its look is waited for."""
        if self.status == IN_TRANSACTION or (self.status == IDLE and not self.state.shared):
            self.plans.serve(self._given(tenant), resent=False)
            if self.plans.is_due and self.plans.must_look():
                yield from self._run_apart((), looks=True)

    def _ready_plans(
        self, commands: list[bytes], repeatable: bool, fresh: bool, wrapped: bool
    ) -> PQGen[bool]:
        """Ask what must be known before a statement. Gives whether a look must travel with it."""
        plans = self.plans
        while True:
            asks, looks = plans.is_unsure and self.wire.prepares, plans.must_look()
            if not asks and (repeatable or not looks):
                return looks
            yield from self._run_apart(commands, fresh, wrapped, asks, looks)
            repeatable &= self.status == IDLE
            commands.clear()
            if self.status == IDLE:
                self.state.committed()

    def strayed(self) -> dict[str, str]:
        """The parts of the tenant that SQL has changed, as the server last showed them."""
        strays = self.plans.strays
        return strays and differing_parts(strays, self.state.in_force(), self.server.greeting)

    @property
    def can_ask_more(self) -> bool:
        """Whether `strayed()` may be out of date, and `ask_strays()` could mend that."""
        return self.plans.is_unsure and self.status != ABORTED and not self.broken

    def ask_strays(self) -> PQGen[None]:
        return self._run_apart((), asks=True)

    def was_last_sent(self, tenant: Tenant) -> bool:
        graph = self._graph_of(tenant)
        return tenant.settings == self.state.settings and graph == self._asked_graph

    def _check_can_begin(self, wrapped: bool) -> None:
        if self.server.mode is PoolMode.STATEMENT and not wrapped:
            raise PoolerLimit(_NO_TRANSACTIONS)
        if self.state.lost_state:
            raise PoolerLimit(_STATE_WAS_LOST)

    def run(
        self,
        execution: Execution,
        transaction: TransactionState,
        tenant: Tenant,
        expires_at: float,
        extras: Extras,
    ) -> PQGen[PGresult]:
        """Run one statement in one round trip."""
        wire, plans, statement, fresh = self.wire, self.plans, execution.statement, not self.used
        is_query, first = statement.kind is _QUERY, self.status == IDLE
        alone = first and transaction.autocommit and not transaction.depth
        wrapped = alone and self.framing.wraps
        self.stopped_before_commit = guards = False
        self.unreported = None
        if not is_query:
            if alone:
                check_runs_alone(statement)
            if wrapped and statement.kind is Kind.BEGIN:  # The framing has to stand in for it.
                transaction, execution = TransactionState(False, statement.text), _NOTHING
                wrapped = alone = False
        commands = self.preamble(transaction, tenant, expires_at, wrapped)
        planned = is_query or runs_plans(statement)
        if is_due := plans.is_due and planned and self.status != ABORTED:
            guards = yield from self._ready_plans(commands, first and is_query, fresh, wrapped)
        if statement.kind is Kind.OTHER:
            commands += plans.discard() if is_due else ()
            self.reset.distrust_prepared()
            if alone and not wrapped:
                # VACUUM and its like refuse to share their transaction with a preamble.
                yield from self._run_apart(commands, fresh)
                self.state.committed()
                commands = []
        if statement.refused_read_only:
            commands.append(WRITABLE_CHECK)
        behind = wire.unread
        wire.start()
        while self._dead_cursors:
            wire.close_portal(self._dead_cursors.pop())
        if guards:  # Ahead of a search_path, under which the look would be planned anew.
            if self.status != IDLE:
                self._send_command(commands.pop(0))
            plans.send_look(guards=True)
        for command in commands:
            self._send_command(command)
        if is_due and statement.kind is not Kind.OTHER:
            for command in plans.discard():
                wire.send_once(command)
            plans.send_usual()
        if saved := extras.savepoint and wire.unread + 1:
            wire.send_once(_SAVEPOINT)
        place = wire.send(execution, plans.owner)
        if probes := is_query or wrapped or execution.takes_snapshot:
            wire.send_own(self._probe + _ENCODING if wrapped else self._probe)
        probed = wire.unread - 1
        if looks := extras.looks_into_calls and statement.calls:
            wire.send_own(functions_query(self.pgconn.server_version), [name_array(looks)])
        looked = wire.unread - 1
        if saved:
            wire.send_once(_RELEASE)
        if statement.sets or statement.calls:
            plans.note(statement, execution.values)
            if is_query and statement.sets and not alone and plans.must_look():
                plans.send_look()  # Or the next statement would have to wait for it.
        in_force = self.state.in_force() if wrapped else _NONE
        ended = self._send_end(self.framing.commit, asks=not statement.reads_only) if wrapped else 0
        if trails := extras.reset_for and alone and is_query and not wrapped:
            trails = not self.reset.deallocates
        if trails:
            wire.sync()
            limit = self.reset.send(extras.reset_for, self.framing, self.state.baseline)
        results = yield from wire.read()
        if notification := self.pgconn.notifies():
            self._take_notifications(fresh and behind > 0, notification)
        try:
            if wire.failed_at >= 0 and not (wrapped and wire.failed_at >= ended):
                failure = results[wire.failed_at]
                self.stopped_before_commit = wire.failed_at <= place and from_server(failure)
                is_saved = 0 < saved <= wire.failed_at <= place
                yield from self._fail(results, behind, wrapped, is_saved)
            if is_due or statement.sets:
                plans.take_answers(results)
            self.function_settings = rows_of(results[looked]) if looks else None
            probe = results[probed]
            self.footprint = _FOOTPRINTS[probe.get_value(0, 0) if probes else b"unknown"]
            if wrapped:
                self._after_wrapped(results, probe, in_force)
            elif probes:
                plans.ran(probe.get_value(0, 1))
            elif statement.sets or statement.calls or statement.kind is Kind.OTHER:
                plans.ran_unwatched(planned)
            if not (wrapped or (is_query and statement.reads_only)):
                self.refresh()
            if not is_query and results[place].command_status == b"ROLLBACK":
                self.state.rolled_back(to_savepoint=True)
            elif self.status == IDLE and not wrapped:
                self.state.committed()
        finally:
            if trails:
                self.state.restored(limit)
                self._reset_sent = True
        return results[place]

    def _after_wrapped(
        self, results: list[PGresult], probe: PGresult, in_force: dict[str, str | None]
    ) -> None:
        """The reset has hidden what the statement ran under from all but the probe."""
        values, reported = watched_values(probe.get_value(0, 1)), self.pgconn.parameter_status
        is_asked = self._asked_at is not None
        self._ended(results, in_force)
        if not self.state.shared:
            self.plans.ran(probe.get_value(0, 1))
        elif not is_asked:
            shown = {name: values[name].decode(errors="replace") for name in PARTS}
            self.outlasted = None if differing_parts(shown, in_force, self.server.greeting) else {}
        self.rows_unreadable = probe.get_value(0, 2) != b"UTF8"
        if any(values[name.lower().decode()] != reported(name) for name in DATE_SETTINGS):
            self.unreported = values

    def _send_command(self, command: bytes) -> None:
        (self.wire.send_own if command in _PREPARED else self.wire.send_once)(command)

    def undo_statement(self) -> PQGen[None]:
        """Go back to just before the statement that failed under its savepoint."""
        self.is_saved = False
        yield from self._run_apart(_UNDO)
        self.refresh()

    def _run_apart(
        self,
        commands: Sequence[bytes],
        fresh: bool = False,
        wrapped: bool = False,
        asks: bool = False,
        looks: bool = False,
    ) -> PQGen[None]:
        if (behind := self.wire.unread) or commands or asks or looks:
            self.wire.start()
            for command in commands:
                self.wire.send_once(command)
            if asks:
                self.plans.send_question()
            if looks:
                self.plans.send_look()
            results = yield from self.wire.read()
            self._take_notifications(fresh and behind > 0)
            if self.wire.failed_at >= 0:
                yield from self._fail(results, behind, wrapped)
            self.plans.take_answers(results)

    def _fail(
        self, results: list[PGresult], behind: int, wrapped: bool, is_saved: bool = False
    ) -> PQGen[None]:
        """Raise the error of a batch whose first `behind` results nobody had waited for."""
        place = self.wire.failed_at
        error = error_from_result(results[place])
        if place < behind:
            self.mark(Health.FAILED)
        if (place < behind and from_server(results[place])) or (
            place == 0 and pooler_had_no_server(error)
        ):
            raise NeverRan(str(error)) from error
        self.lose_track(is_saved)
        if wrapped and self.pgconn.status != BAD:
            try:
                yield from self.end(commit=False)
            except psycopg.Error:
                self.mark(Health.FAILED)
        if wrapped:
            self.status = IDLE
        try:
            raise self.explain(error)
        finally:
            del error  # A cycle through the traceback would keep a dropped handle's slot.

    def lose_track(self, is_saved: bool = False) -> None:
        """After an error, which has undone an implicit transaction or aborted an open one."""
        self.refresh()
        self.plans.failed()
        self.is_saved = is_saved
        if not is_saved:
            self.state.rolled_back(to_savepoint=self.status == ABORTED)

    def explain(self, error: psycopg.Error) -> psycopg.Error:
        """What a server error means for the borrow and the session."""
        explained = explain_error(error) or explain_writable_check(error)
        if error.sqlstate == "57014" and monotonic() >= self.state.limit_ends_at - 0.001:
            explained = DeadlineExceeded("the server stopped the statement to meet the deadline")
            explained.__cause__ = error
        elif error.sqlstate == "22023" and self._is_missing_graph(error):
            explained = GraphNotFound.named(self._asked_graph)
            explained.__cause__ = error
        elif type(error) is psycopg.DatabaseError and self.pgconn.status == BAD:
            return psycopg.OperationalError(str(error))
        elif type(error) in (psycopg.DatabaseError, psycopg.InternalError) and not error.sqlstate:
            sever(self.pgconn)  # libpq or psycopg could make no sense of a reply.
            return psycopg.OperationalError(OUT_OF_STEP)
        elif not (error.sqlstate or self.pgconn.pipeline_status):
            self.mark(Health.SUSPECT)  # Its real reply may still be on the way.
        elif is_refused_write(explained):
            self._note_refused_write()
        elif NEW_FUNCTION in (error.diag.message_primary or ""):
            self.plans.distrust_functions()
        elif is_stale_plan(error) and self.server.mode is PoolMode.TRANSACTION:
            abandon_pooled_statements()
            self.wire.forget_prepared()
        elif is_stale_plan(error):
            self.reset.distrust_prepared()
        return explained

    def _is_missing_graph(self, error: psycopg.Error) -> bool:
        message = error.diag.message_primary or ""
        return "graph_path" in message and f'"{self._asked_graph}"' in message

    def _note_refused_write(self) -> None:
        """The primary may have been demoted, while its address has moved on or soon will."""
        self.ask_identity_soon()
        by_default = self.pgconn.parameter_status(b"default_transaction_read_only") == b"on"
        on_purpose = "default_transaction_read_only" in dict(self.state.baseline.settings)
        demoted = self.identity.is_standby or (by_default and not on_purpose)
        if demoted and self.server.expects_primary:
            self.mark(Health.READ_ONLY)

    # The end of a transaction, and of a borrow.

    def roll_back_to(self, savepoint: bytes, pending: Sequence[bytes]) -> PQGen[None]:
        """An inner savepoint of the same name must be released first, or it would be the one."""
        commands = (*pending, b"ROLLBACK TO " + savepoint, b"RELEASE " + savepoint)
        yield from self._run_apart(commands)
        self.refresh()
        self.state.rolled_back(to_savepoint=True)

    def end(self, commit: bool, text: bytes | None = None) -> PQGen[PGresult]:
        """End the borrower's transaction. `text` is their own COMMIT or ROLLBACK, if any."""
        wire, framing = self.wire, self.framing
        commands = framing.commit if commit else framing.rollback
        if text and framing is not NESTED:
            commands = (*commands[:-1], text)
        wire.start()
        while self._dead_cursors:
            wire.close_portal(self._dead_cursors.pop())
        in_force = self.state.in_force() if framing is SHARED else _NONE
        asks = commit and (self.plans.is_unsure or bool(self.plans.strays))
        ended = self._send_end(commands, commit and not text and framing is DIRECT, asks)
        results = yield from wire.read()
        self._take_notifications(stale=False)
        if 0 <= wire.failed_at < ended:
            yield from self._fail(results, 0, commit and framing.wraps)
        self._ended(results, in_force)
        (self.state.committed if commit else self.state.rolled_back)()
        return results[ended - 1]

    def end_without_waiting(self, commit: bool) -> bool:
        """Queue the end of a transaction that only read. The caller flushes, or sends the reset."""
        framing = self.framing
        if framing is NESTED or self._asks_identity or self.plans.strays:
            return False
        self.wire.start()
        if framing is DIRECT:
            self.wire.send_own(b"COMMIT" if commit else b"ROLLBACK")
        else:
            self._send_end_to_pooler(framing.commit if commit else framing.rollback)
        self.status = IDLE
        (self.state.committed if commit else self.state.rolled_back)()
        return True

    def _send_end(
        self, commands: Sequence[bytes], prepared: bool = False, asks: bool = False
    ) -> int:
        """Send the end of a transaction, and give the number of results up to it.

        `asks` is to learn, before a pooler's reset hides it, what of the tenant outlasts the end.
        """
        wire, began = self.wire, self.wire.unread
        if asks := asks and self.framing is SHARED:
            wire.send_once(PARTS_QUERY)
        for command in commands:
            (wire.send_own if prepared else wire.send_once)(command)
        ended, self._asked_at = wire.unread, (began, wire.unread) if asks else None
        if asks:
            wire.send_once(PARTS_QUERY)
        if self.framing is SHARED:
            self.reset.send_for_pooler(self.plans.handed_back(self.server.pooler_settings))
            if self._asks_identity:
                wire.send_once(b"SELECT " + IDENTITY_COLUMNS)
            self.state.handed_back()
        return ended

    def _send_end_to_pooler(self, commands: Sequence[bytes]) -> None:
        """Until a Sync the pooler keeps its server for us, and a batch behind one could lose it."""
        self._send_end(commands)
        self.wire.sync()
        self.mark(Health.SUSPECT)

    def _ended(self, results: list[PGresult], in_force: dict[str, str | None]) -> None:
        self.outlasted = {}
        if self._asked_at and 0 <= self.wire.failed_at <= self._asked_at[1]:
            self.outlasted = None
        elif self._asked_at:
            before, after = (
                dict(zip(PARTS, _first_row(results[n]), strict=True)) for n in self._asked_at
            )
            changed = {
                name: after[name]
                for name in differing_parts(before, in_force, self.server.greeting)
            }
            self.outlasted = differing_parts(changed, _NONE, self.server.greeting)
        if self.wire.failed_at >= 0:
            self.mark(Health.FAILED)
        elif self._asks_identity and self.framing is SHARED:
            self.identity = identity_from(_first_row(results[-1]), self.identity.address)
            self._asks_identity = False
        self.status = IDLE
        self.refresh()  # COMMIT AND CHAIN begins another.

    def send_reset(self, budget: float) -> None:
        """Queue the clean-up for the next borrower, whose budget is guessed to be the same."""
        wire, state = self.wire, self.state
        encoding = self.pgconn.parameter_status(b"client_encoding")
        if state.reports_stale or encoding != b"UTF8" or self.dialect is not self._usual_dialect:
            self.mark(Health.SUSPECT)
        if self._dead_cursors:
            self._dead_cursors.clear()
        if self.framing is SHARED:
            if self.status != IDLE:
                wire.start()
                self._send_end_to_pooler(SHARED.rollback)
            state.restored(NO_LIMIT)
        elif self.reset.deallocates or not self._reset_sent:
            wire.start()
            if self.status != IDLE:
                self._send_end(self.framing.rollback)
            state.restored(self.reset.send(budget, self.framing, state.baseline))
        self.status, self.used, self._reset_sent = IDLE, False, False


_FOOTPRINTS = {None: Footprint.READ, b"unknown": Footprint.UNKNOWN, b"wrote": Footprint.WROTE}


def rows_of(result: PGresult) -> Rows:
    cells = (
        [result.get_value(row, column) for column in range(result.nfields)]
        for row in range(result.ntuples)
    )
    return [[None if it is None else it.decode(errors="replace") for it in row] for row in cells]


def _first_row(result: PGresult) -> list[str]:
    return [cell or "" for row in rows_of(result)[:1] for cell in row]
