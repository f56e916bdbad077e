"""Pydantic's view of the graph types. Imported only when Pydantic asks."""

from collections.abc import Callable
from functools import cache
from typing import Any

from msgspec.structs import asdict
from pydantic_core import CoreSchema, SchemaSerializer
from pydantic_core import core_schema as cs

from .decoding import parse_json
from .graph import ID_PATTERN, Edge, GraphId, Path, Result, Vertex
from .web import to_json


def schema_of(cls: type) -> CoreSchema:
    if issubclass(cls, GraphId):
        return cs.no_info_after_validator_function(cls, cs.str_schema(pattern=ID_PATTERN))

    def validate(value: object, parse: Callable[[object], dict[str, Any]]) -> object:
        return value if isinstance(value, cls) else cls(**parse(value))

    fields = {name: cs.typed_dict_field(schema) for name, schema in _fields(cls).items()}
    as_dict = cs.typed_dict_schema(fields)
    # Unlike a plain serializer, this kind passes on a route's response_model_exclude.
    dump = cs.wrap_serializer_function_ser_schema(lambda obj, go: go(asdict(obj)), schema=as_dict)
    return cs.no_info_wrap_validator_function(validate, as_dict, serialization=dump)


@cache
def serializer_of(cls: type) -> SchemaSerializer:
    return SchemaSerializer(schema_of(cls))


def _fields(cls: type) -> dict[str, CoreSchema]:
    if issubclass(cls, Result):
        # Pydantic has its own ideas about bytes, ranges and intervals.
        as_json = cs.plain_serializer_function_ser_schema(
            lambda rows: parse_json(to_json(rows)),
            return_schema=cs.list_schema(cs.list_schema()),
            when_used="json",
        )
        records = cs.list_schema(_tuple_of(cs.any_schema()), serialization=as_json)
        return {"records": records, "keys": cs.list_schema(cs.str_schema())}
    if issubclass(cls, Path):
        return {"vertices": _tuple_of(schema_of(Vertex)), "edges": _tuple_of(schema_of(Edge))}
    ends = {"start": schema_of(GraphId), "end": schema_of(GraphId)} if issubclass(cls, Edge) else {}
    properties = cs.dict_schema(cs.str_schema(), cs.any_schema())
    return {"id": schema_of(GraphId), "label": cs.str_schema(), **ends, "properties": properties}


def _tuple_of(item: CoreSchema) -> CoreSchema:
    return cs.tuple_schema([item], variadic_item_index=0)
