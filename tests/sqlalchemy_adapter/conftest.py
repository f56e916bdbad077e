import asyncio

import pytest
from sqlalchemy.util import await_only, greenlet_spawn

from agensgraph_pool import AsyncConnectionPool, ConnectionPool
from agensgraph_sqlalchemy import create_async_engine, create_engine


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

    def run(self, test, arguments):
        try:
            test(**arguments)
        finally:
            for pool in self.pools:
                self.finish(pool.close(0.5))


@pytest.fixture(params=["sync", "async"])
def stack(request):
    return Stack(request.param == "async")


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
