"""Forks as uWSGI does, with none of Python's fork hooks. Argument: a DSN."""

import ctypes
import gc
import os
import sys
import time

import pytest

from agensgraph_pool import ConnectionPool, Deadline, NullConnectionPool, errors


def backend_of(conn):
    return conn.execute("SELECT pg_backend_pid()").fetchone()[0]


def borrow_all(pool, number):
    held = [pool.getconn(deadline=Deadline(10)) for _ in range(number)]
    backends = {backend_of(conn) for conn in held}
    for conn in held:
        pool.putconn(conn)
    return backends


for kind in (ConnectionPool, NullConnectionPool):
    pool = kind(sys.argv[1], min_size=2, max_size=2, open=True)
    held = pool.getconn()
    held.execute("CREATE TEMP TABLE uncommitted AS SELECT 1")
    parents = borrow_all(pool, 1) | {backend_of(held)}
    time.sleep(0.5)  # Until the pool's threads rest, as they do in a master process.
    if not (child := ctypes.PyDLL(None).fork()):
        pytest.raises(errors.ReleasedConnection, backend_of, held)
        assert not parents & borrow_all(pool, 2)
        with pytest.raises(errors.DeadlineExceeded):
            pool.execute_query("SELECT pg_sleep(30)", deadline=Deadline(0.1))
        pool.close()
        del held, pool
        gc.collect()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    assert held.execute("TABLE uncommitted").fetchall() == [(1,)]
    assert kind is NullConnectionPool or borrow_all(pool, 1) < parents
    pool.putconn(held)
    pool.close()
print("served")
