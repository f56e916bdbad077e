"""Whom a session's plans belong to.

A plan keeps the graph, the role and the settings that it was made under. So each tenant has its own
prepared statements, under the key `owner`. All plans are discarded only at a change of tenant that
a function makes unsafe. Any client can create one, so the server is asked at each change: the look.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, reduce
from operator import or_
from time import monotonic

from psycopg.abc import Buffer
from psycopg.pq.abc import PGresult

from .._policy.settings import Settings
from .._query import Kind, Statement, settings_named
from .functions import CUSTOM, GRAPH, HIDDEN, LOOK, PATH, ROLE, SETTING, VISIBLE
from .wire import Owner, Wire

# The settings that can change what a plan means, and not only how fast it is.
_WATCHED = {"graph_path": GRAPH, "session_authorization": ROLE, "role": ROLE, "search_path": PATH}
_WATCHED |= dict.fromkeys(
    """timezone timezone_abbreviations datestyle intervalstyle lc_monetary extra_float_digits
    bytea_output xmloption array_nulls transform_null_equals standard_conforming_strings
    allow_null_properties enable_eager enable_multiple_update""".split(),  # noqa: SIM905
    SETTING,
)
WATCHED_VALUES = b"pg_catalog.concat(%b)" % b", E'\\1', ".join(
    b"pg_catalog.current_setting('%b', true)" % name.encode() for name in _WATCHED
)
_RUN_NO_PLANS = (b"set", b"reset", b"show", b"lock", b"savepoint", b"release", b"rollback")
_MOST_TENANTS = 1000
_UNSAFE_FOR = 10.0
"""Seconds until the server is asked whether an unsafe function has gone."""


def runs_plans(statement: Statement) -> bool:
    """A look or a discard takes a snapshot, after which no isolation level can be chosen."""
    word = statement.commands[0].words[0] if statement.commands else b""
    return statement.kind is not Kind.BEGIN and word not in _RUN_NO_PLANS


def watched_values(shown: bytes | None) -> dict[str, bytes]:
    return dict(zip(_WATCHED, (shown or b"").split(b"\1"), strict=False))


def _kind(name: str) -> int:
    """PATH, which no function makes unsafe, also stands for "the watched ones may have changed"."""
    if name in ("", "all"):
        return CUSTOM | PATH
    if "." in name or name == "application_name":
        return CUSTOM
    return 0 if name.endswith("_timeout") else _WATCHED.get(name, PATH)


def _kinds(names: Iterable[str]) -> int:
    return reduce(or_, map(_kind, names), 0)


@lru_cache(maxsize=_MOST_TENANTS)
def _owner(values: tuple[tuple[str, str | None], ...]) -> Owner:
    """Custom settings may differ for each request, so they count by their names alone."""
    return frozenset((n, it if _kind(n) & ~CUSTOM else None) for n, it in dict(values).items())


class Plans:
    owner: Owner = frozenset()
    is_due = True
    """Whether there may be anything to do before the next statement."""
    is_unsure = False
    """Whether the borrower may have changed a watched setting since they were last read."""

    def __init__(self, wire: Wire) -> None:
        self._wire = wire
        self._given: Settings = ()
        """The graph and the settings that the pool has put in force."""
        self._named: set[str] = set()
        """The settings that the borrower's SQL has visibly changed."""
        self.strays: dict[str, str] = {}
        """The watched settings that differ from what the pool has put in force."""
        self._usual: dict[Owner, bytes] = {}
        """For each tenant, the watched values when none differs."""
        self._shown: bytes | None = None
        self._planned_under: dict[str, str | None] | None = None
        self._changes = self._unconfirmed = 0
        """The changes since the plans were last safe, and those whose batch may yet fail."""
        self._safe: int | None = None
        """The changes that a look since the last statement has found safe."""
        self._unsafe, self._checksum, self._looked_at = VISIBLE, b"", 0.0
        self._undoable = 0
        """The borrower's changes that the end of its transaction may undo."""
        self._has_run = False
        self._answers: list[tuple[int, Callable[[PGresult], None]]] = []

    def serve(self, given: Settings, resent: bool) -> None:
        """`resent` says that a SET of the pool's may be about to undo the borrower's."""
        if given != self._given:
            self._given, self.is_due = given, True
            self._shown = self._usual.get(_owner(given))
        if resent and self.strays:
            self.is_unsure = self.is_due = True

    def has_served(self, given: Settings) -> bool:
        return given == self._given or _owner(given) in self._usual

    # Before a statement.

    def _take_over(self) -> None:
        named = dict.fromkeys(self._named.difference(_WATCHED))
        now: dict[str, str | None] = {**dict(self._given), **named, **self.strays}
        if self._planned_under is not None:
            self._changes |= _kinds(name for name, _ in now.items() ^ self._planned_under.items())
        self._planned_under, self.owner = now, _owner((*now.items(),))

    def _in_doubt(self) -> int:
        """The changes that need a look or a discard. A hidden one waits for the next borrow."""
        if not self.is_unsure:
            self._take_over()
        changes = self._changes | (_kinds(self._named) if self.is_unsure else 0)
        return changes & (VISIBLE if self._has_run else VISIBLE | HIDDEN)

    def must_look(self) -> bool:
        changes = self._in_doubt()
        if not (changes and self._checksum and self._wire.prepares and self._safe is None):
            return False
        return not changes & self._unsafe or monotonic() - self._looked_at > _UNSAFE_FOR

    def send_look(self, guards: bool = False) -> None:
        """With `guards` the answer is not waited for: if it is a surprise, the batch fails."""
        kept = self._changes if guards and not self._changes & self._unsafe else 0
        self._wire.send_own(LOOK, [self._checksum or b"1", b"%d" % self._unsafe, b"%d" % kept])
        self._expect(self._take_functions if guards else self._take_look)
        if guards:
            self._safe = ~self._unsafe

    def send_question(self, take: Callable[[PGresult], None] | None = None) -> None:
        self._wire.send_own(b"SELECT " + WATCHED_VALUES)
        self._expect(take or (lambda result: self._see(result.get_value(0, 0))))

    def discard(self) -> list[bytes]:
        """The command that must precede the statement, if any."""
        if self.is_unsure:
            self._take_over()
        changes = self._in_doubt()
        unsafe = changes | self._unsafe if self._safe is None else ~self._safe & ~PATH
        if discards := (changes | self._changes) & unsafe:
            usual = self._usual.get(key := _owner(self._given))
            self._usual = {key: usual} if usual else {}
        self._unconfirmed |= self._changes
        self._changes &= 0 if discards or self._safe is not None else HIDDEN
        self._safe, self._has_run, self.is_due = None, True, self.is_unsure
        return [b"DISCARD PLANS"] if discards else []

    def send_usual(self) -> None:
        """Learn how the server shows this tenant, before a statement can change that."""
        if self._shown is None and not (self.is_unsure or self.strays):
            key = _owner(self._given)
            self.send_question(lambda result: self._take_usual(key, result.get_value(0, 0) or b""))

    # The answers.

    def _expect(self, take: Callable[[PGresult], None]) -> None:
        self._answers.append((self._wire.unread - 1, take))

    def take_answers(self, results: list[PGresult]) -> None:
        answers, self._answers, self._unconfirmed = self._answers, [], 0
        for place, take in answers:
            take(results[place])

    def _take_usual(self, key: Owner, values: bytes) -> None:
        self._usual[key] = self._shown = values
        if len(self._usual) > _MOST_TENANTS:
            del self._usual[next(iter(self._usual))]

    def _take_functions(self, result: PGresult) -> None:
        self._checksum, self._looked_at = result.get_value(0, 0) or b"", monotonic()
        self._unsafe = int(result.get_value(0, 1) or 0)

    def _take_look(self, result: PGresult) -> None:
        self._take_functions(result)
        # A statement can call a function that its transaction's snapshot does not show.
        is_blind = self._has_run and result.get_value(0, 2) != b"t"
        self._safe = ~(self._unsafe | GRAPH * is_blind)

    def _see(self, values: bytes | None) -> None:
        now, usual = watched_values(values), watched_values(self._usual.get(_owner(self._given)))
        strays = {name: it.decode(errors="replace") for name, it in now.items() - usual.items()}
        self._undoable |= PATH * (strays != self.strays)
        self._shown, self.strays, self.is_unsure, self.is_due = values, strays, False, True

    # After a statement.

    def note(self, statement: Statement, values: Sequence[Buffer | None] | None) -> None:
        """What a statement that is being sent visibly does."""
        if statement.sets and (names := settings_named(statement, values)):
            self._named |= names
            self._changes |= _kinds(names) & CUSTOM
            self._undoable, self.is_due = self._undoable | _kinds(names), True
        if statement.calls:
            self._changes, self.is_due = self._changes | HIDDEN, True

    def ran(self, watched_values: bytes | None) -> None:
        self._has_run = True
        if watched_values != self._shown or self.is_unsure:
            self._see(watched_values)
            self._take_over()

    def ran_unwatched(self, may_have_planned: bool) -> None:
        """Nothing has shown what the statement did to the settings."""
        if may_have_planned:
            self._changes |= GRAPH | _kinds(self._named)
        if may_have_planned or self._undoable & ~CUSTOM:
            self.is_unsure = self.is_due = True

    def failed(self) -> None:
        """The discard may not have run, and a function may have left the graph before the error."""
        self._changes |= self._unconfirmed | GRAPH
        self._answers, self._unconfirmed, self._safe, self.is_due = [], 0, None, True

    def distrust_functions(self) -> None:
        self._unsafe, self._checksum, self._looked_at = VISIBLE | HIDDEN, b"1", 0.0

    def transaction_ended(self, wholly: bool) -> None:
        """That may undo what the borrower has set in it."""
        if undoable := self._undoable:
            self._changes |= undoable & CUSTOM
            self.is_unsure |= bool(undoable & ~CUSTOM)
            self._undoable, self.is_due = 0 if wholly else undoable, True

    def restored(self) -> None:
        self._has_run = False
        if self._changes or self._named or self.strays or self.is_unsure:
            self._shown = None if self.strays else self._shown
            self._named, self.strays, self._safe = set(), {}, None
            self.is_unsure, self._undoable, self.is_due = False, 0, True

    def handed_back(self, pooler_settings: Settings) -> bool:
        """Any client may use the plans next. Gives whether they must be discarded first."""
        self.restored()
        given, self._given = self._given, pooler_settings
        self._take_over()
        discards = (self._changes | GRAPH | HIDDEN) & self._unsafe
        self._given, self._changes, self._safe, self.is_due = given, GRAPH | HIDDEN, None, True
        return bool(discards)
