"""The guards, each against one fault of the server.

A guard has a public name, a rule in `rules/` that rewrites or refuses a statement, a proof in
`_proofs.py`, and a row in docs/server-faults.md. The rules run in the order of this table.
"""

from collections.abc import Callable
from typing import NamedTuple

from .draft import Draft
from .functions import AGGREGATES, GIVE_ARRAYS, TAKE_NUMBERS
from .rules import (
    after_writes,
    calls,
    deletes,
    indexes,
    keys,
    lists,
    long_sets,
    patterns,
    projections,
    values,
    writes,
)
from .tokens import word_set
from .tree import UPDATES, WRITES

Version = tuple[int, int, int]


class Guard(NamedTuple):
    triggers: frozenset[bytes]
    """Words without which a statement cannot meet the fault. One refuses unreadable Cypher."""
    rule: Callable[[Draft], None] | None
    """Edits the draft, or raises."""
    fixed_in: Version | None = None
    probe: bytes | None = None
    """A harmless query that gives true where the fault is absent."""
    reads_all: bool = False
    """A user's own function can meet the fault too, so readable Cypher needs no trigger."""


ARROW_COMMENT = "arrow-comment"
LOST_UPDATE = "lost-update"
WRITES_WHEN_READ_ONLY = "read-only"
NO_PARAMETER_AFTER_IN = "in-parameter"

_NOTHING = word_set("")
_SET = word_set("set")
_STAR = word_set("*")
_WRITES = WRITES | word_set("insert")

GUARDS = {
    ARROW_COMMENT: Guard(_NOTHING, patterns.refuse_arrow_comments),
    "long-name": Guard(_NOTHING, keys.refuse_long_names),
    "folded-key": Guard(_NOTHING, keys.check_folded_keys),
    "collected": Guard(word_set("collect"), keys.refuse_collected_properties, fixed_in=(2, 18, 0)),
    # The next two rules change the tree that the others read.
    "merge-set": Guard(word_set("merge"), writes.set_within_merge),
    "sort-by-item": Guard(word_set("order"), projections.sort_by_items, fixed_in=(2, 18, 0)),
    "path-bound": Guard(_STAR, patterns.refuse_parameter_as_bound),
    "path-map": Guard(_STAR, patterns.check_variable_length_maps),
    "path-types": Guard(_STAR, patterns.refuse_several_types),
    "unnamed-path": Guard(_STAR, patterns.name_variable_length_edges, fixed_in=(2, 16, 0)),
    "missing-vertex": Guard(word_set("create insert merge"), writes.refuse_missing_ends),
    "merge-bound": Guard(word_set("merge"), patterns.refuse_merge_of_bound),
    "match-bound": Guard(
        word_set("with unwind create insert merge let for next"), patterns.refuse_match_of_bound
    ),
    "outer-map": Guard(word_set("optional exists size"), patterns.refuse_maps_in_subqueries),
    "loop-pattern": Guard(word_set("in"), patterns.refuse_comprehension_in_pattern),
    "prepared-path": Guard(_STAR, patterns.notice_new_labels),
    "path-weight": Guard(word_set("dijkstra"), patterns.tie_weights),
    "unwind-null": Guard(word_set("unwind for"), lists.unwind_nulls),
    "set-map": Guard(_SET, writes.check_whole_maps(b"="), fixed_in=(2, 18, 0)),
    "add-map": Guard(word_set("+="), writes.check_whole_maps(b"+=")),
    "prepared-add": Guard(word_set("+="), writes.spell_out_additions),
    "set-key": Guard(UPDATES, writes.unquote_set_keys),
    "nested-key": Guard(_SET, writes.make_parents),
    "deleted-values": Guard(word_set("delete"), deletes.read_before_deleting),
    "delete-rows": Guard(word_set("delete"), deletes.keep_rows_through_deletes),
    "adjacent-deletes": Guard(word_set("detach"), writes.separate_deletes),
    "set-on-path": Guard(UPDATES, writes.settle_named_paths),
    "match-first": Guard(word_set("delete merge"), writes.match_before_writing),
    "set-null": Guard(UPDATES, writes.restore_nulls),
    "graph-name": Guard(_NOTHING, writes.check_graph_is_no_schema),
    "rand": Guard(word_set("rand"), values.draw_for_each_row),
    "fractions": Guard(word_set("/ ^"), values.keep_fractions),
    "escapes": Guard(_NOTHING, values.decode_escapes),
    "string-argument": Guard(calls.TAKE_STRINGS, calls.check_strings),
    "number-argument": Guard(TAKE_NUMBERS, calls.check_numbers),
    "to-string": Guard(word_set("tostringornull"), calls.give_text),
    "zone-argument": Guard(calls.TAKE_ZONES, calls.give_zones),
    "percentile": Guard(calls.PERCENTILES, calls.check_percentiles),
    "loop-result": Guard(word_set("|"), calls.protect_loop_variables),
    "loop-aggregate": Guard(word_set("in"), calls.refuse_escaping_variables),
    "loop-nested": Guard(word_set("in"), calls.refuse_outer_loop_variables),
    "list-conversion": Guard(calls.CONVERT_LISTS, calls.convert_lists),
    "head-last": Guard(word_set("head last"), calls.pick_safely),
    "list-null": Guard(word_set("in head last"), lists.compare_null_members),
    "negative-index": Guard(GIVE_ARRAYS | _STAR, lists.count_from_end, fixed_in=(2, 18, 0)),
    "length": Guard(word_set("length"), calls.count_characters),
    "range-to-length": Guard(word_set("range"), calls.count_up_to_length),
    "range-overflow": Guard(word_set("range"), calls.check_range_ends),
    "range-of-one": Guard(word_set("range"), calls.range_of_one, probe=b"RETURN range(1, 1) = [1]"),
    "reverse-of-one": Guard(
        word_set("reverse"), calls.reverse_one, probe=b"RETURN reverse([1]) = [1]"
    ),
    "max-min": Guard(
        frozenset(projections.EXTREMES),
        projections.sort_for_extremes,
        fixed_in=(2, 18, 0),
        probe=b"UNWIND [2, 1, 4, 3] AS x WITH max(x) AS a, min(x) AS b RETURN a = 4 AND b = 1",
    ),
    "grouping": Guard(
        AGGREGATES,
        projections.group_before_return,
        probe=b"SELECT array_agg(n::text ORDER BY k) = '{4,1,2}' FROM "
        b"(UNWIND [1, 1, 3, 1, 2, 3, 1] AS x RETURN x::int8 AS k, count(*) AS n) AS groups",
        reads_all=True,
    ),
    "collect-order": Guard(word_set("order"), projections.collect_in_order),
    "sorting": Guard(
        word_set("order"),
        projections.sort_by_arrays,
        probe=b"SELECT array_agg(x::text) = '{1,2,3,4,5}' FROM "
        b"(UNWIND [2, 5, 3, 1, 4] AS x RETURN x ORDER BY x::int8) AS sorted",
    ),
    # The rules from here on copy parts of a query, with the edits that the rules above have made.
    "whole-write": Guard(_WRITES, after_writes.run_writes_whole, fixed_in=(2, 18, 6)),
    "sql-with": Guard(_WRITES, after_writes.refuse_unread_writes),
    "union-after-write": Guard(_WRITES, after_writes.refuse_reads_in_union),
    "path-per-row": Guard(_STAR, patterns.search_for_each_row),
    "read-after-write": Guard(_WRITES, after_writes.show_writes_to_reads, fixed_in=(2, 18, 6)),
    LOST_UPDATE: Guard(UPDATES, writes.guard_updates, fixed_in=(2, 18, 0)),
    # The next two rules read the text as the others have left it.
    "long-set": Guard(UPDATES, long_sets.shorten_updates),
    "view": Guard(word_set("view"), indexes.refuse_unrestorable_views),
    "prepared-dijkstra": Guard(word_set("dijkstra"), patterns.never_prepare_search),
    "prepared-clock": Guard(calls.TAKE_ZONES, calls.never_prepare_clocks),
    # The session asks the server whether it is read-only, and parameters.py rewrites IN.
    WRITES_WHEN_READ_ONLY: Guard(_NOTHING, None, fixed_in=(2, 16, 0)),
    NO_PARAMETER_AFTER_IN: Guard(_NOTHING, None, fixed_in=(2, 17, 0)),
}
