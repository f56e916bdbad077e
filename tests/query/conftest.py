import pytest

import agensgraph_pool
from tests.query.client import GRAPH, Client


@pytest.fixture
def connect(dsn, graph):
    clients = []

    def connect(dsn=dsn):
        clients.append(Client(dsn, graph))
        return clients[-1]

    yield connect
    for client in clients:
        client.conn.close()


@pytest.fixture
def db(connect):
    return connect()


@pytest.fixture
def run(dsn, graph):
    with agensgraph_pool.ConnectionPool(dsn, graph=graph, min_size=1) as pool:
        pool.execute_query(GRAPH)
        yield pool.execute_query
