"""Waiters are served in order, at the same cost inside a scope as outside."""

import asyncio

import pytest

from agensgraph_pool import AsyncConnectionPool, errors
from agensgraph_pool._async.lending import deadlock
from agensgraph_pool.scope import Scope


def run(dsn, size, main):
    async def with_pool():
        async with AsyncConnectionPool(dsn, min_size=size, max_size=size) as pool:
            await pool.wait()
            return await main(pool)

    return asyncio.run(with_pool())


def test_a_scope_with_more_workers_than_connections_starves_nobody(dsn):
    async def worker(pool, served):
        while not served.done():
            await pool.execute_query("SELECT pg_sleep(0.002)")

    async def job(pool, served):
        with pool.scope(60):
            await asyncio.gather(*(worker(pool, served) for _ in range(6)))

    async def main(pool):
        running = asyncio.create_task(job(pool, served := asyncio.Future()))
        await asyncio.sleep(0.05)
        try:
            with pool.scope(5):
                return (await pool.execute_query("SELECT 1")).scalar()
        finally:
            served.set_result(None)
            await running

    assert run(dsn, 3, main) == 1


def test_the_waiters_of_a_gather_share_one_look_for_a_deadlock(dsn, monkeypatch):
    looks, look = [], deadlock.how_stuck
    monkeypatch.setattr(deadlock, "how_stuck", lambda *args: looks.append(1) or look(*args))

    async def main(pool):
        with pool.scope(60) as scope:
            async with pool.connection(holder=scope):
                return await asyncio.gather(*(pool.execute_query("SELECT 1") for _ in range(300)))

    assert len(run(dsn, 3, main)) == 300
    assert len(looks) == 1


@pytest.mark.parametrize("size", [4, 8])
def test_a_deadlock_costs_one_request_and_not_all_that_queue_behind_it(dsn, size):
    async def request(pool):
        with Scope(60) as scope:
            async with pool.connection(holder=scope) as conn:
                await conn.execute_query("SELECT 1")
                await pool.execute_query("SELECT 1")

    async def main(pool):
        return await asyncio.gather(*(request(pool) for _ in range(80)), return_exceptions=True)

    failures = [*filter(None, run(dsn, size, main))]
    assert {type(it) for it in failures} == {errors.PoolTimeout}
    assert len(failures) <= 1.5 * 80 / size
