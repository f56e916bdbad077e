"""What kind of command a text is, and what it visibly does."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise

from .functions import PURE
from .parser import RESERVED, is_cypher, parse
from .statement import Kind
from .tokens import Tokens, word_set
from .tree import Form, Span, Tree

_QUERIES = word_set("select insert update delete merge with values table (")
_WRITING_COMMANDS = word_set(
    "create alter drop truncate comment grant revoke reassign refresh reindex cluster import "
    "security disable do call"
)
_HARMLESS_COMMANDS = word_set("savepoint release show lock close")
_GRAPH_OBJECTS = word_set("graph vlabel elabel property constraint")
_DDL_MODIFIERS = word_set("or replace unique unlogged on")
_EXPLAIN_OPTIONS = word_set("analyze analyse verbose")
_SQL_WRITES = {(b"insert", b"into"), (b"delete", b"from"), (b"merge", b"into")}
_SESSION_LOCKS = word_set(
    "pg_advisory_lock pg_advisory_lock_shared pg_try_advisory_lock pg_try_advisory_lock_shared"
)
_SETS_IN_BODY = re.compile(rb"\bset_config\b|\bset\s+(?:local|session|role)\b", re.IGNORECASE)
# SQL's words that a parenthesis may follow, though they are no functions.
_NOT_CALLS = RESERVED | word_set(
    """
    by join values row between like ilike is over filter materialized zone varying conflict set
    insert copy rollup cube sets grouping operator varchar char character numeric decimal
    timestamp time stdin stdout force_quote force_not_null force_null
    interval bit float repeatable first next
    """
)
_BEFORE_NO_CALL = word_set("into as :: copy with recursive tablesample execute")


@dataclass(slots=True, eq=False)
class Effects(Span):
    """What one command visibly does."""

    tree: Tree = field(default_factory=Tree)
    kind: Kind = Kind.OTHER
    cypher: bool = False
    reads_only: bool = False
    writes: bool = False
    writes_graph: bool = False
    locks_rows: bool = False
    session_state: bool = False
    sets: bool = False
    sets_limit: bool = False
    calls: list[int] = field(default_factory=list)
    """The tokens that name the functions which are not known to be pure."""
    runs: bool = True
    """False for an EXPLAIN that only plans."""


def commands_in(tokens: Tokens, has_cypher: bool) -> list[Effects]:
    return [_Reader(tokens, has_cypher, Effects(*each)).read() for each in _split(tokens)]


def _split(tokens: Tokens) -> Iterator[tuple[int, int]]:
    start = open_ends = 0
    for index in tokens.level(0, len(tokens.words)):
        word = tokens.words[index]
        if word == b";" and not open_ends:
            if start < index:
                yield start, index
            start = index + 1
        elif word == b"atomic" and tokens[start] == b"create" and tokens[index - 1] == b"begin":
            open_ends = 1  # The semicolons in a function's body end no command.
        elif open_ends:
            open_ends += (word == b"case") - (word == b"end")
    if start < len(tokens.words):
        yield start, len(tokens.words)


class _Reader:
    """Fills in the effects of one command."""

    def __init__(self, tokens: Tokens, has_cypher: bool, effects: Effects) -> None:
        self._tokens, self._has_cypher, self._effects = tokens, has_cypher, effects
        self._stop = effects.stop

    def read(self) -> Effects:
        tokens, effects, start = self._tokens, self._effects, self._effects.start
        if tokens[start] == b"explain":
            self._explain(start + 1)
        elif tokens[start] == b"prepare" and tokens[start + 2] in (b"as", b"("):
            self._parse(min(tokens.find(b"as", start, self._stop) + 1, self._stop))
            effects.session_state = True
        else:
            self._command(start)
        return effects

    def _is_cypher(self, start: int) -> bool:
        return self._has_cypher and start < self._stop and is_cypher(self._tokens, start)

    def _parse(self, start: int) -> None:
        stop = self._stop
        tree = (
            parse(self._tokens, start, stop) if self._has_cypher else Tree(sql=[Span(start, stop)])
        )
        self._effects.tree = tree
        self._effects.cypher = bool(tree.queries or tree.problem)
        self._effects.writes_graph = bool(tree.problem) or any(q.first_write for q in tree.queries)

    def _explain(self, start: int) -> None:
        tokens, effects, body = self._tokens, self._effects, start
        if tokens[body] == b"(" and tokens[body + 1] not in _QUERIES and not self._is_cypher(body):
            body = min(tokens.partners[body] + 1, self._stop)
        while body < self._stop and tokens[body] in _EXPLAIN_OPTIONS:
            body += 1
        self._command(body)
        effects.kind = Kind.LIGHT
        effects.runs = not {b"analyze", b"analyse"}.isdisjoint(tokens.words[start:body])
        effects.writes &= effects.runs
        effects.writes_graph &= effects.runs

    def _command(self, start: int) -> None:
        tokens, effects = self._tokens, self._effects
        self._parse(start)
        command = tokens[start]
        if command in _QUERIES or self._is_cypher(start):
            effects.kind = Kind.QUERY
            self._scan_query()
        elif command in (b"declare", b"copy"):
            self._scan_query()
            self._declare_or_copy(start)
        elif command in _WRITING_COMMANDS:
            self._writing_command(start)
        else:
            _scan_command(tokens.words[start : self._stop], effects)
            if command == b"execute":
                self._scan_calls(start)

    def _declare_or_copy(self, start: int) -> None:
        tokens, effects = self._tokens, self._effects
        outer = [tokens[n] for n in tokens.level(start, self._stop)]
        if tokens[start] == b"copy":
            effects.kind = Kind.SCRIPT
            effects.writes |= b"from" in outer
            of_table = tokens[start + 1] != b"("
            to_client = b"stdout" in outer and not effects.writes
            effects.reads_only = to_client and (effects.reads_only or of_table)
        else:
            effects.kind = Kind.LIGHT
            effects.session_state |= (b"with", b"hold") in pairwise(outer)

    def _writing_command(self, start: int) -> None:
        tokens, effects, command = self._tokens, self._effects, self._tokens[start]
        effects.writes = True
        effects.cypher |= self._has_cypher and _is_graph_ddl(tokens, start)
        if command == b"do":
            body = tokens.spans[start][0], tokens.spans[self._stop - 1][1]
            effects.sets = bool(_SETS_IN_BODY.search(tokens.text, *body))
        elif command == b"call":
            self._scan_calls(start)
        elif command == b"create":
            effects.session_state = _is_temporary(tokens, start, self._stop)
            # Of what CREATE makes, only these run their query at once.
            if {b"table", b"materialized"}.intersection(tokens.words[start : start + 4]):
                self._scan_calls(tokens.find(b"as", start, self._stop))

    def _scan_query(self) -> None:
        tokens, effects = self._tokens, self._effects
        effects.writes = effects.writes_graph
        self._scan_calls(effects.start)
        for span in effects.tree.sql:
            for index in range(span.start, span.stop):
                if tokens.words[index] in (b"into", b"from", b"update", b"share"):
                    self._scan_keyword(index)
        effects.reads_only = not (effects.calls or effects.writes or effects.locks_rows)

    def _scan_keyword(self, index: int) -> None:
        tokens, effects = self._tokens, self._effects
        before, word = tokens[index - 1], tokens[index]
        if (before, word) in _SQL_WRITES:
            effects.writes = True
        elif word in (b"update", b"share") and before in (b"for", b"key"):
            effects.locks_rows = True
        elif before in (b"as", b".") or not tokens.is_name(index + 1):
            return  # an alias or a column
        elif word == b"update":
            effects.writes = True
        elif word == b"into" and effects.kind is Kind.QUERY:
            effects.kind, effects.writes = Kind.OTHER, True
            effects.session_state |= _is_temporary(tokens, index, self._stop)

    def _scan_calls(self, start: int) -> None:
        tokens, tree = self._tokens, self._effects.tree
        for span in [Span(start, self._stop)] if tree.problem else tree.sql:
            for index in range(max(span.start, start) + 1, span.stop):
                if tokens.words[index] == b"(" and _is_impure_call(tokens, index - 1):
                    self._scan_call(index - 1)
        for call in tree.expressions():
            if call.form is Form.CALL:
                name = tokens.partners[call.stop - 1] - 1
                if call.word not in PURE or name > call.start:
                    self._scan_call(name)

    def _scan_call(self, name: int) -> None:
        tokens, effects = self._tokens, self._effects
        effects.calls.append(name)
        if tokens.name(name) in _SESSION_LOCKS:
            effects.session_state = True
        elif tokens.name(name) == b"set_config" and (end := tokens.partners[name + 1]) > name + 2:
            effects.sets = True
            commas = [n for n in tokens.level(name + 2, end) if tokens[n] == b","]
            is_local = max(commas, default=name + 1) + 1
            effects.session_state |= tokens[is_local] == b"false" or (
                tokens[is_local] == b"'" and tokens.source(is_local)[1:2] in b"fFnN0"
            )
            named = tokens[name + 2] == b"'" and tokens[name + 3] == b","
            effects.sets_limit |= (
                not named or b"statement_timeout" in tokens.source(name + 2).lower()
            )


def _is_impure_call(tokens: Tokens, name: int) -> bool:
    """Whether the word before a parenthesis, in SQL, names a function that may do anything."""
    word = tokens[name]
    if not tokens.is_name(name):
        return False
    first = name
    while tokens[first - 1] == b".":
        first -= 2
    if first == name and word in _NOT_CALLS:
        return False
    if word in PURE and (first == name or tokens[first] == b"pg_catalog"):
        return False
    return not _names_table_or_type(tokens, first, name + 1)


def _names_table_or_type(tokens: Tokens, name: int, opener: int) -> bool:
    before, after = tokens[name - 1], tokens.partners[opener] + 1
    if before in _BEFORE_NO_CALL:
        return True
    if before == b")":  # An alias, unless after DISTINCT ON (...) or OPERATOR(...).
        return tokens[tokens.partners.get(name - 1, 0) - 1] not in (b"on", b"operator")
    if before == b"," and tokens[after] == b"as":  # A later query of a WITH.
        is_query = tokens[after + 1] == b"(" and tokens[after + 2] in _QUERIES
        return is_query or tokens[after + 1] in (b"materialized", b"not")
    is_table = tokens.is_name(name - 1) and before not in RESERVED
    return is_table and (tokens[name - 2] in (b"from", b"join") or before == b"ordinality")


def _scan_command(words: list[bytes], effects: Effects) -> None:
    match words:
        case [b"begin" | b"start", *_]:
            effects.kind, effects.reads_only = Kind.BEGIN, True
        case [b"commit" | b"rollback", b"prepared", *_]:
            effects.writes = True
        case [b"rollback", *rest] if b"to" in rest:
            effects.kind, effects.reads_only = Kind.LIGHT, True
        case [b"rollback" | b"abort", *_]:
            effects.kind, effects.reads_only = Kind.END, True
        case [b"commit" | b"end", *_] | [b"prepare", b"transaction", *_]:
            effects.kind = Kind.END
        case [b"set", b"local" | b"constraints" | b"transaction", after, *_] if after != b".":
            effects.kind, effects.reads_only = Kind.LIGHT, True
        case [b"set" | b"reset" | b"listen" | b"unlisten" as command, *_]:
            effects.kind, effects.reads_only = Kind.SETTING, True
            effects.session_state = command != b"unlisten"
        case [b"notify" | b"fetch" | b"move", *_]:
            effects.kind = Kind.LIGHT
        case [command, *_] if command in _HARMLESS_COMMANDS:
            effects.kind, effects.reads_only = Kind.LIGHT, True
        case [b"load", *_]:
            effects.session_state = True
    effects.sets = words[:1] in ([b"set"], [b"reset"])
    names = {word.strip(b'"') for word in words[1:3]}
    effects.sets_limit = words in ([b"reset", b"all"], [b"discard", b"all"]) or (
        words[:1] in ([b"set"], [b"reset"]) and b"statement_timeout" in names
    )


def _is_temporary(tokens: Tokens, start: int, stop: int) -> bool:
    """Whether the CREATE or INTO at `start` makes an object that lasts as long as the session."""
    index = start + 1
    while tokens[index] in (b"or", b"replace", b"global", b"local"):
        index += 1
    outer = [tokens[n] for n in tokens.level(start, stop)]
    declared = tokens[index] in (b"temp", b"temporary") and tokens.is_name(index + 1)
    dropped = (b"commit", b"drop") in pairwise(outer)
    return (declared or b"pg_temp" in outer[:8]) and not dropped


def _is_graph_ddl(tokens: Tokens, start: int) -> bool:
    index = start + 1
    while tokens[index] in _DDL_MODIFIERS:
        index += 1
    return (
        tokens[start] not in (b"call", b"truncate", b"cluster")
        and tokens[index] in _GRAPH_OBJECTS
        and b"trigger" not in tokens.words[index : index + 2]
        and (tokens[start], tokens[index]) != (b"comment", b"constraint")
    )
