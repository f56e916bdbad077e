"""What SET, MERGE and DELETE store, and what they pass on."""

import random

import psycopg
import pytest

import agensgraph_pool
from tests.query.client import GRAPH, analyse, assert_refused, dialect, outcome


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


@pytest.mark.cypher
@pytest.mark.parametrize("variable", ["a", "r"])
def test_many_items_of_a_set_store_what_they_store_one_by_one(db, variable):
    values = ["1", "'it''s\\n'", "NULL", "b.absent", "b.name", "[1, NULL]", "{a: NULL, b: {c: 1}}"]
    values += [
        "b.k::int8",
        "b.name::text",
        "id(b)",
        "true",
        "b",
        "[V.n, 1]",
        "V.k0",
        "toUpper(b.name)",
    ]
    keys = ["k0", "k1", "k2", "n", "name", '"Key\'s"', "'a key'"]
    db.conn.execute(GRAPH)
    rng, match = random.Random(variable), "MATCH (a:v)-[r:e]->(b) SET "

    def one_by_one(items):
        for item in items:
            result = db.bare(match + item)
        return result

    for _ in range(40):
        items = [f"V.{rng.choice(keys)} = {rng.choice(values)}" for _ in range(5)]
        items = [item.replace("V.", variable + ".") for item in items]
        assert (right := outcome(db, one_by_one, items)), items
        assert outcome(db, db.run, match + ", ".join(items)) == right, items


@pytest.mark.cypher
def test_a_set_may_have_any_number_of_independent_items(db):
    db.run("CREATE (:v {k0: 5, k1: 5})")
    items = ", ".join(f"a.k{n} = coalesce(a.k{n}, 0) + %s" for n in range(120))
    stored = db.value(f"MATCH (a:v) SET {items} RETURN properties(a)", [1] * 120)
    assert stored == {f"k{n}": 6 if n < 2 else 1 for n in range(120)}


@pytest.mark.parametrize(
    ("item", "most"),
    [
        ("SET a.k = a.k + 1", 7),
        ("SET r.k = r.k + 1", 5),
        ("SET a.k = toLower(a.k)", 5),
        ("SET a.m#.k = 1", 3),
        ("REMOVE a.k#", 10),
    ],
)
def test_other_items_are_refused_before_they_take_a_gigabyte(item, most):
    def query(count):
        return "MATCH (a)-[r]->() " + " ".join(item.replace("#", str(n)) for n in range(count))

    assert_refused(query(most + 1), "Write them as one")
    assert analyse(query(most), False).checks is None


def test_the_maps_that_a_nested_key_needs_count_as_items():
    assert_refused("MATCH (a) SET a" + ".k" * 12 + " = 1", "Write them as one")


@pytest.mark.cypher
def test_a_repeated_row_passes_a_delete_under_any_plan(db):
    db.conn.execute(
        f"{GRAPH}; CREATE PROPERTY INDEX ON v (k); SET enable_seqscan = off; SET jit = off"
    )
    db.conn.execute("SET enable_hashjoin = off; SET enable_mergejoin = off")
    deleted = db.column("UNWIND [4, 4, 1] AS i MATCH (v:v {k: i}) DETACH DELETE v RETURN i")
    assert deleted == [4, 4, 1]


@pytest.mark.cypher
def test_a_hub_is_deleted_once_and_not_for_each_of_its_edges(db):
    db.run("CREATE (h:hub) WITH h UNWIND range(1, 50) AS i CREATE (:v)-[:e]->(h)")
    plan = db.column("EXPLAIN ANALYZE MATCH (:v)-[:e]->(h:hub) DETACH DELETE h")
    assert "rows=1 loops=1" in next(line for line in plan if "Sort  (" in line)
    assert db.value("MATCH (n) RETURN count(n)") == 50
