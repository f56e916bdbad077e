"""Functions, lists and comprehensions."""

import psycopg
import pytest

from tests.query.client import GRAPH, analyse, assert_refused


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
        ("UNWIND %s AS x RETURN count(x), collect(x)", [["null", None]], [(1, ["null"])]),
        ("RETURN head([NULL]) IS NULL, [x IN [NULL] | coalesce(x, 1)]", None, [(True, [1])]),
        (
            "MATCH p = (:v)-[r*2..2]->() RETURN [n IN nodes(p)[1..%s] | n.k], r[%s].n, r[-9].n",
            [-1, -2],
            [([2], 1, None)],
        ),
        ("MATCH (v {k: 1}) RETURN length(v.tags), length(v.absent)", None, [(2, None)]),
        ("MATCH (v:v) WHERE v.k IN {k: [4]}.k RETURN v.k", None, [(4,)]),
    ],
)
def test_a_rewrite_keeps_the_meaning(db, query, params, rows):
    db.conn.execute(GRAPH)
    assert db.run(query, params).records == rows


@pytest.mark.parametrize(
    ("query", "cause"),
    [
        ("RETURN [x IN [1] | x IN (SELECT '1'::jsonb)]", "UNWIND the list"),
        ("RETURN [x IN [[1]] | jsonb_array_elements(x)]", "UNWIND the list"),
        ("MATCH p = ()-[]->() RETURN nodes(p)[nextval('s')]", r"call nextval\(\) again"),
        ("CREATE PROPERTY INDEX ON v ((toIntegerList(l)))", "a property of its own"),
        ("MATCH (n) RETURN max(n.k) + 1", "stand alone"),
        ("RETURN range(1, nextval('s'))", r"call nextval\(\) again"),
        ("RETURN " + "reverse(" * 40 + "[1]" + ")" * 40, "too long"),
    ],
)
def test_a_refusal_names_its_own_cause(query, cause):
    assert_refused(query, cause)


@pytest.mark.cypher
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


@pytest.mark.cypher
@pytest.mark.parametrize("function", ["head", "last"])
@pytest.mark.parametrize("items", ["r", "relationships(p)", "tail(nodes(p))", "tail(tail(R))"])
def test_an_empty_list_of_elements_has_no_head_and_no_last(db, function, items):
    db.run("CREATE (:v)-[:e]->(:w)-[:e]->(:w)-[:e]->(:w)-[:e]->(:w)")
    query = f"MATCH p = (:v)-[r:e*0..4]->() RETURN {items} AS items, {function}({items});"
    for text in query, analyse(query, False).cursor_text.decode():
        result = db.run(text)
        assert (result.keys[1], len(result.records)) == (function, 5)
        for found, picked in result.records:
            assert picked == (found[0 if function == "head" else -1] if found else None)
