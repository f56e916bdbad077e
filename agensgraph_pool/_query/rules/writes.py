"""Rules for what a clause writes, and for the update that a concurrent one would lose."""

from collections.abc import Callable
from itertools import pairwise

from ...errors import ParameterError, UnsafeStatement
from ..binding import MUST_BE_MAP
from ..draft import Draft
from ..functions import Type
from ..tokens import quoted_name, quoted_string
from ..tree import UPDATES, Assignment, Clause, Expression, Form, Query, Span
from .common import ROW_NUMBER, TAKE_ALL_ROWS, can_repeat, redefine, text_of, without_casts

_ORDER_ROWS = (b"unwind", b"order", b"skip", b"offset", b"limit")
_SEVERAL_WRITERS = (
    "a statement with several writing Cypher queries cannot be guarded against lost updates. "
    "Send them one by one in a transaction, or set guard_updates=False"
)


def guard_updates(draft: Draft) -> None:
    """Turn a lost update into a serialization failure.

    When SET or REMOVE is a query's first write and meets a concurrent update, the server
    overwrites that update with values computed from the old row. Any later write raises 40001. So
    the query is given an earlier write: a copy of its opening clauses and a SET of the same
    variable, under `WHERE false`. The planner drops the copy, which needs no further privilege.
    """
    for command in draft.commands:
        writers = [(query, write) for query in command.tree.queries if (write := query.first_write)]
        for query, write in writers if command.runs else ():
            if write.keyword not in UPDATES or write is query.clauses[0]:
                continue
            # The guard shifts a query's command ids, and so what it sees of another's writes.
            if len(writers) > 1:
                raise UnsafeStatement(_SEVERAL_WRITERS)
            _put_dead_write(draft, query, write)


def _put_dead_write(draft: Draft, query: Query, write: Clause) -> None:
    target = next((each for each in write.expressions if each.form is Form.VARIABLE), None)
    if target is None:
        return
    head = Span(query.clauses[0].start, write.start)
    # count(*) turns no rows into the one row that the query proper starts from.
    dead = b" WITH %(v)b WHERE false SET %(v)b = {} WITH %(v)b WHERE false WITH count(*) AS %(n)b "
    column = draft.new_variable(b"_update_guard", query.clauses[0])
    names = {b"v": draft.tokens.source(target.start), b"n": column}
    draft.edits.wrap(head, head, dead % names, head)


NO_MAP = "SET needs a map"
GAVE_NO_MAP = (
    "the operand of `SET x =` or `SET x +=` was NULL or not a map, so the statement was undone. "
    "For one that may be missing, write coalesce(operand, {})"
)
_NOT_A_MAP = (
    "the operand of `SET x =` or `SET x +=` must be a map: anything else crashes the server or "
    "corrupts the element. Write a map, or pass a dict to execute_query()"
)


def check_whole_maps(sign: bytes) -> Callable[[Draft], None]:
    def rule(draft: Draft) -> None:
        for clause in draft.clauses:
            for assignment in clause.assignments:
                is_whole = assignment.target.form not in (Form.PROPERTY, Form.INDEX, Form.SLICE)
                if assignment.sign == sign and is_whole and assignment.value.form is not Form.MAP:
                    _check_map(draft, assignment)

    return rule


def _check_map(draft: Draft, assignment: Assignment) -> None:
    operand, casts = without_casts(assignment.value)
    if operand.form is Form.PARAMETER and {b"json", b"jsonb"}.issuperset(casts):
        draft.demand(operand, MUST_BE_MAP)
    elif operand.form is Form.PARAMETER or _is_other_literal(draft, operand, casts):
        raise ParameterError(_NOT_A_MAP)
    # Cypher has no way to raise, so this fails on a setting that cannot exist, and quotes no value.
    check = b""")::jsonb, 'strict $ ? (@.type() == "object")', {}, true), current_setting('%b'))"""
    opening = b"coalesce(jsonb_path_query_first(("
    draft.edits.wrap(assignment, opening, assignment, check % NO_MAP.encode())


def _is_other_literal(draft: Draft, operand: Expression, casts: list[bytes]) -> bool:
    """Whether it is a literal that is no map, as client-side binding makes of a parameter."""
    # In Cypher a string cast to jsonb is still a string. Only a cast to json parses it.
    if operand.form is Form.STRING and casts[-1:] == [b"json"]:
        return not draft.tokens.source(operand.start).lstrip(b"Ee' \t\r\n").startswith(b"{")
    return operand.form in (Form.STRING, Form.NUMBER, Form.CONSTANT, Form.LIST, Form.PREFIX)


def spell_out_additions(draft: Draft) -> None:
    """When the server analyses a prepared `SET n += x` again, it reads `SET n = x`.

    Any ANALYZE causes that. The text that takes its place is what the server makes of `+=`.
    """
    for clause in draft.clauses:
        for each in clause.assignments:
            if each.sign == b"+=" and each.target.form is Form.VARIABLE:
                variable = draft.tokens.source(each.target.start)
                draft.edits.replace(Span(each.start - 1, each.start), b"=")
                draft.edits.wrap(each, b"jsonb_concat(properties(%b), " % variable, each, b")")


def unquote_set_keys(draft: Draft) -> None:
    """`SET n['k'] = 1` stores the key with JSON's quotes around it."""
    for clause in draft.clauses:
        removed = clause.items if clause.keyword == b"remove" else []
        for target in [*removed, *(each.target for each in clause.assignments)]:
            while target.form in (Form.INDEX, Form.PROPERTY):
                for key in target.parts[1:]:
                    if key.form is not Form.NUMBER:
                        draft.edits.wrap(key, b"(", key, b")::text")
                target = target.parts[0]


def set_within_merge(draft: Draft) -> None:
    """When several rows reach one element, SET keeps only the first. MERGE's own SET takes all."""
    for query in draft.queries:
        kept = query.clauses[:2]
        for clause in query.clauses[2:]:
            reads = any(each.form is Form.SUBQUERY for each in clause.expressions)
            if ((merge := kept[-1]).keyword, clause.keyword) == (b"merge", b"set") and not reads:
                draft.edits.replace(clause, b"ON CREATE ", clause, b" ON MATCH ", clause)
                # The other rules must see one clause, as the server will.
                merge.stop = clause.stop
                merge.assignments += clause.assignments
                merge.expressions += clause.expressions
                draft.clauses.remove(clause)
            else:
                kept.append(clause)
        query.clauses = kept


def make_parents(draft: Draft) -> None:
    """`SET n.a.b = 1` does nothing where `a` is missing. So an item before it makes that map."""
    for clause in draft.clauses:
        found: dict[object, tuple[Expression, Expression, list[Expression]]] = {}
        for each in clause.assignments:
            # MERGE's ON CREATE and ON MATCH each need their own.
            if draft.tokens[each.target.start - 1] == b"set" or not found:
                item_list = each
            for parent in _parents(each.target):
                key = item_list, text_of(draft, parent)
                found.setdefault(key, (each.target, parent, []))[2].append(each.value)
        for target, parent, values in reversed(found.values()):
            # A NULL removes its key, and must leave no empty map behind.
            tests = [
                part
                for it in values
                for part in (b" OR (", it if can_repeat(draft, it) else b"true", b") IS NOT NULL")
            ]
            opening = [parent, b" = coalesce(", parent, b", CASE WHEN false", *tests]
            draft.edits.wrap(target, *opening, b" THEN {} END), ", target)


def _parents(target: Expression) -> list[Expression]:
    """The maps that hold a target, from the outermost. None where a list may be among them."""
    chain = [target]
    while chain[-1].parts:
        chain.append(chain[-1].parts[0])
    keys = [it.parts[1].form for it in chain if it.form is Form.INDEX]
    is_computed = target.form is Form.INDEX and keys[0] is not Form.NUMBER
    return chain[-2:0:-1] if {Form.STRING}.issuperset(keys[is_computed:]) else []


def refuse_missing_ends(draft: Draft) -> None:
    for clause in draft.clauses:
        if clause.keyword in (b"create", b"merge"):
            ends = (vertex for path in clause.paths if path.edges for vertex in path.vertices)
            if vertex := next((each for each in ends if each in draft.facts.missing), None):
                name = (vertex.name or b"").decode(errors="replace")
                raise UnsafeStatement(
                    f"an edge cannot be made to `{name}`, which may be NULL or was deleted: the "
                    "server would store a wrong edge, or crash. Use MATCH, or add "
                    f"`WITH ... WHERE {name} IS NOT NULL`"
                )


def separate_deletes(draft: Draft) -> None:
    """The server joins adjacent DELETE clauses, and drops the first if only one has DETACH."""
    for first, second in draft.neighbours():
        if first.keyword == second.keyword == b"delete" and first.modifier != second.modifier:
            draft.edits.wrap(first, first, b" WITH *")


def settle_named_paths(draft: Draft) -> None:
    """An update of the far end of a named variable-length path is lost without a WITH."""
    for query in draft.queries:
        along_path = False
        for before, clause in pairwise(query.clauses):
            along_path |= any(
                path.names and any(edge.variable_length for edge in path.edges)
                for path in before.paths
            )
            along_path &= before.keyword != b"with"
            if along_path and (clause.keyword in UPDATES or clause.assignments):
                draft.edits.wrap(before, before, b" WITH *")
                along_path = False


def match_before_writing(draft: Draft) -> None:
    """A MATCH runs on while DELETE or MERGE writes, sees that, and misses or invents rows."""
    for query in draft.queries:
        vertices, edges, ordered = 0, False, None
        for before, clause in pairwise(query.clauses):
            if before.keyword == b"match":
                vertices += len(before.paths) + (before is not query.clauses[0])
                edges |= any(path.edges for path in before.paths)
            elif before.keyword != b"where":
                ordered = clause if before.keyword in _ORDER_ROWS and clause.paths else None
            edges |= bool(before.queries) or any(each.queries for each in before.expressions)
            if before.keyword in UPDATES:  # SET and REMOVE take in every row anyway.
                vertices, edges = 0, False
            if _disturbs_match(draft, clause, vertices, edges):
                once = _each_once(draft, clause) if clause is query.clauses[-1] else b""
                draft.edits.wrap(before, before, once, _in_order_before(draft, ordered, clause))
                vertices, edges = 0, False


def _each_once(draft: Draft, write: Clause) -> bytes:
    """DETACH DELETE visits all of a vertex's edges again for each row that holds it."""
    names = dict.fromkeys(quoted_name(it.word) for it in write.items)
    types = {(it.form, draft.facts.types[it]) for it in write.items}
    is_plain = write.modifier == b"detach" and types == {(Form.VARIABLE, Type.ELEMENT)}
    return b" WITH DISTINCT " + b", ".join(names) if is_plain else b""


def _in_order_before(draft: Draft, match: Clause | None, write: Clause) -> bytes:
    """A join may shuffle the rows of an UNWIND or a sort, and the last must win in a MERGE."""
    if not (match and match.keyword == b"match" and write.assignments):
        return TAKE_ALL_ROWS
    row = draft.new_variable(b"_row", match)
    draft.edits.wrap(match, b"WITH *, %b AS %b " % (ROW_NUMBER, row), match)
    return b" WITH * ORDER BY %b, %b" % (row, ROW_NUMBER)


def _disturbs_match(draft: Draft, write: Clause, vertices: int, edges: bool) -> bool:
    if write.keyword == b"delete":
        return edges or vertices > 1
    if write.keyword == b"merge":
        makes_vertex = any(each not in draft.facts.bound for each in write.paths[0].vertices)
        return edges or (vertices > 0 and (makes_vertex or bool(write.assignments)))
    return False


def restore_nulls(draft: Draft) -> None:
    """SET turns a NULL vertex or edge into one of NULL fields, which is not NULL and can crash."""
    for clause, after in draft.neighbours():
        nullable = draft.facts.nullable.get(clause) if clause.keyword in UPDATES else None
        if nullable and after.keyword not in (clause.keyword, b"finish"):
            test = b"CASE WHEN id(%b) IS NOT NULL THEN %b END"
            restored = {name: test % ((quoted_name(name),) * 2) for name in nullable}
            draft.edits.wrap(clause, clause, redefine(draft.facts.variables[clause], restored))


def check_graph_is_no_schema(draft: Draft) -> None:
    """With the name of a plain schema, only IF NOT EXISTS keeps the server from refusing it."""
    tokens = draft.tokens
    for command in draft.commands:
        start, name = command.start, command.start + 5
        if (
            tokens.words[start:name] == b"create graph if not exists".split()
            and name < command.stop
        ):
            rest = tokens.text[tokens.spans[name][0] : tokens.spans[command.stop - 1][1]]
            body = (
                b"BEGIN IF EXISTS (SELECT FROM pg_catalog.ag_graph WHERE graphname = %b::name) THEN"
                b" CREATE GRAPH IF NOT EXISTS %b; ELSE CREATE GRAPH %b; END IF; END"
            ) % (quoted_string(tokens.name(name)), rest, rest)
            draft.edits.replace(command, b"DO ", quoted_string(body))
