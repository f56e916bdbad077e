import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
from psycopg.pq import TransactionStatus
from psycopg.rows import dict_row

from agensgraph_pool import ConnectionPool, Vertex, errors
from tests.driving import ask, backends, eventually, value

INSERT = "INSERT INTO t VALUES (%s)"
both_modes = pytest.mark.parametrize("autocommit", [False, True])


def test_a_borrow_commits_at_its_end_and_rolls_back_on_an_exception(pools, dsn, stored):
    pool = pools.open(dsn)
    with pool.connection() as conn:
        conn.execute(INSERT, (1,))
        assert stored() == []
    with pytest.raises(KeyError), pool.connection() as conn:
        conn.execute(INSERT, (2,))
        raise KeyError
    pool.execute_query(INSERT, (3,))
    assert stored() == [1, 3]


def test_commit_and_rollback_work_inside_a_borrow(pools, dsn, stored):
    with pools.open(dsn).connection() as conn:
        conn.execute(INSERT, (1,))
        conn.commit()
        conn.execute(INSERT, (2,))
        conn.rollback()
        conn.execute(INSERT, (3,))
        conn.execute("/* not a rollback */ COMMIT")
        conn.execute(INSERT, (4,))
        conn.execute("ROLLBACK")
    assert stored() == [1, 3]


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
def test_transaction_blocks_nest(pools, dsn, stored, autocommit):
    with pools.open(dsn, autocommit=autocommit).connection() as conn, conn.transaction():
        with conn.transaction():
            pass
        with conn.transaction(), conn.transaction("named"):
            conn.execute(INSERT, (1,))
        with pytest.raises(psycopg.DataError), conn.transaction():
            conn.execute(INSERT, (2,))
            conn.execute("SELECT 1 / 0")
        with conn.transaction():
            conn.execute(INSERT, (3,))
            raise psycopg.Rollback
        with conn.transaction(force_rollback=True):
            conn.execute(INSERT, (4,))
        conn.execute(INSERT, (5,))
        with pytest.raises(psycopg.ProgrammingError, match="inside a transaction"):
            conn.commit()
    assert stored() == [1, 5]


def test_without_autocommit_a_transaction_block_is_only_a_savepoint(pools, dsn, stored):
    with pytest.raises(KeyError), pools.open(dsn).connection() as conn:
        with conn.transaction():
            conn.execute(INSERT, (1,))
        raise KeyError
    assert stored() == []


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


@both_modes
def test_a_stream_allows_other_statements_and_an_early_stop(pools, dsn, stored, autocommit):
    pool = pools.open(dsn, autocommit=autocommit)
    with pool.connection(timeout=20) as conn:
        for (n,) in conn.stream("SELECT generate_series(1, %s)", (5,), size=2):
            conn.execute(INSERT, (n,))
        for _ in conn.stream("SELECT generate_series(1, 10000000000)"):
            break
        conn.execute(INSERT, (6,))
        kept = iter(conn.stream("SELECT generate_series(1, 10000000000)"))
        assert next(kept) == (1,)
    assert stored() == [1, 2, 3, 4, 5, 6]
    with pytest.raises(errors.ReleasedConnection):
        next(kept)


def test_a_stream_of_a_write_runs_whole(pools, dsn, stored):
    with pools.open(dsn, autocommit=True).connection() as conn:
        assert list(conn.stream("INSERT INTO t VALUES (1), (2) RETURNING n")) == [(1,), (2,)]
    assert stored() == [1, 2]


def test_a_million_rows_stream_in_flat_memory(dsn):
    with ConnectionPool(dsn, min_size=1) as pool, pool.connection() as conn:
        tracemalloc.start()
        total = sum(n for (n,) in conn.stream("SELECT generate_series(1, 1000000)"))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert total == 500_000_500_000
    assert peak < 2_000_000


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


def test_closing_a_handle_discards_or_returns_its_connection(keeping, dsn):
    for close_returns in (False, True):
        pool = keeping.open(dsn, close_returns=close_returns)
        conn = pool.getconn()
        pid = value(conn, "SELECT pg_backend_pid()")
        conn.close()
        if not close_returns:
            pool.putconn(conn)
        assert (pool.execute_query("SELECT pg_backend_pid()").records == [(pid,)]) is close_returns
