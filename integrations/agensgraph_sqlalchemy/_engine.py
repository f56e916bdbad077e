"""Engines on a pool that the program has made, and the pool of an engine."""

from collections.abc import Mapping
from typing import Any, overload

import sqlalchemy
from sqlalchemy import Engine
from sqlalchemy.dialects import registry
from sqlalchemy.ext import asyncio

from agensgraph_pool import AsyncConnectionPool, ConnectionPool

from ._borrowing import BorrowingDialect

# The package's entry point does the same, but a frozen program has no metadata.
registry.register("postgresql.agensgraph_pool", BorrowingDialect.__module__, "BorrowingDialect")
_URL = "postgresql+agensgraph_pool://"


def create_engine(
    pool: ConnectionPool,
    *,
    deadline: float | str | None = None,
    graph: str | None = None,
    settings: Mapping[str, object] | None = None,
    **options: Any,
) -> Engine:
    """An engine whose every connection is a borrow. `options` are SQLAlchemy's own."""
    options = _with(options, deadline=deadline, graph=graph, settings=settings)
    return sqlalchemy.create_engine(_URL, pool=pool, **options)


def create_async_engine(
    pool: AsyncConnectionPool,
    *,
    deadline: float | str | None = None,
    graph: str | None = None,
    settings: Mapping[str, object] | None = None,
    **options: Any,
) -> asyncio.AsyncEngine:
    """The same as `create_engine()`, for an async pool."""
    options = _with(options, deadline=deadline, graph=graph, settings=settings)
    return asyncio.create_async_engine(_URL, pool=pool, **options)


def _with(options: dict[str, Any], **borrows: object) -> dict[str, Any]:
    given = {name: value for name, value in borrows.items() if value is not None}
    return options | {"execution_options": {**options.get("execution_options", {}), **given}}


@overload
def pool_of(engine: Engine) -> ConnectionPool: ...
@overload
def pool_of(engine: asyncio.AsyncEngine) -> AsyncConnectionPool: ...
def pool_of(engine: Engine | asyncio.AsyncEngine) -> Any:
    """The pool that `engine` borrows from, for a framework's adapter or for Cypher."""
    if not isinstance(dialect := getattr(engine, "dialect", None), BorrowingDialect):
        raise TypeError(f"pool_of() takes an engine whose URL begins with {_URL}")
    return dialect.lender
