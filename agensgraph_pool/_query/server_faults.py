"""The server's faults: what to look for, on which servers, and the rewrite or the refusal.

The rules themselves are in `rules/`, and run in the order of the table.
Their names are public. Each has a proof in `_proofs.py`, and a row in docs/server-faults.md.
"""

from collections.abc import Callable
from typing import NamedTuple

import psycopg

from .draft import Draft
from .functions import AGGREGATES, GIVE_ARRAYS, TAKE_NUMBERS
from .rules import (
    after_writes,
    calls,
    deletes,
    indexes,
    keys,
    lists,
    patterns,
    projections,
    values,
    writes,
)
from .tokens import word_set
from .tree import UPDATES, WRITES

Version = tuple[int, int, int]


class Fault(NamedTuple):
    signs: frozenset[bytes]
    """Words without which a statement cannot meet it. They decide for one that we cannot read."""
    rule: Callable[[Draft], None] | None
    """Edits the draft, or raises."""
    fixed_in: Version | None = None
    probe: bytes | None = None
    """A harmless query that gives true where the fault is absent."""
    reads_all: bool = False
    """A user's own function can meet it too, so the rule sees readable Cypher without the signs."""


def explain_error(error: psycopg.Error) -> psycopg.Error | None:
    """What the server's error means, if a check that a rule wrote raised it."""
    message = error.diag.message_primary or ""
    if error.sqlstate == "42704" and writes.NO_MAP in message:
        return psycopg.DataError(writes.GAVE_NO_MAP)
    if f"{calls.NO_STRING} (jsonb"[1:] in message:
        return psycopg.DataError(calls.GAVE_NO_STRING)
    if error.sqlstate == "42704" and (unmet := calls.UNMET_NEED.search(message)):
        return psycopg.DataError(f"{unmet[0]}, and was given another kind of value")
    return None


ARROW_COMMENT = "arrow-comment"
LOST_UPDATE = "lost-update"
WRITES_WHEN_READ_ONLY = "read-only"
NO_PARAMETER_AFTER_IN = "in-parameter"

_NOTHING = word_set("")
_SET = word_set("set")
_STAR = word_set("*")
_WRITES = WRITES | word_set("insert")

FAULTS = {
    ARROW_COMMENT: Fault(_NOTHING, patterns.refuse_arrow_comments),
    "long-name": Fault(_NOTHING, keys.refuse_long_names),
    "folded-key": Fault(_NOTHING, keys.check_folded_keys),
    "collected": Fault(word_set("collect"), keys.refuse_collected_properties, fixed_in=(2, 18, 0)),
    # These two change the tree that the others read.
    "merge-set": Fault(word_set("merge"), writes.set_within_merge),
    "sort-by-item": Fault(word_set("order"), projections.sort_by_items, fixed_in=(2, 18, 0)),
    "path-bound": Fault(_STAR, patterns.refuse_parameter_as_bound),
    "path-map": Fault(_STAR, patterns.check_long_edge_maps),
    "path-types": Fault(_STAR, patterns.refuse_several_types),
    "unnamed-path": Fault(_STAR, patterns.name_long_edges, fixed_in=(2, 16, 0)),
    "missing-vertex": Fault(word_set("create insert merge"), writes.refuse_missing_ends),
    "merge-bound": Fault(word_set("merge"), patterns.refuse_merge_of_bound),
    "match-bound": Fault(
        word_set("with unwind create insert merge let for next"), patterns.refuse_match_of_bound
    ),
    "outer-map": Fault(word_set("optional exists size"), patterns.refuse_maps_in_subqueries),
    "loop-pattern": Fault(word_set("in"), patterns.refuse_comprehension_in_pattern),
    "prepared-path": Fault(_STAR, patterns.notice_new_labels),
    "path-weight": Fault(word_set("dijkstra"), patterns.tie_weights),
    "unwind-null": Fault(word_set("unwind for"), lists.unwind_nulls),
    "set-map": Fault(_SET, writes.check_whole_maps(b"="), fixed_in=(2, 18, 0)),
    "add-map": Fault(word_set("+="), writes.check_whole_maps(b"+=")),
    "prepared-add": Fault(word_set("+="), writes.spell_out_additions),
    "set-key": Fault(UPDATES, writes.unquote_set_keys),
    "nested-key": Fault(_SET, writes.make_parents),
    "long-set": Fault(UPDATES, writes.refuse_long_updates),
    "deleted-values": Fault(word_set("delete"), deletes.read_before_deleting),
    "delete-rows": Fault(word_set("delete"), deletes.keep_rows_through_deletes),
    "adjacent-deletes": Fault(word_set("detach"), writes.separate_deletes),
    "set-on-path": Fault(UPDATES, writes.settle_named_paths),
    "match-first": Fault(word_set("delete merge"), writes.match_before_writing),
    "set-null": Fault(UPDATES, writes.restore_nulls),
    "graph-name": Fault(_NOTHING, writes.check_graph_is_no_schema),
    "rand": Fault(word_set("rand"), values.draw_for_each_row),
    "fractions": Fault(word_set("/ ^"), values.keep_fractions),
    "escapes": Fault(_NOTHING, values.decode_escapes),
    "string-argument": Fault(calls.TAKE_STRINGS, calls.check_strings),
    "number-argument": Fault(TAKE_NUMBERS, calls.check_numbers),
    "to-string": Fault(word_set("tostringornull"), calls.give_text),
    "zone-argument": Fault(calls.TAKE_ZONES, calls.give_zones),
    "percentile": Fault(calls.PERCENTILES, calls.check_percentiles),
    "loop-result": Fault(word_set("|"), calls.protect_loop_variables),
    "loop-aggregate": Fault(word_set("in"), calls.refuse_escaping_variables),
    "loop-nested": Fault(word_set("in"), calls.refuse_outer_loop_variables),
    "list-conversion": Fault(calls.CONVERT_LISTS, calls.convert_lists),
    "head-last": Fault(word_set("head last"), calls.pick_safely),
    "list-null": Fault(word_set("in head last"), lists.compare_null_members),
    "negative-index": Fault(GIVE_ARRAYS | _STAR, lists.count_from_end, fixed_in=(2, 18, 0)),
    "length": Fault(word_set("length"), calls.count_characters),
    "range-to-length": Fault(word_set("range"), calls.count_up_to_length),
    "range-overflow": Fault(word_set("range"), calls.check_range_ends),
    "range-of-one": Fault(word_set("range"), calls.range_of_one, probe=b"RETURN range(1, 1) = [1]"),
    "reverse-of-one": Fault(
        word_set("reverse"), calls.reverse_one, probe=b"RETURN reverse([1]) = [1]"
    ),
    "max-min": Fault(
        frozenset(projections.EXTREMES),
        projections.sort_for_extremes,
        fixed_in=(2, 18, 0),
        probe=b"UNWIND [2, 1, 4, 3] AS x WITH max(x) AS a, min(x) AS b RETURN a = 4 AND b = 1",
    ),
    "grouping": Fault(
        AGGREGATES,
        projections.group_before_return,
        probe=b"SELECT array_agg(n::text ORDER BY k) = '{4,1,2}' FROM "
        b"(UNWIND [1, 1, 3, 1, 2, 3, 1] AS x RETURN x::int8 AS k, count(*) AS n) AS groups",
        reads_all=True,
    ),
    "collect-order": Fault(word_set("order"), projections.collect_in_order),
    "sorting": Fault(
        word_set("order"),
        projections.sort_by_arrays,
        probe=b"SELECT array_agg(x::text) = '{1,2,3,4,5}' FROM "
        b"(UNWIND [2, 5, 3, 1, 4] AS x RETURN x ORDER BY x::int8) AS sorted",
    ),
    # These copy parts of a query, with the edits that the rules above have made.
    "whole-write": Fault(_WRITES, after_writes.run_writes_whole, fixed_in=(2, 18, 6)),
    "sql-with": Fault(_WRITES, after_writes.refuse_unread_writes),
    "union-after-write": Fault(_WRITES, after_writes.refuse_reads_in_union),
    "path-per-row": Fault(_STAR, patterns.tie_long_edges),
    "read-after-write": Fault(_WRITES, after_writes.show_writes_to_reads, fixed_in=(2, 18, 6)),
    LOST_UPDATE: Fault(UPDATES, writes.guard_updates, fixed_in=(2, 18, 0)),
    "view": Fault(word_set("view"), indexes.refuse_unrestorable_views),
    "prepared-dijkstra": Fault(word_set("dijkstra"), patterns.never_prepare_search),
    "prepared-clock": Fault(calls.TAKE_ZONES, calls.never_prepare_clocks),
    # The core has the server check the first, and parameters.py rewrites for the second.
    WRITES_WHEN_READ_ONLY: Fault(_NOTHING, None, fixed_in=(2, 16, 0)),
    NO_PARAMETER_AFTER_IN: Fault(_NOTHING, None, fixed_in=(2, 17, 0)),
}
