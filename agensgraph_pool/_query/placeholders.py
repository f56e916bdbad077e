"""psycopg's placeholders as the server's, each with the encoder that its position calls for."""

import re
from bisect import bisect_right
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from psycopg import ProgrammingError
from psycopg.adapt import PyFormat

from .._values import encoding
from .._values.adapters import GRAPHID, INT4, INT8, JSONB
from .cypher import Query
from .effects import effects_of, split_statements
from .statement import Placeholders
from .tokens import CLOSERS, OPENERS, Tokens, word_set

_MAX_PARAMETERS = 65535
_PLACEHOLDER = re.compile(rb"%(?:\(([^)]++)\))?(.?)", re.DOTALL)
_GLUED = re.compile(rb"[\w$\x80-\xff]")
_COMPARISONS = word_set("= <> != < > <= >=")
_ID_FUNCTIONS = word_set("id start_id end_id")
_QUANTIFIERS = word_set("all any none single")
_BEFORE_CONDITION = word_set("where and or not (")
_CONTINUATIONS = word_set(". [ :: + - * / % ^ |")


class _Role(NamedTuple):
    encode: Callable[[Any], Any]
    oid: int
    spelling: bytes = b"$%d"


_SQL = _Role(lambda value: value, 0)
_VALUE = _Role(encoding.encode_value, JSONB)
_COUNT = _Role(encoding.encode_count, INT8)
# With jsonb here the server would choose the substring() that takes a pattern.
_POSITION = _Role(encoding.encode_position, INT4)
_ID = _Role(encoding.encode_id, GRAPHID)
# The server refuses `IN $1`. A subquery can use an index, but needs jsonb on the left and is not
# allowed everywhere; a slice of the whole list has neither limit.
_LIST = _Role(encoding.encode_list, JSONB, b"$%d[..]")
# The planner expects 100 rows of jsonb_array_elements(), and would scan a small label whole.
_MEMBERS = b"(SELECT unnest(ARRAY(SELECT jsonb_array_elements%b)))"
_INDEXED_LIST = _Role(encoding.encode_list, JSONB, _MEMBERS % b"($%d)")
_ID_LIST = _Role(encoding.encode_id_list, JSONB, _MEMBERS % b"_text($%d)::graphid")


class _Use(NamedTuple):
    key: int | str
    format: PyFormat
    offset: int


def convert(query: bytes) -> tuple[bytes, Placeholders]:
    text, uses = _mark(query)
    if not uses:
        return text, Placeholders()
    tokens = Tokens(text)
    roles = dict(_roles(tokens))
    numbers: dict[tuple[int | str, _Role, PyFormat], int] = {}
    edits = []
    for use, index in _locate(tokens, uses):
        role = roles.pop(index)
        number = numbers.setdefault((use.key, role, use.format), len(numbers) + 1)
        edits.append((*tokens.spans[index], role.spelling % number))
    if roles:
        raise ProgrammingError("the query mixes $1 with %s placeholders: write only the latter")
    if len(numbers) > _MAX_PARAMETERS:
        raise ProgrammingError(f"a query takes at most {_MAX_PARAMETERS} parameters: pass a list")
    return tokens.edited(edits), Placeholders(
        slots=tuple((key, role.encode) for key, role, _ in numbers),
        oids=tuple(role.oid for _, role, _ in numbers),
        sql_formats={n: format for n, (_, role, format) in enumerate(numbers) if role is _SQL},
        count=len(uses) if isinstance(uses[0].key, int) else None,
    )


def _mark(query: bytes) -> tuple[bytes, list[_Use]]:
    """Put `$1` for every placeholder, so that the text can be read as the server will."""
    text = bytearray()
    uses: list[_Use] = []
    position = 0
    for found in _PLACEHOLDER.finditer(query):
        text += query[position : found.start()]
        position = found.end()
        if found[0] == b"%%":
            text += b"%"
            continue
        if found[2] not in (b"s", b"b", b"t"):
            raise ProgrammingError(
                f"the % at byte {found.start()} of the query begins no placeholder: write %s or "
                "%(name)s for a parameter, and %% for a percent sign"
            )
        text += b" " if _GLUED.match(text[-1:]) else b""
        key = found[1].decode() if found[1] else len(uses)
        uses.append(_Use(key, PyFormat(found[2].decode()), len(text)))
        text += b"$1 " if _GLUED.match(query, position) else b"$1"
    if len({type(use.key) for use in uses}) > 1:
        raise ProgrammingError("the query mixes %s with %(name)s placeholders: use one style")
    return bytes(text + query[position:]), uses


def _locate(tokens: Tokens, uses: list[_Use]) -> Iterator[tuple[_Use, int]]:
    """The token of each placeholder. One in a comment has none, and its value is not sent."""
    for use in uses:
        index = bisect_right(tokens.spans, use.offset, key=lambda span: span[0]) - 1
        if index < 0 or tokens.spans[index][1] <= use.offset:
            continue
        if tokens.parameter(index) is None:
            raise ProgrammingError(
                f"the placeholder of {describe(use.key)} is inside quotes, where it is only text: "
                "remove the quotes, or write %% for a percent sign"
            )
        yield use, index


def describe(key: int | str) -> str:
    return f"parameter {key + 1}" if isinstance(key, int) else f"parameter {key!r}"


def _roles(tokens: Tokens) -> Iterator[tuple[int, _Role]]:
    for start, stop in split_statements(tokens):
        queries = effects_of(tokens, start, stop).queries
        clauses = _clause_keywords(queries)
        # The Cypher clause that each open bracket is in; None in SQL.
        within: list[bytes | None] = [None]
        for index in range(start, stop):
            word = tokens.words[index]
            if index in clauses:
                within[-1] = clauses[index]
            elif word in OPENERS:
                within.append(_inside(tokens, index, within[-1]))
            elif word in CLOSERS and len(within) > 1:
                within.pop()
            elif tokens.parameter(index) is not None:
                yield index, _role(tokens, index, within[-1])


def _clause_keywords(queries: list[Query]) -> dict[int, bytes]:
    keywords = {}
    for query in queries:
        # After LOAD FROM, `x.y` may be a column of any type.
        typed = any(clause.keyword == b"load" for clause in query.clauses)
        for keyword, start, _ in query.clauses:
            keywords[start] = b"expression" if typed and keyword == b"where" else keyword
    return keywords


def _inside(tokens: Tokens, opener: int, clause: bytes | None) -> bytes | None:
    if tokens[opener] == b"(" and tokens[opener + 1] in (b"select", b"with", b"table"):
        return None
    if clause and tokens[opener] == b"(" and tokens[opener - 1] == b"substring":
        return b"substring"
    if clause == b"substring":
        return b"expression"
    grouping = tokens[opener] == b"(" and tokens[opener - 1] in (
        b"where",
        b"and",
        b"or",
        b"not",
        b"(",
    )
    return b"expression" if clause == b"where" and not grouping else clause


def _role(tokens: Tokens, index: int, clause: bytes | None) -> _Role:
    if clause is None:
        return _SQL
    before, after = tokens[index - 1], tokens[index + 1]
    if after in (b".", b"["):
        return _VALUE
    if clause == b"substring" and before == b"," and after in (b",", b")"):
        return _POSITION
    if clause in (b"limit", b"skip") or (before == b"limit" and tokens[index - 2] == b","):
        return _COUNT
    if after in _COMPARISONS and tokens[index + 2] in _ID_FUNCTIONS and tokens[index + 3] == b"(":
        return _ID
    if after in _CONTINUATIONS:
        return _VALUE
    after_id = tokens[tokens.partners.get(index - 2, 0) - 1] in _ID_FUNCTIONS
    if before in _COMPARISONS and tokens[index - 2] == b")" and after_id:
        return _ID
    if before != b"in" or _is_iteration(tokens, index):
        return _VALUE
    if tokens[index - 2] == b")" and after_id:
        return _ID_LIST
    return _INDEXED_LIST if clause == b"where" and tokens[index - 3] == b"." else _LIST


def _is_iteration(tokens: Tokens, index: int) -> bool:
    """`[x IN $1 | ...]` and `any(x IN $1 WHERE ...)` test no membership."""
    opener = tokens[index - 3]
    return opener == b"[" or (opener == b"(" and tokens[index - 4] in _QUANTIFIERS)
