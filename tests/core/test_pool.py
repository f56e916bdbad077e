"""A pool's life: opening, sizes, upkeep, statistics and closing."""

import asyncio
import gc
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from urllib.parse import urlencode

import psycopg
import psycopg_pool
import pytest

import agensgraph_pool
from agensgraph_pool import AsyncConnectionPool, ConnectionPool, errors
from tests.driving import KEEPING, Pools, ask, backends, eventually, value

PID = "SELECT pg_backend_pid()"
IDLE_SECONDS = 6


def pid(pool):
    return pool.execute_query(PID).records[0][0]


def test_creating_a_pool_connects_nothing(pools, proxy):
    pool = pools.make(proxy.dsn)
    assert (pool.min_size, pool.max_size) == (4 if pools.keeps else 0, 16)
    with pytest.raises(errors.PoolClosed, match="not open yet"):
        pool.getconn()
    assert proxy.connections == 0


def test_a_pool_fills_closes_and_opens_again(pools, dsn):
    pool = pools.make(dsn, min_size=3)
    for _ in range(2):
        with pool:
            pool.wait()
            assert pool.get_stats()["pool_available"] == (3 if pools.keeps else 0)
            assert pool.execute_query("SELECT %s::text", ("x",)).records == [("x",)]
        eventually(lambda: backends(dsn) == 0)
        with pytest.raises(errors.PoolClosed, match="closed"):
            pool.getconn()


def test_closing_fails_the_waiters_and_lets_a_holder_finish(pools, dsn, stored):
    pool = pools.open(dsn)
    with ThreadPoolExecutor() as threads, pool.connection() as conn:
        waiter = threads.submit(pool.getconn)
        eventually(lambda: pool.get_stats()["requests_waiting"])
        pool.close()
        assert isinstance(waiter.exception(), errors.PoolClosed)
        conn.execute("INSERT INTO t VALUES (1)")
    assert stored() == [1]
    eventually(lambda: backends(dsn) == 0)


def test_a_pool_grows_to_max_size_and_shrinks_when_idle(keeping, dsn):
    pool = keeping.open(dsn, max_size=3, max_idle=0.2)
    held = [pool.getconn() for _ in range(3)]
    assert len({value(conn, PID) for conn in held}) == 3
    with pytest.raises(errors.PoolTimeout):
        pool.getconn(timeout=0.1)
    for conn in held:
        pool.putconn(conn)
    eventually(lambda: backends(dsn) == 1)


def test_resize_takes_effect_on_a_busy_pool_and_on_an_idle_one(keeping, dsn):
    pool = keeping.open(dsn)
    pool.resize(4, 4)
    held = [pool.getconn() for _ in range(4)]
    pool.resize(1, 2)
    for conn in held:
        conn.execute("SELECT 1")
        pool.putconn(conn)
    eventually(lambda: pid(pool) and backends(dsn) == 2)
    pool.resize(1)
    eventually(lambda: backends(dsn) == 1)
    assert (pool.get_stats()["pool_min"], pool.get_stats()["pool_max"]) == (1, 1)


def test_a_null_pool_never_lends_a_connection_twice_and_connects_side_by_side(dsn):
    together = threading.Barrier(4)
    with agensgraph_pool.NullConnectionPool(dsn, max_size=4) as pool, ThreadPoolExecutor(8) as t:
        pool.configure = lambda conn: together.wait(10)
        assert len(set(t.map(lambda _: pid(pool), range(8)))) == 8
        eventually(lambda: backends(dsn) == 0)


def test_invalidate_retires_idle_and_lent_connections(keeping, dsn):
    pool = keeping.open(dsn, 2)
    with pool.connection() as held:
        old = {value(held, PID), pid(pool)}
        assert (pool.generation, pool.invalidate()) == (0, 1)
        assert pid(pool) not in old
        assert value(held, PID) in old
    stats = pool.pop_stats()
    assert (stats["generation"], stats["connections_retired"]) == (1, 2)
    assert pool.get_stats()["connections_retired"] == 2


def test_drain_replaces_every_connection_and_asks_conninfo_again(keeping, dsn):
    names = ["before"]
    pool = keeping.open(lambda: f"{dsn} application_name={names[-1]}", 3)
    with pool.connection():
        pid(pool)
        names.append("after")
        pool.drain()
    eventually(lambda: backends(dsn, "application_name = 'after'") == backends(dsn) == 3)
    assert pool.generation == 0


def test_check_replaces_broken_connections(keeping, dsn):
    pool = keeping.open(dsn, 3, kwargs={"application_name": "victim"})
    pid(pool)
    ask(dsn, "SELECT count(pg_terminate_backend(pid, 5000)) FROM pg_stat_activity "
        "WHERE application_name = 'victim'")  # fmt: skip
    pool.check()
    eventually(lambda: backends(dsn) == 3)
    assert pool.get_stats()["connections_lost"] == 3


@pytest.mark.parametrize("checks", [True, False])
def test_check_connections_switches_the_liveness_check(keeping, dsn, stored, checks):
    pool = keeping.open(dsn, check_connections=checks)
    victim = pid(pool)
    eventually(lambda: backends(dsn, "state = 'idle'"))
    ask(dsn, "SELECT pg_terminate_backend(%s, 5000)", (victim,))
    if not checks:
        with pytest.raises(psycopg.OperationalError):
            pool.execute_query("INSERT INTO t VALUES (0)")
    pool.execute_query("INSERT INTO t VALUES (1)")
    assert (stored(), pool.generation) == ([1], 0)


def test_max_lifetime_holds_on_borrow(keeping, dsn):
    pool = keeping.open(dsn, max_lifetime=0.6)
    first = pid(pool)
    time.sleep(0.7)
    assert pid(pool) != first


def test_the_statistics_have_their_keys_and_pop_resets_only_the_counters(pools, dsn):
    pool = pools.open(dsn)
    with pool.connection(), pytest.raises(errors.PoolTimeout):
        pool.getconn(timeout=0.05)
    stats = pool.pop_stats()
    assert len(stats) == 18
    theirs = {name for name in vars(psycopg_pool.base.BasePool).values() if isinstance(name, str)}
    assert set(stats) - theirs == {"generation", "connections_retired", "connections_interrupted"}
    assert [stats[f"requests_{key}"] for key in ("num", "queued", "errors")] == [2, 1, 1]
    assert min(stats["requests_wait_ms"], stats["usage_ms"]) >= 40
    assert [pool.get_stats()[name] for name in agensgraph_pool.pool.COUNTERS] == [0] * 10
    assert pool.get_stats(lifetime=True)["requests_num"] == 2


def test_an_awaiting_pool_moves_to_a_new_loop_and_takes_a_coroutine_conninfo(dsn):
    async def conninfo():
        return dsn

    pool = AsyncConnectionPool(conninfo, min_size=1)
    asyncio.run(pool.open(wait=True))
    for _ in range(2):
        assert asyncio.run(pool.execute_query("SELECT 1")).records == [(1,)]
    asyncio.run(pool.close())
    eventually(lambda: backends(dsn) == 0)


def test_a_forgotten_pool_closes_itself(dsn):
    ConnectionPool(dsn, min_size=2).open(wait=True)
    gc.collect()
    eventually(lambda: backends(dsn) == 0)


def test_the_blocking_code_is_generated_from_the_present_awaiting_code(tmp_path):
    root = Path(__file__).parents[2]
    subprocess.run([sys.executable, root / "scripts/generate_sync.py", tmp_path], check=True)

    def texts(folder):
        return {file.relative_to(folder): file.read_text() for file in folder.rglob("*.py")}

    assert texts(tmp_path) == texts(root / "agensgraph_pool/_sync"), "run `make sync`"


def test_a_url_may_name_a_driver_as_sqlalchemy_does(pools, dsn):
    given = psycopg.conninfo.conninfo_to_dict(dsn)
    pool = pools.open(f"postgresql+psycopg://?{urlencode(given)}")
    assert pool.execute_query("SELECT current_database()").records == [(given["dbname"],)]


def test_try_getconn_gives_a_connection_that_has_been_idle_for_seconds(dsn):
    with ExitStack() as stack:
        drivers = [stack.enter_context(closing(Pools(name))) for name in KEEPING]
        opened = [driver.open(dsn, 2) for driver in drivers]
        for pool in opened:
            pool.execute_query("SELECT 1")
        time.sleep(IDLE_SECONDS)
        for pool in opened:
            conns = [pool.try_getconn(), pool.try_getconn()]
            assert [value(conn, "SELECT 1") for conn in conns] == [1, 1]
            for conn in conns:
                pool.putconn(conn)
