"""One budget covers waiting, running and decoding."""

import asyncio
import threading
import time
from contextlib import contextmanager

import psycopg
import pytest
from psycopg.adapt import Loader
from psycopg.conninfo import make_conninfo

from agensgraph_pool import AsyncConnectionPool, Deadline, errors
from tests.driving import ask, backends, eventually, value

MARGIN = 1.0
LIMIT = "SELECT setting::int FROM pg_settings WHERE name = 'statement_timeout'"


@contextmanager
def ends_by(seconds, error=errors.DeadlineExceeded):
    began = time.monotonic()
    with pytest.raises(error) as caught:
        yield caught
    assert time.monotonic() - began < seconds + MARGIN


def test_all_statements_share_one_budget_and_the_server_stops(pools, dsn):
    pool, finished = pools.open(dsn, autocommit=True), 0
    with ends_by(2, TimeoutError), pool.connection(deadline=Deadline(2)) as conn:
        for _ in range(4):
            conn.execute("SELECT pg_sleep(1.2)")
            finished += 1
    assert finished == 1
    eventually(lambda: not backends(dsn, "wait_event = 'PgSleep'"), 0.3)


def test_the_servers_limit_sits_inside_the_budget_and_is_gone_after(pools, dsn):
    pool = pools.open(dsn)
    for seconds, limit in [(30, 29_500), (30, 29_500), (2, 1800), (None, 0), (1e9, 0)]:
        with pool.connection(timeout=seconds) as conn:
            assert limit - 800 <= value(conn, LIMIT) <= limit


def test_the_limit_survives_a_rollback(pools, dsn):
    with pools.open(dsn).connection(timeout=30) as conn:
        with conn.transaction(force_rollback=True):
            conn.execute("SELECT 1")
        assert value(conn, LIMIT) > 20_000
        conn.rollback()
        assert value(conn, LIMIT) > 20_000


def test_a_tiny_budget_is_usable(keeping, dsn):
    def served():
        try:
            return pool.execute_query("SELECT 1", deadline=Deadline(0.05)).records
        except errors.DeadlineExceeded:
            return None

    pool = keeping.open(dsn)
    assert eventually(served) == [(1,)]


@pytest.mark.parametrize("owner", ["database", "configure", "borrower"])
def test_a_lower_limit_stays_in_force(pools, dsn, owner):
    lower, hooks = "SET statement_timeout = 300", {}
    if owner == "database":
        ask(dsn, f"ALTER DATABASE {ask(dsn, 'SELECT current_database()')} {lower}")
    elif owner == "configure":
        hooks["configure"] = lambda conn: conn.execute(lower)
    pool = pools.open(dsn, autocommit=True, **hooks)
    for timeout in (30, None):
        with pool.connection(timeout=timeout) as conn:
            if owner == "borrower":
                conn.execute(lower)
            with pytest.raises(psycopg.errors.QueryCanceled):
                conn.execute("SELECT pg_sleep(5)")


def test_a_borrower_cannot_lift_the_deadline(pools, dsn):
    with ends_by(0.5), pools.open(dsn).connection(timeout=0.5) as conn:
        conn.execute("SET statement_timeout = 0")
        conn.execute("SELECT pg_sleep(60)")
    eventually(lambda: not backends(dsn, "wait_event = 'PgSleep'"))


SILENCED = {
    "query": lambda conn: conn.execute_query("SELECT 1"),
    "script": lambda conn: conn.execute("SELECT 1; SELECT 2"),
    "upload": lambda conn: conn.execute("SELECT %s", ("x" * 30_000_000,)),
    "many": lambda conn: conn.cursor().executemany("SELECT %s", [(1,), (2,)]),
    "stream": lambda conn: list(conn.stream("SELECT 1")),
    "commit": lambda conn: conn.commit(),
    "notifies": lambda conn: list(conn.notifies()),
}


@pytest.mark.parametrize("work", SILENCED)
def test_a_silent_network_frees_the_caller_at_the_deadline(keeping, proxy, work):
    pool = keeping.open(proxy.dsn)
    with ends_by(0.4), pool.connection(timeout=0.4) as conn:
        conn.execute("SELECT pg_sleep(0)")  # No plain read, whose commit is not waited for.
        proxy.silence()
        SILENCED[work](conn)
    proxy.resume()
    assert pool.execute_query("SELECT 1").records == [(1,)]


def test_connecting_on_a_silent_network_ends_by_the_deadline(pools, proxy):
    pool = pools.open(proxy.dsn)
    proxy.silence()
    pool.invalidate()
    with ends_by(0.3, errors.PoolTimeout) as caught:
        pool.getconn(deadline=Deadline(0.3))
    assert isinstance(caught.value, errors.DeadlineExceeded)
    proxy.resume()


def test_waiting_spends_the_budget_and_the_pools_timeout_caps_it(pools, dsn):
    pool = pools.open(dsn, timeout=0.2)
    with pool.connection():
        for options in ({}, {"deadline": Deadline(30)}, {"timeout": 0.1}):
            with ends_by(0.2, errors.PoolTimeout):
                pool.getconn(**options)


def test_hooks_end_by_the_deadline(keeping, dsn):
    def slow(conn):
        conn.execute("SELECT pg_sleep(2.5)")

    with ends_by(0.3):
        keeping.open(dsn, setup=slow).getconn(timeout=0.3)
    pool, began = keeping.open(dsn, reset=slow), time.monotonic()
    with pool.connection(timeout=0.3):
        pass
    assert time.monotonic() - began < 0.3 + MARGIN


def test_nothing_is_committed_after_the_deadline(pools, dsn, stored):
    pool = pools.open(dsn)
    with ends_by(0.5), pool.connection(timeout=0.5) as conn:
        conn.execute("INSERT INTO t VALUES (1)")
        time.sleep(0.5)
    assert stored() == []


def test_connections_get_keepalives_unless_the_user_set_them(pools, dsn):
    for conninfo, idle in [(dsn, "30"), (make_conninfo(dsn, keepalives_idle=7), "7")]:
        with pools.open(conninfo).connection() as conn:
            assert conn.info.get_parameters()["keepalives_idle"] == idle


def test_a_timeout_around_a_statement_stops_it_and_closes_its_connection(dsn):
    async def main():
        async with AsyncConnectionPool(dsn, min_size=1, max_size=1) as pool:
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(pool.execute_query("SELECT pg_sleep(60)"), 0.3)
            assert (await pool.execute_query("SELECT 1")).records == [(1,)]
            pool.pop_stats()
            return pool.get_stats()["connections_interrupted"]

    assert asyncio.run(main()) == 1
    eventually(lambda: not backends(dsn))


def test_a_slow_conninfo_function_holds_no_borrower_past_the_deadline(pools, dsn):
    def conninfo():
        if calls:
            done.wait(10)
        calls.append(1)
        return dsn

    calls, done = [], threading.Event()
    pool = pools.make(conninfo, min_size=0, max_size=1)
    pool.open()
    began = time.monotonic()
    with pytest.raises(errors.BorrowTimeout, match="conninfo"):
        pool.getconn(deadline=Deadline(0.2))
    assert time.monotonic() - began < 5
    done.set()


def test_open_names_a_conninfo_function_that_spent_its_time(pools, dsn):
    with pytest.raises(errors.ConfigurationError, match="took more than"):
        pools.make(lambda: time.sleep(0.3) or dsn).open(timeout=0.1)


class SlowLoader(Loader):
    def load(self, data):
        time.sleep(0.0001)


def test_decoding_a_large_result_ends_by_the_deadline(keeping, dsn):
    pool, began = keeping.open(dsn), time.monotonic()
    with pytest.raises(errors.DeadlineExceeded, match="being decoded"):
        with pool.connection(deadline=Deadline(3)) as conn:
            conn.adapters.register_loader("int4", SlowLoader)
            conn.execute_query("SELECT generate_series(1, 200000)")
    assert time.monotonic() - began < 15


@pytest.mark.parametrize("seconds", [5, 5.0, "5"])
def test_seconds_work_wherever_a_deadline_does(keeping, dsn, seconds):
    pool = keeping.open(dsn)
    assert pool.execute_query("SELECT 1", deadline=seconds).scalar() == 1
    assert pool.run_transaction(lambda conn: conn.deadline.total, deadline=seconds) == 5
    with pool.connection(deadline=seconds) as conn:
        assert conn.deadline.total == 5
    with pool.connection() as conn:
        conn.deadline = seconds
        assert conn.deadline.total == 5
