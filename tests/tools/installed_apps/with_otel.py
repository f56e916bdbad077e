from bare import DSN, GRAPH, QUERY, asgi

from agensgraph_pool import ConnectionPool
from agensgraph_pool.metrics import instrument


@asgi
def app():
    with ConnectionPool(DSN, graph=GRAPH) as pool:
        instrument(pool)
        with pool.connection() as conn:
            return conn.execute(QUERY).fetchone()
