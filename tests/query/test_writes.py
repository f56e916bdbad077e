"""What SET, MERGE and DELETE store, and what they pass on."""

import psycopg
import pytest

import agensgraph_pool
from tests.query.client import GRAPH, assert_refused, dialect


@pytest.mark.cypher
@pytest.mark.parametrize(
    ("query", "params", "rows"),
    [
        ("MATCH (a:v)-[]->(b) DETACH DELETE a DELETE b RETURN count(*)", None, [(2,)]),
        ("MATCH (a)-[r:f]->() DETACH DELETE a RETURN *", None, [(None, None)]),
        ("MATCH (a {k: 2})-[]-(b) SET a.x = 1 WITH a, count(b) AS n RETURN n", None, [(2,)]),
        ("MATCH ()-[r]->() DELETE r RETURN count(DISTINCT r)", None, [(2,)]),
        (
            "MATCH (v) WITH v, v.k AS k ORDER BY k DESC DETACH DELETE v RETURN collect(k)",
            None,
            [([4, 3, 2, 1],)],
        ),
    ],
)
def test_a_rewrite_keeps_the_meaning(db, query, params, rows):
    db.conn.execute(GRAPH)
    assert db.run(query, params).records == rows


@pytest.mark.parametrize(
    ("query", "cause"),
    [
        ("CREATE (a) WITH a LOAD FROM t AS r RETURN r", "Put the LOAD first"),
        ("MATCH (a) SET a.k = 1 RETURN a.k UNION MATCH (a) RETURN a.k", "one by one"),
        ("MATCH (a) DELETE a WITH a RETURN a.k", "Compute what is needed"),
        ("MATCH (a) SET a.k = 1" + " SET a.k = 1" * 9, "Write them as one"),
        ("MATCH (a) REMOVE a.k" + ", a.k" * 12, "Write them as one"),
    ],
)
def test_a_refusal_names_its_own_cause(query, cause):
    assert_refused(query, cause)


@pytest.mark.cypher
def test_merge_does_not_follow_the_edges_that_it_makes(db):
    db.conn.execute(GRAPH + "; ANALYZE")
    db.run("MATCH (a)-[*1..2]->(c) MERGE (c)-[:e]->(a)")
    assert db.value("MATCH ()-[r]->() RETURN count(r)") == 5


@pytest.mark.cypher
def test_a_graph_is_made_once_if_it_does_not_exist(db):
    for _ in range(2):
        db.run('CREATE GRAPH IF NOT EXISTS "it\'s \\ $$" -- new')
    assert "it's \\ $$" in db.column("SELECT graphname FROM ag_graph")


@pytest.mark.cypher
def test_a_write_passes_in_a_read_only_transaction_but_not_through_the_pool(db, dsn, graph):
    db.conn.execute(GRAPH)
    query = "MATCH (n) DETACH DELETE n"
    with agensgraph_pool.ConnectionPool(dsn, graph=graph, min_size=1) as pool:
        with pytest.raises(psycopg.errors.ReadOnlySqlTransaction), pool.connection() as conn:
            conn.read_only = True
            with conn.transaction():
                conn.execute_query(query)
    assert db.value("MATCH (n) RETURN count(n)") == 4
    if not dialect(db.version).analyse(query, False).refused_read_only:
        pytest.skip(f"AgensGraph {db.version} lacks this fault")
    db.conn.read_only = True
    with db.conn.transaction():
        db.bare(query)
    assert db.value("MATCH (n) RETURN count(n)") == 0


@pytest.mark.cypher
def test_the_documented_forms_for_unguarded_faults(run):
    pair = "MATCH (a:v {k: 1}), (b:v {k: 2}) "
    run(pair + "WITH a, b, a.n AS an, b.n AS bn SET a.n = bn, b.n = an")
    run(pair + "SET a.address = coalesce(a.address, {}) || {zip: '1'}")
    assert run(pair + "RETURN a.n, b.n, a.address").one() == (9, 5, {"zip": "1"})
    assert run(pair + "SET a += {n: %s} RETURN a.n", [None]).scalar() == 9
    assert run(pair + "SET a += %s RETURN a.n", [{"n": None}]).scalar() is None
