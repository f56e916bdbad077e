"""A job is one piece of work, for one tenant, under one deadline. These are the steps they share.

A step's `run` is any function that takes a query and its parameters, as `execute_query` does.
"""

import inspect
from contextlib import asynccontextmanager, suppress
from typing import NamedTuple

from agensgraph_pool import Deadline, errors

from .ledger import Fault
from .styles import awaits, done, each, pause, within
from .tenants import ADD_NOTE, COUNTERS, SIGN_IN, WHO_AM_I, WITNESSED

BUDGETS = (0.02, 0.1, 0.5, 0.5, 1.0, 1.0)


class Traits(NamedTuple):
    weight: float
    can_succeed: bool = True
    signs_in: bool = False
    """Its scope names no tenant or another one, and a function of the database sets its own."""
    method: str = "POST"
    status: int = 200
    """The answer that a request gets when no fault is in its way."""


def job(weight, **traits):
    def mark(method):
        method.traits = Traits(weight, **traits)
        return method

    return mark


class ChangedMind(Exception):
    """An application's own error, which must roll its block back."""


class Entrance:
    """A pool, and the kind of jobs that reach it. Subclasses put an application in between."""

    def __init__(self, name, pool, job_class):
        self.name, self.pool, self.job_class = name, pool, job_class
        self.is_async = awaits(pool)

    @asynccontextmanager
    async def serving(self):
        async with within(self.pool):
            yield

    async def rest(self):
        """Give back what the manual lets an idle application keep."""


class Job:
    _was_cancelled = False

    def __init__(self, entrance, method, stage, random):
        self.entrance, self.pool, self.ledger = entrance, entrance.pool, stage.ledger
        self.method, self.traits, self.random = method, method.traits, random
        self.tenant, self.neighbour = random.sample(stage.tenants, 2)
        self.name = f"{entrance.name} {method.__name__}"
        self.budget = random.choice(BUDGETS)
        self.deadline = Deadline(self.budget)
        scoped = random.choice([None, self.neighbour]) if self.traits.signs_in else self.tenant
        self.graph, self.settings = (scoped.graph, scoped.settings) if scoped else (None, None)

    @classmethod
    def methods(cls):
        return [method for _, method in inspect.getmembers(cls, lambda m: hasattr(m, "traits"))]

    async def run(self):
        """Gives None if all went well, and otherwise the name of what did not."""
        self.deadline = Deadline(self.budget)
        try:
            setback = await self.perform()
        except BaseException as error:
            self.ledger.ended(self.name, self.deadline, error)
            if not isinstance(error, Exception):
                self._was_cancelled = True
                raise
            return repr(error)
        self.ledger.ended(self.name, self.deadline, setback=setback)
        return setback

    async def perform(self):
        return await self.method(self)

    def renew(self):
        """For where the manual promises the whole budget anew."""
        if not self._was_cancelled:  # Its thread may go on, past its scope and its deadline.
            self.ledger.check_time(self.name, self.deadline)
        self.deadline = Deadline(self.budget)

    def renewing(self, run):
        def run_afresh(*query):
            self.renew()
            return run(*query)

        return run_afresh

    def writing(self, entries=1, counter=None, commits=True):
        number = self.tenant.number
        return self.ledger.writing(number, self.name, entries, counter, commits=commits)

    def check_counters(self, tenant, rows):
        self.ledger.saw(tenant.number, [row[-1] for row in rows], self.name)
        if len(rows) != len(COUNTERS):
            self.ledger.violate(Fault.MISCOUNTED, f"{self.name} read {rows}")

    def check_identity(self, tenant, rows):
        if [tuple(row) for row in rows] != [(tenant.number, tenant.role)]:
            self.ledger.violate(Fault.FOREIGN, f"tenant {tenant.number} saw {rows}, in {self.name}")

    # These steps name no tenant. They rely on the graph, role and settings that are in force.

    async def look(self, run, tenant=None):
        tenant = tenant or self.tenant
        self.check_counters(tenant, (await done(run(tenant.entered.counters))).records)
        self.check_identity(tenant, (await done(run(WHO_AM_I))).records)

    async def look_through_streams(self, conn):
        """On a detached connection, where each fetch has a budget of its own."""
        self.check_counters(self.tenant, await self._streamed(conn, self.tenant.entered.counters))
        self.check_identity(self.tenant, await self._streamed(conn, WHO_AM_I))

    async def _streamed(self, conn, query):
        rows = []
        self.renew()
        async for row in each(conn.stream(query, size=1)):
            self.renew()
            rows.append(row)
        return rows

    async def write(self, run, keys):
        """In a transaction: an entry, a note, and an increment that others may conflict with."""
        await done(run(self.tenant.entered.add, (keys[0], self.tenant.number)))
        await done(run(ADD_NOTE, (keys[1], self.tenant.number)))
        await done(run(self.tenant.entered.increment, (WITNESSED,)))

    async def write_alone(self, run):
        """Where each statement commits by itself."""
        for query in (self.tenant.entered.add, ADD_NOTE):
            with self.writing() as [key]:
                await done(run(query, (key, self.tenant.number)))

    async def look_and_write_alone(self, run):
        await self.look(run)
        await self.write_alone(run)

    async def expect_refusal(self, run):
        with suppress(errors.TenantError):
            rows = (await done(run(WHO_AM_I))).records
            self.ledger.violate(Fault.FOREIGN, f"{self.name} was not refused, and saw {rows}")

    async def sign_in(self, run, may_be_local=True):
        is_local = may_be_local and self.random.random() < 0.5
        await done(run(SIGN_IN, (self.tenant.number, is_local)))

    async def linger(self):
        await pause(self.random.uniform(0, 0.04))
