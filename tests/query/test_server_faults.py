"""Each rule of the table: the fault on the bare server, and what the pool makes of it."""

import psycopg
import pytest
from psycopg.adapt import Dumper
from psycopg.types.json import Jsonb

import agensgraph_pool
from agensgraph_pool._query import bind, fault_probes
from agensgraph_pool.errors import ParameterError, UnsafeStatement
from tests.query.client import GRAPH, analyse, dialect, prepared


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
def test_probes_need_no_graph_and_no_privilege(dsn):
    with psycopg.connect(dsn) as conn:
        conn.execute("CREATE ROLE nobody_at_all; SET LOCAL ROLE nobody_at_all; RESET graph_path")
        probes = fault_probes(conn.info.parameter_status("agversion"))
        assert {type(conn.execute(probe).fetchone()[0]) for probe in probes.values()} == {bool}
        conn.rollback()


def test_a_fault_that_a_probe_found_absent_has_no_rule():
    query = "MATCH (n) RETURN max(n.k), range(1, 1), reverse(n.list)"
    assert dialect(absent=fault_probes("2.15.0")).analyse(query, False).text == query.encode()
    assert fault_probes(None) == {}
    assert "max-min" not in fault_probes("2.18.6.0")


@pytest.mark.cypher
@pytest.mark.parametrize(
    ("query", "params", "rows"),
    [
        ("RETURN toLower(%s), toLower(%s)", ["A\\tB", None], [("a\\tb", None)]),
        ("RETURN [x IN ['A', NULL] | toLower(x)]", None, [(["a", None],)]),
        (
            "MATCH (v {k: 1}) RETURN left(v.name, 2), replace(v.name, 'n', '\\t')",
            None,
            [("An", "A\t\t")],
        ),
        ("MATCH (v {k: 2}) RETURN right(toUpper(v.name), v.k - 1)", None, [("O",)]),
        ("UNWIND [-2.5, NULL] AS x RETURN abs(x)", None, [(2.5,), (None,)]),
        ("RETURN [x IN [1, 2] | CASE WHEN x = 1 THEN 5 ELSE x END]", None, [([5, 2],)]),
        ("RETURN range(%s, %s), range(3, 1), range(1, NULL)", [4, 4], [([4], [3, 2, 1], None)]),
        ("UNWIND range(0, 10, %s) AS i RETURN collect(i)", [5], [([0, 5, 10],)]),
        ("RETURN toFloatList(%s)", [["1" * 200, "1.5"]], [([None, 1.5],)]),
        ("RETURN head(string_to_array('', 'x'))", None, [(None,)]),
        ("MATCH (:v {k: 1})-[r*1..2]->() RETURN last(r[1..]).n ORDER BY n", None, [(2,), (None,)]),
        ("UNWIND %s AS x RETURN max(x), min(x)", [[5, 9, None, 1, 7]], [(9, 1)]),
        ("MATCH (n) RETURN label(n), min(n.n) ORDER BY min DESC", None, [("v", 5), ("w", 1)]),
        ("MATCH (n:v) WITH max(n.n) AS m WHERE m > 8 RETURN *", None, [(9,)]),
        ("MATCH (n {k: 0}) RETURN max(n.n), count(*)", None, [(None, 0)]),
        (
            "MATCH (v)-[*1..2]->() WITH v.k AS k, 0 AS z WITH *, max(z) AS m RETURN count(*)",
            None,
            [(2,)],
        ),
        ("MATCH (v:v)-[*1..2]->() WITH DISTINCT * RETURN count(*)", None, [(2,)]),
        ("MATCH (v:v) WHERE exists((v)-[*2..2]->(:w)) RETURN v.k", None, [(1,)]),
        ("MATCH (a:v)-[]->(b) DETACH DELETE a DELETE b RETURN count(*)", None, [(2,)]),
        ("MATCH (a)-[r:f]->() DETACH DELETE a RETURN *", None, [(None, None)]),
        ("MATCH (a {k: 2})-[]-(b) SET a.x = 1 WITH a, count(b) AS n RETURN n", None, [(2,)]),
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
        ("MATCH ()-[r]->() DELETE r RETURN count(DISTINCT r)", None, [(2,)]),
        (
            "MATCH (v) WITH v, v.k AS k ORDER BY k DESC DETACH DELETE v RETURN collect(k)",
            None,
            [([4, 3, 2, 1],)],
        ),
        ("UNWIND %s AS x RETURN count(x), collect(x)", [["null", None]], [(1, ["null"])]),
        ("RETURN head([NULL]) IS NULL, [x IN [NULL] | coalesce(x, 1)]", None, [(True, [1])]),
        (
            "MATCH p = (:v)-[r*2..2]->() RETURN [n IN nodes(p)[1..%s] | n.k], r[%s].n, r[-9].n",
            [-1, -2],
            [([2], 1, None)],
        ),
        ("MATCH (v {k: 1}) RETURN length(v.tags), length(v.absent)", None, [(2, None)]),
        ("MATCH (v:v) WHERE v.k IN {k: [4]}.k RETURN v.k", None, [(4,)]),
        ("MATCH (a:v {k: 1}) OPTIONAL MATCH (a {n: 5})-[]->(b) RETURN b.k", None, [(2,)]),
        ("MATCH (v:v) -- (see above)\n--> all of them\nRETURN count(v) --(c)", None, [(3,)]),
        ("MATCH (v:v) -- (v) is any vertex\nRETURN count(v)", None, [(3,)]),
    ],
)
def test_a_rewrite_keeps_the_meaning(db, query, params, rows):
    db.conn.execute(GRAPH)
    assert db.run(query, params).records == rows


@pytest.mark.cypher
def test_merge_does_not_follow_the_edges_that_it_makes(db):
    db.conn.execute(GRAPH + "; ANALYZE")
    db.run("MATCH (a)-[*1..2]->(c) MERGE (c)-[:e]->(a)")
    assert db.value("MATCH ()-[r]->() RETURN count(r)") == 5


@pytest.mark.cypher
def test_the_extreme_of_a_column_keeps_its_own_order(db):
    db.run(
        "CREATE TABLE t AS SELECT x * interval '1 day' AS i, to_jsonb(x) AS j "
        "FROM unnest('{5,19,1}'::int[]) x"
    )
    assert db.run("LOAD FROM t AS r RETURN max(r.i), max(r.j)").records == [("19 days", 19)]


@pytest.mark.cypher
def test_types_with_a_common_parent_can_be_followed_together(db):
    db.conn.execute(GRAPH + "; CREATE ELABEL p; ALTER ELABEL e INHERIT p; ALTER ELABEL f INHERIT p")
    assert sorted(db.column("MATCH (:v {k: 1})-[:p*]->(b) RETURN b.k")) == [2, 3]


@pytest.mark.cypher
def test_a_graph_is_made_once_if_it_does_not_exist(db):
    for _ in range(2):
        db.run('CREATE GRAPH IF NOT EXISTS "it\'s \\ $$" -- new')
    assert "it's \\ $$" in db.column("SELECT graphname FROM ag_graph")


MAYBE = "MATCH (a:v) OPTIONAL MATCH (a)-[r:f]->(b) "


@pytest.mark.parametrize(
    ("query", "cause"),
    [
        ("MATCH (a)\n  <--(b)\nDELETE a", "begin a comment"),
        ("MATCH (a) -- (b:q)\nDELETE a", "begin a comment"),
        ("MATCH (a) --> (b) WHERE b.k = 1\nDELETE a", "begin a comment"),
        ("MATCH (a) WHERE (a)--(:q)\nDELETE a", "begin a comment"),
        ("MATCH (a) WHERE exists((a)-->(:q))\nDELETE a", "begin a comment"),
        ("MATCH ()-[r*-1]->() RETURN r", "bounds of a variable-length edge"),
        ("MATCH (n) SET n.a = 'hunter2' 'x'", "syntax error: a literal is unexpected"),
        ("MATCH (n) FOREACH (x IN [1] | SET n.a = x)", "`foreach` is unexpected"),
        ("RETURN [x IN [1] | x IN (SELECT '1'::jsonb)]", "UNWIND the list"),
        ("RETURN [x IN [[1]] | jsonb_array_elements(x)]", "UNWIND the list"),
        ("CREATE (c:w) WITH c MATCH (c {k: 1}) RETURN c", "Test them with WHERE"),
        ("CREATE (c:w) RETURN exists((c:w)-[]->())", "give a label"),
        ("MATCH ()-[s:e]->() WITH s AS r MATCH ()-[r:e]->() RETURN r", "give a label"),
        ("MATCH (a) WHERE exists((a {k: 1})-[]-()) RETURN a", "Test them with WHERE"),
        ("MATCH (a) SET a.x = 1 WITH a MATCH (a {k: 1})-[*]->() RETURN a", "Test them with WHERE"),
        ("CREATE (a) WITH a LOAD FROM t AS r RETURN r", "Put the LOAD first"),
        ("MATCH p = ()-[]->() RETURN nodes(p)[nextval('s')]", r"call nextval\(\) again"),
        ("MATCH (a) // all of them\nSET a.x = 1", "write `--` or"),
        ("MATCH (n:" + "é" * 32 + ") RETURN n", "63 bytes"),
        ('MATCH (n) SET n."' + "k" * 64 + '" = 1', "63 bytes"),
        ("CREATE VLABEL " + "k" * 64, "63 bytes"),
        ("MATCH (a) WITH collect(a) AS l RETURN [x IN l[1..] | x.id]", "array_agg"),
        ("MATCH (a) WITH collect(a) AS l UNWIND l AS c RETURN c.k", "array_agg"),
        ("MATCH ()-[r]->() WITH collect(r) AS l RETURN head(l).k", "array_agg"),
        ("MATCH (a) WITH collect(a) AS l UNWIND l AS c CREATE (c)-[:e]->()", "array_agg"),
        ("MATCH (a) SET a.k = 1 RETURN a.k UNION MATCH (a) RETURN a.k", "one by one"),
        ("MATCH (a) DELETE a WITH a RETURN a.k", "Compute what is needed"),
        ("MATCH (a) SET a.k = 1" + " SET a.k = 1" * 9, "Write them as one"),
        ("MATCH (a) REMOVE a.k" + ", a.k" * 12, "Write them as one"),
        ("CREATE PROPERTY INDEX ON v ((toIntegerList(l)))", "a property of its own"),
        ("MATCH (n) RETURN max(n.k) + 1", "stand alone"),
        ("RETURN range(1, nextval('s'))", r"call nextval\(\) again"),
        ("RETURN " + "reverse(" * 40 + "[1]" + ")" * 40, "too long"),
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
    with pytest.raises(UnsafeStatement, match=cause) as caught:
        bind(analyse(query, False), None, None)
    assert "hunter2" not in str(caught.value)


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
def test_none_among_the_maps_of_a_bulk_load_makes_no_empty_vertex(db):
    with pytest.raises(psycopg.errors.DatatypeMismatch):
        db.run("UNWIND %s AS row WITH row CREATE (:v =row)", [[{"k": 1}, None]])


@pytest.mark.parametrize(
    "query",
    [
        "UNWIND %s AS row MATCH (p:v) SET p.name = row.displayName",
        "UNWIND %s AS row WITH row.user AS u MERGE (:v {name: u.displayName})",
        "RETURN [x IN %s | x.displayName]",
        "RETURN %s[0].displayName",
    ],
)
def test_a_key_that_folds_away_from_a_parameters_is_refused(query):
    def send(query, row):
        return bind(prepared(query, [[row]]), [[row]], None)[0]

    row = {"displayName": "Ann", "user": {"displayName": "Ann"}}
    with pytest.raises(ParameterError, match=r'Write `\."displayName"`'):
        send(query, row)
    assert send(query.replace("displayName", '"displayName"'), row)
    assert send(query, {"displayname": '"displayName": 1'})


@pytest.mark.cypher
@pytest.mark.parametrize("call", ["datetime('UTC')", "localdatetime('UTC')", "get_time()"])
def test_the_clock_goes_on_in_a_statement_that_is_run_often(dsn, graph, call):
    with agensgraph_pool.ConnectionPool(dsn, graph=graph, min_size=1, max_size=1) as pool:
        times = [
            pool.execute_query(f"CREATE (n:v {{t: {call}}}) RETURN n.t").scalar() for _ in range(15)
        ]
    assert len(set(times)) == 15


def test_none_cannot_filter_a_long_edge():
    with pytest.raises(ParameterError, match="match every edge"):
        bind(prepared("MATCH ()-[r*1..2 {n: %s}]->() RETURN r", [None]), [None], None)


class QuotingDumper(Dumper):
    def dump(self, obj):
        return f'"{obj}"'.encode()


@pytest.mark.cypher
def test_a_cursor_cannot_send_a_string_that_would_be_parsed_as_json(dsn, graph):
    create = "CREATE (n:v {t: %s}) RETURN n.t"
    pool = agensgraph_pool.ConnectionPool(dsn, graph=graph, min_size=1)
    with pool, pool.connection() as conn:
        for query in create, "MATCH (n) WHERE n.t = %s RETURN n", "RETURN toLower(%s)":
            with pytest.raises(ParameterError, match=r"execute_query\(\), or .* Jsonb"):
                conn.execute(query, ["12"])
        with pytest.raises(ParameterError, match="no type"):
            conn.cursor().executemany(create, [[Jsonb("12")], ["12"]])
        conn.rollback()
        assert conn.execute(create, [Jsonb("12")]).fetchall() == [("12",)]
        assert conn.execute(create.replace("%s", "%s::text"), ["12"]).fetchall() == [("12",)]
        assert conn.execute(create, [None]).fetchall() == [(None,)]
        assert conn.execute("MATCH (n) WHERE id(n) = %s RETURN 1", ["9.9"]).fetchall() == []
        with pytest.raises(ParameterError, match="containment"):
            conn.execute("MERGE (n:v %s)", [Jsonb({"tags": ["y"]})])
        cursor = conn.cursor()
        cursor.adapters.register_dumper(str, QuotingDumper)
        assert cursor.execute(create, ["12"]).fetchall() == [("12",)]
