"""Engines on a pool that the program has made, and the pool of an engine."""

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


def create_engine(pool: ConnectionPool, **options: Any) -> Engine:
    """An engine on `pool`. `options` are SQLAlchemy's, and `deadline`, `graph` and `settings`."""
    return sqlalchemy.create_engine(_URL, pool=pool, **options)


def create_async_engine(pool: AsyncConnectionPool, **options: Any) -> asyncio.AsyncEngine:
    """The same as `create_engine()`, for an async pool."""
    return asyncio.create_async_engine(_URL, pool=pool, **options)


@overload
def pool_of(engine: Engine) -> ConnectionPool: ...
@overload
def pool_of(engine: asyncio.AsyncEngine) -> AsyncConnectionPool: ...
def pool_of(engine: Engine | asyncio.AsyncEngine) -> ConnectionPool | AsyncConnectionPool:
    """The pool that `engine` borrows from, for a framework's adapter or for Cypher."""
    if not isinstance(dialect := getattr(engine, "dialect", None), BorrowingDialect):
        raise TypeError(f"pool_of() takes an engine whose URL begins with {_URL}")
    return dialect.lender
