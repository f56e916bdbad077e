"""A statement while it is being examined: what rules ask, and what they change."""

from collections.abc import Container, Iterator
from contextlib import contextmanager
from functools import cached_property
from itertools import pairwise

from ..errors import UnsafeStatement
from .effects import Effects
from .rewriting import Edits, Part
from .scopes import resolve
from .statement import Demand
from .tokens import Tokens, quoted_name
from .tree import PROJECTIONS, Clause, Element, Expression, Form, Span


class Draft:
    def __init__(
        self, tokens: Tokens, commands: list[Effects], binds: bool, written: bytes
    ) -> None:
        self.tokens = tokens
        self.written = written
        """The text with psycopg's placeholders, for which the tokens have `$1`."""
        self.commands = commands
        self.binds = binds
        """The pool encodes the parameters, and not a psycopg cursor."""
        self.facts = resolve(command.tree for command in commands)
        self.edits = Edits(tokens)
        self.guards: list[str] = []
        """The names of the guards that have made edits."""
        self.demands: list[tuple[int, Demand]] = []
        """By the index of a parameter's token."""
        self.may_prepare = True
        self.regrouped: set[Clause] = set()
        """The projections whose grouping a rule has already moved elsewhere."""
        self.queries = [query for command in commands for query in command.tree.queries]
        self.roots = [query for command in commands for query in command.tree.roots]
        self.clauses = [clause for query in self.queries for clause in query.clauses]
        self.elements = [element for clause in self.clauses for element in clause.elements()]
        self.expressions = [each for clause in self.clauses for each in clause.expressions]
        self._calls = [each for each in self.expressions if each.form is Form.CALL]
        self._names: dict[Element, bytes] = {}
        self._spelled_out: set[Clause] = set()
        self._given_where: set[Clause] = set()

    def neighbours(self) -> Iterator[tuple[Clause, Clause]]:
        """Each clause, and the one that follows it in its query."""
        return (pair for query in self.queries for pair in pairwise(query.clauses))

    @cached_property
    def previous(self) -> dict[Clause, Clause]:
        return {after: clause for clause, after in self.neighbours()}

    def calls(self, names: Container[bytes]) -> list[Expression]:
        return [call for call in self._calls if call.word in names]

    @contextmanager
    def guard(self, name: str) -> Iterator[None]:
        """Note this guard's name if any edit is made meanwhile."""
        before = self.edits.count
        yield
        if self.edits.count > before and name not in self.guards:
            self.guards.append(name)

    def demand(self, parameter: Expression, demand: Demand) -> None:
        """Have the parameter's value checked before it is sent."""
        self.demands.append((parameter.start, demand))

    # Variables of our own.

    def new_variable(self, stem: bytes, clause: Clause) -> bytes:
        """A name to bind at `clause`. The next WITH or RETURN drops it, even if that has a `*`."""
        projection = self._next_projections.get(clause)
        if projection and projection not in self._spelled_out:
            self._spelled_out.add(projection)
            for star in (item for item in projection.items if item.form is Form.STAR):
                self.edits.replace(star, b", ".join(map(quoted_name, self.star_names(projection))))
        return self.edits.new_name(stem)

    @cached_property
    def _next_projections(self) -> dict[Clause, Clause | None]:
        found = {}
        for query in self.queries:
            projection = None
            for clause in reversed(query.clauses):
                found[clause] = projection = clause if clause.keyword in PROJECTIONS else projection
        return found

    def star_names(self, projection: Clause) -> list[bytes]:
        if not (names := self.facts.stars.get(projection)):
            raise UnsafeStatement(
                "the pool must add a variable to this query to avoid a fault of the server, and "
                "cannot tell what `*` stands for. Name the variables or values in its place"
            )
        return names

    def name_of(self, element: Element, clause: Clause) -> bytes:
        """The variable of a vertex or an edge, which gets one if it has none."""
        if element.name:
            return quoted_name(element.name)
        if element not in self._names:
            bracket = Span(element.start, element.start + 1)
            name = self._names[element] = self.new_variable(b"_element", clause)
            self.edits.replace(bracket, bracket, name, b" " * self.tokens.is_name(bracket.stop))
        return self._names[element]

    # The condition of a MATCH.

    def where_of(self, match: Clause) -> Clause | None:
        return self._wheres.get(match)

    @cached_property
    def _wheres(self) -> dict[Clause, Clause]:
        return {clause: after for clause, after in self.neighbours() if after.keyword == b"where"}

    def add_condition(self, match: Clause, *condition: Part) -> None:
        if where := self.where_of(match):
            self.edits.wrap(where.items[0], b"(", where.items[0], b") AND ", *condition)
            return
        # On its last token, so that whatever other rules put after the clause comes later.
        last = Span(match.stop - 1, match.stop)
        self.edits.wrap(
            last, last, b" AND " if match in self._given_where else b" WHERE ", *condition
        )
        self._given_where.add(match)
