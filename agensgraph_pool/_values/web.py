"""JSON for an HTTP response."""

from msgspec import json


def _as_builtin(value: object) -> str:
    if isinstance(value, str):
        return str.__str__(value)
    raise TypeError(f"to_json() cannot encode {type(value).__name__}: convert it first")


_ENCODER = json.Encoder(enc_hook=_as_builtin, decimal_format="number")


def to_json(value: object) -> bytes:
    """Encode results, graph elements and containers of them. Ids become strings."""
    return _ENCODER.encode(value)
