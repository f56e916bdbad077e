"""The forms of Cypher that crash the server or corrupt an element."""

from collections.abc import Iterator
from itertools import pairwise

from ..errors import ParameterError, UnsafeStatement
from .cypher import Clause, Query
from .scope import Origin, Scope
from .statement import Hazards, MapOperand
from .tokens import STRING, Tokens, word_set

_CONSTANT_WORDS = word_set("true false null and or not in is case when then else end")
_MAP_FUNCTIONS = word_set("to_jsonb jsonb_strip_nulls")
_NOT_A_MAP = (
    "the operand of `SET x =` or `SET x +=` must be a map: anything else crashes the server or "
    "corrupts the element. Write a map, or pass a dict to execute_query()"
)
_PART_OF_PARAMETER = (
    "a part of a parameter cannot be the operand of `SET x =` or `SET x +=`: were it missing, "
    "the server would crash. Pass that map as a parameter of its own"
)
_PARAMETER_AS_BOUND = (
    "a parameter cannot be the bound of a path: the server takes it for a property map, and may "
    "crash. Write the number in the text, or write a ceiling and filter with `length(p) <= %s`"
)
_VARIABLE_IN_EDGE = (
    "a variable in the property map of a variable-length edge crashes the server. Filter "
    "afterwards, with `WHERE all(e IN r WHERE e.key = variable)`"
)

# The tokens of an expression, and whether it may be NULL.
_Operand = tuple[int, int, bool]


def find_hazards(tokens: Tokens, queries: list[Query]) -> Hazards | None:
    maps: list[MapOperand] = []
    try:
        for query in queries:
            maps += _set_parameters(tokens, query)
        if queries:
            maps += _map_parameters(tokens, list(_variable_length_filters(tokens)), Scope(tokens))
    except (ParameterError, UnsafeStatement) as error:
        return Hazards((), (type(error), str(error)))
    return Hazards(tuple(dict.fromkeys(maps)), None) if maps else None


def _set_parameters(tokens: Tokens, query: Query) -> Iterator[MapOperand]:
    scope = Scope(tokens)
    filtered: set[Origin | None] = set()
    for clause in query.clauses:
        scope.enter(clause)
        if clause.keyword == b"where":
            filtered.update(_null_tests(tokens, clause, scope))
        elif clause.keyword == b"set":
            for operand in _map_parameters(tokens, [*_whole_map_operands(tokens, clause)], scope):
                is_filtered = (operand.position, operand.path) in filtered
                yield operand._replace(nullable=True) if is_filtered else operand


def _null_tests(tokens: Tokens, clause: Clause, scope: Scope) -> Iterator[Origin | None]:
    """What every row that passes this WHERE has, by `x IS NOT NULL`."""
    if all(tokens[n] != b"or" for n in tokens.level(clause.start, clause.stop)):
        for start, stop in tokens.split(clause.start + 1, clause.stop, b"and"):
            if tokens.words[stop - 3 : stop] == [b"is", b"not", b"null"]:
                yield scope.origin(start, stop - 3)


def _whole_map_operands(tokens: Tokens, clause: Clause) -> Iterator[_Operand]:
    """The right sides of the items that set all of an element's properties."""
    for start, stop in tokens.split(clause.start + 1, clause.stop):
        sign = next((n for n in tokens.level(start, stop) if tokens[n] in (b"=", b"+=")), None)
        if sign is not None and {b".", b"["}.isdisjoint(tokens.words[start:sign]):
            yield sign + 1, stop, False


def _variable_length_filters(tokens: Tokens) -> Iterator[_Operand]:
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
        if tokens[start] == b"=" or tokens.parameter(start) is not None:
            yield start + (tokens[start] == b"="), stop, False


def _is_variable(tokens: Tokens, index: int) -> bool:
    return (
        tokens.is_name(index)
        and tokens[index] not in _CONSTANT_WORDS
        and tokens[index - 1] not in (b".", b"::")
        and tokens[index + 1] not in (b":", b"(")
    )


def _is_lookup(tokens: Tokens, start: int, stop: int) -> bool:
    """Whether this is `variable` or `variable.key.key`, and no more."""
    return _is_variable(tokens, start) and all(tokens[n] == b"." for n in range(start + 1, stop, 2))


def _map_parameters(tokens: Tokens, pending: list[_Operand], scope: Scope) -> Iterator[MapOperand]:
    """Follow each operand to the parameters and literals that can become its value."""
    while pending:
        start, stop, nullable = pending.pop()
        level = list(tokens.level(start, stop))
        casts = []
        while len(level) > 2 and tokens[level[-2]] == b"::":
            casts.append(tokens[level.pop()])
            level.pop()
        if not level:
            continue
        inner = _inner_operands(tokens, level, nullable)
        position = tokens.parameter(start)
        if inner is None and position is None:
            _check_literal(tokens, level, casts, nullable)
            if origin := scope.origin(start, stop):
                yield MapOperand(origin[0], nullable, origin[1])
        elif not {b"json", b"jsonb"}.issuperset(casts):
            raise ParameterError(_NOT_A_MAP)
        elif inner is not None:
            pending += inner
        elif position is not None and len(level) == 1:
            yield MapOperand(position, nullable)
        else:
            raise UnsafeStatement(_PART_OF_PARAMETER)


def _inner_operands(tokens: Tokens, level: list[int], nullable: bool) -> list[_Operand] | None:
    """The expressions whose value this one passes on, if it is of a kind that does."""
    first, last = level[0], level[-1]
    stop = tokens.partners.get(last, last)
    if first == last and tokens[first] == b"(":
        return [(first + 1, stop, nullable)]
    if len(level) == 2 and tokens.words[first : first + 2] == [b"coalesce", b"("]:
        return [(a, b, nullable or b < stop) for a, b in tokens.split(last + 1, stop)]
    wrapped = len(level) == 2 and tokens[first] in _MAP_FUNCTIONS and tokens[last] == b"("
    if wrapped and (tokens.parameter(last + 1) is not None or tokens.is_name(last + 1)):
        return [(last + 1, stop, nullable)]
    selected = tokens[first] == b"select" and tokens.parameter(first + 1) is not None
    if selected and len(level) == 2:
        return [(last, stop + 1, nullable)]
    if tokens[first] == b"case":
        marks = [n for n in level if tokens[n] in (b"case", b"when", b"then", b"else", b"end")]
        branches = [(a + 1, b) for a, b in pairwise(marks) if tokens[a] in (b"then", b"else")]
        # A branch that reads a variable may be taken for just the rows where that is a map.
        return [(a, b, nullable) for a, b in branches if not _is_lookup(tokens, a, b)]
    if joins := [n for n in level if tokens[n] in (b"+", b"|")]:
        terms = zip([first - 1, *joins], [*joins, stop + 1], strict=True)
        return [(a + 1, min(b, len(tokens.words)), nullable) for a, b in terms]
    return None


def _check_literal(tokens: Tokens, level: list[int], casts: list[bytes], nullable: bool) -> None:
    """Client-side binding turns parameters into these."""
    word = tokens[level[0]]
    if word == b"-" or word[:1].isdigit():
        raise ParameterError(_NOT_A_MAP)
    if len(level) > 1 and tokens[level[1]] != b"::":
        return
    # In Cypher a string cast to jsonb is still a string. Only a cast to json parses it.
    if word == STRING and casts[-1:] == [b"json"]:
        word = tokens.source(level[0]).lstrip(b"Ee' \t\r\n")[:1]
        if word != b"{":
            raise ParameterError(_NOT_A_MAP)
    if word in (STRING, b"[", b"true", b"false") or (word == b"null" and not nullable):
        raise ParameterError(_NOT_A_MAP)
