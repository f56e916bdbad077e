from bare import DSN, GRAPH, QUERY, asgi

from agensgraph_pool import ConnectionPool


@asgi
def app():
    with ConnectionPool(DSN, graph=GRAPH) as pool, pool.connection() as conn:
        return conn.execute(QUERY).fetchone()
