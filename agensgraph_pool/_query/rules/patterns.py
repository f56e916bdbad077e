"""Rules for patterns: arrows, variables that are already bound, and variable-length edges."""

import re

from ...errors import ParameterError, UnsafeStatement
from ..binding import MUST_BE_MAP, MUST_BE_PRESENT
from ..draft import Draft
from ..parser import RESERVED
from ..tokens import word_set
from ..tree import (
    PROJECTIONS,
    Form,
    Span,
)
from .common import spell_out_star, within, without_casts

_ARROW = re.compile(
    rb"""--+ (?: >?[(\[] | >\s*+\(
    | \s++ \( \s*+ \w*+ \s*+ (?: [:{$] [^)]*+ )? \) \s*+
      (?: $ | [-<,);] | (?: match|optional|where|with|return|set|remove|delete|detach|create|merge
                          |unwind ) \b ) )""",
    re.VERBOSE | re.IGNORECASE,
)
_BEFORE_VERTEX = RESERVED | word_set("insert filter xor")


def refuse_arrow_comments(draft: Draft) -> None:
    tokens = draft.tokens
    for before, comment in tokens.comments:
        closer = before - (tokens[before] == b"<")
        if tokens[closer] != b")" or not _ARROW.match(comment):
            continue
        word = tokens.partners.get(closer, 0) - 1
        if tokens[word] in _BEFORE_VERTEX or not tokens.is_name(word):
            raise UnsafeStatement(
                "`--` and `-->` begin a comment, so the server would drop the rest of the line and "
                "run what follows on every match. Write `-[]-` or `-[]->`, or for a comment /* */"
            )


def refuse_merge_of_bound(draft: Draft) -> None:
    for clause in draft.clauses():
        for element in clause.elements() if clause.keyword == b"merge" else ():
            if element in draft.facts.bound and (element.labels or element.properties):
                raise UnsafeStatement(
                    "MERGE cannot give a label or properties to a variable that is already bound: "
                    "it can crash the server. Give MERGE a new variable, or use SET"
                )


def refuse_match_of_bound(draft: Draft) -> None:
    """The server looks for the MATCH that such a variable came from, and crashes if none did."""
    for clause in draft.clauses():
        for element in clause.elements() if clause.keyword == b"match" else ():
            if element not in draft.facts.bound:
                continue
            keyword, name = draft.facts.bound[element] or (None, None)
            if element.labels and (keyword not in (b"match", b"merge") or name != element.name):
                raise UnsafeStatement(
                    "a pattern cannot give a label to a variable that was created, computed or "
                    "renamed: it crashes the server. Leave the label out, or test `label(x)`"
                )
            if element.properties and keyword == b"create":
                raise UnsafeStatement(
                    "a pattern cannot give properties to a variable from CREATE: it crashes "
                    "the server. Test them with WHERE"
                )


def name_long_edges(draft: Draft) -> None:
    """Without a name, the server drops the list of edges that it needs to tell paths apart."""
    for query in draft.queries():
        hidden = False
        for clause in query.clauses:
            for edge in (edge for path in clause.paths if not path.searched for edge in path.edges):
                if edge.variable_length and edge.name is None:
                    bracket = Span(edge.start, edge.start + 1)
                    draft.edits.replace(bracket, b"[", draft.edits.new_name(b"_edges"))
                    hidden = True
            if hidden and clause.keyword in PROJECTIONS:
                spell_out_star(draft, clause)
                hidden = False


def refuse_several_types(draft: Draft) -> None:
    if any(edge.variable_length and edge.labels > 1 for edge in draft.elements()):
        raise UnsafeStatement(
            "the server follows only the first type of a variable-length edge such as `[:a|b*]`. "
            "Give the types a parent with `ALTER ELABEL a INHERIT parent`, and write `[:parent*]`"
        )


def refuse_parameter_as_bound(draft: Draft) -> None:
    if any(edge.parameter_as_bound for edge in draft.elements()):
        raise ParameterError(
            "a parameter cannot be the bound of a path: the server takes it for a property map, "
            "and may crash. Write the number in the text, or write a ceiling and filter with "
            "`length(p) <= %s`"
        )


def check_long_edge_maps(draft: Draft) -> None:
    for edge in draft.elements():
        if not (edge.variable_length and edge.properties):
            continue
        operand, casts = without_casts(edge.properties)
        if any(each.form in (Form.VARIABLE, Form.SUBQUERY) for each in within(operand)):
            raise UnsafeStatement(
                "a variable in the property map of a variable-length edge crashes the server. "
                "Filter afterwards, with `WHERE all(e IN r WHERE e.key = variable)`"
            )
        if operand.form is Form.PARAMETER and {b"jsonb"}.issuperset(casts):
            draft.demand(operand, MUST_BE_MAP)
        elif edge.properties.form is not Form.MAP:
            raise UnsafeStatement(
                "a computed property map on a variable-length edge can crash the server. Write a "
                "map, or pass a dict as a parameter"
            )
        for value in operand.parts:
            if value.form is Form.PARAMETER:
                draft.demand(value, MUST_BE_PRESENT)
