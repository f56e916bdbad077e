"""What `../../test_requests.py` runs inside the project."""

import asyncio
import threading
import time

import httpx
import serving
from asgiref.sync import async_to_sync
from box.views import path, urlpatterns
from cases.helpers import value
from django.db import connection
from django.http import StreamingHttpResponse
from django.test import AsyncClient


def test_the_graph_and_deadline_of_an_async_client_request_end_with_it():
    connection.execute_query("CREATE GRAPH tenant")
    get = async_to_sync(AsyncClient().get)
    assert get("/run_async", {"graph": "tenant", "q": "SELECT 1"}).status_code == 200
    assert (value("SHOW graph_path"), value("SHOW statement_timeout")) == ("moviekb", "0")


def test_a_cancelled_asgi_request_ends_its_view_and_returns_its_connection():
    holds, streamed = threading.Event(), []

    def body():
        streamed.append(True)
        yield "."

    def sync_view(request):
        connection.execute_query("SET app.tenant = north")
        holds.set()
        time.sleep(0.3)
        connection.execute_query("SELECT 1")
        return StreamingHttpResponse(body())

    async def async_view(request):
        await connection.aexecute_query("SET app.tenant = north")
        holds.set()
        await asyncio.sleep(60)

    urlpatterns.extend([path("sync", sync_view), path("async", async_view)])

    async def main(app):
        client = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://test")
        for view in "/sync", "/async":
            request = asyncio.create_task(client.get(view))
            assert await asyncio.to_thread(holds.wait, 20)
            holds.clear()
            request.cancel()
            await asyncio.wait([request])
            assert (await client.get("/run", params={"q": "SELECT 1"})).json() == [[1]]
        assert not streamed

    asyncio.run(main(serving.asgi()))
