"""What the rules share."""

from collections.abc import Iterator

from ...errors import UnsafeStatement
from ..draft import Draft
from ..functions import PURE, UNREPEATABLE
from ..parser import RESERVED
from ..tokens import quoted_name
from ..tree import Clause, Expression, Form


def _stars(clause: Clause) -> list[Expression]:
    return [item for item in clause.items if item.form is Form.STAR]


def star_names(draft: Draft, clause: Clause) -> list[bytes]:
    if not (names := draft.facts.stars.get(clause)):
        raise UnsafeStatement(
            "the pool must add a variable to this query to avoid a fault of the server, and cannot "
            "tell what `*` stands for. Name the variables or values in its place"
        )
    return names


def spell_out_star(draft: Draft, clause: Clause) -> None:
    """Keep a variable of ours out of a projection."""
    for star in _stars(clause):
        draft.edits.replace(star, b", ".join(map(quoted_name, star_names(draft, clause))))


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


def repeatable(draft: Draft, call: Expression) -> None:
    """Refuse a call whose arguments a rewrite would have the server work out more than once."""
    tokens = draft.tokens
    for index in range(call.start + 2, call.stop):
        word = tokens.words[index - 1]
        if tokens.words[index] != b"(" or word in RESERVED or not tokens.is_name(index - 1):
            continue
        if word in UNREPEATABLE or word not in PURE | {b"none", b"single", b"shortestpath"}:
            outer, inner = (name.decode(errors="replace") for name in (call.word, word))
            raise UnsafeStatement(
                f"the pool must test the argument of {outer}() to avoid a fault of the server, and "
                f"that would call {inner}() again. Compute it first: `WITH {inner}(...) AS x`"
            )
