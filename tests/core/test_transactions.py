"""`transaction()` blocks, and the other ways to begin and end a transaction."""

import asyncio

import psycopg
import pytest

from agensgraph_pool import AsyncConnectionPool, errors
from agensgraph_pool.testing import PgBouncer, Server, rolled_back

INSERT = "INSERT INTO t VALUES (%s)"
TENANT = "SELECT current_setting('app.tenant', true)"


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


both_modes = pytest.mark.parametrize("autocommit", [False, True])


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


@pytest.fixture(scope="module")
def bouncer(server):
    with PgBouncer(server, "transaction") as bouncer:
        yield bouncer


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


def test_a_script_cannot_go_on_after_a_rollback_that_may_undo_the_settings(keeping, dsn):
    with keeping.open(dsn).connection(settings={"app.tenant": "north"}) as conn:
        conn.execute("SAVEPOINT early")
        conn.settings = {"app.tenant": "south"}
        for undo in (
            "ROLLBACK",
            "ROLLBACK TO early",
            "SAVEPOINT own; ROLLBACK TO own",
        ):
            with pytest.raises(psycopg.ProgrammingError, match="ROLLBACK inside a script"):
                conn.execute(f"{undo}; {TENANT}")
        conn.execute("ROLLBACK TO early")
        assert conn.execute_query(TENANT).scalar() == "south"


def test_another_tasks_statement_is_not_undone_by_a_transaction_block(dsn, stored):
    async def undone(conn):
        async with conn.transaction(force_rollback=True):
            await asyncio.gather(conn.execute(INSERT, (1,)), asyncio.sleep(0.05))

    async def main():
        async with (
            AsyncConnectionPool(dsn, min_size=1) as pool,
            pool.connection(timeout=20) as conn,
        ):
            await asyncio.gather(undone(conn), conn.execute(INSERT, (2,)), undone(conn))

    asyncio.run(main())
    assert stored() == [2]
