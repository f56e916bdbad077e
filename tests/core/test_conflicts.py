"""A Cypher write that loses a race in the middle of a transaction."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import psycopg
import pytest
from psycopg import IsolationLevel
from psycopg.conninfo import make_conninfo
from psycopg.errors import DeadlockDetected, InFailedSqlTransaction, SerializationFailure

from agensgraph_pool import ConnectionPool
from agensgraph_pool.testing import PgBouncer, Proxy
from tests.driving import ask, backends, eventually, value

pytestmark = pytest.mark.cypher

SELL = "MATCH (p:product {id: 1}) SET p.sold = p.sold + 1"
SOLD = "MATCH (p:product {id: 1}) RETURN p.sold"
ORDER = "INSERT INTO orders DEFAULT VALUES"


@pytest.fixture
def dsn(dsn, graph):
    ask(
        dsn,
        f"""CREATE TABLE orders (n serial); SET graph_path = {graph};
        CREATE (:product {{id: 1, sold: 0}}), (:product {{id: 2, sold: 0}});
        CREATE UNIQUE PROPERTY INDEX ON product (id)""",
    )
    return dsn


@pytest.fixture
def lose(dsn, graph):
    """Runs a statement into the locks of another client's, which then commits."""

    def lose(conn, statement, winning=SELL):
        with ThreadPoolExecutor(1) as thread, psycopg.connect(dsn) as winner:
            winner.execute(f"SET graph_path = {graph}; {winning}")
            losing = thread.submit(conn.execute_query, statement)
            eventually(lambda: losing.done() or backends(dsn, "wait_event_type = 'Lock'"))
        return losing.result()

    return lose


@pytest.mark.parametrize("pooled", [False, True])
def test_orders_for_one_product_are_all_stored(keeping, server, dsn, graph, pooled):
    def order(_):
        with pool.connection() as conn:
            conn.execute(ORDER)
            conn.execute_query(SELL)

    with ExitStack() as stack, ThreadPoolExecutor(8) as threads:
        route = stack.enter_context(PgBouncer(server)).dsn_for(dsn) if pooled else dsn
        pool = keeping.open(route, 8, graph=graph)
        list(threads.map(order, range(120)))
        assert pool.execute_query(SOLD).records == [(120,)]
    assert ask(dsn, "SELECT count(*) FROM orders") == 120


@pytest.mark.parametrize(
    ("winning", "losing", "rows"),
    [
        (SELL, SELL + " RETURN p.sold", [(2,)]),
        (SELL, "MATCH (p:product {id: 1}) REMOVE p.id RETURN p.sold", [(1,)]),
        (SELL, "MATCH (p:product {id: 1}) DETACH DELETE p", []),
        ("MATCH (p:product {id: 1}) DETACH DELETE p", SELL + " RETURN p.sold", []),
        ("CREATE (:product {id: 3, sold: 7})", "MERGE (p:product {id: 3}) RETURN p.sold", [(7,)]),
        ("CREATE (:fresh)", "CREATE (n:fresh {id: 1}) RETURN n.id", [(1,)]),
    ],
)
def test_each_kind_of_conflict_is_retried_with_all_that_came_before(
    keeping, dsn, graph, lose, winning, losing, rows
):
    with keeping.open(dsn).connection(settings={"app.user": "given"}, graph=graph) as conn:
        conn.execute(ORDER)
        with conn.transaction():
            conn.execute("SET LOCAL app.\"user\" = 'by hand'")
            assert lose(conn, losing, winning).records == rows
            assert value(conn, "SELECT current_setting('app.user')") == "by hand"
    assert ask(dsn, "SELECT count(*) FROM orders") == 1


@pytest.mark.parametrize("chosen_by", ["attribute", "statement", "default"])
def test_a_conflict_under_one_snapshot_aborts_the_transaction(keeping, dsn, graph, lose, chosen_by):
    default = r"-c default_transaction_isolation=repeatable\ read" * (chosen_by == "default")
    with keeping.open(make_conninfo(dsn, options=default), graph=graph).connection() as conn:
        if chosen_by == "attribute":
            conn.set_isolation_level(IsolationLevel.REPEATABLE_READ)
        elif chosen_by == "statement":
            conn.execute("SET TRANSACTION ISOLATION LEVEL SERIALIZABLE")
        conn.execute(ORDER)
        pytest.raises(SerializationFailure, lose, conn, SELL)
        pytest.raises(InFailedSqlTransaction, conn.execute, ORDER)
        conn.rollback()


def test_only_the_first_32_writes_get_a_savepoint(keeping, dsn, graph, lose):
    with keeping.open(dsn, graph=graph).connection() as conn:
        for earlier in (32, 31):
            conn.execute(ORDER)
            for _ in range(earlier):
                conn.execute_query("MATCH (p:product {id: 2}) SET p.sold = p.sold + 1")
            with pytest.raises(SerializationFailure) if earlier == 32 else ExitStack():
                lose(conn, SELL)
            conn.rollback()


def test_a_conflict_in_a_pipeline_is_not_retried(dsn, graph, lose):
    with ConnectionPool(dsn, graph=graph) as pool, pool.connection() as conn:

        def in_pipeline(statement):
            with conn.pipeline():
                conn.execute(ORDER)
                conn.execute_query(statement)

        pytest.raises(SerializationFailure, lose, SimpleNamespace(execute_query=in_pipeline), SELL)
        conn.rollback()


def test_a_deadlock_is_not_retried_alone(dsn, graph):
    def sell(conn, product):
        try:
            conn.execute_query(SELL.replace("1", str(product), 1))
        except DeadlockDetected:
            conn.rollback()
            return "deadlock"
        conn.commit()
        return "sold"

    quick = make_conninfo(dsn, options="-c deadlock_timeout=50ms")
    with ConnectionPool(quick, graph=graph) as pool, ThreadPoolExecutor(2) as threads:
        conns = [pool.getconn(10), pool.getconn(10)]
        conns[0].execute_query(SELL)
        conns[1].execute_query(SELL.replace("1", "2", 1))
        assert sorted(threads.map(sell, conns, [2, 1])) == ["deadlock", "sold"]


def test_another_error_still_aborts_and_the_savepoint_costs_no_round_trip(keeping, dsn, graph):
    with Proxy(dsn) as proxy, keeping.open(proxy.dsn, graph=graph).connection() as conn:
        conn.execute(ORDER)
        before = proxy.round_trips
        conn.execute_query(SELL)
        assert proxy.round_trips - before == 1
        pytest.raises(psycopg.DataError, conn.execute_query, SELL + " / 0")
        pytest.raises(InFailedSqlTransaction, conn.execute, ORDER)
        conn.rollback()


def test_run_transaction_repeats_a_conflict_that_sqlalchemy_has_wrapped(dsn, graph):
    sqlalchemy = pytest.importorskip("sqlalchemy")
    from agensgraph_sqlalchemy import session_on

    def work(conn):
        tries.append(codes.pop())
        session_on(conn).execute(sqlalchemy.text(ORDER))
        if tries[-1]:
            fail = f"DO $$ BEGIN RAISE SQLSTATE '{tries[-1]}'; END $$"
            session_on(conn).execute(sqlalchemy.text(fail))

    with ConnectionPool(dsn, graph=graph) as pool:
        codes, tries = [None, "22012", None, "40P01", "40001"], []
        pool.run_transaction(work)
        pytest.raises(sqlalchemy.exc.DataError, pool.run_transaction, work)
    assert (len(tries), ask(dsn, "SELECT count(*) FROM orders")) == (4, 1)
