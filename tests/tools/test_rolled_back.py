"""`rolled_back()` keeps a test's rows until it ends, whichever loops and openings they meet."""

import asyncio

import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient

from agensgraph_fastapi import Conn, pool_lifespan
from agensgraph_pool import AsyncConnectionPool
from agensgraph_pool.testing import rolled_back
from tests.driving import ask, backends, eventually


@pytest.mark.parametrize("closes", [False, True])
def test_rows_seeded_before_the_client_starts_are_kept(dsn, closes):
    ask(dsn, "CREATE TABLE t (n int)")
    pool = AsyncConnectionPool(dsn, min_size=1)
    app = FastAPI(lifespan=pool_lifespan(pool))

    @app.post("/")
    async def add(conn: Conn) -> int:
        await conn.execute_query("INSERT INTO t VALUES (2)")
        return len(await conn.execute_query("SELECT FROM t"))

    async def seed():
        await pool.open()
        await pool.execute_query("INSERT INTO t VALUES (1)")
        if closes:
            await pool.close()

    for _ in range(2):
        with rolled_back(pool):
            asyncio.run(seed())
            for rows in (2, 3):
                with TestClient(app) as client:
                    assert client.post("/").json() == rows
        eventually(lambda: backends(dsn) == 0)
    assert ask(dsn, "SELECT count(*) FROM t") == 0
