from contextlib import ExitStack

import pytest
from flask import Flask

from agensgraph_flask import init_app
from agensgraph_pool import ConnectionPool
from tests.driving import ask


@pytest.fixture
def dsn(dsn):
    ask(dsn, "CREATE TABLE seat (number int UNIQUE DEFERRABLE INITIALLY DEFERRED)")
    return dsn


@pytest.fixture
def make_app(dsn):
    """Gives an app and its pool. No test may leave a connection lent."""
    with ExitStack() as stack:

        def make(conninfo=dsn, size=2, app=None, **options):
            pool = ConnectionPool(conninfo, min_size=1, max_size=size)
            stack.callback(pool.close)
            stack.callback(check_returned, pool)
            app = app or Flask(__name__)
            init_app(app, pool, **options)
            return app, pool

        yield make


def check_returned(pool):
    assert pool.connections_lent == 0
