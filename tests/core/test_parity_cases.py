"""Places where a handle could easily differ from psycopg, each by itself."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress

import psycopg
import pytest
from psycopg.pq import TransactionStatus

from agensgraph_pool import Deadline, errors
from agensgraph_pool.testing import PgBouncer, Server, rolled_back
from tests.driving import KEEPING, Pools, ask, backends, eventually, value

INSERT = "INSERT INTO t VALUES (%s)"
TENANT = "SELECT current_setting('app.tenant', true)"
IDLE_SECONDS = 6


@pytest.fixture(scope="module")
def bouncer(server):
    with PgBouncer(server, "transaction") as bouncer:
        yield bouncer


@pytest.fixture(params=["direct", "pgbouncer"])
def route(request, dsn, bouncer):
    return dsn if request.param == "direct" else bouncer.dsn_for(dsn)


def terminate(dsn, conn):
    ask(dsn, "SELECT pg_terminate_backend(%s, 5000)", (conn.info.backend_pid,))


# Blocks.


def test_a_block_is_rolled_back_past_an_inner_one_of_the_same_name(pools, dsn, stored):
    with pools.open(dsn).connection() as conn:
        conn.execute(INSERT, (1,))
        with pytest.raises(KeyError), conn.transaction("step"):
            conn.execute(INSERT, (2,))
            with conn.transaction("step"):
                conn.execute(INSERT, (3,))
            raise KeyError
    assert stored() == [1]


def test_a_block_commits_unless_someone_else_ends_the_transaction(pools, dsn, stored):
    def write(conn, number):
        with conn.transaction():
            conn.execute(INSERT, (number,))

    def write_and_fail(conn):
        write(conn, 4)
        raise KeyError

    pool = pools.open(dsn)
    for number, managed in [(1, False), (2, True)]:
        conn = pool.getconn()
        conn.managed = managed
        write(conn, number)
        pool.putconn(conn)
    with pytest.raises(KeyError), pool.connection() as conn:
        write_and_fail(conn)
    pytest.raises(KeyError, pool.run_transaction, write_and_fail)
    assert stored() == [1]


# Pipelines.


def test_a_failed_block_in_a_pipeline_is_rolled_back(pools, route, stored):
    with pools.open(route, autocommit=True).connection() as conn, conn.pipeline():
        conn.execute(INSERT, (1,))
        with pytest.raises(psycopg.DataError), conn.transaction():
            conn.execute(INSERT, (2,))
            conn.execute("SELECT 1 / (SELECT 0 FROM pg_sleep(0.05))")
        with conn.transaction():
            conn.execute(INSERT, (3,))
        assert stored() == [1, 3]


def test_a_commit_that_fails_at_a_sync_leaves_nothing_in_doubt(pools, route, stored):
    with pools.open(route, autocommit=True).connection() as conn:
        for number in range(2, 12):  # How the replies are split between reads varies.
            with pytest.raises(psycopg.errors.UniqueViolation):
                conn.cursor().executemany(INSERT, [(1,), (1,)])
            with conn.pipeline() as pipeline:
                conn.execute("INSERT INTO t VALUES (1), (1)")
                pytest.raises(psycopg.errors.UniqueViolation, pipeline.sync)
                with pytest.raises(psycopg.errors.UniqueViolation), conn.transaction():
                    conn.execute("INSERT INTO t VALUES (1), (1)")
                conn.execute(INSERT, (number,))
    assert stored() == list(range(2, 12))


def test_a_sync_commits_so_a_later_error_loses_nothing(pools, route, stored):
    with pools.open(route, autocommit=True).connection() as conn, conn.pipeline() as pipeline:
        conn.execute(INSERT, (1,))
        pipeline.sync()
        assert stored() == [1]
        with suppress(psycopg.DataError):
            value(conn, "SELECT 1 / 0")


@pytest.mark.parametrize("autocommit", [False, True])
@pytest.mark.parametrize("noticed", [False, True])
def test_a_pipeline_keeps_the_callers_exception_when_the_connection_is_lost(
    pools, dsn, autocommit, noticed
):
    with pytest.raises(KeyError), pools.open(dsn, autocommit=autocommit).connection() as conn:
        with conn.pipeline(), conn.pipeline():
            value(conn, "SELECT 1")
            terminate(dsn, conn)
            if noticed:
                pytest.raises(psycopg.OperationalError, value, conn, "SELECT 1")
            raise KeyError


def test_a_detached_handle_works_again_after_a_pipeline_lost_its_connection(pools, dsn, stored):
    with pools.open(dsn).connection() as conn:
        conn.detach()
        with pytest.raises(psycopg.OperationalError), conn.pipeline():
            conn.execute("SELECT pg_terminate_backend(pg_backend_pid())")
        conn.cursor().executemany(INSERT, [(1,)])
        conn.execute("INSERT INTO t VALUES (2); SELECT 1")
    assert stored() == [1, 2]


def test_a_pipeline_takes_prepare_and_shows_its_status(pools, dsn):
    with pools.open(dsn).connection() as conn, conn.pipeline() as pipeline:
        cursors = [conn.execute(f"SELECT {n % 2} + %s", (n,), prepare=True) for n in range(4)]
        conn.execute("SELECT pg_sleep(0.2)")
        assert conn.info.transaction_status == TransactionStatus.ACTIVE
        pipeline.sync()
        assert conn.info.transaction_status == TransactionStatus.INTRANS
        assert [cursor.fetchone()[0] for cursor in cursors] == [0, 2, 2, 4]


# Transaction control as text.


@pytest.fixture(scope="module")
def two_phase_dsn():
    with Server({"max_prepared_transactions": 5}) as server:
        yield server.dsn


def test_prepare_transaction_prepares_even_as_the_first_statement(pools, two_phase_dsn):
    pool = pools.open(two_phase_dsn)
    with pool.connection() as conn:
        conn.execute("PREPARE TRANSACTION 'first'")
        conn.set_autocommit(True)
        with conn.transaction():
            conn.execute("PREPARE TRANSACTION 'second'")
        with pytest.raises(psycopg.errors.NoActiveSqlTransaction):
            conn.execute("PREPARE TRANSACTION 'third'")
        conn.execute("COMMIT PREPARED 'first'")
        conn.execute("ROLLBACK PREPARED 'second'")
    with rolled_back(pool), pytest.raises(errors.PoolerLimit), pool.connection() as conn:
        conn.execute("PREPARE TRANSACTION 'fourth'")


@pytest.mark.parametrize("pipelined", [False, True])
def test_a_begin_that_the_pool_would_commit_is_refused(keeping, bouncer, dsn, stored, pipelined):
    with keeping.open(bouncer.dsn_for(dsn), autocommit=True).connection() as conn:
        with pytest.raises(errors.PoolerLimit, match="BEGIN"):
            if pipelined:
                with conn.pipeline():
                    conn.execute("BEGIN")
            else:
                conn.execute("BEGIN; INSERT INTO t VALUES (1)")
    assert stored() == []


def test_a_script_may_roll_back_only_what_leaves_the_settings_in_force(keeping, dsn):
    with keeping.open(dsn).connection(settings={"app.tenant": "north"}) as conn:
        conn.execute("SAVEPOINT early")
        conn.settings = {"app.tenant": "south"}
        for undo in (
            "ROLLBACK",
            "ROLLBACK TO early",
            "SAVEPOINT early; RELEASE early; ROLLBACK TO early",
        ):
            with pytest.raises(psycopg.ProgrammingError, match="ROLLBACK inside a script"):
                conn.execute(f"{undo}; {TENANT}")
        own = conn.execute_query(f"SAVEPOINT own; ROLLBACK TO SAVEPOINT own; {TENANT}")
        assert own.records == [("south",)]


def test_a_failed_executemany_does_not_take_the_settings_along(pools, dsn):
    with pools.open(dsn, autocommit=True).connection(settings={"app.tenant": "north"}) as conn:
        pytest.raises(psycopg.DataError, conn.cursor().executemany, "SELECT 1 / %s", [(1,), (0,)])
        assert value(conn, TENANT) == "north"


@pytest.mark.cypher
def test_vacuum_works_after_the_graph_was_set_by_hand(pools, dsn, stored):
    with pools.open(dsn, autocommit=True).connection(timeout=20) as conn:
        conn.execute("SET graph_path = moviekb")
        assert conn.execute("VACUUM t").statusmessage == "VACUUM"


def test_a_statement_after_a_cursors_stream_gets_all_its_rows(pools, dsn):
    with pools.open(dsn).connection() as conn:
        assert list(conn.cursor().stream("SELECT 1")) == [(1,)]
        with conn.pipeline():
            assert conn.execute("VALUES (1), (2)").fetchall() == [(1,), (2,)]


# What is in doubt, and what is retried.


@pytest.mark.parametrize("options", ["(FORMAT csv)", "WITH (FORMAT csv, FORCE_QUOTE (n))", "CSV"])
def test_a_half_read_export_is_in_no_doubt(keeping, dsn, options):
    export = f"COPY (SELECT n FROM generate_series(1, 200000) AS n) TO STDOUT {options}"
    with keeping.open(dsn, autocommit=True).connection() as conn:
        with conn.cursor().copy(export) as copy:
            assert copy.read()
    assert not conn.may_have_committed


@pytest.mark.parametrize("door", ["execute", "script", "executemany"])
@pytest.mark.parametrize("ending", ["idle", "killed"])
def test_a_write_to_a_session_that_had_ended_is_in_no_doubt(pools, dsn, stored, door, ending):
    with pytest.raises(psycopg.OperationalError) as caught:
        with pools.open(dsn, autocommit=True).connection() as conn:
            conn.execute(f"SET idle_session_timeout = {20 if ending == 'idle' else 0}")
            if ending == "killed":
                ask(dsn, "SELECT pg_terminate_backend(%s)", [conn.info.backend_pid])
            eventually(lambda: not backends(dsn, f"pid = {conn.info.backend_pid}"))
            if door == "executemany":
                conn.cursor().executemany(INSERT, [(1,)])
            else:
                conn.execute(INSERT % 1 + "; SELECT 1" * (door == "script"))
    assert not isinstance(caught.value, errors.CommitUnknown)
    assert stored() == []


@pytest.mark.cypher
@pytest.mark.parametrize("door", ["execute_query", "execute", "executemany", "pipeline", "script"])
def test_run_transaction_repeats_a_merge_that_lost_a_race(pools, dsn, door):
    merge = "MERGE (:person {name: 'Ada'})"

    def work(conn):
        conn.execute("SELECT 1")  # A first statement would be repeated by itself.
        if door == "executemany":
            conn.cursor().executemany(merge, [()])
        elif door == "pipeline":
            with conn.pipeline():
                conn.execute(merge)
                conn.execute("SELECT 1")
        elif door == "script":
            conn.execute(f"SELECT 1; {merge}")
        else:
            getattr(conn, door)(merge)

    pool = pools.open(dsn, 2, graph="moviekb")
    pool.execute_query("CREATE VLABEL person; CREATE UNIQUE PROPERTY INDEX ON person (name)")
    with ThreadPoolExecutor() as threads, pool.connection() as winner:
        winner.execute(merge)
        loser = threads.submit(pool.run_transaction, work, deadline=Deadline(20))
        eventually(lambda: backends(dsn, "wait_event_type = 'Lock'"))
        winner.commit()
        loser.result()
    assert pool.execute_query("MATCH (p:person) RETURN count(p)").records == [(1,)]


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


def test_close_returns_frees_a_broken_connections_slot(pools, dsn):
    pool = pools.open(dsn, close_returns=True)
    conn = pool.getconn()
    pytest.raises(psycopg.Error, conn.execute, "SELECT pg_terminate_backend(pg_backend_pid())")
    conn.close()
    with pool.connection(timeout=5) as other:
        assert value(other, "SELECT 1") == 1


def test_try_getconn_gives_a_connection_that_has_been_idle_for_seconds(dsn):
    with ExitStack() as stack:
        drivers = [stack.enter_context(closing(Pools(name))) for name in KEEPING]
        opened = [driver.open(dsn, 2) for driver in drivers]
        for pool in opened:
            pool.execute_query("SELECT 1")
        time.sleep(IDLE_SECONDS)
        for pool in opened:
            conns = [pool.try_getconn(), pool.try_getconn()]
            assert [value(conn, "SELECT 1") for conn in conns] == [1, 1]
            for conn in conns:
                pool.putconn(conn)
