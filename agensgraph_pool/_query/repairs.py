"""Edits that keep a query from crashing the server on values that a client cannot see."""

from collections.abc import Iterator

import psycopg

from .cypher import Query
from .hazards import variable_length_edges, whole_map_operands
from .tokens import Edit, Tokens

# The server keeps the operand if it is a map. Otherwise it fails on a setting that cannot exist,
# since Cypher has no way to raise, and that error quotes no value.
_NO_MAP = "SET needs a map"
_CHECK_OPENS = b"coalesce(jsonb_path_query_first(("
_CHECK_CLOSES = (
    b""")::jsonb, 'strict $ ? (@.type() == "object")', {}, true), current_setting('%b'))"""
    % _NO_MAP.encode()
)
_GAVE_NO_MAP = (
    "the operand of `SET x =` or `SET x +=` was NULL or not a map, so the statement was undone. "
    "For one that may be missing, write coalesce(operand, {})"
)
_PARTS_OF_PATH = (b"relationships", b"edges", b"nodes", b"vertices")


def repairs(tokens: Tokens, queries: list[Query]) -> Iterator[Edit]:
    for start, stop in whole_map_operands(tokens, queries):
        yield from _around(tokens, start, stop, _CHECK_OPENS, _CHECK_CLOSES)
    for start, stop in _lists_to_pick_from(tokens) if queries else ():
        text = tokens.text[tokens.spans[start][0] : tokens.spans[stop - 1][1]]
        yield from _around(tokens, start, stop, b"CASE WHEN length(%b) > 0 THEN " % text, b" END")


def explain_error(error: psycopg.Error) -> psycopg.Error | None:
    """What the server's error means, if a check of ours raised it."""
    if error.sqlstate == "42704" and _NO_MAP in (error.diag.message_primary or ""):
        return psycopg.DataError(_GAVE_NO_MAP)
    return None


def _around(tokens: Tokens, start: int, stop: int, opens: bytes, closes: bytes) -> list[Edit]:
    first, last = tokens.spans[start][0], tokens.spans[stop - 1][1]
    return [(first, first, opens), (last, last, closes)]


def _lists_to_pick_from(tokens: Tokens) -> Iterator[tuple[int, int]]:
    """The lists of elements given to head() or last(), which crash on an empty one."""
    edge_lists = {tokens.name(opener + 1) for opener, _ in variable_length_edges(tokens)}
    for index, word in enumerate(tokens.words):
        if word in (b"head", b"last") and tokens[index + 1] == b"(":
            start, stop = first, last = index + 2, tokens.partners[index + 1]
            while tokens[first] == b"tail" and tokens.encloses(first + 1, last, b"("):
                first, last = first + 2, last - 1
            of_path = tokens[first] in _PARTS_OF_PATH and tokens[first + 1] == b"("
            is_edge_list = tokens.is_name(first) and tokens.name(first) in edge_lists
            if (of_path and last - first == 4) or (is_edge_list and last - first == 1):
                yield start, stop
