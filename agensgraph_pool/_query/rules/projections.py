"""Rules for grouping and sorting in WITH and RETURN."""

from collections import Counter
from collections.abc import Container

from ...errors import UnsafeStatement
from ..draft import Draft
from ..functions import AGGREGATES, PURE, UNREPEATABLE, Type
from ..rewriting import Part
from ..tokens import STRING, quoted_name, word_set
from ..tree import PROJECTIONS, Clause, Expression, Form, Query, Span
from .common import can_repeat, repeatable, text_of, unrepeatable_call, within, without_casts

EXTREMES = {b"max": b"DESC", b"min": b"ASC"}
_ORDERED_RIGHTLY = (Type.TEXT, Type.NUMBER, Type.TIME)
_CONVERTED_BY_RETURN = (Type.TEXT, Type.NUMBER, Type.TIME, Type.UNKNOWN)
_SORTED_RIGHTLY = (
    *(Form.VARIABLE, Form.PROPERTY),  # RETURN has already made these jsonb.
    *(Form.STRING, Form.NUMBER, Form.CONSTANT, Form.PARAMETER),
)
_KEEP_ORDER = word_set("collect array_agg string_agg json_agg jsonb_agg")
_KEEP_VARIABLES = word_set("where filter skip offset limit match unwind")
_PATTERN_NAMES = {b"exists": b"exists", b"size": b"count"}
_FUNCTION_NAMES = {
    b"starts": b"string_starts_with",
    b"ends": b"string_ends_with",
    b"contains": b"string_contains",
    b"=~": b"string_regex",
    b"stdev": b"stddev_samp",
    b"stdevp": b"stddev_pop",
    b"log": b"ln",
}


def sort_by_items(draft: Draft) -> None:
    """ORDER BY sees only the columns before it, so `RETURN a.k ORDER BY a.k` needs their names."""
    for clause, order in draft.neighbours():
        if clause.keyword not in PROJECTIONS or order.keyword != b"order":
            continue
        names = [item.alias or _column_name(item) for item in clause.items]
        counts = Counter([*names, *draft.facts.stars.get(clause, ())])
        columns = {
            text_of(draft, item): name
            for item, name in zip(clause.items, names, strict=True)
            if name and counts[name] == 1 and _is_out_of_reach(item, counts)
        }
        sizes = {*map(len, columns)}
        for key in (each for item in order.items for each in within(item)):
            if key.stop - key.start in sizes and (column := columns.get(text_of(draft, key))):
                draft.edits.replace(key, quoted_name(column))
                key.form, key.word, key.parts = Form.VARIABLE, column, []
        order.expressions = [each for item in order.items for each in within(item)][::-1]


def _is_out_of_reach(item: Expression, names: Container[bytes]) -> bool:
    parts = [*within(item)]
    is_lost = any(each.form is Form.VARIABLE and each.word not in names for each in parts)
    is_fixed = not any(each.form in (Form.PARAMETER, Form.SUBQUERY) for each in parts)
    return is_fixed and (is_lost or _function_of(item) in AGGREGATES)


def sort_by_arrays(draft: Draft) -> None:
    """RETURN turns a computed sort key into jsonb, and compares it as what it was.

    It leaves an array as it is, and an array of one sorts as its member does.
    """
    for clause, order in draft.neighbours():
        for key in order.items if (clause.keyword, order.keyword) == (b"return", b"order") else ():
            if key.form not in _SORTED_RIGHTLY and _is_converted(draft, key):
                draft.edits.wrap(key, b"array_fill(", key, b", '{1}')")
                if _takes_null_for_least(draft, key):
                    draft.edits.wrap(key, b"array_remove(", key, b", NULL)")


def _takes_null_for_least(draft: Draft, key: Expression) -> bool:
    tokens, index = draft.tokens, key.stop
    while tokens[index] == b")":
        index += 1
    descends = tokens[index].startswith(b"desc")
    index += descends or tokens[index].startswith(b"asc")
    return tokens[index] == b"nulls" and (tokens[index + 1] == b"last") == descends


def _is_converted(draft: Draft, key: Expression) -> bool:
    return draft.facts.types.get(key, Type.UNKNOWN) in _CONVERTED_BY_RETURN


def group_before_return(draft: Draft) -> None:
    """RETURN turns a key such as a number into jsonb, and then compares it as what it was."""
    for _, clause in draft.neighbours():
        is_left = clause.keyword == b"return" and clause not in draft.regrouped
        if is_left and _groups_by_converted_key(draft, clause):
            _project_twice(draft, clause, set())


def _groups_by_converted_key(draft: Draft, clause: Clause) -> bool:
    aggregates = [*filter(_may_be_aggregate, clause.items)]
    keys = [
        item
        for item in clause.items
        if _function_of(item) not in AGGREGATES and _is_converted(draft, item) and _varies(item)
    ]
    return bool(aggregates and keys) and len({*aggregates, *keys}) > 1


def _varies(item: Expression) -> bool:
    return any(each.form in (Form.VARIABLE, Form.STAR, Form.SUBQUERY) for each in within(item))


def collect_in_order(draft: Draft) -> None:
    """Grouping sorts the rows again, by its keys alone, which undoes an ORDER BY before it."""
    for _, clause in draft.neighbours():
        if clause not in draft.regrouped and _sort_to_keep(draft, clause):
            _project_twice(draft, clause, set())


def _sort_to_keep(draft: Draft, clause: Clause) -> Clause | None:
    """The ORDER BY before a grouped collect(), if its keys can be computed again here."""
    collects = not _KEEP_ORDER.isdisjoint(map(_function_of, clause.items))
    if not (clause.keyword in PROJECTIONS and collects and any(map(_is_key, clause.items))):
        return None
    order = draft.previous[clause]
    while order.keyword in _KEEP_VARIABLES and order in draft.previous:
        order = draft.previous[order]
    if order.keyword != b"order" or not _sorts_by_columns(draft.previous.get(order), order):
        return None
    call = unrepeatable_call(draft, order.start, order.stop)
    return order if call is None or call in UNREPEATABLE else None


def _sorts_by_columns(projection: Clause | None, order: Clause) -> bool:
    """From 2.18 on, a sort may use variables that its WITH drops."""
    if not (projection and projection.keyword == b"with"):
        return False
    kept = {item.alias or item.word for item in projection.items}
    used = {each.word for each in order.expressions if each.form is Form.VARIABLE}
    return used <= kept or any(item.form is Form.STAR for item in projection.items)


def _function_of(item: Expression) -> bytes | None:
    inner = without_casts(item)[0]
    return inner.word if inner.form is Form.CALL else None


def _may_be_aggregate(item: Expression) -> bool:
    """A function that we do not know may be an aggregate."""
    name = _function_of(item)
    return name is not None and (name in AGGREGATES or name not in PURE)


def _is_key(item: Expression) -> bool:
    return _varies(item) and not _may_be_aggregate(item)


def sort_for_extremes(draft: Draft) -> None:
    """max() of jsonb gives the first row and min() the last. So collect the values, and sort them.

    An aggregate cannot stand inside an expression, so that takes a WITH before the projection.
    """
    for query in draft.queries:
        for clause in query.clauses[1:]:
            faulty = [each for each in clause.expressions if _is_faulty_extreme(draft, each)]
            if faulty and _may_use_index(draft, query, clause, faulty):
                _take_first_rows(draft, query, clause, faulty)
            elif faulty and clause.keyword in PROJECTIONS:
                _project_twice(draft, clause, set(faulty))


def _may_use_index(draft: Draft, query: Query, clause: Clause, faulty: list[Expression]) -> bool:
    """Whether the calls stand alone and read one label, as when SQL's max() uses an index."""
    match = query.clauses[0]
    is_next = clause.start == (draft.where_of(match) or match).stop and not query.upstream
    is_scan = match.keyword == b"match" and len([*match.elements()]) == 1
    return (
        (is_scan and is_next and [without_casts(item)[0] for item in clause.items] == faulty)
        and all(call.parts[0].form is Form.PROPERTY for call in faulty)
        and not unrepeatable_call(draft, match.start, clause.stop)
    )


def _take_first_rows(draft: Draft, query: Query, clause: Clause, faulty: list[Expression]) -> None:
    """Each call becomes a sorted copy of the MATCH. The planner drops the MATCH itself."""
    head = Span(query.clauses[0].start, clause.start)
    for call in faulty:
        sort = b" AS _v WHERE _v IS NOT NULL RETURN _v ORDER BY _v %b LIMIT 1" % EXTREMES[call.word]
        opening = b"(SELECT _v AS %b FROM (" % call.word
        draft.edits.replace(call, opening, head, b" WITH ", call.parts[0], sort, b") AS _first)")
    draft.regrouped.add(clause)
    draft.edits.replace(clause, b"WITH * WHERE false WITH count(*) AS _none ", clause)


def _is_faulty_extreme(draft: Draft, call: Expression) -> bool:
    is_extreme = call.form is Form.CALL and call.word in EXTREMES and len(call.parts) == 1
    return is_extreme and draft.facts.types[call.parts[0]] not in _ORDERED_RIGHTLY


def _project_twice(draft: Draft, clause: Clause, faulty: set[Expression]) -> None:
    draft.regrouped.add(clause)
    order = _sort_to_keep(draft, clause)
    computed: list[Part] = []
    sort_keys: list[Part] = []
    first: list[Part] = []
    second: list[Part] = []
    for item, span in zip(clause.items, clause.item_spans, strict=True):
        if item.form is Form.STAR:
            for name in map(quoted_name, draft.star_names(clause)):
                column = draft.edits.new_name(b"_column")
                sort_keys += [name, b", "]
                first += [b", ", name, b" AS ", column]
                second += [b", ", column, b" AS ", name]
            continue
        second.append(b", ")
        if (call := without_casts(item)[0]) in faulty:
            faulty.remove(call)
            first += _collect_for(draft, call)
            second.append(span)
        else:
            column = draft.edits.new_name(b"_column")
            value = _as_column(draft, clause, item, span)
            if order and _is_key(item):
                if item.form is not Form.VARIABLE or len(value) > 1:
                    computed += [b", ", *value, b" AS ", column]
                    value = [column]
                sort_keys += [*value, b", "]
            first += [b", ", *value, b" AS ", column]
            second.append(column)
        if not (name := item.alias or _column_name(item)):
            raise UnsafeStatement("name each column beside an aggregate with AS")
        second += [b" AS ", quoted_name(name)]
    if faulty:
        raise UnsafeStatement(
            "max() and min() of a property give wrong answers on this server, and can be put right "
            "only where they stand alone. Write `WITH max(x) AS m`, and compute with `m` after it"
        )
    keywords = b" %b %b " % (clause.keyword.upper(), clause.modifier.upper())
    sort: list[Part] = []
    if order:  # The grouping finds its rows sorted, and leaves them so.
        sort = [
            b"WITH *",
            *computed,
            b" ORDER BY ",
            *sort_keys,
            Span(order.start + 2, order.stop),
            b" ",
        ]
    draft.edits.replace(clause, *sort, b"WITH ", *first[1:], keywords, *second[1:])


def _as_column(draft: Draft, clause: Clause, item: Expression, span: Span) -> list[Part]:
    if item.form is Form.STRING or item.word == b"null":  # WITH would leave it with no type.
        return [span, b"::jsonb"]
    if clause.keyword == b"return" and draft.facts.types[item] is Type.TEXT and _is_key(item):
        return [b"to_jsonb(", span, b")"]  # Text from a cast has no collation to be grouped by.
    return [span]


def _collect_for(draft: Draft, call: Expression) -> list[Part]:
    """Make a call read from new columns, and give the items that compute those."""
    argument, values = call.parts[0], draft.edits.new_name(b"_values")
    kind = draft.facts.types[argument]
    items: list[Part] = [b", ", b"collect(", argument, b") AS ", values]
    if kind is Type.JSON and can_repeat(draft, argument):
        # Numbers and strings have a max() that is right, and need not be kept in memory.
        by_type: list[Part] = [b"(CASE jsonb_typeof(", argument, b") WHEN "]
        others = b"'number' THEN NULL WHEN 'string' THEN NULL ELSE "
        items = [b", ", b"collect", *by_type, others, argument, b" END) AS ", values]
        for name, cast in (b"'number'", b'"numeric"'), (b"'string'", b"text"):
            column = draft.edits.new_name(b"_extreme")
            items += [b", ", call.word, *by_type, name, b" THEN (", argument]
            items += [b")::%b END) AS " % cast, column]
            values += b" || jsonb_build_array(%b)" % column
    key = b"(_v #>> '{}')::graphid" if kind is Type.ID else b"_v"
    sort = b"(SELECT _v FROM jsonb_array_elements(%b) _v WHERE _v <> 'null' ORDER BY %b %b LIMIT 1)"
    sort %= (values, key, EXTREMES[call.word])
    if kind is Type.UNKNOWN:
        # It may be one of SQL's types, whose own order is right and may not be JSON's.
        repeatable(draft, call)
        own = draft.edits.new_name(b"_extreme")
        items += [b", %b(" % call.word, argument, b") AS ", own]
        sort = b"CASE WHEN pg_typeof(%b)::text = 'jsonb' THEN %b ELSE %b END" % (own, sort, own)
    draft.edits.replace(call, sort)
    return items


def _column_name(item: Expression) -> bytes:
    """The name that the server gives a column that has no alias, or nothing if that is unknown."""
    fallback = None
    while item.form in (Form.CAST, Form.INDEX, Form.SLICE) or (
        item.form is Form.CASE and item.word
    ):
        if item.form in (Form.CAST, Form.CASE):
            fallback = fallback or (item.word if item.form is Form.CAST else b"case")
        item = item.parts[-1 if item.form is Form.CASE else 0]
    is_key = item.form is Form.PROPERTY
    if item.form is Form.SUBQUERY and item.word in _PATTERN_NAMES:
        return _PATTERN_NAMES[item.word]
    if item.form is Form.SUBQUERY or (is_key and item.word == STRING):
        return b""
    if item.form in (Form.INFIX, Form.CALL) and item.word in _FUNCTION_NAMES:
        return _FUNCTION_NAMES[item.word]
    if is_key or item.form in (Form.VARIABLE, Form.CALL):
        return item.word
    return fallback or (b"case" if item.form is Form.CASE else b"?column?")
