"""Which variables of a query hold a parameter, or a part of one."""

from .cypher import Clause
from .encoding import MAX_DEPTH
from .tokens import Tokens

# A parameter's position, and the way into it: keys, and None for every item of a list.
Origin = tuple[int, tuple[str | None, ...]]


class Scope:
    """Follows `UNWIND $1 AS row` and `WITH row.props AS props`, a clause at a time."""

    def __init__(self, tokens: Tokens) -> None:
        self._tokens = tokens
        self._origins: dict[bytes, Origin | None] = {}

    def enter(self, clause: Clause) -> None:
        if clause.keyword == b"unwind":
            origin = self.origin(clause.start + 1, clause.stop - 2)
            name = self._tokens.name(clause.stop - 1)
            self._origins[name] = origin and (origin[0], (*origin[1], None))
        elif clause.keyword == b"with":
            self._project(clause)

    def origin(self, start: int, stop: int) -> Origin | None:
        """Where the value of `variable.key.key` or `$1.key` comes from, if from a parameter."""
        tokens = self._tokens
        if tokens[stop - 2] == b"::" and tokens[stop - 1] == b"jsonb":
            stop -= 2
        if start >= stop or any(tokens[n] != b"." for n in range(start + 1, stop, 2)):
            return None
        position = tokens.parameter(start)
        root = self._origins.get(tokens.name(start)) if position is None else (position, ())
        if root is None or len(root[1]) > MAX_DEPTH:
            return None
        keys = (tokens.name(n).decode(errors="replace") for n in range(start + 2, stop, 2))
        return root[0], (*root[1], *keys)

    def _project(self, clause: Clause) -> None:
        tokens = self._tokens
        first = clause.start + (2 if tokens[clause.start + 1] == b"distinct" else 1)
        named = {}
        keeps_all = False
        for start, stop in tokens.split(first, clause.stop):
            keeps_all |= tokens[start] == b"*"
            end = stop - 2 if tokens[stop - 2] == b"as" else stop
            named[tokens.name(stop - 1)] = self.origin(start, end)
        if not keeps_all:
            self._origins.clear()
        self._origins.update(named)
