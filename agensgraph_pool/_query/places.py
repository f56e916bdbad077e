"""The type that each place in a Cypher query calls for, so that a parameter acts as a literal."""

from collections.abc import Iterator
from enum import Enum, auto

from .functions import CONVERT_STRINGS, TAKE_JSON, TAKE_NUMBERS, Type
from .tree import ARITHMETIC, COMPARISONS, STRING_TESTS, Clause, Expression, Form, Role


class Place(Enum):
    JSON = auto()
    """The server makes jsonb of whatever stands here."""
    ANY = auto()
    """jsonb will do."""
    ARGUMENT = auto()
    """The type chooses among a function's forms."""
    JSON_ARGUMENT = auto()
    """Of a function that takes only jsonb."""
    OPERAND = auto()
    """A string takes its type from the other operand, or from the cast."""
    NUMBER = auto()
    COUNT = auto()
    POSITION = auto()
    ID = auto()


_LITERALS = (Form.STRING, Form.NUMBER, Form.CONSTANT, Form.PARAMETER)
_NATIVE = (Type.TEXT, Type.NUMBER, Type.TIME, Type.BOOLEAN)
_JSON_OPERATORS = (b"||", b"@>", b"<@")
_BY_ROLE = {
    Role.COUNT: Place.COUNT,
    Role.PROPERTIES: Place.JSON,
    Role.VALUE: Place.JSON,
}


def places_in(clause: Clause, types: dict[Expression, Type]) -> Iterator[tuple[Expression, Place]]:
    """Each parameter of a clause, and its place."""
    places: dict[Expression, Place] = {}
    for expression in reversed(clause.expressions):
        place = places.get(expression) or _of_whole(expression, clause)
        if expression.form is Form.PARAMETER:
            yield expression, place
        for n, part in enumerate(expression.parts):
            places[part] = _of_part(expression, n, place, types)


def _of_whole(expression: Expression, clause: Clause) -> Place:
    if expression.role is Role.ITEM:
        return Place.JSON if clause.keyword == b"return" else Place.ARGUMENT
    return _BY_ROLE.get(expression.role, Place.ANY)


def _of_part(whole: Expression, n: int, place: Place, types: dict[Expression, Type]) -> Place:
    """The place of the nth part of an expression that is itself in `place`."""
    if whole.parts[n].role is Role.RESULT:
        return _of_result(types[whole], place)
    match whole.form:
        case Form.INFIX:
            return _of_operand(whole.word, whole.parts[1 - n], n, place, types)
        case Form.PREFIX if whole.word in (b"-", b"+"):
            return Place.NUMBER
        case Form.CALL:
            return _of_argument(whole.word, n)
        case Form.CAST:
            return Place.ANY if whole.word == b"jsonb" else Place.OPERAND
        case Form.INDEX if n:
            return Place.JSON_ARGUMENT
        case Form.LIST if place is Place.ID:
            return Place.ID
        case Form.CASE if n and types[whole.parts[0]] is Type.ID:
            return Place.ID
        case Form.CASE | Form.NULL_TEST | Form.PREFIX:
            return Place.ANY
    return Place.JSON


def _of_result(kind: Type, place: Place) -> Place:
    """Of one of the values that CASE or coalesce() chooses from."""
    if kind is Type.JSON:
        return Place.JSON
    if place in (Place.JSON, Place.ANY, Place.JSON_ARGUMENT):
        return Place.ANY
    # A string or a NULL must be free to take the type of the other values.
    return place if place in (Place.COUNT, Place.POSITION, Place.ID) else Place.OPERAND


def _of_argument(function: bytes, n: int) -> Place:
    if function == b"substring" and n:
        return Place.POSITION  # With jsonb the server would choose the form that takes a pattern.
    if function in CONVERT_STRINGS:
        return Place.OPERAND
    if function in TAKE_NUMBERS:
        return Place.NUMBER
    return Place.JSON_ARGUMENT if function in TAKE_JSON else Place.ARGUMENT


def _of_operand(
    operator: bytes, other: Expression, n: int, place: Place, types: dict[Expression, Type]
) -> Place:
    kind, is_literal = types[other], other.form in _LITERALS
    if operator in (b"and", b"or", b"xor"):
        return Place.ANY
    if operator in (b"in", b"not in"):
        return Place.ID if n and kind is Type.ID else Place.JSON
    if operator in COMPARISONS:
        if kind in _NATIVE and not is_literal:
            return Place.OPERAND
        return {Type.ID: Place.ID, Type.JSON: Place.JSON}.get(kind, Place.ANY)
    if operator in ARITHMETIC:
        if kind is not Type.JSON and place in (Place.COUNT, Place.POSITION):
            return place
        # Arithmetic on jsonb cannot overflow, so it is kept wherever the result is the same.
        is_same = kind is Type.JSON or (is_literal and place in (Place.JSON, Place.ANY))
        return Place.JSON if is_same else Place.JSON_ARGUMENT
    if operator in STRING_TESTS or (operator in _JSON_OPERATORS and kind is Type.JSON):
        return Place.JSON
    return Place.ANY if operator in (b"@>", b"<@") else Place.OPERAND
