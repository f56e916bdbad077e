import pytest

from tests.query.client import Client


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
