import pytest

from agensgraph_pool.testing import Proxy
from tests.driving import ALL, KEEPING, Pools, ask


def _pools(request):
    pools = Pools(request.param)
    yield pools
    pools.close()


pools = pytest.fixture(_pools, params=ALL, name="pools")
keeping = pytest.fixture(_pools, params=KEEPING, name="keeping")


@pytest.fixture
def proxy(dsn):
    with Proxy(dsn) as proxy:
        yield proxy


@pytest.fixture
def stored(dsn):
    """Creates the table `t`, and gives a function that reads its committed numbers."""
    ask(dsn, "CREATE TABLE t (n int UNIQUE DEFERRABLE INITIALLY DEFERRED)")
    return lambda: ask(dsn, "SELECT coalesce(array_agg(n ORDER BY n), '{}') FROM t")


@pytest.fixture
def tenants(dsn):
    for name in ("a", "b"):
        ask(dsn, f"CREATE GRAPH {name}; SET graph_path = {name}; CREATE (:v {{of: '{name}'}})")
    ask(
        dsn,
        """CREATE FUNCTION whose() RETURNS jsonb LANGUAGE plpgsql AS $$ DECLARE x jsonb;
        BEGIN MATCH (n:v) RETURN n.of INTO x; RETURN x; END $$;
        CREATE FUNCTION sneak(is_local bool) RETURNS text LANGUAGE sql
        AS $$ SELECT set_config('graph_path', 'b', is_local) $$""",
    )
