"""`SET n = x` and `SET n += x`, which crash the bare server unless `x` is a map."""

import psycopg
import pytest
from psycopg import sql
from psycopg.types.json import Json, Jsonb

from agensgraph_pool._query import check_sent, explain_error
from agensgraph_pool.errors import ParameterError
from tests.query.client import analyse_sent, refuse_everywhere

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
    "MERGE (n:v) ON CREATE SET n += %s ON MATCH SET n.a = 1",
    "MERGE (n:v) ON CREATE SET n.a = 1 ON MATCH SET n = %s",
    "WITH t AS (MATCH (n) SET n += %s RETURN n) SELECT * FROM t",
    "EXPLAIN (ANALYZE) MATCH (n) SET n += %s",
    "MATCH ()-[r:e*1..2 %s]->() RETURN r",
    "MATCH ()-[r:e*1..2 = (%s)]->() RETURN r",
]


INDIRECT = [
    "MATCH (n) SET n += coalesce(n.missing, %s)",
    "MATCH (n) SET n += CASE WHEN true THEN %s ELSE {} END",
    "MATCH (n) SET n = {a: 1} || %s",
    "MATCH (n) SET n += to_jsonb(%s)",
    "MATCH (n) SET n += jsonb_strip_nulls(%s)",
    "MATCH (n) SET n += [%s][0]",
    "MATCH (n) SET n += {a: %s}.a -- a comment",
    "MATCH (n) WITH n, %s AS m SET n += m, n.b = 2",
    "UNWIND [%s] AS m MATCH (n) SET n += m REMOVE n.b",
    "UNWIND [%s] AS m MERGE (n:v) ON MATCH SET n = m ON CREATE SET n += m",
    "WITH t AS (MATCH (n) WITH n, %s AS m SET n += m RETURN n) SELECT * FROM t",
]


def fails_its_check(db, query, params=None):
    with pytest.raises(psycopg.Error) as caught:
        db.run(query, params, guard=True)
    return explain_error(caught.value) is not None and "hunter2" not in str(caught.value)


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
        check_sent(analyse_sent(text), None, ())


@pytest.mark.parametrize(
    ("dumped", "fits"),
    [(b' {"a": 1}', True), (bytearray(b"\x01{}"), True), (b"{1,2}", False), (b"null", False)],
)
def test_a_cursors_value_is_judged_as_psycopg_dumped_it(dumped, fits):
    statement = analyse_sent(b"MATCH (n {k: $1}) SET n += $2")
    if fits:
        assert check_sent(statement, [None, dumped], [3802, 3802]) is None
    else:
        with pytest.raises(ParameterError, match="parameter 2"):
            check_sent(statement, [b"{}", dumped], [3802, 3802])


@pytest.mark.cypher
@pytest.mark.parametrize(
    "query",
    [
        "MATCH (n:v) SET n.a = %s RETURN 1",
        "MATCH (n:v) SET n['a'] = %s RETURN 1",
        "MATCH (n:v) SET n += {a: %s} RETURN 1",
        "MATCH (n:v) SET n += coalesce(%s, {}) RETURN 1",
        "MATCH (n:v) WHERE n.a = %s OR 'SET n = NULL' <> '' RETURN 1",
        "MATCH (:v)-[r:e*1..2]->(n) WHERE n.a = %s OR true RETURN 1",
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
def test_a_parameter_in_a_subquery_is_checked(db):
    query = "CREATE (n:v) SET n += (SELECT %s::jsonb) RETURN n"
    for value in None, "[1]", Jsonb(None):
        assert fails_its_check(db, query, [value])
    assert db.value(query, [Jsonb({"a": 1})]).properties == {"a": 1}


@pytest.mark.cypher
@pytest.mark.parametrize("query", INDIRECT)
def test_a_parameter_that_an_expression_passes_on_is_checked(db, query):
    db.run("CREATE (:v {k: 0})")
    for value in None, "hunter2", [], ["hunter2"], 1:
        assert fails_its_check(db, query, [value]), value
    assert db.value("MATCH (n) RETURN n").properties == {"k": 0}
    db.run(query, [{"k": 1}], guard=True)
    assert db.value("MATCH (n) RETURN n.k") == 1


@pytest.mark.cypher
@pytest.mark.parametrize("sign", ["=", "+="])
def test_an_operand_from_the_data_is_checked(db, sign):
    db.run("CREATE (:v {text: 'hunter2', map: {k: 1}})-[:e {k: 2}]->(:w {k: 3})")
    query = f"MATCH (n:v)-[r]->(m) OPTIONAL MATCH (m)-[]->(absent) SET n {sign} %s RETURN n.k"
    for operand in (
        "absent",
        "properties(absent)",
        "n.missing",
        "n.text",
        "[][0]",
    ):
        assert fails_its_check(db, query % operand), operand
    for operand, k in ("n.map", 1), ("r", 2), ("m", 3), ("coalesce(absent, m)", 3):
        assert db.run(query % operand, guard=True).records == [(k,)]


@pytest.mark.cypher
@pytest.mark.parametrize(
    ("clauses", "bad"),
    [
        ("SET n += row", None),
        ("SET n = row", "hunter2"),
        ("SET n += row.props", {"hunter2": {}}),
        ("SET n += row.props", {"props": None}),
        ("SET n += row.Props", {"Props": {}}),
        ("SET n += coalesce(row.props, {})", {"props": ["hunter2"]}),
        ("UNWIND row.more AS one SET n += one", {"more": [{}, 1]}),
    ],
)
def test_one_bad_row_undoes_its_batch(db, clauses, bad):
    db.run("CREATE VLABEL v")
    query = f"UNWIND %s AS row CREATE (n:v) WITH n, row {clauses}"
    assert fails_its_check(db, query, [[{"props": {}}, bad]])
    assert db.column("MATCH (n) RETURN n") == []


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


@pytest.mark.cypher
def test_none_among_the_maps_of_a_bulk_load_makes_no_empty_vertex(db):
    with pytest.raises(psycopg.errors.DatatypeMismatch):
        db.run("UNWIND %s AS row WITH row CREATE (:v =row)", [[{"k": 1}, None]])
