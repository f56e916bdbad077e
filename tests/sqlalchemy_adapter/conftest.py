import asyncio

import pytest
import sqlalchemy
from psycopg.conninfo import conninfo_to_dict
from sqlalchemy.ext import asyncio as sqlalchemy_asyncio
from sqlalchemy.util import await_only, greenlet_spawn

from agensgraph_pool import AsyncConnectionPool, ConnectionPool
from agensgraph_sqlalchemy import create_async_engine, create_engine, pool_of


class Stack:
    """Makes pools and engines. An async engine is driven as its own methods drive it."""

    def __init__(self, awaits):
        self.awaits = awaits
        self.finish = await_only if awaits else lambda outcome: outcome
        self.pools = []

    def pool(self, dsn, **options):
        pool_class = AsyncConnectionPool if self.awaits else ConnectionPool
        self.pools.append(pool := pool_class(dsn, **{"min_size": 1, "max_size": 1} | options))
        self.finish(pool.open(wait=True))
        return pool

    def engine(self, pool, **options):
        if self.awaits:
            return create_async_engine(pool, **options).sync_engine
        return create_engine(pool, **options)

    def from_url(self, url, **options):
        if self.awaits:
            engine = sqlalchemy_asyncio.create_async_engine(url, **options).sync_engine
        else:
            engine = sqlalchemy.create_engine(url, **options)
        self.pools.append(pool_of(engine))
        return engine

    def run(self, test, arguments):
        try:
            test(**arguments)
        finally:
            for pool in self.pools:
                self.finish(pool.close(0.5))


@pytest.fixture(params=["sync", "async"])
def stack(request):
    return Stack(request.param == "async")


@pytest.fixture
def url(dsn):
    parts = conninfo_to_dict(dsn)
    return sqlalchemy.URL.create(
        "postgresql+agensgraph_pool",
        *(parts.get(name) for name in ("user", "password", "host", "port", "dbname")),
    )


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem):
    test, stack = pyfuncitem.obj, pyfuncitem.funcargs.get("stack")
    if stack and stack.awaits:
        pyfuncitem.obj = lambda **given: asyncio.run(greenlet_spawn(stack.run, test, given))
    elif stack:
        pyfuncitem.obj = lambda **given: stack.run(test, given)
    try:
        return (yield)
    finally:
        pyfuncitem.obj = test
