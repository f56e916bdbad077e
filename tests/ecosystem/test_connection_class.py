"""psycopg-pool's `connection_class=`, `check=` and `open=`."""

import threading

import psycopg
import psycopg_pool
import pytest
from psycopg.rows import DictRow

from agensgraph_pool import errors
from tests.driving import Blocking, backends, eventually, value


@pytest.fixture
def base(pools):
    return psycopg.AsyncConnection if pools.loop else psycopg.Connection


@pytest.mark.parametrize("can_pickle", [True, False])
def test_each_borrow_has_its_own_state_as_configure_leaves_it(pools, dsn, base, can_pickle):
    class Tagged(base):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.tags, self.guard = [], None if can_pickle else threading.Lock()

    def configure(conn):
        conn.tags.append("configured")
        conn.execute("CREATE TEMP TABLE scratch ()")

    pool = pools.open(dsn, connection_class=Tagged, configure=configure)
    for _ in range(3):
        with pool.connection() as conn:
            assert isinstance(getattr(conn, "target", conn), Tagged)
            assert conn.tags == ["configured"]
            conn.tags.append("borrowed")


def test_a_configure_that_leaves_the_class_alone_runs_once(pools, dsn, base):
    runs = []

    def configure(conn):
        conn.set_autocommit(True)
        runs.append(conn.execute("SET work_mem = '5MB'"))
        conn.prepare_threshold = None

    pool = pools.open(dsn, connection_class=type("Own", (base,), {}), configure=configure)
    for _ in range(2):
        with pool.connection() as conn:
            assert value(conn, "SHOW work_mem") == "5MB"
            assert (conn.prepare_threshold, conn.autocommit) == (None, True)
    assert len(runs) == 1


def test_psycopgs_own_class_is_taken_and_the_other_kind_refused(pools, dsn, base):
    assert pools.open(dsn, connection_class=base[DictRow]).execute_query("SELECT 1").records
    with pytest.raises(TypeError, match="connection_class"):
        pools.make(
            dsn, connection_class=psycopg.Connection if pools.loop else psycopg.AsyncConnection
        )


def test_a_connection_that_fails_its_check_is_replaced(pools, dsn):
    checked = []

    def check(conn):
        checked.append(value(conn, "SELECT pg_backend_pid()"))
        assert len(checked) != 2

    pool = pools.open(dsn, check=check)
    lent = [pool.execute_query("SELECT pg_backend_pid()").records[0][0] for _ in range(2)]
    assert checked == [lent[0], lent[0], lent[1]] and lent[0] != lent[1]


def test_psycopg_pools_usual_arguments(pools, dsn):
    theirs = psycopg_pool.AsyncConnectionPool if pools.loop else psycopg_pool.ConnectionPool
    for check in (theirs.check_connection, pools.pool_class.check_connection):
        pool = pools.pool_class(dsn, min_size=1, open=True, check=check)
        pool = Blocking(pool, pools.loop) if pools.loop else pool
        assert isinstance(getattr(pool, "target", pool), theirs) and not pool.closed
        assert pool.execute_query("SELECT 1").records == [(1,)]
        pool.close()
    eventually(lambda: backends(dsn) == 0)
    with pytest.raises(errors.PoolClosed, match="not open yet"):
        pools.make(dsn).execute_query("SELECT 1")


def test_retired_counts_the_connections_of_older_generations(pools, dsn):
    pool = pools.open(dsn)
    pool.invalidate()
    pool.execute_query("SELECT 1")
    pool.pop_stats()
    assert pool.retired == 1


def test_a_class_whose_connect_would_be_skipped_is_refused(pools, dsn, base):
    class Secure(base):
        @classmethod
        def connect(cls, conninfo, **kwargs):
            return super().connect(conninfo, sslmode="require", **kwargs)

    for kind in (Secure, type("Child", (Secure,), {})):
        with pytest.raises(TypeError, match=r"Secure has a connect\(\).*kwargs="):
            pools.make(dsn, connection_class=kind)
