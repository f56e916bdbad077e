"""`run_transaction()`, and statements that are tried again after a conflict."""

from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
from psycopg.types.json import Jsonb

from agensgraph_pool import Deadline, errors
from tests.driving import ask, backends, eventually, value

INSERT = "INSERT INTO t VALUES (%s)"
INCREMENT = "MATCH (c:counter {id: %s}) SET c.n = c.n + 1 RETURN c.n"


def test_run_transaction_never_repeats_work_that_a_script_committed(keeping, dsn, stored):
    def work(conn):
        conn.execute(INSERT, (len(stored()),))
        conn.execute("COMMIT; BEGIN")
        conn.execute("DO $$ BEGIN RAISE serialization_failure; END $$")

    with pytest.raises(psycopg.errors.SerializationFailure):
        keeping.open(dsn).run_transaction(work)
    assert stored() == [0]


def test_nor_work_that_committed_on_another_connection(keeping, dsn, stored):
    pool, other = keeping.open(dsn), keeping.open(dsn)

    def work(conn):
        other.execute_query(INSERT, (len(stored()),))
        conn.execute("DO $$ BEGIN RAISE serialization_failure; END $$")

    with pytest.raises(psycopg.errors.SerializationFailure):
        pool.run_transaction(work, deadline=5)
    assert stored() == [0]


def test_run_transaction_can_be_serializable(pools, dsn):
    def work(conn):
        conn.execute("SET TRANSACTION ISOLATION LEVEL SERIALIZABLE")
        return value(conn, "SHOW transaction_isolation")

    assert pools.open(dsn).run_transaction(work) == "serializable"


def test_run_transaction_repeats_work_after_a_lost_connection(pools, dsn, stored):
    attempts = []

    def work(conn):
        attempts.append(conn.execute(INSERT, (len(attempts),)))
        if len(attempts) < 3:
            conn.execute("SELECT pg_terminate_backend(pg_backend_pid())")
        return "done"

    assert pools.open(dsn).run_transaction(work, deadline=Deadline(20)) == "done"
    assert stored() == [2]


def test_run_transaction_never_repeats_what_may_have_committed(keeping, proxy, stored):
    attempts = []

    def work(conn):
        attempts.append(conn.execute(INSERT, (len(attempts),)))
        proxy.cut(replies_only=True)

    with pytest.raises(errors.CommitUnknown):
        keeping.open(proxy.dsn).run_transaction(work)
    assert len(attempts) == 1


def test_run_transaction_gives_up_at_the_deadline_and_on_other_errors(keeping, dsn):
    pool = keeping.open(dsn)
    conflict = "DO $$ BEGIN RAISE serialization_failure; END $$"
    with pytest.raises((psycopg.errors.SerializationFailure, errors.DeadlineExceeded)):
        pool.run_transaction(lambda conn: conn.execute(conflict), deadline=Deadline(0.3))
    pool.pop_stats()
    with pytest.raises(psycopg.DataError):
        pool.run_transaction(lambda conn: conn.execute("SELECT 1 / 0"))
    assert pool.get_stats()["requests_num"] == 1


@pytest.fixture
def counters(keeping, dsn):
    pool = keeping.open(dsn, 8, graph="moviekb")
    pool.execute_query("CREATE (:counter {id: 1, n: 0}), (:counter {id: 2, n: 0})")
    return pool


def concurrently(times, work):
    with ThreadPoolExecutor(8) as threads:
        return list(threads.map(lambda _: work(), range(times)))


@pytest.mark.cypher
def test_concurrent_increments_all_count(counters):
    results = concurrently(400, lambda: counters.execute_query(INCREMENT, (1,)).records[0][0])
    assert sorted(results) == list(range(1, 401))


def count(pool):
    return pool.execute_query("MATCH (c:counter {id: 1}) RETURN c.n").records[0][0]


@pytest.mark.cypher
@pytest.mark.parametrize("door", ["execute_query", "execute", "executemany"])
def test_in_a_transaction_each_increment_counts_or_raises(counters, door):
    def work():
        try:
            with counters.connection() as conn:
                assert value(conn, "SHOW transaction_isolation") == "read committed"
                if door == "executemany":
                    conn.cursor().executemany(INCREMENT, [(Jsonb(1),)])
                else:
                    getattr(conn, door)(INCREMENT, (1 if door == "execute_query" else Jsonb(1),))
        except psycopg.errors.SerializationFailure:
            return 0
        return 1

    assert sum(concurrently(200, work)) == count(counters) > 0


@pytest.mark.cypher
def test_run_transaction_repeats_conflicts_and_sql_keeps_its_behaviour(counters, stored):
    def work(conn):
        conn.execute("SELECT 1")
        conn.execute_query(INCREMENT, (1,))
        conn.execute("UPDATE t SET n = n + 1")

    counters.execute_query(INSERT, (0,))
    concurrently(100, lambda: counters.run_transaction(work))
    assert (count(counters), stored()) == (100, [100])


@pytest.mark.cypher
def test_a_retried_statement_still_has_what_setup_set(keeping, counters, dsn):
    pool = keeping.open(dsn, graph="moviekb", setup=lambda conn: conn.execute("SET app.who = 'me'"))
    ask(
        dsn,
        "CREATE FUNCTION who() RETURNS text AS "
        "$$ SELECT current_setting('app.who') $$ LANGUAGE sql",
    )
    with ThreadPoolExecutor() as threads, counters.connection() as conn:
        conn.execute_query(INCREMENT, (1,))
        retried = threads.submit(pool.execute_query, INCREMENT + ", who()", (1,))
        eventually(lambda: backends(dsn, "wait_event_type = 'Lock'"))
        conn.commit()
        assert retried.result().records == [(2, "me")]


@pytest.mark.cypher
def test_writers_of_different_vertices_do_not_queue(counters):
    with counters.connection() as conn:
        conn.execute_query(INCREMENT, (1,))
        assert counters.execute_query(INCREMENT, (2,), Deadline(5)).records == [(1,)]


@pytest.mark.cypher
@pytest.mark.parametrize("guards", [True, False])
def test_the_guard_has_an_off_switch(keeping, counters, dsn, guards):
    pool = keeping.open(dsn, graph="moviekb", guard_updates=guards)
    with pool.connection() as conn:
        conn.execute_query(INCREMENT, (1,))
        conn.prepare_threshold = 0
        conn.execute_query(INCREMENT, (1,))
        sent = value(
            conn, "SELECT statement FROM pg_prepared_statements WHERE statement ~ 'c[o]unter'"
        )
    assert ("_update_guard" in sent) is guards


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
