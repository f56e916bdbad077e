"""What is believed to be in force on a server session, and what a statement must send first.

Invariants:
- `graph` and `limit` are what we last set, or unknown. Whatever may have undone a setting, such as
  an error or a rollback, makes it unknown, and an unknown setting is sent again.
- Every cached plan was made on `plans_for`. A plan stays on its graph whatever graph_path says
  later, so a statement for another graph discards the plans first.
- The limit in force ends a statement before the deadline, and is never above the baseline's.
"""

from dataclasses import dataclass
from math import inf

from .._query import Kind, Statement
from ..errors import PoolerLimit
from .baseline import NO_LIMIT, WIPE, Baseline, Settings, literal, set_command
from .framing import DIRECT, Framing

_UNKNOWN_LIMIT = NO_LIMIT + 1
_ROUNDING_MS = 2

# How much of the prelude a statement needs. The settings and DISCARD PLANS each take a snapshot,
# after which a transaction can no longer choose its isolation.
NOTHING, SETTINGS, PLANS = range(3)


def limit_for(remaining: float) -> int:
    """The server's limit for a budget: inside it by the smaller of 0.5 s and a tenth."""
    milliseconds = remaining * 900 if remaining < 5 else remaining * 1000 - 500
    return int(milliseconds) or 1 if milliseconds < NO_LIMIT else NO_LIMIT


def needs_of(statement: Statement) -> int:
    if statement.kind not in (Kind.BEGIN, Kind.LIGHT, Kind.SETTING):
        return PLANS
    words = statement.commands[0].words if statement.commands else (b"",)
    if statement.kind is Kind.BEGIN or b"transaction" in words[1:3]:
        return NOTHING
    return SETTINGS if words[0] in (b"set", b"show", b"lock") else PLANS


@dataclass(frozen=True, slots=True)
class Wipe:
    """The reset of a session, for a next borrower with a given budget."""

    budget: float
    framing: Framing
    commands: tuple[bytes, ...]
    values: tuple[list[bytes] | None, ...]
    limit: int


def plan_wipe(baseline: Baseline, framing: Framing, budget: float) -> Wipe:
    after_lending = budget - min(0.0005, budget / 2)
    limit = min(limit_for(after_lending), baseline.limit)
    restore = baseline.restore()
    commands: tuple[bytes, ...] = (*WIPE, restore)
    if framing is DIRECT:
        # Without its own COMMIT, an error in the next statement would undo the reset.
        commands = (b"BEGIN", *commands, b"COMMIT")
    values = tuple([b"%d" % (limit % NO_LIMIT)] if c is restore else None for c in commands)
    return Wipe(budget, framing, commands, values, limit)


class SessionState:
    def __init__(self, baseline: Baseline, graph: str, has_graphs: bool) -> None:
        self.baseline = baseline
        self.has_graphs = has_graphs
        self.graph: str | None = graph
        self.plans_for: str | None = baseline.graph
        self.limit = baseline.limit
        self.limit_ends_at = inf
        self.shared = False
        """Behind a pooler that may hand each transaction to another server connection."""
        self.local_settings: Settings = ()
        self._locals_due = False
        self.ceiling = baseline.limit
        self.borrower_owns_limit = False
        self.reports_stale = False
        """The server may have parameter reports to make, such as TimeZone, that libpq needs."""
        self._left_state = self.lost_state = False
        self._strayed = self._set_graph = self._set_limit = False

    def prelude(self, graph: str, now: float, expires_at: float, needs: int) -> list[bytes]:
        """The commands that put the graph and the limit in force; in steady state, none."""
        commands = []
        if graph != self.graph and self.has_graphs:
            commands.append(self._set(b"graph_path", literal(graph) if graph else b"DEFAULT"))
            self.graph, self._set_graph = graph, True
        if graph != self.plans_for and self.has_graphs and needs == PLANS:
            commands.append(b"DISCARD PLANS")
            self.plans_for = None if self._strayed else graph
        if self._locals_due and needs >= SETTINGS:
            commands.append(set_command(self.local_settings, local=True))
            self._locals_due = False
        if not self.borrower_owns_limit:
            remaining, ceiling = expires_at - now, self.ceiling
            if (wanted := limit_for(remaining)) > ceiling:
                wanted = ceiling
            # The value in force stays good until it has eaten half of the margin.
            highest = wanted / 2 + remaining * 500
            if not wanted - _ROUNDING_MS <= self.limit <= highest or self.limit > ceiling:
                commands.append(self._set(b"statement_timeout", b"%d" % (wanted % NO_LIMIT)))
                self.limit, self._set_limit = wanted, True
            self.limit_ends_at = now + self.limit / 1000 if self.limit < ceiling else inf
        return commands

    def _set(self, name: bytes, value: bytes) -> bytes:
        return b"SET %s%s = %s" % (b"LOCAL " if self.shared else b"", name, value)

    def admit(self, statement: Statement, in_transaction: bool) -> None:
        """Note what a statement will do to the session, or refuse it if that cannot last."""
        if statement.session_state and self.shared:
            if not in_transaction:
                raise PoolerLimit(_STATE_CANNOT_LAST)
            self._left_state = True
        if statement.sets_limit:
            self.borrower_owns_limit, self.limit_ends_at = True, inf
        if statement.kind is not Kind.QUERY or statement.session_state:
            self.reports_stale |= statement.kind is not Kind.LIGHT

    def ran(self, graph: bytes | None, committed: bool) -> None:
        """`graph` is graph_path after the statement, which a function may have changed."""
        if graph is not None and graph.decode(errors="replace") != self.graph:
            self._strayed, self.plans_for = True, None
        if committed:
            self._set_graph = self._set_limit = False

    def lose_track(self) -> None:
        """After an error, a rollback, or a statement whose effects we could not watch."""
        self.plans_for = None
        self.rolled_back()

    def rolled_back(self) -> None:
        if self._set_graph:
            self.graph = None
        if self._set_limit:
            self.limit = _UNKNOWN_LIMIT
        self._locals_due = bool(self.local_settings)

    def add_local_settings(self, settings: Settings) -> None:
        self.local_settings += settings
        self._locals_due = True

    def forgive_lost_state(self) -> None:
        self._left_state = self.lost_state = False

    def committed(self) -> None:
        """No rollback can undo what was set so far."""
        self._set_graph = self._set_limit = False

    def restored(self, limit: int) -> None:
        """The baseline's reset was sent."""
        self.graph, self.ceiling, self.limit = self.baseline.graph, self.baseline.limit, limit
        self.borrower_owns_limit = self.reports_stale = self._left_state = self.lost_state = False
        self._strayed = self._set_graph = self._set_limit = False

    def handed_back(self) -> None:
        """The pooler has the server connection: the next transaction may run on any other."""
        self.graph = self.plans_for = None
        self.lost_state = self._left_state
        self.limit = _UNKNOWN_LIMIT
        self._locals_due = bool(self.local_settings)
        self.borrower_owns_limit = self._strayed = False


_STATE_CANNOT_LAST = (
    "this statement leaves session state, which the pooler in front of the server (PgBouncer in "
    "transaction or statement mode) would hand to another client. Use its transaction-scoped form "
    "(SET LOCAL, pg_advisory_xact_lock, ON COMMIT DROP) in `conn.transaction()`, put settings in "
    "configure=, or connect through session mode"
)
