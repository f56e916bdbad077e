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
from .statement import Hazards, Placeholders, Statement

Params = Sequence[Any] | Mapping[str, Any]
Bound = tuple[list[bytes | None], tuple[int, ...], list[int] | None]

_SURROGATE = "holds a character that cannot be encoded, such as a lone surrogate: send bytes"
_MUST_BE_MAP = (
    "stands for a whole property map, so it must be a dict: anything else crashes the server or "
    "corrupts the element. Pass {} for no properties"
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
    if placeholders.sql_formats:
        bound = _dump_sql(placeholders, values, given, context)
    if statement.hazards and (misfit := _misfit(statement.hazards, values)) is not None:
        raise _refusal(placeholders.slots[misfit][0], given, _MUST_BE_MAP)
    return bound


def check_sent(
    statement: Statement, values: Sequence[Buffer | None] | None, types: Sequence[int]
) -> None:
    """Refuse a cursor's statement that would do harm with these values, as psycopg dumped them."""
    if statement.hazards and (misfit := _misfit(statement.hazards, values or ())) is not None:
        raise ParameterError(f"{describe(misfit)} {_MUST_BE_MAP}")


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
        raise ProgrammingError("%(name)s placeholders take a mapping of parameters")
    elif placeholders.count != len(params):
        raise ProgrammingError(
            f"the query has {placeholders.count} %s placeholders, but {len(params)} parameters "
            "were given"
        )


def _refusal(key: int | str, params: Any, reason: str) -> ParameterError:
    return ParameterError(f"{describe(key)} ({type(params[key]).__name__}) {reason}")


def _misfit(hazards: Hazards, values: Sequence[Buffer | None]) -> int | None:
    """The position of a parameter that should be a map and is not."""
    if hazards.refusal:
        error, message = hazards.refusal
        raise error(message)
    return next((n for n in hazards.maps if 0 <= n < len(values) and not _is_map(values[n])), None)


def _is_map(value: Buffer | None) -> bool:
    # An array in PostgreSQL's syntax begins with a brace too, so the whole text is read.
    try:
        _parse_map(bytes(value or b"").removeprefix(_JSONB_VERSION))
    except (ValueError, RecursionError):
        return False
    return True


def _dump_sql(
    placeholders: Placeholders, values: list[Any], params: Any, context: AdaptContext | None
) -> Bound:
    transformer = Transformer(context)
    oids = list(placeholders.oids)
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
