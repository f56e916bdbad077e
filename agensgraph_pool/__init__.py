"""A connection pool for AgensGraph."""

from . import errors, pool
from ._async.handle.connection import AsyncConnection
from ._deadline import Deadline
from ._policy.notifications import Notification
from ._policy.queries import QueryEvent
from ._query import SentStatement
from ._sync.handle.connection import Connection
from ._values import Edge, GraphId, Path, Result, Vertex, to_json
from .pool import AsyncConnectionPool, AsyncNullConnectionPool, ConnectionPool, NullConnectionPool

__all__ = [
    "AsyncConnection",
    "AsyncConnectionPool",
    "AsyncNullConnectionPool",
    "Connection",
    "ConnectionPool",
    "Deadline",
    "Edge",
    "GraphId",
    "Notification",
    "NullConnectionPool",
    "Path",
    "QueryEvent",
    "Result",
    "SentStatement",
    "Vertex",
    "errors",
    "pool",
    "to_json",
]
