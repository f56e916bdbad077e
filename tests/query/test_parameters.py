import enum
import traceback
from collections import OrderedDict
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from uuid import UUID

import numpy
import psycopg
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from pgvector import Vector
from psycopg.adapt import Dumper
from psycopg.types.json import Jsonb

import agensgraph_pool
from agensgraph_pool._query import bind
from agensgraph_pool._values import GraphId, Vertex
from agensgraph_pool.errors import ParameterError
from tests.query.client import prepared


class Colour(enum.Enum):
    RED = "red"


class Size(enum.IntEnum):
    BIG = 3


# Databases hold these bytes. A change here makes stored values impossible to look up.
STORED = [
    ("123", b'"123"'),
    ('C:\\new "é"\n', '"C:\\\\new \\"é\\"\\n"'.encode()),
    (True, b"true"),
    (-7, b"-7"),
    (10**30 + 1, b"1000000000000000000000000000001"),
    (1.0, b"1.0"),
    (0.1, b"0.1"),
    (1e22, b"10000000000000000000000.0"),
    (Decimal("19.990"), b"19.990"),
    (Decimal("1E+3"), b"1000"),
    ([], b"[]"),
    ((1, None), b"[1,null]"),
    ({}, b"{}"),
    (OrderedDict(a=1), b'{"a":1}'),
    (datetime(2024, 1, 2, 3, 4, 5, tzinfo=UTC), b'"2024-01-02T03:04:05.000000Z"'),
    (
        datetime(2024, 1, 2, 5, 4, 5, tzinfo=timezone(timedelta(hours=2))),
        b'"2024-01-02T03:04:05.000000Z"',
    ),
    (datetime(2024, 1, 2, 3, 4, 5, 60), b'"2024-01-02T03:04:05.000060"'),
    (date(2024, 1, 2), b'"2024-01-02"'),
    (time(3, 4), b'"03:04:00.000000"'),
    (UUID(int=255), b'"00000000-0000-0000-0000-0000000000ff"'),
    (b"\x00\xff\xfe", b'"AP/+"'),
    (Colour.RED, b'"red"'),
    (Size.BIG, b"3"),
    (GraphId(3, 10), b'"3.10"'),
    (Jsonb({"a": [1]}), b'{"a":[1]}'),
    (numpy.array([[1, 2]]), b"[[1,2]]"),
    (numpy.float64(0.5), b"0.5"),
    (Vector([0.5, 2]), b"[0.5,2.0]"),
]

text = st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0"))
scalars = st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | text
values = st.recursive(
    scalars, lambda inner: st.lists(inner | st.none()) | st.dictionaries(text, inner), max_leaves=8
)


def bound(query, params):
    return bind(prepared(query, params), params, None)


def nested(depth):
    value = []
    for _ in range(depth - 1):
        value = [value]
    return value


def cycle():
    value = {}
    value["self"] = (value,)
    return value


@pytest.mark.parametrize(("value", "stored"), STORED)
def test_the_stored_encoding_is_fixed_and_the_same_inside_a_map(value, stored):
    assert bound("RETURN %s, %s", [value, {"k": value}])[0] == [stored, b'{"k":%b}' % stored]


@pytest.mark.parametrize(("value", "stored"), STORED)
def test_a_large_parameter_is_encoded_as_a_small_one_is(value, stored):
    [data] = bound("RETURN %s", [[{"k": value}] * 100])[0]
    assert data == b"[%b]" % b",".join([b'{"k":%b}' % stored] * 100)


@pytest.mark.parametrize(
    "bad",
    [float("nan"), "\0", {"\0": 1}, {1: 1}, {1}, 10**4000, nested(100), cycle(), "x" * 2**20],
    ids=range(9),
)
def test_a_large_parameter_is_refused_as_a_small_one_is(bad):
    with pytest.raises(ParameterError):
        bound("RETURN %s", [[0.5, "a", 1, *[bad] * 100]])


@pytest.mark.cypher
def test_whatever_was_stored_in_a_map_is_found_by_the_value_alone(db):
    for value, _ in STORED:
        vertex = db.value("CREATE (n:v %s) RETURN n", [{"k": value}])
        assert vertex in db.column("MATCH (n:v {k: %s}) RETURN n", [value])
        assert vertex in db.column("MATCH (n:v) WHERE n.k IN %s RETURN n", [[value]])


@pytest.mark.cypher
@given(value=values)
@example(value=[1e300, 5e-324, 10**3999, -(2**63), 2**64, "\\u0000"])
@example(value=nested(100))
def test_a_value_makes_the_round_trip(db, value):
    [(alone, vertex)] = db.run("CREATE (n:v {k: %(v)s}) RETURN %(v)s, n", {"v": value}).records
    assert alone == vertex.properties["k"] == value
    assert type(alone) is type(value)
    assert vertex in db.column("MATCH (n:v) WHERE n.k = %s RETURN n", [value])


@pytest.mark.cypher
def test_none_is_null(db):
    assert db.run("RETURN %(v)s IS NULL, coalesce(%(v)s, 1)", {"v": None}).records == [(True, 1)]
    assert db.value("CREATE (n:v {a: 1}) SET n.a = %s RETURN n", [None]).properties == {}


@pytest.mark.cypher
def test_limit_and_skip_take_an_int_that_can_also_be_a_value(db):
    query = "UNWIND [1, 2, 3, 4] AS x WITH x LIMIT (%(n)s + 2) WHERE x >= %(n)s "
    assert db.column(query + "RETURN x SKIP %(n)s LIMIT %(n)s", {"n": 1}) == [2]
    assert db.column("UNWIND [1, 2] AS x RETURN x LIMIT %s", [None]) == [1, 2]
    assert db.column("UNWIND [{skip: 1}] AS x RETURN x.skip + %s", [1]) == [2]


@pytest.mark.cypher
def test_substring_takes_its_start_and_length_as_ints(db):
    query = "RETURN substring(%s, %s, %s), substring(coalesce(NULL, %s), %s)"
    assert db.run(query, ["hello", 1, 2, "hello", 3]).records == [("el", "lo")]
    with pytest.raises(ParameterError, match="32-bit int"):
        db.run("RETURN substring('hello', %s)", ["1"])


@pytest.mark.cypher
def test_an_id_finds_its_element(db):
    ids = db.column("UNWIND %s AS n CREATE (v:v) RETURN id(v)", [list(range(10))])
    tenth = ids[9]
    for condition in "id(n) = %s", "%s = id(n)", "ID( n )>=%s", "id(n) = %s::graphid":
        for given_id in tenth, str(tenth):
            assert db.column(f"MATCH (n) WHERE {condition} RETURN id(n)", [given_id]) == [tenth]
    assert set(db.column("MATCH (n) WHERE id(n) IN %s RETURN id(n)", [ids[8:]])) == set(ids[8:])
    query = "UNWIND %s AS i MATCH (n) WHERE id(n) = i::graphid RETURN id(n)"
    assert db.column(query, [[tenth]]) == [tenth]


@pytest.mark.cypher
@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("MATCH (n:v) WHERE n.k IN %s RETURN n.k", [1, 3]),
        ("MATCH (n:v) WHERE NOT (n.k IN %s) RETURN n.k", [2]),
        ("MATCH (:w)-[]->(n) WHERE n.k IN %s RETURN n.k", [1, 3]),
        ("MATCH (w:w) OPTIONAL MATCH (w)-[]->(n) WHERE n.k IN %s RETURN count(n)", [2]),
        ("MATCH (n:v) WITH n WHERE n.k IN %s SET n.seen = true RETURN n.k", [1, 3]),
        ("MATCH (n:v) WITH n.k AS k WHERE k IN %s RETURN k", [1, 3]),
        ("MATCH (n:v) WHERE any(x IN [n.k] WHERE x IN %s) RETURN n.k", [1, 3]),
        ("MATCH (n:v) WHERE any(x IN %s WHERE x = n.k) RETURN n.k", [1, 3]),
        ("MATCH (n:v) RETURN n.k IN %s", [False, True, True]),
        ("RETURN 3 IN %s", [True]),
        ("RETURN [x IN %s | x + 1]", [[2, 4]]),
    ],
)
def test_in_takes_a_list(db, query, expected):
    db.run("UNWIND [1, 2, 3] AS k CREATE (:w)-[:e]->(:v {k: k})")
    assert sorted(db.column(query, [[1, 3]])) == expected


@pytest.mark.cypher
def test_in_takes_a_set_or_nothing_and_uses_an_index(db):
    db.run("UNWIND %s AS k CREATE (:v {k: k})", [list(range(20000))])
    db.conn.execute("CREATE PROPERTY INDEX ON v (k); ANALYZE")
    query = "MATCH (n:v) WHERE n.k IN %s RETURN n.k"
    assert db.column(query, [{7}]) == [7]
    assert db.column(query, [[]]) == db.column(query, [None]) == []
    assert "Index" in "".join(db.column("EXPLAIN " + query, [[7]]))


@pytest.mark.cypher
@pytest.mark.parametrize(
    ("expression", "params", "expected"),
    [
        ("v.name::text || %s", ["x"], "dx"),
        ("{k: 1} IN %s", [[{"k": 1}]], True),
        ("{k: 1} IN %s", [[{"k": 1, "n": 2}]], False),
        ("'a\"' IN %s", [['a"']], True),
        ("2 IN %s", [[1, None]], None),
        ("- %s", [2], -2),
        ("substring('hello', %s - 1)", [2], "ello"),
        ("reverse(%s)", ["abc"], "cba"),
        ("reverse(%s)", [[1]], [1]),
        ("length(%s)", ["é"], 1),
        ("id(v) IN [%s, %s]", ["9.9", GraphId(3, 1)], True),
        ("id(v) = (%s)", ["3.1"], True),
        ("'2020-01-01'::date + %s", [1], "2020-01-02"),
        ("%s::bool", ["false"], False),
        ("%s * %s", [2**20, 2**20], 2**40),
    ],
)
def test_a_parameter_means_what_the_same_literal_means(db, expression, params, expected):
    assert db.value(f"CREATE (v:v {{name: 'd'}}) RETURN {expression}", params) == expected


@pytest.mark.cypher
def test_a_map_in_a_pattern_tests_each_key_for_equality(db):
    long = "it's \\ " + "é" * 70
    db.run("CREATE (:v %s)", [{"tags": ["x", "y"], long: 1, "Case": 2}])
    for pattern, found in [
        ({"tags": ["y"]}, 0),
        ({"tags": ["x", "y"], "Case": 2}, 1),
        ({long: 1}, 1),
        ({long[:-1]: 1}, 0),
        ({"case": 2}, 0),
        ({"absent": None}, 0),
        ({}, 1),
    ]:
        assert len(db.column("MATCH (v:v %s) SET v.seen = true RETURN v", [pattern])) == found
    for _ in range(2):
        db.run("MERGE (v:v %(map)s)", {"map": Jsonb({"tags": ["y"]})})
    assert db.value("MATCH (v:v) RETURN count(v)") == 2


@pytest.mark.cypher
@pytest.mark.parametrize("clause", ["MATCH", "MERGE"])
def test_a_map_in_a_pattern_uses_an_index(db, clause):
    db.conn.execute("CREATE VLABEL v; CREATE PROPERTY INDEX ON v (k); SET enable_seqscan = off")
    assert "Index Cond" in "".join(db.column(f"EXPLAIN {clause} (v:v %s) RETURN v", [{"k": 7}]))


@pytest.mark.parametrize(
    "value", [None, [1], {"a\0": 1}, {1: 1}, dict.fromkeys(map(str, range(1001)))], ids=range(5)
)
def test_what_cannot_be_a_patterns_map_is_refused(value):
    with pytest.raises(ParameterError, match="parameter 1"):
        bound("MERGE (v:v %s)", [value])


@pytest.mark.cypher
def test_cyphers_own_placeholders_take_a_mapping(db):
    query = "CREATE (v:v $map) RETURN v.n % $Two, '$map %s', $$ $x $$ LIMIT $Two -- $y"
    assert db.run(query, {"map": {"n": 5}, "Two": 2}).records == [(1, "$map %s", " $x ")]


@pytest.mark.cypher
def test_each_language_in_a_statement_has_its_own_rules(db):
    db.run("CREATE (:v {name: '123'})")
    query = (
        "SELECT %(v)s::int + 1, t.name FROM (MATCH (n:v {name: %(v)s}) "
        "WHERE (SELECT %(v)s::int = 123) RETURN n.name) t LIMIT %(n)s"
    )
    assert db.run(query, {"v": "123", "n": 1}).records == [(124, "123")]


@pytest.mark.cypher
def test_a_vector_is_a_list_that_can_be_cast(connect, vector_server, vector_dsn):
    if not vector_server.has_cypher:
        pytest.skip("this AgensGraph has no pgvector")
    db = connect(vector_dsn)
    db.run("CREATE (:v {at: %s})", [numpy.array([0, 0], numpy.float32)])
    assert db.value("MATCH (n:v) RETURN n.at::vector <-> %s::vector", [Vector([3, 4])]) == 5


def test_plain_sql_follows_psycopg(db):
    params = ["123", b"\0", [1, 2], date(2020, 1, 2), None, Decimal("1.10"), 7, 1.5]
    query = "SELECT %s, %s, %s, %s, %s::int, %t, %b %% 4, %s"
    assert db.run(query, params).records == db.conn.execute(query, params).fetchall()
    assert db.value("SELECT '100%'") == db.value("SELECT '100%%'", []) == "100%"
    assert db.value("SELECT /* %s */ %s LIMIT%s", [0, 1, 2]) == 1


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: float("nan"), "NaN"),
        (lambda: [Decimal("-Infinity")], "infinity"),
        (lambda: "hunter2\0", "NUL"),
        (lambda: {"hunter2\0": 1}, "NUL"),
        (lambda: ["hunter2\ud800"], "surrogate"),
        (lambda: {1: "hunter2"}, "key"),
        (lambda: {"hunter2"}, "type set"),
        (lambda: timedelta(1), "type timedelta"),
        (lambda: numpy.datetime64(1, "ns"), "type datetime64"),
        (lambda: Vertex(GraphId(1, 1), "hunter2", {}), r"\.id"),
        (lambda: datetime.min.replace(tzinfo=timezone(timedelta(hours=1))), "years"),
        (cycle, "contains itself"),
        (lambda: nested(101), "100 deep"),
        (lambda: 10**4000, "4000 digits"),
        (lambda: Decimal("1e999999999"), "4000 digits"),
        (lambda: "x" * 2**26, "64 MiB"),
        (lambda: ["x" * 2**20] * 2**20, "64 MiB"),
        (lambda: [0] * 5_000_001, "5,000,000 items"),
    ],
)
def test_an_unencodable_value_is_refused_by_position_and_never_quoted(make, reason):
    value = make()
    with pytest.raises(ParameterError, match=reason) as caught:
        bound("RETURN %s, %s", [1, value])
    assert str(caught.value).startswith(f"parameter 2 ({type(value).__name__}) ")
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))
    assert caught.value.__context__ is None


@pytest.mark.parametrize(
    ("query", "value"),
    [
        ("RETURN 1 LIMIT %(v)s", "1"),
        ("RETURN 1 LIMIT %(v)s", True),
        ("RETURN 1 LIMIT %(v)s", numpy.array([1, 2])),
        ("RETURN 1 SKIP %(v)s", -1),
        ("MATCH (n) WHERE id(n) = %(v)s RETURN n", 3.1),
        ("MATCH (n) WHERE id(n) IN %(v)s RETURN n", ["x"]),
        ("MATCH (n) WHERE n.k IN %(v)s RETURN n", "abc"),
        ("SELECT %(v)s", object()),
        ("SELECT %(v)s", "\0"),
        ("SELECT %(v)s", "\ud800"),
    ],
)
def test_a_value_that_does_not_fit_its_place_is_refused(query, value):
    with pytest.raises(ParameterError, match="parameter 'v'"):
        bound(query, {"v": value})


@pytest.mark.parametrize(
    ("query", "params", "reason"),
    [
        ("RETURN %s", [], "1 %s placeholders, but 0"),
        ("RETURN $1", [1], "0 %s placeholders, but 1"),
        ("RETURN %s", "a", r"write \(value,\)"),
        ("RETURN %s", {1}, "not set"),
        ("RETURN %s", {"a": 1}, "take a sequence"),
        ("RETURN %(a)s", [1], "take a mapping"),
        ("RETURN %(a)s", {"b": 1}, "'a' is missing"),
        ("RETURN %(a)s, %s", [1], "one style"),
        ("RETURN $a", [1], "take a mapping"),
        ("RETURN $a", None, "take a mapping"),
        ("RETURN $a", {"A": 1}, "'a' is missing"),
        ("RETURN $a, %(b)s", {"a": 1, "b": 1}, "one style"),
        ("RETURN $1, %s", [1], "mixes"),
        ("RETURN 5 % 2", [], "%% for a percent"),
        ("RETURN '%s'", [1], "inside quotes"),
        ("RETURN 1\0", [], "NUL"),
    ],
)
def test_placeholders_and_parameters_must_agree(query, params, reason):
    with pytest.raises(psycopg.ProgrammingError, match=reason):
        bound(query, params)


@pytest.mark.cypher
def test_the_ends_of_an_edge_compare_with_parameters(run):
    start, end = run("MATCH (a)-[:e]->(b) RETURN id(a), id(b)").one()
    for test, value in [
        ("start(r) = %s", start),
        ('%s = "end"(r)', str(end)),
        ("start(r) IN %s", [start]),
        ("start(r) IN [%s]", start),
    ]:
        assert run(f"MATCH ()-[r]->() WHERE {test} RETURN r.n", [value]).scalars() == [1]


@pytest.mark.cypher
def test_a_type_called_as_a_function_takes_a_parameter(run):
    for name, literal, value in [
        ("date", "'2024-01-02'", "2024-01-02"),
        ("date", "'2024-01-02'", date(2024, 1, 2)),
        ("date", "NULL", None),
        ("date", "'2024-01-02 23:00-05'", "2024-01-02 23:00-05"),
        ("timetz", "'03:04'", "03:04"),
        ("graphid", "'3.1'", "3.1"),
    ]:
        assert run(f"RETURN {name}(%s)", [value]).one() == run(f"RETURN {name}({literal})").one()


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
