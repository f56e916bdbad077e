"""The graph types for psycopg's own cursors. With `binary=True` those give raw bytes."""

from collections.abc import Callable
from typing import Any

from psycopg import postgres
from psycopg.abc import AdaptContext, Buffer
from psycopg.adapt import AdaptersMap, Dumper, Loader
from psycopg.types import TypeInfo

from . import decoding
from .graph import GraphId, printed_id

GRAPHID, VERTEX, EDGE, PATH = 7002, 7012, 7022, 7032
GRAPHID_ARRAY, VERTEX_ARRAY, EDGE_ARRAY, PATH_ARRAY = 7001, 7011, 7021, 7031
UNKNOWN = 0
JSONB = postgres.types["jsonb"].oid
JSONB_ARRAY = postgres.types["jsonb"].array_oid
BOOL = postgres.types["bool"].oid
TEXT = postgres.types["text"].oid
NUMERIC = postgres.types["numeric"].oid
INT4 = postgres.types["int4"].oid
INT8 = postgres.types["int8"].oid

Parser = Callable[[bytes], Any]

PARSERS: dict[int, Parser] = {
    GRAPHID: lambda data: printed_id(data.decode()),
    VERTEX: decoding.parse_vertex,
    EDGE: decoding.parse_edge,
    PATH: decoding.parse_path,
    VERTEX_ARRAY: decoding.parse_vertex_array,
    EDGE_ARRAY: decoding.parse_edge_array,
}


class _GraphLoader(Loader):
    def __init__(self, oid: int, context: AdaptContext | None = None) -> None:
        super().__init__(oid, context)
        self._parse = PARSERS[oid]
        self._encoding = self.connection.info.encoding if self.connection else "utf-8"

    def load(self, data: Buffer) -> Any:
        # psycopg's name for SQL_ASCII, under which the server passes bytes through.
        if self._encoding in ("utf-8", "ascii"):
            return self._parse(bytes(data))
        return self._parse(str(data, self._encoding).encode())


class _GraphIdDumper(Dumper):
    oid = GRAPHID

    def dump(self, obj: GraphId) -> bytes:
        return obj.encode()


def register_graph_types(adapters: AdaptersMap) -> None:
    """Load the graph types and dump `GraphId`. The rules for jsonb and `str` stay as they are."""
    # Only these two have arrays in PostgreSQL's own syntax, for which this registers a loader.
    TypeInfo("graphid", GRAPHID, GRAPHID_ARRAY).register(adapters)
    TypeInfo("graphpath", PATH, PATH_ARRAY).register(adapters)
    for oid in PARSERS:
        adapters.register_loader(oid, _GraphLoader)
    adapters.register_dumper(GraphId, _GraphIdDumper)
