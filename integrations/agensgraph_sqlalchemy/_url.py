"""The pool that an engine makes for itself, from its URL and SQLAlchemy's pool arguments."""

from collections.abc import Mapping
from inspect import signature
from typing import Any

from sqlalchemy import NullPool, QueuePool

from agensgraph_pool import (
    AsyncConnectionPool,
    AsyncNullConnectionPool,
    ConnectionPool,
    NullConnectionPool,
)

_NO_LIMIT = 2**18
"""More connections than a server can have."""


def make_pool(
    params: dict[str, Any], given: Mapping[str, Any], is_async: bool
) -> ConnectionPool | AsyncConnectionPool:
    """`params` are the URL's parts and `connect_args`. They win over the arguments in `given`."""
    kind = given.get("poolclass", QueuePool)
    commits = given.get("pool_reset_on_return") == "commit"
    if commits or "creator" in given or not issubclass(kind, NullPool | QueuePool):
        raise TypeError(
            "the pool makes each connection, and rolls it back when it is returned. So leave out "
            'creator=, pool_reset_on_return="commit", and any poolclass= but QueuePool or NullPool'
        )
    named = {
        name: params.pop(name) for name in signature(ConnectionPool).parameters.keys() & params
    }
    options: dict[str, Any] = _translated(given) | named | {"kwargs": params}
    if issubclass(kind, NullPool):
        return (AsyncNullConnectionPool if is_async else NullConnectionPool)(**options)
    return (AsyncConnectionPool if is_async else ConnectionPool)(**options)


def _translated(given: Mapping[str, Any]) -> dict[str, Any]:
    # As min_size, pool_size would be opened at once by every worker. SQLAlchemy opens on demand.
    options: dict[str, Any] = {"min_size": 1, "timeout": given.get("pool_timeout")}
    if "pool_size" in given or "max_overflow" in given:
        size, overflow = int(given.get("pool_size", 5)), int(given.get("max_overflow", 10))
        options["max_size"] = size + overflow if size and overflow >= 0 else _NO_LIMIT
    if float(given.get("pool_recycle", -1)) > 0:
        options["max_lifetime"] = given["pool_recycle"]
    return options | {"check_connections": given.get("pool_pre_ping", True)}
