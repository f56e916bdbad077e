"""Pgpool-II, which looks like a direct connection but spreads a session over its servers."""

import os
import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import psycopg
import pytest
from psycopg.conninfo import make_conninfo

from agensgraph_pool import ConnectionPool, errors
from agensgraph_pool.testing import Server
from agensgraph_pool.testing._process import reserve_port
from agensgraph_pool.testing._throwaway import Throwaway
from tests.driving import ask, value

PROGRAM = shutil.which("pgpool", path=os.pathsep.join([*os.get_exec_path(), "/usr/sbin"]))
pytestmark = pytest.mark.skipif(not PROGRAM, reason="needs pgpool (apt install pgpool2)")


class Pgpool(Throwaway):
    """Sends every read that it can to the last of `servers`."""

    def __init__(self, servers, **settings):
        super().__init__(None, signal.SIGINT)
        self.servers, self.settings = servers, settings
        self.dsn = make_conninfo(servers[0].dsn, port=self.port)

    def _launch(self, process):
        home = process.directory
        settings = {
            "backend_clustering_mode": "streaming_replication",
            **dict.fromkeys(("listen_addresses", "pcp_listen_addresses"), self.host),
            **dict.fromkeys(("socket_dir", "pcp_socket_dir", "wd_ipc_socket_dir", "logdir"), home),
            "port": self.port,
            "pcp_port": reserve_port(self),
            "pid_file_name": home / "pid",
            "pool_passwd": "",
            "num_init_children": 6,
            "sr_check_user": self.servers[0].user,
            **self.settings,
        }
        for n, server in enumerate(self.servers):
            settings[f"backend_hostname{n}"] = server.host
            settings[f"backend_port{n}"] = server.port
            settings[f"backend_weight{n}"] = int(server is self.servers[-1])
        process.write("pgpool.conf", "".join(f"{k} = '{v}'\n" for k, v in settings.items()))
        files = "-f", home / "pgpool.conf", "-F", process.write("pcp.conf", "")
        process.start(PROGRAM, "-n", *files, ready=self._answers)

    def _answers(self):
        return psycopg.pq.PGconn.ping(self.dsn.encode()) == psycopg.pq.Ping.OK


@pytest.fixture(scope="module")
def servers():
    with Server() as primary:
        ask(primary.dsn, "CREATE ROLE north; CREATE TABLE t (n int)")
        for name in "ab" if primary.has_cypher else "":
            create = f"CREATE GRAPH {name}; SET graph_path = {name}; CREATE (:v {{of: '{name}'}})"
            ask(primary.dsn, create)
        yield [primary, primary.standby()]


@pytest.fixture(scope="module", params=[1, 2], ids=["alone", "with a standby"])
def pgpool(request, servers):
    with Pgpool(servers[: request.param]) as pgpool:
        yield pgpool


@pytest.fixture(params=[None, "session"])
def pool(request, pgpool):
    with ConnectionPool(pgpool.dsn, min_size=1, max_size=1, pooler=request.param) as pool:
        yield pool


def test_no_role_or_setting_reaches_the_next_borrower(pool, servers):
    who = "SELECT current_user::text, coalesce(current_setting('app.tenant', true), '')"
    nobody = (servers[0].user, "")
    for _ in range(8):
        tenant = {"role": "north", "app.tenant": "n"}
        assert pool.execute_query(who, settings=tenant).one() == ("north", "n")
        assert pool.execute_query(who).one() == nobody
        with pool.connection() as conn:
            conn.execute("SET ROLE north")
            conn.execute("SET app.tenant = 'n'")
            assert conn.execute(who).fetchone() == ("north", "n")
        with pool.connection() as conn:
            assert conn.execute(who).fetchone() == nobody
        assert pool.execute_query(who).one() == nobody
    assert pool.generation == 0


@pytest.mark.cypher
def test_each_borrow_reads_its_own_graph(pool):
    for graph in "ab" * 10:
        assert pool.execute_query("MATCH (v:v) RETURN v.of", graph=graph).scalar() == graph


def test_writes_are_stored_and_session_state_is_refused(pool, servers):
    ask(servers[0].dsn, "TRUNCATE t")
    pool.execute_query("INSERT INTO t VALUES (1)")
    with pool.connection() as conn:
        conn.execute("INSERT INTO t VALUES (2)")
        assert value(conn, "SELECT count(*) FROM t") == 2
    with pytest.raises(psycopg.DataError):
        pool.execute_query("INSERT INTO t VALUES (1 / 0)")
    with pytest.raises(errors.PoolerLimit):
        pool.execute_query("SET ROLE north")
    assert ask(servers[0].dsn, "SELECT sum(n) FROM t") == 3


@pytest.mark.parametrize("value", ["off", "dml_adaptive"])
def test_a_pgpool_that_splits_a_transaction_between_servers_is_refused(servers, value):
    with Pgpool(servers, disable_load_balance_on_write=value) as pgpool:
        with pytest.raises(errors.ConfigurationError, match="disable_load_balance_on_write"):
            ConnectionPool(pgpool.dsn, min_size=1).open()


@pytest.mark.parametrize(
    ("balances", "on_write"), [("off", "off"), ("on", "always"), ("on", "trans_transaction")]
)
def test_a_transaction_reads_what_it_has_set(servers, balances, on_write):
    with (
        Pgpool(servers, load_balance_mode=balances, disable_load_balance_on_write=on_write) as it,
        ConnectionPool(it.dsn, min_size=1, max_size=1) as pool,
        pool.connection(settings={"app.tenant": "north"}) as conn,
        conn.transaction(),
    ):
        conn.execute("SELECT set_config('app.tenant', 'south', true)")
        assert value(conn, "SELECT current_setting('app.tenant')") == "south"


def test_no_error_of_pgpool_s_own_denies_a_stored_write(servers):
    primary, standby = servers
    ask(primary.dsn, "TRUNCATE t")
    end_sessions = """SELECT count(pg_terminate_backend(pid)) FROM pg_stat_activity
        WHERE backend_type = 'client backend' AND pid <> pg_backend_pid()"""
    numbers, acknowledged, denied = count(), set(), set()

    def write(pool):
        while not stop.is_set():
            try:
                pool.execute_query("INSERT INTO t VALUES (%s)", [n := next(numbers)], deadline=1)
                acknowledged.add(n)
            except errors.CommitUnknown:
                pass
            except psycopg.Error:
                denied.add(n)

    stop = threading.Event()
    no_failover = {"failover_on_backend_error": "off", "failover_on_backend_shutdown": "off"}
    with (
        Pgpool(servers, num_init_children=16, **no_failover) as pgpool,
        ConnectionPool(pgpool.dsn, min_size=4, max_size=4) as pool,
        ThreadPoolExecutor(4) as threads,
    ):
        writers = [threads.submit(write, pool) for _ in range(4)]
        try:
            for _ in range(40):
                time.sleep(0.1)
                ask(standby.dsn, end_sessions)
        finally:
            stop.set()
        assert not any(it.exception() for it in writers)
    stored = set(ask(primary.dsn, "SELECT array_agg(n) FROM t"))
    assert acknowledged <= stored
    assert not denied & stored


def test_a_direct_connection_leaves_no_error_in_the_servers_log(own_server):
    with ConnectionPool(own_server.dsn, min_size=1):
        assert "pool_version" not in own_server.log
