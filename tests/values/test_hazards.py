"""None of the refused statements is ever sent: they would crash the server."""

import json

import pytest
from psycopg import sql
from psycopg.types.json import Json, Jsonb

from agensgraph_pool._values import analyse, analyse_sent, bind, check_sent
from agensgraph_pool.errors import ParameterError, UnsafeStatement

WHOLE_MAP = [
    "MATCH (n) SET n = %s",
    "match(n)set n+=%s return n",
    "MATCH (n) SET /* a /* b */ */ n -- c\n += ((%s))",
    "MATCH (n) SET n += (%s::jsonb)::jsonb",
    "MATCH (n) SET n.a = [1, 2], n += %s, n.b = 2",
    'MATCH ("a.b") SET "a.b" += %s',
    "MATCH (set) SET set += %s",
    "MATCH (n) SET (n) = %s",
    "MATCH (n) SET properties(n) = %s",
    "MATCH (n) SET n += coalesce(n.missing, %s)",
    "MATCH (n) SET n += CASE WHEN true THEN %s ELSE {} END",
    "MATCH (n) SET n = {a: 1} || %s",
    "MATCH (n) WITH n, {} AS m SET n += CASE WHEN true THEN m || %s ELSE m END",
    "MATCH (n) SET n += to_jsonb(%s)",
    "MATCH (n) SET n += jsonb_strip_nulls(%s)",
    "MATCH (n) WITH n, %s AS m SET n += m",
    'MATCH (n) WITH n, %s AS M WITH DISTINCT * WITH n, m AS "O" SET n += ("O")',
    "MERGE (n:v) ON CREATE SET n += %s ON MATCH SET n.a = 1",
    "MERGE (n:v) ON CREATE SET n.a = 1 ON MATCH SET n = %s",
    "WITH t AS (MATCH (n) SET n += %s RETURN n) SELECT * FROM t",
    "EXPLAIN (ANALYZE) MATCH (n) SET n += %s",
    "MATCH ()-[r:e*1..2 %s]->() RETURN r",
]


def refuse_everywhere(query, value, error=ParameterError):
    with pytest.raises(error):
        bind(analyse(query, True), [value], None)
    with pytest.raises(error):
        check_sent(analyse_sent(query.replace("%s", "$1").encode()), [value and b"[1]"])


@pytest.mark.parametrize("query", WHOLE_MAP)
@pytest.mark.parametrize("value", [None, "{}", [1], 1])
def test_only_a_map_can_stand_for_all_properties(query, value):
    refuse_everywhere(query, value)


@pytest.mark.cypher
def test_each_of_those_statements_runs_with_a_map(db):
    db.run("CREATE (:v)-[:e]->(:w)")
    for query in WHOLE_MAP:
        db.run(query, [{"k": 1}], guard=True)
    assert db.column("MATCH (n) RETURN n.k") == [1, 1]


@pytest.mark.parametrize("value", [None, "text", "{}", "C:\\", 1, -1.5, True, [1], Jsonb({})])
@pytest.mark.parametrize("operand", ["{}", "({})", "({})::jsonb"])
def test_a_literal_from_client_side_binding_is_refused(value, operand):
    text = sql.SQL(f"MATCH (n) SET n += {operand}").format(value).as_bytes()
    with pytest.raises(ParameterError, match="must be a map"):
        check_sent(analyse_sent(text), None)


@pytest.mark.parametrize(
    ("dumped", "fits"),
    [(b' {"a": 1}', True), (bytearray(b"\x01{}"), True), (b"{1,2}", False), (b"null", False)],
)
def test_a_cursors_value_is_judged_as_psycopg_dumped_it(dumped, fits):
    statement = analyse_sent(b"MATCH (n {k: $1}) SET n += $2")
    if fits:
        assert check_sent(statement, [None, dumped]) is None
    else:
        with pytest.raises(ParameterError, match="parameter 2"):
            check_sent(statement, [b"{}", dumped])


@pytest.mark.parametrize("bounds", ["*%s", "*1..%s", "* .. /* up to */ %s", "*%s..3"])
def test_a_parameter_is_never_a_paths_bound(bounds):
    refuse_everywhere(f"MATCH (a)<-[r:e{bounds}]-(b) RETURN b", 2)


@pytest.mark.parametrize(
    "query",
    [
        "MATCH (n) SET n += %s.properties",
        "UNWIND %s AS z MATCH ()-[r:e*1..2 {k: z}]->() RETURN r",
    ],
)
def test_forms_that_no_value_makes_safe_are_refused(query):
    refuse_everywhere(query, {"a": 1}, UnsafeStatement)


@pytest.mark.cypher
@pytest.mark.parametrize(
    "query",
    [
        "MATCH (n:v) SET n.a = %s RETURN 1",
        "MATCH (n:v) SET n['a'] = %s RETURN 1",
        "MATCH (n:v) SET n += {a: %s} RETURN 1",
        "MATCH (n:v) SET n += coalesce(%s, {}) RETURN 1",
        "MATCH (n:v) WHERE n.a = %s OR 'SET n = NULL' <> '' RETURN 1",
        "MATCH (:v)-[r:e*1..2 {a: %s}]->() RETURN 1",
        "UPDATE t SET n = %s RETURNING 1",
    ],
)
def test_lookalikes_are_let_through(db, query):
    db.conn.execute("CREATE (:v)-[:e]->(:w); CREATE TABLE t AS SELECT 1 AS n")
    assert db.column(query, [None]) == [1]


@pytest.mark.cypher
def test_a_json_literal_is_a_map(db):
    text = sql.SQL("CREATE (n:v) SET n += {} RETURN n").format(Json({"a": 1})).as_string()
    assert db.value(text).properties == {"a": 1}


@pytest.mark.cypher
def test_a_parameter_in_a_subquery_is_judged_as_psycopg_dumps_it(db):
    query = "CREATE (n:v) SET n += (SELECT %s::jsonb) RETURN n"
    for value in None, "[1]", Jsonb(None):
        with pytest.raises(ParameterError, match="must be a dict"):
            bind(analyse(query, True), [value], None)
    assert db.value(query, [Jsonb({"a": 1})]).properties == {"a": 1}


@pytest.mark.parametrize(
    ("clauses", "bad"),
    [
        ("SET n += row", None),
        ("SET n = row", "hunter2"),
        ("SET n += coalesce(row, {})", None),
        ("SET n += row.props", {"hunter2": {}}),
        ("SET n += row.props", {"props": None}),
        ("SET n += row.Props", {"Props": {}}),
        ("SET n += coalesce(row.props, {})", {"props": ["hunter2"]}),
        ("WITH n, row.props AS props SET n += props", {}),
        ("WHERE row.props IS NOT NULL OR true SET n += row.props", {}),
        ("UNWIND row.more AS one SET n += one", {"more": [{}, 1]}),
    ],
)
def test_every_row_of_a_batch_must_give_a_map(clauses, bad):
    query = f"UNWIND %s AS row MATCH (n) {clauses}"
    rows = [{"props": {}}, bad]
    with pytest.raises(ParameterError, match=r"parameter 1 .* at \[\*\]") as caught:
        bind(analyse(query, True), [rows], None)
    assert "hunter2" not in str(caught.value)
    with pytest.raises(ParameterError):
        check_sent(analyse_sent(query.replace("%s", "$1").encode()), [json.dumps(rows).encode()])


@pytest.mark.cypher
@pytest.mark.parametrize(
    ("clauses", "rows"),
    [
        ("SET n += row", [{"a": 1}]),
        ('SET n += row."Props"', [{"Props": {"a": 1}}]),
        ("SET n += coalesce(row.p, {})", [{"p": {"a": 1}}, {}, {"p": None}]),
        ("WHERE true AND row.p IS NOT NULL SET n += row.p", [{"p": {"a": 1}}, {}, {"p": None}]),
        ("SET n += CASE WHEN row.ok THEN row.p ELSE {a: 1} END", [{"ok": False}]),
        ("WITH n, {a: row} AS row SET n += row", [1]),
        ("WITH n UNWIND [{a: 1}] AS row SET n += row", [None]),
    ],
)
def test_a_batch_that_gives_only_maps_is_let_through(db, clauses, rows):
    db.run("CREATE (:v)")
    for batch in None, [], rows:
        db.run(f"UNWIND %s AS row MATCH (n:v) {clauses}", [batch], guard=True)
    assert db.value("MATCH (n:v) RETURN n").properties == {"a": 1}
