"""Procrastinate's worker, which also opens a connection of its own from the pool's settings."""

import asyncio

import pytest

from agensgraph_pool import AsyncConnectionPool

procrastinate = pytest.importorskip("procrastinate")

LISTENERS = "SELECT FROM pg_stat_activity WHERE datname = current_database() AND query ~ '^LISTEN'"


def test_a_worker_hears_of_a_job_and_runs_it(dsn):
    app = procrastinate.App(connector=procrastinate.PsycopgConnector())
    results = asyncio.Queue()

    @app.task(name="double")
    async def double(number):
        await results.put(2 * number)

    async def main():
        async with AsyncConnectionPool(dsn, min_size=1) as pool, app.open_async(pool):
            await app.schema_manager.apply_schema_async()
            # It polls too seldom for this test, so only its LISTEN can tell it of the job.
            options = {"install_signal_handlers": False, "fetch_job_polling_interval": 600}
            worker = asyncio.create_task(app.run_worker_async(**options))
            async with asyncio.timeout(30):
                while not (worker.done() or await pool.execute_query(LISTENERS)):
                    await asyncio.sleep(0.02)
                assert not worker.done()
                await double.defer_async(number=21)
                assert await results.get() == 42
            worker.cancel()
            await asyncio.wait([worker])

    asyncio.run(main())
