"""Each pool, set up as its manual advises, behind one function: a call in, its rows out."""

import json
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar

import agensgraph
import asyncpg
import msgspec
import psycopg
import psycopg_pool
import sqlalchemy
from psycopg.conninfo import conninfo_to_dict
from psycopg.types.json import Jsonb
from sqlalchemy import orm

import agensgraph_pool
import agensgraph_sqlalchemy

from .jobs import GRAPH, Call, Id, Rows

# The official driver asks for 2.17, and needs nothing of it for these jobs.
agensgraph.capabilities.MINIMUM_VERSION = (2, 15)

Ask = Callable[[Call], Rows]
AsyncAsk = Callable[[Call], Awaitable[Rows]]
IN_GRAPH = f"-c graph_path={GRAPH}"
_SET_LOCAL = "SELECT set_config('statement_timeout', %s, true), set_config('graph_path', %s, true)"


@dataclass(frozen=True)
class Setup:
    """What a case asks of all its pools alike."""

    dsn: str = ""
    size: int = 8
    least: int | None = None
    budget: float = 5.0
    autocommit: bool = False
    keeps: bool = True
    max_waiting: int = 0
    graph: str = GRAPH

    @property
    def milliseconds(self) -> str:
        return f"{self.budget * 1000:.0f}"

    @property
    def in_graph(self) -> dict[str, str]:
        return {"options": f"-c graph_path={self.graph}"}

    @property
    def set_limit(self) -> str:
        return f"SET statement_timeout = {self.milliseconds}"

    def pool(self, library: Any, prefix: str, kwargs: Any = None, **options: Any) -> Any:
        """Ours, the official driver's and psycopg-pool's share class names and these options."""
        make = getattr(library, f"{prefix}{'' if self.keeps else 'Null'}ConnectionPool")
        return make(
            self.dsn,
            min_size=(self.least or self.size) if self.keeps else 0,
            max_size=self.size,
            max_waiting=self.max_waiting,
            kwargs={"autocommit": self.autocommit, **(kwargs or {})},
            **options,
        )


def library_of(official: bool) -> Any:
    return agensgraph if official else agensgraph_pool


def by_query(conn: Any, call: Call) -> Any:
    return conn.execute_query(call.query, call.params).records


def by_execute(conn: Any, call: Call) -> Any:
    return conn.execute(call.query, call.params).fetchall()


def by_cursor(conn: Any, call: Call) -> Any:
    with conn.cursor() as cursor:
        cursor.execute(call.query, call.params)
        return list(cursor)


def by_jsonb(conn: Any, call: Call) -> Any:
    return conn.execute(call.query, _jsonb(call)).fetchall()


def by_switching(conn: Any, call: Call) -> Any:
    """The official driver's ways to choose a graph and to give an id.

    It gets jsonb, or it would prepare each statement once for small numbers and again for large.
    """
    if call.graph:
        conn.graph(call.graph)
    params = [
        agensgraph.GraphId(*map(int, each.split("."))) if type(each) is Id else Jsonb(each)
        for each in call.params
    ]
    return conn.execute_query(call.query, params).records


def _jsonb(call: Call) -> list[Jsonb | Id]:
    return [each if type(each) is Id else Jsonb(each) for each in call.params]


@cache
def numbered(query: str) -> str:
    return query % tuple(f"${n + 1}" for n in range(query.count("%s")))


@contextmanager
def graph_pool(
    setup: Setup,
    official: bool = False,
    use: Callable[[Any, Call], Rows] | None = by_query,
    **kwargs: Any,
) -> Iterator[Ask]:
    """Ours or the official driver's. With no `use`, it is the pool's own `execute_query()`."""
    library = library_of(official)
    deadline, budget = library.Deadline, setup.budget

    def in_block(call: Call) -> Rows:
        if call.graph and not official:
            borrow = pool.connection(deadline=deadline(budget), graph=call.graph)
        else:
            borrow = pool.connection(deadline=deadline(budget))
        with borrow as conn:
            return use(conn, call)  # type: ignore[misc]

    def directly(call: Call) -> Any:
        return pool.execute_query(call.query, call.params, deadline=deadline(budget)).records

    with setup.pool(library, "", kwargs, graph=setup.graph) as pool:
        pool.wait()
        yield in_block if use else directly


@asynccontextmanager
async def async_graph_pool(
    setup: Setup, official: bool = False, block: bool = True
) -> AsyncIterator[AsyncAsk]:
    library = library_of(official)
    deadline, budget = library.Deadline, setup.budget

    async def in_block(call: Call) -> Any:
        async with pool.connection(deadline=deadline(budget)) as conn:
            return (await conn.execute_query(call.query, call.params)).records

    async def directly(call: Call) -> Any:
        result = await pool.execute_query(call.query, call.params, deadline=deadline(budget))
        return result.records

    async with setup.pool(library, "Async", graph=setup.graph) as pool:
        await pool.wait()
        yield in_block if block else directly


@contextmanager
def plain_pool(
    setup: Setup, guarded: bool = True, use: Callable[[Any, Call], Rows] = by_jsonb
) -> Iterator[Ask]:
    """psycopg-pool, with its check and a time limit, or bare."""
    set_limit = setup.set_limit

    def ask(call: Call) -> Rows:
        with pool.connection(setup.budget) as conn:
            if guarded:
                conn.execute(set_limit)
            return use(conn, call)

    check = psycopg_pool.ConnectionPool.check_connection if guarded else None
    with setup.pool(psycopg_pool, "", setup.in_graph, check=check, open=False) as pool:
        pool.wait()
        yield ask


@contextmanager
def plain_local_pool(setup: Setup) -> Iterator[Ask]:
    """psycopg-pool where a session cannot hold the graph: it is set in each transaction."""

    def ask(call: Call) -> Any:
        with pool.connection(setup.budget) as conn, conn.transaction():
            conn.execute(_SET_LOCAL, (setup.milliseconds, call.graph or setup.graph))
            return by_jsonb(conn, call)

    check = psycopg_pool.ConnectionPool.check_connection
    with setup.pool(psycopg_pool, "", {"prepare_threshold": None}, check=check, open=False) as pool:
        pool.wait()
        yield ask


@asynccontextmanager
async def async_bare_pool(setup: Setup) -> AsyncIterator[AsyncAsk]:
    async def ask(call: Call) -> Any:
        async with pool.connection(setup.budget) as conn:
            return await (await conn.execute(call.query, _jsonb(call))).fetchall()

    async with setup.pool(psycopg_pool, "Async", setup.in_graph, open=False) as pool:
        await pool.wait()
        yield ask


def make_asyncpg_pool(setup: Setup, **options: Any) -> Any:
    """Its event loop notices a closed socket, which is its liveness check."""

    async def use_json(conn: Any) -> None:
        await conn.set_type_codec(
            "jsonb", encoder=json.dumps, decoder=json.loads, schema="pg_catalog"
        )
        await conn.set_type_codec("graphid", encoder=str, decoder=str, schema="pg_catalog")

    target: dict[str, Any] = conninfo_to_dict(setup.dsn)
    return asyncpg.create_pool(
        database=target.pop("dbname"),
        **target,
        min_size=setup.size,
        max_size=setup.size,
        init=use_json,
        command_timeout=setup.budget,
        **{"server_settings": {"graph_path": setup.graph}, **options},
    )


@asynccontextmanager
async def asyncpg_pool(setup: Setup) -> AsyncIterator[AsyncAsk]:
    async def ask(call: Call) -> Any:
        async with pool.acquire(timeout=setup.budget) as conn:
            if setup.autocommit:
                return await conn.fetch(numbered(call.query), *call.params)
            async with conn.transaction():
                return await conn.fetch(numbered(call.query), *call.params)

    async with make_asyncpg_pool(setup) as pool:
        yield ask


@asynccontextmanager
async def asyncpg_local_pool(setup: Setup) -> AsyncIterator[AsyncAsk]:
    """The graph is set in each transaction. A cached statement would stay on its first graph."""

    async def ask(call: Call) -> Any:
        async with pool.acquire(timeout=setup.budget) as conn, conn.transaction():
            await conn.execute(f"SET LOCAL graph_path = {call.graph or setup.graph}")
            return await conn.fetch(numbered(call.query), *call.params)

    async with make_asyncpg_pool(setup, server_settings=None, statement_cache_size=0) as pool:
        yield ask


class _Model(orm.DeclarativeBase):
    pass


class Person(_Model):
    __tablename__: ClassVar[str] = "person"

    number: orm.Mapped[int] = orm.mapped_column(primary_key=True)
    name: orm.Mapped[str]
    born: orm.Mapped[int]


def by_session(session: orm.Session, call: Call) -> Rows:
    found = session.get_one(Person, call.params[0])
    return [(found.name, found.born)]


@contextmanager
def stock_engine(setup: Setup, cypher: bool = True, session: bool = False) -> Iterator[Ask]:
    def in_session(call: Call) -> Rows:
        with orm.Session(engine) as work, work.begin():
            work.connection().exec_driver_sql(set_limit)
            return by_session(work, call)

    def ask(call: Call) -> Rows:
        with begin() as conn:
            conn.exec_driver_sql(set_limit)
            params = tuple(_jsonb(call)) if cypher else call.params
            return conn.exec_driver_sql(call.query, params).all()

    engine = sqlalchemy.create_engine(
        "postgresql+psycopg://",
        connect_args={**conninfo_to_dict(setup.dsn), "options": IN_GRAPH},
        isolation_level="AUTOCOMMIT" if setup.autocommit else None,
        pool_size=setup.size,
        max_overflow=0,
        pool_timeout=setup.budget,
        pool_pre_ping=True,
    )
    begin, set_limit = engine.connect if setup.autocommit else engine.begin, setup.set_limit
    try:
        for conn in [engine.connect() for _ in range(setup.size)]:
            conn.close()
        yield in_session if session else ask
    finally:
        engine.dispose()


@contextmanager
def our_engine(setup: Setup, session: bool = False) -> Iterator[Ask]:
    def in_session(call: Call) -> Rows:
        with orm.Session(engine) as work, work.begin():
            return by_session(work, call)

    def ask(call: Call) -> Rows:
        with engine.begin() as conn:
            return conn.exec_driver_sql(call.query, call.params).all()

    with setup.pool(agensgraph_pool, "", graph=GRAPH) as pool:
        pool.wait()
        engine = agensgraph_sqlalchemy.create_engine(pool, deadline=setup.budget)
        yield in_session if session else ask


@contextmanager
def libpq(setup: Setup, decodes: bool = True) -> Iterator[Ask]:
    """The floor: one connection and a prepared statement, with no pool and no guard."""

    @cache
    def prepared(query: str) -> bytes:
        name = str(hash(query)).encode()
        pgconn.prepare(name, numbered(query).encode())
        return name

    def ask(call: Call) -> Rows:
        result = pgconn.exec_prepared(prepared(call.query), list(map(encode, call.params)))
        rows, columns = range(result.ntuples), range(result.nfields)
        if not decodes:
            return rows
        return [[decode(result.get_value(r, c) or b"") for c in columns] for r in rows]

    encode, decode = msgspec.json.encode, msgspec.json.decode
    with psycopg.connect(setup.dsn, options=IN_GRAPH) as conn:
        pgconn = conn.pgconn
        yield ask
