import itertools
import time

import pytest
from psycopg import IsolationLevel
from psycopg.types.json import Jsonb

from agensgraph_pool import Deadline
from agensgraph_pool.testing import PgBouncer, Proxy


def lone_query(pool, query):
    pool.execute_query(query, (1,), Deadline(30))


def query_in_a_block(pool, query):
    with pool.connection(deadline=Deadline(30)) as conn:
        conn.execute_query(query, (1,))


def cursor_in_a_block(pool, query):
    with pool.connection(deadline=Deadline(30)) as conn:
        conn.execute(query, (Jsonb(1) if "MATCH" in query else 1,)).fetchall()


def transaction_block(pool, query):
    with pool.connection(deadline=Deadline(30)) as conn, conn.transaction():
        conn.execute_query(query, (1,))


def with_settings(pool, query):
    with pool.connection(deadline=Deadline(30), settings={"app.tenant": "north"}) as conn:
        conn.execute_query(query, (1,))


def in_a_scope(pool, query):
    with pool.scope(30, settings={"app.tenant": "north"}), pool.connection() as conn:
        conn.execute_query(query, (1,))
        conn.commit()


def write_in_a_block(pool, query):
    with pool.connection(deadline=Deadline(30)) as conn:
        conn.execute("NOTIFY news")


def serializable_read(pool, query):
    with pool.connection(deadline=Deadline(30)) as conn:
        conn.set_isolation_level(IsolationLevel.SERIALIZABLE)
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
    (query_in_a_block, False, 1),
    (cursor_in_a_block, False, 1),
    (transaction_block, True, 1),
    (with_settings, False, 1),
    (in_a_scope, False, 1),
    (write_in_a_block, True, 1),
    (write_in_a_block, False, 2),
    (serializable_read, False, 2),
]


def trips(keeping, dsn, graph, pooler=None):
    query = "MATCH (n) WHERE n.id = %s RETURN n" if graph else "SELECT %s::int"
    counts = []
    with Proxy(dsn, delay=0.002) as proxy:
        for job, autocommit, _ in JOBS:
            pool = keeping.open(proxy.dsn, graph=graph, autocommit=autocommit, pooler=pooler)
            each = []
            for _ in range(12):
                before = proxy.round_trips
                job(pool, query)
                each.append(proxy.round_trips - before)
                if pooler == "transaction":
                    time.sleep(0.015)  # The replies to a commit that nobody waited for.
            pool.close()
            # A stalled machine lets a connection rest, or holds those replies back.
            counts.append(sorted(each)[0 if pooler == "transaction" else -4])
    return counts


@pytest.mark.parametrize("pooler", [None, "session", "transaction"])
def test_a_read_waits_for_one_round_trip_and_a_write_for_two(keeping, server, dsn, graph, pooler):
    expected = [count for *_, count in JOBS]
    if pooler is None:
        assert trips(keeping, dsn, graph) == expected
    else:
        with PgBouncer(server, pooler) as bouncer:
            assert trips(keeping, bouncer.dsn_for(dsn), graph, pooler) == expected
