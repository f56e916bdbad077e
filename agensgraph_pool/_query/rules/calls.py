"""Rules for functions and comprehensions."""

import re
from collections.abc import Iterator

from ...errors import UnsafeStatement
from ..draft import Draft
from ..functions import AGGREGATES, GIVE_ROWS, TAKE_NUMBERS, Type
from ..rewriting import Part
from ..tokens import word_set
from ..tree import ARITHMETIC, Expression, Form, Role, Span
from .common import can_repeat, named_as, repeatable, without_casts
from .indexes import as_indexed, test_type_first

TAKE_STRINGS = word_set("tolower toupper trim ltrim rtrim left right replace string_reverse")
_GIVE_STRINGS = TAKE_STRINGS | word_set("tostring label type")
# What is not a string becomes this number, and the cast to text then fails without quoting data.
# A dump of one over 32 bits cannot be restored. Older indexes hold one that ends the same.
NO_STRING = 1023542804
GAVE_NO_STRING = (
    "a function such as toLower(), trim() or replace() was given a value that is not a string, so "
    "the statement was undone. To convert a number, write toString(x)"
)
_ONLY_STRING = (
    b""")], 'strict $[0] ? (@.type() == "string" || @ == null)', {}, true), %d), '')""" % NO_STRING
)


def check_strings(draft: Draft) -> None:
    """toLower() and its like crash on jsonb that is no string, so a check raises first."""
    tested, indexed = test_type_first(draft, TAKE_STRINGS, b"string"), as_indexed(draft)
    for call in draft.calls(TAKE_STRINGS):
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
            if kind is Type.TEXT or argument in tested or (gives_string and not is_cut):
                continue
            # The cast keeps the server's choice between a function's forms for jsonb and for text.
            cast = b"::jsonb" if kind is Type.JSON and not is_cut else b""
            opening = b"btrim(coalesce(jsonb_path_query_first([("
            check: list[Part] = [opening, argument, _ONLY_STRING, cast]
            if cast and argument not in indexed:
                check = _unless(b"string", draft, argument, check)
            draft.edits.wrap(argument, *check)


def _unless(kind: bytes, draft: Draft, argument: Expression, check: list[Part]) -> list[Part]:
    """The check, behind a quicker test of a property. An index cannot hold its CASE."""
    is_plain = argument.form is Form.PROPERTY and draft.facts.types[argument] is Type.JSON
    if not (is_plain and can_repeat(draft, argument)):
        return check
    test: list[Part] = [b"CASE WHEN jsonb_typeof(", argument, b") = '%b' THEN " % kind]
    return [*test, argument, b" ELSE ", *check, b" END"]


UNMET_NEED = re.compile(r"\w+\(\) needs a (?:number|list)")


def _or_raise(call: Expression, need: bytes) -> bytes:
    """Ends a JSON path's filter. It fails on a variable that does not exist, and quotes no data."""
    return b'|| $"%b() needs a %b" == 1' % (call.word, need)


def _as_list(draft: Draft, call: Expression, argument: Expression) -> list[Part]:
    if call in draft.facts.stored:
        raise UnsafeStatement(
            f"{call.word.decode()}() in an index or a constraint could crash the server, and its "
            "guard would not survive a dump. Store the result in a property of its own"
        )
    path = b"""'strict $ ? (@.type() == "array" %b)[*]'""" % _or_raise(call, b"list")
    return [b"jsonb_path_query_array((", argument, b")::jsonb, %b, {}, false)" % path]


def check_numbers(draft: Draft) -> None:
    """abs() and its like crash on jsonb that is no number, so a check raises first."""
    tested, indexed = test_type_first(draft, TAKE_NUMBERS, b"number"), as_indexed(draft)
    for call in draft.calls(TAKE_NUMBERS):
        for argument in call.parts:
            if not (_is_number(draft, argument) or argument in tested):
                test = b'@.type() == "number" || @ == null ' + _or_raise(call, b"number")
                # The subscript turns JSON's null into NULL.
                closing = b")], 'strict $[0] ? (%b)', {}, false)][0]" % test
                check: list[Part] = [b"[jsonb_path_query_first([(", argument, closing]
                if argument not in indexed:
                    check = _unless(b"number", draft, argument, check)
                draft.edits.wrap(argument, *check)


def _is_number(draft: Draft, expression: Expression) -> bool:
    if expression.form is Form.PARAMETER:
        return draft.binds  # `bind` then refuses any other value.
    if expression.form is Form.INFIX:
        return expression.word in ARITHMETIC - {b"+", b"-"}
    is_result = expression.form is Form.CALL and expression.word in TAKE_NUMBERS
    return is_result or draft.facts.types[expression] is Type.NUMBER


def give_text(draft: Draft) -> None:
    """toStringOrNull() crashes on jsonb, and garbles booleans and large integers."""
    scalar = (
        b""")], 'strict $[0] ? (@.type() != "array" && @.type() != "object")', {}, true)::text"""
    )
    for call in draft.calls({b"tostringornull"}):
        for argument in call.parts:
            if draft.facts.types[argument] is not Type.TEXT:
                draft.edits.wrap(argument, b"jsonb_path_query_first([(", argument, scalar)


TAKE_ZONES = word_set("datetime localdatetime get_time")


def give_zones(draft: Draft) -> None:
    """datetime() and its like read their last argument as a C string, whatever its type."""
    for call in draft.calls(TAKE_ZONES):
        if len(call.parts) in (1, 9) and (zone := call.parts[-1]).form is not Form.STRING:
            draft.edits.wrap(zone, b"textout((", zone, b")::text)")


def never_prepare_clocks(draft: Draft) -> None:
    """datetime() and its like are declared immutable, so a plan keeps the time of its making."""
    draft.may_prepare &= not draft.calls(TAKE_ZONES)


PERCENTILES = word_set("percentilecont percentiledisc")


def check_percentiles(draft: Draft) -> None:
    """A percentile crashes on a NULL fraction, and reads stray memory for what is no number."""
    for call in draft.calls(PERCENTILES):
        if len(call.parts) == 2:
            members, fraction = call.parts
            draft.edits.wrap(members, b"[_n IN ", *_as_list(draft, call, members), b" | _n * 1]")
            draft.edits.wrap(fraction, b"coalesce([(", fraction, b")][0], -1)")


_SETTLED = (Form.LOCAL, Form.PROPERTY, Form.MAP, Form.LIST, Form.STRING, Form.NUMBER, Form.CONSTANT)


def protect_loop_variables(draft: Draft) -> None:
    """A comprehension computes each result in the memory of its variable.

    CASE and coalesce() store there before they have done reading: the first crashes, and the
    second gives NULL. Inside a list they have memory of their own.
    """
    for each in draft.expressions:
        if each.form is Form.COMPREHENSION and len(each.parts) > 1:
            result = each.parts[-1]
            if result.role is not Role.CONDITION and result.form not in _SETTLED:
                draft.edits.wrap(result, b"[(", result, b")][0]")


def refuse_escaping_variables(draft: Draft) -> None:
    """Aggregates, functions that give rows and subqueries run outside of their comprehension."""
    suspects = draft.calls(AGGREGATES | GIVE_ROWS)
    for each in draft.expressions:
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


def refuse_outer_loop_variables(draft: Draft) -> None:
    """The server takes an outer comprehension's variable for a variable of the query."""
    for each in draft.expressions:
        if each.form is Form.COMPREHENSION:
            name = draft.tokens.name(each.start + (2 if each.word else 1))
            used = (inner for part in each.parts[1:] for inner in _free(part))
            if any(inner.form is Form.LOCAL and inner.word != name for inner in used):
                raise UnsafeStatement(
                    "the server cannot read an outer comprehension's variable in an inner one. "
                    "UNWIND the outer list, and collect() the results"
                )


def _free(expression: Expression) -> Iterator[Expression]:
    """The parts of an expression, without those that a comprehension in it repeats."""
    pending = [expression]
    while pending:
        yield (each := pending.pop())
        pending += each.parts[:1] if each.form is Form.COMPREHENSION else each.parts


CONVERT_LISTS = word_set("tostringlist tointegerlist tofloatlist")


def convert_lists(draft: Draft) -> None:
    """toIntegerList() and its like drop a list of one, and copy a string into 64 bytes."""
    long = b"jsonb_typeof(_n) = 'string' AND octet_length(_n::text) > 63"
    for call in draft.calls(CONVERT_LISTS):
        if len(call.parts) != 1 or draft.facts.types[call.parts[0]] is Type.ARRAY:
            continue
        argument = call.parts[0]
        parts = _as_list(draft, call, argument)
        if call.word != b"tostringlist":
            parts = [b"[_n IN ", *parts, b" | [CASE WHEN %b THEN NULL ELSE _n END][0]]" % long]
        draft.edits.wrap(argument, b"[0, 0] + ", *parts)
        draft.edits.replace(call, call, b"[2..]")


def count_characters(draft: Draft) -> None:
    """length() of a string in jsonb counts its bytes."""
    for call in draft.calls({b"length"}):
        if len(call.parts) == 1 and draft.facts.types[text := call.parts[0]] is Type.JSON:
            repeatable(draft, call)
            string = b""", 'strict $ ? (@.type() == "string")', {}, true)::text)::jsonb, """
            opening = b"coalesce(char_length(jsonb_path_query_first("
            count: list[Part] = [opening, text, string, call, b")"]
            is_stored = call in draft.facts.stored  # An index cannot hold a CASE.
            draft.edits.replace(call, *(count if is_stored else named_as(call, *count)))


def reverse_one(draft: Draft) -> None:
    is_one = b""")], 'strict $[0] ? (@.type() == "array" && @.size() == 1)', {}, true) THEN """
    for call in draft.calls({b"reverse"}):
        is_open = len(call.parts) == 1 and call not in draft.facts.stored  # An index takes no CASE.
        if is_open and draft.facts.types[call.parts[0]] in (Type.JSON, Type.UNKNOWN):
            repeatable(draft, call)
            items, opening = call.parts[0], b"CASE WHEN jsonb_path_exists([("
            draft.edits.replace(call, opening, items, is_one, items, b" ELSE ", call, b" END")


def pick_safely(draft: Draft) -> None:
    """head() and last() crash on an array that is empty, or has NULL at that end."""
    for call in draft.calls({b"head", b"last"}):
        if len(call.parts) != 1 or (draft.binds and call.parts[0].form is Form.PARAMETER):
            continue
        items = call.parts[0]
        if (kind := draft.facts.types[items]) is Type.JSON:
            continue
        repeatable(draft, call)
        size = b"length(" if kind is Type.ELEMENTS else b"array_size("
        index: list[Part] = [b"0"] if call.word == b"head" else [size, items, b") - 1"]
        # coalesce() keeps the subscript from joining a slice's.
        test = [b"CASE WHEN coalesce(", items, b")[", *index, b"] IS NULL THEN NULL ELSE "]
        draft.edits.replace(call, *test, call, b" END")


def _ranges(draft: Draft) -> Iterator[tuple[Expression, list[list[Part]]]]:
    """Each call of range(), and its arguments as integers."""
    for call in draft.calls({b"range"}):
        if len(call.parts) in (2, 3):
            repeatable(draft, call)
            yield call, [[b"(", part, b")::int4"] for part in call.parts]


def count_up_to_length(draft: Draft) -> None:
    """range(0, -1) counts down, so a loop over the indexes of an empty list would get two."""
    for call in draft.calls({b"range"}):
        if len(call.parts) == 2 and call.parts[0].word in (b"0", b"1"):
            last = without_casts(call.parts[1])[0]
            if last.form is Form.INFIX and last.word == b"-" and last.parts[1].form is Form.NUMBER:
                last = without_casts(last.parts[0])[0]
            if last.form is Form.CALL and last.word in (b"length", b"size", b"array_size"):
                draft.edits.replace(Span(call.stop - 1, call.stop), b", 1)")


def check_range_ends(draft: Draft) -> None:
    """The counter of range() overflows and crashes. The same sums in SQL raise an error."""
    for call, (first, last, *steps) in _ranges(draft):
        if all(part.form is Form.NUMBER and len(part.word) < 9 for part in call.parts):
            continue
        step = steps[0] if steps else [b"1"]
        parts = [*last, b" + ", *step, b" - ", *first, b" + ", *first, b" - ", *step]
        draft.edits.wrap(call.parts[1], *parts, b"" if steps else b" - 1 + 1")


def range_of_one(draft: Draft) -> None:
    """range(1, 1) is empty, and NULL counts as 0."""
    for call, (first, last, *_) in _ranges(draft):
        absent = [b"CASE WHEN ", *last, b" - ", *first, b" IS NULL THEN NULL"]
        single = [b" WHEN ", *first, b" = ", *last, b" THEN [", *first, b"]"]
        draft.edits.replace(call, *absent, *single, b" ELSE ", call, b"::jsonb END")
