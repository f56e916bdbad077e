from bare import DSN, GRAPH, QUERY
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

from agensgraph_pool import AsyncConnectionPool
from agensgraph_starlette import PoolMiddleware, get_conn


async def index(request):
    conn = await get_conn(request)
    cursor = await conn.execute(QUERY)
    return JSONResponse(await cursor.fetchone())


app = Starlette(routes=[Route("/", index)])
app.add_middleware(PoolMiddleware, pool=AsyncConnectionPool(DSN, graph=GRAPH), deadline=30.0)
