"""The forms of Cypher that visibly crash the server or corrupt its data."""

from collections.abc import Iterator

from ..errors import ParameterError, UnsafeStatement
from .cypher import Query, has_star
from .statement import Hazards
from .tokens import STRING, Tokens, word_set

_CONSTANT_WORDS = word_set("true false null and or not in is case when then else end")
_NOT_A_MAP = (
    "the operand of `SET x =` or `SET x +=` must be a map: anything else crashes the server or "
    "corrupts the element. Write a map, or pass a dict to execute_query()"
)
_MAY_BE_GONE = (
    "an edge cannot be made to a vertex that OPTIONAL MATCH may not find, or that was deleted: the "
    "server would store a wrong edge, or crash. Use MATCH, or add `WITH ... WHERE x IS NOT NULL`"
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
        for query in queries:
            _refuse_missing_ends(tokens, query)
        operands = [*whole_map_operands(tokens, queries), *_variable_length_filters(tokens)]
        positions = {_parameter_of(tokens, *operand) for operand in operands}
    except (ParameterError, UnsafeStatement) as error:
        return Hazards((), (type(error), str(error)))
    maps = tuple(sorted(n for n in positions if n is not None))
    return Hazards(maps) if maps else None


def _refuse_missing_ends(tokens: Tokens, query: Query) -> None:
    """A variable stops being suspect once a later clause filters on it, or names it anew."""
    bound: set[bytes] = set()
    suspect: set[bytes] = set()
    keywords = [b"", b"", *(clause.keyword for clause in query.clauses)]
    for place, clause in enumerate(query.clauses):
        keyword, start, stop = clause
        level = [*tokens.level(start + 1, stop)]
        vertices = {tokens.name(n + 1) for n in level if tokens[n] == b"("}
        named = {tokens.name(n) for n in range(start + 1, stop) if tokens.is_name(n)}
        if keyword in (b"create", b"merge") and vertices & suspect:
            raise UnsafeStatement(_MAY_BE_GONE)
        if keyword == b"match" and keywords[place + 1] == b"optional":
            suspect |= named & vertices - bound
        elif keyword == b"delete":
            suspect |= {tokens.name(n) for n in level if tokens[n + 1] not in (b"(", b".", b"[")}
        elif keyword == b"match" or (keyword == b"where" and keywords[place] != b"optional"):
            suspect -= named
        elif keyword in (b"with", b"unwind"):
            suspect -= {tokens.name(n + 1) for n in level if tokens[n] == b"as"}
            if keyword == b"with" and not has_star(tokens, clause):
                items = ([*tokens.level(*item)] for item in tokens.split(start + 1, stop))
                suspect &= {tokens.name(item[-1]) for item in items if item}
        bound |= named


def whole_map_operands(tokens: Tokens, queries: list[Query]) -> Iterator[_Range]:
    """The right sides of the items that set all of an element's properties, but for `{...}`."""
    for clause in (each for query in queries for each in query.clauses if each.keyword == b"set"):
        for start, stop in tokens.split(clause.start + 1, clause.stop):
            sign = next((n for n in tokens.level(start, stop) if tokens[n] in (b"=", b"+=")), stop)
            whole = sign + 1 < stop and {b".", b"["}.isdisjoint(tokens.words[start:sign])
            if whole and not tokens.encloses(sign + 1, stop, b"{"):
                yield sign + 1, stop


def variable_length_edges(tokens: Tokens) -> Iterator[tuple[int, int]]:
    """The bracket and the star of each edge such as `-[r:knows*1..2]->`."""
    for opener, word in enumerate(tokens.words):
        if word == b"[" and tokens[opener - 1] == b"-":
            inside = tokens.level(opener + 1, tokens.partners[opener])
            star = next((n for n in inside if tokens[n] in b"*={"), None)
            if star is not None and tokens[star] == b"*":
                yield opener, star


def _variable_length_filters(tokens: Tokens) -> Iterator[_Range]:
    """The property maps of edges such as `-[r:knows*1..2 {since: 1999}]->`."""
    checked = 0
    for opener, star in variable_length_edges(tokens):
        start, stop = star + 1, tokens.partners[opener]
        while tokens[start].isdigit() or tokens[start] == b"..":
            start += 1
        if tokens.parameter(start) is not None and not tokens[start - 1].isdigit():
            raise ParameterError(_PARAMETER_AS_BOUND)
        if tokens[start] == b"{" or tokens[start] == b"=":
            if any(_is_variable(tokens, n) for n in range(max(start, checked), stop)):
                raise UnsafeStatement(_VARIABLE_IN_EDGE)
            checked = max(checked, stop)
        start += tokens[start] == b"="
        if start < stop and not tokens.encloses(start, stop, b"{"):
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
        elif tokens.encloses(start, stop, b"("):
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
    if word == b"-" or word[:1].isdigit() or tokens.encloses(start, stop, b"["):
        return True
    if stop - start != 1:
        return False
    # In Cypher a string cast to jsonb is still a string. Only a cast to json parses it.
    if word == STRING and casts[-1:] == [b"json"]:
        return not tokens.source(start).lstrip(b"Ee' \t\r\n").startswith(b"{")
    return word in (STRING, b"true", b"false", b"null")
