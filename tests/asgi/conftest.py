import pytest

from agensgraph_pool import AsyncConnectionPool, ConnectionPool
from tests.asgi.serving import Service
from tests.driving import ask


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def dsn(dsn):
    ask(dsn, "CREATE TABLE seat (number int UNIQUE DEFERRABLE INITIALLY DEFERRED)")
    return dsn


@pytest.fixture(params=[AsyncConnectionPool, ConnectionPool], ids=["async", "sync"])
def pool_class(request):
    return request.param


@pytest.fixture(params=["lifespan", "added", "wrapped"])
def wiring(request):
    return request.param


@pytest.fixture
def service(dsn, pool_class):
    """Makes a FastAPI service on each kind of pool."""
    return lambda conninfo=dsn, **options: Service(pool_class, conninfo, **options)
