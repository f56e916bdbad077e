"""An engine from a URL."""

import pytest
import sqlalchemy
from psycopg.conninfo import conninfo_to_dict
from sqlalchemy import NullPool, QueuePool, StaticPool, event, exc, func, select, text
from sqlalchemy.orm import Session

from agensgraph_pool import ConnectionPool, errors
from agensgraph_pool.testing import Proxy
from agensgraph_sqlalchemy import execute_query, pool_of
from tests.driving import ask, backends, eventually

NOWHERE = "postgresql+agensgraph_pool://ada@127.0.0.1:1/shop"


def one(engine, query):
    with engine.connect() as connection:
        return connection.scalar(text(query))


# The engine's own pool.


def test_it_connects_at_first_use_and_again_after_dispose(stack, dsn, url):
    engine = stack.from_url(url)
    pool, copy = pool_of(engine), engine.execution_options(deadline=30)
    for _ in range(2):
        eventually(lambda: backends(dsn) == 0)
        assert one(engine, "SELECT 1") == one(copy, "SELECT 1") == 1
        assert backends(dsn) >= 1
        engine.dispose()
        assert pool_of(engine) is pool_of(copy) is pool
    assert stack.finish(pool.execute_query("SELECT 1")).records == [(1,)]


def test_a_missing_database_fails_the_first_use_at_once(stack, url):
    with pytest.raises(exc.OperationalError, match='"missing" does not exist'):
        stack.from_url(url.set(database="missing")).connect()


def test_a_first_use_does_not_wait_for_a_database_that_is_down(stack, own_server):
    engine = stack.from_url(
        "postgresql+agensgraph_pool://", connect_args=conninfo_to_dict(own_server.dsn)
    )
    own_server.stop()
    for _ in range(2):
        with pytest.raises(exc.OperationalError) as down:
            engine.connect()
        assert not isinstance(down.value.orig, errors.PoolTimeout)
    own_server.start()
    assert one(engine, "SELECT 1") == 1


def test_a_pool_with_no_limit_grows_on_demand(stack, dsn, url):
    engine = stack.from_url(url, max_overflow=-1, connect_args={"options": "-c work_mem=77MB"})
    with engine.connect(), engine.connect():
        assert one(engine, "SHOW work_mem") == "77MB"
    assert 3 <= backends(dsn) <= 6


def test_a_url_can_be_given_a_pool(url, dsn):
    with ConnectionPool(dsn) as pool:
        engine = sqlalchemy.create_engine("postgresql+agensgraph_pool://", pool=pool)
        assert (pool_of(engine), one(engine, "SELECT 1")) == (pool, 1)


def test_pool_of_refuses_another_engine():
    with pytest.raises(TypeError, match="URL begins with postgresql"):
        pool_of(sqlalchemy.create_engine("sqlite://"))


# Options.


def test_the_query_string_has_options_of_the_pool_and_of_libpq(stack, url, graph):
    query = {"max_size": "3", "application_name": "till", "graph": graph}
    engine = stack.from_url(
        url.update_query_dict({k: v for k, v in query.items() if v}), deadline=1
    )
    assert (pool_of(engine).max_size, pool_of(engine).graph) == (3, graph)
    assert one(engine, "SHOW application_name") == "till"
    with pytest.raises(exc.OperationalError) as late:
        one(engine, "SELECT pg_sleep(30)")
    assert isinstance(late.value.orig, errors.DeadlineExceeded)


@pytest.mark.parametrize(
    ("given", "option", "value"),
    [
        ({}, "min_size", 1),
        ({"pool_size": 20}, "min_size", 1),
        ({"pool_size": 20}, "max_size", 30),
        ({"pool_size": "2", "max_overflow": "0"}, "max_size", 2),
        ({"max_overflow": 1, "poolclass": QueuePool, "pool_use_lifo": True}, "max_size", 6),
        ({"max_overflow": -1}, "max_size", 2**18),
        ({"pool_size": 0}, "max_size", 2**18),
        ({"pool_timeout": 2.5}, "timeout", 2.5),
        ({"pool_recycle": 280}, "max_lifetime", 280),
        ({"pool_recycle": -1}, "max_lifetime", 3600),
        ({"pool_pre_ping": True}, "check_connections", True),
        ({"pool_pre_ping": "false"}, "check_connections", False),
        ({"poolclass": NullPool}, "min_size", 0),
        ({"connect_args": {"slow_query": 2}}, "slow_query", 2),
    ],
)
def test_sqlalchemy_s_pool_arguments_are_translated(stack, given, option, value):
    assert getattr(pool_of(stack.from_url(NOWHERE, **given)), option) == value


@pytest.mark.parametrize("live_is_first", [False, True])
def test_every_host_of_the_url_is_tried(stack, dsn, url, live_is_first):
    with Proxy(dsn) as proxy:
        dead = "{host}:{port}".format(**conninfo_to_dict(proxy.dsn))
    hosts = [f"{url.host}:{url.port}", dead][:: 1 if live_is_first else -1]
    listed = url._replace(host=None, port=None).update_query_pairs([("host", hosts)])
    assert one(stack.from_url(listed), "SELECT 1") == 1
    pool = stack.pool(listed.render_as_string(hide_password=False))
    assert stack.finish(pool.execute_query("SELECT 1")).records == [(1,)]


def test_listeners_give_each_new_connection_its_arguments_and_each_checkout_its_set_up(stack, url):
    engine, asked = stack.from_url(url, pool_size=1, max_overflow=0), []

    @event.listens_for(engine, "do_connect")
    def name(dialect, record, args, params):
        asked.append(params["dbname"])
        params["application_name"] = "fresh token"

    @event.listens_for(engine, "connect")
    def set_up(connection, record):
        connection.cursor().execute("SET work_mem = '77MB'")
        connection.commit()

    for _ in range(3):
        assert one(engine, "SHOW application_name") == "fresh token"
        assert one(engine, "SHOW work_mem") == "77MB"
    assert asked == [url.database]


def test_parameters_are_hidden_unless_asked_for(stack):
    assert stack.from_url(NOWHERE).hide_parameters
    assert not stack.from_url(NOWHERE, hide_parameters=False).hide_parameters


@pytest.mark.cypher
def test_a_guard_can_be_skipped_in_the_url_or_for_one_statement(stack, url):
    query, url = "RETURN range(1, 1)", url.update_query_dict({"graph": "moviekb"})
    with Session(stack.from_url(url)) as session:
        assert execute_query(session, query).records == [([1],)]
        assert execute_query(session, query, skip_guards=["range-of-one"]).records == [([],)]
    with stack.from_url(url.update_query_dict({"skip_guards": "range-of-one"})).connect() as conn:
        assert execute_query(conn, query).records == [([],)]


@pytest.mark.parametrize(
    ("query", "given", "message"),
    [
        ("?max_size=many", {}, "max_size must be a whole number"),
        ("?grahp=shop", {}, "unknown connection option 'grahp'"),
        ("?skip_guards=nothing", {}, "nothing"),
        ("?deadline=5", {}, "deadline"),
        ("", {"poolclass": StaticPool}, "any poolclass= but"),
        ("", {"creator": lambda: None}, "leave out creator="),
        ("", {"pool_reset_on_return": "commit"}, "rolls it back"),
        ("", {"pool": NullPool(lambda: None)}, "got NullPool"),
    ],
)
def test_what_cannot_work_is_refused_when_the_engine_is_made(stack, query, given, message):
    with pytest.raises((TypeError, ValueError), match=message):
        stack.from_url(NOWHERE + query, **given)


# A graph that does not exist yet.


@pytest.mark.cypher
def test_no_cypher_reaches_another_graph_while_the_url_s_is_missing(stack, dsn, url):
    engine = stack.from_url(url.update_query_dict({"graph": "shop"}))
    with engine.begin() as connection:
        assert connection.scalar(select(func.abs(-1))) == 1
        execute_query(connection, "CREATE GRAPH other")
        with pytest.raises(exc.DBAPIError, match="graph_path"), connection.begin_nested():
            execute_query(connection, "CREATE (:lost)")
        execute_query(connection, "CREATE GRAPH shop")
        execute_query(connection, "CREATE (:film)")
    assert ask(dsn, "SELECT count(*) FROM shop.film") == 1
    assert one(engine, "SHOW graph_path") == "shop"


@pytest.mark.cypher
def test_sql_works_at_each_checkout_while_the_url_s_graph_is_missing(stack, url):
    engine = stack.from_url(url.update_query_dict({"graph": "shop", "max_size": "1"}))
    assert [one(engine, "SELECT 1") for _ in range(3)] == [1] * 3


@pytest.mark.cypher
def test_a_missing_graph_never_falls_back_to_the_server_s_default(stack, url):
    given = {"graph": "shop", "options": "-c graph_path=moviekb"}
    with pytest.raises(exc.OperationalError) as missing:
        stack.from_url(url.update_query_dict(given)).connect()
    assert isinstance(missing.value.orig, errors.GraphNotFound)
