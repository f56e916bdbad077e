"""The parts of a Cypher query. `start` and `stop` are indexes of tokens."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum, auto

from .tokens import word_set

WRITES = word_set("create merge set remove delete")
UPDATES = word_set("set remove")
PROJECTIONS = word_set("with return")
COMPARISONS = word_set("= <> != < > <= >=")
ARITHMETIC = word_set("+ - * / % ^")
STRING_TESTS = word_set("starts ends contains =~")


class Form(Enum):
    STRING = auto()
    NUMBER = auto()
    CONSTANT = auto()
    """true, false, null, current_date and their like."""
    PARAMETER = auto()
    VARIABLE = auto()
    LOCAL = auto()
    """The variable of a comprehension."""
    STAR = auto()
    MAP = auto()
    LIST = auto()
    COMPREHENSION = auto()
    """Also all(), any(), none() and single()."""
    CASE = auto()
    CALL = auto()
    INFIX = auto()
    PREFIX = auto()
    NULL_TEST = auto()
    PROPERTY = auto()
    INDEX = auto()
    SLICE = auto()
    CAST = auto()
    SUBQUERY = auto()
    """Cypher or SQL in brackets, or a pattern such as that of exists()."""


class Role(Enum):
    """What an expression is to its parent, or to its clause."""

    OPERAND = auto()
    CONDITION = auto()
    RESULT = auto()
    """A THEN or an ELSE, or an argument of coalesce()."""
    ITEM = auto()
    """Of WITH, RETURN, LET or YIELD."""
    COUNT = auto()
    """Of LIMIT or SKIP."""
    PROPERTIES = auto()
    """Of a vertex or an edge in a pattern."""
    TARGET = auto()
    """What SET, REMOVE or DELETE changes."""
    VALUE = auto()
    """What SET stores, or UNWIND takes apart."""


@dataclass(slots=True, eq=False)
class Span:
    start: int
    stop: int


@dataclass(slots=True, eq=False)
class Expression(Span):
    form: Form
    word: bytes = b""
    """The operator, or the name of the variable, function, key or type."""
    parts: "list[Expression]" = field(default_factory=list)
    role: Role = Role.OPERAND
    alias: bytes | None = None
    queries: "list[Query] | None" = None
    member_of: "Expression | None" = None
    """The list that a comprehension's variable runs through."""


@dataclass(slots=True, eq=False)
class Element(Span):
    """A vertex or an edge in a pattern, from its bracket on."""

    name: bytes | None = None
    labels: int = 0
    properties: Expression | None = None
    variable_length: bool = False
    bounds: tuple[bytes, bytes] = (b"1", b"1")
    """The least and the most edges. The second is empty where there is no limit."""
    parameter_as_bound: bool = False
    is_local: bool = False
    """Its name is that of a comprehension's variable."""


@dataclass(slots=True, eq=False)
class Path:
    names: list[bytes]
    """The path's variable, and then that of its weight."""
    elements: list[Element]
    searched: bytes
    """For a shortest path, the function that finds it."""

    @property
    def vertices(self) -> list[Element]:
        return self.elements[::2]

    @property
    def edges(self) -> list[Element]:
        return self.elements[1::2]


@dataclass(slots=True, eq=False)
class Assignment(Span):
    """The span is that of the value, with any parentheses."""

    target: Expression
    sign: bytes
    value: Expression


@dataclass(slots=True, eq=False)
class Clause(Span):
    """WHERE, ORDER BY, SKIP and LIMIT are clauses too. INSERT is `create` and FOR is `unwind`."""

    keyword: bytes
    modifier: bytes = b""
    """optional, detach or distinct. Of a `define`, index or constraint."""
    items: list[Expression] = field(default_factory=list)
    item_spans: list[Span] = field(default_factory=list)
    """Of a projection's items: with their parentheses, without their aliases."""
    paths: list[Path] = field(default_factory=list)
    assignments: list[Assignment] = field(default_factory=list)
    names: list[bytes] = field(default_factory=list)
    """The variables that UNWIND or LOAD binds."""
    queries: "list[Query]" = field(default_factory=list)
    """The body of a CALL."""
    expressions: list[Expression] = field(default_factory=list)
    """All of them but those of subqueries, each after its parts."""

    def elements(self) -> Iterator[Element]:
        return (element for path in self.paths for element in path.elements)


@dataclass(slots=True, eq=False)
class Query:
    """A run of clauses. Each side of a UNION or a NEXT is a query of its own."""

    clauses: list[Clause]
    upstream: "list[Query]"
    """The queries whose rows reach this one through NEXT."""

    @property
    def first_write(self) -> Clause | None:
        return next((clause for clause in self.clauses if clause.keyword in WRITES), None)


@dataclass(slots=True, eq=False)
class Tree:
    """One command: its Cypher, and the stretches of SQL around and inside that."""

    roots: list[Query] = field(default_factory=list)
    """The queries that no other holds, but for through SQL."""
    queries: list[Query] = field(default_factory=list)
    sql: list[Span] = field(default_factory=list)
    problem: str | None = None
    """Why the Cypher could not be read. Nothing else is then known."""
    problem_at: int = 0
    """The index of the token at which the parser stopped."""

    def expressions(self) -> Iterator[Expression]:
        clauses = (clause for query in self.queries for clause in query.clauses)
        return (each for clause in clauses for each in clause.expressions)


def operands_of(expression: Expression, *operators: bytes) -> Iterator[Expression]:
    """What a tree of these operators joins."""
    pending = [expression]
    while pending:
        each = pending.pop()
        if each.form is Form.INFIX and each.word in operators:
            pending += each.parts
        else:
            yield each
