"""A request is a scope, for FastAPI."""

from importlib.util import find_spec

if find_spec("fastapi") is None:
    raise ImportError("agensgraph_fastapi needs FastAPI: install agensgraph-pool[fastapi]")

from agensgraph_starlette import (
    GraphResponse,
    PoolMiddleware,
    may_have_committed,
    readiness,
    set_rollback,
)

from . import _values, fastapi_internals  # noqa: F401 (importing them installs them)
from ._dependencies import (
    Conn,
    SyncConn,
    conn_from,
    get_conn,
    get_deadline,
    get_sync_conn,
    route_deadline,
)
from ._lifespan import pool_lifespan

__all__ = [
    "Conn",
    "GraphResponse",
    "PoolMiddleware",
    "SyncConn",
    "conn_from",
    "get_conn",
    "get_deadline",
    "get_sync_conn",
    "may_have_committed",
    "pool_lifespan",
    "readiness",
    "route_deadline",
    "set_rollback",
]
