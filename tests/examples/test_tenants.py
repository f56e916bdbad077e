import asyncio
import runpy

import httpx
import psycopg
import pytest

from tests.driving import ask

pytestmark = pytest.mark.cypher


def test_each_cinema_sees_only_its_own_films_and_reviews(own_server, monkeypatch):
    """On a server of its own, since roles belong to the whole cluster."""
    monkeypatch.setenv("AGENSGRAPH_DSN", own_server.dsn)
    example = runpy.run_module("example_apps.tenants_app", run_name="__main__")
    asyncio.run(visit(example["app"], example["pool"]))
    assert ask(own_server.dsn, "SELECT count(*) FROM cinema_tenants.review") == 40


async def visit(app, pool):
    north, south, west = (
        httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url=f"http://{name}.localhost")
        for name in ("north", "south", "west")
    )
    async with app.router.lifespan_context(app):
        reviews = [(north, "Low Tide", 5), (south, "Paper Comets", 3)] * 20
        posts = [c.post("/reviews", params={"film": f, "stars": s}) for c, f, s in reviews]
        assert {answer.status_code for answer in await asyncio.gather(*posts)} == {201}
        assert (await north.post("/reviews?film=Overrated&stars=6")).status_code == 422
        for client, film, stars in reviews[:2]:
            assert (await client.get("/films")).json() == [film]
            assert (await client.get("/reviews")).json() == [[film, stars]] * 20
        assert (await west.get("/films")).status_code == 404
        with pytest.raises(psycopg.Error, match="graph"):
            await pool.execute_query("MATCH (film:movie) RETURN film")
        with pytest.raises(psycopg.Error, match="permission denied"):
            with pool.scope(graph="cinema_south", settings={"role": "cinema_north_staff"}):
                await pool.execute_query("MATCH (film:movie) RETURN film")
