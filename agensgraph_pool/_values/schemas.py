"""Pydantic's view of the graph types, from their annotations. Imported only when Pydantic asks."""

import json
from collections.abc import Callable
from functools import cache
from typing import Any, get_args, get_origin

from msgspec.structs import asdict, fields
from pydantic_core import CoreSchema, SchemaSerializer
from pydantic_core import core_schema as cs

from .names import ID_PATTERN
from .web import to_json


def schema_of(cls: Any) -> CoreSchema:
    if issubclass(cls, str):
        return cs.no_info_after_validator_function(cls, cs.str_schema(pattern=ID_PATTERN))

    def validate(value: object, parse: Callable[[object], dict[str, Any]]) -> object:
        return value if isinstance(value, cls) else cls(**parse(value))

    as_dict = cs.typed_dict_schema(
        {field.name: cs.typed_dict_field(_schema_for(field.type)) for field in fields(cls)}
    )
    # Unlike a plain serializer, this kind passes on a route's response_model_exclude.
    dump = cs.wrap_serializer_function_ser_schema(lambda obj, go: go(asdict(obj)), schema=as_dict)
    return cs.no_info_wrap_validator_function(validate, as_dict, serialization=dump)


@cache
def serializer_of(cls: type) -> SchemaSerializer:
    return SchemaSerializer(schema_of(cls))


def _schema_for(annotation: Any) -> CoreSchema:
    if annotation is str:
        return cs.str_schema()
    if annotation is Any:
        return cs.any_schema()
    origin = get_origin(annotation)
    if origin is None:
        return schema_of(annotation)
    first, *rest = get_args(annotation)
    if origin is dict:
        return cs.dict_schema(_schema_for(first), _schema_for(rest[0]))
    if origin is tuple:
        return cs.tuple_schema([_schema_for(first)], variadic_item_index=0)
    return cs.list_schema(_schema_for(first), serialization=None if first is str else _AS_ROWS)


# Pydantic has its own ideas about bytes, ranges and intervals.
_AS_ROWS = cs.plain_serializer_function_ser_schema(
    lambda rows: json.loads(to_json(rows)),
    return_schema=cs.list_schema(cs.list_schema()),
    when_used="json",
)
