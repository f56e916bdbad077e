"""Nothing of one borrow reaches the next."""

import gc
import os
import uuid

import psycopg
import pytest
from psycopg.rows import dict_row
from psycopg.types.string import TextLoader

from agensgraph_pool import ConnectionPool, errors
from agensgraph_pool._session.baseline import restore_command
from tests.driving import ask, backends, eventually, value

SESSION = """SELECT current_user, session_user, current_setting('work_mem'),
    current_setting('client_encoding'), current_setting('TimeZone'),
    coalesce(current_setting('app.x', true), ''), to_regclass('pg_temp.scratch'),
    (SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()),
    (SELECT count(*) FROM pg_listening_channels()),
    (SELECT count(*) FROM pg_cursors WHERE is_holdable),
    (SELECT count(*) FROM pg_prepared_statements WHERE from_sql), 'é', pg_backend_pid()"""
MESSES = [
    "SET work_mem = '77MB'",
    "SET client_encoding = 'LATIN1'",
    "SET TimeZone = 'Asia/Tokyo'",
    "SET default_transaction_read_only = on",
    "SELECT make_a_mess()",
    "SET ROLE pg_monitor",
    "SET SESSION AUTHORIZATION pg_monitor",
    "CREATE TEMP TABLE scratch (n int)",
    "SELECT pg_advisory_lock(1)",
    "LISTEN news",
    "DECLARE held CURSOR WITH HOLD FOR SELECT 1",
    "PREPARE mine AS SELECT 1",
    "SELECT 1; PREPARE mine AS SELECT 1; SET app.x = 1",
    "DEALLOCATE ALL",
    "DISCARD ALL",
    "BEGIN",
]
MESS_FUNCTION = """CREATE FUNCTION make_a_mess() RETURNS void LANGUAGE plpgsql AS $$ BEGIN
    SET app.x = 'mess'; SET client_encoding = 'LATIN1'; CREATE TEMP TABLE scratch (n int);
    PERFORM pg_advisory_lock(2); LISTEN news; SET ROLE pg_monitor; END $$"""
# None of this takes a transaction id.
MESSY_VIEW = """CREATE FUNCTION quietly() RETURNS int LANGUAGE plpgsql AS $$ BEGIN
    SET app.x = 'mess'; SET work_mem = '77MB'; PERFORM pg_advisory_lock(2); LISTEN news;
    EXECUTE 'DECLARE held CURSOR WITH HOLD FOR SELECT 1'; RETURN 1; END $$;
CREATE VIEW messy AS SELECT quietly()"""


def session_of(pool):
    with pool.connection() as conn:
        return conn.execute(SESSION).fetchone()


def test_the_next_borrower_sees_nothing_of_the_last(keeping, dsn, graph):
    ask(dsn, MESS_FUNCTION)
    pool = keeping.open(dsn, graph=graph, autocommit=True)
    clean = [session_of(pool) for _ in range(8)][-1]
    for mess in MESSES:
        with pool.connection() as conn:
            conn.execute(mess)
        with pytest.raises(psycopg.DataError):
            pool.execute_query("SELECT 1 / 0")
        assert session_of(pool) == clean, mess


@pytest.mark.parametrize("end", ["", "COMMIT", "COMMIT AND CHAIN", "COMMIT; BEGIN"])
def test_nor_of_one_whose_last_transaction_plainly_only_read(keeping, dsn, end):
    ask(dsn, MESSY_VIEW)
    pool = keeping.open(dsn)
    clean = session_of(pool)
    for query in ("SELECT 1", "TABLE messy"):
        with pool.connection() as conn:
            if end:
                conn.execute("CREATE TEMP TABLE scratch (n int)")
                conn.execute(end)
            conn.execute(query)
        assert session_of(pool) == clean


def test_client_side_changes_and_queued_notifications_do_not_leak(keeping, dsn):
    pool, heard = keeping.open(dsn), []
    with pool.connection() as conn:
        conn.set_autocommit(True)
        conn.set_read_only(True)
        conn.row_factory = dict_row
        conn.adapters.register_loader("int4", TextLoader)
        conn.add_notice_handler(heard.append)
        conn.execute("LISTEN news")
        ask(dsn, "NOTIFY news")
    with pool.connection() as conn:
        assert (conn.autocommit, conn.read_only) == (False, None)
        assert conn.execute("SELECT 1").fetchone() == (1,)
        conn.execute("DO $$ BEGIN RAISE NOTICE 'hello'; END $$")
        assert list(conn.notifies(timeout=0.05)) == heard == []


def test_locks_go_at_the_return_and_a_resting_connection_shows_idle(keeping, dsn):
    with keeping.open(dsn).connection() as conn:
        conn.execute("SELECT pg_advisory_lock(1)")
    eventually(lambda: ask(dsn, "SELECT pg_try_advisory_lock(1)"))
    eventually(lambda: backends(dsn, "state = 'idle'") == 1, 3)


@pytest.mark.parametrize("script", ["", "; SELECT 1"])
def test_nothing_runs_on_a_session_whose_reset_failed(keeping, dsn, stored, script):
    role = f"r{uuid.uuid4().hex}"
    ask(dsn, f"CREATE ROLE {role}; REVOKE ALL ON FUNCTION pg_advisory_unlock_all FROM PUBLIC")
    pool = keeping.open(dsn, autocommit=True, check_connections=False)
    with pool.connection() as conn:
        pid = value(conn, "SELECT pg_backend_pid()")
        ask(dsn, f"CREATE FUNCTION f() RETURNS void AS 'SET ROLE {role}' LANGUAGE sql")
        conn.execute("SELECT f()")
    with pool.connection() as conn:
        conn.execute("INSERT INTO t VALUES (pg_backend_pid())" + script)
    assert len(stored()) == 1
    assert stored() != [pid]


def tenant_seen(conn):
    seen = set()
    for _ in range(7):
        seen.add(conn.execute_query("MATCH (n:v) RETURN n.of").records[0][0])
        seen.add(value(conn, "SELECT whose()"))
    return seen


@pytest.mark.cypher
def test_each_borrow_reads_its_own_graph(keeping, dsn, tenants):
    pool = keeping.open(dsn, graph="a")
    for graph in (None, "b", "b", None, "a", "b"):
        with pool.connection(graph=graph) as conn:
            assert tenant_seen(conn) == {graph or "a"}
            conn.rollback()
            assert tenant_seen(conn) == {graph or "a"}
    with pool.connection() as conn:
        assert tenant_seen(conn) == {"a"}
        with conn.transaction(force_rollback=True):
            conn.graph("b")
            assert tenant_seen(conn) == {"b"}
        assert tenant_seen(conn) == {"b"}
        conn.graph(None)
        assert tenant_seen(conn) == {"a"}
    with keeping.open(dsn).connection(graph="b") as conn:
        assert tenant_seen(conn) == {"b"}
        conn.graph(None)
        assert value(conn, "SHOW graph_path") == ""


@pytest.mark.cypher
@pytest.mark.parametrize(
    "switch",
    [
        "SET graph_path = b",
        "SET LOCAL graph_path = b",
        "SELECT sneak(false)",
        "SELECT sneak(true)",
        "SELECT 1; SELECT sneak(true)",
    ],
)
def test_plans_follow_a_graph_that_the_borrower_switched_by_hand(keeping, dsn, tenants, switch):
    pool = keeping.open(dsn, graph="a")
    for _ in range(2):
        with pool.connection() as conn:
            assert tenant_seen(conn) == {"a"}
            conn.execute(switch)
            assert tenant_seen(conn) == {"b"}
            conn.rollback()
            assert tenant_seen(conn) == {"a"}
            conn.execute(switch)
            assert tenant_seen(conn) == {"b"}


@pytest.mark.cypher
def test_a_graph_set_by_hand_outlasts_a_later_savepoint(keeping, dsn, tenants):
    with keeping.open(dsn).connection(graph="a") as conn:
        for _ in range(2):
            with conn.transaction(force_rollback=True):
                conn.execute("SELECT 1")
            conn.execute("SET LOCAL graph_path = b")
        with conn.transaction(force_rollback=True):
            conn.execute("SELECT 1")
        assert tenant_seen(conn) == {"b"}


@pytest.mark.cypher
@pytest.mark.parametrize("earlier", [False, True])
def test_a_missing_graph_fails_only_its_block(keeping, dsn, tenants, stored, earlier):
    with keeping.open(dsn).connection() as conn:
        if earlier:
            conn.execute("INSERT INTO t VALUES (1)")
        conn.use_graph("missing")
        with pytest.raises(errors.GraphNotFound), conn.transaction(), conn.transaction():
            conn.execute("SELECT 1")
        conn.use_graph("a")
        assert tenant_seen(conn) == {"a"}
    assert stored() == [1] * earlier


def test_everything_from_a_handle_is_dead_even_while_the_connection_is_lent(keeping, dsn):
    pool = keeping.open(dsn)
    with pool.connection() as conn:
        cursor, named = conn.execute("SELECT 1"), conn.cursor("named")
        named.execute("SELECT 1")
        block, rows = conn.transaction(), conn.stream("SELECT 1")
        info = conn.info
    uses = [
        lambda: conn.execute_query("SELECT 1"),
        lambda: conn.graph("other"),
        conn.cursor,
        conn.commit,
        conn.rollback,
        conn.cancel,
        cursor.fetchone,
        lambda: cursor.execute("SELECT 1"),
        lambda: cursor.executemany("SELECT %s", [(1,)]),
        named.fetchone,
        block.__enter__,
        lambda: list(rows),
        lambda: list(conn.notifies(timeout=0.01)),
    ]
    with pool.connection() as current:
        for use in uses:
            with pytest.raises(errors.ReleasedConnection):
                use()
        pytest.raises(psycopg.OperationalError, info.parameter_status, "application_name")
        conn.close()
        named.close()
        assert value(current, "SELECT 2") == 2


def test_a_forked_child_gets_its_own_connections_and_spares_the_parents(dsn):
    pid = "SELECT pg_backend_pid()"
    with ConnectionPool(dsn, min_size=2, max_size=2) as pool, pool.connection() as held:
        ours = {value(held, pid), pool.execute_query(pid).records[0][0]}
        if not (child := os.fork()):
            try:
                assert pool.execute_query(pid).records[0][0] not in ours
                pytest.raises(errors.ReleasedConnection, held.execute, pid)
                pool.close()
                gc.collect()
                os._exit(0)
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0
        assert {value(held, pid), pool.execute_query(pid).records[0][0]} == ours


def test_the_reset_gives_up_the_role_by_name(dsn):
    """Before the fix of CVE-2024-10978, resetting the session's user leaves the setting `role`."""
    as_before_the_fix = restore_command(()).replace(b"'session_authorization'", b"'work_mem'")
    with psycopg.connect(dsn) as conn:
        conn.execute("SET ROLE pg_monitor")
        conn.execute(as_before_the_fix)
        assert value(conn, "SHOW role") == "none"
