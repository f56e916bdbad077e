"""From a statement's text to what is known about it, remembered within bounds."""

from collections.abc import Hashable
from functools import cache

from msgspec.structs import replace
from psycopg import ProgrammingError

from ..errors import UnsafeStatement
from . import placeholders
from .effects import Effects, effects_of, split_statements
from .guard import guard_edits
from .hazards import find_hazards
from .repairs import repairs
from .statement import Command, Hazards, Kind, Statement
from .tokens import STRING, Edit, Tokens

_MAX_ENTRIES = 4096
_MAX_BYTES = 4 * 2**20
_MAX_ENTRY_BYTES = _MAX_BYTES // 16
_DIGITS_TO_ZERO = bytes.maketrans(b"123456789", b"000000000")


class _Cache(dict[Hashable, Statement]):
    """Starts afresh when full, so a hit is one lookup and no thread or fork can meet a lock."""

    size = 0

    def keep(self, key: str | bytes, statement: Statement) -> None:
        size = len(key) + len(statement.text)
        if size > _MAX_ENTRY_BYTES:
            return
        if len(self) >= _MAX_ENTRIES or self.size + size > _MAX_BYTES:
            self.clear()
            self.size = 0
        self.size += size
        self[key] = statement


class Dialect:
    """How one kind of server reads statements."""

    def __init__(self, guard_updates: bool) -> None:
        self._guard_updates = guard_updates
        self._with_params, self._without_params = _Cache(), _Cache()
        self._sent, self._shapes = _Cache(), _Cache()

    def analyse(self, query: str, has_params: bool) -> Statement:
        """For the text given to `execute_query`. As in psycopg, `%` matters only with params."""
        cache = self._with_params if has_params else self._without_params
        statement = cache.get(query)
        if statement is None:
            cache.keep(query, statement := _analyse_query(query, has_params, self._guard_updates))
        return statement

    def analyse_sent(self, sql: bytes) -> Statement:
        """For the text that a psycopg cursor is about to send."""
        if statement := self._sent.get(sql):
            return statement
        # With client-side binding no text comes twice, but the text without its literals does.
        shape = b"" if b"\\'" in sql else b"'".join(sql.split(b"'")[::2]).translate(_DIGITS_TO_ZERO)
        if statement := self._shapes.get(shape):
            return replace(statement, text=sql)
        tokens = Tokens(sql)
        statement = _describe(tokens, self._guard_updates)
        if (
            shape
            and statement.kind is Kind.QUERY
            and not statement.cypher
            and not statement.calls
            and _literals_are_inert(tokens)
        ):
            self._shapes.keep(shape, replace(statement, text=b""))
        else:
            self._sent.keep(sql, statement)
        return statement


@cache
def dialect_for(
    agversion: str | None,
    faults_absent: frozenset[str],
    *,
    guard_updates: bool,
    standard_strings: bool,
) -> Dialect:
    return Dialect(guard_updates)


def fault_probes(agversion: str | None) -> dict[str, bytes]:
    """For each fault that a harmless query shows, that query. It gives true if there is none."""
    return {}


def _literals_are_inert(tokens: Tokens) -> bool:
    """Whether every quote delimits a string, and no string's content bears on the analysis."""
    strings = [tokens.source(n) for n, word in enumerate(tokens.words) if word == STRING]
    quotes = sum(string.count(b"'") for string in strings)
    return (
        quotes == tokens.text.count(b"'")
        and quotes % 2 == 0
        and not any(string.startswith(b"$") for string in strings)
        and b"do" not in tokens.words
        and b"set_config" not in tokens.text.lower()
    )


def _analyse_query(query: object, has_params: bool, guard_updates: bool) -> Statement:
    if not isinstance(query, str):
        raise TypeError(f"the query must be a str, not {type(query).__name__}")
    if "\0" in query:
        raise ProgrammingError("the query contains a NUL character, where the server would end it")
    if not has_params:
        return _describe(Tokens(query.encode()), guard_updates)
    text, found = placeholders.convert(query.encode())
    return replace(_describe(Tokens(text), guard_updates), placeholders=found)


def _describe(tokens: Tokens, guard_updates: bool) -> Statement:
    ranges = list(split_statements(tokens))
    parts = [effects_of(tokens, start, stop) for start, stop in ranges]
    if not parts:
        return Statement(tokens.text, Kind.OTHER, reads_only=True)
    first = parts[0]
    kind = first.kind if len(parts) == 1 else Kind.SCRIPT
    queries = [query for part in parts for query in part.queries]
    repaired = [*repairs(tokens, queries)]
    text = tokens.edited(repaired)
    hazards = find_hazards(tokens, queries)
    guarded = _guard(tokens, parts, repaired) if guard_updates else None
    if isinstance(guarded, str):
        hazards = Hazards((), (UnsafeStatement, guarded))
    elif guarded:
        text = guarded
    commands = (
        Command(part.kind, tuple(tokens.words[a : min(b, a + 4)]))
        for part, (a, b) in zip(parts, ranges, strict=True)
    )
    return Statement(
        text,
        kind,
        cypher=any(part.cypher for part in parts),
        reads_only=all(part.reads_only for part in parts),
        writes=any(part.writes for part in parts),
        session_state=any(part.session_state for part in parts),
        sets=any(part.sets for part in parts),
        sets_limit=any(part.sets_limit for part in parts),
        hazards=hazards,
        rewritten=text != tokens.text,
        checked=hazards is not None,
        refused_read_only=any(q.first_write for part in parts if part.runs for q in part.queries),
        calls=tuple(dict.fromkeys(name for part in parts for name in part.calls)),
        commands=() if kind is Kind.QUERY else tuple(commands),
        merges=any(clause.keyword == b"merge" for query in queries for clause in query.clauses),
        fits_cursor=kind is Kind.QUERY and not first.writes and not first.locks_rows,
        cursor_source=_cursor_source(tokens, *ranges[0], first, len(text) - len(tokens.text)),
    )


def _guard(tokens: Tokens, parts: list[Effects], repaired: list[Edit]) -> bytes | str | None:
    try:
        edits = [edit for part in parts if part.runs for edit in guard_edits(tokens, part.queries)]
    except UnsafeStatement as error:
        return str(error)
    return tokens.edited(repaired + edits) if edits else None


def _cursor_source(
    tokens: Tokens, start: int, stop: int, effects: Effects, grown: int
) -> slice | None:
    """DECLARE takes only SQL, so a statement that is itself Cypher has to become a subquery."""
    if effects.queries and set(tokens.words[start : effects.queries[0].start]) <= {b"("}:
        return slice(tokens.spans[start][0], tokens.spans[stop - 1][1] + grown)
    return None
