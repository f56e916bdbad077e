"""A detached handle moves between connections, and its settings move with it."""

import asyncio
import contextlib
import time

import psycopg
import pytest
from psycopg.pq import TransactionStatus

from agensgraph_pool import AsyncConnectionPool, errors
from agensgraph_pool.testing import PgBouncer
from tests.driving import ask, value

WHO = """SELECT concat_ws(' ', nullif(current_setting('role'), 'none'),
    nullif(current_setting('app.t1', true), ''), nullif(current_setting('TimeZone'), %s))"""
INSERT = "INSERT INTO t VALUES (%s)"


@pytest.fixture
def who(dsn):
    with psycopg.connect(dsn) as plain:
        zone = plain.info.parameter_status("TimeZone")
    return lambda conn: value(conn, WHO, (zone,))


@pytest.mark.parametrize(
    "statements",
    [
        ["SET ROLE pg_monitor; SET app.t1 = 'it''s 100%'; SET TIME ZONE 'Asia/Seoul'"],
        [
            "set local role pg_monitor",
            'SET LOCAL "app".T1 TO "it\'s 100%"',
            "SET SESSION timezone = 'Asia/Seoul'",
        ],
        [
            "SELECT set_config('role', 'pg_monitor', true), set_config('timezone', 'GMT', true)",
            ("SELECT set_config(%s, %s, true)", ("app.t1", "it's 100%")),
            "SELECT pg_catalog.set_config('TimeZone', 'Asia/Seoul', false)",
        ],
    ],
    ids=["script", "local", "function"],
)
@pytest.mark.parametrize("commit", [True, False])
def test_settings_follow_the_handle_and_reach_nobody_else(pools, dsn, who, statements, commit):
    pool = pools.open(dsn)
    with pool.connection() as conn:
        for statement in statements:
            conn.execute(*([statement] if isinstance(statement, str) else statement))
        conn.detach(commit=commit)
        for _ in range(2):
            with pool.connection(timeout=5) as other:
                assert who(other) == ""
            assert who(conn) == "pg_monitor it's 100% Asia/Seoul"
        assert list(conn.stream("SELECT current_user")) == [("pg_monitor",)]


def test_settings_made_by_executemany_or_a_stream_follow_it(keeping, dsn, who):
    with keeping.open(dsn).connection() as conn:
        rows = [("app.t1", "north"), ("role", "pg_monitor")]
        conn.cursor().executemany("SELECT set_config(%s, %s, true)", rows)
        list(conn.stream("SELECT set_config('TimeZone', 'Asia/Seoul', true)"))
        conn.detach()
        assert who(conn) == "pg_monitor north Asia/Seoul"


def test_local_settings_follow_it_through_a_pooler(keeping, server, dsn, who):
    with PgBouncer(server, "transaction", {"default_pool_size": 1}) as bouncer:
        pool = keeping.open(bouncer.dsn_for(dsn))
        with pool.connection() as conn:
            conn.execute("SET LOCAL ROLE pg_monitor")
            conn.detach()
            assert who(conn) == who(conn) == "pg_monitor"
            with pool.connection(timeout=5) as other:
                assert who(other) == ""


def test_a_detached_handle_can_change_its_settings(keeping, dsn, who):
    pool = keeping.open(dsn)
    with pool.connection() as conn:
        conn.detach()
        conn.execute("SET ROLE pg_monitor")
        conn.execute("SELECT 1; SET app.t1 = 'north'")
        assert (who(conn), pool.connections_lent) == ("pg_monitor north", 0)
        with conn.transaction():
            conn.execute("SET LOCAL app.t1 = 'only here'")
            conn.execute("RESET ROLE")
        with conn.transaction(force_rollback=True):
            conn.execute("SET app.t1 = 'undone'")
        assert (who(conn), pool.connections_lent) == ("north", 0)
        conn.execute("RESET ALL")
        assert who(conn) == ""


def test_a_setting_that_had_ended_is_not_brought_back(keeping, dsn, who):
    with keeping.open(dsn).connection() as conn:
        conn.execute("SET LOCAL ROLE pg_monitor")
        conn.commit()
        conn.detach()
        assert who(conn) == ""


@pytest.mark.cypher
def test_a_graph_set_by_hand_follows_it(keeping, dsn, tenants):
    with keeping.open(dsn, graph="a").connection() as conn:
        conn.execute("SET graph_path = b")
        conn.detach()
        assert conn.execute_query("MATCH (n:v) RETURN n.of").records == [("b",)]


@pytest.mark.parametrize(
    "statement",
    [
        "SELECT 1 / 0",
        "SELECT set_config('app.' || 't1', 'north', true)",
        "SELECT set_config(key, value, true) FROM jsonb_each_text('{}')",
        "DO $$ BEGIN SET LOCAL app.t1 = 'north'; END $$",
    ],
)
def test_nothing_runs_without_settings_that_could_not_be_read(keeping, dsn, statement):
    pool = keeping.open(dsn)
    with pool.connection() as conn:
        conn.execute("SET ROLE pg_monitor")
        with contextlib.suppress(psycopg.DataError):
            conn.execute(statement)
        conn.detach(commit=False)
        with pytest.raises(psycopg.ProgrammingError, match="could not be kept"):
            conn.execute("SELECT 1")
        assert pool.connections_lent == 0


@pytest.mark.parametrize(
    "statement",
    [
        "LISTEN news",
        "SELECT pg_advisory_lock(1)",
        "SET LOCAL ROLE pg_monitor",
        "SET LOCAL ROLE pg_monitor; SET LOCAL app.t1 = 'north'",
        "DO $$ BEGIN SET ROLE pg_monitor; END $$",
        "SELECT set_config('app.t1', 'north', true)",
    ],
)
def test_state_that_would_end_with_its_statement_is_refused(keeping, dsn, statement):
    with keeping.open(dsn).connection() as conn:
        conn.detach()
        with pytest.raises(psycopg.ProgrammingError, match="borrow of its own"):
            conn.execute(statement)


@pytest.mark.parametrize("pause", [None, 0])
def test_a_stream_left_early_keeps_its_write_when_the_handle_is_returned(dsn, stored, pause):
    ask(
        dsn,
        "CREATE FUNCTION add() RETURNS int AS 'INSERT INTO t VALUES (1) RETURNING n' LANGUAGE sql",
    )

    async def main():
        async with AsyncConnectionPool(dsn, min_size=1) as pool:
            conn = await pool.getconn()
            await conn.detach()
            async for _ in conn.stream("SELECT add()"):
                break
            for _ in range(2 * (pause is not None)):
                await asyncio.sleep(pause)
            await pool.putconn(conn)

    asyncio.run(main())
    assert stored() == [1]


def test_a_detached_handle_borrows_for_each_piece_of_work(pools, dsn, stored):
    pool = pools.open(dsn)
    with pool.connection(timeout=1) as conn:
        conn.execute(INSERT, (1,))
        conn.detach()
        conn.statement_budget = 20
        assert pool.execute_query("SELECT n FROM t").records == [(1,)]
        time.sleep(1)
        cursor = conn.cursor()
        cursor.execute(INSERT, (2,))
        cursor.executemany(INSERT, [(3,)])
        with pytest.raises(KeyError), conn.transaction():
            conn.execute(INSERT, (4,))
            raise KeyError
        assert list(conn.stream("SELECT n FROM t ORDER BY n", size=2)) == [(1,), (2,), (3,)]
        assert pool.execute_query("SELECT count(*) FROM t").records == [(3,)]
    with pytest.raises(errors.ReleasedConnection):
        conn.execute("SELECT 1")


def test_a_detached_handles_info_shows_nothing_of_the_next_borrower(keeping, dsn):
    pool = keeping.open(dsn)
    with pool.connection() as detached:
        zone = detached.info.timezone
        detached.detach()
        with pool.connection() as other:
            other.execute("SET application_name = other; SET timezone = 'Asia/Seoul'")
            pytest.raises(psycopg.DataError, other.execute, "SELECT 1 / 0")
            info = detached.info
            assert info.parameter_status("application_name") != "other"
            assert (info.timezone, info.error_message) == (zone, "")
            assert info.transaction_status == TransactionStatus.IDLE
            other.rollback()
