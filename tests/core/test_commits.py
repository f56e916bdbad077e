import asyncio
import contextlib
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
from psycopg.types.json import Jsonb

from agensgraph_pool import AsyncConnectionPool, ConnectionPool, Deadline, errors
from agensgraph_pool.testing import PgBouncer, Proxy, rolled_back
from tests.driving import ask, backends, eventually, value

INSERT = "INSERT INTO t VALUES (%s)"
INCREMENT = "MATCH (c:counter {id: %s}) SET c.n = c.n + 1 RETURN c.n"


def swallow_an_error(conn):
    conn.execute(INSERT, (1,))
    with contextlib.suppress(psycopg.DataError):
        conn.execute("SELECT 1 / 0")


def test_a_block_aborted_by_a_swallowed_error_raises_at_its_end(pools, dsn, stored):
    with pytest.raises(errors.TransactionAborted), pools.open(dsn).connection() as conn:
        swallow_an_error(conn)
    with pools.open(dsn, autocommit=True).connection() as conn:
        with pytest.raises(errors.TransactionAborted), conn.transaction():
            swallow_an_error(conn)
        with conn.transaction():
            with pytest.raises(errors.TransactionAborted), conn.transaction():
                swallow_an_error(conn)
            conn.execute(INSERT, (2,))
    assert stored() == [2]


@pytest.mark.parametrize("swallowed", [False, True])
def test_a_block_that_lost_its_connection_before_the_commit_says_so(pools, dsn, stored, swallowed):
    with pytest.raises(psycopg.OperationalError) as caught, pools.open(dsn).connection() as conn:
        conn.execute(INSERT, (1,))
        ask(dsn, "SELECT pg_terminate_backend(%s, 5000)", (conn.info.backend_pid,))
        if swallowed:
            pytest.raises(psycopg.OperationalError, conn.execute, "SELECT 1")
    assert not isinstance(caught.value, errors.CommitUnknown)
    assert (stored(), conn.may_have_committed) == ([], False)


@pytest.mark.parametrize("autocommit", [False, True])
def test_a_commit_that_fails_raises(pools, dsn, stored, autocommit):
    pool = pools.open(dsn, autocommit=autocommit)
    with pytest.raises(psycopg.errors.UniqueViolation), pool.connection() as conn:
        conn.execute("INSERT INTO t VALUES (1), (1)")
    assert (stored(), conn.may_have_committed) == ([], False)


@pytest.mark.parametrize("autocommit", [False, True])
@pytest.mark.parametrize("fault", ["cut", "silence"])
def test_a_commit_with_no_answer_has_an_unknown_outcome(keeping, proxy, stored, autocommit, fault):
    pool = keeping.open(proxy.dsn, autocommit=autocommit)
    with pytest.raises(errors.CommitUnknown, match="unknown"), pool.connection(timeout=1) as conn:
        conn.execute(INSERT, (1,))
        getattr(proxy, fault)(replies_only=True)
        if autocommit:
            conn.execute(INSERT, (2,))
    eventually(lambda: stored() == [1, 2][: 1 + autocommit])
    proxy.resume()


@pytest.mark.parametrize("pooler", [None, "session", "transaction"])
def test_a_write_whose_answer_is_lost_is_never_sent_again(keeping, server, proxy, dsn, pooler):
    ask(dsn, "CREATE TABLE once (n int)")
    with PgBouncer(server, pooler or "session") as bouncer, Proxy(bouncer.dsn_for(dsn)) as outer:
        route = outer if pooler else proxy
        pool = keeping.open(route.dsn, autocommit=True)
        for number in range(3):
            pool.execute_query("SELECT 1")
            route.cut(replies_only=True)
            with pytest.raises(errors.CommitUnknown):
                pool.execute_query("INSERT INTO once VALUES (%s)", (number,))
            route.resume()
    assert ask(dsn, "SELECT count(*) - count(DISTINCT n) FROM once") == 0


def test_a_server_lost_behind_pgbouncer_is_a_lost_connection(keeping, own_server):
    with PgBouncer(own_server) as bouncer, ThreadPoolExecutor() as threads:
        pool = keeping.open(bouncer.dsn_for(own_server.dsn))
        sleeper = threads.submit(pool.execute_query, "SELECT pg_sleep(30)")
        eventually(lambda: backends(own_server.dsn, "wait_event = 'PgSleep'"))
        own_server.stop("immediate")
        assert isinstance(sleeper.exception(), errors.CommitUnknown)


def test_a_read_that_may_have_written_is_not_sent_again(keeping, proxy, dsn):
    ask(
        dsn,
        "CREATE TABLE once (n int); CREATE FUNCTION f() RETURNS int LANGUAGE sql AS "
        "'INSERT INTO once VALUES (1) RETURNING n'; CREATE VIEW v AS SELECT f()",
    )
    pool = keeping.open(proxy.dsn)
    proxy.cut(replies_only=True)
    with pytest.raises(psycopg.OperationalError):
        pool.execute_query("SELECT * FROM v")
    assert ask(dsn, "SELECT count(*) FROM once") <= 1


def test_run_transaction_never_repeats_work_that_a_script_committed(keeping, dsn, stored):
    def work(conn):
        conn.execute(INSERT, (len(stored()),))
        conn.execute("COMMIT; BEGIN")
        conn.execute("DO $$ BEGIN RAISE serialization_failure; END $$")

    with pytest.raises(psycopg.errors.SerializationFailure):
        keeping.open(dsn).run_transaction(work)
    assert stored() == [0]


def test_two_phase_commit_keeps_the_promise(keeping, proxy, stored):
    pool = keeping.open(proxy.dsn)
    with pytest.raises(errors.TransactionAborted), pool.connection() as conn:
        conn.tpc_begin("aborted")
        swallow_an_error(conn)
        conn.tpc_commit()
    with pytest.raises(psycopg.ProgrammingError, match="two-phase"), pool.connection() as conn:
        conn.tpc_begin("unfinished")
    with pytest.raises(errors.CommitUnknown), pool.connection() as conn:
        conn.tpc_begin("unanswered")
        conn.execute(INSERT, (2,))
        proxy.cut(replies_only=True)
        conn.tpc_commit()
    eventually(lambda: stored() == [2])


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


def test_a_copy_left_half_read_commits_nothing_and_says_so(keeping, dsn, stored):
    with pytest.raises(psycopg.Error) as caught, keeping.open(dsn).connection() as conn:
        conn.execute(INSERT, (1,))
        with conn.cursor().copy("COPY (SELECT generate_series(1, 1000000)) TO STDOUT") as copy:
            copy.read()
    assert "nothing was committed" in str(caught.value)
    assert stored() == []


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


def test_reading_a_stream_is_no_write(pools, dsn, stored):
    with pools.open(dsn, autocommit=True).connection() as conn:
        assert (list(conn.stream("SELECT n FROM t")), conn.may_have_committed) == ([], False)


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


def count(pool):
    return pool.execute_query("MATCH (c:counter {id: 1}) RETURN c.n").records[0][0]


@pytest.mark.cypher
def test_concurrent_increments_all_count(counters):
    results = concurrently(400, lambda: counters.execute_query(INCREMENT, (1,)).records[0][0])
    assert sorted(results) == list(range(1, 401))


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
def test_a_parameter_that_would_crash_the_server_is_refused_at_every_door(keeping, own_server):
    pool = keeping.open(own_server.create_database("g"), graph="g", autocommit=True)
    pool.execute_query("CREATE (:v {a: 1})")
    query = "MATCH (n:v) set /* all */ n+= %s"
    with pool.connection() as conn:
        for send in (conn.execute_query, conn.execute, lambda *args: list(conn.stream(*args))):
            with pytest.raises(errors.ParameterError):
                send(query, (None,))
        with pytest.raises(errors.ParameterError):
            conn.cursor().executemany(query, [("{}",), (None,)])
        assert conn.execute_query("MATCH (n:v) RETURN properties(n)").records == [({"a": 1},)]


@pytest.mark.cypher
@pytest.mark.parametrize("guards", [True, False])
def test_a_null_from_the_data_fails_its_statement_at_every_door(keeping, dsn, guards):
    pool = keeping.open(dsn, graph="moviekb", autocommit=True, guard_updates=guards)
    pool.execute_query("CREATE (:v {a: 1})")
    query = "MATCH (n:v) SET n += n.missing"
    with pool.connection() as conn:
        for send in (
            conn.execute_query,
            conn.execute,
            lambda text: list(conn.stream(text)),
            lambda text: conn.execute_query(f"SELECT 1; {text}"),
            lambda text: conn.cursor().executemany(text, [(), ()]),
        ):
            with pytest.raises(psycopg.DataError, match="NULL or not a map"):
                send(query)
        assert conn.execute_query("MATCH (n:v) RETURN properties(n)").records == [({"a": 1},)]


@pytest.mark.cypher
def test_a_cursor_made_by_hand_cannot_bypass_the_guard(dsn):
    with ConnectionPool(dsn, graph="moviekb", min_size=1) as pool, pool.connection() as conn:
        conn.execute("CREATE (:counter {n: 0})")
        for kind in (psycopg.Cursor, psycopg.ClientCursor):
            assert kind(conn).execute("MATCH (c) RETURN count(c)").fetchone() == (1,)
            with pytest.raises(errors.ParameterError, match="must be a map"):
                kind(conn).execute("MATCH (c) SET c += NULL")
            cursor = kind(conn).execute("MATCH (c:counter) SET c.n = c.n + 1")
            assert b"WHERE false" in cursor._query.query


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


def test_rolled_back_undoes_everything_and_keeps_transactions_apart(pools, dsn, graph, stored):
    pool = pools.open(dsn, graph=graph)
    with rolled_back(pool):
        pool.execute_query(INSERT, (1,))
        with pytest.raises(psycopg.errors.UniqueViolation):
            pool.execute_query(INSERT, (1,))
        with pytest.raises(KeyError), pool.connection() as conn:
            conn.cursor().executemany(INSERT, [(2,)])
            conn.commit()
            conn.execute(INSERT, (3,))
            raise KeyError
        assert pool.execute_query("SELECT n FROM t").records == [(1,), (2,)]
    pool.execute_query(INSERT, (1,))
    assert stored() == [1]


MANY = "INSERT INTO t SELECT generate_series(1, 20000) RETURNING n, repeat('x', 1000)"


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


def test_an_error_swallowed_in_a_pipeline_does_not_hide_a_lost_write(keeping, dsn, stored):
    with keeping.open(dsn, autocommit=True).connection() as conn:
        with pytest.raises(errors.TransactionAborted, match="pipeline"), conn.pipeline():
            assert value(conn, INSERT + " RETURNING n", (1,)) == 1
            with contextlib.suppress(psycopg.DataError):
                value(conn, "SELECT 1 / 0")
        with conn.pipeline():
            conn.execute(INSERT, (2,))
    assert stored() == [2]


def test_a_commit_that_fails_on_a_foreign_server_raises(keeping, dsn, stored):
    if not ask(dsn, "SELECT count(*) FROM pg_available_extensions WHERE name = 'postgres_fdw'"):
        pytest.skip("the server has no postgres_fdw")
    pool, own = keeping.open(dsn), psycopg.conninfo.conninfo_to_dict(dsn)
    pool.execute_query("SELECT 1")
    address, login = (
        ", ".join(f"{name} '{own[name]}'" for name in names if name in own)
        for names in (("host", "port", "dbname"), ("user", "password"))
    )
    ask(
        dsn,
        f"""CREATE EXTENSION postgres_fdw;
        CREATE SERVER far FOREIGN DATA WRAPPER postgres_fdw OPTIONS ({address});
        CREATE USER MAPPING FOR CURRENT_USER SERVER far OPTIONS ({login});
        CREATE FOREIGN TABLE far_t (n int) SERVER far OPTIONS (table_name 't');
        CREATE FUNCTION put() RETURNS int LANGUAGE sql
        AS 'INSERT INTO far_t VALUES (1) RETURNING n';
        CREATE VIEW putting AS SELECT put()""",
    )
    with pool.connection() as conn:
        conn.execute("SELECT * FROM putting")
    assert stored() == [1]
    with pytest.raises(psycopg.errors.UniqueViolation), pool.connection() as conn:
        conn.execute("SELECT * FROM putting")
