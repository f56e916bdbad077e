"""Rules for what the server stores: indexes, which queries must fit, and views."""

from collections.abc import Container, Iterator

from ...errors import UnsafeStatement
from ..draft import Draft
from ..functions import Type
from ..rewriting import Part
from ..tokens import Tokens
from ..tree import COMPARISONS, Clause, Expression, Form, Query, Span, operands_of
from .common import within

_INDEXED = COMPARISONS - {b"<>", b"!="} | {b"in"}
_FILTERS = (b"where", b"filter")
_INPUTS = (Form.VARIABLE, Form.SUBQUERY)
_NOT_SQL = (Form.PROPERTY, Form.LIST, Form.MAP, Form.COMPREHENSION)


def test_type_first(draft: Draft, functions: Container[bytes], kind: bytes) -> set[Expression]:
    """An index serves only the very expression that it holds, so `toLower(n.k)` stays as it is.

    In a condition or an index, a test of the property's type comes before the call.
    Gives the properties that are so tested.
    """
    tested = set()

    def tests_for(operands: list[Expression]) -> list[Part]:
        # The planner runs cheaper tests first, and no condition on a call is as cheap as one call.
        path = b""", 'strict $ ? (@.type() == "%b")') AND """ % kind
        found = [*filter(None, (_property_in(draft, each, functions) for each in operands))]
        tested.update(found)
        return [part for each in found for part in (b"jsonb_path_exists_opr(", each, path)]

    for query in draft.queries:
        for before, clause in zip([None, *query.clauses], query.clauses, strict=False):
            if clause.modifier == b"index":
                _make_partial(draft, clause, functions, tests_for(clause.items))
            elif before and clause.keyword in _FILTERS:
                for test, operands in _comparisons(draft, query, before, clause):
                    if tests := tests_for(operands):
                        draft.edits.wrap(test, b"(", *tests, test, b")")
    return tested


def _comparisons(
    draft: Draft, query: Query, match: Clause, where: Clause
) -> Iterator[tuple[Expression, list[Expression]]]:
    """The comparisons that an index can serve, each with the operands that a test can protect.

    A join computes its key first, so there the test must be sure to go to the label's own scan.
    """
    is_split = len(match.paths) > 1 and query.first_write and query.first_write.start < match.start
    scanned = {
        each.name for each in match.elements() if not (each in draft.facts.bound or is_split)
    }
    conjuncts = set(operands_of(where.items[0], b"and"))
    for test in comparisons_in(where):
        inputs = [{it.word for it in within(side) if it.form in _INPUTS} for side in test.parts]
        sides = zip(test.parts, inputs, reversed(inputs), strict=True)
        is_pushed = test in conjuncts
        yield test, [it for it, own, other in sides if not other or (is_pushed and own <= scanned)]


def comparisons_in(clause: Clause) -> list[Expression]:
    """The tests of a WHERE that an index could serve. False and NULL both drop the row there."""
    tests = operands_of(clause.items[0], b"and", b"or") if clause.keyword in _FILTERS else ()
    return [test for test in tests if test.form is Form.INFIX and test.word in _INDEXED]


def as_indexed(draft: Draft) -> set[Expression]:
    """The expressions of an index, and those that must be spelled like them to use it."""
    tests = (test for clause in draft.clauses for test in comparisons_in(clause))
    return draft.facts.stored.union(*map(within, tests))


def _property_in(draft: Draft, call: Expression, functions: Container[bytes]) -> Expression | None:
    """The property of a vertex or an edge that these functions alone are applied to."""
    argument = call
    while argument.form is Form.CALL and argument.word in functions and argument.parts:
        if any(other.form is not Form.STRING for other in argument.parts[1:]):
            return None
        argument = argument.parts[0]
    owner = argument
    while owner.form is Form.PROPERTY:
        owner = owner.parts[0]
    is_held = draft.facts.types[owner] is Type.ELEMENT and owner is not argument
    is_property = owner.form is Form.VARIABLE and (is_held or owner in draft.facts.stored)
    return argument if is_property and argument is not call else None


def _make_partial(
    draft: Draft, index: Clause, functions: Container[bytes], tests: list[Part]
) -> None:
    """The index leaves out the values of other types."""
    tokens = draft.tokens
    rest = Span(tokens.find(b"where", index.start, index.stop) + 1, index.stop)
    if any(tokens[n] in functions and tokens[n + 1] == b"(" for n in range(rest.start, rest.stop)):
        raise UnsafeStatement(
            "a function such as toLower() or abs() in an index's WHERE crashes the server on a "
            "value of another type. Compare the property itself"
        )
    if tests and rest.start < rest.stop:
        draft.edits.wrap(rest, *tests, b"(", rest, b")")
    elif tests:
        draft.edits.wrap(index, index, b" WHERE ", *tests, b"true")


def refuse_unrestorable_views(draft: Draft) -> None:
    """A view is dumped as SQL, which has no lists, maps or properties. The rules write some."""
    words = draft.tokens.words
    heads = (words[each.start : each.start + 5] for each in draft.commands)
    is_view = any(head[:1] == [b"create"] and b"view" in head and head[1] != b"(" for head in heads)
    if is_view and not any(each.form in _NOT_SQL for each in draft.expressions):
        sent = Tokens(draft.edits.apply(), draft.tokens.standard_strings).words
        if any(sent.count(bracket) > words.count(bracket) for bracket in (b"[", b"{")):
            raise UnsafeStatement(
                f"with the guards {', '.join(draft.guards)} in it, this view could not be restored "
                "from a dump. Return the plain values from its Cypher, and compute in its SQL"
            )
