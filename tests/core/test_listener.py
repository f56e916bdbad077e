"""`pool.listen()`."""

import asyncio
import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psycopg
import pytest
from psycopg.conninfo import make_conninfo

from agensgraph_pool import AsyncConnectionPool, ConnectionPool, Notification, errors
from agensgraph_pool._async import listener as async_listener
from agensgraph_pool._policy.notifications import Backlog
from agensgraph_pool._sync import listener as sync_listener
from agensgraph_pool.testing import PgBouncer
from tests.driving import ask, backends, eventually

GAP = Notification("feed", missed=True)


def notify(dsn, payload, channel="feed"):
    ask(dsn, "SELECT pg_notify(%s, %s)", (channel, payload))


def hears(feed, dsn, channel="feed"):
    notify(dsn, "now", channel)
    return feed.get(10) == Notification(channel, "now")


def test_subscribers_share_one_extra_connection_which_ends_with_the_last(pools, dsn):
    pool = pools.open(dsn)
    before = backends(dsn) if pools.keeps else 0
    for _ in range(2):
        with ExitStack() as stack:
            feeds = [stack.enter_context(pool.listen("feed")) for _ in range(20)]
            eventually(lambda: backends(dsn) == before + 1)
            pool.execute_query("SELECT pg_notify('feed', 'é')")
            assert [next(iter(feed)) for feed in feeds] == [Notification("feed", "é")] * 20
        eventually(lambda: backends(dsn) == before)


def test_a_subscriber_listens_once_its_block_is_entered_and_disturbs_no_other(keeping, dsn):
    pool = keeping.open(dsn)

    def come_and_go(channel):
        with psycopg.connect(dsn, autocommit=True) as conn:
            for number in map(str, range(8)):
                with pool.listen(channel) as feed:
                    conn.execute(
                        "SELECT pg_notify(%s, %s), pg_notify('feed', %s)",
                        (channel, number, channel),
                    )
                    assert feed.get(10) == Notification(channel, number)
                time.sleep(0.015 * int(number))

    with pool.listen("feed") as steady, ThreadPoolExecutor() as threads:
        list(threads.map(come_and_go, "abc"))
        assert sorted(steady.get(10).payload for _ in range(24)) == sorted("abc" * 8)
        assert steady.get(0) is None


def test_a_channel_is_dropped_with_its_last_subscriber(keeping, dsn):
    pool = keeping.open(dsn)
    with pool.listen("feed") as feed:
        with pool.listen("feed", "other") as both:
            assert hears(both, dsn, "other")
        eventually(lambda: backends(dsn, """query = 'UNLISTEN "other"'"""))
        assert hears(feed, dsn)
        with pytest.raises(errors.ReleasedConnection):
            both.get()


def test_names_stay_names(keeping, dsn):
    names = ["Feed", 'x"; DROP TABLE t; --', "a.b %s {}", "é" * 31, "*"]
    with keeping.open(dsn).listen(*names) as feed:
        notify(dsn, "another channel", "feed")
        assert all(hears(feed, dsn, name) for name in names)


@pytest.mark.parametrize("names", [(), ("",), ("a\0",), ("é" * 32,), (["a"],), (None,)])
def test_bad_names_are_refused(names):
    with pytest.raises((TypeError, ValueError), match="channel"):
        ConnectionPool().listen(*names)


def test_a_name_that_the_database_cannot_hold_fails_its_own_subscriber(keeping, server):
    name = f"latin_{keeping.pool_class.__name__.lower()}"
    ask(server.dsn, f"CREATE DATABASE {name} ENCODING 'LATIN1' LOCALE 'C' TEMPLATE template0")
    pool = keeping.open(dsn := make_conninfo(server.dsn, dbname=name))
    with pool.listen("é") as feed:
        with pytest.raises(psycopg.DataError), pool.listen("한"):
            pass
        assert hears(feed, dsn, "é")


def test_a_slow_subscriber_keeps_the_newest_and_is_told_of_the_rest(keeping, dsn):
    pool = keeping.open(dsn)
    with pool.listen("feed", max_queued=3) as slow, pool.listen("feed") as other:
        ask(dsn, "SELECT count(pg_notify('feed', n::text)) FROM generate_series(1, 500) n")
        assert [int(other.get(10).payload) for _ in range(500)] == list(range(1, 501))
        with pool.listen("later"):  # By now the worker has served both.
            assert slow.get(0) == GAP
        assert [slow.get(0).payload for _ in range(3)] == ["498", "499", "500"]
        assert slow.get(0.01) is None


def test_a_cut_or_an_invalidation_is_a_gap_on_each_channel(keeping, dsn, proxy):
    pool = keeping.open(proxy.dsn)
    with pool.listen("feed", "other") as feed:
        for interrupt in (proxy.cut, pool.invalidate):
            interrupt()
            assert [feed.get(10), feed.get(10)] == [GAP, Notification("other", missed=True)]
            assert hears(feed, dsn)


def test_a_silent_network_is_noticed(keeping, dsn, proxy, monkeypatch):
    for module in (async_listener, sync_listener):
        monkeypatch.setattr(module, "_PING_AFTER", 0.05)
        monkeypatch.setattr(module, "_TIMEOUT", 1.0)
    with keeping.open(proxy.dsn).listen("feed") as feed:
        assert feed.get(0.3) is None
        connections = proxy.connections
        proxy.silence()
        eventually(lambda: proxy.connections > connections)
        proxy.resume()
        assert feed.get(10) == GAP
        assert hears(feed, dsn)


def test_it_outlasts_a_restart_while_a_newcomer_is_told_why_not(keeping, own_server):
    pool = keeping.open(own_server.dsn, timeout=1)
    with pool.listen("feed") as feed:
        own_server.stop()
        with pytest.raises(errors.PoolTimeout, match="connection"), pool.listen("other"):
            pass
        own_server.start()
        assert feed.get(10) == GAP
        assert hears(feed, own_server.dsn)


def test_a_standby_refuses_at_once(keeping, own_server):
    pool = keeping.open(own_server.standby().dsn)
    with pytest.raises(psycopg.errors.ReadOnlySqlTransaction), pool.listen("feed"):
        pass


def test_closing_the_pool_ends_the_loop(keeping, dsn):
    pool = keeping.open(dsn)
    with pool.listen("feed") as feed, ThreadPoolExecutor() as threads:
        reading = threads.submit(list, feed)
        pool.close()
        assert reading.result(10) == []
        with pytest.raises(errors.PoolClosed):
            feed.get()
        eventually(lambda: backends(dsn) == 0)
    with pytest.raises(errors.PoolClosed), pool.listen("feed"):
        pass
    pool.open()
    with pool.listen("feed") as feed:
        assert hears(feed, dsn)


def test_behind_a_pooler_it_needs_session_mode(keeping, server, dsn):
    with PgBouncer(server, "transaction") as bouncer:
        pool = keeping.open(bouncer.dsn_for(dsn))
        with pytest.raises(errors.PoolerLimit, match='pooler="session"'), pool.listen("feed"):
            pass
    with PgBouncer(server, "session") as bouncer:
        with keeping.open(bouncer.dsn_for(dsn), pooler="session").listen("feed") as feed:
            assert hears(feed, dsn)


def test_what_configure_does_holds_up_no_notification(keeping, dsn):
    pool = keeping.open(dsn, configure=lambda conn: conn.execute("SET work_mem = '5MB'"))
    with pool.listen("feed") as feed:
        assert hears(feed, dsn)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_listens_by_itself(dsn):
    with ConnectionPool(dsn, min_size=1) as pool, pool.listen("feed") as inherited:
        if (child := os.fork()) == 0:
            try:
                with pytest.raises(errors.ReleasedConnection):
                    inherited.get(0)
                with pool.listen("feed") as own:
                    assert hears(own, dsn)
                inherited.__exit__(None, None, None)
                pool.close()
                os._exit(0)
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0
        assert inherited.get(10) == Notification("feed", "now")
        assert hears(inherited, dsn)


def test_a_cancelled_subscriber_loses_nothing_and_each_loop_gets_a_listener(dsn):
    pool = AsyncConnectionPool(dsn, min_size=1, open=True)

    async def main():
        async with pool.listen("feed") as feed:
            for waiting in (anext(feed), pool.listen("other").__aenter__()):
                with pytest.raises(TimeoutError):
                    async with asyncio.timeout(0):
                        await waiting
            await pool.execute_query("NOTIFY feed, 'a'")
            assert await feed.get(10) == Notification("feed", "a")

    asyncio.run(main())
    asyncio.run(main())
    asyncio.run(pool.close())
    eventually(lambda: backends(dsn) == 0)


def test_a_burst_larger_than_the_queue_reaches_a_subscriber_that_keeps_up(dsn):
    async def main():
        async with AsyncConnectionPool(dsn, min_size=1) as pool:
            async with pool.listen("feed", max_queued=200) as feed:
                ask(dsn, "SELECT count(pg_notify('feed', n::text)) FROM generate_series(0, 4999) n")
                for number in range(5000):
                    assert await feed.get(10) == Notification("feed", str(number))

    asyncio.run(main())


def test_a_trickle_after_an_overflow_gives_one_gap_and_then_payloads():
    backlog, taken = Backlog(3), []
    for number in range(1, 10):
        backlog.add(Notification("feed", str(number)))
    for number in range(10, 13):  # One more arrives while the subscriber handles each.
        taken.append(backlog.take())
        backlog.add(Notification("feed", str(number)))
    taken += iter(backlog.take, None)
    assert taken == [GAP, *(Notification("feed", str(number)) for number in range(7, 13))]


def test_a_busy_listener_survives_idle_session_timeout(keeping, dsn, monkeypatch):
    for module in (async_listener, sync_listener):
        monkeypatch.setattr(module, "_PING_AFTER", 0.3)
    pool = keeping.open(make_conninfo(dsn, options="-cidle_session_timeout=1500"))
    with pool.listen("feed") as feed:
        ends_at = time.monotonic() + 2
        while time.monotonic() < ends_at:
            assert hears(feed, dsn)
            time.sleep(0.05)
