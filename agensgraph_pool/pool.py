"""The pools, and the names of their counters."""

from ._async.pool import AsyncConnectionPool, AsyncNullConnectionPool
from ._policy.stats import COUNTERS
from ._sync.pool import ConnectionPool, NullConnectionPool

__all__ = [
    "COUNTERS",
    "AsyncConnectionPool",
    "AsyncNullConnectionPool",
    "ConnectionPool",
    "NullConnectionPool",
]
