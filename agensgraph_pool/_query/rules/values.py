"""Rules for numbers and strings that the server works out wrongly."""

import re

from ..draft import Draft
from ..functions import Type
from ..tokens import word_set
from ..tree import COMPARISONS, Expression, Form, Role
from .common import named_as


def draw_for_each_row(draft: Draft) -> None:
    """rand() is declared immutable, so a plan calls it once."""
    for call in draft.calls({b"rand"}):
        if not call.parts:
            draft.edits.replace(call, *named_as(call, b"to_jsonb(random())"))


def keep_fractions(draft: Draft) -> None:
    """Beside another type a float becomes jsonb, where 4.0 is 4 and divides as an integer."""
    floats, types = draft.facts.floats, draft.facts.types
    for each in draft.expressions:
        if each.form is not Form.INFIX or each.word not in (b"/", b"^"):
            continue
        left, right = each.parts
        are_floats = [part in floats for part in each.parts]
        are_sql = [
            types[part] is Type.NUMBER and part.form is not Form.NUMBER for part in each.parts
        ]
        if all(are_floats + are_sql) or types[left] is Type.TIME:
            continue
        is_inverse = each.word == b"^" and (right.form, right.word) == (Form.PREFIX, b"-")
        if any(are_floats) or is_inverse:
            draft.edits.wrap(left, b"((", left, b") * 1.0)")


# Not the functions that take a regular expression, in which a backslash has its own meaning.
_TAKE_TEXT = word_set(
    """split replace left right reverse length ltrim rtrim btrim lower upper concat concat_ws
    string_agg string_to_array split_part strpos translate"""
)
_HAS_ESCAPES = re.compile(rb"'(?=[^\\]*+\\)(?:[^\\\x00-\x1f]|\\[bfnrt\\]|\\u[0-9a-fA-F]{4})*+")


def decode_escapes(draft: Draft) -> None:
    """A literal's `\\n` is decoded where jsonb is expected and in a cast, but not as plain text."""
    tokens = draft.tokens
    if not tokens.standard_strings or b"\\" not in tokens.text:
        return
    for each in draft.expressions:
        for part in _text_operands(draft, each):
            if part.form is Form.STRING and _HAS_ESCAPES.fullmatch(tokens.source(part.start)):
                draft.edits.wrap(part, b"(", part, b"::text)")


def _text_operands(draft: Draft, parent: Expression) -> list[Expression]:
    types = draft.facts.types
    if parent.form is Form.INFIX and (parent.word in COMPARISONS or parent.word == b"||"):
        return parent.parts if {types[part] for part in parent.parts} == {Type.TEXT} else []
    if parent.form is Form.CALL and parent.word in _TAKE_TEXT:
        return [] if parent.word == b"replace" and types[parent] is Type.JSON else parent.parts
    if parent.form is Form.CALL and parent.word == b"substring":
        return parent.parts[:1]
    results = [part for part in parent.parts if part.role is Role.RESULT]
    return results if types[parent] is Type.TEXT else []
