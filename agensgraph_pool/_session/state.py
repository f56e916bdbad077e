"""What is believed to be in force on a server session, and what a statement must send first.

Invariants:
- The graph, the limit and each setting are what we last set, or unknown. Whatever may have undone
  one, such as an error or a rollback, makes it unknown, and an unknown one is sent again.
- The limit in force ends a statement before the deadline, and is never above the baseline's.
"""

from math import inf

from .._policy.settings import Settings, in_order, literal, set_commands
from .._query import Kind, Statement
from ..errors import PoolerLimit
from .baseline import NO_LIMIT, Baseline
from .plans import Plans

_UNKNOWN_LIMIT = NO_LIMIT + 1
_UNKNOWN_VALUE = "\0"
_ROUNDING_MS = 2
_REPORTED = frozenset(["timezone", "datestyle", "intervalstyle", "application_name"])


def limit_for(remaining: float) -> int:
    """The server's limit for a budget: inside it by the smaller of 0.5 s and a tenth."""
    milliseconds = remaining * 900 if remaining < 5 else remaining * 1000 - 500
    return int(milliseconds) or 1 if milliseconds < NO_LIMIT else NO_LIMIT


class SessionState:
    def __init__(self, baseline: Baseline, graph: str, has_graphs: bool, plans: Plans) -> None:
        self.baseline, self._plans = baseline, plans
        self.shared = False
        """Behind a pooler that may hand each transaction to another server connection."""
        self.limit_ends_at = inf
        self.borrower_owns_limit = False
        self.reports_stale = False
        """The server may have parameter reports to make, such as TimeZone, that libpq needs."""
        self.lost_state = False
        """Whether the pooler has dropped session state that the borrower left."""
        self.settings: Settings | None = ()
        """The borrow's settings that are in force, or None when some must be sent."""
        self.local_settings: Settings = ()
        """Behind a pooler, what configure= and setup= set, which each transaction sets again."""
        self._has_graphs = has_graphs
        self._graph: str | None = graph
        self._limit = self._ceiling = baseline.limit
        self._values: dict[str, str | None] = {}
        self._uncommitted: dict[str, bool] = {}
        """The settings that a rollback would undo, and whether one to a savepoint could."""
        self._left_state = self._set_limit = False

    def graph_command(self, graph: str, under_savepoint: bool) -> list[bytes]:
        """The command that puts the graph in force, unless it is."""
        if graph == self._graph or not self._has_graphs:
            return []
        self._graph, self._uncommitted["graph_path"] = graph, under_savepoint
        return [self._set(b"graph_path", literal(graph) if graph else b"DEFAULT")]

    def limit_command(self, now: float, expires_at: float) -> list[bytes]:
        """The command that puts the limit in force; in steady state, none."""
        commands = []
        if not self.borrower_owns_limit:
            remaining, ceiling = expires_at - now, self._ceiling
            if (wanted := limit_for(remaining)) > ceiling:
                wanted = ceiling
            # The value in force stays good until it has eaten half of the margin.
            highest = wanted / 2 + remaining * 500
            if not wanted - _ROUNDING_MS <= self._limit <= highest or self._limit > ceiling:
                commands.append(self._set(b"statement_timeout", b"%d" % (wanted % NO_LIMIT)))
                self._limit, self._set_limit = wanted, True
            self.limit_ends_at = now + self._limit / 1000 if self._limit < ceiling else inf
        return commands

    def lacks(self, graph: str, settings: Settings) -> bool:
        return settings != self.settings or (graph != self._graph and self._has_graphs)

    def _set(self, name: bytes, value: bytes) -> bytes:
        return b"SET %s%s = %s" % (b"LOCAL " if self.shared else b"", name, value)

    def put_in_force(self, settings: Settings, in_transaction: bool) -> list[bytes]:
        """The commands that bring the session to `settings`, and restore those no longer named."""
        if settings == self.settings:
            return []
        wanted: dict[str, str | None] = {}
        if self._values:
            usual = dict(self.baseline.settings)
            wanted = {name: usual.get(name) for name in self._values}
        wanted.update(self.local_settings + settings)
        known = self._values
        changes = {n: value for n, value in wanted.items() if known.get(n, _UNKNOWN_VALUE) != value}
        self._values, self.settings = wanted, settings
        self._uncommitted.update(dict.fromkeys(changes, in_transaction))
        self.reports_stale |= not _REPORTED.isdisjoint(changes)
        return set_commands(in_order(changes), self.shared)

    @property
    def rollback_undoes_tenant(self) -> bool:
        return bool(self._uncommitted)

    def admit(self, statement: Statement, in_transaction: bool) -> None:
        """Note what a statement will do to the session, or refuse it if that cannot last."""
        if statement.session_state and self.shared:
            if not in_transaction:
                raise PoolerLimit(_STATE_CANNOT_LAST)
            self._left_state = True
        if statement.sets_limit:
            self.leave_limit_alone()
        if statement.kind is not Kind.QUERY or statement.session_state:
            self.reports_stale |= statement.kind is not Kind.LIGHT

    def leave_limit_alone(self) -> None:
        self.borrower_owns_limit, self.limit_ends_at = True, inf

    def in_force(self) -> dict[str, str | None]:
        """What the pool has set. None is for what it will send again, whatever is there now."""
        values = {**dict(self.baseline.settings), **self._values, "graph_path": self._graph}
        unknown = (n for n, it in values.items() if it == _UNKNOWN_VALUE)
        lost = ["graph_path"] * (self._graph is None and self._has_graphs)
        return {n: it for n, it in values.items() if it} | dict.fromkeys([*unknown, *lost])

    def forget_graph(self) -> None:
        """The borrower may have set another by hand."""
        self._graph = None

    def rolled_back(self, to_savepoint: bool = False) -> None:
        self._plans.transaction_ended(wholly=not to_savepoint)
        if self._set_limit:
            self._limit = _UNKNOWN_LIMIT
        for name, under_savepoint in self._uncommitted.items():
            if to_savepoint and not under_savepoint:
                continue  # Sending it again would undo what the borrower has set on top of it.
            if name == "graph_path":
                self._graph = None
            else:
                self._values[name], self.settings = _UNKNOWN_VALUE, None

    def committed(self) -> None:
        """No rollback can undo what was set so far."""
        self._plans.transaction_ended(wholly=True)
        self._set_limit = False
        self._uncommitted.clear()

    def forgive_lost_state(self) -> None:
        self._left_state = self.lost_state = False

    def keep_for_borrow(self, settings: Settings, limit: int | None) -> None:
        """Behind a pooler, what a hook set lasts only by being set again in each transaction."""
        self.local_settings, self.settings = settings, None
        self._ceiling = limit or self._ceiling

    def restored(self, limit: int) -> None:
        """The baseline's reset was sent."""
        self._plans.restored()
        self._graph, self._ceiling, self._limit = self.baseline.graph, self.baseline.limit, limit
        self.borrower_owns_limit = self.reports_stale = self._left_state = self.lost_state = False
        self._set_limit = False
        if self._values or self._uncommitted:
            self._values, self._uncommitted, self.settings = {}, {}, ()
        if self.shared:
            self.local_settings = self.baseline.settings
            self.handed_back()

    def handed_back(self) -> None:
        """The pooler has the server connection: the next transaction may run on any other."""
        self._graph = None
        self.lost_state = self._left_state
        self._limit = _UNKNOWN_LIMIT
        self._values, self._uncommitted = {}, {}
        self.settings = None if self.local_settings else ()
        self.borrower_owns_limit = False


_STATE_CANNOT_LAST = (
    "this statement leaves session state, which the pooler in front of the server (PgBouncer in "
    "transaction or statement mode) would hand to another client. Use its transaction-scoped form "
    "(SET LOCAL, pg_advisory_xact_lock, ON COMMIT DROP) in `conn.transaction()`, or put settings "
    'in settings= or configure=. If the pooler is in session mode, give the pool pooler="session"'
)
