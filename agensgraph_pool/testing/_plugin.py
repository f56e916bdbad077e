"""The pytest fixtures, which pytest finds through the `pytest11` entry point."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack

import pytest

from ..pool import AsyncConnectionPool, ConnectionPool
from ._sandbox import rolled_back
from ._server import Server


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addini("agensgraph_graph", "the graph to create in each agensgraph_dsn database")


@pytest.fixture(scope="session")
def agensgraph_settings() -> dict[str, object]:
    """The server's postgresql.conf. Override this fixture to change it."""
    return {}


@pytest.fixture(scope="session")
def agensgraph_server(agensgraph_settings: dict[str, object]) -> Iterator[Server]:
    """One throwaway server for the whole run."""
    with Server(agensgraph_settings) as server:
        yield server


@pytest.fixture(scope="session")
def agensgraph_graph(pytestconfig: pytest.Config) -> str | None:
    """The graph that `agensgraph_dsn` creates: the ini option of this name, unless overridden."""
    return pytestconfig.getini("agensgraph_graph") or None


@pytest.fixture
def agensgraph_dsn(agensgraph_server: Server, agensgraph_graph: str | None) -> Iterator[str]:
    """The connection string of a database made for this test, and dropped after it."""
    dsn = agensgraph_server.create_database(agensgraph_graph)
    yield dsn
    agensgraph_server.start()  # The test may have stopped it.
    agensgraph_server.drop_database(dsn)


@pytest.fixture
def agensgraph_rollback() -> Iterator[Callable[[ConnectionPool | AsyncConnectionPool], None]]:
    """Call it with a pool: whatever the test then writes through that pool is rolled back."""
    with ExitStack() as stack:
        yield lambda pool: stack.enter_context(rolled_back(pool))
