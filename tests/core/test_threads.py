"""Among threads, libpq is called without letting go of the interpreter's lock."""

import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from agensgraph_pool import ConnectionPool
from agensgraph_pool._session.libpq_internals import keeping_the_lock


def test_no_other_thread_runs_during_the_calls(dsn):
    def spin():
        while not done.is_set():
            turns.append(None)
            time.sleep(0.0001)

    done, turns, interval = threading.Event(), [], sys.getswitchinterval()
    with psycopg.connect(dsn) as conn, ThreadPoolExecutor() as threads:
        calls = keeping_the_lock(conn.pgconn)
        threads.submit(spin)
        sys.setswitchinterval(30)
        try:
            time.sleep(0.05)  # Every thread now waits by the new interval.
            before = len(turns)
            assert not any(calls.is_busy() for _ in range(100_000))
            assert len(turns) == before
        finally:
            sys.setswitchinterval(interval)
            done.set()


def test_a_freed_connection_is_an_error_and_no_crash(dsn):
    with psycopg.connect(dsn) as conn:
        calls = keeping_the_lock(conn.pgconn)
    assert not calls.is_busy()
    with pytest.raises(psycopg.OperationalError):
        calls.send_query_prepared(b"name", None)


def test_threads_in_turn_get_their_own_rows_and_notices_on_a_clean_session(dsn):
    def borrow(number):
        notices = []
        with pool.connection() as conn:
            conn.add_notice_handler(lambda notice: notices.append(notice.message_primary))
            assert not conn.execute_query("SELECT current_setting('app.n', true)").scalar()
            conn.execute_query("SELECT set_config('app.n', %s, false)", [str(number)])
            conn.execute(f"DO $$BEGIN RAISE NOTICE '{number}'; END$$")
            return notices, conn.execute_query("SHOW app.n").scalar()

    with ConnectionPool(dsn, min_size=2, max_size=2) as pool, ThreadPoolExecutor(8) as threads:
        assert [*threads.map(borrow, range(200))] == [([str(n)], str(n)) for n in range(200)]
