"""Under any plan, a query does what its clauses do when they are sent one by one, row by row."""

import random

import psycopg
import pytest

from agensgraph_pool._query import bind
from agensgraph_pool.errors import UnsafeStatement
from tests.query.client import GRAPH, SPILL, analyse

# Each step takes rows of the vertices a and b and the number i, and gives such rows.
KEEP = " WITH a, b, i"
NEW_B = " WITH a, c AS b, i"
STARTS = [
    "UNWIND [1, 2] AS i MATCH (a:v), (b:w)",
    "MATCH (b)<-[]-(a) WITH a, b, 1 AS i",
    "MATCH (a:v)-[]->(b) WITH a, b, a.k AS i",
    "MATCH (a:v {k: 1})-[r*1..2]->(b) WITH a, b, b.k AS i",
]
READS = [
    "WITH a, b, i WHERE " + condition
    for condition in (
        *("i = 1", "false", "b.k = 3", "a.x IS NULL", "b.k < 0"),
        *("exists((b)-[]->())", "NOT exists((a)-[:e*1..2]->(:w))"),
    )
] + [
    "MATCH (c:empty)" + NEW_B,
    "MATCH (c:w {k: i})" + NEW_B,
    "MATCH (c:v) WHERE c.x = 1" + NEW_B,
    "MATCH (c:v) WHERE false" + NEW_B,
    "MATCH (a)-[:e]->(c)" + NEW_B,
    "MATCH (b)-[:f]-(c)" + NEW_B,
    "MATCH (a)-[:e*1..2]->(c:w)" + NEW_B,
    "MATCH (a)-[:f]->()" + KEEP,
    "MATCH (a)-[*1..2]->(b)" + KEEP,
    "MATCH (a) WHERE a.k = i" + KEEP,
    "MATCH (d:v {k: i}), (c:w) WHERE c.k >= d.k AND (d.n > 5 OR i = 1)" + NEW_B,
    "MATCH (d:v), (d)-[:e]->(c) WHERE d.k = i" + NEW_B,
    "MATCH (d:v) MATCH (c:w) WHERE d.k = i AND c.k > d.k" + NEW_B,
    "MATCH (c:v) WITH a, c, i WHERE c.k = i" + NEW_B,
    "OPTIONAL MATCH (a)-[:f]->(c)" + KEEP,
    "OPTIONAL MATCH (a)-[*2..2]->(c:w) WITH a, b, coalesce(c.k, 0) AS i",
    "OPTIONAL MATCH (c:v)-[*1..2]->(b) WITH a, b, coalesce(c.k, 0) AS i",
    "OPTIONAL MATCH (a)-[:e]->()-[*1..2]->(c:w) WITH a, b, coalesce(c.k, 0) AS i",
    "MATCH (a)-[*1..1]->()-[*0..1]-(c)" + NEW_B,
    "MATCH (:v)-[*1..2]->(c)<-[]-(a)" + NEW_B,
    "MATCH p = (b)<-[*1..2]-(c) WITH a, c AS b, length(p) AS i",
    "MATCH p = shortestpath((a)-[*]->(b)) WITH a, b, length(p) AS i",
    "WITH a, b, size((a)-[*1..2]->(:w)) AS i",
    "UNWIND [1, 3] AS j WITH a, b, j AS i",
]
WRITES = [
    "CREATE (c:w {k: i})" + NEW_B,
    "CREATE (a)-[:e]->(b)" + KEEP,
    "CREATE (a)-[:f]->(c:w {k: 9})" + NEW_B,
    "MERGE (c:w {k: i})" + NEW_B,
    "MERGE (a)-[:f]->(b)" + KEEP,
    "MERGE (c:v {k: 2}) ON MATCH SET c.x = 1 WITH c AS a, b, i",
    "MERGE (c:w {k: i}) SET c.x = coalesce(c.x, 0) + 1" + NEW_B,
    "MERGE (a)-[s:f]->(b) SET s.x = 1, a.x = 1" + KEEP,
    "MERGE (c:w {k: i}) SET a.y = coalesce(a.y, 0) + 1, b.z = 1" + NEW_B,
    "SET a.x = 1" + KEEP,
    "REMOVE a.n" + KEEP,
    "DETACH DELETE b WITH a, a AS b, i",
]
ENDS = [
    "RETURN a.k, b.k, i",
    "RETURN i, size((a)-[]->()), exists((a)-[*2..2]->())",
    "RETURN count(*)",
    "WITH DISTINCT a RETURN count(*)",
    "RETURN i LIMIT 1",
    "RETURN i SKIP 1 LIMIT 0",
]
PLANNERS = [
    "",
    "SET LOCAL enable_nestloop = off",
    "SET LOCAL enable_nestloop = off; SET LOCAL enable_hashjoin = off",
    "SET LOCAL enable_mergejoin = off; SET LOCAL enable_hashjoin = off",
    "SET LOCAL parallel_setup_cost = 0; SET LOCAL min_parallel_table_scan_size = 0",
]
CONTENT = "MATCH (n) OPTIONAL MATCH (n)-[r]->(m) RETURN label(n), properties(n), type(r), m.k"


def for_each(db, rows, clauses):
    known = "MATCH (a), (b) WHERE id(a) = '{}' AND id(b) = '{}' WITH a, b, to_jsonb({}) AS i "
    return [found for row in rows for found in db.run(known.format(*row) + clauses).records]


def step_by_step(db, start, steps, end):
    """None for a program that deletes a vertex which it goes on using."""
    db.conn.execute("SET LOCAL max_parallel_workers_per_gather = 0")
    rows = db.run(start + " RETURN id(a), id(b), i").records
    for step in steps:
        if len(rows) > 25:
            return None
        if "DELETE" not in step:
            rows = for_each(db, rows, step + " RETURN id(a), id(b), i")
        elif {a for a, _, _ in rows}.isdisjoint(b for _, b, _ in rows):
            for_each(db, rows, "DETACH DELETE b")
            rows = [(a, a, i) for a, _, i in rows]
        else:
            return None
    if "count" in end:
        return [(len({a for a, _, _ in rows} if "DISTINCT" in end else rows),)]
    return rows[: int(end[-1])] if "LIMIT" in end else for_each(db, rows, end)


def at_once(db, planner, query):
    db.conn.execute(planner)
    return db.run(query).records


def outcome(db, run, *arguments):
    with db.conn.transaction(force_rollback=True):
        if (rows := run(db, *arguments)) is None:
            return None
        db.conn.execute("SET LOCAL max_parallel_workers_per_gather = 0")
        shown = len(rows) if "LIMIT" in arguments[-1] else sorted(rows, key=repr)
        return shown, sorted(db.bare(CONTENT).records, key=repr)


def compare(db, rng):
    start, end = rng.choice(STARTS), rng.choice(ENDS)
    steps = [rng.choice(rng.choice([READS, WRITES])) for _ in range(rng.randrange(1, 5))]
    if expected := outcome(db, step_by_step, start, steps, end):
        planner, query = rng.choice(PLANNERS), " ".join([start, *steps, end])
        try:
            assert outcome(db, at_once, planner, query) == expected, (planner, query)
        except psycopg.errors.ObjectNotInPrerequisiteState:
            # The server cannot write a large vertex from two clauses of one statement.
            assert db.value("SHOW work_mem") == "64kB"
            return False
    return bool(expected)


@pytest.mark.cypher
@pytest.mark.parametrize("statistics", ["", "ANALYZE", SPILL], ids=["new", "analysed", "spilling"])
def test_a_query_does_what_its_clauses_do_in_turn(db, statistics):
    db.conn.execute(f"{GRAPH}; CREATE VLABEL empty; SET jit = off; {statistics}")
    rng = random.Random(statistics)
    assert sum(compare(db, rng) for _ in range(100)) > 60


@pytest.mark.cypher
def test_a_variable_length_edge_is_searched_anew_for_each_row(db):
    """With this many vertices the planner hashes the paths, and would keep the first row's."""
    db.conn.execute(GRAPH + "; UNWIND range(10, 40)::jsonb AS k CREATE (:w {k: k}); ANALYZE")
    found = db.run("MATCH (a:v) OPTIONAL MATCH (a)-[*2..2]->(c:w) RETURN a.k AS k, c.k AS far")
    assert sorted(found.records) == [(1, 3), (2, None), (4, None)]
    counted = db.run("MATCH (a:v) RETURN size((a)-[*2..2]->(:w)), exists((a)-[*2..2]->(:w))")
    assert (counted.keys, sorted(counted.records)) == (
        ["count", "exists"],
        [(0, False), (0, False), (1, True)],
    )


@pytest.mark.cypher
@pytest.mark.parametrize(
    ("rest", "params", "rows"),
    [
        ("WITH p WHERE %s IS NOT NULL RETURN *", [None], 0),
        ("WITH p MATCH (t:v) WHERE t.k IN %s RETURN *", [[]], 0),
        ("WITH p MATCH (t:v %s), (:w) RETURN *", [{"k": 1}], 3 * 4),
        ("RETURN * LIMIT %s", [0], 0),
        ("RETURN * SKIP %s LIMIT %s", [1, 1], 1),
    ],
)
def test_no_parameter_cuts_a_write_short(db, rest, params, rows):
    db.conn.execute(GRAPH)
    result = db.run("UNWIND [1, 2, 3] AS i CREATE (p:w) " + rest, params)
    assert (len(result.records), db.value("MATCH (w:w) RETURN count(w)")) == (rows, 4)
    assert set(result.keys) <= {"i", "p", "t"}


@pytest.mark.cypher
def test_lookups_after_a_write_are_not_multiplied_with_each_other(db):
    db.conn.execute(
        "UNWIND range(1, 2000)::jsonb AS k CREATE (:v {k: k}); CREATE ELABEL e; ANALYZE"
    )
    for lookups in "(a:v {k: i}), (b:v {k: i + 1})", "(a:v), (b:v) WHERE b.k = i + 1 AND a.k = i":
        query = f"UNWIND %s AS i CREATE (:w) WITH i MATCH {lookups} CREATE (a)-[:e]->(b)"
        plan = "".join(db.column("EXPLAIN " + query, [[*range(2000)]]))
        assert "Nested Loop" not in plan


WRITING = "WITH u AS (MATCH (a:v) SET a.x = 1 RETURN a.k) "


@pytest.mark.cypher
@pytest.mark.parametrize(
    "rest",
    [
        "TABLE u",
        "SELECT count(*) FROM u",
        'SELECT k FROM u "Other" GROUP BY k',
        "INSERT INTO t SELECT k FROM u AS v ORDER BY k",
        "INSERT INTO t TABLE u ON CONFLICT DO NOTHING RETURNING k",
    ],
)
def test_sql_may_read_all_of_a_write(db, rest):
    db.conn.execute(GRAPH + "; CREATE TABLE t (k jsonb)")
    db.run(WRITING + rest)
    assert db.value("MATCH (a) RETURN count(a.x)") == 3


@pytest.mark.parametrize(
    "query",
    [
        WRITING + "SELECT * FROM u LIMIT 1",
        WRITING + "SELECT * FROM u WHERE false",
        WRITING + "SELECT * FROM u, t",
        WRITING + "SELECT * FROM t JOIN u USING (k)",
        WRITING + "SELECT * FROM t",
        WRITING + "SELECT * FROM u.t",
        WRITING + "SELECT * FROM u(1)",
        WRITING + "DELETE FROM u",
        WRITING + "SELECT DISTINCT ON (k) k FROM u",
        WRITING + "INSERT INTO t TABLE u ON CONFLICT (k) DO UPDATE SET k = '1' WHERE false",
        WRITING + "SELECT conflict FROM u LIMIT 1",
        WRITING + "SELECT * FROM u conflict LIMIT 1",
        WRITING + "SELECT * FROM u ORDER BY conflict LIMIT 1",
        WRITING,
        "WITH ) AS (CREATE (a) RETURN a) SELECT 1",
        WRITING + ", w AS (SELECT 1) SELECT * FROM u",
        f"SELECT * FROM ({WRITING} SELECT * FROM u) s LIMIT 0",
    ],
)
def test_sql_that_may_leave_a_write_unread_is_refused(query):
    with pytest.raises(UnsafeStatement, match="read all of it"):
        bind(analyse(query, False), None, None)
