"""One pool's life: opened, worked until a set time, searched for missing slots, and closed."""

import asyncio
import gc
from concurrent.futures import ThreadPoolExecutor
from random import Random
from time import monotonic
from typing import NamedTuple

from agensgraph_pool import Deadline, errors

from .ledger import Fault, Ledger
from .styles import done, finish, pause
from .tenants import Tenant

MAX_SIZE = 3
WORKERS = 4  # More than there are connections, so that some wait.
MEAN_PAUSE = 0.2
CANCELLED_SHARE = 0.15
RECOVERY_SECONDS = 15
OPENING_SECONDS = 60
REHEARSAL_BUDGET = 5.0
REHEARSAL_TRIES = 20  # A job may meet another's write, or be left by its client.


class Stage(NamedTuple):
    """What the loads of one trial share."""

    tenants: list[Tenant]
    ledger: Ledger
    seed: int


class Load:
    def __init__(self, entrance, stage):
        self.entrance, self.stage = entrance, stage
        self.name, self.pool, self.ledger = entrance.name, entrance.pool, stage.ledger
        self.methods = entrance.job_class.methods()

    def run(self, opened, stops_at, healed):
        """Waits at the barrier `opened` to start, and for the event `healed` to count slots."""
        life = self._live(opened, stops_at, healed)
        return asyncio.run(life) if self.entrance.is_async else finish(life)

    async def _live(self, opened, stops_at, healed):
        async with self.entrance.serving():
            await self._rehearse()
            opened.wait(OPENING_SECONDS)
            await self._work_together(stops_at)
            while not healed.is_set():
                await pause(0.05)
            await self.entrance.rest()
            with self.pool.scope(inherit=False):
                await self._count_slots()

    def _job(self, method, random):
        # Its own generator, so that a job which fails early does not change those after it.
        return self.entrance.job_class(self.entrance, method, self.stage, Random(random.random()))

    async def _rehearse(self):
        """Before the faults, each job must succeed: one that always failed would prove nothing."""
        random = Random(f"{self.stage.seed} {self.name}")
        for method in [method for method in self.methods if method.traits.can_succeed]:
            for _ in range(REHEARSAL_TRIES):
                job = self._job(method, random)
                job.budget = REHEARSAL_BUDGET
                if not (setback := await job.run()):
                    break
            else:
                self.ledger.violate(Fault.STARVED, f"{job.name}, with no fault: {setback}")

    async def _work_together(self, stops_at):
        seeds = [f"{self.stage.seed} {self.name} {n}" for n in range(WORKERS)]
        workers = [self._work(Random(seed), stops_at) for seed in seeds]
        if self.entrance.is_async:
            await asyncio.gather(*workers)
        else:
            with ThreadPoolExecutor(WORKERS) as threads:
                list(threads.map(finish, workers))

    async def _work(self, random, stops_at):
        weights = [method.traits.weight for method in self.methods]
        while monotonic() < stops_at():
            job = self._job(*random.choices(self.methods, weights), random)
            if self.entrance.is_async and random.random() < CANCELLED_SHARE:
                await _cancel_after(random.expovariate(1 / 0.008), job.run())
            else:
                await job.run()
            await pause(random.uniform(0, 2 * MEAN_PAUSE))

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
