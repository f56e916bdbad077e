"""The caller's parameters as the server's `$1`, each with the encoder that its place calls for."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from psycopg import ProgrammingError

from .._values import encoding
from .._values.adapters import BOOL, GRAPHID, INT4, INT8, JSONB, JSONB_ARRAY, UNKNOWN
from ..errors import ParameterError
from .binding import MUST_BE_FLAT, MUST_BE_MAP
from .draft import Draft
from .functions import CONVERT_STRINGS, Type
from .placeholders import Use, describe
from .places import Place, places_in
from .rewriting import Part
from .rules.common import within
from .server_faults import NO_PARAMETER_AFTER_IN
from .statement import Placeholders
from .tokens import quoted_string
from .tree import Clause, Expression, Form, Span

MapKeys = Mapping[int | str, tuple[str, ...]]
"""The keys of each of the caller's parameters that is a pattern's property map."""

_MAX_KEYS = 1000
_MAX_PARAMETERS = 65535


class _Encoder(NamedTuple):
    encode: Callable[[Any], Any]
    oid: int | None
    """None where it depends on the value."""


_SQL = _Encoder(lambda value: value, UNKNOWN)
_JSON = _Encoder(encoding.encode_value, JSONB)
_ARGUMENT = _Encoder(encoding.encode_argument, None)
_OPERAND = _Encoder(encoding.encode_operand, None)
_LIST = _Encoder(encoding.encode_list, JSONB)
_ID_LIST = _Encoder(encoding.encode_id_list, JSONB)
_MEMBERS = _Encoder(encoding.encode_members, JSONB_ARRAY)
_MISS = _Encoder(encoding.encode_miss, BOOL)
_ENCODERS = {
    Place.JSON: _JSON,
    Place.ANY: _JSON,
    Place.ARGUMENT: _ARGUMENT,
    Place.JSON_ARGUMENT: _ARGUMENT,
    Place.OPERAND: _OPERAND,
    Place.NUMBER: _Encoder(encoding.encode_number, None),
    Place.COUNT: _Encoder(encoding.encode_count, INT8),
    Place.POSITION: _Encoder(encoding.encode_position, INT4),
    Place.ID: _Encoder(encoding.encode_id, GRAPHID),
}
# The planner expects 100 rows of jsonb_array_elements(), and would scan a small label whole.
_ROWS = b"(SELECT unnest(ARRAY(SELECT jsonb_array_elements%b)))"
# A subquery is hashed or uses an index. A NULL for the list makes the test NULL, as one in it does.
_ROWS_OR_NULL = (
    b"(SELECT unnest(ARRAY(SELECT nullif(jsonb_array_elements(coalesce(%b, '[null]')), 'null'))))"
)
_TAKE_SUBQUERIES = (b"where", b"with", b"return")


class Parameters:
    """Numbers the uses of parameters in a draft, and edits it to match."""

    def __init__(self, draft: Draft, uses: dict[int, Use], keys: MapKeys, guards_in: bool) -> None:
        self._draft, self._uses, self._keys, self._guards_in = draft, uses, keys, guards_in
        self._maps: list[int | str] = []
        self._slots: dict[tuple[Use, _Encoder, int], int] = {}
        self.positions: dict[int, int] = {}
        """By the index of a token: the position of its value among those that are sent."""
        if uses:
            self._number_all()

    def placeholders(self, count: int | None) -> Placeholders:
        slots = [(use, encoder) for use, encoder, _ in self._slots]
        return Placeholders(
            slots=tuple((use.key, encoder.encode) for use, encoder in slots),
            oids=tuple(encoder.oid or UNKNOWN for _, encoder in slots),
            typed_by_value=tuple(n for n, (_, each) in enumerate(slots) if each.oid is None),
            sql_formats={n: use.format for n, (use, each) in enumerate(slots) if each is _SQL},
            count=count,
            pattern_maps=tuple(self._maps),
        )

    def _number_all(self) -> None:
        encoders: dict[int, _Encoder] = {}
        for clause in self._draft.clauses:
            for parameter, place in places_in(clause, self._draft.facts.types):
                encoders[parameter.start] = _ENCODERS[place]
        for command in self._draft.commands:
            for index in range(command.start, command.stop) if command.tree.problem else ():
                is_count = self._draft.tokens[index - 1] in (b"limit", b"skip", b"offset")
                encoders[index] = _ENCODERS[Place.COUNT if is_count else Place.JSON]
        self._spell_out_casts()
        for clause in self._draft.clauses:
            self._write_maps_and_lists(clause)
        for index in [index for index in self._uses if index not in self.positions]:
            number = self._number(index, encoders.get(index, _SQL))
            self._draft.edits.replace(Span(index, index + 1), number)
        if len(self._slots) > _MAX_PARAMETERS:
            raise ProgrammingError(
                f"a query takes at most {_MAX_PARAMETERS} parameters: pass a list"
            )

    def _spell_out_casts(self) -> None:
        """For a parameter the server would choose no form of `date(x)`, or one in another zone."""
        for call in self._draft.calls(CONVERT_STRINGS):
            if [part.form for part in call.parts] == [Form.PARAMETER]:
                self._draft.edits.replace(call, b"(", call.parts[0], b"::%b)" % call.word)

    def _number(self, index: int, encoder: _Encoder) -> bytes:
        # The server gives an untyped parameter one type, so two uses cannot share it.
        slot = self._uses[index], encoder, index if encoder is _OPERAND else 0
        position = self.positions[index] = self._slots.setdefault(slot, len(self._slots))
        return b"$%d" % (position + 1)

    def _write_maps_and_lists(self, clause: Clause) -> None:
        for parameter in pattern_maps(clause):
            self._write_map(parameter)
        loops = (each for each in clause.expressions if each.form is Form.COMPREHENSION)
        in_loops = {each for loop in loops for each in within(loop)}
        for test in clause.expressions:
            if test.form is Form.INFIX and test.word in (b"in", b"not in"):
                left, right = test.parts
                if right.form is Form.PARAMETER:
                    takes_subquery = clause.keyword in _TAKE_SUBQUERIES and test not in in_loops
                    self._write_in(test, takes_subquery)
                elif self._draft.facts.types[left] is Type.ID:
                    self._write_ids(right)

    def _write_map(self, parameter: Expression) -> None:
        """`(v %s)` becomes `(v {'key': $1.'key'})`, which tests equality and can use an index."""
        number, name = self._number(parameter.start, _JSON), self._uses[parameter.start].key
        # Each key is a string, since a name would be cut at 63 bytes.
        keys = [quoted_string(key.encode()) for key in self._keys.get(name, ())]
        if len(keys) > _MAX_KEYS:
            raise ParameterError(
                f"{describe(name)} is a pattern's property map with more than {_MAX_KEYS} keys: "
                "match on those that identify the element, and store the rest with SET"
            )
        entries = b", ".join(b"%b: %b.%b" % (key, number, key) for key in keys)
        self._draft.edits.replace(parameter, b"{%b}" % entries if keys else number)
        self._maps.append(name)
        self._draft.demand(parameter, MUST_BE_MAP)

    def _write_in(self, test: Expression, takes_subquery: bool) -> None:
        left, right = test.parts
        edits, index, kind = self._draft.edits, right.start, self._draft.facts.types[left]
        if kind is Type.ID:
            edits.replace(right, _ROWS % b"_text(%b)::graphid" % self._number(index, _ID_LIST))
        elif not self._guards_in or test.word != b"in":
            edits.replace(right, self._number(index, _LIST))
        else:
            with self._draft.guard(NO_PARAMETER_AFTER_IN):
                self._search_list(test, takes_subquery)

    def _search_list(self, test: Expression, takes_subquery: bool) -> None:
        left, right = test.parts
        edits, index = self._draft.edits, right.start
        if takes_subquery:
            edits.replace(right, _ROWS_OR_NULL % self._number(index, _LIST))
            if self._draft.facts.types[left] is not Type.JSON:
                edits.wrap(left, b"(", left, b")::jsonb")
        else:
            members, miss = self._number(index, _MEMBERS), self._number(index, _MISS)
            opening = b"(CASE coalesce(array_position(%b, (" % members
            closing = b")::jsonb), 0) WHEN 0 THEN %b WHEN 1 THEN NULL ELSE true END = true)" % miss
            edits.replace(test, opening, left, closing)

    def _write_ids(self, members: Expression) -> None:
        """A Cypher list cannot hold ids, but SQL's VALUES can."""
        is_list = members.form is Form.LIST and members.parts
        if is_list and all(part.form is Form.PARAMETER for part in members.parts):
            rows: list[Part] = [each for part in members.parts for each in (b"), (", part)]
            self._draft.edits.replace(members, b"(VALUES (", *rows[1:], b"))")


def pattern_maps(clause: Clause) -> Iterator[Expression]:
    """The parameters that a MATCH or a MERGE would test by containment."""
    for element in clause.elements() if clause.keyword in (b"match", b"merge") else ():
        properties = element.properties
        if properties and properties.form is Form.PARAMETER and not element.variable_length:
            yield properties


def check_cursor_parameters(draft: Draft) -> Iterator[int]:
    """Make the demands on a cursor's values, and give the tokens that are read as JSON."""
    for clause in draft.clauses:
        for parameter in pattern_maps(clause):
            draft.demand(parameter, MUST_BE_FLAT)
        for parameter, place in places_in(clause, draft.facts.types):
            if place in (Place.JSON, Place.JSON_ARGUMENT):
                yield parameter.start
