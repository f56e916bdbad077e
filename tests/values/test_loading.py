import gc
import json
from datetime import date
from decimal import Decimal

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from psycopg import ClientCursor, sql
from psycopg.types.string import TextLoader

from agensgraph_pool._values import GraphId, Path, Result, check_graph_name, load_batches
from agensgraph_pool._values.decoding import parse_edges, parse_vertices

PIECES = ["[", "]", "{", "}", ",", '"', "\\", "\n", " ", ":", "é", "NULL", "[1.1]", "[1.1,1.2]"]
awkward = st.lists(st.sampled_from([*PIECES, '{"a": "', "},x[1.1]{"]), max_size=6).map("".join)
# An array of such elements prints exactly as an array of different ones does.
AMBIGUOUS_IN_ARRAYS = ['a[1.1]{"x": "', 'a[1.1]{},{"x": "', "a[1.1]{},b", "NULL,a"]
LABELS = [
    "we[ird],{x",
    "a[1.1]",
    "a[1.1]{}",
    "a[1.1][1.2,1.3]{}",
    *AMBIGUOUS_IN_ARRAYS,
    "NULL",
    "},",
    "[",
    "two\nlines",
    "Ünï cödé",
    "x" * 50,
]


def parts(element):
    return element.label, element.properties


def test_a_statement_without_rows_or_columns_gives_an_empty_result(db):
    assert db.run("CREATE TABLE t ()") == db.run("") == Result([], [])
    assert db.run("SELECT 1 AS a WHERE false") == Result([], ["a"])
    assert db.run("SELECT FROM generate_series(1, 2)") == Result([(), ()], [])


@pytest.mark.parametrize("rows", [1, 2, 1201])
def test_jsonb_is_decoded_whatever_the_connection_says_and_the_rest_by_psycopg(db, rows):
    db.conn.adapters.register_loader("jsonb", TextLoader)
    query = (
        "SELECT to_jsonb(nullif(n %% 3, 0)), nullif(n %% 2, 0), '', date '2020-01-02' "
        "FROM generate_series(1, %s) n"
    )
    expected = [(n % 3 or None, n % 2 or None, "", date(2020, 1, 2)) for n in range(1, rows + 1)]
    assert db.run(query, [rows]).records == expected
    assert db.conn.execute("SELECT '[1]'::jsonb").fetchone() == ("[1]",)


def test_numbers_beyond_pythons_own_parsers_are_exact(db):
    huge = "1" + "0" * 400 + ".5"
    assert db.value(f"SELECT '[1e5000, {huge}, 0.1]'::jsonb") == [10**5000, Decimal(huge), 0.1]


@pytest.mark.cypher
@pytest.mark.parametrize("label", LABELS)
def test_any_label_and_property_text_comes_back_in_every_shape(db, label):
    vertex, edge = (sql.Identifier(name).as_string() for name in (label, label + "e"))
    db.run(f"CREATE VLABEL {vertex}")
    db.run(f"CREATE ELABEL {edge}")

    @given(st.dictionaries(awkward, awkward, max_size=2))
    @example({"a": "},x[1.1]{", '"}': "\\"})
    def check(properties):
        with db.conn.transaction(force_rollback=True):
            pattern = f"(:{vertex} %(p)s)-[:{edge} %(p)s]->(:{vertex} %(p)s)"
            db.run(f"UNWIND [1, 2] AS n CREATE {pattern}", {"p": properties})
            query = "MATCH p = (a)-[r]->(b) RETURN a, r, b, p, nodes(p), relationships(p)"
            records = db.run(query).records + db.run(query + " LIMIT 1").records
            records += db.conn.execute(query).fetchall()
        assert len(records) == 5
        for a, r, b, path, vertices, edges in records:
            assert (r.start, r.end) == (a.id, b.id)
            assert path == Path((a, b), (r,))
            if label in AMBIGUOUS_IN_ARRAYS:
                vertices = edges = []
            else:
                assert (vertices, edges) == ([a, b], [r])
            for found in a, b, *vertices, *path.vertices:
                assert parts(found) == (label, properties)
            for found in r, *edges, *path.edges:
                assert parts(found) == (label + "e", properties)

    check()


@pytest.mark.cypher
def test_nulls_empty_values_and_arrays_of_each_type(db):
    [(p, a, r)] = db.run("CREATE p = (a:v {n: 1})-[r:e]->(:v) RETURN p, a, r").records
    query = """
        SELECT ARRAY[NULL, a, NULL], ARRAY[r, NULL], ARRAY[[p], [NULL::graphpath]],
               ARRAY[(a).id, NULL], '{}'::graphid[], ARRAY[]::vertex[], NULL::vertex,
               ROW(ARRAY[]::vertex[], ARRAY[]::edge[])::graphpath
        FROM (MATCH p = (a)-[r]->() RETURN p, a, r) t
    """
    expected = [
        ([None, a, None], [r, None], [[p], [None]], [a.id, None], [], [], None, Path((), ()))
    ]
    assert db.run(query).records == db.conn.execute(query).fetchall() == expected
    assert type(db.run(query).records[0][3][0]) is type(a.id) is type(r.end) is GraphId


@pytest.mark.cypher
def test_a_path_may_hold_nulls(db):
    [(a, r, b)] = db.run("CREATE (a:v)-[r:e]->(b:v) RETURN a, r, b").records
    query = """
        SELECT ROW(ARRAY[NULL, b], ARRAY[r])::graphpath,
               ROW(ARRAY[a, NULL], ARRAY[NULL::edge])::graphpath
        FROM (MATCH (a)-[r]->(b) RETURN a, r, b) t
    """
    assert db.run(query).records == [(Path((None, b), (r,)), Path((a, None), (None,)))]


@pytest.mark.cypher
def test_a_long_column_of_mixed_labels_and_nulls(db):
    db.run("UNWIND %s AS n CREATE (:a {n: n}), (:b {n: n})-[:e]->(:c {n: n})", [list(range(400))])
    query = "MATCH (v) OPTIONAL MATCH (v)-[r]->(w) RETURN v, r, w, label(v), properties(v), id(v)"
    records = db.run(query).records
    assert len(records) == 1200
    for v, r, w, *expected in records:
        assert [v.label, v.properties, v.id] == expected
        assert (r.start, r.end) == (v.id, w.id) if v.label == "b" else r is w is None


@pytest.mark.cypher
def test_ordinary_cursors_send_ids(db):
    vertex = db.value("CREATE (n:v) RETURN n")
    for cursor in db.conn.cursor(), ClientCursor(db.conn):
        cursor.execute("MATCH (n) WHERE id(n) = %s RETURN n", [vertex.id])
        assert cursor.fetchall() == [(vertex,)]
        assert cursor.execute("SELECT %s", [[vertex.id]]).fetchall() == [([vertex.id],)]


@pytest.mark.cypher
def test_ordinary_cursors_follow_the_client_encoding(db):
    db.conn.execute("SET client_encoding = 'LATIN1'")
    [(vertex,)] = db.conn.execute("CREATE (n:é {name: 'ø'}) RETURN n")
    assert parts(vertex) == ("é", {"name": "ø"})


@pytest.mark.cypher
@pytest.mark.parametrize("name", ["Mixed Case", "a, b.c", "it's", "é" * 20])
def test_a_graph_name_stays_a_name(db, name):
    db.conn.execute(sql.SQL("CREATE GRAPH {}").format(sql.Identifier(name)))
    db.conn.execute(sql.SQL("SET graph_path = {}").format(check_graph_name(name)))
    assert db.value("SHOW graph_path") == name
    assert db.column("MATCH (n) RETURN n") == []


@pytest.mark.parametrize("name", ["", "a\0b", "x" * 64, "é" * 32, "\ud800", None, b"g"])
def test_a_name_the_server_would_alter_is_refused(name):
    with pytest.raises((ValueError, TypeError)):
        check_graph_name(name)


SYNTAX = st.text('[]{},"\\a1.', min_size=1, max_size=4)


@settings(max_examples=500)
@given(st.lists(st.tuples(SYNTAX, st.dictionaries(SYNTAX, SYNTAX, max_size=1)), max_size=3))
def test_a_column_is_read_whatever_its_labels_and_properties(elements):
    for parse, ids in (parse_vertices, "[3.10]"), (parse_edges, "[3.10][4.1,4.2]"):
        found = parse([f"{label}{ids}{json.dumps(map_)}".encode() for label, map_ in elements])
        assert [*map(parts, found)] == elements
        assert all(element.id == "3.10" for element in found)


@pytest.mark.parametrize(
    "query", ["SELECT n, to_jsonb(n) FROM generate_series(1, 2001) n", "SELECT 1 LIMIT 0", "SELECT"]
)
def test_batches_add_up_to_the_whole_result(db, query):
    pgresult = db.conn.pgconn.exec_(query.encode())
    batches = list(load_batches(pgresult, db.conn))
    rows = [row for batch in batches for row in batch.records]
    assert Result(rows, batches[0].keys) == db.run(query)
    assert max(len(batch.records) for batch in batches) <= 500


def test_large_rows_come_in_smaller_batches(db):
    pgresult = db.conn.pgconn.exec_(b"SELECT repeat('x', 20000) FROM generate_series(1, 200)")
    sizes = [len(batch.records) for batch in load_batches(pgresult, db.conn)]
    assert (sum(sizes), max(sizes) <= 16) == (200, True)


def test_full_collections_wait_for_large_results_even_if_they_overlap_and_are_abandoned(db):
    before = gc.get_threshold()
    if not before[2]:
        pytest.skip("this Python collects in small steps")
    pgresult = db.conn.pgconn.exec_(b"SELECT generate_series(1, 60000)")
    first, second = (load_batches(pgresult, db.conn) for _ in range(2))
    next(first), next(second)
    del first
    next(second)
    assert gc.get_threshold()[2] > 10**6
    del second
    assert gc.get_threshold() == before
