"""What kind of statement a text is, and what it visibly does."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

from .cypher import Query, find_queries
from .statement import Kind
from .tokens import Tokens, word_set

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
# Words that a parenthesis may follow without anything being written. None has a digit, since
# texts that differ only in digits share one analysis.
_PURE = word_set(
    """
    select from where and or not in on as by join using lateral having values exists any all some
    array row case when then else between like ilike is distinct union intersect except limit
    offset over filter group materialized cast zone varchar char varying numeric decimal timestamp
    match return with unwind skip contains none single shortestpath allshortestpaths dijkstra
    count sum avg min max collect array_agg string_agg json_agg jsonb_agg bool_and bool_or
    row_number rank dense_rank lag lead coalesce nullif greatest least
    abs ceil ceiling floor round trunc sign sqrt power mod exp ln log
    lower upper length char_length substring substr trim ltrim rtrim btrim left right replace
    concat position strpos split_part reverse tolower toupper tostring tointeger tofloat toboolean
    now extract date_part date_trunc to_char generate_series unnest array_length cardinality
    to_json to_jsonb json_build_object jsonb_build_object jsonb_build_array jsonb_typeof
    jsonb_array_length jsonb_array_elements jsonb_array_elements_text
    id start_id end_id label labels type properties keys nodes vertices relationships edges
    startnode endnode head last tail size range current_setting version
    """
)


@dataclass(slots=True)
class Effects:
    kind: Kind
    queries: list[Query]
    cypher: bool = False
    reads_only: bool = False
    writes: bool = False
    locks_rows: bool = False
    session_state: bool = False
    sets: bool = False
    sets_limit: bool = False
    calls: tuple[str, ...] = ()
    runs: bool = True
    """False for an EXPLAIN that only plans."""


def split_statements(tokens: Tokens) -> Iterator[tuple[int, int]]:
    start = blocks = 0
    for index in tokens.level(0, len(tokens.words)):
        word = tokens.words[index]
        if word == b";" and not blocks:
            if start < index:
                yield start, index
            start = index + 1
        elif word == b"atomic" and tokens[start] == b"create" and tokens[index - 1] == b"begin":
            blocks = 1  # a function's body, whose semicolons end nothing
        elif blocks:
            blocks += (word == b"case") - (word == b"end")
    if start < len(tokens.words):
        yield start, len(tokens.words)


def effects_of(tokens: Tokens, start: int, stop: int) -> Effects:
    """Examine one statement."""
    if tokens[start] == b"explain":
        return _explain(tokens, start, stop)
    if tokens[start] == b"prepare" and tokens[start + 2] in (b"as", b"("):
        body = next((n + 1 for n in tokens.level(start, stop) if tokens[n] == b"as"), stop)
        queries = find_queries(tokens, body, stop)
        return Effects(Kind.OTHER, queries, cypher=bool(queries), session_state=True)
    return _plain(tokens, start, stop)


def _explain(tokens: Tokens, start: int, stop: int) -> Effects:
    body = start + 1
    if tokens[body] == b"(" and tokens[body + 1] not in _QUERIES:
        queries = find_queries(tokens, body, stop)
        if not queries or queries[0].start != body + 1:
            body = min(tokens.partners[body] + 1, stop)
    while body < stop and tokens[body] in _EXPLAIN_OPTIONS:
        body += 1
    effects = _plain(tokens, body, stop)
    effects.kind = Kind.LIGHT
    effects.runs = not {b"analyze", b"analyse"}.isdisjoint(tokens.words[start:body])
    effects.writes &= effects.runs
    return effects


def _plain(tokens: Tokens, start: int, stop: int) -> Effects:
    queries = find_queries(tokens, start, stop)
    effects = Effects(Kind.OTHER, queries, cypher=bool(queries))
    command = tokens[start]
    if command in _QUERIES or (queries and queries[0].start == start):
        effects.kind = Kind.QUERY
        _scan_query(tokens, start, stop, effects)
    elif command in (b"declare", b"copy"):
        _scan_query(tokens, start + 1, stop, effects)
        outer = [tokens[n] for n in tokens.level(start, stop)]
        if command == b"copy":
            effects.kind = Kind.SCRIPT
            effects.writes |= b"from" in outer
            of_table = tokens[start + 1] != b"("
            to_client = b"stdout" in outer and not effects.writes
            effects.reads_only = to_client and (effects.reads_only or of_table)
        else:
            effects.kind = Kind.LIGHT
            effects.session_state |= (b"with", b"hold") in pairwise(outer)
    elif command in _WRITING_COMMANDS:
        effects.writes = True
        effects.sets = command == b"do" and bool(_SETS_IN_BODY.search(tokens.text))
        effects.cypher |= _is_graph_ddl(tokens, start)
        effects.session_state = command == b"create" and _is_temporary(tokens, start, stop)
    else:
        _scan_command(tokens.words[start:stop], effects)
    return effects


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


def _scan_query(tokens: Tokens, start: int, stop: int, effects: Effects) -> None:
    effects.writes = any(query.first_write for query in effects.queries)
    doubtful = False
    for index in range(start, stop):
        word = tokens.words[index]
        if word == b"(":
            if index > start and tokens.is_name(index - 1) and not _is_pure(tokens, index - 1):
                doubtful = True
                _scan_call(tokens, index - 1, effects)
        elif word in (b"into", b"from", b"update", b"share") and tokens[index - 1] != b".":
            _scan_keyword(tokens, index, stop, effects)
    effects.reads_only = not (doubtful or effects.writes or effects.locks_rows)


def _is_pure(tokens: Tokens, name: int) -> bool:
    return tokens[name] in _PURE and (tokens[name - 1] != b"." or tokens[name - 2] == b"pg_catalog")


def _scan_keyword(tokens: Tokens, index: int, stop: int, effects: Effects) -> None:
    before, word = tokens[index - 1], tokens[index]
    if (before, word) in _SQL_WRITES:
        effects.writes = True
    elif word in (b"update", b"share") and before in (b"for", b"key"):
        effects.locks_rows = True
    elif before in (b"as", b":") or not tokens.is_name(index + 1):
        return  # an alias, a label or a map's key
    elif word == b"update":
        effects.writes = True
    elif word == b"into" and effects.kind is Kind.QUERY:
        effects.kind, effects.writes = Kind.OTHER, True
        effects.session_state |= _is_temporary(tokens, index, stop)


def _scan_call(tokens: Tokens, name: int, effects: Effects) -> None:
    function = tokens[name].strip(b'"')
    if tokens[name - 1] not in (b"into", b"::"):
        effects.calls += (tokens.name(name).decode(errors="replace"),)
    if function in _SESSION_LOCKS:
        effects.session_state = True
    elif function == b"set_config" and (end := tokens.partners[name + 1]) > name + 2:
        effects.sets = True
        *_, (is_local, _) = tokens.split(name + 2, end)
        effects.session_state |= tokens[is_local] == b"false" or (
            tokens[is_local] == b"'" and tokens.source(is_local)[1:2] in b"fFnN0"
        )
        named = tokens[name + 2] == b"'" and tokens[name + 3] == b","
        effects.sets_limit |= not named or b"statement_timeout" in tokens.source(name + 2).lower()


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
