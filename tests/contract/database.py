"""Two tenants and a table of seats, and the same few calls on each way to reach them."""

import asyncio
import inspect
import time
from contextlib import asynccontextmanager

import psycopg
import pytest
from sqlalchemy import text
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from agensgraph_pool import errors
from agensgraph_sqlalchemy import execute_query
from tests.chaos.styles import done

TENANTS = ("north", "south")
NOBODY = "the login user"
WHO = (
    "SELECT nullif(current_user, session_user), nullif(current_setting('app.tenant', true), ''), "
    "nullif(current_setting('graph_path', true), '')"
)


class Base(DeclarativeBase):
    pass


class Seat(Base):
    __tablename__ = "seat"
    number: Mapped[int] = mapped_column(primary_key=True)


class Database:
    """A seat that is sold twice fails at the commit."""

    def __init__(self, server):
        self.dsn, self.has_graphs = server.create_database(), server.has_cypher
        self.admin = psycopg.connect(self.dsn, autocommit=True)
        self.admin.execute("SET lock_timeout = '10s'")
        self.admin.execute(
            "CREATE TABLE seat (number int UNIQUE DEFERRABLE INITIALLY DEFERRED, "
            "tenant text DEFAULT current_setting('app.tenant', true)); GRANT ALL ON seat TO PUBLIC"
        )
        for name in TENANTS:
            self.admin.execute(f"CREATE ROLE contract_{name} SUPERUSER")
            if self.has_graphs:
                self.admin.execute(f"CREATE GRAPH {name}")
                self.admin.execute(f"SET graph_path = {name}; CREATE VLABEL film")

    def graph(self, tenant):
        return tenant if self.has_graphs else None

    def settings(self, tenant):
        return tenant and {"role": f"contract_{tenant}", "app.tenant": tenant}

    def parts(self, tenant):
        return {"graph": self.graph(tenant), "settings": self.settings(tenant)}

    def name_of(self, parts):
        """The tenant that has exactly these parts. A mixture is given as it is."""
        known = {(f"contract_{name}", name, self.graph(name)): name for name in TENANTS}
        return known.get(tuple(parts), parts) if any(parts) else NOBODY

    def sold(self, tenant=None):
        rows = self.admin.execute("SELECT number, tenant FROM seat ORDER BY number")
        return [number for number, buyer in rows if tenant in (None, buyer)]

    def clear(self):
        self.admin.execute("DELETE FROM seat")

    def close(self):
        for name in TENANTS:
            self.admin.execute(f"DROP ROLE contract_{name}")
        self.admin.close()


class Handle:
    """A pool, a connection or a session. Each call is awaited, and on a sync one never suspends."""

    def __init__(self, database, target):
        self.database, self.target = database, target

    async def run(self, query, **options):
        return (await done(self.target.execute_query(query, **options))).records

    async def who(self, **options):
        return self.database.name_of((await self.run(WHO, **options))[0])

    async def sell(self, number):
        await self.run(f"INSERT INTO seat VALUES ({number:d})")

    async def add(self, number):
        """As `sell`, except that a session leaves the flush to whoever ends it."""
        await self.sell(number)

    async def commit(self):
        await done(self.target.commit())

    async def rollback(self):
        await done(self.target.rollback())

    async def close(self):
        await done(self.target.close())

    def transaction(self):
        return self.target.transaction()


class SessionHandle(Handle):
    async def run(self, query):
        return (await done(execute_query(self.target, query))).records

    async def sell(self, number):
        await done(self.target.execute(text("INSERT INTO seat VALUES (:n)"), {"n": number}))

    async def add(self, number):
        self.target.add(Seat(number=number))

    def transaction(self):
        return self.target.begin()


def causes(error):
    """SQLAlchemy and Django wrap the pool's errors in their own."""
    while error:
        yield error
        error = error.__cause__


@asynccontextmanager
async def raising(*kinds):
    with pytest.raises(Exception) as raised:
        yield
    assert any(isinstance(each, kinds) for each in causes(raised.value)), repr(raised.value)


def refused():
    return raising(errors.TenantError)


async def outcome(work):
    """What `work` gives, or "refused"."""
    try:
        return await work if inspect.isawaitable(work) else work()
    except Exception as error:
        if any(isinstance(each, errors.TenantError) for each in causes(error)):
            return "refused"
        raise


def on_a_loop():
    try:
        return bool(asyncio.get_running_loop())
    except RuntimeError:
        return False


async def until(condition):
    """Waits in a task or in a thread, whichever runs it."""
    give_up_at = time.monotonic() + 10
    while not condition():
        assert time.monotonic() < give_up_at, "the condition never held"
        await asyncio.sleep(0.003) if on_a_loop() else time.sleep(0.003)
