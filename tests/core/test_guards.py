"""The guards from a connection: at every way in, what a user sees of them, and skipping one."""

import logging

import psycopg
import pytest
from psycopg import sql

from agensgraph_pool import ConnectionPool, errors
from agensgraph_pool._proofs import PROOFS
from agensgraph_pool._query.tokens import Tokens
from tests.query.client import dialect

pytestmark = pytest.mark.cypher
RANGE = "RETURN range(1, 1)"


@pytest.fixture
def conn(dsn, graph):
    with (
        ConnectionPool(dsn, graph=graph, min_size=1, kwargs={"autocommit": True}) as pool,
        pool.connection() as conn,
    ):
        yield conn


def test_as_sent_gives_the_text_that_the_server_gets_and_the_guards_that_changed_it(conn):
    query = "UNWIND [%(n)s] AS n RETURN current_query(), range(n, n), toLower('A' + n)"
    sent = conn.as_sent(query, {"n": 1})
    assert conn.execute_query(query, {"n": 1}).records == [(sent.text, [1], "a1")]
    assert {"range-of-one", "string-argument"} <= set(sent.guards)
    assert "lost-update" not in sent.guards


def test_as_sent_names_no_guard_for_a_statement_that_none_changed(conn):
    sent = conn.as_sent("MATCH (v:v) WHERE v.k = %s RETURN v", [1])
    assert (sent.text, sent.guards) == ("MATCH (v:v) WHERE v.k = $1 RETURN v", ())
    assert "'name'" in conn.as_sent("MATCH (v:v %s) RETURN v", [{"name": "Ann"}]).text


def test_as_sent_sends_nothing_and_raises_what_would_be_refused(keeping, proxy, graph):
    with keeping.open(proxy.dsn, graph=graph).connection() as conn:
        conn.detach()
        proxy.silence()
        assert conn.as_sent(RANGE).guards == ("range-of-one",)
        assert conn.as_sent(RANGE, skip_guards=["range-of-one"]).text == RANGE
        with pytest.raises(errors.UnsafeStatement):
            conn.as_sent("MATCH (a)-->(b)\nRETURN a")
        with pytest.raises(errors.ParameterError):
            conn.as_sent("MATCH (a) SET a += %s", [None])
        proxy.resume()
    with pytest.raises(errors.ReleasedConnection):
        conn.as_sent(RANGE)


def test_a_guard_is_skipped_for_one_statement_alone(pools, dsn, graph):
    pool = pools.open(dsn, graph=graph)
    assert pool.execute_query(RANGE, skip_guards=["range-of-one"]).records == [([],)]
    with pool.connection() as conn:
        for _ in range(8):  # Until both are prepared.
            assert conn.execute_query(RANGE).records == [([1],)]
            assert conn.execute_query(RANGE, skip_guards="range-of-one").records == [([],)]


@pytest.mark.parametrize(
    "names", [["range-of-one", "rand"], "range-of-one", " rand , range-of-one,", {"range-of-one"}]
)
def test_a_guard_is_skipped_for_a_pool_and_a_statement_adds_to_that(dsn, graph, names):
    with ConnectionPool(dsn, graph=graph, skip_guards=names) as pool, pool.connection() as conn:
        both = RANGE + ", reverse([1])"
        assert conn.execute_query(both).records == conn.execute(both).fetchall() == [([], [1])]
        assert conn.as_sent(both, skip_guards=["reverse-of-one"]).text == both


@pytest.mark.parametrize("nothing", ["", None, []])
def test_an_empty_variable_skips_nothing(dsn, graph, nothing):
    with ConnectionPool(dsn, graph=graph, skip_guards=nothing) as pool:
        assert pool.execute_query(RANGE, skip_guards=nothing).records == [([1],)]


@pytest.mark.parametrize(
    ("names", "error", "says"),
    [
        (["max_min"], ValueError, "no guard is named 'max_min': did you mean 'max-min'"),
        ("rand,zzz", ValueError, "no guard is named 'zzz': `agensgraph-pool guards` lists"),
        ([["rand"]], ValueError, "no guard is named"),
        (True, TypeError, "must be a list of names, got bool"),
    ],
)
def test_an_unknown_guard_is_an_error(conn, names, error, says):
    with pytest.raises(error, match=says):
        ConnectionPool(skip_guards=names)
    with pytest.raises(error, match=says):
        conn.execute_query("RETURN 1", skip_guards=names)


def test_a_script_cannot_skip_a_guard(conn):
    with pytest.raises(psycopg.ProgrammingError, match="skip_guards= needs a single statement"):
        conn.execute_query(f"{RANGE}; {RANGE}", skip_guards=["range-of-one"])


def test_the_slow_query_log_names_the_guards_and_no_value(keeping, dsn, graph, caplog):
    query = "RETURN range(1, 1), %s::text"
    with keeping.open(dsn, graph=graph, slow_query=1e-6).connection() as conn:
        caplog.set_level(logging.WARNING, "agensgraph_pool")
        conn.execute_query(query, ["hunter2"])
        conn.execute(query, ["hunter2"])
        conn.execute(f"{RANGE}; RETURN 2")
        conn.execute_query("RETURN 3")
    lines = [line for line in caplog.messages if "RETURN" in line]
    assert ["(changed by the guards range-of-one)" in line for line in lines] == [1, 1, 1, 0]
    assert "hunter2" not in caplog.text


def pointed_at(error):
    """The line's number, and what stands from the caret on."""
    lines = str(error).splitlines()
    n = next(n for n, line in enumerate(lines) if line.startswith("LINE "))
    assert lines[n + 1].strip() == "^"
    return int(lines[n].split()[1][:-1]), lines[n][len(lines[n + 1]) - 1 :]


WRONG = [
    ("MATCH (a) SET a.n = 1\nRETURN nobody.n", None, (2, "nobody.n")),
    ("MATCH (a)\r\n\tRETURN toLower(a.x), toLower(nobody.x)", None, (2, "nobody.x)")),
    ("MATCH (a) RETURN max(a.n), 7 %% %(name)s, nobody", {"name": 1}, (1, "nobody")),
    ("MATCH (a) WHERE a.k IN $keys\nRETURN 'Åsa', nobody", {"keys": [1]}, (2, "nobody")),
    ("MATCH (a %s), (b %s) RETURN nobody, a", [{"}'": 1, "b": 2}, {}], (1, "nobody, a")),
    (
        "MATCH (a) WHERE nobody MATCH (b %s) RETURN a",
        [{"k": 1}],
        (1, "nobody MATCH (b %s) RETURN a"),
    ),
    ("/* a\nb */ RETURN range(1, 1), " + "1, " * 90 + "nobody", None, (2, "nobody")),
    ("SELECT %(first)s::int,\n  %(second)s::int, nobody", {"first": 1, "second": 2}, (2, "nobody")),
]


@pytest.mark.parametrize(("query", "params", "place"), WRONG)
def test_a_servers_error_points_into_the_users_own_text(conn, query, params, place):
    for run in (conn.execute_query, lambda *args: list(conn.stream(*args))):
        with pytest.raises(psycopg.ProgrammingError, match="nobody") as raised:
            run(query, params)
        assert pointed_at(raised.value) == place
        assert "$1" not in str(raised.value)


def test_so_does_the_error_of_a_cursor_a_script_and_executemany(conn):
    query = "MATCH (a) SET a.n = 1\nRETURN toLower(nobody.x)"
    for run, line in [
        (lambda: conn.execute(query), 2),
        (lambda: conn.execute_query(f"{RANGE};\nRETURN toLower(nobody.x)"), 2),
        (lambda: conn.cursor().executemany(query, [(), ()]), 2),
    ]:
        with pytest.raises(psycopg.ProgrammingError) as raised:
            run()
        assert pointed_at(raised.value) == (line, "nobody.x)")


def test_an_error_in_a_pipeline_is_not_shown_in_another_statement(conn):
    with pytest.raises(psycopg.ProgrammingError) as raised, conn.pipeline():
        conn.execute("SELECT pg_sleep(0.1)")
        conn.execute("RETURN 1, nobody")
        conn.execute(RANGE)
    assert pointed_at(raised.value) == (1, "nobody")


def test_the_caret_allows_for_wide_characters_as_libpqs_does(conn):
    shown = []
    for skipped in ([], ["range-of-one"]):
        with pytest.raises(psycopg.ProgrammingError) as raised:
            conn.execute_query("RETURN '그래프', range(1, 1), nobody", skip_guards=skipped)
        shown.append(str(raised.value))
    assert shown[0] == shown[1]


@pytest.mark.parametrize(
    ("query", "params", "place"),
    [
        ("MATCH (a {k: %(key)s})\nSET a.n = %(n)s RETRUN a", {"key": 1, "n": 2}, (2, "RETRUN a")),
        ("MATCH (a) SET a.s = 'one\ntwo', a.n =", None, (2, "")),
        ("RETURN 1; MATCH (a) SET a.n = ; RETURN a", None, (1, "; RETURN a")),
    ],
)
def test_unreadable_cypher_is_called_a_likely_syntax_error_with_a_caret(conn, query, params, place):
    with pytest.raises(errors.UnsafeStatement, match="likely has a syntax error") as raised:
        conn.execute_query(query, params)
    assert pointed_at(raised.value) == place


def test_the_line_of_unreadable_cypher_shows_no_value(conn):
    query = "MATCH (a) SET a.s = {}, a.pin = {} /* {} */ RETRUN {}"
    values = ["hunter2", 4711, "hunter3", "hunter4"]
    for run in (
        lambda: conn.execute_query(sql.SQL(query).format(*values)),
        lambda: psycopg.ClientCursor(conn).execute(query.replace("{}", "%s"), values),
    ):
        with pytest.raises(errors.UnsafeStatement) as raised:
            run()
        assert pointed_at(raised.value) == (1, "RETRUN ?")
        assert "hunter" not in str(raised.value) and "4711" not in str(raised.value)


@pytest.mark.parametrize("name", PROOFS)
def test_whatever_a_guard_writes_has_a_place_in_the_users_text(name):
    query = PROOFS[name].query
    statement = dialect().statement_for(query, PROOFS[name].params)
    if not statement.origin:
        assert statement.text.decode() == query
        return
    starts = {start for start, _ in Tokens(query.encode(), True).spans}
    for start, _ in Tokens(statement.text, True).spans:
        written, offset = statement.origin(start)
        assert written.decode() == query and offset in starts


@pytest.mark.cypher
def test_a_parameter_that_would_crash_the_server_is_refused_at_every_door(keeping, own_server):
    pool = keeping.open(own_server.create_database("g"), graph="g", autocommit=True)
    pool.execute_query("CREATE (:v {a: 1})")
    query = "MATCH (n:v) set /* all */ n+= %s"
    with pool.connection() as conn:
        for send in (conn.execute_query, conn.execute, lambda *args: list(conn.stream(*args))):
            with pytest.raises(errors.ParameterError):
                send(query, (None,))
        with pytest.raises(errors.ParameterError):
            conn.cursor().executemany(query, [("{}",), (None,)])
        assert conn.execute_query("MATCH (n:v) RETURN properties(n)").records == [({"a": 1},)]


@pytest.mark.cypher
@pytest.mark.parametrize("guards", [True, False])
def test_a_null_from_the_data_fails_its_statement_at_every_door(keeping, dsn, guards):
    pool = keeping.open(dsn, graph="moviekb", autocommit=True, guard_updates=guards)
    pool.execute_query("CREATE (:v {a: 1})")
    query = "MATCH (n:v) SET n += n.missing"
    with pool.connection() as conn:
        for send in (
            conn.execute_query,
            conn.execute,
            lambda text: list(conn.stream(text)),
            lambda text: conn.execute_query(f"SELECT 1; {text}"),
            lambda text: conn.cursor().executemany(text, [(), ()]),
        ):
            with pytest.raises(psycopg.DataError, match="NULL or not a map"):
                send(query)
        assert conn.execute_query("MATCH (n:v) RETURN properties(n)").records == [({"a": 1},)]


@pytest.mark.cypher
def test_a_cursor_made_by_hand_cannot_bypass_the_guard(dsn):
    with ConnectionPool(dsn, graph="moviekb", min_size=1) as pool, pool.connection() as conn:
        conn.execute("CREATE (:counter {n: 0})")
        for kind in (psycopg.Cursor, psycopg.ClientCursor):
            assert kind(conn).execute("MATCH (c) RETURN count(c)").fetchone() == (1,)
            with pytest.raises(errors.ParameterError, match="must be a map"):
                kind(conn).execute("MATCH (c) SET c += NULL")
            cursor = kind(conn).execute("MATCH (c:counter) SET c.n = c.n + 1")
            assert b"WHERE false" in cursor._query.query
