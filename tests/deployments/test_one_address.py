"""Several servers or poolers behind one address."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from agensgraph_pool import Deadline
from agensgraph_pool.testing import PgBouncer
from tests.deployments.proxies import Listener
from tests.driving import ask, eventually

INSERT = "INSERT INTO t VALUES (1)"


@pytest.fixture
def balanced(server, dsn):
    """Two PgBouncers in transaction mode, each with one server connection, taken in turn."""
    settings = {"default_pool_size": 1}
    with (
        PgBouncer(server, "transaction", settings) as one,
        PgBouncer(server, "transaction", settings) as other,
        Listener(dsn) as balancer,
    ):
        balancer.choose_port = itertools.cycle([one.port, other.port]).__next__
        yield balancer.dsn


def test_each_tenant_keeps_its_settings_behind_two_pgbouncers(pools, balanced):
    def read(number):
        query = "SELECT current_setting('app.tenant'), %s::int"
        return both[number % 2].execute_query(query, (number,), Deadline(30)).records[0]

    both = [
        pools.open(
            balanced, 2, configure=lambda conn, n=name: conn.execute(f"SET app.tenant = {n}")
        )
        for name in "ab"
    ]
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(read, range(60))) == [("ab"[n % 2], n) for n in range(60)]
    for _ in range(2):
        assert not ask(balanced, "SELECT current_setting('app.tenant', true)")


@pytest.mark.cypher
@pytest.mark.parametrize("autocommit", [False, True])
def test_each_tenant_reads_its_own_graph_behind_two_pgbouncers(
    keeping, tenants, balanced, autocommit
):
    def read(number):
        return both[number % 2].execute_query("MATCH (n:v) RETURN n.of").records[0][0]

    both = [keeping.open(balanced, 2, graph=name, autocommit=autocommit) for name in "ab"]
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(read, range(100))) == ["a", "b"] * 50


def refusals(pool, writes):
    refused = 0
    for _ in range(writes):
        try:
            pool.execute_query(INSERT, deadline=Deadline(20))
        except psycopg.errors.ReadOnlySqlTransaction:
            refused += 1
    return refused


def test_a_pool_leaves_a_server_that_refuses_writes(keeping, own_server):
    def strand_on(server):
        endpoint.port = server.port
        pool.drain()
        pool.wait()
        assert refusals(pool, 2) == 2
        pool.wait()

    ask(own_server.dsn, "CREATE TABLE t (n int)")
    with own_server.standby() as other, Listener(own_server.dsn) as endpoint:
        pool = keeping.open(endpoint.dsn, 8)

        # The address points at the standby for a moment, and then back at the same primary.
        strand_on(other)
        assert pool.execute_query("SELECT pg_is_in_recovery()").records == [(True,)]
        endpoint.port = own_server.port
        assert refusals(pool, 20) <= 1

        # A failover, after which the address is slow to leave the demoted primary.
        other.promote()
        own_server.follow(other)
        strand_on(own_server)
        endpoint.port = other.port
        assert refusals(pool, 20) <= 1

        # Some services demote by a setting, and end no connection.
        own_server.promote()
        ask(other.dsn, "ALTER SYSTEM SET default_transaction_read_only = on")
        ask(other.dsn, "SELECT pg_reload_conf()")
        eventually(lambda: refusals(pool, 1))
        endpoint.port = own_server.port
        assert refusals(pool, 20) <= 8
        assert refusals(pool, 20) == 0
