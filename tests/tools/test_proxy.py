import socket
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress

import psycopg
import pytest

from agensgraph_pool.testing import Proxy


@pytest.fixture
def proxy(dsn):
    with Proxy(dsn) as proxy:
        yield proxy


@pytest.fixture
def conn(proxy):
    with psycopg.connect(proxy.dsn, autocommit=True) as conn:
        yield conn


def test_connections_and_round_trips_are_counted(proxy, conn):
    proxy.round_trips = 0
    for _ in range(3):
        conn.execute("SELECT 1")
    assert (proxy.connections, proxy.round_trips) == (1, 3)


def test_large_data_passes_both_ways_unchanged(conn):
    text = "0123456789" * 1_000_000
    assert conn.execute("SELECT %s::text", [text]).fetchone() == (text,)


def test_packets_in_flight_share_one_delay():
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        Proxy(f"host=127.0.0.1 port={listener.getsockname()[1]}", delay=0.5) as proxy,
        socket.create_connection((proxy.host, proxy.port)) as client,
        listener.accept()[0] as server,
    ):
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        started = time.monotonic()
        for _ in range(40):
            client.send(b"x")
            time.sleep(0.005)
        assert server.recv(40, socket.MSG_WAITALL) == b"x" * 40
        assert 0.5 <= time.monotonic() - started < 10


def test_a_cut_ends_open_connections_and_admits_new_ones(proxy, conn):
    proxy.cut()
    with pytest.raises(psycopg.OperationalError):
        conn.execute("SELECT 1")
    with psycopg.connect(proxy.dsn) as fresh:
        assert fresh.execute("SELECT 1").fetchone() == (1,)


def test_silence_holds_old_and_new_connections_until_resumed(proxy, conn):
    proxy.silence()
    with ThreadPoolExecutor() as threads:
        query = threads.submit(conn.execute, "SELECT 1")
        connecting = threads.submit(psycopg.connect, proxy.dsn)
        done, _ = wait([query, connecting], timeout=0.3)
        proxy.resume()
    assert not done
    assert query.result().fetchone() == (1,)
    connecting.result().close()


def test_cutting_replies_loses_the_answer_to_a_commit_that_happened(proxy, conn, dsn):
    conn.execute("BEGIN; CREATE TABLE t AS SELECT 1 AS n")
    proxy.cut(replies_only=True)
    with pytest.raises(psycopg.OperationalError):
        conn.execute("COMMIT")
    with psycopg.connect(dsn) as direct:
        assert direct.execute("SELECT n FROM t").fetchone() == (1,)


def test_silencing_replies_lets_requests_through(proxy, conn, dsn):
    with psycopg.connect(dsn, autocommit=True) as direct, ThreadPoolExecutor() as threads:
        direct.execute("LISTEN arrived")
        proxy.silence(replies_only=True)
        query = threads.submit(conn.execute, "NOTIFY arrived")
        notifications = list(direct.notifies(timeout=30, stop_after=1))
        answered = query.done()
        proxy.resume()
    assert notifications
    assert not answered


def test_a_dsn_without_one_tcp_host_is_refused():
    with pytest.raises(ValueError, match="one TCP host"):
        Proxy("dbname=films")


def test_closing_ends_the_connections_that_are_still_being_accepted(dsn):
    for _ in range(20):
        with Proxy(dsn) as proxy:
            clients = [socket.create_connection((proxy.host, proxy.port), 10) for _ in range(5)]
        for client in clients:
            with client, suppress(ConnectionResetError):
                assert client.recv(1) == b""
