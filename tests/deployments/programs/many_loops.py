"""Ends event loops at every stage of a pool's life, never closing it. Argument: a DSN."""

import asyncio
import faulthandler
import sys

from agensgraph_pool import AsyncConnectionPool, AsyncNullConnectionPool


async def main(pool, number):
    await pool.open()
    if number % 3:
        await pool.execute_query("SELECT 1")
    for _ in range(number // 3 % 8):
        await asyncio.sleep(0)


shared = AsyncConnectionPool(sys.argv[1], min_size=1)
for number in range(300):
    faulthandler.dump_traceback_later(20, exit=True)
    kind = AsyncConnectionPool if number % 7 else AsyncNullConnectionPool
    asyncio.run(main(shared if number % 5 == 0 else kind(sys.argv[1], max_size=4), number))
print("ended")
