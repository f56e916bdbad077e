import gc
import os
import sys

import psycopg
import pytest
from hypothesis import HealthCheck, settings

from agensgraph_pool import http
from agensgraph_pool.testing import Server

# Many tests start Python. Where bytecode is turned off, as in most containers, each of them
# would spend seconds compiling its libraries again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=50,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")


def pytest_xdist_auto_num_workers():
    """Most tests spend most of their time waiting, so a core keeps several workers busy."""
    return min(3 * os.cpu_count(), 8)


@pytest.hookimpl(tryfirst=True)  # before xdist reads the groups
def pytest_collection_modifyitems(items):
    skip_cypher_on_postgresql(items)
    keep_module_fixtures_on_one_worker(items)
    # The longest tests go first, so that no core idles while the last of them ends.
    items.sort(key=lambda item: not item.get_closest_marker("tooling"))


def pytest_collection_finish():
    """A full collection of all that was imported can outlast a test's deadline under load."""
    gc.collect()
    gc.freeze()


def keep_module_fixtures_on_one_worker(items):
    """Otherwise each worker would build its own copy of them."""
    for item in items:
        fixtures = item._fixtureinfo.name2fixturedefs.values()
        if any(definitions[-1].scope == "module" for definitions in fixtures):
            item.add_marker(pytest.mark.xdist_group(item.path.stem))


def skip_cypher_on_postgresql(items):
    needing_cypher = [item for item in items if item.get_closest_marker("cypher")]
    if needing_cypher and not Server().has_cypher:
        for item in needing_cypher:
            item.add_marker(pytest.mark.skip(reason="Cypher needs AgensGraph's ag_ctl on PATH"))


@pytest.fixture(autouse=True)
def _no_errors_logged_yet():
    """Only a few answers a minute are logged as errors, and earlier tests must not use them up."""
    http._logged_at.clear()


@pytest.fixture(scope="session")
def agensgraph_settings():
    return {"max_connections": 300}


@pytest.fixture(scope="session")
def agensgraph_graph(agensgraph_server):
    return "moviekb" if agensgraph_server.has_cypher else None


@pytest.fixture(scope="session")
def server(agensgraph_server):
    """Shared by the whole run. To stop or reconfigure a server, use `own_server`."""
    return agensgraph_server


@pytest.fixture(scope="session")
def graph(agensgraph_graph):
    """The graph in `dsn`, or None on plain PostgreSQL."""
    return agensgraph_graph


@pytest.fixture(scope="session")
def template_dsn(server, graph):
    return server.create_database(graph)


@pytest.fixture
def dsn(server, template_dsn):
    """A fresh database with `graph`. Copying one is quicker than creating the graph."""
    dsn = server.create_database(template=template_dsn)
    yield dsn
    server.drop_database(dsn)


@pytest.fixture
def own_server():
    with Server() as server:
        yield server


@pytest.fixture(scope="session")
def vector_server(server):
    """A server with pgvector: the usual one, or the one that `make test` names in PGVECTOR_BIN."""
    with psycopg.connect(server.dsn) as conn:
        found = conn.execute("SELECT FROM pg_available_extensions WHERE name = 'vector'").rowcount
    if found:
        yield server
    elif programs := os.environ.get("PGVECTOR_BIN"):
        with Server(programs=programs) as other:
            yield other
    else:
        pytest.skip("the server has no pgvector, and PGVECTOR_BIN names none that has")


@pytest.fixture
def vector_dsn(vector_server):
    """A fresh database with the vector extension, and with `moviekb` on AgensGraph."""
    dsn = vector_server.create_database("moviekb" if vector_server.has_cypher else None)
    with psycopg.connect(dsn) as conn:
        conn.execute("CREATE EXTENSION vector")
    yield dsn
    vector_server.drop_database(dsn)
