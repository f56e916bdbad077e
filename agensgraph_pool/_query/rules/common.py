"""What the rules share."""

from collections.abc import Iterable, Iterator, Mapping

from ...errors import UnsafeStatement
from ..draft import Draft
from ..functions import PURE, UNREPEATABLE
from ..parser import RESERVED
from ..tokens import quoted_name
from ..tree import Clause, Expression, Form

_REPEATABLE = PURE | {b"none", b"single", b"shortestpath"}

TAKE_ALL_ROWS = b" WITH * ORDER BY clock_timestamp() IS NULL"
"""A sort takes in every row first. Its key is one value, which the planner cannot know."""


def fresh_rows(draft: Draft, write: Clause) -> bytes:
    """Without a new column, a sort would copy each row as it was before the write changed it."""
    return b"clock_timestamp() IS NULL AS " + draft.new_variable(b"_new", write)


def redefine(variables: Iterable[bytes], values: Mapping[bytes, bytes]) -> bytes:
    """A WITH that keeps the variables, and gives some of them other values."""
    items = (
        (values[name] + b" AS " if name in values else b"") + quoted_name(name)
        for name in variables
    )
    return b" WITH " + b", ".join(items)


def without_casts(expression: Expression) -> tuple[Expression, list[bytes]]:
    casts = []
    while expression.form is Form.CAST:
        casts.append(expression.word)
        expression = expression.parts[0]
    return expression, casts


def within(expression: Expression) -> Iterator[Expression]:
    pending = [expression]
    while pending:
        yield (each := pending.pop())
        pending += each.parts


def unrepeatable_call(draft: Draft, start: int, stop: int) -> bytes | None:
    """The first function among these tokens that must not be called twice."""
    tokens = draft.tokens
    for index in range(start, stop):
        word = tokens.words[index]
        is_call = tokens[index + 1] == b"(" and word not in RESERVED and tokens.is_name(index)
        if is_call and (word in UNREPEATABLE or word not in _REPEATABLE):
            return word
    return None


def repeatable(draft: Draft, whole: Expression) -> None:
    """Refuse a call or a subscript whose parts a rewrite would have worked out more than once."""
    is_call = whole.form is Form.CALL
    if word := unrepeatable_call(draft, whole.start + is_call, whole.stop):
        outer, inner = (name.decode(errors="replace") for name in (whole.word, word))
        tested = f"the argument of {outer}()" if is_call else "a place in a list"
        raise UnsafeStatement(
            f"the pool must test {tested} to avoid a fault of the server, and that would call "
            f"{inner}() again. Compute it first: `WITH {inner}(...) AS x`"
        )
