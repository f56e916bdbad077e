"""One pool's life: opened, worked until a set time, searched for missing slots, and closed."""

import asyncio
import gc
from concurrent.futures import ThreadPoolExecutor
from random import Random
from time import monotonic

from agensgraph_pool import Deadline, errors

from .jobs import Job
from .ledger import Fault
from .styles import awaits, done, finish, pause

MAX_SIZE = 3
WORKERS = 4  # More than there are connections, so that some wait.
MEAN_PAUSE = 0.1
CANCELLED_SHARE = 0.15
RECOVERY_SECONDS = 15


class Load:
    def __init__(self, pool_class, dsn, tenants, ledger, seed):
        self.pool = pool_class(dsn, min_size=1, max_size=MAX_SIZE)
        self.name = pool_class.__name__
        self.tenants, self.ledger, self.seed = tenants, ledger, seed

    def run(self, opened, stops_at, healed):
        """Waits at the barrier `opened` to start, and for the event `healed` to count slots."""
        life = self._live(opened, stops_at, healed)
        return asyncio.run(life) if awaits(self.pool) else finish(life)

    async def _live(self, opened, stops_at, healed):
        try:
            await done(self.pool.open(wait=True))
            opened.wait(RECOVERY_SECONDS)
            await self._work_together(stops_at)
            while not healed.is_set():
                await pause(self.pool, 0.05)
            await self._count_slots()
        finally:
            await done(self.pool.close())

    async def _work_together(self, stops_at):
        workers = [
            self._work(Random(f"{self.seed} {self.name} {n}"), stops_at) for n in range(WORKERS)
        ]
        if awaits(self.pool):
            await asyncio.gather(*workers)
        else:
            with ThreadPoolExecutor(WORKERS) as threads:
                list(threads.map(finish, workers))

    async def _work(self, random, stops_at):
        while monotonic() < stops_at():
            # Its own generator, so that a job which fails early does not change those after it.
            job = Job(self.pool, self.tenants, self.ledger, Random(random.random()))
            if awaits(self.pool) and random.random() < CANCELLED_SHARE:
                await _cancel_after(random.expovariate(1 / 0.004), job.run())
            else:
                await job.run()
            await pause(self.pool, random.uniform(0, 2 * MEAN_PAUSE))

    async def _count_slots(self):
        gc.collect()
        held = []
        try:
            while len(held) < MAX_SIZE:
                held.append(await self._working_connection())
            await self._refuses_one_more()
        except errors.PoolTimeout as error:
            self.ledger.violate(Fault.SLOT, f"{self.name} lent {len(held)} of {MAX_SIZE}: {error}")
        finally:
            for conn in held:
                await done(self.pool.putconn(conn))

    async def _working_connection(self):
        conn = await done(self.pool.getconn(deadline=Deadline(RECOVERY_SECONDS)))
        await done(conn.set_autocommit(True))
        await done(conn.execute("SELECT 1"))
        return conn

    async def _refuses_one_more(self):
        try:
            extra = await done(self.pool.getconn(timeout=0.2))
        except errors.PoolTimeout:
            return
        self.ledger.violate(Fault.SLOT, f"{self.name} lent more than {MAX_SIZE}")
        await done(self.pool.putconn(extra))


async def _cancel_after(seconds, work):
    task = asyncio.create_task(work)
    await asyncio.wait([task], timeout=seconds)
    task.cancel()
    await asyncio.wait([task])
