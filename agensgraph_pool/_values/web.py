"""JSON for an HTTP response."""

from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network

from msgspec import json
from psycopg.types.multirange import Multirange
from psycopg.types.range import Range

_AS_TEXT = (IPv4Address, IPv4Network, IPv6Address, IPv6Network, Range, Multirange)


def _as_builtin(value: object) -> object:
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, _AS_TEXT):
        return str(value)
    if unpack := getattr(value, "tolist", None) or getattr(value, "to_list", None):
        return unpack()  # A vector.
    raise TypeError(f"to_json() cannot encode {type(value).__name__}: convert it first")


_ENCODER = json.Encoder(enc_hook=_as_builtin)


def to_json(value: object) -> bytes:
    """Encode results, graph elements and containers of them. Ids become strings."""
    return _ENCODER.encode(value)
