"""Pipelines keep the promises that single statements do."""

import asyncio
import contextlib
from contextlib import suppress

import psycopg
import pytest
from psycopg.pq import TransactionStatus

from agensgraph_pool import AsyncConnectionPool, errors
from agensgraph_pool.testing import PgBouncer
from tests.driving import ask, value

INSERT = "INSERT INTO t VALUES (%s)"


@pytest.fixture(scope="module")
def bouncer(server):
    with PgBouncer(server, "transaction") as bouncer:
        yield bouncer


@pytest.fixture(params=["direct", "pgbouncer"])
def route(request, dsn, bouncer):
    return dsn if request.param == "direct" else bouncer.dsn_for(dsn)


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


def terminate(dsn, conn):
    ask(dsn, "SELECT pg_terminate_backend(%s, 5000)", (conn.info.backend_pid,))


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


def test_a_pipeline_does_not_hide_an_unknown_outcome_or_a_deadline(keeping, proxy, stored):
    pool = keeping.open(proxy.dsn, autocommit=True)
    with pytest.raises(errors.CommitUnknown), pool.connection() as conn, conn.pipeline():
        proxy.cut(replies_only=True)
        conn.execute(INSERT, (1,))
    proxy.resume()
    with pytest.raises(errors.DeadlineExceeded), pool.connection(timeout=0.5) as conn:
        with conn.pipeline():
            for _ in range(9):
                conn.execute("SELECT pg_sleep(0.2)")


def test_another_tasks_statement_is_not_undone_by_a_pipeline(dsn, stored):
    async def failing(conn):
        with pytest.raises(psycopg.DataError):
            async with conn.pipeline():
                await asyncio.sleep(0.05)
                await conn.execute("SELECT 1 / 0")

    async def main():
        pool = AsyncConnectionPool(dsn, min_size=1, kwargs={"autocommit": True})
        async with pool, pool.connection(timeout=20) as conn:
            await asyncio.gather(failing(conn), conn.execute(INSERT, (2,)))

    asyncio.run(main())
    assert stored() == [2]


def test_an_error_swallowed_in_a_pipeline_does_not_hide_a_lost_write(keeping, dsn, stored):
    with keeping.open(dsn, autocommit=True).connection() as conn:
        with pytest.raises(errors.TransactionAborted, match="pipeline"), conn.pipeline():
            assert value(conn, INSERT + " RETURNING n", (1,)) == 1
            with contextlib.suppress(psycopg.DataError):
                value(conn, "SELECT 1 / 0")
        with conn.pipeline():
            conn.execute(INSERT, (2,))
    assert stored() == [2]
