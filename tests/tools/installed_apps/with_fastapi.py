from typing import Annotated, Any

from bare import DSN, GRAPH, QUERY
from fastapi import Depends, FastAPI

from agensgraph_fastapi import get_conn, pool_lifespan
from agensgraph_pool import AsyncConnectionPool

app = FastAPI(lifespan=pool_lifespan(AsyncConnectionPool(DSN, graph=GRAPH), deadline=30.0))


@app.get("/")
async def index(conn: Annotated[Any, Depends(get_conn)]):
    cursor = await conn.execute(QUERY)
    return await cursor.fetchone()
