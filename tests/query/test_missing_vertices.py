"""An edge to a variable that may be NULL or deleted."""

import pytest

from agensgraph_pool._query import bind
from agensgraph_pool.errors import UnsafeStatement
from tests.query.client import GRAPH, analyse, assert_refused

MAYBE = "MATCH (a:v) OPTIONAL MATCH (a)-[r:f]->(b) "


ABSENT = "MATCH (n:v) OPTIONAL MATCH (n)-[:e]->(m:missing) "


@pytest.mark.parametrize(
    "query",
    [
        ABSENT + "CREATE (n)-[:e]->(m)",
        ABSENT + "WHERE m.k = 1 MERGE p = (M)-[:e]->(n) RETURN p",
        ABSENT + "WITH DISTINCT m, n WHERE n.k = 1 CREATE (:w), (n)-[:e]->(m)",
        ABSENT + "WITH * UNWIND [1] AS x CREATE (n)-[:e]->(m)",
        "MATCH (n:v) DETACH DELETE n CREATE (n)-[:e]->(:w)",
    ],
)
def test_an_edge_to_a_vertex_that_may_be_missing_is_refused(query):
    with pytest.raises(UnsafeStatement, match="IS NOT NULL"):
        bind(analyse(query, False), None, None)


@pytest.mark.parametrize(
    ("query", "cause"),
    [
        (MAYBE + "WITH a, b AS c CREATE (a)-[:e]->(c)", "`c`"),
        (MAYBE + "WITH a, b WHERE b IS NULL CREATE (a)-[:e]->(b)", "`b`"),
        (MAYBE + "WITH a, b WHERE b.k = 1 OR a.k = 1 CREATE (a)-[:e]->(b)", "`b`"),
        (MAYBE + "WITH a, b MATCH (b) CREATE (a)-[:e]->(b)", "`b`"),
        (MAYBE + "WITH a, endNode(r) AS c CREATE (a)-[:e]->(c)", "`c`"),
        (MAYBE + "WITH array_agg(b) AS l UNWIND l AS c CREATE (:w)-[:e]->(c)", "`c`"),
        (MAYBE + "WITH a, CASE WHEN a.k = 1 THEN a END AS c CREATE (a)-[:e]->(c)", "`c`"),
        ("MATCH p = (a)-[]->() WITH a, nodes(p)[5] AS c CREATE (a)-[:e]->(c)", "`c`"),
        ("MATCH (a) WITH a, a AS c DETACH DELETE a CREATE (c)-[:e]->(:w)", "`c`"),
        ("MATCH p = (a)-[]->() DETACH DELETE p CREATE (a)-[:e]->(:w)", "`a`"),
    ],
)
def test_a_refusal_names_its_own_cause(query, cause):
    assert_refused(query, cause)


@pytest.mark.cypher
@pytest.mark.parametrize(
    ("query", "made"),
    [
        (MAYBE + "WITH a, r, b WHERE r IS NOT NULL MERGE (b)-[:k]->(a)", 1),
        (MAYBE + "WITH a, b AS c WHERE NOT c IS NULL AND a.k > 0 CREATE (c)-[:k]->(a)", 1),
        (MAYBE + "WITH a, b WHERE b.k = 3 OR id(b) = id(a) CREATE (b)-[:k]->(a)", 1),
        (MAYBE + "WITH a, b MATCH (b)<-[]-() CREATE (b)-[:k]->(a)", 1),
        (MAYBE + "OPTIONAL MATCH (b)<-[s]-() WITH * WHERE s IS NOT NULL CREATE (b)-[:k]->(a)", 1),
        ("MATCH p = (:w)<-[]-() UNWIND nodes(p) AS n CREATE (n)-[:k]->(:w)", 2),
        ("MATCH p = (a:w)<-[]-() WITH a, last(nodes(p)) AS n CREATE (n)-[:k]->(a)", 1),
        ("MATCH (a)-[r:f]->(b) DELETE r CREATE (b)-[:k]->(a)", 1),
    ],
)
def test_an_edge_between_vertices_known_to_exist_is_made(db, query, made):
    db.conn.execute(GRAPH + "; CREATE ELABEL k")
    db.run(query)
    assert db.value("MATCH (a)-[r:k]->(b) WHERE id(a) <> id(b) RETURN count(r)") == made


@pytest.mark.cypher
@pytest.mark.parametrize(
    ("clauses", "made"),
    [
        ("CREATE (n)-[:f {k: m.k}]->(:w)", 1),
        ("WITH n, m WHERE m IS NOT NULL CREATE (n)-[:f]->(m)", 0),
        ("WITH n, coalesce(m, n) AS m CREATE (n)-[:f]->(m)", 1),
        ("WITH n, count(m) AS found CREATE (n)-[:f]->(m:w)", 1),
        ("DETACH DELETE m CREATE (n)-[:f]->(:w)", 1),
    ],
)
def test_an_edge_between_vertices_that_exist_is_let_through(db, clauses, made):
    db.conn.execute("CREATE VLABEL missing; CREATE ELABEL e; CREATE ELABEL f; CREATE (:v)")
    db.run(ABSENT + clauses)
    assert db.value("MATCH ()-[r:f]->() RETURN count(r)") == made
