"""What is sent to each kind of server. The cases for 2.18 follow its grammar, and never ran."""

# ruff: noqa: E501 (a statement reads best on one line)

import random
from itertools import pairwise, starmap

import psycopg
import pytest

from agensgraph_pool._proofs import PROOFS
from agensgraph_pool._query import Kind, bind, fault_probes
from agensgraph_pool._query.effects import commands_in
from agensgraph_pool._query.tokens import Tokens
from agensgraph_pool._query.tree import Form
from agensgraph_pool.errors import UnsafeStatement
from tests.query.client import (
    dialect,
    prepared,
)
from tests.query.test_properties import generate, odd_clauses

NEW = dialect("2.18.6.0", absent=["range-of-one", "reverse-of-one"])
EARLY = dialect("2.18.4.0")
ROW_CHOICES = (b"order", b"skip", b"limit")
JSONB, INT8, GRAPHID, TEXT, UNTYPED = 3802, 20, 7002, 25, 0

READS = [
    "FOR x IN [1, 2] WITH OFFSET AS i RETURN x.k, i",
    "LET a = 1, b = 2 RETURN ALL a XOR b, NULLIF(a, b), CURRENT_GRAPH",
    "CALL () { MATCH (n) RETURN n } RETURN n",
    "OPTIONAL CALL { MATCH (n) RETURN n UNION MATCH (n) RETURN n } RETURN n",
    "MATCH (a) CALL (*) { MATCH (a)-[]->(b) RETURN b } CALL { WITH a MATCH (a) RETURN 1 AS c } FINISH",
    "MATCH (a) FILTER WHERE a.k NOT IN [1] FILTER a.k IS NOT UNKNOWN ORDER BY a.k OFFSET 1 RETURN a",
    "MATCH (a) WHERE EXISTS { (a)-[]->(b) WHERE b.k = 1 } RETURN COUNT { MATCH (a)-[]->() }",
    "MATCH (a) RETURN COLLECT { MATCH (b) RETURN b.k LIMIT 1 }, ARRAY { RETURN 1 }, VALUE { RETURN 1 }",
    "MATCH (a) WHERE a.k IN { SELECT 1 } AND a.k NOT IN { RETURN 2 } AND exists(a.k) RETURN size(a.l)",
    "MATCH (a) RETURN a NEXT FILTER a.k = 1 RETURN a.k::double precision, a.n::numeric(5, 2)",
    "MATCH (insert:finish), (call), (next) WITH insert, call, next RETURN insert, call, next",
    "MATCH (n) RETURN max(n.k), count(ALL n.k), current_timestamp(3)",
    "SELECT * FROM (LET a = 1 RETURN a) t",
    "FINISH",
]
WRITES = [
    "INSERT (:city {zip: 1})",
    "MATCH (a) INSERT p = (a)-[:road]->(:city)",
    "MATCH (c) WITH ALL * SET c.n = 1",
    "MATCH (c) LET old = c.n SET c.n = old",
    "MATCH (u:usr {id: 1}) CALL (u) { MATCH (u)-[:owns]->(d) RETURN d } "
    "MATCH (d)-[:has]->(p) SET p.old = true",
    "(MATCH (c:a) RETURN c UNION MATCH (c:b) RETURN c) NEXT WITH c DELETE c",
    "MATCH (c) SET c = c.other FINISH",
    "WITH t AS (INSERT (a:city) RETURN a) SELECT * FROM t",
]


@pytest.mark.parametrize("query", READS + WRITES)
def test_the_syntax_of_2_18_is_understood_and_sent_as_it_is(query):
    statement = NEW.analyse(query, False)
    bind(statement, None, None)
    assert (statement.text, statement.kind, statement.cypher) == (query.encode(), Kind.QUERY, True)
    assert (statement.writes, statement.reads_only) == (query in WRITES, query in READS)


@pytest.mark.parametrize(
    ("query", "value", "oid"),
    [
        ("INSERT (:city {zip: %s})", "12345", JSONB),
        ("FOR x IN %s RETURN x.k", [1], JSONB),
        ("LET a = %s RETURN a", "Ann", TEXT),
        ("CALL () { RETURN %s AS a } RETURN a", "Ann", JSONB),
        ("MATCH (c) RETURN c OFFSET %s", 1, INT8),
        ("RETURN COLLECT { MATCH (c) RETURN c.k LIMIT %s }", 1, INT8),
        ("MATCH (c) LIMIT 10 FILTER c.name = %s RETURN c", "Ann", JSONB),
        ("MATCH (c) WHERE EXISTS { SELECT FROM t WHERE a = %s } RETURN c", "Ann", UNTYPED),
        ("MATCH (c) WHERE c.k IN %s RETURN c", {1}, JSONB),
        ("MATCH (c) WHERE c.k NOT IN %s RETURN c", [1], JSONB),
        ("MATCH (c) LET i = id(c) FILTER i = %s RETURN c", "3.1", GRAPHID),
        ("RETURN size(%s)", "Ann", TEXT),
    ],
)
def test_a_parameter_has_the_type_of_its_place(query, value, oid):
    statement = prepared(query, [value], NEW)
    assert statement.text == query.replace("%s", "$1").encode()
    assert bind(statement, [value], None)[1] == (oid,)


def test_rewrites_end_where_the_new_clauses_begin():
    assert NEW.analyse("MATCH (c) SET c += %s FINISH", True).text.endswith(b"map'))) FINISH")
    text = NEW.analyse("MATCH (c) WHERE id(c) NOT IN %s RETURN c", True).text
    assert b"id(c) NOT IN (SELECT " in text
    assert b"::graphid" in text
    text = NEW.analyse("MATCH (a)-[*]->() LET b = 1 CALL () { RETURN 2 AS c } RETURN *", False).text
    assert text.endswith(b'RETURN "a", "b", "c"')
    text = NEW.analyse("MATCH p = (a)-[r*]->(b) SET b.n = 1", False).text
    assert text.endswith(b"IS NOT NULL) WITH * SET b.n = 1")
    text = EARLY.analyse("INSERT (a:x) RETURN a NEXT FILTER a.k = 1 RETURN *", False).text
    assert text.endswith(b'AS _kept SKIP 0 WITH * WHERE _kept RETURN "a"')
    text = NEW.analyse("MATCH (a) FILTER EXISTS { (a)-[r*]->(b) WHERE b.k } FINISH", False).text
    assert b"THEN COUNT { (a)-[r*]->(b) WHERE (b.k) AND (" in text


@pytest.mark.parametrize(
    "query",
    [
        "MATCH (a) OPTIONAL CALL (a) { MATCH (b) RETURN b } INSERT (a)-[:e]->(b)",
        "MATCH (a) OPTIONAL MATCH (b) LET c = b INSERT (a)-[:e]->(c)",
        "MATCH (b) RETURN b UNION OPTIONAL MATCH (b) RETURN b NEXT INSERT (:a)-[:e]->(b)",
        "MATCH (a)-[*]->() CALL f(a) YIELD * RETURN *",
    ],
)
def test_rules_follow_variables_through_the_new_clauses(query):
    with pytest.raises(UnsafeStatement):
        bind(NEW.analyse(query, False), None, None)


@pytest.mark.parametrize(
    ("query", "fits"),
    [
        ("MATCH (a) RETURN a ORDER BY a.k LIMIT 1", True),
        ("MATCH (a) WITH a LIMIT 1 RETURN a", False),
        ("MATCH (a) FILTER a.k = 1 RETURN a", False),
        ("MATCH (a) RETURN a NEXT RETURN a", False),
        ("MATCH (a) CALL unnest(a.l) YIELD x AS y RETURN y", False),
    ],
)
def test_only_what_a_subquery_takes_gets_a_cursor(query, fits):
    assert (NEW.analyse(query, False).cursor_text is not None) == fits


@pytest.mark.parametrize(
    ("version", "guarded", "checks_read_only"),
    [
        ("2.15.0", True, True),
        ("2.16", True, False),
        ("2.17.0", True, False),
        ("2.18-devel", False, False),
        ("2.18.6.0-rc1", False, False),
        ("3.0", False, False),
        ("unheard of", True, True),
    ],
)
def test_a_rule_applies_until_the_release_that_fixed_its_fault(version, guarded, checks_read_only):
    statement = dialect(version).analyse_sent(b"MATCH (a) SET a.n = 1")
    assert (bool(statement.guards), statement.refused_read_only) == (guarded, checks_read_only)


@pytest.mark.parametrize(
    ("name", "last", "fixed"),
    [
        ("unnamed-path", "2.15.0", "2.16"),
        ("in-parameter", "2.16", "2.17.0"),
        ("negative-index", "2.17.0", "2.18-devel"),
        ("max-min", "2.17.0", "2.18.0"),
        ("set-map", "2.17.0", "2.18.0"),
        ("sort-by-item", "2.17.0", "2.18.0"),
        ("whole-write", "2.18.4.0", "2.18.6.0"),
        ("read-after-write", "2.18.4.0", "2.18.6.1"),
    ],
)
def test_a_rule_ends_where_its_fault_ends(name, last, fixed):
    query, params = PROOFS[name].query, PROOFS[name].params
    assert name in prepared(query, params, dialect(last)).guards
    assert name not in prepared(query, params, dialect(fixed)).guards


def breaks_2_18(before, clause):
    """WHERE comes right after MATCH or WITH. A WITH names each item, and none twice."""
    if clause.keyword == b"where":
        return before.keyword not in (b"match", b"with")
    if clause.keyword in ROW_CHOICES:
        earlier = ROW_CHOICES[: ROW_CHOICES.index(clause.keyword)]
        return before.keyword not in (b"with", b"return", b"where", *earlier)
    items = [it for it in clause.items if clause.keyword == b"with" and it.form is not Form.STAR]
    names = {it.alias or it.word for it in items if it.alias or it.form is Form.VARIABLE}
    return len(names) < len(items)


@pytest.mark.parametrize("release", [EARLY, NEW], ids=["2.18.4", "2.18.6"])
def test_what_the_guards_write_fits_the_grammar_of_2_18(release):
    rng = random.Random(1)
    cases = [(proof.query, proof.params) for proof in PROOFS.values()]
    cases += [(odd_clauses(rng), None) for _ in range(300)] + [generate(rng) for _ in range(300)]
    for query, params in (each for each in cases if "WITH *, " not in each[0]):
        statement = release.statement_for(query, params or None)
        for command in commands_in(Tokens(statement.text, True), True) if statement.guards else ():
            assert not command.tree.problem, query
            pairs = (pair for each in command.tree.queries for pair in pairwise(each.clauses))
            assert not any(starmap(breaks_2_18, pairs)), statement.text


def test_on_postgresql_nothing_is_cypher(db):
    query = "SELECT avg(return * %s) FROM (VALUES (2)) trades(return) WHERE (return IN (%s))"
    statement = dialect(None).analyse(query, True)
    assert statement.text == (query % ("$1", "$2")).encode()
    assert (statement.cypher, statement.reads_only) == (False, True)
    if db.version is None:
        assert db.value(query, [3, 2]) == 6


@pytest.mark.parametrize(
    "query",
    [
        "CREATE INDEX property ON t ((abs(x)))",
        "SELECT max(a), trim(b), (insert(a, 1)), (finish), (call(a)) FROM t -->(x)",
        "UPDATE t SET a = NULL, b = range(1, 1) WHERE c IN (SELECT abs(let) FROM u)",
    ],
)
def test_sql_is_left_alone_on_agensgraph_too(query):
    statement = dialect().analyse_sent(query.encode())
    assert (statement.cypher, statement.origin, statement.checks) == (False, None, None)


def test_what_is_not_understood_may_write_and_is_sent_as_it_is():
    query = "MATCH (n)-[r]->() TRANSMUTE n LIMIT %s"
    statement = NEW.analyse(query, True)
    assert statement.text == query.replace("%s", "$1").encode()
    assert (statement.writes, statement.reads_only, statement.cursor_text) == (True, False, None)
    assert bind(statement, [1], None)[1] == (INT8,)


def test_a_backslash_escapes_a_quote_where_the_session_says_so():
    query = rb"MATCH (a {name: 'O\'Hara'}) SET a.n = a.n + 1"
    assert b"_update_guard" in dialect(standard_strings=False).analyse_sent(query).text
    assert dialect().analyse_sent(rb"MATCH (a {name: 'O\'}) SET a.n = 1").guards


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
