"""A borrowed connection does what psycopg's does."""

import threading
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
from psycopg.pq import TransactionStatus
from psycopg.rows import dict_row

from agensgraph_pool import Vertex, errors
from tests.driving import ask, backends, eventually, value

INSERT = "INSERT INTO t VALUES (%s)"
TENANT = "SELECT current_setting('app.tenant', true)"
both_modes = pytest.mark.parametrize("autocommit", [False, True])


def test_putconn_rolls_back_and_is_refused_the_second_time(pools, dsn, stored):
    pool = pools.open(dsn)
    conn = pool.getconn()
    conn.execute(INSERT, (1,))
    pool.putconn(conn)
    with pytest.raises(errors.ReleasedConnection, match="already"):
        pool.putconn(conn)
    with pytest.raises(ValueError, match="not borrowed from"):
        pools.open(dsn).putconn(conn)
    assert pool.execute_query("SELECT count(*) FROM t").records == [(0,)]


@both_modes
def test_executemany_copy_pipelines_and_named_cursors_work(pools, dsn, stored, autocommit):
    pool = pools.open(dsn, autocommit=autocommit)
    for start in (0, 10):
        with pool.connection(timeout=30) as conn:
            conn.cursor().executemany(INSERT, [(start + 1,), (start + 2,)])
        with pool.connection() as conn, conn.cursor().copy("COPY t FROM STDIN") as copy:
            copy.write_row((start + 3,))
        with pool.connection() as conn, conn.pipeline():
            conn.execute(INSERT, (start + 4,))
            with conn.transaction():
                conn.execute(INSERT, (start + 5,))
            assert conn.execute_query("SELECT max(n) FROM t").records == [(start + 5,)]
            assert value(conn, "SELECT 7") == 7
    with pool.connection() as conn, conn.transaction(), conn.cursor("named") as cursor:
        assert [n for (n,) in cursor.execute("SELECT n FROM t ORDER BY n")] == stored()
    with pool.connection() as conn:
        assert list(conn.cursor().stream("SELECT generate_series(1, 3)")) == [(1,), (2,), (3,)]
    assert stored() == [1, 2, 3, 4, 5, 11, 12, 13, 14, 15]
    assert pool.get_stats()["returns_bad"] == 0


def test_scripts_binary_results_and_row_factories_work(pools, dsn):
    with pools.open(dsn).connection() as conn:
        assert conn.execute_query("SELECT 1; SELECT 2 AS n").keys == ["n"]
        assert conn.execute("SELECT %b::int", (5,), binary=True).fetchone() == (5,)
        assert conn.cursor(row_factory=dict_row).execute("SELECT 1 n").fetchall() == [{"n": 1}]


def test_a_cursor_class_of_the_users_is_honoured(pools, dsn, stored):
    right, wrong = (psycopg.AsyncClientCursor, psycopg.ClientCursor)[:: 1 if pools.loop else -1]
    with pools.open(dsn, kwargs={"cursor_factory": wrong}).connection() as conn:
        pytest.raises(TypeError, conn.cursor)
    pool = pools.open(dsn, kwargs={"cursor_factory": right})
    with pool.connection() as conn:
        assert conn.cursor().mogrify("%s", ("it's",)) == "'it''s'"
        conn.execute(INSERT, (1,))
        conn.cursor().executemany(INSERT, [(2,), (3,)])
        assert value(conn, "SELECT %s; SELECT 0", ("a;b",)) == "a;b"
    assert stored() == [1, 2, 3]


def test_vacuum_and_isolation_levels_work_under_a_deadline(pools, dsn, stored):
    pool = pools.open(dsn, autocommit=True)
    for timeout in (20, 30):
        with pool.connection(timeout=timeout) as conn:
            conn.execute("VACUUM t")
        with pool.connection(timeout=timeout + 5) as conn, conn.transaction():
            conn.execute("SET TRANSACTION ISOLATION LEVEL SERIALIZABLE")
            assert value(conn, "SHOW transaction_isolation") == "serializable"


def test_a_fresh_borrow_is_idle(pools, dsn):
    pool = pools.open(dsn)
    pool.execute_query("SELECT 1")
    with pool.connection() as conn:
        assert conn.info.transaction_status == TransactionStatus.IDLE
        conn.set_autocommit(True)
        assert value(conn, "SELECT 1") == 1


def test_notifications_and_notices_reach_the_borrower(pools, dsn):
    notices = []
    with pools.open(dsn, autocommit=True).connection() as conn:
        conn.add_notice_handler(lambda notice: notices.append(notice.message_primary))
        conn.execute("DO $$ BEGIN RAISE NOTICE 'hello'; END $$")
        conn.execute("LISTEN news")
        assert list(conn.notifies(timeout=0.05)) == []
        conn.execute("NOTIFY news, 'own'")
        ask(dsn, "NOTIFY news, 'other'")
        assert [n.payload for n in conn.notifies(timeout=9, stop_after=2)] == ["own", "other"]
    assert notices == ["hello"]


def test_the_end_of_a_block_ends_a_listener(pools, dsn):
    with ThreadPoolExecutor() as threads:
        with pools.open(dsn, autocommit=True).connection() as conn:
            conn.execute("LISTEN news")
            listener = threads.submit(lambda: list(conn.notifies(timeout=30)))
            eventually(lambda: not conn.idle)
        assert isinstance(listener.exception(10), errors.ReleasedConnection)


@pytest.mark.parametrize("method", ["cancel", "cancel_safe"])
def test_a_cancelled_statement_keeps_its_connection(pools, dsn, method):
    def cancel():
        eventually(lambda: backends(dsn, "wait_event = 'PgSleep'"))
        getattr(conn, method)()

    with pools.open(dsn, autocommit=True).connection(timeout=60) as conn:
        pid = value(conn, "SELECT pg_backend_pid()")
        (canceller := threading.Thread(target=cancel)).start()
        with pytest.raises(psycopg.errors.QueryCanceled):
            conn.execute("SELECT pg_sleep(30)")
        canceller.join()
        assert value(conn, "SELECT pg_backend_pid()") == pid


def test_a_failed_statement_or_refused_value_keeps_its_connection(keeping, dsn):
    pool = keeping.open(dsn)
    before = pool.execute_query("SELECT pg_backend_pid()").records
    for query, params in [("SELECT 1 / 0", None), ("SELEKT", None), ("SELECT %s", (object(),))]:
        with pytest.raises(psycopg.Error):
            pool.execute_query(query, params)
    assert pool.execute_query("SELECT pg_backend_pid()").records == before


def test_prepared_statements_follow_a_changed_table_and_stay_bounded(keeping, dsn, stored):
    pool = keeping.open(dsn)
    for _ in range(10):
        assert pool.execute_query("SELECT * FROM t").keys == ["n"]
    ask(dsn, "ALTER TABLE t ADD m int")
    with pool.connection() as conn:
        assert conn.execute_query("SELECT * FROM t").keys == ["n", "m"]
    with pool.connection() as conn:
        for n in range(400):
            assert conn.execute(f"SELECT {n}", prepare=True).fetchone() == (n,)
        assert 50 < value(conn, "SELECT count(*) FROM pg_prepared_statements") < 300


@pytest.mark.cypher
def test_cypher_gives_typed_rows_through_every_door(pools, dsn):
    pool = pools.open(dsn, graph="moviekb")
    pool.execute_query("CREATE (:film {code: %s})", ("123",))
    query = "MATCH (f:film) RETURN f LIMIT %s"
    with pool.connection() as conn:
        found = [*conn.execute_query(query, (1,)).records, *conn.stream(query, (1,))]
        found += conn.execute("MATCH (f:film) RETURN f").fetchall()
    assert [(type(f), f.properties) for (f,) in found] == [(Vertex, {"code": "123"})] * 3


def test_vectors_come_back_typed(pools, vector_dsn):
    pool = pools.open(vector_dsn, configure=lambda conn: conn.register_vectors())
    for _ in range(2):
        [(vector,)] = pool.execute_query("SELECT '[1,2.5]'::vector").records
        [(distance,)] = pool.execute_query("SELECT %s <-> '[1,0.5]'::vector", (vector,)).records
        assert (vector.to_list(), distance) == ([1, 2.5], 2)


def test_closing_a_handle_discards_or_returns_its_connection(keeping, dsn):
    for close_returns in (False, True):
        pool = keeping.open(dsn, close_returns=close_returns)
        conn = pool.getconn()
        pid = value(conn, "SELECT pg_backend_pid()")
        conn.close()
        if not close_returns:
            pool.putconn(conn)
        assert (pool.execute_query("SELECT pg_backend_pid()").records == [(pid,)]) is close_returns


def test_a_failed_executemany_does_not_take_the_settings_along(pools, dsn):
    with pools.open(dsn, autocommit=True).connection(settings={"app.tenant": "north"}) as conn:
        pytest.raises(psycopg.DataError, conn.cursor().executemany, "SELECT 1 / %s", [(1,), (0,)])
        assert value(conn, TENANT) == "north"


@pytest.mark.cypher
def test_vacuum_works_after_the_graph_was_set_by_hand(pools, dsn, stored):
    with pools.open(dsn, autocommit=True).connection(timeout=20) as conn:
        conn.execute("SET graph_path = moviekb")
        assert conn.execute("VACUUM t").statusmessage == "VACUUM"


# The handle's condition.


def test_info_shows_the_borrowers_own_error(pools, dsn):
    pool = pools.open(dsn)
    with pool.connection() as conn:
        pytest.raises(psycopg.DataError, conn.execute, "SELECT 1 / 0")
        assert "division by zero" in conn.info.error_message
        conn.rollback()
        conn.execute("SELECT 1")
        assert conn.info.error_message == ""
    with pytest.raises(psycopg.DataError), pool.connection() as conn:
        conn.execute("SELECT 1 / 0")
    with pool.connection() as conn:
        assert conn.info.error_message == ""


def test_close_returns_frees_a_broken_connections_slot(pools, dsn):
    pool = pools.open(dsn, close_returns=True)
    conn = pool.getconn()
    pytest.raises(psycopg.Error, conn.execute, "SELECT pg_terminate_backend(pg_backend_pid())")
    conn.close()
    with pool.connection(timeout=5) as other:
        assert value(other, "SELECT 1") == 1
