"""A statement while it is being examined: what rules ask, and what they change."""

from collections.abc import Container, Iterator

from .effects import Effects
from .rewriting import Edits
from .scopes import resolve
from .statement import Demand
from .tokens import Tokens
from .tree import Clause, Element, Expression, Form, Query


class Draft:
    def __init__(self, tokens: Tokens, commands: list[Effects], binds: bool) -> None:
        self.tokens = tokens
        self.commands = commands
        self.binds = binds
        """The pool encodes the parameters, and not a psycopg cursor."""
        self.facts = resolve(command.tree for command in commands)
        self.edits = Edits(tokens)
        self.demands: list[tuple[int, Demand]] = []
        """By the index of a parameter's token."""
        self._queries = [query for command in commands for query in command.tree.queries]
        self._clauses = [clause for query in self._queries for clause in query.clauses]
        self._calls = [each for each in self.expressions() if each.form is Form.CALL]

    def queries(self) -> list[Query]:
        return self._queries

    def clauses(self) -> list[Clause]:
        return self._clauses

    def elements(self) -> Iterator[Element]:
        return (element for clause in self._clauses for element in clause.elements())

    def expressions(self) -> Iterator[Expression]:
        return (each for clause in self._clauses for each in clause.expressions)

    def calls(self, names: Container[bytes]) -> list[Expression]:
        return [call for call in self._calls if call.word in names]

    def demand(self, parameter: Expression, demand: Demand) -> None:
        """Have the parameter's value checked before it is sent."""
        self.demands.append((parameter.start, demand))
