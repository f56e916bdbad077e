"""The official driver's connection class, under the pool's promises."""

import gc
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from agensgraph_pool import ConnectionPool, Deadline, errors
from agensgraph_pool.testing import PgBouncer
from tests.driving import ask, value

pytestmark = pytest.mark.cypher

NAMES = "MATCH (n:person) RETURN n.name AS name ORDER BY name"
CREATE = "CREATE (n:person {name: %s}) RETURN n"


@pytest.fixture
def dsn(dsn):
    ask(dsn, "SET graph_path = moviekb; CREATE VLABEL person; CREATE ELABEL knows")
    ask(dsn, "CREATE GRAPH b; SET graph_path = b; CREATE VLABEL other; CREATE VLABEL person")
    return dsn


@pytest.fixture
def open_pool(dsn, pools, driver):
    kind = driver.AsyncConnection if pools.loop else driver.Connection
    return lambda dsn=dsn, **options: pools.open(
        dsn, graph="moviekb", connection_class=kind, **options
    )


def names(pool, **options):
    return [name for (name,) in pool.execute_query(NAMES, **options).records]


@pytest.mark.parametrize("way", ["direct", "autocommit", "pooler"])
def test_its_queries_counts_labels_loads_and_streams(open_pool, driver, server, dsn, way, request):
    if way == "pooler":
        request.addfinalizer((bouncer := PgBouncer(server, "transaction").__enter__()).close)
        dsn = bouncer.dsn_for(dsn)
    pool = open_pool(dsn, autocommit=way != "direct")
    for graph in (None, "b"):
        with pool.connection(deadline=Deadline(20), graph=graph) as conn:
            result = conn.execute_query(CREATE, ["a"], counts_=True)
            assert isinstance(result.records[0][0], driver.Vertex)
            assert result.counts[:2] == (1, 0) or way == "pooler"
            assert ("other" in [label.name for label in conn.labels()]) == (graph == "b")
            conn.ensure_indexes([driver.DesiredIndex("person", ("name",), unique=True)])
            assert conn.load_vertices("person", [{"name": "b"}]) == 1
            assert conn.element_counts()["person"] == 2
            assert "name" in [shape.name for shape in conn.describe().properties["person"]]
            with conn.transaction():
                update = conn.execute_query("MATCH (n:person) SET n.n = 0", counts_=True)
                assert update.counts == (0, 0, 0, 0, 2)
                rows = [{"name": "b", "n": 1}, {"name": "c"}]
                assert conn.upsert_vertices("person", "name", rows, on_existing="update") == (1, 1)
                assert list(conn.stream(NAMES, size=2)) == [("a",), ("b",), ("c",)]
        assert names(pool, graph=graph) == ["a", "b", "c"]


def test_what_it_stored_through_its_own_connection_is_found(open_pool, driver, dsn):
    with driver.connect(dsn) as own:
        own.graph("moviekb")
        own.execute_query("CREATE (:person {name: %s, tags: %s})", ["123", []])
    query = "MATCH (n:person) WHERE n.name = %s AND n.tags = %s RETURN n.name"
    assert open_pool().execute_query(query, ["123", []]).records == [("123",)]


def test_its_read_only_transaction_refuses_every_write(open_pool):
    pool = open_pool()
    pool.execute_query(CREATE, ["a"])
    with pool.connection() as conn:
        for write in ("CREATE (:person)", "MATCH (n) SET n.name = 'x'", "MATCH (n) DELETE n"):
            with pytest.raises(psycopg.Error, match="read-only"):
                with conn.read_only_transaction(allow_server_programs=True):
                    conn.execute_query(write)
        with conn.read_only_transaction(allow_server_programs=True):
            assert conn.execute_query(NAMES).records == [("a",)]
        conn.execute_query(CREATE, ["b"])
    assert names(pool) == ["a", "b"]


def test_a_failed_pipeline_is_run_again_one_by_one(open_pool):
    pool = open_pool()
    pool.execute_query("SELECT 1")  # Its reset's replies are still unread.
    with pytest.raises(psycopg.errors.DivisionByZero), pool.connection() as conn:
        conn.pipeline_query([("SELECT 1", None), ("SELECT 1 / 0", None)])


def test_the_deadline_holds_over_its_own(open_pool, driver):
    pool = open_pool()
    for deadline in (Deadline(0.3), driver.Deadline(0.3)):
        with pytest.raises(errors.DeadlineExceeded):
            with pool.connection(deadline=deadline) as conn, conn.deadline(60):
                conn.execute_query("SELECT pg_sleep(30)")
    with pytest.raises(errors.DeadlineExceeded), pool.scope(0.3), pool.connection() as conn:
        with conn.transaction():
            list(conn.stream("SELECT pg_sleep(30)"))
    assert pool.execute_query("SELECT 1", deadline=driver.Deadline(None)).records == [(1,)]


def test_the_guards_hold(open_pool):
    pool = open_pool(size=4)
    pool.execute_query("CREATE (:person {n: 0})")
    with pytest.raises((errors.UnsafeStatement, errors.ParameterError)):
        pool.execute_query("MATCH (a) SET a += %s", [None])
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(pool.execute_query, ["MATCH (p:person) SET p.n = p.n + 1"] * 40))
    assert pool.execute_query("MATCH (p:person) RETURN p.n").records == [(40,)]


def test_nothing_of_one_borrower_reaches_the_next(open_pool, driver):
    pool = open_pool()
    with pool.connection(settings={"app.tenant": "b"}) as first:
        first.graph("b")
        first.listen("feed")
        first.execute("SET work_mem = '77MB'")
        first.adapters.register_loader("int4", psycopg.types.string.TextLoader)
        assert value(first, "SELECT current_setting('app.tenant')") == "b"
    with pool.connection() as conn:
        assert (conn.label_table.graph, conn.listening()) == (None, [])
        assert value(conn, "SHOW work_mem") != "77MB" and value(conn, "SELECT 1") == 1
        assert not value(conn, "SELECT current_setting('app.tenant', true)")
        assert value(conn, "SHOW graph_path") == "moviekb"
    with pytest.raises(errors.ReleasedConnection):
        first.load_vertices("person", [{}])


def load_labels(conn):
    conn.refresh_labels()


@pytest.mark.parametrize(
    "hooks",
    [
        {},
        {"configure": load_labels},
        {"setup": load_labels},
        {"configure": lambda conn: conn.graph("moviekb")},
    ],
)
def test_labels_and_loads_follow_the_borrows_graph(open_pool, hooks):
    pool = open_pool(**hooks)

    def store(conn, name):
        conn.load_vertices("person", [{"name": name}])
        conn.refresh_labels()
        found = conn.execute_query("MATCH (n) RETURN n", binary_=True).records
        assert {vertex.label for (vertex,) in found} == {"person"}

    with pool.scope(graph="b"), pool.connection() as conn:
        store(conn, "b1")
    with pool.connection() as conn:
        store(conn, "m1")
        conn.use_graph("b")
        store(conn, "b2")
        conn.graph(None)
        store(conn, "m2")
    with pool.connection() as conn:
        conn.graph("b")
        conn.set_isolation_level(psycopg.IsolationLevel.SERIALIZABLE)
        assert conn.label_table.graph == conn.graph_name == "b"
        conn.rollback()
        with pytest.raises(errors.GraphNotFound):
            conn.graph("missing")
        conn.detach()
        store(conn, "b3")
    assert (names(pool), names(pool, graph="b")) == (["m1", "m2"], ["b1", "b2", "b3"])


def test_a_restart_costs_no_error(open_pool, own_server):
    pool = open_pool(own_server.create_database("moviekb"))
    pool.run_transaction(lambda conn: conn.execute_query(CREATE, ["a"]))
    own_server.restart()
    assert (names(pool), pool.generation) == (["a"], 1)


def test_a_swallowed_error_is_not_committed_in_silence(open_pool):
    with pytest.raises(errors.TransactionAborted), open_pool().connection() as conn:
        conn.execute_query(CREATE, ["a"])
        with pytest.raises(psycopg.DataError):
            conn.execute_query("SELECT 1 / 0")


def test_a_fastapi_route_commits_and_returns_its_values(driver, dsn):
    from fastapi import FastAPI
    from fastapi.testclient import TestClient

    from agensgraph_fastapi import Conn, pool_lifespan, readiness
    from agensgraph_pool import AsyncConnectionPool

    pool = AsyncConnectionPool(dsn, graph="moviekb", connection_class=driver.AsyncConnection)
    app = FastAPI(lifespan=pool_lifespan(pool, deadline=1.5))
    app.get("/ready")(readiness)

    @app.post("/run")
    async def run(query: str, conn: Conn):
        return (await conn.execute_query(query)).records

    with TestClient(app) as client:
        assert client.get("/ready").status_code == 200
        assert client.post("/run", params={"query": "SELECT pg_sleep(30)"}).status_code == 504
        query = "CREATE p = (a:person {name: 'a'})-[r:knows]->(:person) RETURN id(a), a, r, p"
        ((id, vertex, edge, path),) = client.post("/run", params={"query": query}).json()
    assert vertex == {"id": id, "label": "person", "properties": {"name": "a"}} and id == "3.1"
    assert (edge["start"], path["vertices"][0], path["edges"]) == (id, vertex, [edge])
    assert ask(dsn, "SELECT count(*) FROM moviekb.person") == 2


def test_sqlalchemy_shares_its_transaction(driver, dsn):
    import sqlalchemy as sa

    from agensgraph_sqlalchemy import create_engine, execute_query

    table = sa.Table("t", sa.MetaData(), sa.Column("s", sa.Text), sa.Column("j", sa.JSON))
    with ConnectionPool(dsn, min_size=1, connection_class=driver.Connection) as pool:
        with create_engine(pool, graph="b").begin() as conn:
            table.create(conn)
            conn.execute(table.insert(), [{"s": "1", "j": {"a": []}}] * 2)
            assert conn.execute(table.select()).all() == [("1", {"a": []})] * 2
            assert isinstance(execute_query(conn, CREATE, ["a"]).records[0][0], driver.Vertex)
        assert names(pool, graph="b") == ["a"]


def test_borrows_that_load_labels_leave_nothing_behind(open_pool):
    def objects_after(borrows):
        for _ in range(borrows):
            with pool.connection() as conn:
                conn.refresh_labels()
                conn.execute_query("MATCH p = (:person)-[:knows]->() RETURN p", binary_=True)
        gc.collect()
        gc.collect()
        return len(gc.get_objects())

    pool = open_pool()
    before = objects_after(20)
    assert objects_after(100) - before < 300
