"""Rules for the clauses that follow a write.

The server plans a write as a subquery, which runs only as far as later clauses read from it. They
also see the graph as it was before the statement, unless another write follows them.
"""

from collections.abc import Iterator
from itertools import pairwise, takewhile

from ...errors import UnsafeStatement
from ..draft import Draft
from ..functions import AGGREGATES, GIVE_ROWS, PURE
from ..rewriting import Part
from ..tokens import Tokens, quoted_name, word_set
from ..tree import WRITES, Clause, Expression, Form, Path, Query, Span, operands_of
from .common import TAKE_ALL_ROWS, can_repeat, fresh_rows, named_as, unrepeatable_call, within
from .patterns import refuse_map_on_outer

# No condition is pushed through a SKIP. The function is never called, but it rules out a parallel
# plan, which would leave the write out.
_FENCE = b" SKIP coalesce(0, txid_current())"
_HARMLESS = word_set("create unwind with return")
_MOST_LOOKUPS = 8
_MAY_STOP_EARLY = word_set("where having limit fetch union intersect except )")
_MAY_FOLLOW_FROM = word_set("order group on returning")


def _from_first_write(draft: Draft) -> Iterator[tuple[Query, list[Clause]]]:
    """Each query's clauses from its first write on, or all if one before its NEXT has written."""
    written: set[Query] = set()
    for query in draft.queries:
        if query.upstream and query.upstream[-1] in written:
            start = 0
        elif write := query.first_write:
            start = query.clauses.index(write)
        else:
            continue
        written.add(query)
        yield query, query.clauses[start:]


def _patterns_in(clause: Clause) -> list[Expression]:
    return [each for each in clause.expressions if each.queries]


def _reads_graph(clause: Clause) -> bool:
    return clause.keyword in (b"match", b"call") or bool(_patterns_in(clause))


# Writes that are cut short


def run_writes_whole(draft: Draft) -> None:
    """A WHERE would limit the write itself, and a MATCH or a LIMIT could skip it."""
    for query, clauses in _from_first_write(draft):
        _test_early(draft, clauses)
        has_subquery = any(e.form is Form.SUBQUERY for c in query.clauses for e in c.expressions)
        if has_subquery or any(clause.keyword not in _HARMLESS for clause in query.clauses):
            _fence_writes(draft, clauses)
        for before, clause in zip([None, *clauses], clauses, strict=False):
            _read_all_rows(draft, before, clause)


def _test_early(draft: Draft, clauses: list[Clause]) -> None:
    """No condition passes the fence after a MATCH, so copy later ones to where an index helps."""
    bound_by: dict[bytes | None, Clause] = {}
    for before, clause in pairwise(clauses):
        if clause.keyword == b"match" and not clause.modifier:
            new = [each.name for each in clause.elements() if each not in draft.facts.bound]
            bound_by |= dict.fromkeys(new + [n for it in clause.paths for n in it.names], clause)
        elif clause.keyword == b"where" and before.modifier != b"optional":
            for test in operands_of(clause.items[0], b"and"):
                names = {each.word for each in within(test) if each.form is Form.VARIABLE}
                matches = (bound_by[name] for name in names if name in bound_by)
                match = max(matches, key=lambda each: each.start, default=before)
                if match is not before and can_repeat(draft, test):
                    draft.add_condition(match, b"(", draft.edits.so_far(test), b")")
        elif clause.keyword != b"with" or any(item.alias for item in clause.items):
            bound_by.clear()


def _fence_writes(draft: Draft, clauses: list[Clause]) -> None:
    must_end_first = False
    for clause, after in reversed([*pairwise(clauses)]):
        must_end_first |= after.keyword == b"limit" or _reads_graph(after)
        if clause.keyword in WRITES and (must_end_first or after.keyword not in WRITES):
            if after.keyword != b"finish":
                draft.edits.wrap(clause, clause, _pass_on(draft, clause, must_end_first), _FENCE)
            must_end_first = False


def _pass_on(draft: Draft, write: Clause, must_end_first: bool) -> bytes:
    if write.keyword in (b"create", b"merge") and not write.assignments:
        return TAKE_ALL_ROWS if must_end_first else b" WITH *"
    return b" WITH *, " + fresh_rows(draft, write)  # SET and DELETE take in every row anyway.


def _read_all_rows(draft: Draft, before: Clause | None, clause: Clause) -> None:
    """Make a clause read every row that comes before it."""
    match clause.keyword:
        case b"match":
            _join_after_write(draft, clause)
        case b"where" | b"filter" if not (before and before.paths and clause.keyword == b"where"):
            # As a column, the condition cannot be found false before any row is read.
            kept = draft.new_variable(b"_kept", clause)
            closing = b" THEN true END AS %b SKIP 0 WITH * WHERE %b" % (kept, kept)
            draft.edits.replace(clause, b"WITH *, CASE WHEN ", clause.items[0], closing)
        case b"limit":
            _skip_for_limit_zero(draft, before, clause)
        case b"load":
            raise UnsafeStatement(
                "the server skips a write when a LOAD after it finds no rows. Put the LOAD first"
            )


def _join_after_write(draft: Draft, match: Clause) -> None:
    """An outer join reads its left side whatever its right side holds. Then drop what it missed.

    With a condition on the left side alone, every plan for it also reads that side first.
    """
    written = draft.new_variable(b"_written", match)
    opening = b"WITH *, true AS %b SKIP 0 " % written
    if not match.modifier:
        paths, found = _split_off_lookups(draft, match, written)
        refuse_map_on_outer(draft, paths, found)
        last = draft.where_of(match) or match
        draft.edits.replace(last, last, _only_matched(_proof_of_match(draft, match, paths, found)))
        opening += b"OPTIONAL "
    keyword = Span(match.start, match.start + 1)
    draft.edits.wrap(keyword, opening, keyword)
    draft.add_condition(match, written)


def _split_off_lookups(
    draft: Draft, match: Clause, written: bytes
) -> tuple[list[Path], set[bytes | None]]:
    """Give each leading vertex that is looked up a join of its own. Gives what is left, and them.

    An outer join's right side is joined as a whole, so two of them could be multiplied.
    """
    where = draft.where_of(match)
    conditions = [*operands_of(where.items[0], b"and")] if where else []
    paths = match.paths
    found: set[bytes | None] = set()
    while len(found) < _MOST_LOOKUPS and (own := _lookup(draft, paths, conditions)) is not None:
        vertex, paths = paths[0].elements[0], paths[1:]
        found.add(vertex.name)
        tests = [part for each in own for part in (b" AND (", draft.edits.so_far(each), b")")]
        matched = _only_matched(b"id(%b)" % draft.name_of(vertex, match))
        comma = Span(vertex.stop, vertex.stop + 1)
        draft.edits.replace(comma, b" WHERE ", written, *tests, matched, b"OPTIONAL MATCH ")
    return paths, found


def _lookup(
    draft: Draft, paths: list[Path], conditions: list[Expression]
) -> list[Expression] | None:
    """The first path's own conditions, if it is a new vertex that can be looked up by itself."""
    tokens, vertex = draft.tokens, paths[0].elements[0]
    is_lone = len(paths) > 1 and not paths[0].names and tokens[vertex.stop] == b","
    if not (is_lone and vertex.name) or paths[0].edges or vertex in draft.facts.bound:
        return None
    others = [element for path in paths[1:] for element in path.elements]
    if any(each.name == vertex.name and (each.labels or each.properties) for each in others):
        return None
    later = {each.name for each in others if each not in draft.facts.bound} - {vertex.name}
    later.update(name for path in paths for name in path.names)

    def is_own(span: Span) -> bool:
        names = {tokens.name(index) for index in range(span.start, span.stop)}
        is_alone = vertex.name in names and names.isdisjoint(later)
        return is_alone and not unrepeatable_call(draft, span.start, span.stop)

    own = [*filter(is_own, conditions)]
    return own if (own or vertex.properties) and is_own(vertex) else None


def _proof_of_match(
    draft: Draft, match: Clause, paths: list[Path], found: set[bytes | None]
) -> bytes:
    """What is NULL when the paths are not found."""
    for element in (each for path in paths if not path.searched for each in path.elements):
        if not (element.variable_length or element in draft.facts.bound or element.name in found):
            return b"id(%b)" % draft.name_of(element, match)
    if paths[0].names:
        return quoted_name(paths[0].names[0])
    name, before = draft.new_variable(b"_path", match), paths[0].elements[0].start - 1
    while draft.tokens[before] not in (b"match", b","):
        before -= 1
    draft.edits.wrap(Span(before, before + 1), Span(before, before + 1), b" %b =" % name)
    return name


def _only_matched(test: bytes) -> bytes:
    return b" WITH * SKIP 0 WITH * WHERE %b IS NOT NULL " % test


def _skip_for_limit_zero(draft: Draft, before: Clause | None, limit: Clause) -> None:
    """LIMIT 0 reads no row at all. Skipping every row gives the same, and reads them."""
    if limit.items[0].form is Form.NUMBER and limit.items[0].word.strip(b"0"):
        return
    count = Span(limit.start + 1, limit.stop)
    if_zero: list[Part] = [b" CASE WHEN (", count, b") = 0 THEN "]
    skip = [b"SKIP", *if_zero, b"99999999999999 ELSE "]
    if before and before.keyword in (b"skip", b"offset"):
        draft.edits.replace(before, *skip, Span(before.start + 1, before.stop), b" END")
        skip = []
    else:
        skip.append(b"0 END ")
    draft.edits.replace(limit, *skip, b"LIMIT", *if_zero, b"1 ELSE ", count, b" END")


def refuse_unread_writes(draft: Draft) -> None:
    """Unlike SQL's own writes, a Cypher write in a WITH runs only as far as its rows are read."""
    tokens = draft.tokens
    for command in draft.commands:
        for query in (query for query in command.tree.roots if query.first_write):
            opener = query.clauses[0].start - 1
            is_in_with = tokens[opener] == b"(" and b"with" in tokens.words[command.start : opener]
            if is_in_with and not _is_read_whole(tokens, opener, command.stop):
                raise UnsafeStatement(
                    "a Cypher write in SQL's WITH runs only as far as its rows are read. Make it "
                    "the last query of the WITH, and read all of it: "
                    "`[INSERT INTO ...] SELECT ... FROM name`"
                )


def _is_read_whole(tokens: Tokens, opener: int, stop: int) -> bool:
    """Whether all that follows this query of a WITH is one plain SELECT or TABLE of it."""
    name = opener - 1
    while tokens[name] in (b"as", b"not", b"materialized", b")"):
        name = tokens.partners.get(name, name) - 1
    after = tokens.level(tokens.partners[opener] + 1, stop)
    rest = [tokens[index] for index in after if tokens[index] != b"as"]
    words = [*takewhile(lambda word: word not in _MAY_FOLLOW_FROM, rest)]
    sources = [b"from", tokens[name]], [b"table", tokens[name]]
    reads_it = words[-2:] in sources or (words[-3:-1] in sources and words[-1] != b"(")
    is_plain = _MAY_STOP_EARLY.isdisjoint(rest)
    return reads_it and is_plain and words[0] in (b"insert", b"select", b"table")


# Reads that miss a write


def show_writes_to_reads(draft: Draft) -> None:
    """Put a write that does nothing after the reads, since only a write sees earlier ones."""
    for _, clauses in _from_first_write(draft):
        reads, final = False, None
        for n, clause in enumerate(clauses):
            reads = clause.keyword not in WRITES and (reads or _reads_graph(clause))
            if reads and clause.keyword == b"return":
                final = clauses[n:]
        if final:
            _delete_nothing_before(draft, *final)


def _delete_nothing_before(draft: Draft, final: Clause, *choices: Clause) -> None:
    columns: list[Part] = []
    for pattern in _patterns_in(final):
        column = draft.edits.new_name(b"_pattern")
        columns += [b", ", draft.edits.so_far(pattern), b" AS ", column]
        draft.edits.wrap(pattern, *named_as(pattern, column))
    nothing = draft.new_variable(b"_nothing", final)
    # Without ONLY, the server would lock and plan every label.
    edge = b"(:ag_vertex ONLY)-[%b:ag_edge ONLY]->(:ag_vertex ONLY)" % nothing
    delete = b" OPTIONAL MATCH %b WHERE false DELETE %b " % (edge, nothing)
    draft.edits.wrap(
        final, b"WITH *", *columns, *_enough_rows(draft, final, choices), delete, final
    )


def _enough_rows(draft: Draft, final: Clause, choices: tuple[Clause, ...]) -> list[Part]:
    """A DELETE takes in every row. So where a RETURN keeps only its first, stop before it."""
    counts = {each.keyword: Span(each.start + 1, each.stop) for each in choices}
    calls = {each.word for each in final.expressions if each.form is Form.CALL}
    is_row_for_row = not final.modifier and calls <= PURE - AGGREGATES - GIVE_ROWS
    if not (is_row_for_row and {b"limit"} <= counts.keys() <= {b"skip", b"limit"}):
        return []
    skipped: list[Part] = [b" + (", counts[b"skip"], b")"] if b"skip" in counts else []
    limit = counts[b"limit"]  # LIMIT 0 would not run the writes.
    return [b" LIMIT CASE WHEN (", limit, b") = 0 THEN 1 ELSE ", limit, b" END", *skipped]


def refuse_reads_in_union(draft: Draft) -> None:
    """The sides of a UNION, and the Cypher queries in SQL, do not see each other's writes."""
    for command in draft.commands:
        wrote = False
        for query in (query for query in command.tree.roots if not query.upstream):
            if wrote and any(map(_reads_graph, query.clauses)):
                raise UnsafeStatement(
                    "a side of a UNION, or a later Cypher query in the same SQL, would miss what "
                    "an earlier one wrote. Send them one by one, in a transaction"
                )
            wrote |= query.first_write is not None
