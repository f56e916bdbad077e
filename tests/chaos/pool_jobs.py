"""Jobs of one borrow, which names its own graph."""

from contextlib import asynccontextmanager, suppress

import psycopg
from psycopg.rows import dict_row, tuple_row

from agensgraph_pool import errors

from .jobs import ChangedMind, Job, job
from .ledger import Fault
from .styles import done, first_rows, styled, within
from .tenants import BARE, ROLE, WITNESSED

MESS = (
    "SET work_mem = '77MB'",
    "SELECT set_config('app.mess', 'left', false)",
    "CREATE TEMP TABLE IF NOT EXISTS mess ()",
    "SELECT pg_advisory_lock_shared(7)",
    "LISTEN mess",
    "DECLARE mess CURSOR WITH HOLD FOR SELECT 1",
    f"SET ROLE {ROLE}",
)
FIND_MESS = """SELECT concat_ws(', ',
    CASE WHEN current_setting('work_mem') = '77MB' THEN 'a setting' END,
    CASE WHEN current_setting('app.mess', true) = 'left' THEN 'a custom setting' END,
    CASE WHEN current_setting('app.tenant', true) <> '' THEN 'a tenant' END,
    CASE WHEN current_setting('search_path') ~ 'tenant' THEN 'a search path' END,
    CASE WHEN current_setting('graph_path', true) ~ 'tenant' THEN 'a graph' END,
    CASE WHEN to_regclass('pg_temp.mess') IS NOT NULL THEN 'a temporary table' END,
    CASE WHEN current_user <> session_user THEN 'a role' END,
    (SELECT 'a lock' FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()),
    (SELECT 'a LISTEN' FROM pg_listening_channels()),
    (SELECT 'a cursor' FROM pg_cursors WHERE is_holdable LIMIT 1))"""


class PoolJob(Job):
    @property
    def _on_its_graph(self):
        return {"deadline": self.deadline, "graph": self.tenant.graph}

    @asynccontextmanager
    async def _block(self):
        """A transaction of the tenant's, whose graph comes from `graph=` or `conn.graph()`."""
        graph = self.random.choice([self.tenant.graph, self.neighbour.graph, None])
        async with within(self.pool.connection(deadline=self.deadline, graph=graph)) as conn:
            if not graph or graph != self.tenant.graph:
                await self._enter(conn, self.tenant)
            yield conn

    @asynccontextmanager
    async def _autocommit(self):
        async with within(self.pool.connection(**self._on_its_graph)) as conn:
            await done(conn.set_autocommit(True))
            yield conn

    async def _enter(self, conn, tenant):
        await done(conn.graph(tenant.graph) if tenant.graph else conn.execute(tenant.enter))

    async def _add(self, conn, keys):
        for key in keys:
            await done(conn.execute_query(self.tenant.alone.add, (key, self.tenant.number)))

    async def _add_many(self, conn, statements, keys):
        rows = [(key, self.tenant.number) for key in keys]
        await done(conn.cursor().executemany(statements.add, rows))

    async def _add_and_increment(self, conn, keys):
        await self._add(conn, keys)
        await done(conn.execute_query(self.tenant.alone.increment, (WITNESSED,)))
        await self.linger()  # Others meet the held row.

    @job(3)
    async def read(self):
        result = await done(
            self.pool.execute_query(self.tenant.alone.counters, **self._on_its_graph)
        )
        self.check_counters(self.tenant, result.records)

    @job(2)
    async def read_two_tenants(self):
        async with self._block() as conn:
            for tenant in (self.tenant, self.neighbour):
                if tenant is self.neighbour:
                    await self._enter(conn, tenant)
                for _ in range(self.random.choice([1, 7])):  # Seven runs get it prepared.
                    result = await done(conn.execute_query(tenant.entered.counters))
                    self.check_counters(tenant, result.records)

    @job(2)
    async def stream(self):
        alone = self.random.random() < 0.5
        statements = self.tenant.alone if alone else self.tenant.entered
        async with self._autocommit() if alone else self._block() as conn:
            rows = await first_rows(conn.stream(statements.entries, size=8), most=20)
            self.ledger.saw(self.tenant.number, [owner for _, owner in rows], self.name)

    @job(3)
    async def add_alone(self):
        with self.writing() as [key]:
            params = (key, self.tenant.number)
            await done(self.pool.execute_query(self.tenant.alone.add, params, **self._on_its_graph))

    @job(2)
    async def increment_alone(self):
        with self.writing(0, BARE):
            await done(
                self.pool.execute_query(self.tenant.alone.increment, (BARE,), **self._on_its_graph)
            )

    @job(3)
    async def increment_and_add_alone(self):
        with self.writing(1, WITNESSED) as [key]:
            query, params = (
                self.tenant.alone.increment_and_add,
                (WITNESSED, key, self.tenant.number),
            )
            await done(self.pool.execute_query(query, params, **self._on_its_graph))

    @job(2)
    async def write_in_block(self):
        with self.writing(2, WITNESSED) as keys:
            async with self._block() as conn:
                await self._add_and_increment(conn, keys)

    @job(2)
    async def write_in_transaction(self):
        with self.writing(2) as keys:
            async with self._autocommit() as conn, within(conn.transaction()):
                await self._add(conn, keys[:1])
                with self.writing(commits=False) as undone:
                    async with within(conn.transaction(force_rollback=True)):
                        await self._add(conn, undone)
                await self._add(conn, keys[1:])

    @job(3)
    async def write_with_retries(self):
        async def work(conn):
            await self._add_and_increment(conn, keys)

        with self.writing(2, WITNESSED) as keys:
            await done(self.pool.run_transaction(styled(self.pool, work), **self._on_its_graph))

    @job(1)
    async def write_many_in_block(self):
        with self.writing(4) as keys:
            async with self._block() as conn:
                await self._add_many(conn, self.tenant.entered, keys)

    @job(1)
    async def write_many_in_autocommit(self):
        with self.writing(4) as keys:
            async with self._autocommit() as conn:
                await self._add_many(conn, self.tenant.alone, keys)

    @job(1)
    async def raise_after_writing(self):
        with suppress(ChangedMind), self.writing(commits=False) as keys:
            async with self._block() as conn:
                await self._add(conn, keys)
                raise ChangedMind

    @job(1)
    async def swallow_an_error(self):
        """If this block ended quietly, its write would count as acknowledged, and be missed."""
        with suppress(errors.TransactionAborted), self.writing() as keys:
            async with self._block() as conn:
                await self._add(conn, keys)
                with suppress(psycopg.Error):
                    await done(conn.execute("SELECT 1 / 0"))

    @job(0.3, can_succeed=False)
    async def outstay_the_deadline(self):
        with self.writing() as keys:
            async with self._block() as conn:
                await self._add(conn, keys)
                await done(conn.execute("SELECT pg_sleep(30)"))

    @job(0.5)
    async def drop_the_handle(self):
        with self.writing(commits=False) as keys:
            conn = await done(self.pool.getconn(**self._on_its_graph))
            try:
                await self._add(conn, keys)
            except BaseException:
                await done(self.pool.putconn(conn))  # The traceback would keep the handle.
                raise

    @job(0.5)
    async def use_a_returned_handle(self):
        async with self._block() as conn:
            await done(conn.execute("SELECT 1"))
        with suppress(errors.ReleasedConnection), self.writing(commits=False) as keys:
            await self._add(conn, keys)
            self.ledger.violate(Fault.LEAKED, f"{self.name} ran a statement")

    @job(2)
    async def leave_a_mess(self):
        async with self._block() as conn:
            await done(conn.execute(self.neighbour.enter))
            for statement in MESS:
                if self.random.random() < 0.6:
                    await done(conn.execute(statement))
            await done(conn.commit())
            conn.row_factory = dict_row
            await done(conn.set_autocommit(True))

    @job(3)
    async def look_for_a_mess(self):
        async with within(self.pool.connection(deadline=self.deadline)) as conn:
            [(found,)] = (await done(conn.execute_query(FIND_MESS))).records
            if conn.autocommit or conn.row_factory is not tuple_row:
                found += " a handle's options"
            if found:
                self.ledger.violate(Fault.LEAKED, f"{self.name} found {found}")
