"""`configure=`, `setup=`, `check=` and `reset=`."""

import logging

import pytest
from psycopg.types.string import TextLoader

from tests.driving import ask, eventually, value

PID = "SELECT pg_backend_pid()"


def test_hooks_run_at_their_points(pools, dsn):
    calls = []
    hooks = {
        n: lambda conn, n=n: calls.append((n, value(conn, "SELECT 1")))
        for n in ("configure", "setup", "reset")
    }
    pool = pools.open(dsn, **hooks)
    for _ in range(2):
        with pool.connection():
            pass
    each = ["setup", "reset"] if pools.keeps else ["configure", "setup", "reset"]
    assert [name for name, _ in calls] == ["configure", *each, *each]


def test_what_setup_sets_outlives_a_rollback(pools, dsn):
    pool = pools.open(dsn, setup=lambda conn: conn.execute("SET app.user_id = 7"))
    with pool.connection() as conn:
        conn.rollback()
        assert value(conn, "SHOW app.user_id") == "7"
    pool = pools.open(dsn, setup=lambda conn: conn.execute("SET LOCAL app.user_id = 8"))
    assert pool.execute_query("SHOW app.user_id").records == [("8",)]


def pid(pool):
    return pool.execute_query(PID).records[0][0]


def test_a_failing_setup_or_reset_loses_no_slot(keeping, dsn, caplog):
    def fail(conn):
        raise KeyError("hook")

    pool = keeping.open(dsn, setup=fail)
    for _ in range(3):
        with pytest.raises(KeyError):
            pool.getconn(timeout=5)
    pool = keeping.open(dsn, reset=fail)
    with caplog.at_level(logging.INFO):
        assert pid(pool) != pid(pool)
        eventually(lambda: pool.get_stats()["pool_available"])
    discards = [record.getMessage() for record in caplog.records if "discard" in record.msg]
    assert discards == [f"pool {pool.name!r} discarded a connection: its reset failed"] * 2


def test_what_configure_set_survives_every_borrower(keeping, dsn):
    ask(
        dsn,
        "CREATE FUNCTION hidden() RETURNS text AS "
        "$$ SELECT set_config('app.h', 'h', false) $$ LANGUAGE sql",
    )
    calls = []

    def configure(conn):
        calls.append(conn.execute("SET work_mem = '9MB'; SET search_path = a, \"B c\", public"))
        conn.execute("SELECT set_config(%s, %s, false), hidden()", ("app.x", "it's"))
        conn.execute("SET ROLE pg_monitor")
        conn.adapters.register_loader("int8", TextLoader)

    pool = keeping.open(dsn, configure=configure)
    names = ["work_mem", "search_path", "app.x", "app.h", "role"]
    for _ in range(3):
        with pool.connection() as conn:
            found = [value(conn, "SELECT current_setting(%s)", (name,)) for name in names]
            assert found == ["9MB", 'a, "B c", public', "it's", "h", "pg_monitor"]
            assert value(conn, "SELECT 1::int8") == "1"
            conn.execute("RESET ROLE; RESET ALL")
    assert len(calls) == 1


def test_a_setting_that_configure_names_outside_ascii_survives(keeping, dsn):
    pool = keeping.open(dsn, configure=lambda conn: conn.execute("SET App.École = 'north'"))
    for _ in range(2):
        assert pool.execute_query("SELECT current_setting('app.École')").scalar() == "north"


def test_objects_that_configure_made_are_there_unspoilt_for_every_borrower(keeping, dsn):
    script = "CREATE TEMP TABLE scratch (n int); PREPARE two AS SELECT 2; LISTEN news"
    pool = keeping.open(dsn, configure=lambda conn: conn.execute(script))
    for _ in range(3):
        with pool.connection() as conn:
            assert value(conn, "SELECT count(*) FROM scratch") == 0
            assert value(conn, "EXECUTE two") == 2
            assert value(conn, "SELECT pg_listening_channels()") == "news"
            conn.execute("INSERT INTO scratch VALUES (1)")
