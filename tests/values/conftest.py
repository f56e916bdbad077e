import psycopg
import pytest

from agensgraph_pool._values import analyse, bind, load, register_graph_types


class Client:
    """The value layer on a bare connection, with nothing of the pool in between."""

    def __init__(self, dsn, graph):
        self.conn = psycopg.connect(dsn, autocommit=True)
        register_graph_types(self.conn.adapters)
        if graph:
            self.conn.execute("SELECT set_config('graph_path', %s, false)", [graph])

    def run(self, query, params=None, *, guard=False):
        statement = analyse(query, params is not None)
        text = (statement.guarded if guard else None) or statement.text
        result = self.conn.pgconn.exec_params(text, *bind(statement, params, self.conn))
        if result.status == psycopg.pq.ExecStatus.FATAL_ERROR:
            raise psycopg.errors.error_from_result(result)
        return load(result, self.conn)

    def column(self, query, params=None):
        return [record[0] for record in self.run(query, params).records]

    def value(self, query, params=None):
        [value] = self.column(query, params)
        return value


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
