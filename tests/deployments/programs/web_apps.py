"""The same service on each framework. Its route asks the database for a number."""

import os

from agensgraph_pool import AsyncConnectionPool, ConnectionPool

DSN, DEADLINE = os.environ["AGENSGRAPH_DSN"], 1


def on_flask():
    from flask import Flask

    from agensgraph_flask import get_conn, init_app

    init_app(app := Flask(__name__), ConnectionPool(DSN, min_size=1), deadline=DEADLINE)
    app.add_url_rule("/", view_func=lambda: [get_conn().execute_query("SELECT 1").scalar()])
    return app


def on_fastapi():
    from fastapi import FastAPI

    from agensgraph_fastapi import Conn, pool_lifespan, readiness

    app = FastAPI(lifespan=pool_lifespan(AsyncConnectionPool(DSN, min_size=1), deadline=DEADLINE))
    app.get("/ready")(readiness)

    @app.get("/")
    async def one(conn: Conn):
        return [(await conn.execute_query("SELECT 1")).scalar()]

    return app


def on_starlette():
    from starlette.applications import Starlette
    from starlette.responses import JSONResponse
    from starlette.routing import Route

    from agensgraph_starlette import PoolMiddleware, get_conn, readiness

    async def one(request):
        conn = await get_conn(request)
        return JSONResponse([(await conn.execute_query("SELECT 1")).scalar()])

    app = Starlette(routes=[Route("/", one), Route("/ready", readiness)])
    return PoolMiddleware(app, AsyncConnectionPool(DSN, min_size=1), deadline=DEADLINE)
