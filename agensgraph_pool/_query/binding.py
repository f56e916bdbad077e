"""A statement's parameters, checked and encoded for libpq."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
from psycopg import DataError, ProgrammingError
from psycopg.abc import AdaptContext, Buffer
from psycopg.adapt import Transformer

from .._values.encoding import Unencodable
from ..errors import ParameterError
from .placeholders import describe
from .statement import Checks, Demand, Placeholders, Statement

Params = Sequence[Any] | Mapping[str, Any]
Bound = tuple[list[bytes | None], tuple[int, ...], list[int] | None]

_SURROGATE = "holds a character that cannot be encoded, such as a lone surrogate: send bytes"
_UNTYPED = (
    "would be sent with no type where Cypher expects jsonb, so the server would parse it: the "
    'string "12" would become a number. Use execute_query(), or wrap the value in Jsonb(...)'
)
_JSONB_VERSION = b"\x01"
_parse_map = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


def bind(statement: Statement, params: Params | None, context: AdaptContext | None) -> Bound:
    """Return the values, their type oids, and their formats unless all are text.

    Call it even when there are no parameters: it also refuses harmful literals.
    """
    placeholders = statement.placeholders
    given: Any = () if params is None else params
    if type(given) not in (tuple, list) or len(given) != placeholders.count:
        _check_shape(placeholders, given)
    values: list[Any] = []
    for key, encode in placeholders.slots:
        try:
            values.append(encode(given[key]))
            continue
        except Unencodable as error:
            reason = str(error)
        except UnicodeEncodeError:
            reason = _SURROGATE
        # Raised out here so that it has no context: a UnicodeEncodeError carries the value.
        raise _refusal(key, given, reason)
    bound: Bound = values, placeholders.oids, None
    if placeholders.typed_by_value or placeholders.sql_formats:
        bound = _with_types(placeholders, values, given, context)
    if statement.checks and (unmet := _unmet(statement.checks, values)):
        raise _refusal(placeholders.slots[unmet[0]][0], given, unmet[1].reason)
    return bound


def check_sent(
    statement: Statement,
    values: Sequence[Buffer | None] | None,
    types: Sequence[int],
    own_strings: bool = False,
) -> None:
    """Refuse a cursor's statement that would do harm with these values, as psycopg dumped them.

    `own_strings` says that the connection has a dumper of its own for `str`, which is trusted.
    """
    if not statement.checks:
        return
    values = values or ()
    for position in () if own_strings else statement.checks.read_as_json:
        if position < len(values) and values[position] is not None and not types[position]:
            raise ParameterError(f"{describe(position)} {_UNTYPED}")
    if unmet := _unmet(statement.checks, values):
        raise ParameterError(f"{describe(unmet[0])} {unmet[1].reason}")


def _check_shape(placeholders: Placeholders, params: object) -> None:
    if type(params) is dict or isinstance(params, Mapping):
        if placeholders.count:
            raise ProgrammingError("%s placeholders take a sequence of parameters, not a mapping")
        for key, _ in placeholders.slots:
            if key not in params:
                raise ProgrammingError(f"{describe(key)} is missing from the mapping")
    elif not isinstance(params, Sequence) or isinstance(params, str | bytes | bytearray):
        raise ProgrammingError(
            f"the parameters must be a sequence or a mapping, not {type(params).__name__}: "
            "write (value,) for a single one"
        )
    elif placeholders.count is None:
        raise ProgrammingError("%(name)s and $name placeholders take a mapping of parameters")
    elif placeholders.count != len(params):
        raise ProgrammingError(
            f"the query has {placeholders.count} %s placeholders, but {len(params)} parameters "
            "were given"
        )


def _refusal(key: int | str, params: Any, reason: str) -> ParameterError:
    return ParameterError(f"{describe(key)} ({type(params[key]).__name__}) {reason}")


def _unmet(checks: Checks, values: Sequence[Buffer | None]) -> tuple[int, Demand] | None:
    if checks.refusal:
        error, message = checks.refusal
        raise error(message)
    for position, demand in checks.demands:
        if position < len(values) and not demand.is_met(values[position]):
            return position, demand
    return None


def _as_map(value: Buffer | None) -> dict[str, msgspec.Raw] | None:
    # An array in PostgreSQL's syntax begins with a brace too, so the whole text is read.
    try:
        return _parse_map(bytes(value or b"").removeprefix(_JSONB_VERSION))
    except (msgspec.DecodeError, ValueError, RecursionError):
        return None


def _is_flat(value: Buffer | None) -> bool:
    return all(bytes(each)[:1] not in b"[{" for each in (_as_map(value) or {}).values())


MUST_BE_MAP = Demand(
    lambda value: _as_map(value) is not None,
    "stands for a whole property map, so it must be a dict: anything else crashes the server or "
    "corrupts the graph. Pass {} for no properties",
)
MUST_BE_FLAT = Demand(
    _is_flat,
    "is a pattern's property map with a list or a map in it, which the server would match by "
    "containment and not by equality. Write the keys, as in `{tags: %s}`, or use execute_query() "
    "on a connection of the pool's own class: the official driver's sends the map as it is",
)
MUST_BE_PRESENT = Demand(
    lambda value: value is not None,
    "is None in the property map of a variable-length edge, where the server would match every "
    "edge. Leave the key out, or filter with `all(e IN r WHERE ...)`",
)


def _with_types(
    placeholders: Placeholders, values: list[Any], params: Any, context: AdaptContext | None
) -> Bound:
    oids = list(placeholders.oids)
    for position in placeholders.typed_by_value:
        values[position], oids[position] = values[position]
    if not placeholders.sql_formats:
        return values, tuple(oids), None
    transformer = Transformer(context)
    formats = [0] * len(values)
    for position, format in placeholders.sql_formats.items():
        if (value := values[position]) is None:
            continue
        try:
            dumper = transformer.get_dumper(value, format)
            values[position] = dumper.dump(value)
            oids[position], formats[position] = dumper.oid, dumper.format
            continue
        except UnicodeEncodeError:
            reason = _SURROGATE
        except (DataError, ProgrammingError) as error:
            reason = f"was refused by psycopg: {error}"
        raise _refusal(placeholders.slots[position][0], params, reason)
    return values, tuple(oids), formats if any(formats) else None
