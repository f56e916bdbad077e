"""Rules for the members of lists: NULL, and indexes that are counted from the end."""

from ..draft import Draft
from ..functions import Type
from ..rewriting import Part
from ..tokens import quoted_name
from ..tree import COMPARISONS, Expression, Form, Role
from .common import redefine, repeatable
from .indexes import comparisons_in

_GIVEN = (Form.STRING, Form.NUMBER, Form.PARAMETER)
_HAVE_NO_NULL = (b"range", b"keys", b"labels")


def unwind_nulls(draft: Draft) -> None:
    """UNWIND gives JSON's null, which is not NULL. A property of it is, and needs no help."""
    expressions = draft.expressions
    owners = {each.parts[0] for each in expressions if each.form in (Form.PROPERTY, Form.INDEX)}
    used_whole = {it.word for it in expressions if it.form is Form.VARIABLE and it not in owners}
    # As a property map it is refused, where NULL would make an empty vertex.
    used_whole -= {it.word for it in expressions if it.role is Role.PROPERTIES}
    for clause, variables in draft.facts.variables.items():
        name = clause.names[0] if clause.keyword == b"unwind" else b""
        if name in used_whole and _may_hold_null(draft, clause.items[0]):
            value = b"CASE WHEN jsonb_typeof(%b) <> 'null' THEN %b END" % ((quoted_name(name),) * 2)
            draft.edits.wrap(clause, clause, redefine(variables, {name: value}))


def _may_hold_null(draft: Draft, items: Expression) -> bool:
    whole = draft.facts.taken_from.get(items, items)
    if whole.form is Form.CALL and (whole.word in _HAVE_NO_NULL or items in draft.facts.taken_from):
        return False
    return items.form is Form.PARAMETER or draft.facts.types[items] is Type.JSON


def compare_null_members(draft: Draft) -> None:
    """A comprehension, head() and last() give JSON's null too. A subscript turns it into NULL."""
    # JSON's null equals no literal or parameter anyway, and as it stands the test can use an index.
    equalities = (it for each in draft.clauses for it in comparisons_in(each) if it.word == b"=")
    lookups = {it for it in equalities if any(part.form in _GIVEN for part in it.parts)}
    for test in draft.expressions:
        is_comparison = test.form is Form.INFIX and test.word in COMPARISONS and test not in lookups
        is_choice = test.form is Form.CALL and test.word == b"coalesce"
        for part in test.parts if test.form is Form.NULL_TEST or is_comparison or is_choice else ():
            is_picked = part.form is Form.CALL and part.word in (b"head", b"last")
            if part.form is Form.LOCAL or (is_picked and draft.facts.types[part] is Type.JSON):
                draft.edits.wrap(part, b"[", part, b"][0]")


def count_from_end(draft: Draft) -> None:
    """In a list of vertices or edges, and in SQL's arrays, a negative index finds nothing."""
    for each in draft.expressions:
        if each.form not in (Form.INDEX, Form.SLICE):
            continue
        items, *indexes = each.parts
        if (kind := draft.facts.types[items]) not in (Type.ELEMENTS, Type.ARRAY):
            continue
        for index in (index for index in indexes if index.form is not Form.NUMBER):
            repeatable(draft, each)
            _add_length(
                draft, items, index, b"length(" if kind is Type.ELEMENTS else b"array_size("
            )


def _add_length(draft: Draft, items: Expression, index: Expression, size: bytes) -> None:
    number: list[Part] = [b"(", index, b")::int4"]
    from_end = [size, items, b")::int4 + ", *number]
    draft.edits.wrap(
        index, b"CASE WHEN ", *number, b" < 0 THEN ", *from_end, b" ELSE ", *number, b" END"
    )
