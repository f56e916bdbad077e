"""The forms of Cypher that crash the server or corrupt an element."""

from collections.abc import Iterator

import psycopg

from ..errors import ParameterError, UnsafeStatement
from .cypher import Query
from .statement import Hazards
from .tokens import STRING, Edit, Tokens, word_set

# The server keeps the operand if it is a map. Otherwise it fails on a setting that cannot exist,
# since Cypher has no way to raise, and that error quotes no value.
_NO_MAP = "SET needs a map"
_CHECK_OPENS = b"coalesce(jsonb_path_query_first(("
_CHECK_CLOSES = (
    b""")::jsonb, 'strict $ ? (@.type() == "object")', {}, true), current_setting('%b'))"""
    % _NO_MAP.encode()
)

_CONSTANT_WORDS = word_set("true false null and or not in is case when then else end")
_NOT_A_MAP = (
    "the operand of `SET x =` or `SET x +=` must be a map: anything else crashes the server or "
    "corrupts the element. Write a map, or pass a dict to execute_query()"
)
_GAVE_NO_MAP = (
    "the operand of `SET x =` or `SET x +=` was NULL or not a map, so the statement was undone. "
    "For one that may be missing, write coalesce(operand, {})"
)
_COMPUTED_FILTER = (
    "a computed property map on a variable-length edge can crash the server. Write a map, or "
    "pass a dict as a parameter"
)
_PARAMETER_AS_BOUND = (
    "a parameter cannot be the bound of a path: the server takes it for a property map, and may "
    "crash. Write the number in the text, or write a ceiling and filter with `length(p) <= %s`"
)
_VARIABLE_IN_EDGE = (
    "a variable in the property map of a variable-length edge crashes the server. Filter "
    "afterwards, with `WHERE all(e IN r WHERE e.key = variable)`"
)

_Range = tuple[int, int]


def find_hazards(tokens: Tokens, queries: list[Query]) -> Hazards | None:
    """What to refuse before it is sent."""
    if not queries:
        return None
    try:
        operands = [*_whole_map_operands(tokens, queries), *_variable_length_filters(tokens)]
        positions = {_parameter_of(tokens, *operand) for operand in operands}
    except (ParameterError, UnsafeStatement) as error:
        return Hazards((), (type(error), str(error)))
    return Hazards(tuple(sorted(n for n in positions if n is not None))) if operands else None


def map_checks(tokens: Tokens, queries: list[Query]) -> Iterator[Edit]:
    """The edits that have the server check each operand, which may come from the data."""
    for start, stop in _whole_map_operands(tokens, queries):
        first, last = tokens.spans[start][0], tokens.spans[stop - 1][1]
        yield first, first, _CHECK_OPENS
        yield last, last, _CHECK_CLOSES


def failed_map_check(error: psycopg.Error) -> psycopg.DataError | None:
    """What the server's error means, if one of those checks raised it."""
    if error.sqlstate == "42704" and _NO_MAP in (error.diag.message_primary or ""):
        return psycopg.DataError(_GAVE_NO_MAP)
    return None


def _whole_map_operands(tokens: Tokens, queries: list[Query]) -> Iterator[_Range]:
    """The right sides of the items that set all of an element's properties, but for `{...}`."""
    for clause in (each for query in queries for each in query.clauses if each.keyword == b"set"):
        for start, stop in tokens.split(clause.start + 1, clause.stop):
            sign = next((n for n in tokens.level(start, stop) if tokens[n] in (b"=", b"+=")), stop)
            whole = sign + 1 < stop and {b".", b"["}.isdisjoint(tokens.words[start:sign])
            if whole and not _is_enclosed(tokens, sign + 1, stop, b"{"):
                yield sign + 1, stop


def _is_enclosed(tokens: Tokens, start: int, stop: int, opener: bytes) -> bool:
    return tokens[start] == opener and tokens.partners[start] == stop - 1


def _variable_length_filters(tokens: Tokens) -> Iterator[_Range]:
    """The property maps of edges such as `-[r:knows*1..2 {since: 1999}]->`."""
    checked = 0
    for opener, word in enumerate(tokens.words):
        if word != b"[" or tokens[opener - 1] != b"-":
            continue
        stop = tokens.partners[opener]
        star = next((n for n in tokens.level(opener + 1, stop) if tokens[n] in b"*={"), None)
        if star is None or tokens[star] != b"*":
            continue
        start = star + 1
        while tokens[start].isdigit() or tokens[start] == b"..":
            start += 1
        if tokens.parameter(start) is not None and not tokens[start - 1].isdigit():
            raise ParameterError(_PARAMETER_AS_BOUND)
        if tokens[start] == b"{" or tokens[start] == b"=":
            if any(_is_variable(tokens, n) for n in range(max(start, checked), stop)):
                raise UnsafeStatement(_VARIABLE_IN_EDGE)
            checked = max(checked, stop)
        start += tokens[start] == b"="
        if start < stop and not _is_enclosed(tokens, start, stop, b"{"):
            if _parameter_of(tokens, start, stop) is not None:
                yield start, stop
            elif tokens[start - 1] == b"=":
                raise UnsafeStatement(_COMPUTED_FILTER)


def _is_variable(tokens: Tokens, index: int) -> bool:
    return (
        tokens.is_name(index)
        and tokens[index] not in _CONSTANT_WORDS
        and tokens[index - 1] not in (b".", b"::")
        and tokens[index + 1] not in (b":", b"(")
    )


def _parameter_of(tokens: Tokens, start: int, stop: int) -> int | None:
    """The parameter that an operand is, behind parentheses and casts. Refuses a wrong literal."""
    casts: list[bytes] = []
    while True:
        if stop - start > 2 and tokens[stop - 2] == b"::":
            casts.append(tokens[stop - 1])
            stop -= 2
        elif stop - start > 4 and tokens.words[stop - 2 : stop] == [b"[", b"]"]:
            casts.append(b"[]")
            stop -= 2
        elif _is_enclosed(tokens, start, stop, b"("):
            start, stop = start + 1, stop - 1
        else:
            break
    position = tokens.parameter(start) if stop - start == 1 else None
    if position is not None and {b"json", b"jsonb"}.issuperset(casts):
        return position
    if position is not None or _is_wrong_literal(tokens, start, stop, casts):
        raise ParameterError(_NOT_A_MAP)
    return None


def _is_wrong_literal(tokens: Tokens, start: int, stop: int, casts: list[bytes]) -> bool:
    """Client-side binding turns parameters into these."""
    word = tokens[start]
    if word == b"-" or word[:1].isdigit() or _is_enclosed(tokens, start, stop, b"["):
        return True
    if stop - start != 1:
        return False
    # In Cypher a string cast to jsonb is still a string. Only a cast to json parses it.
    if word == STRING and casts[-1:] == [b"json"]:
        return not tokens.source(start).lstrip(b"Ee' \t\r\n").startswith(b"{")
    return word in (STRING, b"true", b"false", b"null")
