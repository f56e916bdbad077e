"""LangGraph's Postgres saver and store, which ask for a psycopg pool by its type."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from operator import add
from typing import Annotated, TypedDict

import pytest

from agensgraph_pool import AsyncConnectionPool, ConnectionPool
from agensgraph_pool.testing import PgBouncer


class State(TypedDict):
    said: Annotated[list, add]


@pytest.fixture
def builder():
    graph = pytest.importorskip("langgraph.graph").StateGraph(State)
    graph.add_node("reply", lambda state: {"said": [len(state["said"])]})
    return graph.set_entry_point("reply")


@pytest.fixture(params=["direct", "pooler"])
def options(request, server, dsn, graph):
    """Its setup() creates indexes concurrently, so it needs autocommit on any pool."""
    options = {"graph": graph, "min_size": 1, "max_size": 3, "kwargs": {"autocommit": True}}
    if request.param == "direct":
        yield options | {"conninfo": dsn}
    else:
        with PgBouncer(server, "transaction") as bouncer:
            yield options | {"conninfo": bouncer.dsn_for(dsn)}


def thread(number):
    return {"configurable": {"thread_id": str(number)}}


def test_sync(builder, options):
    from langgraph.checkpoint.postgres import PostgresSaver
    from langgraph.store.postgres import PostgresStore

    with ConnectionPool(**options) as pool, ThreadPoolExecutor() as threads:
        saver, store = PostgresSaver(pool), PostgresStore(pool)
        saver.setup()
        store.setup()
        app = builder.compile(checkpointer=saver, store=store)
        for expected in (["hi", 1], ["hi", 1, "hi", 3]):
            answers = threads.map(lambda n: app.invoke({"said": ["hi"]}, thread(n)), range(4))
            assert list(answers) == [{"said": expected}] * 4
        saver.delete_thread("0")
        assert [len(list(saver.list(thread(n)))) for n in (0, 1)] == [0, 6]
        store.put(("users", "1"), "likes", {"film": "Low Tide"})
        assert [it.key for it in store.search(("users",), filter={"film": "Low Tide"})] == ["likes"]
        assert store.list_namespaces() == [("users", "1")]
        store.delete(("users", "1"), "likes")
        assert store.get(("users", "1"), "likes") is None


def test_async(builder, options):
    from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
    from langgraph.store.postgres import AsyncPostgresStore

    async def main():
        async with AsyncConnectionPool(**options) as pool:
            saver, store = AsyncPostgresSaver(pool), AsyncPostgresStore(pool)
            await saver.setup()
            await store.setup()
            app = builder.compile(checkpointer=saver, store=store)
            for expected in (["hi", 1], ["hi", 1, "hi", 3]):
                runs = [app.ainvoke({"said": ["hi"]}, thread(n)) for n in range(4)]
                assert await asyncio.gather(*runs) == [{"said": expected}] * 4
            assert len([it async for it in saver.alist(thread(1))]) == 6
            await store.aput(("users", "1"), "likes", {"film": "Low Tide"})
            assert (await store.aget(("users", "1"), "likes")).value == {"film": "Low Tide"}
            assert [it.key for it in await store.asearch(("users",))] == ["likes"]

    asyncio.run(main())
