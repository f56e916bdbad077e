import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psycopg
import pytest
from psycopg.conninfo import make_conninfo

from agensgraph_pool.testing import PgBouncer, Server, ServerError
from tests.driving import PROGRAMS


def value(dsn, query):
    with psycopg.connect(dsn, autocommit=True) as conn:
        cursor = conn.execute(query)
        return cursor.fetchone()[0] if cursor.description else None


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def test_a_server_is_utf8_on_loopback_with_the_given_settings(server):
    assert value(server.dsn, "SHOW server_encoding") == "UTF8"
    assert value(server.dsn, "SHOW listen_addresses") == "127.0.0.1"
    assert value(server.dsn, "SHOW max_connections") == "300"


@pytest.mark.cypher
def test_a_fresh_database_has_its_graph_whatever_the_name(server):
    dsn = server.create_database("Odd 'name'; --")
    assert value(dsn, "SELECT graphname FROM ag_graph") == "Odd 'name'; --"
    server.drop_database(dsn)


def test_a_copy_of_a_database_has_its_rows_and_changes_apart(server, dsn):
    value(dsn, "CREATE TABLE t AS SELECT 7 AS n")
    copy = server.create_database(template=dsn)
    value(copy, "UPDATE t SET n = n + 1")
    assert [value(each, "SELECT n FROM t") for each in (dsn, copy)] == [7, 8]
    server.drop_database(copy)
    with pytest.raises(ValueError, match="names no database"):
        server.create_database(template="")


def test_a_new_server_has_nothing_of_an_earlier_one(own_server):
    value(own_server.dsn, "CREATE ROLE earlier")
    with Server() as later:
        assert value(later.dsn, "SELECT count(*) FROM pg_roles WHERE rolname = 'earlier'") == 0


def test_servers_that_are_down_never_share_a_port(monkeypatch):
    monkeypatch.setattr("agensgraph_pool.testing._process._PORTS", range(11000, 11100))
    servers = [Server() for _ in range(50)]
    assert len({server.port for server in servers}) == 50


def test_restarts_and_crashes_end_connections_and_keep_the_data(own_server):
    dsn = own_server.create_database()
    value(dsn, "CREATE TABLE t AS SELECT 7 AS n")
    for event in (own_server.restart, lambda: own_server.restart("immediate"), own_server.crash):
        with psycopg.connect(dsn, autocommit=True) as conn:
            event()
            with pytest.raises(psycopg.OperationalError):
                conn.execute("SELECT 1")
        assert value(dsn, "SELECT n FROM t") == 7


def test_a_standby_is_promoted_and_the_old_primary_follows_it():
    with Server(password="it's a \\ secret") as primary:
        standby = primary.standby()
        value(primary.dsn, "CREATE TABLE t AS SELECT 1 AS n")
        standby.catch_up()
        with pytest.raises(psycopg.errors.ReadOnlySqlTransaction):
            value(standby.dsn, "UPDATE t SET n = 2")
        primary.stop("immediate")
        standby.promote()
        primary.follow(standby)
        value(standby.dsn, "UPDATE t SET n = n + 1")
        primary.catch_up()
        assert value(primary.dsn, "SELECT pg_is_in_recovery()")
        assert value(primary.dsn, "SELECT n FROM t") == 2
    assert not listens(primary.port)
    assert not listens(standby.port)


def test_a_password_is_required_directly_and_through_pgbouncer():
    with Server(password='a "secret"') as server, PgBouncer(server) as bouncer:
        for dsn in (server.dsn, bouncer.dsn):
            assert value(dsn, "SELECT 1") == 1
            with pytest.raises(psycopg.OperationalError, match="authentication failed"):
                psycopg.connect(make_conninfo(dsn, password="wrong"))


def test_a_bad_setting_is_reported_with_the_servers_reason():
    with pytest.raises(ServerError, match="no_such_setting"), Server({"no_such_setting": 1}):
        pass


def test_pgbouncer_shares_a_server_connection_and_restarts_on_its_port(server, dsn):
    with PgBouncer(server, settings={"default_pool_size": 1}) as bouncer:
        pooled = bouncer.dsn_for(dsn)
        with psycopg.connect(pooled, autocommit=True) as conn:
            backend = conn.execute("SELECT pg_backend_pid()").fetchone()[0]
            assert value(pooled, "SELECT pg_backend_pid()") == backend
            bouncer.restart()
            with pytest.raises(psycopg.OperationalError):
                conn.execute("SELECT 1")
        assert value(pooled, "SELECT 1") == 1
    assert not listens(bouncer.port)


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL], ids=lambda ending: ending.name)
def test_servers_outlive_a_forked_child_and_not_their_owner(ending):
    with tempfile.TemporaryDirectory() as directory:
        os.chmod(directory, 0o755)
        with subprocess.Popen(
            [sys.executable, PROGRAMS / "server_owner.py"],
            env={**os.environ, "TMPDIR": directory},
            stdout=subprocess.PIPE,
            # A shell starts background jobs with SIGINT ignored.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        ) as owner:
            ports = [int(port) for port in owner.stdout.readline().split()]
            alive = [listens(port) for port in ports]
            owner.send_signal(ending)
        assert alive == [True, True]
        give_up = time.monotonic() + 30
        while any(Path(directory).iterdir()):
            assert time.monotonic() < give_up
            time.sleep(0.05)
        assert not any(map(listens, ports))
