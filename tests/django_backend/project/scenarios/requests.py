"""What `../../test_requests.py` runs inside the project."""

import asyncio
import gc
import threading
import time
from contextlib import ExitStack

import anyio
import httpx
import serving
from asgiref.sync import async_to_sync
from box.views import path, urlpatterns
from cases.helpers import value
from django.db import connection, transaction
from django.http import HttpResponse, StreamingHttpResponse
from django.test import AsyncClient, Client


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


def test_a_request_that_is_cancelled_in_a_sync_view_loses_no_slot(given):
    by, when = given["by"], given["when"]
    pool, began, ended = connection.pool, threading.Event(), threading.Event()

    def view(request):
        with ExitStack() as stack:
            stack.callback(ended.set)
            if when == "in a transaction":
                stack.enter_context(transaction.atomic())
            if when != "waiting":
                connection.execute_query("SELECT 1")
            began.set()
            connection.execute_query("SELECT pg_sleep(0.3)")
        return HttpResponse()

    url = "/cancelled"
    urlpatterns.append(path("cancelled", view))

    async def main(app):
        client = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://test")
        if when == "waiting":
            connection.open_pool()
            threading.Timer(1, pool.putconn, [pool.getconn()]).start()
        async with anyio.create_task_group() as tasks:
            if by == "anyio":  # It cancels again at each `await`.
                tasks.start_soon(client.get, url)
                request = tasks.cancel_scope
            else:
                request = asyncio.create_task(client.get(url))
            assert await asyncio.to_thread(began.wait, 20)
            await asyncio.sleep(0.1)
            request.cancel()
        assert await asyncio.to_thread(ended.wait, 20)
        assert (await client.get("/run", params={"q": "SELECT 1"})).json() == [[1]]

    gc.disable()  # The collector must not be what gives the slot back.
    try:
        asyncio.run(main(serving.asgi()))
    finally:
        gc.enable()


def test_the_test_client_reads_many_streams():
    urlpatterns.append(path("stream", lambda _: StreamingHttpResponse(iter("ab"))))
    client = Client()
    for _ in range(300):
        assert b"".join(client.get("/stream").streaming_content) == b"ab"
