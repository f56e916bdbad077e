from bare import DSN, GRAPH, QUERY, asgi
from pgvector import Vector

from agensgraph_pool import ConnectionPool


@asgi
def app():
    with ConnectionPool(DSN, graph=GRAPH) as pool, pool.connection() as conn:
        conn.register_vectors()
        vectors = [Vector([0, 0]), Vector([3, 4])]
        return conn.execute(f"{QUERY} WHERE %s <-> %s = 5", vectors).fetchone()
