"""One pass over the clauses, to learn what each variable and expression stands for."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from typing import NamedTuple

from .functions import CAST_TYPES, FLOAT_TYPES, KEEP_FLOAT, KEEP_TYPE, RESULT_TYPES, Type
from .tree import (
    ARITHMETIC,
    COMPARISONS,
    PROJECTIONS,
    STRING_TESTS,
    UPDATES,
    Clause,
    Element,
    Expression,
    Form,
    Path,
    Query,
    Role,
    Span,
    Tree,
    operands_of,
)

_MAX_COLUMNS = 1664  # The server's own limit.
_MAX_DOUBTS = 32
_TESTS = COMPARISONS | STRING_TESTS | {b"in", b"not in", b"and", b"or", b"xor"}
_TYPES_BY_FORM = {
    Form.STRING: Type.TEXT,
    Form.NUMBER: Type.NUMBER,
    Form.LOCAL: Type.JSON,
    Form.MAP: Type.JSON,
    Form.LIST: Type.JSON,
    Form.NULL_TEST: Type.BOOLEAN,
}


class Declaration(NamedTuple):
    """The clause whose pattern first bound a vertex or an edge, and its name there."""

    keyword: bytes
    name: bytes | None


@dataclass(slots=True, eq=False)
class _Value:
    """What a variable stands for. Every name for it shares this object."""

    type: Type
    doubts: frozenset[object] = frozenset()
    """The reasons why it may be NULL, such as an OPTIONAL MATCH. A test of it settles them all."""
    members: "tuple[_Value, ...]" = ()
    """The elements of a path."""
    gapless: bool = False
    """It is a list with no NULL in it."""
    source: "_Value | None" = None
    """The path or the edge that it was taken from."""
    declared: Declaration | None = None
    is_float: bool = False
    taken_from: Expression | None = None
    """The parameter, or the collect() of vertices or edges, that it is or is a part of."""


@dataclass(slots=True)
class Facts:
    """What the pass found."""

    types: dict[Expression, Type] = field(default_factory=dict)
    floats: set[Expression] = field(default_factory=set)
    """The numbers that the text declares as floats, and what is computed from them."""
    taken_from: dict[Span, Expression] = field(default_factory=dict)
    deleted: set[Expression] = field(default_factory=set)
    """The uses of a variable after its DELETE."""
    stored: set[Expression] = field(default_factory=set)
    """The expressions of an index or a constraint."""
    bound: dict[Element, Declaration | None] = field(default_factory=dict)
    """The elements of patterns whose variable an earlier clause bound, and where."""
    missing: set[Element] = field(default_factory=set)
    """Of those, the ones that may be NULL or deleted."""
    stars: dict[Clause, list[bytes]] = field(default_factory=dict)
    """What a projection's `*` stands for, in the server's order, where that is known."""
    variables: dict[Clause, list[bytes]] = field(default_factory=dict)
    """The variables after an UNWIND, a SET, a REMOVE or a dijkstra(), where all are known."""
    nullable: dict[Clause, list[bytes]] = field(default_factory=dict)
    """Of those, the vertices and edges that may be NULL."""


def resolve(trees: Iterable[Tree]) -> Facts:
    facts = Facts()
    for tree in trees:
        _run(tree.roots, None, facts)
    return facts


def _run(queries: list[Query], outer: "_Scope | None", facts: Facts) -> "list[_Scope]":
    scopes: dict[Query, _Scope] = {}
    inputs: dict[Query, _Scope] = {}  # By the last query before a NEXT.
    for query in queries:
        scope = scopes[query] = _Scope(outer, facts)
        if query.upstream:
            if (last := query.upstream[-1]) not in inputs:
                inputs[last] = _Scope(outer, facts)
                inputs[last].receive([scopes[each] for each in query.upstream], None)
            scope.receive([inputs[last]], None)
        scope.run(query)
    return list(scopes.values())


class _Scope:
    def __init__(self, outer: "_Scope | None", facts: Facts) -> None:
        self._outer, self._facts = outer, facts
        self._variables: dict[bytes, _Value] = {}
        self._complete = outer is None
        """No variable is visible but those in `_variables`."""
        self._settled: set[object] = set()
        self._deleted: set[_Value] = set()
        self._values: dict[Expression, _Value] = {}
        self._undeclared = Type.UNKNOWN

    def run(self, query: Query) -> None:
        filters = True
        for clause in query.clauses:
            self._clause(clause, filters)
            filters = clause.modifier != b"optional"
            if clause.keyword in UPDATES or clause.keyword == b"unwind":
                self._note_variables(clause)

    def find(self, name: bytes | None) -> _Value | None:
        if name is None:
            return None
        return self._variables.get(name) or (self._outer.find(name) if self._outer else None)

    def is_certain(self, value: _Value) -> bool:
        if self._is_deleted(value):
            return False
        return value.doubts <= self._settled or bool(self._outer and self._outer.is_certain(value))

    def columns(self) -> Iterator[tuple[bytes, _Value, bool]]:
        variables = islice(self._variables.items(), _MAX_COLUMNS)
        return ((name, each, self.is_certain(each)) for name, each in variables)

    def receive(self, sources: "list[_Scope]", doubt: object) -> None:
        """Take the columns of the queries before a NEXT, or inside a CALL."""
        received: dict[bytes, _Value] = {}
        for name, value, certain in (column for source in sources for column in source.columns()):
            other = received.get(name, value)
            certain = certain and doubt is None and not (name in received and other.doubts)
            kind = value.type if other.type is value.type else Type.UNKNOWN
            doubts = frozenset([] if certain else [object()])
            declared = value.declared if other.declared == value.declared else None
            received[name] = _Value(kind, doubts, declared=declared)
        self._variables |= received

    def _is_deleted(self, value: _Value | None) -> bool:
        return value is not None and (value in self._deleted or value.source in self._deleted)

    def _clause(self, clause: Clause, filters: bool) -> None:
        keyword = clause.keyword
        if keyword == b"define":
            self._undeclared = Type.JSON  # In an index or a constraint, a name is a property's.
            self._facts.stored.update(clause.expressions)
        if clause.paths:
            self._bind_pattern(clause)
        for expression in clause.expressions:
            self._values[expression] = value = self._evaluate(expression)
            self._facts.types[expression] = value.type
            if value.is_float or _gives_float(expression, self._facts.floats):
                value.is_float = True
                self._facts.floats.add(expression)
            if whole := value.taken_from or self._taken_from(expression):
                value.taken_from = self._facts.taken_from[expression] = whole
            if value in self._deleted:
                self._facts.deleted.add(expression)
        for path in (path for path in clause.paths if path.searched == b"dijkstra"):
            for edge in (edge for edge in path.edges if edge not in self._facts.bound):
                self._variables.pop(edge.name or b"", None)  # Only its own weight can use it.
            self._note_variables(clause)
        if keyword in PROJECTIONS:
            self._project(clause)
        elif keyword == b"filter" or (keyword == b"where" and filters):
            self._settle(clause)
        elif keyword == b"delete":
            for value in {self._values[item] for item in clause.items} - self._deleted:
                self._deleted.update([value, *value.members])
        else:
            self._add_variables(clause)

    def _taken_from(self, each: Expression) -> Expression | None:
        is_call = each.form is Form.CALL and bool(each.parts)
        if is_call and each.word == b"collect" and self._values[each.parts[0]].type is Type.ELEMENT:
            return each
        if each.form in (Form.PROPERTY, Form.INDEX, Form.SLICE) or (is_call and each.word in _PICK):
            whole = self._values[each.parts[0]].taken_from
            return None if whole and whole.parts and each.form is Form.PROPERTY else whole
        if each.member_of:
            return self._facts.taken_from.get(each.member_of)
        return each if _is_parameter(each) else None

    def _note_variables(self, clause: Clause) -> None:
        if self._complete and len(self._variables) <= _MAX_COLUMNS:
            self._facts.variables[clause] = list(self._variables)
            # DELETE makes NULL of every variable that holds one of its elements.
            self._facts.nullable[clause] = [
                name
                for name, value in self._variables.items()
                if value.type is Type.ELEMENT and (self._deleted or not self.is_certain(value))
            ]

    def _add_variables(self, clause: Clause) -> None:
        self._variables |= {name: _doubtful(Type.UNKNOWN) for name in clause.names}
        if clause.keyword == b"unwind":
            source = clause.items[0]
            member = self._member(source, self._values[source].gapless)
            member.taken_from = self._values[source].taken_from
            self._variables[clause.names[0]] = member
        elif clause.keyword == b"let":
            self._variables |= {item.alias or b"": self._values[item] for item in clause.items}
        elif clause.keyword == b"call":
            self.receive(_run(clause.queries, self, self._facts), clause.modifier or None)
        elif clause.keyword == b"yield" and not clause.names:
            self._complete = False

    def _bind_pattern(self, clause: Clause) -> None:
        doubts: set[object] = set()
        for path in clause.paths:
            for element in path.elements:
                if value := self.find(element.name):
                    self._facts.bound[element] = value.declared
                    if value.taken_from:
                        self._facts.taken_from[element] = value.taken_from
                    if not self.is_certain(value):
                        self._facts.missing.add(element)
                    if path.edges and clause.keyword == b"match":
                        doubts |= value.doubts - self._settled
        if clause.modifier == b"optional":
            # A test of a new variable speaks for the bound ones too. Forgetting that is safe.
            doubts = {clause, *islice(doubts, _MAX_DOUBTS)}
        else:
            self._settled |= doubts
        self._bind_paths(clause, frozenset(doubts if clause.modifier else ()))

    def _bind_paths(self, clause: Clause, doubts: frozenset[object]) -> None:
        paths = _in_server_order(clause.paths) if clause.keyword == b"match" else clause.paths
        searched: dict[bytes, _Value] = {}
        for path in paths:
            members = tuple(self._bind_element(each, clause, doubts) for each in path.elements)
            values = _Value(Type.PATH, doubts, members), _Value(Type.UNKNOWN, doubts)
            named = zip(path.names, values, strict=False)
            (searched if path.searched else self._variables).update(named)
        self._variables |= searched

    def _bind_element(self, element: Element, clause: Clause, doubts: frozenset[object]) -> _Value:
        kind = Type.ELEMENTS if element.variable_length else Type.ELEMENT
        value = self.find(element.name)
        if value is None:
            value = _Value(
                kind, doubts, gapless=True, declared=Declaration(clause.keyword, element.name)
            )
            if element.name is not None:
                self._variables[element.name] = value
        return value

    def _project(self, clause: Clause) -> None:
        variables: dict[bytes, _Value] = {}
        has_star = False
        for item in clause.items:
            if item.form is not Form.STAR:
                variables[item.alias or item.word] = self._values[item]
            elif not has_star and len(self._variables) <= _MAX_COLUMNS:
                variables |= self._variables
                has_star = True
        if has_star and self._complete:
            self._facts.stars[clause] = list(self._variables)
        self._variables = variables
        self._complete = self._complete or not (has_star or self._outer)

    def _settle(self, clause: Clause) -> None:
        """Note the doubts that cannot hold for a row that passes the condition."""
        if_true: dict[Expression, frozenset[object]] = {}
        if_present: dict[Expression, frozenset[object]] = {}
        for each in clause.expressions:
            if_present[each] = self._values[each].doubts
            if _passes_null_on(each):
                if_present[each] = _some_of(if_present[part] for part in each.parts)
            parts = [if_true[part] for part in each.parts]
            match each.form, each.word:
                case Form.INFIX, b"and":
                    if_true[each] = _some_of(parts)
                case Form.INFIX, b"or":
                    if_true[each] = parts[0] & parts[1]
                case (Form.INFIX, b"in") | (Form.NULL_TEST, b"is not"):
                    if_true[each] = if_present[each.parts[0]]
                case Form.PREFIX, b"not" if each.parts[0].word == b"is" and each.parts[0].parts:
                    if_true[each] = if_present[each.parts[0].parts[0]]
                case _:
                    if_true[each] = if_present[each]
        for conjunct in operands_of(clause.items[0], b"and"):
            self._settled |= if_true[conjunct]

    def _evaluate(self, expression: Expression) -> _Value:
        match expression.form:
            case Form.VARIABLE:
                return self.find(expression.word) or _doubtful(self._undeclared)
            case Form.CALL:
                return self._call(expression)
            case Form.CASE:
                return self._choice(expression)
            case Form.INDEX:
                return self._member(expression.parts[0], _is_first_vertex(expression))
            case Form.SLICE if self._values[expression.parts[0]].type in _LISTS:
                return replace(self._values[expression.parts[0]])
            case Form.SUBQUERY:
                _run(expression.queries or [], self, self._facts)
        kind = self._type_of(expression)
        return _doubtful(kind) if kind is Type.UNKNOWN and not expression.parts else _Value(kind)

    def _type_of(self, expression: Expression) -> Type:
        form, word = expression.form, expression.word
        types = [self._values[part].type for part in expression.parts]
        if form is Form.CAST:
            return CAST_TYPES.get(word, Type.UNKNOWN)
        if form is Form.PROPERTY or form is Form.SLICE:
            # A property of anything else may be a column of a table's row.
            is_json = types[0] in (Type.JSON, Type.ELEMENT)
            return Type.JSON if is_json or _is_parameter(expression.parts[0]) else Type.UNKNOWN
        if form is Form.COMPREHENSION:
            return Type.BOOLEAN if word else Type.JSON
        if form is Form.INFIX:
            return _type_of_operator(word, types)
        if form is Form.PREFIX:
            return Type.BOOLEAN if word == b"not" else types[0]
        return _TYPES_BY_FORM.get(form, Type.UNKNOWN)

    def _call(self, call: Expression) -> _Value:
        name = call.word
        if not call.parts:
            return _Value(RESULT_TYPES.get(name, Type.UNKNOWN))
        source = call.parts[0]
        first = self._values[source]
        kind = RESULT_TYPES.get(name, Type.UNKNOWN)
        if kind in (Type.ELEMENT, Type.ELEMENTS):
            return _Value(kind, first.doubts, gapless=True, source=first)
        if name in (b"start", b"end") and first.type is Type.ELEMENT:
            return _Value(Type.ID)  # An edge's fields, read as functions.
        if name == b"coalesce":
            return self._choice(call)
        if name in (b"head", b"last"):
            return self._member(source, _is_vertices_of_path(source))
        if name == b"array_agg":
            kind = Type.ELEMENTS if first.type is Type.ELEMENT else Type.ARRAY
            return _Value(kind, gapless=self.is_certain(first))
        if name == b"collect":
            return _Value(kind, gapless=first.type is Type.ELEMENT)
        if name == b"tail":
            return replace(first)
        if name in KEEP_TYPE and first.type in (Type.JSON, Type.TEXT, Type.NUMBER):
            # A literal string becomes whatever the other arguments are.
            is_sure = len(call.parts) == 1 or (name == b"replace" and first.type is Type.JSON)
            return _Value(first.type if is_sure else Type.UNKNOWN)
        return _doubtful(kind)

    def _choice(self, choice: Expression) -> _Value:
        """CASE, or coalesce()."""
        results = [part for part in choice.parts if part.role is Role.RESULT]
        types = {self._values[part].type for part in results if not _is_null(part)}
        kind = Type.JSON if Type.JSON in types else types.pop() if len(types) == 1 else Type.UNKNOWN
        certain = [self.is_certain(self._values[part]) for part in results]
        if any(certain) if choice.form is Form.CALL else choice.word and all(certain):
            return _Value(kind)
        return _doubtful(kind)

    def _member(self, source: Expression, certain: bool) -> _Value:
        whole = self._values[source]
        kind = Type.JSON if _is_parameter(source) else _MEMBER_TYPES.get(whole.type, Type.UNKNOWN)
        if not certain:
            return _doubtful(kind)
        return _Value(
            kind,
            whole.doubts if source.role is not Role.VALUE else frozenset(),
            source=whole.source,
        )


_PICK = (b"head", b"last", b"coalesce")
_LISTS = (Type.ELEMENTS, Type.ARRAY)
_MEMBER_TYPES = {Type.JSON: Type.JSON, Type.ELEMENT: Type.JSON, Type.ELEMENTS: Type.ELEMENT}


def _doubtful(kind: Type) -> _Value:
    return _Value(kind, frozenset([object()]))


def _some_of(doubts: Iterable[frozenset[object]]) -> frozenset[object]:
    """Their union, cut short so that a long condition takes linear time."""
    return frozenset(islice(chain.from_iterable(doubts), 4 * _MAX_DOUBTS))


def _gives_float(expression: Expression, floats: set[Expression]) -> bool:
    form, word = expression.form, expression.word
    if form is Form.CAST:
        return word in FLOAT_TYPES
    if form is Form.NUMBER:
        return b"e" in word and not word.startswith(b"0x")
    computes = word in (KEEP_FLOAT if form is Form.CALL else ARITHMETIC)
    return any(
        part in floats and (computes or part.role is Role.RESULT) for part in expression.parts
    )


def _is_null(expression: Expression) -> bool:
    return expression.form is Form.CONSTANT and expression.word == b"null"


def _is_parameter(expression: Expression) -> bool:
    return expression.form is Form.PARAMETER


def _type_of_operator(operator: bytes, types: list[Type]) -> Type:
    if operator in _TESTS:
        return Type.BOOLEAN
    if operator in ARITHMETIC and Type.JSON in types:
        return Type.JSON
    return Type.UNKNOWN


def _passes_null_on(expression: Expression) -> bool:
    """Whether it is NULL when any of its parts is."""
    if expression.form is Form.INFIX:
        return expression.word in COMPARISONS | STRING_TESTS | ARITHMETIC
    if expression.form is Form.CALL:
        return expression.word in (b"id", b"label", b"type", b"properties", b"length", b"exists")
    return expression.form in (Form.PROPERTY, Form.CAST)


def _is_vertices_of_path(expression: Expression) -> bool:
    """A path always has a first and a last vertex."""
    return expression.form is Form.CALL and expression.word in (b"nodes", b"vertices")


def _is_first_vertex(index: Expression) -> bool:
    return _is_vertices_of_path(index.parts[0]) and index.parts[1].word == b"0"


def _in_server_order(paths: list[Path]) -> list[Path]:
    """The server groups the paths that share vertices, and lists their variables by group."""
    if not 2 < len(paths) <= _MAX_COLUMNS:
        return paths
    groups: dict[int, list[Path]] = {}
    group_of: dict[bytes, int] = {}
    for number, path in enumerate(paths):
        joined = sorted({group_of[name] for name in _vertex_names([path]) if name in group_of})
        first, *others = joined or [number]
        moved = [*(each for other in others for each in groups.pop(other)), path]
        groups.setdefault(first, []).extend(moved)
        group_of.update(dict.fromkeys(_vertex_names(moved), first))
    return [path for group in groups.values() for path in group]


def _vertex_names(paths: list[Path]) -> Iterator[bytes]:
    return (vertex.name for path in paths for vertex in path.vertices if vertex.name)
