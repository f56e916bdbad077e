"""None of the refused statements is ever sent: they would crash the server."""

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
