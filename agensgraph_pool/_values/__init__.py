"""Values: graph types, and their way between Python and the wire. No I/O."""

from .adapters import register_graph_types
from .graph import Edge, GraphId, Path, Result, Vertex
from .names import check_graph_name
from .rows import load, load_batches
from .web import to_json

__all__ = [
    "Edge",
    "GraphId",
    "Path",
    "Result",
    "Vertex",
    "check_graph_name",
    "load",
    "load_batches",
    "register_graph_types",
    "to_json",
]
