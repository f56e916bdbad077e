"""`MATCH (v %s)` as `MATCH (v {'key': $1.'key'})`, which tests equality and can use an index."""

import re
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from .._values.encoding import map_keys
from ..errors import ParameterError
from .parameters import MAP_MARK
from .placeholders import describe
from .statement import Statement
from .tokens import quoted_string

MAX_KEYS = 1000

_MAX_VARIANTS = 16
_MAX_KEPT_BYTES = 4096
_MARKED = re.compile(rb"%b\d+%b" % (MAP_MARK, MAP_MARK))
_SPELLED = re.compile(rb"\$\d+|\{(?:'[^']*'|[^'}])*\}")


def with_pattern_maps(marked: Statement) -> Statement:
    """Turn a statement whose text has `MAP_MARK` in it into one that can be specialised."""
    variants = _Variants(marked)
    return replace(variants.plain, specialise=variants.choose)


def offset_before_spelling(marked: bytes, spelled: bytes, offset: int) -> int:
    """Where a byte of a specialised statement stands in the text that has `MAP_MARK` in it."""
    shift = 0
    for mark in _MARKED.finditer(marked):
        if offset < mark.start() + shift or not (
            found := _SPELLED.match(spelled, mark.start() + shift)
        ):
            break
        if offset < found.end():
            return mark.start()
        shift = found.end() - mark.end()
    return offset - shift


class _Variants:
    def __init__(self, marked: Statement) -> None:
        self._pieces = marked.text.split(MAP_MARK)
        self._numbers = list(dict.fromkeys(self._pieces[1::2]))
        self._keys = [marked.placeholders.slots[int(number) - 1][0] for number in self._numbers]
        self._kept: dict[tuple[tuple[str, ...], ...], Statement] = {}
        self.plain = replace(marked, text=self._text([()] * len(self._numbers)))

    def choose(self, params: Any) -> Statement:
        try:
            shapes = tuple([map_keys(params[key]) for key in self._keys])
        except (LookupError, TypeError):
            return self.plain  # `bind` says what is wrong.
        return self._kept.get(shapes) or self._make(shapes)

    def _make(self, shapes: tuple[tuple[str, ...], ...]) -> Statement:
        for key, shape in zip(self._keys, shapes, strict=True):
            if len(shape) > MAX_KEYS:
                raise ParameterError(
                    f"{describe(key)} is a pattern's property map with more than {MAX_KEYS} keys: "
                    "match on those that identify the element, and store the rest with SET"
                )
        statement = replace(self.plain, text=self._text(shapes))
        if len(self._kept) >= _MAX_VARIANTS:
            self._kept.clear()
        if len(statement.text) <= _MAX_KEPT_BYTES:
            self._kept[shapes] = statement
        return statement

    def _text(self, shapes: Sequence[tuple[str, ...]]) -> bytes:
        maps = dict(zip(self._numbers, map(_spell, self._numbers, shapes), strict=True))
        pieces = list(self._pieces)
        pieces[1::2] = [maps[number] for number in pieces[1::2]]
        return b"".join(pieces)


def _spell(number: bytes, keys: tuple[str, ...]) -> bytes:
    if not keys:
        return b"$" + number
    # Each key is a string, since a name would be cut at 63 bytes.
    strings = (quoted_string(key.encode()) for key in keys)
    return b"{%b}" % b", ".join(b"%b: $%b.%b" % (key, number, key) for key in strings)
