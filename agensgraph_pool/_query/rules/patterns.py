"""Rules for patterns: arrows, variables that are already bound, and variable-length edges."""

import re
from collections.abc import Container, Iterator
from itertools import pairwise

from ...errors import ParameterError, UnsafeStatement
from ..binding import MUST_BE_MAP, MUST_BE_PRESENT
from ..draft import Draft
from ..parser import RESERVED
from ..rewriting import Part
from ..tokens import quoted_name, word_set
from ..tree import Clause, Element, Expression, Form, Path, Span
from .common import named_as, redefine, within, without_casts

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
    for clause in draft.clauses:
        for element in clause.elements() if clause.keyword == b"merge" else ():
            if element in draft.facts.bound and (element.labels or element.properties):
                raise UnsafeStatement(
                    "MERGE cannot give a label or properties to a variable that is already bound: "
                    "it can crash the server. Leave them out, as in `MERGE (a)-[:e]->(b)`"
                )


def refuse_match_of_bound(draft: Draft) -> None:
    """The server looks for the MATCH that a bound variable came from, and crashes if none did."""
    for clause in draft.clauses:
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


def refuse_maps_in_subqueries(draft: Draft) -> None:
    """The server reads an OPTIONAL MATCH, and a pattern in an expression, as a subquery."""
    inner = [query.clauses[0] for each in draft.expressions for query in each.queries or ()]
    for clause in {*inner, *(each for each in draft.clauses if each.modifier == b"optional")}:
        refuse_map_on_outer(draft, clause.paths, ())


def refuse_map_on_outer(draft: Draft, paths: list[Path], also_outer: Container[object]) -> None:
    """For an outer variable's map the server reads the subquery's first table, or crashes.

    A new vertex is a table, and so is a single edge with a direction.
    """
    tokens = draft.tokens

    def is_outer(element: Element) -> bool:
        return element in draft.facts.bound or element.name in also_outer

    if not any(each.properties and is_outer(each) for path in paths for each in path.elements):
        return
    joined = (each for path in paths[:1] if not path.searched for each in path.elements)
    if first := next((each for each in joined if not is_outer(each)), None):
        is_directed = tokens[first.start - 2] == b"<" or tokens[first.stop] == b"->"
        if tokens[first.start] == b"(" or (is_directed and not first.variable_length):
            return
    raise UnsafeStatement(
        "this pattern cannot give properties to a variable that is already bound: it can crash "
        "the server. Test them with WHERE"
    )


def refuse_comprehension_in_pattern(draft: Draft) -> None:
    if any(element.is_local for element in draft.elements):
        raise UnsafeStatement(
            "the server takes a comprehension's variable in a pattern for a new one, which matches "
            "everything. UNWIND the list instead"
        )


def _variable_length_edges(clause: Clause) -> Iterator[tuple[Element, Element]]:
    """Each variable-length edge, after the vertex that its search starts from."""
    for path in (path for path in clause.paths if not path.searched):
        yield from (pair for pair in pairwise(path.elements) if pair[1].variable_length)


def name_variable_length_edges(draft: Draft) -> None:
    """For an unnamed variable-length edge, the server drops the list that tells paths apart."""
    for clause in draft.clauses:
        for _, edge in _variable_length_edges(clause):
            draft.name_of(edge, clause)


def search_for_each_row(draft: Draft) -> None:
    """The server does not know that a search depends on its start, and may reuse another row's.

    A condition on both, though always true, tells it so.
    """
    in_brackets = {
        each.queries[0].clauses[0]: each
        for each in draft.expressions
        if each.queries and draft.tokens[each.start + 1] == b"("
    }
    for clause in draft.clauses:
        ties = b" AND ".join(
            b"(%b IS NULL OR id(%b) IS NOT NULL)"
            % (draft.name_of(edge, clause), draft.name_of(start, clause))
            for start, edge in (
                _variable_length_edges(clause) if clause.keyword == b"match" else ()
            )
        )
        if ties and clause in in_brackets:
            _count_in_sql(draft, in_brackets[clause], ties)
            _search_by_levels(draft, in_brackets[clause], clause)
        elif ties:
            draft.add_condition(clause, ties)
    _count_in_braces(draft)


def _count_in_sql(draft: Draft, test: Expression, condition: bytes) -> None:
    """size() and exists() take no WHERE.

    Counting also cures exists(), whose next search would go on from where the last one stopped.
    """
    column = b'count(*) > 0 AS "exists"' if test.word == b"exists" else b"count(*)"
    pattern = Span(test.start + 2, test.stop - 1)
    closing = b" WHERE %b RETURN 1) AS _paths)" % condition
    draft.edits.replace(test, b"(SELECT %b FROM (MATCH " % column, pattern, closing)


_BY_LEVELS = b"""
    , _hops (_from, _to) AS (%(hops)b)
    SELECT EXISTS (WITH RECURSIVE _reached (%(vertex)b, _depth) AS (
        SELECT id(%(start)b), 0 UNION
        SELECT _to, %(depth)b FROM _reached, LATERAL
        (SELECT _to FROM _hops WHERE _from = %(vertex)b OFFSET 0) AS _next WHERE %(goes_on)b)
    SELECT FROM _reached WHERE _depth >= %(least)b AND CASE WHEN EXISTS (SELECT FROM (MATCH """


def _search_by_levels(draft: Draft, test: Expression, clause: Clause) -> None:
    """Counting follows every path. From a bound vertex, SQL visits each once and can stop early."""
    tokens, (first, edge, last, *more) = draft.tokens, clause.paths[0].elements
    start, end = (first, last) if first in draft.facts.bound else (last, first)
    least, most = edge.bounds
    is_plain = start in draft.facts.bound and not (more or edge.properties or edge.name)
    if test.word != b"exists" or not is_plain or least not in (b"0", b"1"):
        return
    points_to = {b"<": first}.get(tokens[edge.start - 2]) or {b"->": last}.get(tokens[edge.stop])
    ways = {end: b"TABLE _edges", start: b"SELECT _end, _start FROM _edges"}
    vertex, origin = draft.edits.new_name(b"_vertex"), draft.name_of(start, clause)
    search = _BY_LEVELS % {
        b"hops": ways[points_to] if points_to else b" UNION ALL ".join(ways.values()),
        b"vertex": vertex,
        b"start": origin,
        b"depth": b"_depth + 1" if most else b"1",
        b"goes_on": b"_depth < " + most if most else b"true",
        b"least": least,
    }
    label = [Span(edge.start + 1, tokens.words.index(b"*", edge.start))] if edge.labels else []
    # Without a direction a walk comes back along its own edge, so for the start the count decides.
    is_path: list[Part] = [b"true"] if points_to else [vertex, b" <> id(%b) OR " % origin, test]
    parts: list[Part] = [b"(WITH _edges AS NOT MATERIALIZED (MATCH ()-[_edge", *label, b"]->() "]
    parts += [b'RETURN "start"(_edge) AS _start, "end"(_edge) AS _end)', search, start, b", "]
    parts += [end, b" WHERE id(%b) = %b RETURN 1) AS _ends)" % (draft.name_of(end, clause), vertex)]
    draft.edits.wrap(test, *parts, b" THEN ", *is_path, b" END))")


def _count_in_braces(draft: Draft) -> None:
    """`EXISTS { }` becomes a count, as exists() does in `_count_in_sql`."""
    for test in draft.expressions:
        clauses = (clause for query in test.queries or () for clause in query.clauses)
        is_braced = test.word == b"exists" and draft.tokens[test.start + 1] == b"{"
        if is_braced and any(edge for clause in clauses for edge in _variable_length_edges(clause)):
            body = Span(test.start + 1, test.stop)
            draft.edits.replace(test, *named_as(test, b"COUNT ", body, b" > 0"))


def tie_weights(draft: Draft) -> None:
    """A condition on dijkstra()'s total weight alone is applied to the weight of each edge.

    In the MATCH's own WHERE, the weight is made to depend on the path. For later clauses it is
    made volatile, which costs less: no condition is pushed through such a column.
    """
    for clause in draft.clauses:
        paths = {each.names[1]: each.names[0] for each in clause.paths if len(each.names) == 2}
        where = draft.where_of(clause)
        for each in where.expressions if where else ():
            if each.form is Form.VARIABLE and each.word in paths:
                test = b"CASE WHEN %b IS NOT NULL THEN " % quoted_name(paths[each.word])
                draft.edits.wrap(each, test, each, b" END")
        if paths and (variables := draft.facts.variables.get(clause)):
            weights = {it: b"CASE WHEN random() < 2 THEN %b END" % quoted_name(it) for it in paths}
            draft.edits.wrap(where or clause, where or clause, redefine(variables, weights))


def never_prepare_search(draft: Draft) -> None:
    """A prepared dijkstra() has lost its weight when it is analysed again, and fails."""
    draft.may_prepare = False


def notice_new_labels(draft: Draft) -> None:
    """The plan of a variable-length edge never learns of a label that is made after it.

    A pattern of any edge, though the planner drops it, ties the plan to the graph's edge labels.
    """
    outermost = {clause for query in draft.roots for clause in query.clauses}
    for clause in draft.clauses:
        if not any(edge.labels for _, edge in _variable_length_edges(clause)):
            continue
        if clause in outermost:
            last = draft.where_of(clause) or clause
            draft.edits.wrap(last, last, b" WITH * WHERE true OR exists(()-[]->())")
        else:
            draft.may_prepare = False


def refuse_several_types(draft: Draft) -> None:
    if any(edge.variable_length and edge.labels > 1 for edge in draft.elements):
        raise UnsafeStatement(
            "the server follows only the first type of a variable-length edge such as `[:a|b*]`. "
            "Give the types a parent with `ALTER ELABEL a INHERIT parent`, and write `[:parent*]`"
        )


def refuse_parameter_as_bound(draft: Draft) -> None:
    if any(edge.parameter_as_bound for edge in draft.elements):
        raise ParameterError(
            "a parameter cannot be the bound of a path: the server takes it for a property map, "
            "and may crash. Write the number in the text, as in `*1..2`"
        )


def check_variable_length_maps(draft: Draft) -> None:
    for edge in draft.elements:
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
