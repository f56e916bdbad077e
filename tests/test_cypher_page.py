"""The tables of docs/cypher.md. Its examples run in test_docs.py."""

import psycopg
import pytest

from agensgraph_pool import ConnectionPool

pytestmark = pytest.mark.cypher


@pytest.fixture(scope="module")
def run(server):
    dsn = server.create_database("moviekb")
    with ConnectionPool(dsn, graph="moviekb", min_size=1) as pool:
        pool.execute_query("CREATE VLABEL movie; CREATE VLABEL short INHERITS (movie)")
        pool.execute_query(
            "CREATE (a:person {name: 'Ada'})-[:acted_in]->(:movie {name: 'Tide'})"
            "<-[:directed]-(:person {name: 'Ines'}), (a)-[:knows]->(a), (:short %s)",
            [{"releaseYear": 2011}],
        )
        yield lambda query: [value for (value,) in pool.execute_query(query).records]
    server.drop_database(dsn)


@pytest.mark.parametrize(
    ("query", "neo4j", "ours", "answer"),
    [
        ("MATCH (a){}(b:movie) RETURN count(*)", "-->", "-[]->", [2]),
        (
            "MATCH (){} RETURN count(*)",
            "-[:acted_in|directed]->()",
            "-[r]->() WHERE type(r) IN ['acted_in', 'directed']",
            [2],
        ),
        (
            "MATCH (a:person), (b {{name: 'Tide'}}) WHERE NOT {} RETURN a.name",
            "(a)-[:acted_in]->(b)",
            "exists((a)-[:acted_in]->(b))",
            ["Ines"],
        ),
        ("MATCH {} RETURN count(*)", "(n) WHERE n:movie", "(n:movie)", [2]),
        ("MATCH (n) WHERE {} RETURN count(*)", "n:movie", "label(n) = 'movie'", [1]),
        ("{}\nRETURN 1", "// comment", "/* comment */", [1]),
        ("RETURN {}", '"text"', "'text'", ["text"]),
        (
            "UNWIND [{{name: 'a', year: 2}}, {{name: 'b', year: 1}}] AS n {}",
            "RETURN n.name ORDER BY n.year",
            "WITH n ORDER BY n.year RETURN n.name",
            ["b", "a"],
        ),
        ("UNWIND ['12'] AS s RETURN {}", "toInteger(s)", "s::text::int8", [12]),
    ],
)
def test_neo4js_form_fails_and_ours_works(run, query, neo4j, ours, answer):
    with pytest.raises(psycopg.Error):
        run(query.format(neo4j))
    assert run(query.format(ours)) == answer


@pytest.mark.parametrize(
    ("query", "answer"),
    [
        ("MATCH (n:short) RETURN n.releaseYear", [None]),
        ('MATCH (n:Short) RETURN n."releaseYear"', [2011]),
        ("UNWIND [{}, [1], true, 1, '9'] AS x RETURN x ORDER BY x", ["9", 1, True, [1], {}]),
        ("UNWIND [1, '9'] AS x WITH x WHERE x < 5 RETURN x", [1, "9"]),
        ("UNWIND [1, '9'] AS x WITH x WHERE jsonb_typeof(x) = 'number' AND x < 5 RETURN x", [1]),
        ("RETURN any(x IN [null] WHERE x > 5)", [False]),
        ("RETURN none(x IN [null] WHERE x > 5)", [True]),
        ("RETURN none(x IN [null] WHERE x IS NULL OR x > 5)", [False]),
        ("MATCH (a)-[r:knows]-(b) RETURN b.name", ["Ada", "Ada"]),
        ("MATCH (a)-[r:knows]->(b) RETURN b.name", ["Ada"]),
        ("MATCH (a)-[r:knows]-(b) RETURN DISTINCT b.name", ["Ada"]),
        ("RETURN range(1, 0)", [[1, 0]]),
        ("RETURN range(1, 0, 1)", [[]]),
    ],
)
def test_an_answer_is_as_the_page_says(run, query, answer):
    assert run(query) == answer
