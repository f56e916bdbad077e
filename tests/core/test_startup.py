"""Opening a pool for an application: through an outage, at first use, and again."""

from contextlib import closing

import psycopg
import pytest
from psycopg.conninfo import make_conninfo

from agensgraph_pool import ConnectionPool, errors
from agensgraph_pool._async.lending import hosts as async_hosts
from agensgraph_pool._sync.lending import hosts as sync_hosts
from agensgraph_pool.testing import PgBouncer, Proxy, Server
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


@pytest.mark.cypher
def test_a_missing_graph_stops_the_startup_of_a_pool_that_was_used(keeping, dsn):
    pool = keeping.make(dsn, graph="shop", min_size=1)
    pool.open_lazily()
    assert pool.execute_query("RETURN 1", graph="moviekb").scalar() == 1
    with pytest.raises(errors.GraphNotFound):
        pool.start()
    ask(dsn, "CREATE GRAPH shop")
    assert not pool.start()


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


def test_a_server_that_is_too_old_stops_the_startup(keeping, dsn, monkeypatch):
    for module in (async_hosts, sync_hosts):
        monkeypatch.setattr(module, "_OLDEST_SERVER", 99)
    with pytest.raises(errors.ConfigurationError, match=r"PostgreSQL \d\d, and the pool needs 99"):
        keeping.make(dsn).start()


def test_a_url_that_repeats_host_keeps_each(keeping, own_server):
    standby = own_server.standby()
    hosts = "&".join(f"host={it.host}:{it.port}" for it in (own_server, standby))
    pool = keeping.open(f"postgresql+psycopg://postgres@/postgres?{hosts}")
    assert pool.execute_query("SELECT inet_server_port()").scalar() == own_server.port


@pytest.mark.parametrize("named_by", ["conninfo", "PGSERVICE"])
def test_a_service_file_gives_its_hosts_and_timeouts(own_server, tmp_path, monkeypatch, named_by):
    standby = own_server.standby()
    (file := tmp_path / "services").write_text(
        f"[shop]\nhost=127.0.0.1,127.0.0.1\nport={standby.port},{own_server.port}\n"
        f"user={own_server.user}\ndbname=postgres\nconnect_timeout=17\nkeepalives_idle=77\n"
    )
    monkeypatch.setenv("PGSERVICEFILE", str(file))
    if named_by == "PGSERVICE":
        monkeypatch.setenv("PGSERVICE", "shop")
    conninfo = "service=shop" if named_by == "conninfo" else ""
    with ConnectionPool(conninfo, min_size=1) as pool, pool.connection() as conn:
        assert conn.execute_query("SELECT pg_is_in_recovery()").scalar() is False
        options = conn.info.get_parameters()
        assert (options["connect_timeout"], options["keepalives_idle"]) == ("17", "77")
        assert options["keepalives_count"] == "3"


def test_a_service_that_is_not_defined_is_named(tmp_path, monkeypatch, server):
    (file := tmp_path / "services").write_text("")
    monkeypatch.setenv("PGSERVICEFILE", str(file))
    with pytest.raises(psycopg.OperationalError, match='service "shop" not found'):
        ConnectionPool(f"{server.dsn} service=shop").start()


def test_a_wrong_password_stops_the_startup():
    with Server(password="right") as server, pytest.raises(psycopg.OperationalError, match="passw"):
        ConnectionPool(make_conninfo(server.dsn, password="wrong")).start()


def test_behind_pgbouncer_an_outage_does_not_stop_the_startup(own_server):
    with PgBouncer(own_server) as bouncer:
        ask(bouncer.dsn, "SELECT 1")
        with pytest.raises(psycopg.OperationalError, match="does not exist"):
            ConnectionPool(make_conninfo(bouncer.dsn, dbname="missing")).start()
        own_server.stop()
        for _ in range(3):  # Its words change as it learns of the outage.
            pool = ConnectionPool(bouncer.dsn)
            assert pool.start(timeout=0.5)
        own_server.start()
        with closing(pool):
            assert pool.execute_query("SELECT 1").scalar() == 1


@pytest.mark.parametrize("role", ["standby", "read-only"])
def test_a_server_in_another_role_does_not_stop_the_startup(dsn, role):
    with closing(ConnectionPool(make_conninfo(dsn, target_session_attrs=role))) as pool:
        assert pool.start()
