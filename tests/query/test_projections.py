"""What a projection groups, sorts and computes."""

import random

import pytest

from tests.query.client import GRAPH

KEYS = [
    *("i", "a.k::int8 / 2", "a.k::float8", "sqrt(a.k::int8)", "a.name::text", "id(a)", "a.n", "a"),
    *("CASE WHEN a.n > 6 THEN 1 ELSE 0 END", "size((a)-[]->())", "exists((a)-[]->())", "1", "*"),
    *("to_timestamp(a.k::float8)", "days(a.k::int4)", "strpos(a.name::text, 'n')"),
]


@pytest.mark.cypher
@pytest.mark.parametrize("aggregate", ["count(*)", "total(b.k::int8)", "max(b.n)"])
def test_return_groups_by_a_key_of_any_type(db, aggregate):
    db.conn.execute(
        GRAPH + "; CREATE AGGREGATE total (int8) (sfunc = int8pl, stype = int8); "
        "CREATE FUNCTION days(n int4) RETURNS interval RETURN make_interval(days => n)"
    )
    start = "MATCH (n) WITH count(n) AS i MATCH (a:v), (b) "
    combine = {"count": len, "total": sum, "max": max}[aggregate.partition("(")[0]]
    for key in KEYS:
        groups = {}
        each = "b.n" if "max" in aggregate else "b.k"
        for *keys, value in db.run(f"{start} RETURN {key}, {each}").records:
            groups.setdefault(repr(keys), []).append(value)
        result = db.run(query := f"{start} RETURN {key}, {aggregate}")
        found = sorted((repr(keys), value) for *keys, value in result.records)
        assert found == sorted((keys, combine(values)) for keys, values in groups.items()), query
        assert result.keys == db.bare(query + " LIMIT 0").keys


@pytest.mark.cypher
@pytest.mark.parametrize(
    ("key", "right"),
    [
        ("a.n::int8", [3, 1, 4, 2]),
        ("(a.n::float8) DESC", [2, 4, 1, 3]),
        ("sqrt(a.n::int8) DESC SKIP 1 LIMIT 2", [4, 1]),
        ("CASE WHEN a.k = 4 THEN 0 ELSE 1 END, k DESC", [4, 3, 2, 1]),
        ("size((a)-[]-()) DESC, k", [2, 1, 3, 4]),
        ("to_timestamp(a.n::float8)", [3, 1, 4, 2]),
        ("lower(a.name::text)", [3, 1, 2, 4]),
        ("a.name::text DESC", [4, 2, 1, 3]),
        ("(a.name::text) DESC NULLS LAST", [2, 1, 3, 4]),
        ("a.name::text NULLS FIRST", [4, 3, 1, 2]),
        ("a.name::text ASC NULLS LAST", [3, 1, 2, 4]),
        ("a.name::text DESC NULLS FIRST", [4, 2, 1, 3]),
        ("coalesce(a, a) DESC", [3, 4, 2, 1]),
        ("abs(a.n - %s), k", [1, 4, 2, 3]),
    ],
)
def test_return_sorts_by_a_key_of_any_type(db, key, right):
    db.conn.execute(GRAPH)
    query = f"MATCH (a) RETURN a.k AS k, a ORDER BY {key}"
    assert db.column(query, [6] if "%s" in key else None) == right


@pytest.mark.cypher
@pytest.mark.parametrize("planner", ["", "SET enable_hashagg = off; SET work_mem = '64kB'"])
@pytest.mark.parametrize("key", ["a", "a.k", "a.k::int8", "a.k::text", "id(a), 1"])
def test_collect_keeps_the_order_of_an_earlier_sort(db, planner, key):
    db.conn.execute("UNWIND [1, 2, 3, 4, 5] AS k CREATE (:v {k: k}); " + planner)
    numbers = random.Random(1).sample(range(500), 500)
    sort = "MATCH (a:v) UNWIND %s AS n WITH a, n ORDER BY n DESC "
    for between, right in ("", range(499, -1, -1)), ("LIMIT 15 WHERE n < 499", [498, 497]):
        result = db.run(f"{sort}{between} RETURN {key}, max(n), collect(n)", [numbers])
        assert [record[-2:] for record in result.records] == [(right[0], [*right])] * 5


@pytest.mark.cypher
@pytest.mark.parametrize(
    ("expression", "right"),
    [
        ("n / 2", 4),
        ("n::float8::int8 / 2", 4),
        ("n::float8 / 2", 4.5),
        ("n / 2::float8", 4.5),
        ("n::float8 / 2::float8", 4.5),
        ("n::float8 * 100 / 8", 112.5),
        ("n / 1e3", 0.009),
        ("f / 2", 4.5),
        ("coalesce(f, 0) / 2", 4.5),
        ("2 ^ 3", 8),
        ("2 ^ (-1)", 0.5),
        (r"split(s, '\n')", ["a", "b"]),
        (r"replace(s, '\n', '\t')", "a\tb"),
        (r"replace(s::text, '\n', '\\')", "a\\b"),
        (r"s::text = 'a\nb'", True),
        (r"s::text || '\u00c5'", "a\nbÅ"),
        (r"CASE WHEN n = 9 THEN 'it''s\n' ELSE '' END", "it's\n"),
        (r"regexp_replace(s, '\s', '\\')", "a\\b"),
        (r"replace('a\d', '\d', '')", "a"),
        ("[x IN [[1]] | [y IN x | y + n] + x]", [[10, 1]]),
        ("min(s::text), max(n)", "a\nb"),
    ],
)
def test_an_expression_means_what_it_says(db, expression, right):
    start = r"UNWIND [9] AS n WITH n, n::float8 AS f, 'a\nb'::jsonb AS s "
    assert db.value(f"{start} RETURN {expression}") == right


@pytest.mark.cypher
@pytest.mark.parametrize(
    ("query", "params", "rows"),
    [
        ("UNWIND %s AS x RETURN max(x), min(x)", [[5, 9, None, 1, 7]], [(9, 1)]),
        ("MATCH (n) RETURN label(n), min(n.n) ORDER BY min DESC", None, [("v", 5), ("w", 1)]),
        ("MATCH (n:v) WITH max(n.n) AS m WHERE m > 8 RETURN *", None, [(9,)]),
        ("MATCH (n {k: 0}) RETURN max(n.n), count(*)", None, [(None, 0)]),
    ],
)
def test_a_rewrite_keeps_the_meaning(db, query, params, rows):
    db.conn.execute(GRAPH)
    assert db.run(query, params).records == rows


@pytest.mark.cypher
def test_the_extreme_of_a_column_keeps_its_own_order(db):
    db.run(
        "CREATE TABLE t AS SELECT x * interval '1 day' AS i, to_jsonb(x) AS j "
        "FROM unnest('{5,19,1}'::int[]) x"
    )
    assert db.run("LOAD FROM t AS r RETURN max(r.i), max(r.j)").records == [("19 days", 19)]
