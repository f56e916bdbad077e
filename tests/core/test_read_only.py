"""AgensGraph 2.15 lets Cypher's SET, REMOVE and DELETE through in a read-only transaction."""

import psycopg
import pytest

from agensgraph_pool import ConnectionPool
from agensgraph_pool.testing import PgBouncer

pytestmark = pytest.mark.cypher

WRITES = [
    "MATCH (v:v) SET v.n = 2 RETURN 1",
    "MATCH (v:v) REMOVE v.n RETURN 1",
    "MATCH (v:v) DETACH DELETE v RETURN 1",
    "MATCH ()-[e]->() DELETE e RETURN 1",
]
CONTENTS = "MATCH (v:v)-[e]->() RETURN properties(v)"


def in_pipeline(conn, text):
    with conn.pipeline():
        conn.execute("SELECT 1")
        conn.execute(text)


def in_block(conn, text):
    with conn.transaction():
        conn.execute(text)


def stream_by_hand(conn, text):
    conn.execute("SELECT 1")
    list(psycopg.Cursor(conn).stream(text))


DOORS = {
    "execute_query": lambda conn, text: conn.execute_query(text),
    "execute": lambda conn, text: conn.execute(text),
    "prepared": lambda conn, text: conn.execute(text, prepare=True),
    "script": lambda conn, text: conn.execute(f"SELECT 1; {text}"),
    "execute_query script": lambda conn, text: conn.execute_query(f"SELECT 1; {text}"),
    "explain": lambda conn, text: conn.execute(f"EXPLAIN ANALYZE {text}"),
    "executemany": lambda conn, text: conn.cursor().executemany(text, [(), ()]),
    "stream": lambda conn, text: list(conn.stream(text)),
    "cursor.stream": lambda conn, text: list(conn.cursor().stream(text)),
    "pipeline": in_pipeline,
    "block": in_block,
}
BY_HAND = {
    "cursor": lambda conn, text: psycopg.Cursor(conn).execute(text),
    "client cursor": lambda conn, text: psycopg.ClientCursor(conn).execute(text),
    "script": lambda conn, text: psycopg.Cursor(conn).execute(f"SELECT 1; {text}"),
    "stream": stream_by_hand,
    "executemany": lambda conn, text: psycopg.Cursor(conn).executemany(text, [()]),
}


def doors_left_open(pool, doors, make_read_only):
    left_open = []
    for name, send in doors.items():
        for write in WRITES:
            pool.execute_query("MATCH (v) DETACH DELETE v")
            pool.execute_query("CREATE (:v {n: 1})-[:e]->(:w)")
            try:
                with pool.connection() as conn:
                    make_read_only(conn)
                    send(conn, write)
            except psycopg.errors.ReadOnlySqlTransaction:
                assert pool.execute_query(CONTENTS).records == [({"n": 1},)]
            else:
                left_open.append((name, write))
            with pool.connection() as conn:
                send(conn, write)
            assert pool.execute_query(CONTENTS).records != [({"n": 1},)]
    return left_open


def by_attribute(conn):
    conn.set_read_only(True)


def by_default_in_autocommit(conn):
    conn.set_autocommit(True)
    conn.execute("SET default_transaction_read_only = on")


def test_every_way_in_refuses_a_write(keeping, dsn):
    assert doors_left_open(keeping.open(dsn, graph="moviekb"), DOORS, by_attribute) == []


@pytest.mark.parametrize("make_read_only", [by_attribute, by_default_in_autocommit])
def test_so_do_cursors_made_by_hand(dsn, make_read_only):
    doors = DOORS | {f"by hand: {name}": send for name, send in BY_HAND.items()}
    with ConnectionPool(dsn, graph="moviekb", min_size=1) as pool:
        assert doors_left_open(pool, doors, make_read_only) == []


def test_so_does_a_pool_behind_pgbouncer(server, dsn):
    with PgBouncer(server, "transaction") as bouncer:
        with ConnectionPool(bouncer.dsn_for(dsn), graph="moviekb", min_size=1) as pool:
            assert doors_left_open(pool, DOORS, by_attribute) == []


DROP = "DROP VLABEL v CASCADE"
WAYS_OUT = [
    "COMMIT",
    "ROLLBACK",
    "END",
    "SET TRANSACTION READ WRITE",
    "SET LOCAL TRANSACTION ISOLATION LEVEL READ COMMITTED, READ /**/ WRITE",
    "BEGIN READ WRITE",
    "SET transaction_read_only = off",
    "RESET transaction_read_only",
    r'RESET U&"transaction_read_onl\0079"',
    "SELECT set_config('transaction_read_only', NULL, true)",
    "SELECT set_config('transaction_' || 'read_only', NULL, true)",
    "SELECT ts_stat($$SELECT set_config('transaction_read_only', NULL, true)::tsvector$$)",
    "UPDATE pg_settings SET setting = NULL WHERE name = 'transaction_read_only'",
    f"DO $$ BEGIN RESET transaction_read_only; EXECUTE '{DROP}'; END $$",
]


@pytest.mark.parametrize("autocommit", [False, True])
@pytest.mark.parametrize("door", ["execute_query", "execute", "pipeline"])
def test_no_text_leaves_read_only(dsn, door, autocommit):
    options = {"graph": "moviekb", "min_size": 1, "kwargs": {"autocommit": autocommit}}
    with ConnectionPool(dsn, **options) as pool:
        pool.execute_query("CREATE (:v {n: 1})-[:e]->(:w)")
        for way_out in WAYS_OUT:
            for texts in ([f"SELECT 1; {way_out}; {DROP}"], [way_out, DROP]):
                with pytest.raises(psycopg.errors.ReadOnlySqlTransaction):
                    with pool.connection() as conn:
                        conn.read_only = True
                        for text in texts:
                            DOORS[door](conn, text)
                assert pool.execute_query(CONTENTS).records == [({"n": 1},)], texts


@pytest.mark.parametrize(
    "text",
    [
        "EXPLAIN ANALYZE CREATE TABLE u AS SELECT 1",
        "explain (costs off, analyse)\ncreate materialized view u as select 1",
        "EXPLAIN ANALYZE SELECT 1 INTO u",
    ],
)
def test_explain_makes_no_table(keeping, dsn, text):
    with pytest.raises(psycopg.errors.ReadOnlySqlTransaction):
        with keeping.open(dsn).connection() as conn:
            conn.set_read_only(True)
            conn.execute(text)


def test_a_read_only_borrow_still_reads_in_every_way(keeping, dsn):
    with keeping.open(dsn, graph="moviekb").connection() as conn:
        conn.set_read_only(True)
        conn.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
        conn.execute("SELECT set_config(%s, 'north', true)", ["app.tenant"])
        conn.execute("SET LOCAL work_mem = '5MB'; SELECT 'write'")
        for send in DOORS.values():
            send(conn, "MATCH (v) RETURN count(v)")
        conn.execute("COMMIT")
        assert conn.execute_query("SHOW transaction_read_only").scalar() == "on"
