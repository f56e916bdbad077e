from bare import DSN, GRAPH, QUERY, asgi
from sqlalchemy import text

from agensgraph_pool import ConnectionPool
from agensgraph_sqlalchemy import create_engine


@asgi
def app():
    with ConnectionPool(DSN, graph=GRAPH) as pool, create_engine(pool).connect() as conn:
        return list(conn.execute(text(QUERY)).one())
