import itertools

import pytest

from agensgraph_pool import Deadline
from agensgraph_pool.testing import PgBouncer, Proxy


def lone_query(pool, query):
    pool.execute_query(query, (1,), Deadline(30))


def query_in_a_block(pool, query):
    with pool.connection(deadline=Deadline(30)) as conn:
        conn.execute_query(query, (1,))


def cursor_in_a_block(pool, query):
    with pool.connection(deadline=Deadline(30)) as conn:
        conn.execute(query, ("1",)).fetchall()


def transaction_block(pool, query):
    with pool.connection(deadline=Deadline(30)) as conn, conn.transaction():
        conn.execute_query(query, (1,))


BUDGETS = itertools.count(10)


def changing_budget(pool, query):
    pool.execute_query(query, (1,), Deadline(next(BUDGETS)))


JOBS = [
    (lone_query, True, 1),
    (lone_query, False, 1),
    (query_in_a_block, True, 1),
    (cursor_in_a_block, True, 1),
    (changing_budget, True, 1),
    (query_in_a_block, False, 2),
    (cursor_in_a_block, False, 2),
    (transaction_block, True, 2),
]


def trips(keeping, dsn, graph):
    query = "MATCH (n) WHERE n.id = %s RETURN n" if graph else "SELECT %s::int"
    counts = []
    with Proxy(dsn, delay=0.001) as proxy:
        for job, autocommit, _ in JOBS:
            pool, each = keeping.open(proxy.dsn, graph=graph, autocommit=autocommit), []
            for _ in range(15):
                before = proxy.round_trips
                job(pool, query)
                each.append(proxy.round_trips - before)
            pool.close()
            counts.append(sorted(each)[-3])  # A stalled machine lets a connection rest.
    return counts


@pytest.mark.parametrize("pooler", [None, "session", "transaction"])
def test_a_borrow_takes_one_round_trip_and_a_transaction_two(keeping, server, dsn, graph, pooler):
    expected = [count for *_, count in JOBS]
    if pooler is None:
        assert trips(keeping, dsn, graph) == expected
    else:
        with PgBouncer(server, pooler) as bouncer:
            assert trips(keeping, bouncer.dsn_for(dsn), graph) == expected
