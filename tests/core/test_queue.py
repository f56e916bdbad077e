"""Waiting for a connection: order, shedding under overload, and deadlocks."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from agensgraph_pool import AsyncConnectionPool, ConnectionPool, Deadline, Result, errors
from agensgraph_pool._async.lending import deadlock
from agensgraph_pool.scope import Scope
from tests.driving import eventually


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


@pytest.mark.parametrize("is_requests_own", [False, True])
def test_a_deadlock_of_gathers_takes_few_looks_and_costs_one_request(
    dsn, monkeypatch, is_requests_own
):
    looks, look = [], deadlock.how_stuck
    monkeypatch.setattr(deadlock, "how_stuck", lambda *args: looks.append(1) or look(*args))

    async def request(pool, all_hold):
        with pool.scope(60) as scope:
            async with pool.connection(holder=scope if is_requests_own else None):
                await all_hold.wait()
                queries = (pool.execute_query("SELECT 1") for _ in range(200))
                return {*map(type, await asyncio.gather(*queries, return_exceptions=True))}

    async def main(pool):
        all_hold = asyncio.Barrier(3)
        return await asyncio.gather(*(request(pool, all_hold) for _ in range(3)))

    assert [it for it in run(dsn, 3, main) if it != {Result}] == [{errors.PoolTimeout}]
    assert len(looks) < 10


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


def test_waiters_are_served_in_order_and_max_waiting_refuses_the_rest(pools, dsn):
    pool, served = pools.open(dsn, max_waiting=5), []

    def borrow(number):
        with pool.connection():
            served.append(number)

    with ThreadPoolExecutor(5) as threads, pool.connection():
        for number in range(5):
            threads.submit(borrow, number)
            eventually(lambda n=number: pool.get_stats()["requests_waiting"] == n + 1)
        with pytest.raises(errors.TooManyRequests):
            pool.getconn()
    assert served == [0, 1, 2, 3, 4]


def test_a_timeout_on_a_busy_pool_names_the_holders(dsn):
    with ConnectionPool(dsn, min_size=2, max_size=2) as pool, pool.connection(holder="GET /x"):
        with pool.connection(), pytest.raises(errors.PoolTimeout) as caught:
            pool.getconn(timeout=0.1)
    assert "all 2 connections are busy, held by GET /x for 0." in str(caught.value)
    assert "test_queue.py:" in str(caught.value)


async def _flood(pool, borrowers, seconds=0.01):
    async def borrow():
        try:
            async with pool.connection(timeout=1) as conn:
                await conn.execute("SELECT pg_sleep(%s)", [seconds])
        except psycopg.OperationalError as error:
            return type(error)

    tasks = []
    for _ in range(borrowers // 20):
        tasks += [asyncio.create_task(borrow()) for _ in range(20)]
        await asyncio.sleep(0.01)
    return await asyncio.gather(*tasks)


def test_an_overloaded_pool_sheds_what_it_cannot_serve_in_time(dsn):
    async def main():
        async with AsyncConnectionPool(dsn, min_size=2, max_size=2) as pool:
            return await _flood(pool, 3000)

    outcomes = asyncio.run(main())
    assert outcomes.count(errors.Overloaded) > 1500
    assert outcomes.count(None) > 5 * outcomes.count(errors.DeadlineExceeded)


def test_shedding_begins_although_late_borrowers_lose_their_connections(dsn):
    async def main():
        async with AsyncConnectionPool(dsn, min_size=8, max_size=8) as pool:
            return await _flood(pool, 4000, 0.2)

    assert asyncio.run(main()).count(errors.Overloaded) > 500


def test_one_stall_does_not_make_the_pool_shed_a_burst_that_fits(dsn):
    async def main():
        async with AsyncConnectionPool(dsn, min_size=2, max_size=2) as pool:
            queries = ["SELECT 1"] * 40 + ["SELECT pg_sleep(2)"] * 2 + ["SELECT 1"] * 30
            queued = [asyncio.create_task(pool.execute_query(query)) for query in queries]
            await queued[41]
            burst = (pool.execute_query("SELECT 1", deadline=Deadline(5)) for _ in range(200))
            return await asyncio.gather(*burst, *queued)

    assert len(asyncio.run(main())) == 272


@pytest.mark.parametrize("budget", [None, 5])
def test_quick_borrowers_behind_slow_reports_are_all_served(dsn, budget):
    async def main():
        async with AsyncConnectionPool(dsn, min_size=20, max_size=20) as pool:
            queries = ["SELECT pg_sleep(0.3)"] * 60 + ["SELECT 1"] * 1000
            asked = (pool.execute_query(it, deadline=budget and Deadline(budget)) for it in queries)
            return await asyncio.gather(*asked)

    assert len(asyncio.run(main())) == 1060


@pytest.mark.parametrize("budget", [None, 5])
def test_a_slow_spell_under_steady_load_refuses_nobody(dsn, budget):
    async def main():
        async with AsyncConnectionPool(dsn, min_size=4, max_size=4) as pool:
            tasks = []
            for tick in range(150):  # 600 a second, of which four hold every connection for 1 s.
                queries = ["SELECT pg_sleep(1)"] * 4 if tick == 30 else ["SELECT 1"] * 6
                for query in queries:
                    asked = pool.execute_query(query, deadline=budget and Deadline(budget))
                    tasks.append(asyncio.create_task(asked))
                await asyncio.sleep(0.01)
            return await asyncio.gather(*tasks)

    assert len(asyncio.run(main())) == 898


def test_a_borrower_with_no_deadline_is_never_shed(dsn):
    async def main():
        async with AsyncConnectionPool(dsn, min_size=2, max_size=2) as pool:
            flood, patient = asyncio.create_task(_flood(pool, 3000)), []
            while not flood.done():
                patient.append(asyncio.create_task(pool.execute_query("SELECT 1")))
                await asyncio.sleep(0.02)
            assert all(result.records == [(1,)] for result in await asyncio.gather(*patient))
            return await flood

    assert asyncio.run(main()).count(errors.Overloaded) > 1000


def assert_one_gave_way(outcomes):
    (failure,) = [outcome for outcome in outcomes if outcome]
    assert type(failure) is errors.PoolTimeout
    assert "itself waiting" in str(failure)
    assert "job 0" in str(failure)


def test_when_every_holder_is_a_waiting_thread_one_fails_and_the_rest_finish(dsn):
    def job(number):
        with Scope(60, name=f"job {number}"), pool.connection():
            together.wait(20)
            pool.execute_query("SELECT 1")

    together = threading.Barrier(4)
    with ConnectionPool(dsn, min_size=4, max_size=4) as pool, ThreadPoolExecutor(4) as threads:
        assert_one_gave_way([it.exception(20) for it in [threads.submit(job, n) for n in range(4)]])


async def directly(query):
    await query


async def in_a_gather(query):
    await asyncio.gather(query)


async def in_a_task_group(query):
    try:
        async with asyncio.TaskGroup() as group:
            group.create_task(query)
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None


@pytest.mark.parametrize("borrow_again", [directly, in_a_gather, in_a_task_group])
def test_when_every_holder_is_a_waiting_task_one_fails_and_the_rest_finish(dsn, borrow_again):
    async def job(pool, together, number):
        with Scope(60, name=f"job {number}") as scope:
            async with pool.connection(holder=scope):
                await together.wait()
                await borrow_again(pool.execute_query("SELECT 1"))

    async def main():
        async with AsyncConnectionPool(dsn, min_size=4, max_size=4) as pool, asyncio.timeout(20):
            together = asyncio.Barrier(4)
            jobs = [job(pool, together, number) for number in range(4)]
            return await asyncio.gather(*jobs, return_exceptions=True)

    assert_one_gave_way(asyncio.run(main()))


def test_a_scope_that_only_queues_behind_itself_is_no_deadlock(dsn):
    async def hold(pool):
        async with pool.connection():
            await asyncio.sleep(0.05)

    async def main():
        async with AsyncConnectionPool(dsn, min_size=1, max_size=1) as pool:
            with pool.scope(20) as scope:
                await asyncio.gather(*(hold(pool) for _ in range(4)))
                async with pool.connection(holder=scope):
                    started = asyncio.create_task(pool.execute_query("SELECT 1"))
                    await asyncio.sleep(0.2)
                return (await started).records

    assert asyncio.run(main()) == [(1,)]
