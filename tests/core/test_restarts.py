"""Restarts, outages and failovers."""

import logging
import time
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
import uvloop
from psycopg.conninfo import make_conninfo

from agensgraph_pool import AsyncConnectionPool, ConnectionPool, Deadline, errors
from agensgraph_pool.testing import Proxy, Server
from tests.driving import ask, backends, eventually

WHERE = "SELECT inet_server_port()"
EVENTS = {
    "fast": lambda server: server.restart("fast"),
    "immediate": lambda server: server.restart("immediate"),
    "crash": lambda server: server.crash(),
}


def one(pool, query="SELECT 1", seconds=20):
    return pool.execute_query(query, deadline=Deadline(seconds)).records[0][0]


def hosts(*servers, **extra):
    ports = ",".join(str(server.port) for server in servers)
    names = ",".join(server.host for server in servers)
    return make_conninfo(servers[-1].dsn, host=names, port=ports, **extra)


def test_each_kind_of_restart_moves_the_generation_once(pools, own_server, caplog):
    pool = pools.open(own_server.dsn, 16)
    for number, event in enumerate(EVENTS.values(), 1):
        event(own_server)
        with ThreadPoolExecutor(16) as threads:
            assert list(threads.map(lambda _: one(pool, seconds=5), range(32))) == [1] * 32
        assert pool.generation == number
    assert caplog.text.count("detected a restart") == 3


def test_a_restart_that_the_user_announced_is_not_counted_again(keeping, own_server):
    pool = keeping.open(own_server.dsn, 2)
    own_server.restart()
    pool.invalidate()
    assert (one(pool), pool.generation) == (1, 1)


def test_a_kill_an_idle_timeout_or_an_error_is_no_restart(keeping, dsn):
    pool = keeping.open(make_conninfo(dsn, options="-c idle_session_timeout=100"), 2)
    with pytest.raises(psycopg.OperationalError):
        one(pool, "SELECT pg_terminate_backend(pg_backend_pid())")
    with pytest.raises(psycopg.DataError):
        one(pool, "SELECT 1 / 0")
    eventually(lambda: backends(dsn) == 0)
    assert (one(pool), pool.generation) == (1, 0)


def test_transaction_timeout_spares_a_resting_connection(keeping, dsn, stored):
    if not ask(dsn, "SELECT current_setting('transaction_timeout', true)"):
        pytest.skip("transaction_timeout came with PostgreSQL 17")
    pool = keeping.open(make_conninfo(dsn, options="-c transaction_timeout=500"))
    first = one(pool, "SELECT pg_backend_pid()")
    time.sleep(0.7)
    assert one(pool, "SELECT pg_backend_pid()") == first
    with pytest.raises(psycopg.errors.TransactionTimeout), pool.connection() as conn:
        conn.execute("INSERT INTO t VALUES (1)")
        conn.execute("SELECT pg_sleep(10)")
    assert (stored(), one(pool), pool.generation) == ([], 1, 0)


def test_a_borrow_that_has_run_nothing_survives_a_restart(pools, own_server):
    with pools.open(own_server.dsn).connection(timeout=20) as conn:
        own_server.restart()
        conn.execute("CREATE TABLE made ()")
    assert ask(own_server.dsn, "SELECT to_regclass('made')::text") == "made"


def test_borrowers_wait_out_an_outage_and_retries_are_paced(pools, own_server, caplog):
    with Proxy(own_server.dsn) as proxy, ThreadPoolExecutor(20) as threads:
        pool = pools.open(proxy.dsn, 8, reconnect_timeout=0.2)
        own_server.stop()
        waiters = [threads.submit(one, pool) for _ in range(20)]
        with pytest.raises(
            errors.PoolTimeout, match=r"last connection error was: .*(closed|reset)"
        ):
            one(pool, seconds=0.7)
        before, began = proxy.connections, time.monotonic()
        time.sleep(1)
        assert 2 <= proxy.connections - before <= 30 * (time.monotonic() - began)
        own_server.start()
        assert [waiter.result() for waiter in waiters] == [1] * 20
        assert (pool.generation, caplog.text.count("cannot connect")) == (1, 1)


def test_connections_that_went_silent_while_idle_are_replaced(keeping, dsn):
    with Proxy(dsn) as old, Proxy(dsn) as new:
        route = [old]
        pool = keeping.open(lambda: route[-1].dsn, 8)
        time.sleep(1.1)
        old.silence()
        route.append(new)
        assert one(pool, seconds=4) == 1


def test_a_pool_refused_for_too_many_clients_serves_on_and_says_why(keeping, dsn):
    ask(dsn, "DROP ROLE IF EXISTS limited; CREATE ROLE limited LOGIN CONNECTION LIMIT 2")
    pool = keeping.open(make_conninfo(dsn, user="limited"), 2, max_size=8)
    with ThreadPoolExecutor(8) as threads:
        assert len(list(threads.map(lambda _: one(pool, "SELECT pg_sleep(0.01)"), range(60)))) == 60
    with pool.connection(), pool.connection():
        with pytest.raises(errors.PoolTimeout, match=r"cannot grow.*too many connections"):
            pool.getconn(timeout=0.3)


def test_rotating_a_password_fails_no_borrow(pools, caplog):
    caplog.set_level(logging.INFO)
    with Server(password="first-secret") as server:
        password = ["first-secret"]
        pool = pools.open(lambda: make_conninfo(server.dsn, password=password[-1]), 2)
        ask(server.dsn, f"ALTER ROLE {server.user} PASSWORD 'second-secret'")
        pool.drain()
        with ThreadPoolExecutor() as threads:
            waiter = threads.submit(one, pool)
            eventually(lambda: pool.connection_error)
            password.append("second-secret")
            assert waiter.result() == 1
    assert "-secret" not in caplog.text


def test_a_failover_and_a_failback_each_take_one_generation(pools, own_server, caplog):
    with own_server.standby() as standby, ThreadPoolExecutor() as threads:
        pool = pools.open(hosts(standby, own_server), 4)
        assert one(pool, WHERE) == own_server.port
        own_server.stop("immediate")
        waiter = threads.submit(one, pool, WHERE)
        eventually(lambda: "is a standby" in (pool.connection_error or ""))
        standby.promote()
        assert (waiter.result(), pool.generation) == (standby.port, 1)

        own_server.follow(standby)
        standby.stop()
        own_server.promote()
        standby.follow(own_server)
        pool.execute_query("CREATE TABLE written ()", deadline=Deadline(20))
        assert (one(pool, WHERE), pool.generation) == (own_server.port, 2)
    assert caplog.text.count("detected a failover") == 2


def test_a_pool_pointed_at_a_standby_stays_put(keeping, own_server):
    with own_server.standby() as standby:
        for conninfo in (standby.dsn, hosts(own_server, standby, target_session_attrs="standby")):
            pool = keeping.open(conninfo)
            with pytest.raises(psycopg.errors.ReadOnlySqlTransaction):
                pool.execute_query("CREATE TABLE refused ()")
            assert (one(pool, WHERE), pool.generation) == (standby.port, 0)
            assert pool.get_stats()["connections_num"] == 1


def test_a_pool_opened_while_its_primary_was_down_moves_to_it(keeping, own_server):
    with own_server.standby() as standby:
        own_server.stop()
        pool = keeping.open(hosts(own_server, standby), 2)
        own_server.start()
        pool.execute_query("CREATE TABLE written ()")
        assert pool.generation == 1
        assert one(pool, WHERE) == own_server.port


def test_reconnect_failed_is_told_once_and_the_pool_still_recovers(own_server):
    told = []
    with ConnectionPool(
        own_server.dsn, reconnect_timeout=0.1, reconnect_failed=told.append
    ) as pool:
        own_server.stop()
        pytest.raises(errors.PoolTimeout, one, pool, seconds=1)
        own_server.start()
        assert (one(pool), told) == (1, [pool])


def test_one_silent_host_does_not_use_up_the_budget(pools, dsn):
    with Proxy(dsn) as first, Proxy(dsn) as second:
        pool = pools.open(hosts(first, second))
        first.silence()
        pool.invalidate()
        assert one(pool, seconds=1.9) == 1
        assert pool.generation == 1


def test_a_slow_host_among_several_still_gets_its_chance(keeping, dsn):
    with Proxy(dsn, delay=0.2) as slow, Proxy(dsn, delay=0.2) as other:
        assert one(keeping.open(hosts(slow, other))) == 1


def test_a_connection_reset_under_uvloop_is_noticed_at_once(dsn):
    """On a reset uvloop calls a reader one last time, which may not get to the end of the data."""

    async def main():
        pool = AsyncConnectionPool(dsn, min_size=1, max_size=1, kwargs={"autocommit": True})
        async with pool, pool.connection(timeout=20) as conn:
            [(pid,)] = (await conn.execute_query("SELECT pg_backend_pid()")).records
            ask(dsn, "SELECT pg_terminate_backend(%s, 10000)", (pid,))
            with pytest.raises(psycopg.OperationalError) as caught:
                await conn.execute_query("SELECT 1")
        assert not isinstance(caught.value, TimeoutError)

    uvloop.run(main())
