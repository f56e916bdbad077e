"""The commit of a transaction that only read is not waited for. Nobody may be able to tell."""

import psycopg
import pytest
from psycopg import IsolationLevel

from agensgraph_pool import errors
from agensgraph_pool.testing import PgBouncer
from tests.driving import ask, backends, eventually, value

READ = "SELECT n FROM t"
VIEWS = """
CREATE FUNCTION store() RETURNS int LANGUAGE sql AS 'INSERT INTO t VALUES (1) RETURNING n';
CREATE VIEW writing AS SELECT store() FROM generate_series(1, 1);
CREATE VIEW notifying AS SELECT pg_notify('news', 'sent')::text"""


def serializable(conn):
    conn.set_isolation_level(IsolationLevel.SERIALIZABLE)
    conn.execute(READ)


def open_stream(conn):
    rows = iter(conn.stream("VALUES (1), (2), (3)", size=1))
    next(rows)
    return rows


def sending(*texts):
    return lambda conn: [conn.execute(text) for text in texts]


WAITED_FOR = {
    "notify": sending("NOTIFY news", READ),
    "pg_notify": sending("SELECT pg_notify('news', '')", READ),
    "listen": sending("LISTEN news", READ),
    "held cursor": sending(f"DECLARE c CURSOR WITH HOLD FOR {READ}", READ),
    "named cursor": lambda conn: conn.cursor("c", withhold=True).execute(READ),
    "open stream": open_stream,
    "serializable": serializable,
    "set serializable": sending("SET TRANSACTION ISOLATION LEVEL SERIALIZABLE", READ),
    "writing view": sending("SELECT * FROM writing", READ),
    "writing view in a script": sending("SELECT 1; SELECT * FROM writing"),
    "row lock": sending(READ + " FOR UPDATE"),
}


@pytest.fixture(autouse=True)
def views(dsn, stored):
    ask(dsn, VIEWS)


@pytest.mark.parametrize("ending", ["commit", "block"])
def test_only_a_plain_reads_commit_goes_unanswered(keeping, proxy, ending):
    def is_waited_for(work):
        try:
            with pool.connection() as conn:
                _still_open = work(conn)
                proxy.cut(replies_only=True)
                if ending == "commit":
                    conn.commit()
        except psycopg.OperationalError:
            return True
        finally:
            pool.close()
            proxy.resume()
        return False

    waited = {}
    for name, work in (WAITED_FOR | {"read": sending(READ)}).items():
        pool = keeping.open(proxy.dsn)
        pool.execute_query("DELETE FROM t")
        waited[name] = is_waited_for(work)
    assert waited == dict.fromkeys(WAITED_FOR, True) | {"read": False}


DOORS = {
    "execute": lambda conn, text: conn.execute(text),
    "execute_query": lambda conn, text: conn.execute_query(text),
    "stream": lambda conn, text: list(conn.stream(text)),
    "script": lambda conn, text: conn.execute(f"SELECT 1; {text}"),
    "executemany": lambda conn, text: conn.cursor().executemany(text, [()]),
}


@pytest.mark.parametrize("autocommit", [False, True])
def test_a_view_that_writes_is_a_write(keeping, dsn, stored, autocommit):
    pool, noticed = keeping.open(dsn, autocommit=autocommit), {}
    for name, send in DOORS.items():
        with pool.connection() as conn:
            send(conn, "SELECT * FROM writing")
        noticed[name] = conn.may_have_committed, stored()
        pool.execute_query("DELETE FROM t")
    assert noticed == dict.fromkeys(DOORS, (True, [1]))


def test_a_writing_views_lost_commit_is_unknown(keeping, proxy):
    with pytest.raises(errors.CommitUnknown), keeping.open(proxy.dsn).connection() as conn:
        conn.execute("SELECT * FROM writing")
        proxy.cut(replies_only=True)


@pytest.mark.parametrize("bounced", [False, True])
def test_it_is_a_commit_and_frees_its_locks_at_once(pools, server, dsn, bounced):
    def has_committed():
        heard = [it.payload for it in listener.notifies(timeout=5, stop_after=1)]
        eventually(
            lambda: not ask(dsn, "SELECT count(*) FROM pg_locks WHERE relation = 't'::regclass")
        )
        return heard == ["sent"]

    with PgBouncer(server, "transaction") as bouncer, psycopg.connect(dsn) as listener:
        listener.execute("LISTEN news")
        listener.commit()
        pool = pools.open(bouncer.dsn_for(dsn) if bounced else dsn)
        with pool.connection() as conn:
            conn.execute("SELECT * FROM notifying LEFT JOIN t ON true")
            conn.commit()
            assert has_committed()
            conn.execute("SELECT * FROM notifying LEFT JOIN t ON true")
        assert has_committed()
        assert not backends(dsn, "state = 'idle in transaction'")


@pytest.mark.parametrize("door", DOORS)
def test_a_connection_lost_after_it_is_not_replaced_in_silence(keeping, dsn, door):
    with keeping.open(dsn).connection() as conn:
        conn.execute("SELECT pg_advisory_lock(1)")
        conn.commit()
        pid = value(
            conn,
            "SELECT pid FROM pg_locks WHERE locktype = 'advisory' AND database = "
            "(SELECT oid FROM pg_database WHERE datname = current_database())",
        )
        conn.commit()
        ask(dsn, "SELECT pg_terminate_backend(%s, 5000)", (pid,))
        for _ in range(2):
            pytest.raises(psycopg.OperationalError, DOORS[door], conn, READ)
        conn.rollback()
