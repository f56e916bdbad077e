"""How one kind of server reads statements, remembered within bounds."""

import re
from collections.abc import Hashable, Iterable
from difflib import get_close_matches
from functools import cache
from typing import Any

from msgspec.structs import replace
from psycopg.sql import Composable

from .._values.encoding import map_keys
from .analysis import Analyser
from .binding import Params
from .literals import check_literals
from .server_faults import GUARDS, LOST_UPDATE, Version
from .statement import Kind, Statement
from .tokens import STRING, Tokens

_MAX_ENTRIES = 4096
_MAX_BYTES = 4 * 2**20
_MAX_ENTRY_BYTES = _MAX_BYTES // 16
_DIGITS_TO_ZERO = bytes.maketrans(b"123456789", b"000000000")
_VERSION = re.compile(r"(\d{1,9})\.(\d{1,9})(?:\.(\d{1,9}))?")
# Earlier releases lack some of the functions that the probes call.
_PROBED_FROM = (2, 15)


class _Cache(dict[Hashable, Statement]):
    """Starts afresh when full, so a hit is one lookup and no thread or fork can meet a lock."""

    size = 0

    def keep(self, key: Hashable, statement: Statement, key_size: int) -> None:
        size = key_size + len(statement.text)
        if size > _MAX_ENTRY_BYTES:
            return
        if len(self) >= _MAX_ENTRIES or self.size + size > _MAX_BYTES:
            self.clear()
            self.size = 0
        self.size += size
        self[key] = statement


class Dialect:
    def __init__(self, analyser: Analyser) -> None:
        self._analyser = analyser
        self._with_params, self._without_params = _Cache(), _Cache()
        self._with_maps, self._sent, self._shapes = _Cache(), _Cache(), _Cache()

    def without(self, skip_guards: Iterable[str]) -> "Dialect":
        """This dialect with more guards turned off."""
        ours, skipped = self._analyser, guard_names(skip_guards)
        guards = tuple(name for name in ours.guards if name not in skipped)
        return _dialect(Analyser(ours.version, guards, ours.standard_strings))

    def statement_for(self, query: str | Composable, params: Params | None) -> Statement:
        """What `execute_query` sends for these arguments."""
        if type(query) is str or not isinstance(query, Composable):
            statement = self.analyse(text := query, params is not None)
        else:
            statement = self.analyse(text := query.as_string(), params is not None)
            check_literals(statement, query)
        if maps := statement.placeholders.pattern_maps:
            return self._spell_maps(text, maps, params) or statement
        return statement

    def _spell_maps(self, query: str, maps: tuple[int | str, ...], params: Any) -> Statement | None:
        try:
            keys = {name: map_keys(params[name]) for name in maps}
        except (LookupError, TypeError):
            return None  # `bind` says what is wrong.
        if (statement := self._with_maps.get(key := (query, *keys.values()))) is None:
            statement = self._analyser.for_execute_query(query, True, keys)
            self._with_maps.keep(key, statement, len(query))
        return statement

    def analyse(self, query: str, has_params: bool) -> Statement:
        """For the text given to `execute_query`. As in psycopg, `%` matters only with params."""
        known = self._with_params if has_params else self._without_params
        statement = known.get(query)
        if statement is None:
            statement = self._analyser.for_execute_query(query, has_params, {})
            known.keep(query, statement, len(query))
        return statement

    def analyse_sent(self, sql: bytes) -> Statement:
        """For the text that a psycopg cursor is about to send."""
        if statement := self._sent.get(sql):
            return statement
        # With client-side binding no text comes twice, but the text without its literals does.
        shape = _shape(sql)
        if statement := self._shapes.get(shape):
            return replace(statement, text=sql)
        statement, draft = self._analyser.for_cursor(sql)
        if shape and _depends_on_shape_alone(statement, draft.tokens):
            self._shapes.keep(shape, replace(statement, text=b""), len(shape))
        else:
            self._sent.keep(sql, statement, len(sql))
        return statement


_dialect = cache(Dialect)


@cache
def dialect_for(
    agversion: str | None,
    faults_absent: frozenset[str],
    *,
    guard_updates: bool,
    standard_strings: bool,
) -> Dialect:
    """`agversion` is None for PostgreSQL. `standard_strings` is standard_conforming_strings."""
    if agversion is None:
        return Dialect(Analyser(None, (), standard_strings))
    version = _version(agversion)
    skipped = faults_absent if guard_updates else faults_absent | {LOST_UPDATE}
    guards = tuple(name for name in _guards_for(version) if name not in skipped)
    return Dialect(Analyser(version, guards, standard_strings))


def guard_names(given: object) -> frozenset[str]:
    """The value of `skip_guards=`: names, or one string of them with commas between."""
    if isinstance(given, str):
        given = filter(None, map(str.strip, given.split(",")))
    if not isinstance(given, Iterable | None):
        raise TypeError(f"skip_guards must be a list of names, got {type(given).__name__}")
    for name in (names := list(map(str, given or ()))):
        if name not in GUARDS:
            close = get_close_matches(name, GUARDS, 1)
            hint = f"did you mean {close[0]!r}?" if close else "`agensgraph-pool guards` lists them"
            raise ValueError(f"skip_guards: no guard is named {name!r}: {hint}")
    return frozenset(names)


def fault_probes(agversion: str | None) -> dict[str, bytes]:
    """For each fault that a harmless query shows, that query. It gives true if there is none."""
    if agversion is None or (version := _version(agversion)) < _PROBED_FROM:
        return {}
    return {name: probe for name in _guards_for(version) if (probe := GUARDS[name].probe)}


def _version(agversion: str) -> Version:
    """A version that cannot be read is taken for the oldest, which has every fault."""
    found = _VERSION.match(agversion)
    return (int(found[1]), int(found[2]), int(found[3] or 0)) if found else (0, 0, 0)


def _guards_for(version: Version) -> list[str]:
    return [name for name, each in GUARDS.items() if not each.fixed_in or version < each.fixed_in]


def _shape(sql: bytes) -> bytes:
    if len(sql) > _MAX_ENTRY_BYTES or b"\\'" in sql:
        return b""
    return b"'".join(sql.split(b"'")[::2]).translate(_DIGITS_TO_ZERO)


def _depends_on_shape_alone(statement: Statement, tokens: Tokens) -> bool:
    """Whether every quote delimits a string, and no string or digit bears on the analysis."""
    if statement.kind is not Kind.QUERY or statement.cypher or statement.sets:
        return False
    strings = [tokens.source(n) for n, word in enumerate(tokens.words) if word == STRING]
    quotes = sum(string.count(b"'") for string in strings)
    names = (tokens[n - 1] for n, word in enumerate(tokens.words) if word == b"(")
    return (
        quotes == tokens.text.count(b"'")
        and quotes % 2 == 0
        and not any(string.startswith(b"$") for string in strings)
        and not any(b"0" in name.translate(_DIGITS_TO_ZERO) for name in names)
    )
