"""What the rules share."""

from collections.abc import Iterable, Iterator, Mapping

from ...errors import UnsafeStatement
from ..draft import Draft
from ..functions import PURE, UNREPEATABLE
from ..parser import RESERVED
from ..rewriting import Part
from ..tokens import quoted_name
from ..tree import Clause, Expression, Form, Span

_REPEATABLE = PURE | {b"none", b"single", b"shortestpath"}

# Cypher has no row_number(), and two rows can have one clock_timestamp(). So a setting counts.
ROW_NUMBER = (
    b"set_config('agensgraph_pool.row', "
    b"(concat('0', current_setting('agensgraph_pool.row', true))::int8 + 1)::text, true)::int8"
)
TAKE_ALL_ROWS = b" WITH * ORDER BY " + ROW_NUMBER
"""A sort takes in every row first. On equal keys it would shuffle them once it spills to disk."""


def named_as(original: Span, *parts: Part) -> list[Part]:
    """New text under the column name of the old, which stands in an ELSE that is never run."""
    return [b"CASE WHEN true THEN ", *parts, b" ELSE ", original, b" END"]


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


def text_of(draft: Draft, span: Span) -> tuple[bytes, ...]:
    """A key that is the same for two spellings of one expression."""
    tokens = draft.tokens
    indexes = range(span.start, span.stop)
    return tuple(tokens.name(n) if tokens.is_name(n) else tokens.source(n) for n in indexes)


def unrepeatable_call(draft: Draft, start: int, stop: int) -> bytes | None:
    """The first function among these tokens that must not be called twice."""
    tokens = draft.tokens
    for index in range(start, stop):
        word = tokens.words[index]
        is_call = tokens[index + 1] == b"(" and word not in RESERVED and tokens.is_name(index)
        if is_call and (word in UNREPEATABLE or word not in _REPEATABLE):
            return word
    return None


def can_repeat(draft: Draft, whole: Expression) -> bool:
    """Whether a copy of an expression has the same value, and costs little."""
    has_subquery = any(each.form is Form.SUBQUERY for each in within(whole))
    return not (has_subquery or unrepeatable_call(draft, whole.start, whole.stop))


def repeatable(draft: Draft, whole: Expression) -> None:
    """Refuse a call or a subscript whose parts a rewrite would have worked out more than once."""
    is_call = whole.form is Form.CALL
    if word := unrepeatable_call(draft, whole.start + is_call, whole.stop):
        outer, inner = (name.decode(errors="replace") for name in (whole.word, word))
        tested = f"the argument of {outer}()" if is_call else "an index into a list"
        raise UnsafeStatement(
            f"the pool must test {tested} to avoid a fault of the server, and that would call "
            f"{inner}() again. Compute it first: `WITH {inner}(...) AS x`"
        )
