"""Wrong options and connection strings are refused, with the reason and no secret."""

import math
import time
import traceback
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
from psycopg import sql
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from agensgraph_pool import AsyncConnectionPool, ConnectionPool, Deadline, errors
from agensgraph_pool.testing import Proxy, Server
from tests.driving import ask, value

SECRET = "s3cr3t-word"


def failure_of_open(pools, conninfo, **options):
    pool = pools.make(conninfo, **options)
    began = time.monotonic()
    with pytest.raises(psycopg.OperationalError) as caught:
        pool.open(wait=True)
    assert time.monotonic() - began < 5
    assert pool.closed
    assert SECRET not in "".join(traceback.format_exception(caught.value))
    return caught.value


def test_open_reports_a_refused_port(pools, dsn):
    with Proxy(dsn) as proxy:
        closed = make_conninfo(proxy.dsn, password=SECRET)
    assert "refused" in str(failure_of_open(pools, closed))


def test_open_reports_a_wrong_password(pools):
    with Server(password="right") as server:
        error = failure_of_open(pools, make_conninfo(server.dsn, password=SECRET))
    assert "password authentication failed" in str(error)


def test_open_reports_a_missing_database(pools, dsn):
    assert '"nowhere" does not' in str(failure_of_open(pools, make_conninfo(dsn, dbname="nowhere")))


def test_open_reports_a_missing_graph_or_a_server_without_graphs(pools, dsn, graph):
    error = failure_of_open(pools, dsn, graph="nowhere")
    assert isinstance(error, errors.GraphNotFound)
    assert ("'nowhere' does not exist" if graph else "plain PostgreSQL") in str(error)


def test_open_reports_a_failing_configure(pools, dsn):
    error = failure_of_open(pools, dsn, configure=lambda conn: conn.execute("SET nonsense = 1"))
    assert "configure=" in str(error)
    assert "nonsense" in str(error)


def test_a_failing_configure_gives_no_parameter_away(pools, dsn):
    cast = "SELECT %s::text::int"
    error = failure_of_open(pools, dsn, configure=lambda conn: conn.execute(cast, ["k3y"]))
    assert "InvalidTextRepresentation" in str(error) and "k3y" not in str(error)
    assert "k3y" in str(error.__cause__)


def test_a_missing_graph_on_a_borrow_runs_nothing_and_keeps_the_connection(pools, dsn, stored):
    pool = pools.open(dsn, autocommit=True)
    with pytest.raises(errors.GraphNotFound, match="nowhere"):
        pool.execute_query("INSERT INTO t VALUES (1)", graph="nowhere")
    with pool.connection() as conn, conn.transaction():
        with pytest.raises(errors.GraphNotFound, match="nowhere"):
            conn.graph("nowhere")
        conn.execute("INSERT INTO t VALUES (2)")
    assert (stored(), pool.get_stats()["returns_bad"]) == ([2], 0)


@pytest.mark.cypher
def test_a_graph_dropped_under_an_open_pool_is_named_until_it_is_back(pools, dsn):
    pool = pools.open(dsn, graph="moviekb")
    ask(dsn, "DROP GRAPH moviekb CASCADE")
    for _ in range(3):
        with pytest.raises(errors.GraphNotFound, match="moviekb"):
            pool.execute_query("MATCH (n) RETURN n")
    ask(dsn, "CREATE GRAPH moviekb")
    assert pool.execute_query("MATCH (n) RETURN n").records == []


@pytest.mark.cypher
@pytest.mark.parametrize(
    "name", ["Mixed Case", "a'; DROP GRAPH moviekb; --", "a\\b,$1%s", "é" * 31]
)
def test_any_graph_name_stays_a_name(keeping, dsn, name):
    ask(dsn, sql.SQL("CREATE GRAPH {}").format(sql.Identifier(name)))
    own, other = keeping.open(dsn, graph=name), keeping.open(dsn, graph="moviekb")
    for _ in range(2):
        assert own.execute_query("SHOW graph_path").records == [(name,)]
        assert other.execute_query("SHOW graph_path", graph=name).records == [(name,)]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"min_size": 17}, "max_size"),
        ({"min_size": -1}, "min_size"),
        ({"min_size": 0, "max_size": 0}, "max_size"),
        ({"max_size": "many"}, "max_size"),
        ({"max_size": 4.5}, "max_size"),
        ({"timeout": 0}, "timeout"),
        ({"max_lifetime": math.nan}, "max_lifetime"),
        ({"check_connections": "maybe"}, "check_connections"),
        ({"graph": "g" * 64}, "63"),
        ({"kwargs": {"autocomit": True}}, "autocomit"),
    ],
)
def test_impossible_options_are_refused_where_they_are_given(options, cause):
    with pytest.raises(ValueError, match=cause):
        ConnectionPool("", **options)


@pytest.mark.parametrize("seconds", [0, -1, math.nan, "soon", True])
def test_impossible_budgets_are_refused(seconds):
    with pytest.raises(ValueError, match="seconds"):
        Deadline(seconds)
    with pytest.raises(ValueError, match="timeout"):
        ConnectionPool("").connection(timeout=seconds)


def test_a_number_in_place_of_a_deadline_is_refused(pools, dsn):
    with pytest.raises(TypeError, match="a deadline must be a number of seconds"):
        pools.open(dsn).execute_query("SELECT 1", deadline=[5])


@pytest.mark.parametrize("name", ["configure", "setup", "reset"])
def test_a_hook_of_the_wrong_kind_is_refused(name):
    async def awaited(conn):
        pass

    with pytest.raises(TypeError, match=f"{name}=.*plain `def`"):
        ConnectionPool("", **{name: awaited})
    with pytest.raises(TypeError, match=f"{name}=.*`async def`"):
        AsyncConnectionPool("", **{name: print})


@pytest.mark.parametrize(
    "conninfo",
    [
        f"password=two {SECRET}",
        f"postgresql://me:a@{SECRET}@127.0.0.1/db",
        f"postgresql://me:{SECRET}/x@127.0.0.1/db",
        f"postgresql://me:12/{SECRET}@127.0.0.1/db",
        f"postgresql://me:{SECRET}%zz@127.0.0.1/db",
        f"mysql://me:{SECRET}@127.0.0.1/db",
    ],
)
def test_a_malformed_connection_string_is_refused_without_being_shown(conninfo):
    with pytest.raises(ValueError, match="malformed") as caught:
        ConnectionPool(conninfo)
    assert SECRET not in "".join(traceback.format_exception(caught.value))


URL = f"postgresql://me:{SECRET}@127.0.0.1/db"


@pytest.mark.parametrize(
    ("conninfo", "cause"),
    [
        (f"{URL}?ssl=require", "`ssl`: write `sslmode`"),
        (f"{URL}?sslmode=require&pgbouncer=true", "`pgbouncer`: remove it"),
        (f"{URL}?schema=public", "search_path"),
        (f"{URL}?sslMode=require", "did you mean `sslmode`"),
        (f"{URL}?options=-c search_path=a", "%3D for `=` and %20 for a space"),
        (f"{URL}?colour=red", "does not know one of its options"),
        (f"database=db password={SECRET}", "`dbname`"),
        (f"password=two {SECRET.replace('-', '')}=x", "single quotes"),
        (f'"{URL}"', "in quotes"),
        (f"'{URL}?sslmode=require'\n", "in quotes"),
        (f'"host=127.0.0.1 password={SECRET}"', "in quotes"),
        (f"jdbc:{URL}", "JDBC"),
        (f"psql '{URL}'", "psql command"),
        (f"DATABASE_URL={URL}", "name of a variable"),
        (f"mysql://me:{SECRET}@127.0.0.1/db", "begin with postgresql://"),
        (f"Host=127.0.0.1;Password={SECRET}", "separated by `;`"),
        (f"host=127.0.0.1;password={SECRET}", "separated by `;`"),
        (f"postgresql://me:{SECRET}@127.0.0.1:${{PORT}}/db", "not expanded"),
        (f"postgresql://me:a@{SECRET}@127.0.0.1/db", "percent-encoded"),
    ],
)
def test_a_refused_connection_string_is_told_its_real_fault(conninfo, cause):
    with pytest.raises(ValueError, match=cause) as caught:
        ConnectionPool(conninfo)
    assert "s3cr3t" not in "".join(traceback.format_exception(caught.value))


def test_a_password_read_from_a_file_may_end_in_a_newline():
    with Server(password=SECRET) as server:
        for ending in ("\n", "\r\n"):
            conninfo = make_conninfo(server.dsn, password=SECRET + ending)
            with ConnectionPool(lambda conninfo=conninfo: conninfo) as pool:
                assert pool.execute_query("SELECT 1").records == [(1,)]


@pytest.mark.parametrize("where", ["connection string", "configure"])
def test_hooks_and_settings_work_without_standard_conforming_strings(keeping, dsn, where):
    def configure(conn):
        if where == "configure":
            conn.execute("SET standard_conforming_strings = off")
        conn.execute("SELECT set_config('app.path', %s, false)", (text,))

    text = "C:\\it's\\"
    if where != "configure":
        dsn = make_conninfo(dsn, options="-c standard_conforming_strings=off")
    pool = keeping.open(dsn, configure=configure)
    query = r"SELECT current_setting('app.path'), current_setting('app.own'), 'O\'Hara', %s::int"
    for _ in range(3):
        found = pool.execute_query(query, (1,), settings={"app.own": text}).records
        assert found == [(text, text, "O'Hara", 1)]


@pytest.mark.cypher
def test_an_escaped_quote_hides_no_update_from_the_guard(dsn, graph):
    def increment(_):
        pool.execute_query(r"MATCH (c:counter) WHERE c.name = 'O\'Hara' SET c.n = c.n + 1")

    dsn = make_conninfo(dsn, options="-c standard_conforming_strings=off")
    with ConnectionPool(dsn, graph=graph, min_size=4, max_size=4) as pool:
        pool.execute_query("CREATE (:counter {name: %s, n: 0})", ("O'Hara",))
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(increment, range(200)))
        assert pool.execute_query("MATCH (c:counter) RETURN c.n").records == [(200,)]


def test_settings_work_as_people_type_them(pools, dsn):
    url = "postgresql://{user}@{host}:{port}/{dbname}\n".format(**conninfo_to_dict(dsn))
    pool = pools.open(url, "2", timeout="5", check_connections="false", autocommit="True")
    with pool.connection(deadline=Deadline("2.5")) as conn:
        assert (value(conn, "SELECT 1"), conn.autocommit) == (1, True)
    assert (pool.max_size, pool.timeout, pool.check_connections) == (2, 5, False)
