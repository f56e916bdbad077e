"""Finding the placeholders in a query: psycopg's `%s` and `%(name)s`, and Cypher's `$name`."""

import re
from bisect import bisect_right
from typing import NamedTuple

from psycopg import ProgrammingError
from psycopg.adapt import PyFormat

from .tokens import Tokens, slash_comment_hint

_PLACEHOLDER = re.compile(rb"%(?:\(([^)]++)\))?(.?)", re.DOTALL)
_GLUED = re.compile(rb"[\w$\x80-\xff]")


class Use(NamedTuple):
    key: int | str
    format: PyFormat = PyFormat.AUTO


def describe(key: int | str) -> str:
    return f"parameter {key + 1}" if isinstance(key, int) else f"parameter {key!r}"


def mark(query: bytes) -> tuple[bytes, dict[int, Use]]:
    """Put `$1` for each of psycopg's, so that the text can be read. Uses are given by offset."""
    if b"%" not in query:
        return query, {}
    text = bytearray()
    uses: dict[int, Use] = {}
    position = 0
    for found in _PLACEHOLDER.finditer(query):
        text += query[position : found.start()]
        position = found.end()
        if found[0] == b"%%":
            text += b"%"
            continue
        if found[2] not in (b"s", b"b", b"t"):
            raise ProgrammingError(
                f"the % at byte {found.start()} of the query begins no placeholder: write %s or "
                "%(name)s for a parameter, and %% for a percent sign"
            )
        text += b" " if _GLUED.match(text[-1:]) else b""
        key = found[1].decode() if found[1] else len(uses)
        uses[len(text)] = Use(key, PyFormat(found[2].decode()))
        text += b"$1 " if _GLUED.match(query, position) else b"$1"
    if len({type(use.key) for use in uses.values()}) > 1:
        raise ProgrammingError("the query mixes %s with %(name)s placeholders: use one style")
    text += memoryview(query)[position:]
    return bytes(text), uses


def offset_before_marking(query: bytes, offset: int) -> int:
    """Where a byte of what `mark` gave stands in the query."""

    def marked_length(end: int) -> int:
        return len(mark(query[:end])[0])

    ends = [0, *(found.end() for found in _PLACEHOLDER.finditer(query))]
    end = ends[bisect_right(ends, offset, key=marked_length) - 1]
    return end + offset - marked_length(end)


def locate(tokens: Tokens, marked: dict[int, Use]) -> dict[int, Use]:
    """The uses by token. One in a comment has none, and its value is not sent."""
    uses = {}
    for offset, use in marked.items():
        index = bisect_right(tokens.spans, offset, key=lambda span: span[0]) - 1
        if index < 0 or tokens.spans[index][1] <= offset:
            continue
        if not tokens.is_parameter(index):
            raise ProgrammingError(
                f"the placeholder of {describe(use.key)} is inside quotes, where it is only text: "
                "remove the quotes, or write %% for a percent sign" + slash_comment_hint(tokens)
            )
        uses[index] = use
    if marked and len(_parameters(tokens)) > len(uses):
        raise ProgrammingError("the query mixes $1 with %s placeholders: write only the latter")
    return uses


def named_uses(tokens: Tokens) -> dict[int, Use]:
    """The uses of `$name`, by token. With them, `%` is only a percent sign."""
    parameters = _parameters(tokens)
    named = [index for index in parameters if not tokens[index][1:2].isdigit()]
    if named and (len(named) < len(parameters) or _has_psycopg_placeholder(tokens)):
        raise ProgrammingError("the query mixes $name with other placeholders: use one style")
    return {index: Use(tokens.source(index)[1:].decode()) for index in named}


def _parameters(tokens: Tokens) -> list[int]:
    return [index for index, word in enumerate(tokens.words) if word[:1] == b"$" and word[1:]]


def _has_psycopg_placeholder(tokens: Tokens) -> bool:
    signs = (tokens.spans[n][1] - 1 for n, word in enumerate(tokens.words) if word[-1:] == b"%")
    found = (_PLACEHOLDER.match(tokens.text, offset) for offset in signs)
    return any(
        each and each[2] == b"s" and not _GLUED.match(tokens.text, each.end()) for each in found
    )
