"""JSON for an HTTP response."""

import sys
from dataclasses import fields, is_dataclass
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network
from typing import Any

from msgspec import Struct, json, structs
from psycopg.types.multirange import Multirange
from psycopg.types.range import Range

_AS_TEXT = (IPv4Address, IPv4Network, IPv6Address, IPv6Network, Range, Multirange)
_OFFICIAL_FIELDS = {
    "Vertex": ("id", "label", "properties"),
    "Edge": ("id", "label", "start", "end", "properties"),
    "Path": ("vertices", "edges"),
    "SparseVector": ("dimensions", "indices", "values"),
}


def _as_builtin(value: object) -> object:
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, _AS_TEXT):
        return str(value)
    if unpack := getattr(value, "tolist", None) or getattr(value, "to_list", None):
        return unpack()  # A vector.
    if _is_official(value):
        return _from_official(value)
    raise TypeError(f"to_json() cannot encode {type(value).__name__}: convert it first")


_ENCODER = json.Encoder(enc_hook=_as_builtin)


def to_json(value: object) -> bytes:
    """Encode results, graph elements and containers of them. Ids become strings."""
    data = _ENCODER.encode(value)
    # The official driver's elements and ids are structs, which msgspec encodes by their private
    # fields without asking. Each has this field, so only then is the value searched for them.
    if "agensgraph" in sys.modules and b'"labid":' in data:
        return _ENCODER.encode(_without_official(value))
    return data


def _is_official(value: object) -> bool:
    return type(value).__module__.partition(".")[0] == "agensgraph"


def _from_official(value: Any) -> object:
    """The official driver's types, in the shapes of ours."""
    name = type(value).__name__
    if name == "GraphId":
        return str(value)
    if name not in _OFFICIAL_FIELDS:
        raise TypeError(f"to_json() cannot encode {name}: convert it first")
    return {field: _without_official(getattr(value, field)) for field in _OFFICIAL_FIELDS[name]}


def _without_official(value: Any) -> object:
    if isinstance(value, dict):
        return {key: _without_official(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [*map(_without_official, value)]
    if isinstance(value, Struct):
        if _is_official(value):
            return _from_official(value)
        names = ((each.encode_name, each.name) for each in structs.fields(value))
        return {key: _without_official(getattr(value, name)) for key, name in names}
    if is_dataclass(value):
        return {each.name: _without_official(getattr(value, each.name)) for each in fields(value)}
    return value
