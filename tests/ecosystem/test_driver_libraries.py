"""Libraries built on the official driver, as far as AgensGraph 2.15 runs their statements."""

import asyncio
from functools import partial

import pytest
from psycopg.conninfo import conninfo_to_dict

from agensgraph_pool import AsyncConnectionPool, ConnectionPool, errors

pytestmark = pytest.mark.cypher


@pytest.fixture(autouse=True)
def swapped(driver, monkeypatch):
    """Both libraries make their pools themselves."""
    for ours, kind in [
        (ConnectionPool, driver.Connection),
        (AsyncConnectionPool, driver.AsyncConnection),
    ]:
        monkeypatch.setattr(driver, ours.__name__, partial(ours, connection_class=kind))


def test_langchain(dsn):
    langchain = pytest.importorskip("langchain_agensgraph")
    from langchain_agensgraph.graphs.graph_document import GraphDocument, Node, Relationship
    from langchain_core.documents import Document

    ada, bo = nodes = [Node(id=name, type="Person") for name in ("Ada", "123")]
    knows = Relationship(source=ada, target=bo, type="KNOWS")
    query = 'MATCH (a)-[:"KNOWS"]->(b) WHERE b.id = %(id)s RETURN a.id AS id'

    async def main():
        async with langchain.AgensEngine(dsn) as engine:
            graph = langchain.AgensGraph("moviekb", conninfo_to_dict(dsn), engine=engine)
            document = GraphDocument(nodes=nodes, relationships=[knows], source=Document(""))
            graph.add_graph_documents([document])
            assert graph.query(query, {"id": "123"}) == [{"id": "Ada"}]
            assert await graph.aquery(query, {"id": "123"}, timeout=20) == [{"id": "Ada"}]
            graph.refresh_schema()
            assert "KNOWS" in graph.get_schema
            store = langchain.AgensStore(graph)
            store.put(("users",), "likes", {"films": []})
            assert (await store.aget(("users",), "likes")).value == {"films": []}
            with pytest.raises(errors.DeadlineExceeded), engine.connection(deadline=0.2) as conn:
                conn.execute("SELECT pg_sleep(30)")

    asyncio.run(main())


def test_the_mcp_memory_server(dsn):
    pytest.importorskip("mcp_agensgraph_memory")
    from mcp_agensgraph_memory import agensgraph_memory as its
    from mcp_agensgraph_memory.bootstrap import bootstrap, ensure_graph, make_pool

    knows = its.Relation(source="a", target="b", relationType="KNOWS")

    async def main():
        await ensure_graph(dsn, "memory")
        async with make_pool(dsn, "memory") as pool:
            assert isinstance(pool, AsyncConnectionPool)
            assert (await bootstrap(pool, "memory")).statements
            memory = its.AgensGraphMemory(pool, "memory")
            for name in "ab":  # 2.15 refuses the statement of create_entities().
                entity = {"name": name, "type": "person", "observations": ["sings"]}
                await pool.execute_query('CREATE (:"Memory" %s)', [entity])
            assert (await memory.create_relations([knows]))["created"] == [knows]
            assert (await memory.delete_relations([knows]))["deletedRelations"] == 1
            assert (await memory.delete_entities(["a"]))["deleted"] == ["a"]
            assert (await pool.execute_query("MATCH (n) RETURN n.name")).records == [("b",)]

    asyncio.run(main())
