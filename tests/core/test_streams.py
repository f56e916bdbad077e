"""`conn.stream()`, `cursor.stream()` and COPY, above all when they are left unfinished."""

import contextlib
import tracemalloc

import psycopg
import pytest

from agensgraph_pool import ConnectionPool, errors
from agensgraph_pool.testing import PgBouncer
from tests.driving import ask

INSERT = "INSERT INTO t VALUES (%s)"
MANY = "INSERT INTO t SELECT generate_series(1, 20000) RETURNING n, repeat('x', 1000)"
both_modes = pytest.mark.parametrize("autocommit", [False, True])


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


def test_a_copy_left_half_read_commits_nothing_and_says_so(keeping, dsn, stored):
    with pytest.raises(psycopg.Error) as caught, keeping.open(dsn).connection() as conn:
        conn.execute(INSERT, (1,))
        with conn.cursor().copy("COPY (SELECT generate_series(1, 1000000)) TO STDOUT") as copy:
            copy.read()
    assert "nothing was committed" in str(caught.value)
    assert stored() == []


def test_reading_a_stream_is_no_write(pools, dsn, stored):
    with pools.open(dsn, autocommit=True).connection() as conn:
        assert (list(conn.stream("SELECT n FROM t")), conn.may_have_committed) == ([], False)


@pytest.mark.parametrize("autocommit", [False, True])
@pytest.mark.parametrize("bounced", [False, True])
def test_a_write_streamed_by_a_cursor_is_stored_though_the_loop_ends_early(
    server, dsn, stored, bounced, autocommit
):
    with PgBouncer(server, "transaction") as bouncer:
        route = bouncer.dsn_for(dsn) if bounced else dsn
        with ConnectionPool(route, min_size=1, kwargs={"autocommit": autocommit}) as pool:
            with pool.connection() as conn:
                assert next(conn.cursor().stream(MANY))[0] == 1
    assert len(stored()) == 20000


def test_a_block_that_leaves_a_streamed_write_unfinished_raises(dsn, stored):
    with ConnectionPool(dsn, min_size=1, kwargs={"autocommit": True}) as pool:
        with pytest.raises(errors.CommitUnknown, match="unfinished"), pool.connection() as conn:
            rows = conn.cursor().stream(MANY)
            next(rows)
        with contextlib.suppress(psycopg.Error):
            rows.close()


def test_a_function_s_writes_are_stored_though_its_stream_is_closed_early(dsn, stored):
    ask(dsn, "CREATE FUNCTION store(n int) RETURNS void LANGUAGE sql AS 'INSERT INTO t VALUES (n)'")
    query = "SELECT store(n), repeat('x', 10000) FROM generate_series(1, 2000) AS n"
    with ConnectionPool(dsn, min_size=1, kwargs={"autocommit": True}) as pool:
        with pool.connection() as conn:
            next(conn.cursor().stream(query))
    assert len(stored()) == 2000


@pytest.mark.parametrize("read", [next, list])
def test_a_streamed_write_whose_commit_fails_raises(dsn, stored, read):
    with ConnectionPool(dsn, min_size=1, kwargs={"autocommit": True}) as pool:
        with pytest.raises(psycopg.errors.UniqueViolation), pool.connection() as conn:
            read(conn.cursor().stream("INSERT INTO t VALUES (1), (1) RETURNING n"))


def test_a_half_read_copy_raises_only_if_it_writes(keeping, dsn, stored):
    pool = keeping.open(dsn, autocommit=True)
    with pytest.raises(errors.CommitUnknown), pool.connection() as conn:
        with conn.cursor().copy(f"COPY ({MANY}) TO STDOUT") as copy:
            copy.read()
    with pool.connection() as conn, conn.cursor().copy("COPY pg_proc (oid) TO STDOUT") as copy:
        assert copy.read()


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
