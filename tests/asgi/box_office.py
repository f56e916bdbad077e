"""The app that the tests serve with uvicorn."""

import os

from fastapi import FastAPI

from agensgraph_fastapi import Conn, SyncConn, pool_lifespan
from agensgraph_pool import AsyncConnectionPool, ConnectionPool

DSN = os.environ["AGENSGRAPH_DSN"]
pools = [kind(DSN, min_size=2, max_size=2) for kind in (AsyncConnectionPool, ConnectionPool)]
app = FastAPI(lifespan=pool_lifespan(*pools, deadline=60))


@app.post("/awaiting/{number}")
async def sell(number: int, conn: Conn):
    await conn.execute("INSERT INTO seat VALUES (%s)", [number])


@app.post("/blocking/{number}")
def sell_blocking(number: int, conn: SyncConn):
    conn.execute("INSERT INTO seat VALUES (%s)", [number])


@app.api_route("/awaiting", methods=["GET", "POST"])
async def sleep(seconds: float, conn: Conn):
    await conn.execute("INSERT INTO seat SELECT -1 FROM pg_sleep(%s)", [seconds])


@app.get("/blocking")
def sleep_blocking(seconds: float, conn: SyncConn):
    conn.execute("SELECT pg_sleep(%s)", [seconds])
