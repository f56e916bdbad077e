"""A commit that returns has committed, and one in doubt says so."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from agensgraph_pool import errors
from agensgraph_pool.testing import PgBouncer, Proxy, rolled_back
from tests.driving import ask, backends, eventually

INSERT = "INSERT INTO t VALUES (%s)"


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
