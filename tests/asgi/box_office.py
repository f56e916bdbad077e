"""The app that the tests serve with uvicorn."""

import os

from fastapi import FastAPI

from agensgraph_fastapi import Conn, SyncConn, pool_lifespan
from agensgraph_pool import AsyncConnectionPool, ConnectionPool

DSN = os.environ["AGENSGRAPH_DSN"]
pools = [kind(DSN, min_size=2, max_size=2) for kind in (AsyncConnectionPool, ConnectionPool)]
app = FastAPI(lifespan=pool_lifespan(*pools, deadline=60))


@app.post("/async/{number}")
async def sell(number: int, conn: Conn):
    await conn.execute("INSERT INTO seat VALUES (%s)", [number])


@app.post("/sync/{number}")
def sell_sync(number: int, conn: SyncConn):
    conn.execute("INSERT INTO seat VALUES (%s)", [number])


@app.api_route("/async", methods=["GET", "POST"])
async def sleep(seconds: float, conn: Conn):
    await conn.execute("INSERT INTO seat SELECT -1 FROM pg_sleep(%s)", [seconds])


@app.get("/sync")
def sleep_sync(seconds: float, conn: SyncConn):
    conn.execute("SELECT pg_sleep(%s)", [seconds])
