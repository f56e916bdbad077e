"""The pools, and the names that an adapter shares with them."""

from ._async.pool import AsyncConnectionPool, AsyncNullConnectionPool
from ._policy.conninfo import LIBPQ_KEYS
from ._policy.holders import calling_line
from ._policy.options import DEFAULT_TIMEOUT
from ._policy.stats import COUNTERS
from ._sync.pool import ConnectionPool, NullConnectionPool

__all__ = [
    "COUNTERS",
    "DEFAULT_TIMEOUT",
    "LIBPQ_KEYS",
    "AsyncConnectionPool",
    "AsyncNullConnectionPool",
    "ConnectionPool",
    "NullConnectionPool",
    "calling_line",
]
