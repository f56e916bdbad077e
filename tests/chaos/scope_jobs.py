"""Jobs whose tenant comes from `pool.scope()`, from `settings=` or from a function."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from functools import partial

import psycopg

from .jobs import Job, job
from .styles import awaits, done, styled, within
from .tenants import WITNESSED

CONFLICT = "SELECT public.conflict()"


class ScopeJob(Job):
    def _scope(self):
        return self.pool.scope(deadline=self.deadline, graph=self.graph, settings=self.settings)

    def _options(self):
        return {"deadline": self.deadline, "graph": self.graph, "settings": self.settings}

    @job(2)
    async def query_in_a_scope(self):
        with self._scope():
            # One more setting must not drop the scope's.
            await self.look(partial(self.pool.execute_query, settings={"work_mem": "77MB"}))
            await self.write_alone(self.pool.execute_query)

    @job(1.5)
    async def borrow_within_a_borrow(self):
        other = self.neighbour
        with self._scope(), self.writing(2, WITNESSED) as keys:
            async with within(self.pool.connection()) as conn:
                await self.look(conn.execute_query)
                await self.write_alone(self.pool.execute_query)
                with self.pool.scope(graph=other.graph, settings=other.settings):
                    await self.look(self.pool.execute_query, other)
                    await self.expect_refusal(conn.execute_query)
                await self.write(conn.execute_query, keys)

    @job(1)
    async def hand_work_to_a_task_or_thread(self):
        work = partial(styled(self.pool, self.look_and_write_alone), self.pool.execute_query)
        with self._scope():
            if awaits(self.pool):
                await asyncio.create_task(work())
            else:
                with ThreadPoolExecutor(1) as thread:
                    thread.submit(copy_context().run, work).result()

    @job(2)
    async def keep_settings_through_rollbacks(self):
        with self.writing(2, WITNESSED) as keys:
            async with within(self.pool.connection(**self._options())) as conn:
                with self.writing(2, WITNESSED, commits=False) as undone:
                    await self.write(conn.execute_query, undone)
                    if self.random.random() < 0.5:
                        with suppress(psycopg.DataError):
                            await done(conn.execute("SELECT 1 / 0"))
                    await done(conn.rollback())
                await self.look(conn.execute_query)
                await done(conn.commit())
                await self.write(conn.execute_query, keys)

    @job(2)
    async def keep_settings_through_retries(self):
        conflicts = [CONFLICT] * self.random.randint(0, 2)

        async def work(conn):
            await self.look(conn.execute_query)
            await self.write(conn.execute_query, keys)
            if conflicts:
                await done(conn.execute(conflicts.pop()))

        with self.writing(2, WITNESSED) as keys:
            await done(self.pool.run_transaction(styled(self.pool, work), **self._options()))

    @job(1.5, signs_in=True)
    async def sign_in_and_detach(self):
        async with within(self.pool.connection(**self._options())) as conn:
            with self.writing(2, WITNESSED) as keys:
                await self.sign_in(conn.execute_query)
                await self.write(conn.execute_query, keys)
                await done(conn.detach())
            await self.look_through_streams(conn)
            await self.write_alone(conn.execute_query)
