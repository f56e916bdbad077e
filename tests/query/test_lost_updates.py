import time
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from agensgraph_pool._query import bind, is_conflict
from agensgraph_pool.errors import UnsafeStatement
from tests.query.client import analyse, analyse_sent

GRAPH = """
    CREATE (a:v {k: 1, n: 0})-[:e {n: 0}]->(b:v {k: 2, n: 0})-[:e {n: 5}]->(:w {k: 3}), (:v {k: 4});
    CREATE TABLE source AS SELECT 1 AS k
"""
GUARDED = [
    "MATCH (a:v) SET a.n = a.k",
    "/* why */ -- and how\nmatch(a:v{k:1})set a.n=a.n+1 return a; -- done",
    "MATCH (a:v) -- all\n REMOVE a.n RETURN a",
    "MATCH (a:v {k: 9}) SET a.n = 1 RETURN count(*)",
    "MATCH (a) SET a += {x: 1}, a.y = 2 REMOVE a.k RETURN a",
    "MATCH (a:v)-[r:e]->(b) SET r.n = r.n + 1, b.seen = a.k RETURN a, r, b",
    "MATCH ()-[r]->(b) SET b.n = 7 RETURN b",
    "MATCH (a:v), (b:v) SET a.n = 1 RETURN count(*)",
    'MATCH ("A b":v) SET "A b".n = 1 RETURN "A b"',
    "MATCH (set:v) WHERE set.k = 1 WITH set AS remove SET remove.set = 1 RETURN remove",
    "MATCH (a:v) WHERE 'ab' STARTS WITH 'a' SET (a).n = 3 RETURN *",
    "OPTIONAL MATCH (a:v {k: 1}) SET a.n = 1 RETURN *",
    "MATCH (a:v {k: 1}) OPTIONAL MATCH (a)-[r]->(b) SET a.n = b.k RETURN *",
    "MATCH (a:v) WITH * SET a.n = 1 WITH * RETURN DISTINCT *, a.k AS k",
    "MATCH (a:v) WITH *, count(*) AS c SET a.n = c RETURN a",
    "MATCH (a:v) WITH a ORDER BY a.k DESC LIMIT 1 SET a.n = 1 RETURN *",
    "MATCH p = (a:v)-[r]->(b), (b)-[s]->(c), (z:w) SET a.n = 1 RETURN *",
    "MATCH (a:v)-[{n: 0}]->(:v {k: 2}) SET a.n = 1 RETURN *",
    "MATCH (a:v {k: 1})-[r:e*1..2]->(b:w) SET b.n = length(r) RETURN *",
    "MATCH (a:v {k: 1}), (b:w), p = shortestpath((a)-[:e*]->(b)) SET a.n = length(p) RETURN a, p",
    "MATCH (a:v ONLY), (b:w), (a)-[r:e]->(c) SET a.n = c.k RETURN a, r, b, c",
    "MATCH (:w) MATCH (a:v) MATCH (a)<-[r]-() SET a.n = r.n RETURN a, r",
    "MATCH (a:v)-[]->(b)<-[]-(A) SET b.n = 1 RETURN *",
    "UNWIND [1, 2] AS k MATCH (a:v {k: k}) SET a.n = k RETURN *",
    "LOAD FROM source AS s MATCH (a:v) WHERE a.k = s.k SET a.n = 1 RETURN *",
    "MATCH (a:v) WHERE a.k IN (SELECT to_jsonb(k) FROM source) SET a.n = 1 RETURN a",
    "MATCH (a:v) WHERE exists((a)-[]->()) SET a.n = size((a)-[]->()) RETURN a",
    "MATCH (a:v {k: 1}) SET a.n = 1 WITH a MATCH (b:v) RETURN a.n, b.n",
    "MATCH (a:v {k: 1}) SET a.n = 1 MERGE (b:v {k: 2}) ON MATCH SET b.n = 9 RETURN b",
    "MATCH (a:v {k: 4}) SET a.n = 1 WITH a MATCH (b:w) DETACH DELETE b",
    "MATCH (_update_guard:v) SET _update_guard.n = 1 RETURN *",
    "MATCH (a:v), (b:w), (a)-[r]->(c) SET a.n = 1 RETURN *",
    "MATCH (a:v {k: 1}), (b:w), p = shortestpath((a)-[:e*]->(b)), (z:w) SET a.n = 1 RETURN *",
    "MATCH (:w) MATCH (a:v) SET a.n = 1 RETURN *",
    "MATCH (by:v) WITH by SET by.n = 1 RETURN by",
    "((MATCH (a:v) SET a.n = 1 RETURN *))",
    "MATCH (a:w) RETURN a UNION ALL MATCH (a:v) SET a.n = 1 RETURN a",
    "WITH t AS (MATCH (a:v) SET a.n = 1 RETURN *) SELECT * FROM t",
]


def contents(db):
    return db.run("MATCH (n) OPTIONAL MATCH (n)-[r]->() RETURN n, r ORDER BY id(n)")


def outcome(db, query, guard):
    with db.conn.transaction(force_rollback=True):
        result = db.run(query, guard=guard)
        return result.keys, sorted(map(repr, result.records)), repr(contents(db))


def race(connect, first, second, guard=True):
    """Run `second` into the locks of `first`, then commit `first`. Return what `second` raised."""
    winner, loser, observer = connect(), connect(), connect()
    pid = loser.conn.info.backend_pid
    with ThreadPoolExecutor(1) as thread:
        with winner.conn.transaction():
            winner.run(first)
            future = thread.submit(loser.run, second, guard=guard)
            while not (future.done() or observer.value("SELECT pg_blocking_pids(%s)", [pid])):
                time.sleep(0.005)
        return future.exception()


@pytest.mark.cypher
def test_a_guarded_statement_has_the_same_results_and_effects(db):
    db.conn.execute(GRAPH)
    for query in GUARDED:
        assert b"_update_guard" in analyse(query, False).text, query
        assert outcome(db, query, guard=True) == outcome(db, query, guard=False), query


@pytest.mark.cypher
@pytest.mark.parametrize(
    "query",
    [
        "MATCH (a:v {k: 1}) SET a.n = a.n + 1",
        "MATCH (a:v {k: 1}) REMOVE a.k RETURN *",
        "MATCH (:v {k: 1})-[r]->() SET r.n = r.n + 1",
        "OPTIONAL MATCH (a:v {k: 1}) WITH a UNWIND [1] AS x SET a.m = x",
        "LOAD FROM source AS s MATCH (a:v) WHERE a.k = s.k SET a.n = 1",
        "MATCH (a:v {k: 1}), (b:w), p = shortestpath((a)-[:e*]->(b)) SET a.n = length(p)",
        "WITH t AS (MATCH (a:v {k: 1}) SET a.n = 1 RETURN a) SELECT * FROM t",
        "EXPLAIN ANALYZE MATCH (a:v {k: 1}) SET a.n = 1",
        "CREATE TABLE copied AS (MATCH (a:v {k: 1}) SET a.n = 1 RETURN a.n)",
        "MERGE (a:v {k: 1}) ON MATCH SET a.n = a.n + 1",
        "MERGE (a:v {k: 1}) SET a.n = a.n + 1",
        "MATCH (a:v {k: 1}) MERGE (:w {k: 3}) SET a.n = a.n + 1",
        "MATCH (:v {k: 1})-[r]->() MERGE (:w {k: 8}) SET r.n = r.n + 1",
        "MATCH (by:v {k: 1}) WITH by SET by.n = by.n + 1",
        "CREATE (:w) WITH 1 AS x MATCH (a:v {k: 1}) SET a.n = 1",
        "MATCH (a:v {k: 1}) DETACH DELETE a",
    ],
)
def test_a_write_that_meets_a_concurrent_update_raises(db, connect, query):
    db.conn.execute(GRAPH)
    error = race(connect, "MATCH (a:v {k: 1})-[r]->() SET a.n = 10, r.n = 10", query)
    assert isinstance(error, psycopg.errors.SerializationFailure)
    assert is_conflict(error)


@pytest.mark.cypher
def test_the_bare_server_loses_an_update(db, connect):
    db.conn.execute(GRAPH)
    increment = "MATCH (a:v {k: 1}) SET a.n = a.n + 1"
    error = race(connect, increment, increment, guard=False)
    if not db.version.startswith("2.15.") and (
        error or db.value("MATCH (a {k: 1}) RETURN a.n") == 2
    ):
        pytest.skip(f"AgensGraph {db.version} lacks this fault")
    assert (error, db.value("MATCH (a {k: 1}) RETURN a.n")) == (None, 1)


@pytest.mark.cypher
def test_a_guarded_write_to_the_end_of_a_named_path_is_kept(db):
    db.conn.execute(GRAPH)
    db.run("MATCH p = (a:v)-[r:e*1..2]->(b) SET b.seen = true", guard=True)
    assert sorted(db.column("MATCH (b {seen: true}) RETURN b.k")) == [2, 3]


@pytest.mark.cypher
def test_concurrent_increments_all_count(db, connect):
    db.run("CREATE (:counter {k: 1, n: 0})")

    def increment(client):
        done = 0
        while done < 100:
            try:
                client.run("MATCH (c:counter {k: %s}) SET c.n = c.n + 1", [1], guard=True)
                done += 1
            except psycopg.Error as error:
                assert is_conflict(error)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(increment, [connect() for _ in range(4)]))
    assert db.value("MATCH (c:counter) RETURN c.n") == 400


@pytest.mark.cypher
def test_writers_of_different_vertices_do_not_meet(db, connect):
    db.conn.execute(GRAPH)
    assert race(connect, *(f"MATCH (a:v {{k: {k}}}) SET a.n = 1" for k in (1, 2))) is None


@pytest.mark.cypher
@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("MATCH (a:v {k: 4}) DELETE a", "MATCH (a:v {k: 4}) SET a.n = 1"),
        ("MATCH (a:v {k: 4}) DELETE a", "MATCH (a:v {k: 4}) DELETE a"),
        ("CREATE (:fresh)", "CREATE (:fresh)"),
        ("CREATE (:v)-[:fresh]->(:v)", "CREATE (:v)-[:fresh]->(:v)"),
    ],
)
def test_other_lost_races_are_conflicts(db, connect, first, second):
    db.conn.execute(GRAPH)
    assert is_conflict(race(connect, first, second))


def test_a_users_own_constraint_is_no_conflict(db):
    db.run("CREATE TABLE t (k int PRIMARY KEY)")
    for query in "INSERT INTO t VALUES (1), (1)", "CREATE TABLE t ()", "SELECT 1 / 0":
        with pytest.raises(psycopg.Error) as caught:
            db.run(query)
        assert not is_conflict(caught.value)


@pytest.mark.cypher
def test_the_guard_needs_no_privilege_of_its_own(db):
    db.conn.execute(GRAPH)
    with db.conn.transaction(force_rollback=True):
        db.conn.execute(
            "CREATE ROLE narrow; GRANT USAGE ON SCHEMA moviekb TO narrow;"
            "GRANT SELECT, UPDATE ON moviekb.w TO narrow; SET LOCAL ROLE narrow"
        )
        assert db.run("MATCH (a:w) SET a.n = 1 RETURN a.n", guard=True).records == [(1,)]


@pytest.mark.cypher
def test_each_statement_of_a_script_is_guarded(db):
    db.conn.execute(GRAPH)
    script = b"MATCH (a:w) SET a.n = 1; PREPARE p AS MATCH (a:w) SET a.n = a.n + 1; EXECUTE p"
    guarded = analyse_sent(script).text
    db.conn.execute(guarded)
    assert guarded.count(b"_update_guard") == db.value("MATCH (a:w) RETURN a.n") == 2


@pytest.mark.parametrize(
    "query",
    [
        "UPDATE t SET n = n + 1",
        "MERGE INTO t USING s ON (t.k = s.k) WHEN MATCHED THEN UPDATE SET n = 1",
        "MATCH (set) WHERE set.remove = 'SET a.n = 1' RETURN set.set AS set",
        "CREATE (a:v) SET a.n = 1",
        "EXPLAIN MATCH (a) SET a.n = 1",
    ],
)
def test_a_statement_that_loses_no_update_is_left_alone(query):
    assert analyse(query, False).text == query.encode()


def test_a_statement_that_cannot_be_guarded_says_how_to_write_it():
    statement = analyse("MATCH (a:v) SET a.n = 1 RETURN a UNION CREATE (a:v) RETURN a", False)
    with pytest.raises(UnsafeStatement, match="guard_updates=False"):
        bind(statement, None, None)
