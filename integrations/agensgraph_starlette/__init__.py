"""A request is a scope, for Starlette and any other ASGI app."""

from importlib.util import find_spec

if find_spec("starlette") is None:
    raise ImportError("agensgraph_starlette needs Starlette: install agensgraph-pool[starlette]")

from ._access import (
    get_conn,
    get_deadline,
    get_sync_conn,
    may_have_committed,
    set_deadline,
    set_rollback,
)
from ._middleware import PoolMiddleware
from ._readiness import readiness
from ._sources import Pool
from ._tenants import GraphChooser, SettingsChooser
from ._values import GraphResponse

__all__ = [
    "GraphChooser",
    "GraphResponse",
    "Pool",
    "PoolMiddleware",
    "SettingsChooser",
    "get_conn",
    "get_deadline",
    "get_sync_conn",
    "may_have_committed",
    "readiness",
    "set_deadline",
    "set_rollback",
]
