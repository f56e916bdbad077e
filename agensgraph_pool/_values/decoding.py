"""The server's text, as Python values.

A vertex prints as `label[3.1]{...}`, an edge as `label[4.1][3.1,3.2]{...}`, and a path or an array
as `[element,element]`. Labels are not escaped, so they can imitate any of that. Each parser first
cuts the text where ordinary labels would put the cuts, and decodes all the pieces in one call. A
wrong cut never leaves valid JSON, and sends the text to `_search`, which tries every reading.
Of several valid readings, it takes the one with the shortest labels. An array of elements is
printed flat, whatever its dimensions.
"""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from decimal import Decimal
from itertools import repeat
from math import isfinite
from typing import Any, cast

import msgspec
from psycopg import DataError

from .graph import Edge, Path, Vertex, printed_id, printed_ids

Element = Vertex | Edge | None

_MAX_LABEL = 63
_ID = r"([0-9]++\.[0-9]++)"
_IDS = rf"\[{_ID}\](?:\[{_ID},{_ID}\])?(?=\{{)"
_ANY_IDS = re.compile(_IDS)
_VERTEX_HEAD = re.compile(rf"([^\[]*+)\[{_ID}\](?=\{{)")
_NEXT_HEAD = re.compile(rf'\}},([^\[,"]{{1,{_MAX_LABEL}}}+){_IDS}')

_decode = msgspec.json.Decoder().decode


def _fraction(text: str) -> float | Decimal:
    return number if isfinite(number := float(text)) else Decimal(text)


# jsonb holds numbers that neither float() nor int() will read.
_ANY_NUMBER = json.JSONDecoder(parse_float=_fraction, parse_int=lambda text: int(Decimal(text)))


def parse_json(data: bytes) -> Any:
    try:
        return _decode(data)
    except msgspec.ValidationError:
        return _ANY_NUMBER.decode(data.decode())


def _maps(pieces: list[str], closing: str = "") -> list[Any]:
    """Decode each piece, or none. The newline keeps a string from running on into the next."""
    try:
        return cast(list[Any], _decode("[" + f"{closing},\n".join(pieces) + closing + "]"))
    except msgspec.DecodeError:
        return []


def _columns(texts: Sequence[bytes], width: int) -> list[list[Any]] | None:
    """The labels, each of the ids and the properties, unless a label or a string has brackets."""
    parts = b"\0".join(texts).decode().replace("]{", "\0{").split("\0")
    heads = "[".join(parts[::2])
    fields = (heads if width == 2 else heads.replace(",", "[")).split("[")
    if len(parts) != 2 * len(texts) or len(fields) != width * len(texts):
        return None
    maps = _maps(parts[1::2])
    return [*(fields[n::width] for n in range(width)), maps] if maps else None


def parse_vertices(texts: Sequence[bytes]) -> Sequence[Element]:
    """Parse a whole column."""
    if not (columns := _columns(texts, 2)):
        return [*map(parse_vertex, texts)]
    labels, ids, maps = columns
    return [*map(Vertex, printed_ids(ids), labels, maps)]


def parse_edges(texts: Sequence[bytes]) -> Sequence[Element]:
    """Parse a whole column."""
    if not (columns := _columns(texts, 4)):
        return [_search(f"[{text.decode()}]", [Edge], alone=True)[0] for text in texts]
    labels, closed_ids, *ends_ids, maps = columns
    own, starts, ends = map(printed_ids, [map(str.rstrip, closed_ids, repeat("]")), *ends_ids])
    return [*map(Edge, own, labels, starts, ends, maps)]


def parse_vertex(data: bytes) -> Element:
    if head := _VERTEX_HEAD.match(text := data.decode()):
        try:
            return Vertex(printed_id(head[2]), head[1], _decode(text[head.end() :]))
        except msgspec.DecodeError:
            pass
    return _search(f"[{text}]", [Vertex], alone=True)[0]


def parse_edge(data: bytes) -> Element:
    return parse_edges([data])[0]


def parse_vertex_array(data: bytes) -> list[Element]:
    return _elements(data.decode(), [Vertex])


def parse_edge_array(data: bytes) -> list[Element]:
    return _elements(data.decode(), [Edge])


def parse_path(data: bytes) -> Path:
    elements: list[Any] = _elements(data.decode(), [Vertex, Edge])
    return Path(tuple(elements[::2]), tuple(elements[1::2]))


def _elements(text: str, cycle: list[type]) -> list[Element]:
    """Parse a bracketed list whose elements take their types from `cycle` in turn."""
    if text == "[]":
        return []
    parts = _NEXT_HEAD.split("}," + text[1:-2])
    if not parts[0] and text[-2] == "}" and (maps := _maps(parts[5::5], "}")):
        elements = list(map(_element, parts[1::5], *(parts[n::5] for n in (2, 3, 4)), maps))
        if list(map(type, elements)) == (cycle * len(maps))[: len(maps)]:
            return elements
    if len(cycle) > 1 and "NULL," in text:
        # A label may begin so. Edges that join their neighbours show that it is no NULL element.
        with suppress(DataError):
            if len(elements := _search(text, cycle, nulls=False)) > 1:
                return elements
    return _search(text, cycle)


def _element(label: str, own: str, start: str | None, end: str, properties: Any) -> Element:
    if start is None:
        return Vertex(printed_id(own), label, properties)
    return Edge(printed_id(own), label, printed_id(start), printed_id(end), properties)


def _search(
    text: str, cycle: list[type], *, alone: bool = False, nulls: bool = True
) -> list[Element]:
    """Find the reading of a bracketed list that has the shortest labels, by backtracking."""
    found: list[Element] = []
    choices = [_readings(text, 1, cycle[0])]
    visited = set()
    while choices:
        reading = next(choices[-1], None)
        del found[len(choices) - 1 :]
        if reading is None:
            choices.pop()
            continue
        element, end = reading
        if (element is None and not nulls) or (found and not _may_adjoin(found[-1], element)):
            continue
        found.append(element)
        if end == len(text) - 1:
            return found
        kind = cycle[len(found) % len(cycle)]
        if text[end] == "," and not alone and (end, kind, element) not in visited:
            visited.add((end, kind, element))
            choices.append(_readings(text, end + 1, kind))
    raise DataError("the server sent a graph value in a form that this version cannot read")


def _may_adjoin(first: Element, second: Element) -> bool:
    """In a path, an edge has the vertex beside it at one of its ends."""
    match first, second:
        case (Vertex() as vertex, Edge() as edge) | (Edge() as edge, Vertex() as vertex):
            return vertex.id in (edge.start, edge.end)
    return True


def _readings(text: str, start: int, kind: type) -> Iterator[tuple[Element, int]]:
    """Each element that could begin at `start`, and where it would end."""
    if text.startswith("NULL", start):
        yield None, start + len("NULL")
    bracket = start
    while (bracket := text.find("[", bracket + 1, start + _MAX_LABEL + 1)) > 0:
        ids = _ANY_IDS.match(text, bracket)
        if ids and (ids[2] is None) == (kind is Vertex):
            try:
                properties, end = _ANY_NUMBER.raw_decode(text, ids.end())
            except ValueError:
                continue
            yield _element(text[start:bracket], ids[1], ids[2], ids[3], properties), end
