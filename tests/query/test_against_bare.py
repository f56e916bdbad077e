"""Where the bare server is right, a guarded statement gives the same rows, in the same order, and
stores the same. Where it is wrong, the right answer is worked out here. Both also when rows spill.
"""

# ruff: noqa: E501 (a statement reads best on one line)

import pytest

from tests.query.client import GRAPH, PAD, SPILL, outcome

pytestmark = pytest.mark.cypher

EVENTS = f"""
    UNWIND range(1, 100)::jsonb AS i
    CREATE (:ev {{ts: i, key: i % 7, name: 'Ev' + toString(i), pad: '{PAD[:3000]}'}});
    CREATE VLABEL state; CREATE VLABEL log; CREATE ELABEL saw; ANALYZE
"""
SORTED = "MATCH (e:ev) WITH e ORDER BY e.ts DESC "


@pytest.fixture(params=["", SPILL], ids=["in memory", "spilling"])
def db(db, request):
    db.conn.execute(f"{GRAPH}; {EVENTS}; SET jit = off; {request.param}")
    return db


def test_these_rows_do_spill(db):
    spills = db.value("SHOW work_mem") == "64kB"
    for label in "v", "ev":
        plan = db.column(f"EXPLAIN ANALYZE MATCH (n:{label}) WITH * ORDER BY n.k RETURN n")
        assert ("Disk" in "".join(plan)) == spills


def test_the_guards_change_nothing_that_was_right(db):
    for query in [
        SORTED + "MERGE (:state {id: 1}) RETURN e.ts",
        SORTED + "MERGE (s:state {id: e.key}) ON CREATE SET s.t = e.ts ON MATCH SET s.t = e.ts",
        SORTED + "MERGE (s:state {id: e.ts}) SET s.a = e.name, s.b = s.a, s += {c: 1} RETURN s.b",
        SORTED + "SET e.x = 1 WITH e.ts AS t MATCH (o:ev {ts: t}) RETURN o.key, t ORDER BY t",
        SORTED + "SET e.seen = true RETURN e.ts SKIP 3 LIMIT 3",
        SORTED + "WITH e, e.ts AS ts DETACH DELETE e RETURN ts",
        SORTED + "RETURN collect(e.ts)",
        "MATCH (a:v)-[r]->(b) MERGE (s:state {id: a.k}) SET s.far = b.k, s.n = r.n RETURN s.far",
        "MATCH (a:v)-[]->(b) MERGE (a)-[r:saw]->(b) SET r.k = b.k, b.seen = a.k RETURN b.seen",
        "CREATE (:log) WITH 1 AS x MATCH (a:v) MATCH (b:w) WHERE a.k = 1 AND b.k > a.k RETURN b.k",
        "CREATE (:log) WITH 1 AS x MATCH (a:v) WITH a WHERE a.k = 4 RETURN a.n",
        "CREATE (:log) WITH 1 AS x MATCH (a:v) WITH a ORDER BY a.k LIMIT 1 WHERE a.k = 4 RETURN a",
        "MATCH (e:ev) WHERE toLower(e.name) = 'ev7' OR abs(e.ts) < 3 RETURN e.ts",
        "MATCH (e:ev) WHERE NOT toUpper(trim(e.name)) > 'EV2' RETURN e.ts, length(e.name)",
        "MATCH (e:ev) WHERE toLower(e.absent) = 'x' OR e.ts = 1 RETURN toLower(e.absent)",
        "MATCH (e:ev) RETURN e, e.key AS key ORDER BY e.key, e.ts DESC LIMIT 3",
        "UNWIND [{x: {x: 2}}, {x: {x: 1}}] AS a RETURN a.x AS a ORDER BY a.x",
        "MATCH (w:w) SET w.a = {x: 1}, w.a.y = 2, w.b.c = NULL, w.d.e = w.absent",
        "RETURN range(0, length([1, 2]) - 1), range(3, 1), range(1, 0)",
        "CREATE (), ()",
    ]:
        assert (right := outcome(db, db.bare, query)), query
        assert outcome(db, db.run, query) == right, query


def test_the_last_row_for_a_key_wins(db):
    rows = [{"a": n % 10 + 1, "ts": n, "pad": PAD[:12_000]} for n in range(1000)]
    head = "UNWIND %s AS r MATCH (e:ev {ts: r.a}) MERGE (s:state {id: r.a}) "
    for update in "ON CREATE SET s.last = r.ts ON MATCH SET s.last = r.ts", "SET s.last = r.ts":
        with db.conn.transaction(force_rollback=True):
            db.run(head + update, [rows])
            assert sorted(db.column("MATCH (s:state) RETURN s.last")) == [*range(990, 1000)]


def test_a_set_after_several_merges_takes_every_row(db):
    merges = "UNWIND %s AS r MERGE (a:state {id: r[0]}) MERGE (b:state {id: r[1]}) "
    db.run(merges + "SET a.n = coalesce(a.n, 0) + 1 SET b.last = r[0]", [[[1, 2], [2, 3], [1, 3]]])
    found = db.run("MATCH (s:state) RETURN s.id, s.n, s.last ORDER BY s.id")
    assert found.records == [(1, 2, None), (2, 1, 1), (3, None, 1)]


def test_every_row_of_a_merge_counts(db):
    rows = [{"id": 1, "a": 1}, {"id": 2}, {"id": 1, "b": 2}, {"id": 1, "a": 3}]
    merge = "UNWIND %s AS r MERGE (n:state {id: r.id}) SET n += r SET n.n = coalesce(n.n, 0) + 1"
    db.run(merge, [rows])
    db.run(merge + " RETURN n LIMIT 1", [rows])
    assert db.column("MATCH (n:state) RETURN properties(n), n.id ORDER BY n.id") == [
        {"id": 1, "a": 3, "b": 2, "n": 6},
        {"id": 2, "n": 2},
    ]


@pytest.mark.parametrize(
    ("query", "rows"),
    [
        (SORTED + "MERGE (:state {id: 1}) RETURN e.ts SKIP 3 LIMIT 3", [(97,), (96,), (95,)]),
        (SORTED + "SET e.x = 1 WITH e MATCH (w:w) RETURN e.ts SKIP 3 LIMIT 2", [(97,), (96,)]),
        (SORTED + "CREATE (:log) WITH e MATCH (w:w) RETURN e.ts", [(n,) for n in range(100, 0, -1)]),
        ("MATCH (e:ev) RETURN max(e.ts), min(e.name), max(e.absent)", [(100, "Ev1", None)]),
        ("MATCH (e:ev) WHERE e.key = 9 RETURN min(e.ts)", [(None,)]),
        ("MATCH (e:ev {key: 1}) WITH max(e.ts) AS m MATCH (w:w) SET w.m = m RETURN w.m", [(99,)]),
        ("MATCH (n) RETURN max(n.name), min(n.name), max(n.tags), count(*)", [(7, "Ann", ["x", "y"], 104)]),
        ("MATCH (e:ev) RETURN e.key, max(e.ts) ORDER BY max(e.ts) LIMIT 1", [(3, 94)]),
        ("MATCH (v:v) RETURN v.name ORDER BY lower(v.name::text) DESC", [(None,), ("bo",), ("Ann",)]),
        ("MATCH (v:v) RETURN DISTINCT v.k > 1 ORDER BY v.k > 1", [(False,), (True,)]),
        ("MATCH (v:v) WITH v.n AS n ORDER BY v.n DESC RETURN collect(n)", [([9, 7, 5],)]),
        ("MATCH (n) RETURN label(n), count(*) ORDER BY count(*), label(n) LIMIT 1", [("w", 1)]),
        ("MATCH (w:w) SET w.a.b.c = 1, w.a.b.d = 2, w.a.e = 3 RETURN w.a", [({"b": {"c": 1, "d": 2}, "e": 3},)]),
        ("UNWIND ['k'] AS k MATCH (w:w) SET w.a[k] = 1, w['b'].c = 2 RETURN w.a, w.b", [({"k": 1}, {"c": 2})]),
        ("UNWIND [0] AS i MATCH (w:w) SET w.l = [{a: 1}], w.l[i].b = 2, w.m[0] = 1 RETURN w.l, w.m", [([{"a": 1, "b": 2}], None)]),
        ("MERGE (w:w) ON CREATE SET w.a.b = 1 ON MATCH SET w.a.b = 2 RETURN w.a", [({"b": 2},)]),
        ("UNWIND [1, 2] AS i MERGE (s:state) SET s.a.b = i RETURN s.a.b", [(2,), (2,)]),
        ("UNWIND [[], [5]] AS l UNWIND range(1, length(l)) AS i RETURN i", [(1,)]),
        ("MATCH (a:v {k: 2}) DETACH DELETE a RETURN a.name, label(a), a", [("bo", "v", None)]),
        ("MATCH (a)-[r:f]->(b) DETACH DELETE a RETURN r.n, b.k, count(r)", [(2, 3, 1)]),
        ("MATCH ()-[r:f]->() DELETE r CREATE (l:log {n: r.n}) RETURN l.n, type(r)", [(2, "f")]),
        ("MATCH (a:v) DETACH DELETE a RETURN a.k, count(a) ORDER BY a.k DESC LIMIT 1", [(4, 1)]),
        ("MATCH (a:v {k: 1}) DETACH DELETE a RETURN toLower(a.name), a.tags[0]", [("ann", "x")]),
        ("MATCH (n) WHERE toLower(n.name) = 'ann' OR abs(n.name) = 7 RETURN n.k", [(1,), (3,)]),
        ("MATCH (v:v) WITH array_agg(v) AS l RETURN [x IN l | x.k]", [([1, 2, 4],)]),
        ("MATCH (w:w) WITH collect(w) AS l RETURN l[0].properties.k", [(3,)]),
    ],
)  # fmt: skip
def test_the_right_answer(db, query, rows):
    result = db.run(query)
    assert result.records == rows
    assert not any(key.startswith("_") or key == "case" for key in result.keys)
