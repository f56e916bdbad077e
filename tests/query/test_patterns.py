"""Arrows, bound variables, variable-length edges and searches."""

import random
import re

import pytest

from agensgraph_pool._query import bind
from agensgraph_pool.errors import ParameterError, UnsafeStatement
from tests.query.client import GRAPH, assert_refused, prepared, refuse_everywhere


@pytest.mark.cypher
@pytest.mark.parametrize(
    ("query", "params", "rows"),
    [
        (
            "MATCH (v)-[*1..2]->() WITH v.k AS k, 0 AS z WITH *, max(z) AS m RETURN count(*)",
            None,
            [(2,)],
        ),
        ("MATCH (v:v)-[*1..2]->() WITH DISTINCT * RETURN count(*)", None, [(2,)]),
        ("MATCH (v:v) WHERE exists((v)-[*2..2]->(:w)) RETURN v.k", None, [(1,)]),
        (
            "MATCH (a:v), (b:w) OPTIONAL MATCH (p, x) = dijkstra((a)-[r]->(b), r.n) WHERE x > 1 "
            "WITH a, x AS y WHERE y > 2 RETURN a.k",
            None,
            [(1,)],
        ),
        (
            "MATCH (a:v {k: 1}), (b:w), p = dijkstra((a)-[r]->(b), r.n) SET b.n = 0 RETURN b.n",
            None,
            [(0,)],
        ),
        (
            "MATCH (a:v), (b:w), (p, x) = dijkstra((a)-[r]->(b), r.n) WITH * WHERE x = 3 RETURN x",
            None,
            [(3,)],
        ),
        ("MATCH (a:v {k: 1}) OPTIONAL MATCH (a {n: 5})-[]->(b) RETURN b.k", None, [(2,)]),
        ("MATCH (v:v) -- (see above)\n--> all of them\nRETURN count(v) --(c)", None, [(3,)]),
        ("MATCH (v:v) -- (v) is any vertex\nRETURN count(v)", None, [(3,)]),
    ],
)
def test_a_rewrite_keeps_the_meaning(db, query, params, rows):
    db.conn.execute(GRAPH)
    assert db.run(query, params).records == rows


@pytest.mark.parametrize(
    ("query", "cause"),
    [
        ("MATCH (a)\n  <--(b)\nDELETE a", "begin a comment"),
        ("MATCH (a) -- (b:q)\nDELETE a", "begin a comment"),
        ("MATCH (a) --> (b) WHERE b.k = 1\nDELETE a", "begin a comment"),
        ("MATCH (a) WHERE (a)--(:q)\nDELETE a", "begin a comment"),
        ("MATCH (a) WHERE exists((a)-->(:q))\nDELETE a", "begin a comment"),
        ("MATCH ()-[r*-1]->() RETURN r", "bounds of a variable-length edge"),
        ("CREATE (c:w) WITH c MATCH (c {k: 1}) RETURN c", "Test them with WHERE"),
        ("CREATE (c:w) RETURN exists((c:w)-[]->())", "give a label"),
        ("MATCH ()-[s:e]->() WITH s AS r MATCH ()-[r:e]->() RETURN r", "give a label"),
        ("MATCH (a) WHERE exists((a {k: 1})-[]-()) RETURN a", "Test them with WHERE"),
        ("MATCH (a) SET a.x = 1 WITH a MATCH (a {k: 1})-[*]->() RETURN a", "Test them with WHERE"),
    ],
)
def test_a_refusal_names_its_own_cause(query, cause):
    assert_refused(query, cause)


@pytest.mark.parametrize("bounds", ["*%s", "*1..%s", "* .. /* up to */ %s", "*%s..3"])
def test_a_parameter_is_never_a_paths_bound(bounds):
    refuse_everywhere(f"MATCH (a)<-[r:e{bounds}]-(b) RETURN b", 2)


@pytest.mark.parametrize(
    "query",
    [
        "MATCH ()-[r:e*1..2 = coalesce(%s, NULL)]->() RETURN r",
        "UNWIND %s AS z MATCH ()-[r:e*1..2 {k: z}]->() RETURN r",
    ],
)
def test_forms_that_no_value_makes_safe_are_refused(query):
    refuse_everywhere(query, {"a": 1}, UnsafeStatement)


def test_none_cannot_filter_a_variable_length_edge():
    with pytest.raises(ParameterError, match="match every edge"):
        bind(prepared("MATCH ()-[r*1..2 {n: %s}]->() RETURN r", [None]), [None], None)


@pytest.mark.cypher
def test_types_with_a_common_parent_can_be_followed_together(db):
    db.conn.execute(GRAPH + "; CREATE ELABEL p; ALTER ELABEL e INHERIT p; ALTER ELABEL f INHERIT p")
    assert sorted(db.column("MATCH (:v {k: 1})-[:p*]->(b) RETURN b.k")) == [2, 3]


def trails(edges, start, arrow, most):
    """The far end and the length of each path that uses no edge twice."""
    yield start, 0
    for place, (a, b) in enumerate(edges if most else []):
        ends = {"->": [(a, b)], "<-": [(b, a)], "-": [(a, b), (b, a)]}[arrow]
        for far in (far for near, far in ends if near == start):
            rest = edges[:place] + edges[place + 1 :]
            yield from ((end, n + 1) for end, n in trails(rest, far, arrow, most - 1))


@pytest.mark.cypher
@pytest.mark.parametrize("bounds", ["*", "*0..1", "*1..2", "*..3", "*1", "*2..3"])
def test_exists_finds_the_paths_that_there_are(db, bounds):
    rng = random.Random(bounds)
    edges = [(rng.randrange(6), rng.randrange(6)) for _ in range(6)]
    db.conn.execute(f"{GRAPH}; CREATE VLABEL log; CREATE ELABEL saw; ANALYZE; SET jit = off")
    db.run("UNWIND range(0, 6) AS k CREATE (:log {k: k})")
    db.run(
        "UNWIND %s AS e MATCH (a:log {k: e[0]}), (b:log {k: e[1]}) CREATE (a)-[:saw]->(b)", [edges]
    )
    least, dots, most = re.fullmatch(r"\*(\d?)(\.\.)?(\d?)", bounds).groups()
    least, most = int(least or 1), int((most if dots else least) or 9)
    for arrow, back, shape in ("->", "<-", "-%s->"), ("<-", "->", "<-%s-"), ("-", "-", "-%s-"):
        edge = shape % f"[:saw{bounds}]"
        ahead, behind = (
            [{end for end, n in trails(edges, k, way, most) if n >= least} for k in range(7)]
            for way in (arrow, back)
        )
        for pattern, is_there in {
            f"(a){edge}(b)": lambda a, b: b in ahead[a],  # noqa: B023
            f"(a:log){edge}()": lambda a, b: bool(ahead[a]),  # noqa: B023
            f"(a){edge}(:log {{k: b.k}})": lambda a, b: b in ahead[a],  # noqa: B023
            f"(:log {{k: 2}}){edge}(a)": lambda a, b: 2 in behind[a],  # noqa: B023
            f"(a){edge}(a)": lambda a, b: a in ahead[a],  # noqa: B023
            f"(a){edge.replace('saw', 'absent')}(:w)": lambda a, b: False,
        }.items():
            found = db.run(f"MATCH (a:log), (b:log) RETURN a.k, b.k, exists({pattern})")
            assert found.keys[2] == "exists"
            assert [is_there(a, b) for a, b, _ in found.records] == [r[2] for r in found.records], (
                pattern
            )
