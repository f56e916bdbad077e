import contextlib
import tracemalloc

import psycopg
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agensgraph_pool._query import UNKNOWN_SETTING, Kind, settings_named
from tests.query.client import analyse, analyse_sent, assert_refused

FLAGS = ["cypher", "reads_only", "writes", "session_state", "sets_limit"]
CASES = {
    "QUERY reads_only": [
        "select count(*) from t where a in (1) and b = 'insert into'",
        '/* update t */ (SELECT "update", t.update, 1 AS update FROM t);',
        "SELECT $x$ ; nextval( $x$, E'\\'; f(', pg_catalog.lower(a)",
        "WITH a AS (VALUES (1)) TABLE a",
        "SELECT substring(load FROM 1) FROM t WHERE (match = 1) AND (return > 2)",
    ],
    "QUERY": [
        "SELECT nextval('s')",
        "SELECT pg_sleep(1)",
        "SELECT mine.count(1)",
        'SELECT "f" (1)',
        "SELECT * FROM t FOR NO KEY UPDATE",
        "SELECT * FROM t FOR SHARE",
        "SELECT pg_advisory_xact_lock(1), set_config('a.b', 'c', true)",
    ],
    "QUERY writes": [
        "INSERT INTO t VALUES (1)",
        'UPDATE "t" SET a = 1',
        "WITH d AS (DELETE FROM t RETURNING *) SELECT * FROM d",
        "MERGE INTO t USING s ON a = b WHEN MATCHED THEN DO NOTHING",
    ],
    "QUERY session_state": ["SELECT pg_advisory_lock(1)", "SELECT set_config('a.b', '', false)"],
    "QUERY sets_limit": ["SELECT set_config('Statement_Timeout', '0', true)"],
    "QUERY cypher reads_only": [
        "MATCH (n:update {set: 1})-[:delete]->(m) RETURN n.create, id(m) AS remove",
        "optional match p = (n) return p",
        "RETURN 1",
        "SELECT * FROM (UNWIND [1] AS x RETURN x) t",
        "LOAD FROM public.t AS r RETURN r",
    ],
    "QUERY cypher": ["MATCH (n) RETURN mine(n)"],
    "QUERY cypher writes": [
        "CREATE(n)",
        "create p = (a)-[:e]->(b)",
        "MERGE (n:v)",
        "MATCH (n) DETACH DELETE n",
        "MATCH (n) WITH * REMOVE n.a",
    ],
    "BEGIN reads_only": ["begin", "START TRANSACTION READ ONLY"],
    "END": ["COMMIT", "end work", "PREPARE TRANSACTION 'x'"],
    "END reads_only": ["ROLLBACK", "ABORT"],
    "LIGHT reads_only": [
        'SAVEPOINT "s1"',
        "RELEASE s",
        "ROLLBACK WORK TO s",
        "SHOW statement_timeout",
        "LOCK t",
        "SET LOCAL a.b = 1",
        "SET TRANSACTION READ ONLY",
        "DECLARE c CURSOR WITHOUT HOLD FOR SELECT 1",
        "EXPLAIN (COSTS off) SELECT 1",
    ],
    "LIGHT": ["NOTIFY c", "FETCH 1 FROM c", "EXPLAIN DELETE FROM t"],
    "LIGHT cypher writes": ["EXPLAIN ANALYZE VERBOSE CREATE (n)", "EXPLAIN (ANALYZE) (CREATE (n))"],
    "LIGHT reads_only sets_limit": ["SET LOCAL statement_timeout = 0"],
    "LIGHT reads_only session_state": ["DECLARE c CURSOR WITH HOLD FOR SELECT 1"],
    "SETTING reads_only": ["UNLISTEN *"],
    "SETTING reads_only session_state": ["SET ROLE r", "SET local.a = 1", "LISTEN c", "RESET a"],
    "SETTING reads_only session_state sets_limit": [
        'SET SESSION "statement_timeout" TO 1',
        "RESET ALL",
    ],
    "OTHER": ["VACUUM", "DEALLOCATE ALL", "EXECUTE p", "nonsense"],
    "OTHER reads_only": ["", " ; -- nothing"],
    "OTHER sets_limit": ["DISCARD ALL"],
    "OTHER session_state": ["PREPARE p (int) AS SELECT $1"],
    "OTHER writes": [
        "CREATE TABLE graph (a int)",
        "CREATE TEMP TABLE t (a int) ON COMMIT DROP",
        "SELECT 1 INTO t",
        "DO $$ BEGIN NULL; END $$",
        "CALL p()",
        "COMMIT PREPARED 'x'",
        "CREATE FUNCTION f() RETURNS int RETURN 1",
        "CREATE FUNCTION f() RETURNS int BEGIN ATOMIC SELECT CASE WHEN a THEN 1 END; END",
    ],
    "OTHER writes session_state": [
        "CREATE OR REPLACE TEMP VIEW v AS SELECT 1",
        "CREATE TABLE pg_temp.t ()",
        "SELECT 1 INTO TEMPORARY t",
    ],
    "OTHER cypher writes": [
        "CREATE GRAPH g",
        "DROP VLABEL v",
        "CREATE UNIQUE PROPERTY INDEX ON v (k)",
        "CREATE CONSTRAINT ON v ASSERT k IS UNIQUE",
    ],
    "SCRIPT": ["COPY t TO '/a/file'", "COPY (SELECT f(a) FROM t) TO STDOUT"],
    "SCRIPT reads_only": [
        "COPY (SELECT a FROM t) TO STDOUT",
        "COPY t (a) TO STDOUT",
        "COPY (SELECT 1) TO STDOUT (FORMAT csv, FORCE_QUOTE (a))",
    ],
    "SCRIPT writes": ["COPY t FROM STDIN", "SELECT 1; DELETE FROM t"],
    "SCRIPT cypher reads_only session_state": ["SET graph_path = g; RETURN 1"],
}


def summary(statement):
    return " ".join([statement.kind.name, *(flag for flag in FLAGS if getattr(statement, flag))])


@pytest.mark.parametrize(
    ("query", "expected"), [(query, key) for key, queries in CASES.items() for query in queries]
)
def test_a_statement_is_classified_by_its_text(query, expected):
    assert summary(analyse(query, False)) == summary(analyse_sent(query.encode())) == expected


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("SELECT 'a', 1", "SELECT 'it''s; f(', 2"),
        ('SELECT "\'", 1, "\'"', 'SELECT "\'", f(), "\'"'),
        ("SELECT /*'*/ 1 /*'*/", "SELECT /*'*/ f() /*'*/"),
        ("SELECT $$'$$, 1, $$'$$", "SELECT $$'$$, f(), $$'$$"),
        ("SELECT $a1$ $a2$, f(), $a1$", "SELECT $a1$ $a1$, f(), $a1$"),
        ("SELECT f1(1)", "SELECT f2(1)"),
        ("SELECT E'a', 'b'", "SELECT E'\\', ', f(), 1 --'"),
        ("SELECT set_config('a', '', true)", "SELECT set_config('statement_timeout', '', true)"),
    ],
)
def test_a_text_is_never_mistaken_for_an_earlier_one_with_other_literals(first, second):
    analyse_sent(first.encode())
    assert analyse_sent(second.encode()) == analyse(second, False)


@pytest.mark.parametrize(
    ("query", "calls"),
    [
        ("INSERT INTO s.t (a) VALUES (nextval('s')) ON CONFLICT (a) DO NOTHING", ["nextval"]),
        (
            'SELECT s.Mine(1), "Yours"(2), count(*), a::vector(3), CAST(b AS bit(2))',
            ["mine", "Yours"],
        ),
        (
            "WITH a (x) AS (TABLE t), b (y) AS (SELECT f1()) SELECT FROM a u (z), g() AS v (w)",
            ["f1", "g"],
        ),
        ("SELECT DISTINCT ON (a) f2(a) FROM (VALUES (1)) t (a), g() AS (b int)", ["f2", "g"]),
        ("CALL p(f(1))", ["p", "f"]),
        ("CREATE TABLE t (a) AS SELECT f()", ["f"]),
        ("CREATE INDEX ON t (a)", []),
        ("MATCH (n) WHERE exists((n)-[]->()) DELETE (n) CREATE (m {k: mine(1)})", ["mine"]),
        ("MATCH (n) CALL s.p(n) YIELD x RETURN (SELECT f(x))", ["f", "p"]),
    ],
)
def test_calls_are_functions_and_never_tables_or_types(query, calls):
    assert list(analyse_sent(query.encode()).calls) == calls


def test_the_settings_that_a_statement_changes_are_named():
    statement = analyse(
        "SELECT %(v)s, set_config(%(n)s, %(v)s, true), set_config('A.b', '', true)", True
    )
    assert settings_named(statement, [b"1", b"c.D"]) == {"a.b", "c.d"}
    script = analyse_sent(b"SET LOCAL TIME ZONE 0; RESET a.b; SELECT set_config(f(), '', true)")
    assert settings_named(script, None) == {"timezone", "a.b", UNKNOWN_SETTING}
    assert script.commands[0] == (Kind.LIGHT, (b"set", b"local", b"time", b"zone"))


WORDS = """match ( ) [ ] { } n set = += %s $1 , ; ' " -- /* */ \n return * with explain prepare as
    union case then end coalesce :: - .. 1 null in id . limit set_config load from on merge
    optional where + | e' $$ declare copy create into unwind""".split(" ")  # noqa: SIM905


@settings(max_examples=1000)
@given(
    st.sampled_from(["", "match (n) set n = ", "match (n)-[", "match (n) set n.a = 1 return *"]),
    st.lists(st.sampled_from(WORDS), max_size=12).map(" ".join),
)
def test_malformed_text_is_left_for_the_server_to_reject(start, rest):
    text = start + rest
    statement = analyse_sent(text.encode())
    assert statement.text == text.encode() or statement.origin
    with contextlib.suppress(psycopg.ProgrammingError):
        analyse(text, True)


def test_deep_nesting_needs_no_recursion():
    statement = analyse(f"MATCH (n) SET n = {'(' * 20000}%s{')' * 20000}", True)
    assert summary(statement) == "QUERY cypher writes"


def test_the_caches_are_bounded():
    padding = "-- " + "x" * 20_000
    tracemalloc.start()
    try:
        for n in range(2000):
            analyse(f"RETURN {n} {padding}", False)
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held < 10 * 2**20


@pytest.mark.parametrize(
    "query",
    [
        "SELECT 2, 1 UNION SELECT 1, 2 ORDER BY 1; -- done",
        *(
            pytest.param(query, marks=pytest.mark.cypher)
            for query in [
                "UNWIND [1, 3, 2] AS x RETURN x, x, 'a', 1 + 1, x > 1 ORDER BY x DESC; -- done",
                "(RETURN 1 AS a) UNION ALL (RETURN 2 AS a)",
                "WITH t AS (RETURN 1 AS a) SELECT * FROM t",
            ]
        ),
    ],
)
def test_a_cursor_gives_the_same_rows(db, query):
    db.conn.execute(
        b"DECLARE c NO SCROLL CURSOR WITH HOLD FOR " + analyse(query, False).cursor_text
    )
    assert db.run("FETCH ALL FROM c") == db.run(query)


@pytest.mark.parametrize("query", ["CREATE (n) RETURN n", "TABLE t FOR UPDATE", "SHOW ALL", ""])
def test_what_no_cursor_can_run_has_no_cursor_text(query):
    assert analyse(query, False).cursor_text is None


@pytest.mark.parametrize(
    ("query", "cause"),
    [
        ("MATCH (n) SET n.a = 'hunter2' 'x'", "syntax error: a literal is unexpected"),
        ("MATCH (n) FOREACH (x IN [1] | SET n.a = x)", "`foreach` is unexpected"),
        ("MATCH (a) // all of them\nSET a.x = 1", "write `--` or"),
    ],
)
def test_unreadable_cypher_is_refused_with_its_cause(query, cause):
    assert_refused(query, cause)


@pytest.mark.cypher
def test_a_leading_with_is_explained(run):
    with pytest.raises(psycopg.ProgrammingError, match="cannot begin with WITH"):
        run("WITH %s AS m RETURN m.a", [{"a": 1}])
    assert run("UNWIND [%s] AS m RETURN m.a", [{"a": 1}]).scalar() == 1
    assert run("WITH t (a) AS (SELECT %s) SELECT a AS match FROM t", [1]).scalar() == 1
