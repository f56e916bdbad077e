"""Arguments: when to patch, a DSN, and the DSN of a peer that never answers."""
# ruff: noqa: E402

import sys

from gevent import monkey

when, dsn, silent_dsn = sys.argv[1:]
if when == "first":
    monkey.patch_all()

import time

import gevent
import pytest

from agensgraph_pool import ConnectionPool, Deadline, NullConnectionPool, errors

pools = [kind(dsn, max_size=4, open=False) for kind in (ConnectionPool, NullConnectionPool)]
if when == "after_use":
    for pool in pools:
        pool.open(wait=True)
        pool.execute_query("SELECT 1")
if when != "first":
    monkey.patch_all()


def together(*jobs):
    greenlets = [gevent.spawn(job) for job in jobs]
    assert len(gevent.joinall(greenlets, timeout=30, raise_error=True)) == len(jobs)
    return [greenlet.value for greenlet in greenlets]


def check_that_queries_wait_side_by_side(pool):
    """The holder of the lock can only let go if the other greenlet's wait yields to it."""

    def lock(number):
        with pool.connection(timeout=10) as conn:
            conn.execute("SELECT pg_advisory_xact_lock(1)")
            gevent.sleep(0.005)
            return conn.execute("SELECT %s::int", (number,)).fetchone()[0]

    assert together(*(lambda n=n: lock(n) for n in range(12))) == list(range(12))


def check_the_limits(pool):
    held = [pool.getconn() for _ in range(4)]
    pytest.raises(errors.PoolTimeout, pool.getconn, timeout=0.05)
    for conn in held:
        pool.putconn(conn)
    with pytest.raises(errors.DeadlineExceeded):
        pool.execute_query("SELECT pg_sleep(60)", deadline=Deadline(0.2))
    with pytest.raises(gevent.Timeout), gevent.Timeout(0.1):
        pool.execute_query("SELECT pg_sleep(60)")
    pool.getconn()  # Dropped, so its finalizer has to bring it back.
    for conn in [pool.getconn(timeout=10) for _ in range(4)]:
        pool.putconn(conn)


def check_that_connecting_yields():
    opening = gevent.spawn(pytest.raises, Exception, ConnectionPool(silent_dsn, open=False).open)
    began = time.monotonic()
    gevent.sleep(0.1)
    assert time.monotonic() - began < 4
    assert not opening.ready()
    opening.kill()


for pool in pools:
    pool.open()
    check_that_queries_wait_side_by_side(pool)
    check_the_limits(pool)
    began = time.monotonic()
    pool.close(20)
    assert time.monotonic() - began < 10
check_that_connecting_yields()
print("served")
