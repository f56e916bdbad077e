"""An error names its own cause, and a parameter works where its literal does."""

from datetime import date

import psycopg
import pytest

import agensgraph_pool
from tests.query.client import GRAPH

pytestmark = pytest.mark.cypher


@pytest.fixture
def run(dsn, graph):
    with agensgraph_pool.ConnectionPool(dsn, graph=graph, min_size=1) as pool:
        pool.execute_query(GRAPH)
        yield pool.execute_query


def test_a_function_names_what_it_needs(run):
    for call, cause in [
        ("percentileCont(v.n, 0.5)", r"percentilecont\(\) needs a list"),
        ("percentileDisc(v.n, 0.5)", r"percentiledisc\(\) needs a list"),
        ("toStringList(v.n)", r"tostringlist\(\) needs a list"),
        ("abs(v.name)", r"abs\(\) needs a number"),
        ("sqrt(v.tags)", r"sqrt\(\) needs a number"),
    ]:
        with pytest.raises(psycopg.DataError, match=cause):
            run(f"MATCH (v:v) RETURN {call}")
    assert run("MATCH (v:v) WITH collect(v.n) AS ns RETURN percentileCont(ns, 0.5)").scalar() == 7
    absent = "MATCH (v:v {k: 1}) RETURN percentileCont(v.no, 0.5), abs(v.no), abs(0 - v.n)"
    assert run(absent).one() == (None, None, 5)


def test_a_leading_with_is_explained(run):
    with pytest.raises(psycopg.ProgrammingError, match="cannot begin with WITH"):
        run("WITH %s AS m RETURN m.a", [{"a": 1}])
    assert run("UNWIND [%s] AS m RETURN m.a", [{"a": 1}]).scalar() == 1
    assert run("WITH t (a) AS (SELECT %s) SELECT a AS match FROM t", [1]).scalar() == 1


def test_the_ends_of_an_edge_compare_with_parameters(run):
    start, end = run("MATCH (a)-[:e]->(b) RETURN id(a), id(b)").one()
    for test, value in [
        ("start(r) = %s", start),
        ('%s = "end"(r)', str(end)),
        ("start(r) IN %s", [start]),
        ("start(r) IN [%s]", start),
    ]:
        assert run(f"MATCH ()-[r]->() WHERE {test} RETURN r.n", [value]).scalars() == [1]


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


def test_the_documented_forms_for_unguarded_faults(run):
    pair = "MATCH (a:v {k: 1}), (b:v {k: 2}) "
    run(pair + "WITH a, b, a.n AS an, b.n AS bn SET a.n = bn, b.n = an")
    run(pair + "SET a.address = coalesce(a.address, {}) || {zip: '1'}")
    assert run(pair + "RETURN a.n, b.n, a.address").one() == (9, 5, {"zip": "1"})
    assert run(pair + "SET a += {n: %s} RETURN a.n", [None]).scalar() == 9
    assert run(pair + "SET a += %s RETURN a.n", [{"n": None}]).scalar() is None
