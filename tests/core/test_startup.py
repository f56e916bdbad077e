"""Opening a pool for an application: through an outage, at first use, and again."""

import psycopg
import pytest
from psycopg.conninfo import make_conninfo

from agensgraph_pool import errors
from agensgraph_pool.testing import Proxy
from tests.driving import ask, backends, eventually

WRONG = [
    ({"dbname": "missing"}, "does not exist"),
    ({"user": "nobody"}, "nobody"),
    ({"sslmode": "sometimes"}, "sslmode"),
    ({"sslmode": "require"}, "SSL"),
    ({"options": "-cwork_men=1"}, "work_men"),
]


def test_an_application_starts_while_its_server_is_down(pools, own_server, caplog):
    own_server.stop()
    pool = pools.make(own_server.dsn, min_size=1)
    with pytest.raises(psycopg.OperationalError):
        pool.open()
    assert pool.start(wait=True)
    assert [it.levelname for it in caplog.records if "starts without" in it.message] == ["ERROR"]
    with pytest.raises(errors.PoolTimeout, match="last connection error"):
        pool.execute_query("SELECT 1", deadline=0.5)
    own_server.start()
    assert pool.execute_query("SELECT 1", deadline=20).scalar() == 1


def test_an_application_starts_while_its_server_is_full(keeping, dsn):
    ask(dsn, "DROP ROLE IF EXISTS crowded; CREATE ROLE crowded LOGIN CONNECTION LIMIT 0")
    pool = keeping.make(make_conninfo(dsn, user="crowded"))
    assert pool.start()
    ask(dsn, "ALTER ROLE crowded CONNECTION LIMIT -1")
    assert pool.execute_query("SELECT 1").scalar() == 1


@pytest.mark.parametrize(("wrong", "words"), WRONG)
def test_a_wrong_setting_stops_the_startup_and_fails_a_first_use(pools, dsn, wrong, words):
    pool = pools.make(make_conninfo(dsn, **wrong))
    with pytest.raises(psycopg.OperationalError, match=words):
        pool.start()
    assert pool.open_lazily()
    for _ in range(2):
        with pytest.raises(psycopg.OperationalError, match=words) as caught:
            pool.getconn()
        assert not isinstance(caught.value, errors.PoolTimeout)


def test_a_host_that_is_down_does_not_hide_a_wrong_setting(keeping, dsn, server):
    with Proxy(dsn) as gone:
        ports = f"{gone.port},{server.port}"
    pool = keeping.make(make_conninfo(dsn, host="127.0.0.1,127.0.0.1", port=ports, dbname="none"))
    with pytest.raises(psycopg.OperationalError, match="does not exist"):
        pool.start()


def test_only_the_first_to_start_a_pool_has_opened_it(pools, dsn):
    pool = pools.make(dsn)
    assert [pool.start(), pool.start(), pool.open_lazily()] == [True, False, False]


def test_a_lazy_pool_connects_at_first_use_and_again_after_closing(pools, dsn, proxy):
    pool = pools.make(proxy.dsn, min_size=1)
    for _ in range(2):
        before = proxy.connections
        assert pool.open_lazily()
        assert (pool.closed, proxy.connections) == (False, before)
        assert pool.execute_query("SELECT 1").scalar() == 1
        pool.close()
        eventually(lambda: backends(dsn) == 0)
