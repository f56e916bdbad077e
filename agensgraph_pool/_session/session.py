"""One server session: what is known of it, the pool's own exchanges, and what an error means.

`running.py` sends a borrower's statement on it, and `ending.py` ends a transaction or a borrow.
"""

from collections.abc import Iterable, Sequence
from functools import partial
from os import urandom
from time import monotonic
from typing import NamedTuple

import psycopg
from psycopg.abc import PQGen
from psycopg.errors import error_from_result
from psycopg.pq.abc import PGconn, PGresult

from .._policy.settings import Settings, Tenant
from .._query import Dialect, dialect_for, explain_error, guard_names
from ..errors import DeadlineExceeded, GraphNotFound
from .baseline import NO_LIMIT, Baseline
from .carried import differing_parts
from .failures import (
    READ_ONLY,
    NeverRan,
    has_failed_for,
    is_refused_write,
    is_stale_plan,
    may_be_of_a_type,
    refused_write,
)
from .framing import DIRECT, NESTED, SHARED, PoolMode
from .functions import NEW_FUNCTION
from .greeting import Greeting
from .health import Health
from .plans import Plans
from .reset import Reset
from .state import SessionState
from .transaction import ABORTED, IDLE, IN_TRANSACTION, Footprint
from .wire import BAD, OUT_OF_STEP, Rows, Wire, abandon_pooled_statements, first_row, sever

_BETWEEN_STATEMENTS = (IDLE, IN_TRANSACTION, ABORTED)
# From 1.21 PgBouncer can prepare statements on each server connection, under such names.
_POOLER_PREPARES = b"""SELECT FROM pg_catalog.pg_prepared_statements
WHERE statement = pg_catalog.current_query() AND name ^@ 'PGBOUNCER_' """


class Server(NamedTuple):
    """What connecting has learned of the other end."""

    greeting: Greeting
    mode: PoolMode | None
    """None when there is no pooler."""
    pooler_settings: Settings
    faults_absent: frozenset[str]
    expects_primary: bool
    """Whether a new connection might reach a primary, should this one refuse a write."""


class Session:
    dialect: Dialect
    server: Server
    framing = DIRECT
    health = Health.SOUND
    status = IDLE
    """The borrower's transaction status. It outlives a lost connection."""
    used = False
    """Whether anything was sent since the last reset."""
    reset_sent = False
    """Whether the reset has already trailed the borrow's last statement."""
    in_first_transaction = False
    """Whether all that was sent since the last reset is in the open transaction."""
    asks_identity = False
    """Behind a pooler the server can change while we stay connected, so a commit may ask."""
    tenant: Tenant | None = None
    """The tenant that the last statement was sent for."""

    # What the last statement showed.
    footprint = Footprint.READ
    function_settings: Rows | None = None
    """What the statement's functions may have set, if that was asked."""
    stopped_before_commit = False
    """Whether the server itself said that the statement failed."""
    is_saved = False
    """Whether the statement failed under a savepoint, to which `undo_statement()` can go back."""
    date_settings: dict[str, str] | None = None
    """The settings that the rows' dates were written under, if libpq has not heard of them."""
    rows_unreadable = False
    """Whether the rows came in an encoding that libpq has not heard of."""

    def __init__(self, pgconn: PGconn) -> None:
        self.pgconn = pgconn
        self.wire = Wire(pgconn)
        self.reset, self.plans = Reset(self.wire), Plans(self.wire)
        self.agversion = (pgconn.parameter_status(b"agversion") or b"").decode() or None
        self.has_graphs = self.agversion is not None
        self.state = SessionState(Baseline("", NO_LIMIT), "", self.has_graphs, self.plans)
        self.outlasted: dict[str, str] | None = {}
        """Behind a pooler, what SQL set of the tenant beyond the last commit. None if unknown."""
        self.dead_cursors: list[bytes] = []
        """The cursors to close along with whatever is sent next."""

    def start(
        self, server: Server, graph: str | None, guard_updates: bool, skipped: Iterable[str]
    ) -> None:
        """Take the state that the greeting found as the one that borrows start in."""
        self.server, greeting = server, server.greeting
        self.identity = greeting.identity
        absent = server.faults_absent | guard_names(skipped)
        self._dialect_for = partial(
            dialect_for, self.agversion, absent, guard_updates=guard_updates
        )
        self.reset = Reset(self.wire, server.pooler_settings)
        if server.mode in (None, PoolMode.SESSION):
            role = (("role", greeting.role),) if greeting.role != "none" else ()
            settings = server.pooler_settings + role
            baseline = Baseline(graph or greeting.graph, greeting.limit, settings)
            self.state = SessionState(baseline, greeting.graph, self.has_graphs, self.plans)
        else:
            baseline = Baseline(graph or "", greeting.limit)
            self.state = SessionState(baseline, "", self.has_graphs, self.plans)
            self.wire.set_prepares(False)
            self.wire.syncs_late = server.mode is PoolMode.STATEMENT
            self.share()
        self.refresh()
        self._usual_dialect = self.dialect

    def start_keeping_plans(self) -> PQGen[None]:
        """For a connection that will be lent many times."""
        wire = self.wire
        if self.server.mode is PoolMode.TRANSACTION:
            wire.start()
            wire.send_named(b"_agp" + urandom(8).hex().encode(), _POOLER_PREPARES)
            wire.set_prepares((yield from wire.read())[1].ntuples > 0, pooled=True)
        if wire.prepares and self.server.greeting.reads_catalogs:
            wire.start()
            self.plans.functions.send_survey()
            self._raise_any((yield from wire.read()))

    def rebase(self, baseline: Baseline) -> None:
        """Take what configure= has set as the state that borrows start in."""
        self.state.baseline = baseline
        self.state.restored(baseline.limit)
        self.refresh()
        self.used, self.tenant, self._usual_dialect = False, None, self.dialect

    def share(self) -> None:
        """From now on, leave nothing on the server connection after any transaction."""
        self.framing, self.state.shared = SHARED, True
        self.plans.handed_back(self.server.pooler_settings)
        self.state.handed_back()

    # The session's condition.

    @property
    def broken(self) -> bool:
        return self.health >= Health.FAILED or self.pgconn.status == BAD

    def mark(self, health: Health) -> None:
        self.health = max(self.health, health)

    def mark_used(self) -> None:
        self.used, self.reset_sent = True, False

    def speaks_utf8(self) -> bool:
        return self.pgconn.parameter_status(b"client_encoding") == b"UTF8"

    def reports_are_usual(self) -> bool:
        """Whether what libpq knows of the server's parameters will still hold after a reset."""
        is_usual = self.dialect is self._usual_dialect and not self.state.reports_stale
        return is_usual and self.speaks_utf8()

    def refresh(self) -> None:
        """Take in what the server has reported to libpq."""
        status = self.pgconn.transaction_status
        is_ours = status == IN_TRANSACTION and self.framing is NESTED and self.status == IDLE
        if status in _BETWEEN_STATEMENTS and not is_ours:
            self.status = status
        if self.pgconn.status != BAD and hasattr(self, "server"):
            strings = self.pgconn.parameter_status(b"standard_conforming_strings")
            self.dialect = self._dialect_for(standard_strings=strings != b"off")

    # The tenant.

    def graph_of(self, tenant: Tenant) -> str:
        """An empty name asks for no graph, not even the pool's."""
        return self.state.baseline.graph if tenant.graph is None else tenant.graph

    def settings_for(self, tenant: Tenant) -> Settings:
        """All that the pool puts in force for `tenant`, its graph too."""
        state, graph = self.state, ("graph_path", self.graph_of(tenant))
        usual = self.server.pooler_settings + state.baseline.settings + state.local_settings
        return (*usual, *tenant.settings, graph)

    def has_plans_for(self, tenant: Tenant) -> bool:
        return tenant == self.tenant or self.plans.has_served(self.settings_for(tenant))

    def overridden(self) -> dict[str, str]:
        """The parts of the tenant that SQL has changed, as the server last showed them."""
        shown = self.plans.overrides
        return shown and differing_parts(shown, self.state.in_force(), self.server.greeting)

    @property
    def can_ask_more(self) -> bool:
        """Whether `overridden()` may be out of date, and the server could mend that."""
        return self.plans.is_unsure and self.status != ABORTED and not self.broken

    # The pool's own exchanges.

    def start_batch(self) -> int:
        """Gives the number of replies that nobody has waited for, which will come first."""
        behind = self.wire.unread
        self.wire.start()
        while self.dead_cursors:
            self.wire.close_portal(self.dead_cursors.pop())
        return behind

    def run_bare(self, query: bytes, values: Sequence[bytes] | None = None) -> PQGen[PGresult]:
        """Run a statement with nothing before or after it."""
        self.wire.start()
        self.wire.send_once(query, values)
        results = yield from self.wire.read()
        self._raise_any(results)
        return results[-1]

    def ask(self, query: bytes) -> PQGen[list[str]]:
        """Run a query, and give its first row as text."""
        return first_row((yield from self.run_bare(query)))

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
        self.take_notifications(stale=not self.used)

    def take_notifications(self, stale: bool) -> None:
        """Notifications that come with a reset's replies were the last borrower's."""
        while notification := self.pgconn.notifies():
            if not stale and self.pgconn.notify_handler:
                self.pgconn.notify_handler(notification)

    # Errors.

    def _raise_any(self, results: list[PGresult]) -> None:
        if self.wire.failed_at >= 0:
            raise self.explain(error_from_result(results[self.wire.failed_at]))

    def lose_track(self, is_saved: bool = False) -> None:
        """After an error, which has undone an implicit transaction or aborted an open one."""
        self.refresh()
        self.plans.failed()
        self.is_saved = is_saved
        if not is_saved:
            self.state.rolled_back(to_savepoint=self.status == ABORTED)

    def explain(self, error: psycopg.Error) -> psycopg.Error:
        """What a server error means for the borrow and the session."""
        explained = explain_error(error) or error
        if has_failed_for(READ_ONLY, error):
            explained = refused_write()
        message = error.diag.message_primary or ""
        graph = self.graph_of(self.tenant) if self.tenant else ""
        if error.sqlstate == "57014" and monotonic() >= self.state.limit_ends_at - 0.001:
            explained = DeadlineExceeded("the server stopped the statement to meet the deadline")
            explained.__cause__ = error
        elif error.sqlstate == "22023" and "graph_path" in message and f'"{graph}"' in message:
            explained = GraphNotFound.named(graph)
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
        elif has_failed_for(NEW_FUNCTION, error):
            self.plans.functions.forget_survey()
        elif is_stale_plan(error) and self.server.mode is PoolMode.TRANSACTION:
            abandon_pooled_statements()
            self.wire.forget_prepared()
        elif is_stale_plan(error):
            self.reset.distrust_prepared()
        elif may_be_of_a_type(error):
            self.wire.forget_inferred_types()
        return explained

    def _note_refused_write(self) -> None:
        """The primary may have been demoted, while its address has moved on or soon will."""
        self.asks_identity = True
        by_default = self.pgconn.parameter_status(b"default_transaction_read_only") == b"on"
        on_purpose = "default_transaction_read_only" in dict(self.state.baseline.settings)
        demoted = self.identity.is_standby or (by_default and not on_purpose)
        if demoted and self.server.expects_primary:
            self.mark(Health.READ_ONLY)
