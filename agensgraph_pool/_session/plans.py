"""Whom a session's plans belong to.

A plan keeps the graph, the role and the settings that it was made under. So each tenant has its own
prepared statements, under `Plans.key`. All plans are discarded only at a change of tenant that a
function makes unsafe.

SQL can set any of those in ways that no text reveals, so the server shows them after each query.
A function that switches graph and back within one statement is not seen, and so must end with
DISCARD PLANS.
"""

from collections.abc import Iterable, Sequence
from functools import lru_cache, partial, reduce
from operator import or_

from psycopg.abc import Buffer
from psycopg.pq.abc import PGresult

from .._policy.settings import Settings
from .._query import UNKNOWN_SETTING, Kind, Statement, settings_named
from .functions import CUSTOM, GRAPH, HIDDEN, ROLE, SETTING, VISIBLE, Functions
from .wire import PlanKey, Wire

_OTHER = 32
"""A change of a server setting that no function can make unsafe."""
# The settings that can change what a plan means, and not only how fast it is.
_WATCHED = {"graph_path": GRAPH, "session_authorization": ROLE, "role": ROLE, "search_path": _OTHER}
_WATCHED |= dict.fromkeys(
    """timezone datestyle intervalstyle timezone_abbreviations lc_monetary extra_float_digits
    bytea_output xmloption array_nulls transform_null_equals standard_conforming_strings
    allow_null_properties enable_eager enable_multiple_update""".split(),  # noqa: SIM905
    SETTING,
)
_FIRST = 6
_CALLS = [b"pg_catalog.current_setting('%b', true)" % name.encode() for name in _WATCHED]
_CALLS[0] = b"coalesce(%b, '')" % _CALLS[0]  # PostgreSQL lacks it, and a NULL would be left out.
WATCHED_VALUES = b"pg_catalog.concat_ws(E'\\1', %b)" % b", ".join(_CALLS)
FIRST_WATCHED_VALUES = b"pg_catalog.concat_ws(E'\\1', %b, '')" % b", ".join(_CALLS[:_FIRST])
"""Enough after a plain read, where only a view or a row policy could have set anything."""
_RUN_NO_PLANS = (b"set", b"reset", b"show", b"lock", b"savepoint", b"release", b"rollback")
_OF_ANY_CLIENT = GRAPH | SETTING | HIDDEN
"""Behind a pooler, how the server connection's last client may have differed from this one."""
_MOST_TENANTS = 1000


def runs_plans(statement: Statement) -> bool:
    """A discard takes a snapshot, after which no isolation level can be chosen."""
    word = statement.commands[0].words[0] if statement.commands else b""
    return statement.kind is not Kind.BEGIN and word not in _RUN_NO_PLANS


def watched_values(shown: bytes | None) -> dict[str, str]:
    return dict(zip(_WATCHED, (shown or b"").decode(errors="replace").split("\1"), strict=False))


def _kind(name: str) -> int:
    if name in (UNKNOWN_SETTING, "all"):
        return CUSTOM | _OTHER
    if "." in name or name == "application_name":
        return CUSTOM
    return 0 if name.endswith("_timeout") else _WATCHED.get(name, _OTHER)


def _kinds(names: Iterable[str]) -> int:
    return reduce(or_, map(_kind, names), 0)


@lru_cache(maxsize=_MOST_TENANTS)
def _key(values: tuple[tuple[str, str | None], ...]) -> PlanKey:
    """Custom settings may differ for each request, so they count by their names alone."""
    return frozenset((n, it if _kind(n) & ~CUSTOM else None) for n, it in dict(values).items())


class Plans:
    key: PlanKey = frozenset()
    is_due = True
    """Whether `discard()` must be called before the next statement."""
    is_unsure = False
    """Whether SQL may have changed a watched setting since the server last showed them."""

    def __init__(self, wire: Wire) -> None:
        self._wire, self.functions = wire, Functions(wire)
        self._given: Settings = ()
        """The graph and the settings that the pool has put in force."""
        self._named: set[str] = set()
        """The settings that the borrower's SQL has visibly changed."""
        self.overrides: dict[str, str] = {}
        """The watched settings that differ from what the pool has put in force."""
        self._usual: dict[PlanKey, bytes | None] = {}
        """For each tenant, how the server shows the watched settings when none differs."""
        self._shown: bytes | None = None
        self._planned_under: dict[str, str | None] | None = None
        self._changes = self._past_changes = 0
        """The kinds of change since the plans were last made safe, and those before that."""
        self._unseen = 0
        """What functions may have changed since the server last showed the watched settings."""
        self._to_check = 0
        self._undoable = 0
        """The borrower's changes that the end of its transaction may undo."""
        self._has_run = False

    def serve(self, given: Settings, resent: bool) -> None:
        """`resent` says that a SET of the pool's may be about to undo the borrower's."""
        if given != self._given:
            self._given, self.is_due = given, True
            self._shown = self._usual.get(_key(given))
        if resent and self.overrides:
            self.is_unsure = self.is_due = True

    def has_served(self, given: Settings) -> bool:
        are_kept = not self._past_changes & self.functions.unsafe
        return given == self._given or (are_kept and _key(given) in self._usual)

    # Before a statement.

    def _note_changes(self) -> None:
        named = dict.fromkeys(self._named.difference(_WATCHED))
        now: dict[str, str | None] = {**dict(self._given), **named, **self.overrides}
        if self._planned_under is not None:
            self._changes |= _kinds(name for name, _ in now.items() ^ self._planned_under.items())
        self._planned_under, self.key = now, _key((*now.items(),))

    def discard(self, may_fail: bool = False) -> list[bytes]:
        """The command that must precede the statement, if any.

        With `may_fail` the batch can be sent again, and `send_questions()` may do the job.
        """
        self._note_changes()
        functions, commands = self.functions, []
        changes = self._changes | (self._in_doubt() if self.is_unsure else 0)
        self._past_changes, self._changes = self._past_changes | changes, 0
        if not changes & (VISIBLE | (functions.unsafe if self._has_run else HIDDEN)):
            self._changes = changes & HIDDEN  # It can wait for the next borrow.
        elif may_fail and self._wire.prepares and functions.seem_safe(changes):
            self._to_check = changes
        else:
            commands = [functions.discard_for(changes, self._has_run)]
        self._has_run, self.is_due = True, self.is_unsure
        return commands

    def send_questions(self) -> None:
        if changes := self._to_check:
            self._to_check = 0
            self.functions.send_check(changes)
        # Learn how the server shows a new tenant, before its statement can change that.
        if self._shown is None and not (self.is_unsure or self.overrides):
            self._wire.send_own(b"SELECT " + WATCHED_VALUES)
            self._wire.expect(partial(self._take_usual, _key(self._given)))
        if self._wire.prepares:
            self.functions.renew_survey()

    def _take_usual(self, key: PlanKey, result: PGresult) -> None:
        self._usual[key] = self._shown = result.get_value(0, 0)
        if len(self._usual) > _MOST_TENANTS:
            del self._usual[next(iter(self._usual))]

    # After a statement.

    def note(self, statement: Statement, values: Sequence[Buffer | None] | None) -> None:
        """What a statement that is being sent visibly does."""
        if statement.sets and (names := settings_named(statement, values)):
            self._named |= names
            self._changes |= _kinds(names) & CUSTOM
            self._undoable, self.is_due = self._undoable | _kinds(names), True
        if statement.calls or UNKNOWN_SETTING in self._named:
            self._changes, self.is_due = self._changes | HIDDEN, True

    def see(self, shown: bytes, in_transaction: bool = True) -> None:
        """Take the server's answer to `WATCHED_VALUES` or `FIRST_WATCHED_VALUES`."""
        self._has_run, last = True, self._shown or b""
        if shown.endswith(b"\1"):
            shown = last if last.startswith(shown) else shown + last.split(b"\1", _FIRST)[-1]
        if shown != last or self.is_unsure:
            usual = watched_values(self._usual.get(_key(self._given)))
            overrides = dict(watched_values(shown).items() - usual.items())
            if in_transaction and overrides != self.overrides:
                self._undoable |= _OTHER
            self._shown, self.overrides, self.is_unsure, self.is_due = shown, overrides, False, True
            self._unseen = 0
            self._note_changes()

    def ran_unwatched(self, may_have_planned: bool) -> None:
        """Nothing has shown what the statement did to the settings."""
        if may_have_planned:
            self._assume_changes()
        if may_have_planned or self._undoable & ~CUSTOM:
            self.is_unsure = self.is_due = True

    def failed(self) -> None:
        """The last discard may not have run, and the server has shown nothing."""
        self._assume_changes()
        self._changes, self.is_due = self._changes | self._past_changes, True

    def _assume_changes(self) -> None:
        self._unseen |= ROLE | SETTING if self._changes & HIDDEN else 0
        self._changes |= GRAPH | self._in_doubt()

    def _in_doubt(self) -> int:
        """What the borrower may have changed, or its transaction's end changed back."""
        return self._unseen | _kinds([*self._named, *self.overrides])

    def transaction_ended(self, wholly: bool) -> None:
        """The end may undo what the borrower has set in the transaction."""
        if undoable := self._undoable:
            self._changes |= undoable & CUSTOM
            self.is_unsure |= bool(undoable & ~CUSTOM)
            self._undoable, self.is_due = 0 if wholly else undoable, True

    def restored(self) -> None:
        """The reset has undone all that the borrower set."""
        self._has_run, self._unseen = False, 0
        if self._changes or self._named or self.overrides or self.is_unsure:
            self._shown = None if self.overrides else self._shown
            self._named, self.overrides = set(), {}
            self.is_unsure, self._undoable, self.is_due = False, 0, True

    def handed_back(self, pooler_settings: Settings) -> bool:
        """Any client may use the plans next. Gives whether they must be discarded first."""
        self.restored()
        given, self._given = self._given, pooler_settings
        self._note_changes()
        discards = (self._changes | _OF_ANY_CLIENT) & self.functions.unsafe
        self._given, self._changes, self.is_due = given, _OF_ANY_CLIENT, True
        return bool(discards)
