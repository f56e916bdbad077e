"""Python values as Cypher parameters.

Users store these bytes and look them up again, so the encoding is a format that does not change.
On 2.15 a None inside a map stays until the map is stored, while a literal NULL is dropped at once.
"""

from base64 import b64encode
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from datetime import UTC, date, datetime, time
from decimal import Decimal
from enum import Enum
from gc import get_referents
from math import isfinite
from numbers import Integral
from typing import Any
from uuid import UUID

from msgspec import Raw, json
from psycopg.types.json import Json, Jsonb

from .adapters import BOOL, INT4, INT8, JSONB, NUMERIC, TEXT, UNKNOWN
from .graph import Edge, GraphId, Vertex

MAX_DEPTH = 100
MAX_ITEMS = 5_000_000
MAX_BYTES = 64 * 2**20
MAX_DIGITS = 4000

Typed = tuple[bytes | None, int]
"""The bytes, and the oid of their type."""

_BULK = 32
_SORTED_BY = (str, int, float, dict, list)
_PLAIN = {*_SORTED_BY, bool, type(None)}
_INTS = (int, Integral)
_INT_LIMIT = 10**MAX_DIGITS
# From here on a float is written with an exponent, and the server would print it as an integer.
_FLOAT_LIMIT = 1e16
_TOO_LARGE = f"is larger than {MAX_BYTES >> 20} MiB or {MAX_ITEMS:,} items: send it in batches"
_TOO_LONG = f"holds a number of more than {MAX_DIGITS} digits: send it as a string"

_dumps = json.Encoder(decimal_format="number").encode


class Unencodable(Exception):
    """Why a value was refused, as the rest of a sentence. It never quotes the value."""


def encode_value(value: object) -> bytes | None:
    if type(value) is int and value.bit_length() < 64:
        return b"%d" % value
    if value is None:
        return None
    if type(value) is not str or "\0" in value:
        value = _Simplifier().simplify(value, MAX_DEPTH)
    data = _dumps(value)
    if len(data) > MAX_BYTES:
        raise Unencodable(_TOO_LARGE)
    return data


def encode_argument(value: object) -> Typed:
    """For a function: with the type that the same literal has, so that it chooses the same form."""
    return _typed(value, TEXT, JSONB)


def encode_operand(value: object) -> Typed:
    """For an operator or a cast, which give a string or a NULL its type, as they do a literal."""
    return _typed(value, UNKNOWN, UNKNOWN)


def encode_number(value: object) -> Typed:
    data, oid = _typed(value, TEXT, NUMERIC)
    if oid not in (INT4, INT8, NUMERIC):
        raise Unencodable("stands where only a number can, so it must be an int, float or Decimal")
    return data, oid


def _typed(value: object, string_oid: int, null_oid: int) -> Typed:
    data = encode_value(value)
    if data is None:
        return None, null_oid
    if data[:1] in b"[{n" or isinstance(value, Json | Jsonb):
        return data, JSONB
    if data[:1] == b'"':
        return json.decode(data).encode(), string_oid
    if data[:1] in b"tf":
        return data, BOOL
    if len(data) > 20 or not data.lstrip(b"-").isdigit():
        return data, NUMERIC
    bits = int(data).bit_length()
    return data, INT4 if bits < 32 else INT8 if bits < 64 else NUMERIC


def map_keys(value: Any) -> tuple[str, ...]:
    """The keys that a parameter is stored with. What is no map, or is refused, has none."""
    if type(value) is dict and all(type(key) is str and key.isprintable() for key in value):
        return tuple(value)
    try:
        data = encode_value(value) or b""
    except (Unencodable, UnicodeEncodeError):
        return ()
    return tuple(json.decode(data, type=dict[str, Raw])) if data[:1] == b"{" else ()


def encode_count(value: object) -> bytes | None:
    """The operand of LIMIT or SKIP."""
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, _INTS) or not 0 <= int(value) < 2**63:
        raise Unencodable("follows LIMIT or SKIP, so it must be an int from 0 to 2**63 - 1")
    return b"%d" % int(value)


def encode_position(value: object) -> bytes | None:
    """The start or the length of a substring."""
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, _INTS) or abs(int(value)) >= 2**31:
        raise Unencodable("is the start or the length of a substring, so it must be a 32-bit int")
    return b"%d" % int(value)


def encode_id(value: object) -> bytes | None:
    """What `id(x)` is compared with."""
    return None if value is None else _graph_id(value).encode()


def encode_list(value: object) -> bytes | None:
    """The operand of IN. Order does not matter there, so a set will do."""
    return None if value is None else encode_value(_members(value))


def encode_members(value: object) -> bytes | None:
    """The operand of IN as an array of jsonb. A NULL comes first, unless there are no members."""
    if (data := encode_list(value)) is None or data == b"[]":
        return data and b"{}"
    members = (bytes(each) for each in json.decode(data, type=list[Raw]))
    escaped = (each.replace(b"\\", b"\\\\").replace(b'"', b'\\"') for each in members)
    return b'{NULL,"%b"}' % b'","'.join(escaped)


def encode_miss(value: object) -> bytes | None:
    """What IN gives for a value that it does not find: NULL if the list has one, and else false."""
    return None if value is None or any(each is None for each in _members(value)) else b"f"


def encode_id_list(value: object) -> bytes | None:
    """The operand of `id(x) IN`."""
    return None if value is None else encode_value([_graph_id(item) for item in _members(value)])


def _members(value: Any) -> list[Any]:
    members = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(members, list | tuple | set | frozenset):
        raise Unencodable("follows IN, so it must be a list, a tuple or a set")
    return list(members)


def _graph_id(value: Any) -> GraphId:
    if isinstance(value, GraphId):
        return value
    try:
        return GraphId(value)
    except (TypeError, ValueError):
        raise Unencodable(
            'is compared with an id, which takes a GraphId or its text, such as "3.1"'
        ) from None


class _Simplifier:
    """Reduces a value to JSON's types, counting as it goes so that a huge one fails early."""

    __slots__ = ("_characters", "_items")

    def __init__(self) -> None:
        self._characters = self._items = 0

    def simplify(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if kind is str:
            return self._text(value)
        if kind is int:
            return value if value.bit_length() < 64 else self._long_number(value)
        if kind is float:
            return value if -_FLOAT_LIMIT < value < _FLOAT_LIMIT else self._long_number(value)
        if kind is bool or value is None:
            return value
        if depth == 0 and kind in (dict, list):
            raise Unencodable(f"contains itself, or is nested more than {MAX_DEPTH} deep")
        if kind in (dict, list) and len(value) >= _BULK and self._is_plain(value, depth):
            return value
        if kind is dict:
            self._count(len(value))
            self._keys(value)
            return {key: self.simplify(item, depth - 1) for key, item in value.items()}
        if kind is list:
            self._count(len(value))
            return [self.simplify(item, depth - 1) for item in value]
        if isinstance(value, Decimal):
            return self._long_number(value)
        return self.simplify(_convert(value), depth)

    def _is_plain(self, value: object, depth: int) -> bool:
        """Whether a large value needs no change, checked a column at a time by built-ins alone."""
        items, characters = self._items, self._characters
        columns = [([value], depth)]
        while columns:
            column, depth = columns.pop()
            kinds = set(map(type, column))
            if not (depth and kinds <= _PLAIN):
                return False
            texts, ints, floats, maps, lists = (_of(kind, kinds, column) for kind in _SORTED_BY)
            entries = sum(map(len, maps))
            items += entries + sum(map(len, lists))
            if items > MAX_ITEMS or not _are_short(ints, floats):
                return False
            keys: set[Any] = set().union(*maps)
            if set(map(type, keys)) - {str}:
                return False
            characters += sum(map(len, texts)) + entries * max(map(len, keys), default=0)
            if characters > MAX_BYTES or "\0" in "".join(texts) or "\0" in "".join(keys):
                return False
            if inner := get_referents(*lists, *maps):
                # Maps with the same keys mostly have one type under each, which needs no sorting.
                is_table = not lists and len(maps) >= _BULK and entries == len(keys) * len(maps)
                width = len(keys) if is_table else 1
                columns += [(inner[n::width], depth - 1) for n in range(width)]
        self._items, self._characters = items, characters
        return True

    def _count(self, items: int) -> None:
        self._items += items
        if self._items > MAX_ITEMS:
            raise Unencodable(_TOO_LARGE)

    def _text(self, text: str) -> str:
        self._characters += len(text)
        if self._characters > MAX_BYTES:
            raise Unencodable(_TOO_LARGE)
        if "\0" in text:
            raise Unencodable("holds a NUL character, which the server cannot store: send bytes")
        return text

    def _keys(self, mapping: dict[Any, Any]) -> None:
        try:
            self._text("".join(mapping))
        except TypeError:
            raise Unencodable("holds a map with a key that is not a str: convert it") from None

    def _long_number(self, value: int | float | Decimal) -> Raw:
        if isinstance(value, int):
            if abs(value) >= _INT_LIMIT:
                raise Unencodable(_TOO_LONG)
            return Raw(self._text(str(value)))
        if not (value.is_finite() if isinstance(value, Decimal) else isfinite(value)):
            raise Unencodable("holds NaN or an infinity, which JSON lacks: send None or a string")
        if isinstance(value, float):
            return Raw(self._text(f"{Decimal(repr(value)):.1f}"))
        if value.adjusted() >= MAX_DIGITS or int(value.as_tuple().exponent) < -MAX_DIGITS:
            raise Unencodable(_TOO_LONG)
        return Raw(self._text(f"{value:f}"))


def _of(kind: type, kinds: set[type], values: list[Any]) -> list[Any]:
    if kind not in kinds:
        return []
    return values if len(kinds) == 1 else [value for value in values if type(value) is kind]


def _are_short(ints: list[int], floats: list[float]) -> bool:
    # A NaN makes the sum NaN, which fails the comparison.
    return sum(map(abs, floats)) < _FLOAT_LIMIT and sum(map(abs, ints)).bit_length() < 128


def _convert(value: Any) -> Any:
    """One step from any other type towards JSON's."""
    match value:
        case Enum():
            return value.value
        case str():
            return str.__str__(value)
        case int():
            return int(value)
        case float():
            return float(value)
        case list() | tuple():
            return list(value)
        case Vertex() | Edge():
            raise Unencodable("holds a vertex or an edge: pass its .id or its .properties")
        case Mapping():
            return dict(value)
        case datetime() | date() | time():
            return _iso(value)
        case UUID():
            return str(value)
        case bytes() | bytearray() | memoryview():
            return b64encode(bytes(value)).decode()
        case Json() | Jsonb():
            return value.obj
    return _unpack_model(value)


def _unpack_model(value: Any) -> Any:
    """A Pydantic model or a dataclass, as the map that validates back into it."""
    if isinstance(value, type):
        raise Unencodable("holds a class: pass an instance of it")
    if hasattr(value, "model_dump"):
        try:
            return value.model_dump(by_alias=True, round_trip=True, warnings=False)
        except ValueError:
            raise Unencodable(
                "holds a model that Pydantic cannot dump, as when it contains itself"
            ) from None
    if is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in fields(value)}
    return _unpack_array(value)


def _iso(value: date | time) -> str:
    """One text for each instant, and of one width, so that they compare as the instants do."""
    if isinstance(value, datetime) and value.utcoffset() is not None:
        try:
            return _iso(value.astimezone(UTC).replace(tzinfo=None)) + "Z"
        except OverflowError:
            raise Unencodable("holds a datetime outside the years 1 to 9999 in UTC") from None
    if isinstance(value, datetime | time):
        return value.isoformat(timespec="microseconds")
    return value.isoformat()


def _unpack_array(value: Any) -> Any:
    """The arrays and scalars of NumPy and the vectors of pgvector, without importing either."""
    unpack = getattr(value, "tolist", None) or getattr(value, "to_list", None)
    # NumPy unpacks its times as dates or as integers, depending on their unit.
    is_time = getattr(getattr(value, "dtype", None), "kind", None) in ("m", "M")
    if unpack and not is_time and type(unpacked := unpack()) is not type(value):
        return unpacked
    raise Unencodable(
        f"holds a value of type {type(value).__name__}, which has no encoding: convert it to "
        "a str, a number, a list or a dict"
    )
