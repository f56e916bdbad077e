"""Values that psycopg wrote into Cypher as SQL literals.

The server reads a Cypher string as JSON text, so it would undo a backslash a second time.
"""

import re
from collections.abc import Iterable, Iterator
from itertools import chain

from psycopg import sql
from psycopg.abc import AdaptContext, Buffer

from ..errors import ParameterError
from .draft import Draft
from .statement import Statement
from .tokens import STRING
from .tree import Form

_SPECIAL_IN_JSON = re.compile(rb"[\\\x00-\x1f]")
_MISREAD = (
    "a value with a backslash or a control character was written into Cypher by sql.Literal or by "
    "client-side binding, as in Django's cursors, and the server would read it as another string. "
    "Pass it to execute_query() as a parameter"
)


def misread_strings(draft: Draft) -> frozenset[bytes]:
    """The strings of a statement that mean one thing in Cypher and another in SQL."""
    tokens = draft.tokens
    indexes = {each.start for each in draft.expressions if each.form is Form.STRING}
    for each in draft.expressions:
        # A cast to any other type reads a string as SQL does.
        is_cast = each.form is Form.CAST and each.word not in (b"text", b"jsonb")
        if is_cast and each.parts[0].form is Form.STRING:
            indexes.discard(each.parts[0].start)
    for command in draft.commands:
        if command.tree.problem:
            indexes.update(n for n in range(command.start, command.stop) if tokens[n] == STRING)
    return frozenset(
        map(_quoted_part, filter(_SPECIAL_IN_JSON.search, map(tokens.source, indexes)))
    )


def check_literals(
    statement: Statement,
    query: object,
    bound: Iterable[Buffer | None] = (),
    context: AdaptContext | None = None,
) -> None:
    """Refuse a misread string that came from a value. One that was typed keeps its meaning.

    `query` is as the caller gave it, and `bound` has the literals of client-side binding.
    """
    if statement.checks and (misread := statement.checks.misread_strings):
        literals = chain(_literals_in(query, context), map(bytes, filter(None, bound)))
        if not misread.isdisjoint(map(_quoted_part, literals)):
            raise ParameterError(_MISREAD)


def _literals_in(query: object, context: AdaptContext | None) -> Iterator[bytes]:
    if isinstance(query, sql.Literal):
        yield query.as_bytes(context)
    elif isinstance(query, sql.Composed):
        for part in query:
            yield from _literals_in(part, context)


def _quoted_part(literal: bytes) -> bytes:
    """Without a prefix, a cast, and the percent signs, which psycopg may have halved."""
    return literal[literal.find(b"'") : literal.rfind(b"'") + 1].replace(b"%", b"")
