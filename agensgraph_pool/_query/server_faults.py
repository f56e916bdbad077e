"""The server's faults: what to look for, on which servers, and the rewrite or the refusal.

The table is at the end. docs/server-faults.md says the same for users.
"""

import re
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import NamedTuple

import psycopg

from ..errors import ParameterError, UnsafeStatement
from .binding import MUST_BE_MAP, MUST_BE_PRESENT
from .draft import Draft
from .functions import AGGREGATES, GIVE_ROWS, PURE, TAKE_NUMBERS, UNREPEATABLE, Type
from .parser import RESERVED
from .rewriting import Part
from .tokens import STRING, quoted_name, quoted_string, word_set
from .tree import (
    ARITHMETIC,
    PROJECTIONS,
    UPDATES,
    Assignment,
    Clause,
    Expression,
    Form,
    Query,
    Role,
    Span,
)

Version = tuple[int, int]


class Fault(NamedTuple):
    signs: frozenset[bytes]
    """Words without which a statement cannot meet it. They decide for one that we cannot read."""
    rule: Callable[[Draft], None] | None
    """Edits the draft, or raises."""
    fixed_in: Version | None = None
    probe: bytes | None = None
    """A harmless query that gives true where the fault is absent."""


def explain_error(error: psycopg.Error) -> psycopg.Error | None:
    """What the server's error means, if a check that a rule wrote raised it."""
    message = error.diag.message_primary or ""
    if error.sqlstate == "42704" and _NO_MAP in message:
        return psycopg.DataError(_GAVE_NO_MAP)
    if f" {_NO_STRING} (jsonb" in message:
        return psycopg.DataError(_GAVE_NO_STRING)
    if error.sqlstate == "42704" and (unmet := _UNMET_NEED.search(message)):
        return psycopg.DataError(f"{unmet[0]}, and was given another kind of value")
    return None


# Arrows that are comments

_ARROW = re.compile(
    rb"""--+ (?: >?[(\[] | >\s*+\(
    | \s++ \( \s*+ \w*+ \s*+ (?: [:{$] [^)]*+ )? \) \s*+
      (?: $ | [-<,);] | (?: match|optional|where|with|return|set|remove|delete|detach|create|merge
                          |unwind ) \b ) )""",
    re.VERBOSE | re.IGNORECASE,
)
_BEFORE_VERTEX = RESERVED | word_set("insert filter xor")


def _refuse_arrow_comments(draft: Draft) -> None:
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


# Lost updates

_SEVERAL_WRITERS = (
    "a statement with several writing Cypher queries cannot be guarded against lost updates. "
    "Send them one by one in a transaction, or set guard_updates=False"
)


def _guard_updates(draft: Draft) -> None:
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
    names = {b"v": draft.tokens.source(target.start), b"n": draft.edits.new_name(b"_update_guard")}
    first = query.clauses[query.clauses[1].keyword == b"where"]
    # The guard's column comes from the copy, and goes again after the first clause.
    draft.edits.wrap(head, head, dead % names, head)
    if variables := draft.facts.first_variables.get(query):
        draft.edits.replace(first, first, b" WITH ", b", ".join(map(quoted_name, variables)))
    elif projection := next((each for each in query.clauses if each.keyword in PROJECTIONS), None):
        _spell_out_star(draft, projection)


def _stars(clause: Clause) -> list[Expression]:
    return [item for item in clause.items if item.form is Form.STAR]


def _star_names(draft: Draft, clause: Clause) -> list[bytes]:
    if not (names := draft.facts.stars.get(clause)):
        raise UnsafeStatement(
            "the pool must add a variable to this query to avoid a fault of the server, and cannot "
            "tell what `*` stands for. Name the variables or values in its place"
        )
    return names


def _spell_out_star(draft: Draft, clause: Clause) -> None:
    """Keep a variable of ours out of a projection."""
    for star in _stars(clause):
        draft.edits.replace(star, b", ".join(map(quoted_name, _star_names(draft, clause))))


# Other writes

_NO_MAP = "SET needs a map"
_GAVE_NO_MAP = (
    "the operand of `SET x =` or `SET x +=` was NULL or not a map, so the statement was undone. "
    "For one that may be missing, write coalesce(operand, {})"
)
_NOT_A_MAP = (
    "the operand of `SET x =` or `SET x +=` must be a map: anything else crashes the server or "
    "corrupts the element. Write a map, or pass a dict to execute_query()"
)


def _check_whole_maps(sign: bytes) -> Callable[[Draft], None]:
    def rule(draft: Draft) -> None:
        for clause in draft.clauses():
            for assignment in clause.assignments:
                is_whole = assignment.target.form not in (Form.PROPERTY, Form.INDEX, Form.SLICE)
                if assignment.sign == sign and is_whole and assignment.value.form is not Form.MAP:
                    _check_map(draft, assignment)

    return rule


def _check_map(draft: Draft, assignment: Assignment) -> None:
    operand, casts = _without_casts(assignment.value)
    if operand.form is Form.PARAMETER and {b"json", b"jsonb"}.issuperset(casts):
        draft.demand(operand, MUST_BE_MAP)
    elif operand.form is Form.PARAMETER or _is_other_literal(draft, operand, casts):
        raise ParameterError(_NOT_A_MAP)
    # Cypher has no way to raise, so this fails on a setting that cannot exist, and quotes no value.
    check = b""")::jsonb, 'strict $ ? (@.type() == "object")', {}, true), current_setting('%b'))"""
    opening = b"coalesce(jsonb_path_query_first(("
    draft.edits.wrap(assignment, opening, assignment, check % _NO_MAP.encode())


def _without_casts(expression: Expression) -> tuple[Expression, list[bytes]]:
    casts = []
    while expression.form is Form.CAST:
        casts.append(expression.word)
        expression = expression.parts[0]
    return expression, casts


def _is_other_literal(draft: Draft, operand: Expression, casts: list[bytes]) -> bool:
    """Client-side binding turns parameters into these."""
    # In Cypher a string cast to jsonb is still a string. Only a cast to json parses it.
    if operand.form is Form.STRING and casts[-1:] == [b"json"]:
        return not draft.tokens.source(operand.start).lstrip(b"Ee' \t\r\n").startswith(b"{")
    return operand.form in (Form.STRING, Form.NUMBER, Form.CONSTANT, Form.LIST, Form.PREFIX)


def _spell_out_additions(draft: Draft) -> None:
    """When the server analyses a prepared `SET n += x` again, it reads `SET n = x`.

    Any ANALYZE causes that. The text that takes its place is what the server makes of `+=`.
    """
    for clause in draft.clauses():
        for each in clause.assignments:
            if each.sign == b"+=" and each.target.form is Form.VARIABLE:
                variable = draft.tokens.source(each.target.start)
                draft.edits.replace(Span(each.start - 1, each.start), b"=")
                draft.edits.wrap(each, b"jsonb_concat(properties(%b), " % variable, each, b")")


def _unquote_set_keys(draft: Draft) -> None:
    """`SET n['k'] = 1` stores the key with JSON's quotes around it."""
    for clause in draft.clauses():
        removed = clause.items if clause.keyword == b"remove" else []
        for target in [*removed, *(each.target for each in clause.assignments)]:
            while target.form in (Form.INDEX, Form.PROPERTY):
                for key in target.parts[1:]:
                    if key.form is not Form.NUMBER:
                        draft.edits.wrap(key, b"(", key, b")::text")
                target = target.parts[0]


def _refuse_missing_ends(draft: Draft) -> None:
    for clause in draft.clauses():
        if clause.keyword in (b"create", b"merge"):
            ends = (vertex for path in clause.paths if path.edges for vertex in path.vertices)
            if vertex := next((each for each in ends if each in draft.facts.missing), None):
                name = (vertex.name or b"").decode(errors="replace")
                raise UnsafeStatement(
                    f"an edge cannot be made to `{name}`, which may be NULL or was deleted: the "
                    "server would store a wrong edge, or crash. Use MATCH, or add "
                    f"`WITH ... WHERE {name} IS NOT NULL`"
                )


def _refuse_merge_of_bound(draft: Draft) -> None:
    for clause in draft.clauses():
        for element in clause.elements() if clause.keyword == b"merge" else ():
            if element in draft.facts.bound and (element.labels or element.properties):
                raise UnsafeStatement(
                    "MERGE cannot give a label or properties to a variable that is already bound: "
                    "it can crash the server. Give MERGE a new variable, or use SET"
                )


def _refuse_match_of_bound(draft: Draft) -> None:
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


def _separate_deletes(draft: Draft) -> None:
    """The server joins adjacent DELETE clauses, and drops the first if only one has DETACH."""
    for query in draft.queries():
        for first, second in pairwise(query.clauses):
            if first.keyword == second.keyword == b"delete" and first.modifier != second.modifier:
                draft.edits.wrap(first, first, b" WITH *")


def _settle_named_paths(draft: Draft) -> None:
    """An update of the far end of a named variable-length path is lost without a WITH."""
    for query in draft.queries():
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


def _match_before_writing(draft: Draft) -> None:
    """A MATCH runs on while DELETE or MERGE writes, sees those writes, and misses or invents rows.

    A sort takes in every row first. Its key is one value, which the planner cannot know.
    """
    for query in draft.queries():
        vertices, edges = 0, False
        for before, clause in pairwise(query.clauses):
            if before.keyword == b"match":
                vertices += len(before.paths)
                edges |= any(path.edges for path in before.paths)
            edges |= bool(before.queries) or any(each.queries for each in before.expressions)
            if before.keyword in UPDATES:  # These take in every row themselves.
                vertices, edges = 0, False
            if _disturbs_match(draft, clause, vertices, edges):
                draft.edits.wrap(before, before, b" WITH * ORDER BY clock_timestamp() IS NULL")
                vertices, edges = 0, False


def _disturbs_match(draft: Draft, write: Clause, vertices: int, edges: bool) -> bool:
    if write.keyword == b"delete":
        return edges or vertices > 1
    if write.keyword == b"merge":
        makes_vertex = any(each not in draft.facts.bound for each in write.paths[0].vertices)
        return edges or (vertices > 0 and (makes_vertex or bool(write.assignments)))
    return False


def _restore_nulls(draft: Draft) -> None:
    """SET turns a NULL vertex or edge into one of NULL fields, which is not NULL and can crash."""
    restored = b"CASE WHEN id(%(name)b) IS NOT NULL THEN %(name)b END AS %(name)b"
    for query in draft.queries():
        for clause, following in pairwise(query.clauses):
            variables = draft.facts.updated.get(clause)
            if variables and following.keyword not in (clause.keyword, b"finish"):
                items = (
                    (restored if nullable else b"%(name)b") % {b"name": quoted_name(name)}
                    for name, nullable in variables.items()
                )
                draft.edits.wrap(clause, clause, b" WITH ", b", ".join(items))


def _check_graph_is_no_schema(draft: Draft) -> None:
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


# Variable-length edges


def _name_long_edges(draft: Draft) -> None:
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
                _spell_out_star(draft, clause)
                hidden = False


def _refuse_several_types(draft: Draft) -> None:
    if any(edge.variable_length and edge.labels > 1 for edge in draft.elements()):
        raise UnsafeStatement(
            "the server follows only the first type of a variable-length edge such as `[:a|b*]`. "
            "Give the types a parent with `ALTER ELABEL a INHERIT parent`, and write `[:parent*]`"
        )


def _refuse_parameter_as_bound(draft: Draft) -> None:
    if any(edge.parameter_as_bound for edge in draft.elements()):
        raise ParameterError(
            "a parameter cannot be the bound of a path: the server takes it for a property map, "
            "and may crash. Write the number in the text, or write a ceiling and filter with "
            "`length(p) <= %s`"
        )


def _check_long_edge_maps(draft: Draft) -> None:
    for edge in draft.elements():
        if not (edge.variable_length and edge.properties):
            continue
        operand, casts = _without_casts(edge.properties)
        if any(each.form in (Form.VARIABLE, Form.SUBQUERY) for each in _within(operand)):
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


# Functions


def _within(expression: Expression) -> Iterator[Expression]:
    pending = [expression]
    while pending:
        yield (each := pending.pop())
        pending += each.parts


def _repeatable(draft: Draft, call: Expression) -> None:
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


_TAKE_STRINGS = word_set("tolower toupper trim ltrim rtrim left right replace string_reverse")
_GIVE_STRINGS = _TAKE_STRINGS | word_set("tostring label type")
# What is not a string becomes this number, and the cast to text then fails without quoting data.
_NO_STRING = 7023542804
_GAVE_NO_STRING = (
    "a function such as toLower(), trim() or replace() was given a value that is not a string, so "
    "the statement was undone. To convert a number, write toString(x)"
)
_ONLY_STRING = (
    b""")], 'strict $[0] ? (@.type() == "string" || @ == null)', {}, true), %d), '')""" % _NO_STRING
)


def _check_strings(draft: Draft) -> None:
    for call in draft.calls(_TAKE_STRINGS):
        is_cut = call.word in (b"left", b"right")
        if call.word in (b"ltrim", b"rtrim") and len(call.parts) > 1:
            continue
        for count in call.parts[1:] if is_cut else ():
            if draft.facts.types[count] is not Type.NUMBER:  # Any other would count as 0.
                draft.edits.wrap(count, b"(", count, b")::int4")
        for argument in call.parts[:1] if is_cut else call.parts:
            kind = draft.facts.types[argument]
            gives_string = argument.form is Form.CALL and argument.word in _GIVE_STRINGS
            # With jsonb and an integer, the server cannot choose a form of left() or right().
            if kind is Type.TEXT or (gives_string and not is_cut):
                continue
            # The cast keeps the server's choice between a function's forms for jsonb and for text.
            cast = b"::jsonb" if kind is Type.JSON and not is_cut else b""
            opening = b"btrim(coalesce(jsonb_path_query_first([("
            draft.edits.wrap(argument, opening, argument, _ONLY_STRING, cast)


_UNMET_NEED = re.compile(r"\w+\(\) needs a (?:number|list)")


def _or_raise(call: Expression, need: bytes) -> bytes:
    """Ends a JSON path's filter. It fails on a variable that does not exist, and quotes no data."""
    return b'|| $"%b() needs a %b" == 1' % (call.word, need)


def _as_list(call: Expression, argument: Expression) -> list[Part]:
    path = b"""'strict $ ? (@.type() == "array" %b)[*]'""" % _or_raise(call, b"list")
    return [b"jsonb_path_query_array((", argument, b")::jsonb, %b, {}, false)" % path]


def _check_numbers(draft: Draft) -> None:
    for call in draft.calls(TAKE_NUMBERS):
        for argument in call.parts:
            if not _is_number(draft, argument):
                test = b'@.type() == "number" || @ == null ' + _or_raise(call, b"number")
                # The subscript turns JSON's null into NULL.
                closing = b")], 'strict $[0] ? (%b)', {}, false)][0]" % test
                draft.edits.wrap(argument, b"[jsonb_path_query_first([(", argument, closing)


def _is_number(draft: Draft, expression: Expression) -> bool:
    if expression.form is Form.PARAMETER:
        return draft.binds  # `bind` then refuses any other value.
    if expression.form is Form.INFIX:
        return expression.word in ARITHMETIC - {b"+", b"-"}
    is_result = expression.form is Form.CALL and expression.word in TAKE_NUMBERS
    return is_result or draft.facts.types[expression] is Type.NUMBER


def _give_text(draft: Draft) -> None:
    """toStringOrNull() crashes on jsonb, and garbles booleans and large integers."""
    scalar = (
        b""")], 'strict $[0] ? (@.type() != "array" && @.type() != "object")', {}, true)::text"""
    )
    for call in draft.calls({b"tostringornull"}):
        for argument in call.parts:
            if draft.facts.types[argument] is not Type.TEXT:
                draft.edits.wrap(argument, b"jsonb_path_query_first([(", argument, scalar)


_TAKE_ZONES = word_set("datetime localdatetime get_time")


def _give_zones(draft: Draft) -> None:
    """These read their last argument as a C string, whatever its type."""
    for call in draft.calls(_TAKE_ZONES):
        if len(call.parts) in (1, 9) and (zone := call.parts[-1]).form is not Form.STRING:
            draft.edits.wrap(zone, b"textout((", zone, b")::text)")


_PERCENTILES = word_set("percentilecont percentiledisc")


def _check_percentiles(draft: Draft) -> None:
    """A NULL fraction crashes them, and a member that is no number is read from stray memory."""
    for call in draft.calls(_PERCENTILES):
        if len(call.parts) == 2:
            members, fraction = call.parts
            draft.edits.wrap(members, b"[_n IN ", *_as_list(call, members), b" | _n * 1]")
            draft.edits.wrap(fraction, b"coalesce([(", fraction, b")][0], -1)")


_SETTLED = (Form.LOCAL, Form.PROPERTY, Form.MAP, Form.LIST, Form.STRING, Form.NUMBER, Form.CONSTANT)


def _protect_loop_variables(draft: Draft) -> None:
    """A comprehension computes each result in the memory of its variable.

    CASE and coalesce() store there before they have done reading: the first crashes, and the
    second gives NULL. Inside a list they have memory of their own.
    """
    for each in draft.expressions():
        if each.form is Form.COMPREHENSION and len(each.parts) > 1:
            result = each.parts[-1]
            if result.role is not Role.CONDITION and result.form not in _SETTLED:
                draft.edits.wrap(result, b"[(", result, b")][0]")


def _refuse_escaping_variables(draft: Draft) -> None:
    """The server runs these apart from the comprehension, where its variable does not exist."""
    suspects = draft.calls(AGGREGATES | GIVE_ROWS)
    for each in draft.expressions():
        if each.form is Form.INFIX and each.word in (b"in", b"not in"):
            left, right = each.parts
            # A list of ids is sent as a subquery.
            if right.form is Form.SUBQUERY or draft.facts.types[left] is Type.ID:
                suspects.append(left)
    if any(each.form is Form.LOCAL for suspect in suspects for each in _free(suspect)):
        raise UnsafeStatement(
            "a comprehension's variable crashes the server in an aggregate, in a function that "
            "gives rows, and before IN with a subquery or with ids. UNWIND the list instead"
        )


def _free(expression: Expression) -> Iterator[Expression]:
    """The parts of an expression, without those that a comprehension in it repeats."""
    pending = [expression]
    while pending:
        yield (each := pending.pop())
        pending += each.parts[:1] if each.form is Form.COMPREHENSION else each.parts


_CONVERT_LISTS = word_set("tostringlist tointegerlist tofloatlist")


def _convert_lists(draft: Draft) -> None:
    """They give [] for a list of one, and copy each string into 64 bytes of the stack."""
    long = b"jsonb_typeof(_n) = 'string' AND octet_length(_n::text) > 63"
    for call in draft.calls(_CONVERT_LISTS):
        if len(call.parts) != 1 or draft.facts.types[call.parts[0]] is Type.ARRAY:
            continue
        argument = call.parts[0]
        parts = _as_list(call, argument)
        if call.word != b"tostringlist":
            parts = [b"[_n IN ", *parts, b" | [CASE WHEN %b THEN NULL ELSE _n END][0]]" % long]
        draft.edits.wrap(argument, b"[0, 0] + ", *parts)
        draft.edits.replace(call, call, b"[2..]")


def _reverse_one(draft: Draft) -> None:
    is_one = b""")], 'strict $[0] ? (@.type() == "array" && @.size() == 1)', {}, true) THEN """
    for call in draft.calls({b"reverse"}):
        if len(call.parts) == 1 and draft.facts.types[call.parts[0]] in (Type.JSON, Type.UNKNOWN):
            _repeatable(draft, call)
            items, opening = call.parts[0], b"CASE WHEN jsonb_path_exists([("
            draft.edits.replace(call, opening, items, is_one, items, b" ELSE ", call, b" END")


def _pick_safely(draft: Draft) -> None:
    """head() and last() crash on an array that is empty, or has NULL in that place."""
    for call in draft.calls({b"head", b"last"}):
        if len(call.parts) != 1 or (draft.binds and call.parts[0].form is Form.PARAMETER):
            continue
        items = call.parts[0]
        if (kind := draft.facts.types[items]) is Type.JSON:
            continue
        _repeatable(draft, call)
        size = b"length(" if kind is Type.ELEMENTS else b"array_size("
        place: list[Part] = [b"0"] if call.word == b"head" else [size, items, b") - 1"]
        # coalesce() keeps the subscript from joining a slice's.
        test = [b"CASE WHEN coalesce(", items, b")[", *place, b"] IS NULL THEN NULL ELSE "]
        draft.edits.replace(call, *test, call, b" END")


def _ranges(draft: Draft) -> Iterator[tuple[Expression, list[list[Part]]]]:
    """Each call of range(), and its arguments as integers."""
    for call in draft.calls({b"range"}):
        if len(call.parts) in (2, 3):
            _repeatable(draft, call)
            yield call, [[b"(", part, b")::int4"] for part in call.parts]


def _check_range_ends(draft: Draft) -> None:
    """The server's loop overflows and crashes. The same sums in SQL raise an error."""
    for call, (first, last, *steps) in _ranges(draft):
        if all(part.form is Form.NUMBER and len(part.word) < 9 for part in call.parts):
            continue
        step = steps[0] if steps else [b"1"]
        parts = [*last, b" + ", *step, b" - ", *first, b" + ", *first, b" - ", *step]
        draft.edits.wrap(call.parts[1], *parts, b"" if steps else b" - 1 + 1")


def _range_of_one(draft: Draft) -> None:
    """range(1, 1) is empty, and NULL counts as 0."""
    for call, (first, last, *_) in _ranges(draft):
        absent = [b"CASE WHEN ", *last, b" - ", *first, b" IS NULL THEN NULL"]
        single = [b" WHEN ", *first, b" = ", *last, b" THEN [", *first, b"]"]
        draft.edits.replace(call, *absent, *single, b" ELSE ", call, b"::jsonb END")


# max() and min()

_EXTREMES = {b"max": b"DESC", b"min": b"ASC"}
_ORDERED_RIGHTLY = (Type.TEXT, Type.NUMBER, Type.TIME)
_FUNCTION_NAMES = {
    b"starts": b"string_starts_with",
    b"ends": b"string_ends_with",
    b"contains": b"string_contains",
    b"=~": b"string_regex",
    b"stdev": b"stddev_samp",
    b"stdevp": b"stddev_pop",
    b"log": b"ln",
}


def _sort_for_extremes(draft: Draft) -> None:
    """max() of jsonb gives the first row and min() the last. So collect the values, and sort them.

    An aggregate cannot stand inside an expression, so that takes a WITH before the projection.
    """
    for query in draft.queries():
        for clause in query.clauses[1:]:
            faulty = [each for each in clause.expressions if _is_faulty_extreme(draft, each)]
            if faulty and clause.keyword in PROJECTIONS:
                _project_twice(draft, clause, set(faulty))


def _is_faulty_extreme(draft: Draft, call: Expression) -> bool:
    is_extreme = call.form is Form.CALL and call.word in _EXTREMES and len(call.parts) == 1
    return is_extreme and draft.facts.types[call.parts[0]] not in _ORDERED_RIGHTLY


def _project_twice(draft: Draft, clause: Clause, faulty: set[Expression]) -> None:
    first: list[Part] = []
    second: list[Part] = []
    for item, span in zip(clause.items, clause.item_spans, strict=True):
        if item.form is Form.STAR:
            for name in map(quoted_name, _star_names(draft, clause)):
                column = draft.edits.new_name(b"_column")
                first += [b", ", name, b" AS ", column]
                second += [b", ", column, b" AS ", name]
            continue
        second.append(b", ")
        if (call := _without_casts(item)[0]) in faulty:
            faulty.remove(call)
            first += _collect_for(draft, call)
            second.append(span)
        else:
            column = draft.edits.new_name(b"_column")
            # WITH would leave these with no type.
            is_untyped = item.form is Form.STRING or item.word == b"null"
            first += [b", ", span, b"::jsonb AS " if is_untyped else b" AS ", column]
            second.append(column)
        second += [b" AS ", quoted_name(item.alias or _column_name(item))]
    if faulty:
        raise UnsafeStatement(
            "max() and min() of a property give wrong answers on this server, and can be put right "
            "only where they stand alone. Write `WITH max(x) AS m`, and compute with `m` after it"
        )
    keywords = b" %b %b " % (clause.keyword.upper(), clause.modifier.upper())
    draft.edits.replace(clause, b"WITH ", *first[1:], keywords, *second[1:])


def _collect_for(draft: Draft, call: Expression) -> list[Part]:
    """Make a call read from new columns, and give the items that compute those."""
    argument, values = call.parts[0], draft.edits.new_name(b"_values")
    kind = draft.facts.types[argument]
    key = b"(_v #>> '{}')::graphid" if kind is Type.ID else b"_v"
    sort = b"(SELECT _v FROM jsonb_array_elements(%b) _v WHERE _v <> 'null' ORDER BY %b %b LIMIT 1)"
    sort %= (values, key, _EXTREMES[call.word])
    items: list[Part] = [b", ", b"collect(", argument, b") AS ", values]
    if kind is Type.UNKNOWN:
        # It may be one of SQL's types, whose own order is right and may not be JSON's.
        _repeatable(draft, call)
        own = draft.edits.new_name(b"_extreme")
        items += [b", %b(" % call.word, argument, b") AS ", own]
        sort = b"CASE WHEN pg_typeof(%b)::text = 'jsonb' THEN %b ELSE %b END" % (own, sort, own)
    draft.edits.replace(call, sort)
    return items


def _column_name(item: Expression) -> bytes:
    """The name that the server gives a column that has no alias."""
    fallback = None
    while item.form in (Form.CAST, Form.INDEX, Form.SLICE) or (
        item.form is Form.CASE and item.word
    ):
        if item.form in (Form.CAST, Form.CASE):
            fallback = fallback or (item.word if item.form is Form.CAST else b"case")
        item = item.parts[-1 if item.form is Form.CASE else 0]
    is_key = item.form is Form.PROPERTY
    if item.form is Form.SUBQUERY or (is_key and item.word == STRING):
        raise UnsafeStatement("name each column beside max() or min() with AS")
    if item.form in (Form.INFIX, Form.CALL) and item.word in _FUNCTION_NAMES:
        return _FUNCTION_NAMES[item.word]
    if is_key or item.form in (Form.VARIABLE, Form.CALL):
        return item.word
    return fallback or (b"case" if item.form is Form.CASE else b"?column?")


ARROW_COMMENT = "arrow as comment"
LOST_UPDATE = "lost update"
WRITES_WHEN_READ_ONLY = "writes when read-only"
NO_PARAMETER_AFTER_IN = "no parameter after IN"
PREPARED_DIJKSTRA = "prepared dijkstra"

_NOTHING = word_set("")
_SET = word_set("set")
_STAR = word_set("*")

FAULTS = {
    ARROW_COMMENT: Fault(_NOTHING, _refuse_arrow_comments),
    "parameter as bound": Fault(_STAR, _refuse_parameter_as_bound),
    "map on a long edge": Fault(_STAR, _check_long_edge_maps),
    "several types on a long edge": Fault(_STAR, _refuse_several_types),
    "unnamed long edge": Fault(_STAR, _name_long_edges),
    "edge to a missing vertex": Fault(word_set("create insert merge"), _refuse_missing_ends),
    "MERGE of a bound variable": Fault(word_set("merge"), _refuse_merge_of_bound),
    "MATCH of a bound variable": Fault(
        word_set("with unwind create insert merge let for next"), _refuse_match_of_bound
    ),
    "SET = without a map": Fault(_SET, _check_whole_maps(b"="), fixed_in=(2, 18)),
    "SET += without a map": Fault(word_set("+="), _check_whole_maps(b"+=")),
    "prepared +=": Fault(word_set("+="), _spell_out_additions),
    "quoted key in SET": Fault(UPDATES, _unquote_set_keys),
    "adjacent deletes": Fault(word_set("detach"), _separate_deletes),
    "SET along a named path": Fault(UPDATES, _settle_named_paths),
    "MATCH sees its own writes": Fault(word_set("delete merge"), _match_before_writing),
    "NULL through SET": Fault(UPDATES, _restore_nulls),
    "graph named as a schema": Fault(_NOTHING, _check_graph_is_no_schema),
    "string function": Fault(_TAKE_STRINGS, _check_strings),
    "number function": Fault(TAKE_NUMBERS, _check_numbers),
    "toStringOrNull": Fault(word_set("tostringornull"), _give_text),
    "time zone argument": Fault(_TAKE_ZONES, _give_zones),
    "percentile": Fault(_PERCENTILES, _check_percentiles),
    "comprehension": Fault(word_set("|"), _protect_loop_variables),
    "escaping variable": Fault(word_set("in"), _refuse_escaping_variables),
    "list conversion": Fault(_CONVERT_LISTS, _convert_lists),
    "head or last of nothing": Fault(word_set("head last"), _pick_safely),
    "range overflow": Fault(word_set("range"), _check_range_ends),
    "range of one": Fault(word_set("range"), _range_of_one, probe=b"RETURN range(1, 1) = [1]"),
    "reverse of one": Fault(word_set("reverse"), _reverse_one, probe=b"RETURN reverse([1]) = [1]"),
    "max and min": Fault(
        frozenset(_EXTREMES),
        _sort_for_extremes,
        fixed_in=(2, 18),
        probe=b"UNWIND [2, 1, 4, 3] AS x WITH max(x) AS a, min(x) AS b RETURN a = 4 AND b = 1",
    ),
    LOST_UPDATE: Fault(UPDATES, _guard_updates, fixed_in=(2, 18)),
    # Analysed again, it has lost its weight and fails. So it is never prepared.
    PREPARED_DIJKSTRA: Fault(word_set("dijkstra"), None),
    # The core has the server check the first, and parameters.py rewrites for the second.
    WRITES_WHEN_READ_ONLY: Fault(_NOTHING, None, fixed_in=(2, 17)),
    NO_PARAMETER_AFTER_IN: Fault(_NOTHING, None, fixed_in=(2, 18)),
}
