"""Statements whose meaning the bare server changes once they are prepared."""

import psycopg
import pytest

import agensgraph_pool
from tests.query.client import GRAPH


@pytest.mark.cypher
@pytest.mark.parametrize(
    "query",
    [
        "MATCH (n:w) SET n += {seen: 1} RETURN properties(n)",
        "MATCH (n:w) SET n.a = 1, n+={b: 2}, n += {c: 3} RETURN properties(n)",
        "MATCH (n:w) CREATE (m {x: 1}) SET (n) += m RETURN properties(n)",
        "UNWIND [{b: 2}] AS row MERGE (n:v {k: 1}) ON MATCH SET n += row RETURN properties(n)",
        "CREATE ()-[r:e {a: 1}]->() SET r += {b: 2} RETURN properties(r)",
        "MATCH (a:v {k: 1}), (b:w), p = dijkstra((a)-[r:e]->(b), 1) RETURN length(p)",
    ],
)
def test_a_prepared_statement_keeps_its_meaning_when_analysed_again(db, dsn, graph, query):
    def before_and_after(conn):
        for invalidation in "SELECT 1", "CREATE SCHEMA passing; DROP SCHEMA passing":
            db.conn.execute(invalidation)
            with conn.transaction():
                conn.execute("SAVEPOINT before", prepare=False)
                try:
                    yield conn.execute(query, prepare=True).fetchall()
                except psycopg.InternalError as error:
                    yield str(error)
                # psycopg would drop its prepared statements at a rollback that it knew of.
                if conn is bare:
                    conn.pgconn.exec_(b"ROLLBACK TO before")
                else:
                    conn.execute("ROLLBACK TO before")

    db.conn.execute(GRAPH)
    with psycopg.connect(dsn, options=f"-c graph_path={graph}", autocommit=True) as bare:
        right, again = before_and_after(bare)
        with agensgraph_pool.ConnectionPool(dsn, graph=graph, min_size=1) as pool:
            with pool.connection() as conn:
                assert list(before_and_after(conn)) == [right, right]
    if again == right:
        assert not db.version.startswith("2.15.")
        pytest.skip(f"AgensGraph {db.version} lacks this fault")


@pytest.mark.cypher
@pytest.mark.parametrize("call", ["datetime('UTC')", "localdatetime('UTC')", "get_time()"])
def test_the_clock_goes_on_in_a_statement_that_is_run_often(dsn, graph, call):
    with agensgraph_pool.ConnectionPool(dsn, graph=graph, min_size=1, max_size=1) as pool:
        times = [
            pool.execute_query(f"CREATE (n:v {{t: {call}}}) RETURN n.t").scalar() for _ in range(15)
        ]
    assert len(set(times)) == 15
