"""Values and statements: everything between Python and the wire that needs no I/O."""

from .adapters import register_graph_types
from .analysis import analyse, analyse_sent, commands_of
from .binding import Params, bind, check_sent
from .conflicts import is_conflict
from .graph import Edge, GraphId, Path, Result, Vertex
from .names import check_graph_name
from .repairs import failed_map_check
from .rows import load
from .settings import UNKNOWN_SETTING, settings_named
from .statement import Kind, Statement
from .tokens import Tokens
from .web import to_json

__all__ = [
    "UNKNOWN_SETTING",
    "Edge",
    "GraphId",
    "Kind",
    "Params",
    "Path",
    "Result",
    "Statement",
    "Tokens",
    "Vertex",
    "analyse",
    "analyse_sent",
    "bind",
    "check_graph_name",
    "check_sent",
    "commands_of",
    "failed_map_check",
    "is_conflict",
    "load",
    "register_graph_types",
    "settings_named",
    "to_json",
]
