"""What `../../test_streams.py` runs inside the project."""

import asyncio
import gc
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from io import RawIOBase
from itertools import chain, product

import httpx
import pytest
import serving
from asgiref.sync import sync_to_async
from box.views import path, urlpatterns
from django.core.handlers.wsgi import WSGIHandler
from django.db import connection, transaction
from django.http import FileResponse, HttpResponse, StreamingHttpResponse
from django.test import Client, RequestFactory

from agensgraph_pool.errors import TenantError

pytestmark = pytest.mark.filterwarnings("ignore:StreamingHttpResponse must consume")


def who():
    return connection.execute_query("SELECT current_setting('app.tenant', true)").scalar() or "-"


def block(tenant):
    return connection.set_settings({"app.tenant": tenant})


def scope(tenant):
    return connection.pool.scope(settings={"app.tenant": tenant})


def rows():
    yield who()
    yield who()


async def async_rows():
    yield await sync_to_async(who)()
    yield await sync_to_async(who)()


class Storage(RawIOBase):
    def __init__(self):
        self.rows = rows()

    def read(self, size=-1):
        return next(self.rows, "").encode()


def filled_later():
    response = StreamingHttpResponse()
    response.streaming_content = rows()
    return response


def serve(view):
    urlpatterns.insert(0, path(f"view{len(urlpatterns)}", view))
    return f"/{urlpatterns[0].pattern}"


def get(name, view):
    url = serve(view)
    if name == "wsgi":
        transport = httpx.WSGITransport(WSGIHandler())
        return httpx.Client(transport=transport).get(f"http://test{url}").text
    client = httpx.AsyncClient(transport=httpx.ASGITransport(serving.asgi()))
    return asyncio.run(client.get(f"http://test{url}")).text


def rewrapped(response):
    response.streaming_content = response.streaming_content
    return response


def test_a_body_keeps_its_tenant_through_any_middleware(given):
    responses = {
        "sync": lambda: StreamingHttpResponse(rows()),
        "async": lambda: StreamingHttpResponse(async_rows()),
        "file": lambda: FileResponse(Storage()),
        "filled later": filled_later,
    }
    middlewares = {
        "none": lambda response: response,
        "wraps": rewrapped,
        "copies": lambda response: StreamingHttpResponse(response.streaming_content),
        "buffers": lambda response: HttpResponse(b"".join(response)),
    }
    outsides = {
        "no tenant": nullcontext,
        "a call": lambda: nullcontext(block("north")),
        "a block": lambda: block("north"),
        "a scope": lambda: scope("north"),
    }
    for case in product(responses, middlewares, outsides, [block, scope]):

        def view(request, case=case):
            made, middleware, outside, inside = case
            with outsides[outside]():
                with inside("south"):
                    response = responses[made]()
                response = middlewares[middleware](response)
                assert who() == ("-" if outside == "no tenant" else "north")
                return response

        assert get(given["name"], view) == "southsouth", case


def test_two_bodies_of_one_request_keep_their_own_tenants(given):
    def view(request):
        block("east")
        with block("north"):
            north = StreamingHttpResponse(rows())
        with block("south"):
            south = StreamingHttpResponse(rows())
        pairs = zip(north, south, strict=True)
        return StreamingHttpResponse(f"{a.decode()} {b.decode()} {who()}," for a, b in pairs)

    assert get(given["name"], view) == "north south east," * 2


def leave_wsgi(url):
    body = WSGIHandler()(RequestFactory().get(url).environ, lambda *_: None)
    next(iter(body))
    body.close()


async def leave_asgi(url):
    messages = asyncio.Queue()
    messages.put_nowait({"type": "http.request"})

    async def send(message):
        if message.get("body"):
            messages.put_nowait({"type": "http.disconnect"})
            await asyncio.Event().wait()

    request = {"type": "http", "method": "GET", "path": url, "headers": []}
    await serving.asgi()(request, messages.get, send)


def test_the_body_of_a_client_that_left_cleans_up_as_its_tenant(given):
    seen, is_wsgi = [], given["name"] == "wsgi"

    def body():
        try:
            yield from rows()
        finally:
            seen.append(who())

    async def async_body():
        try:
            yield "row"
        finally:
            seen.append(await sync_to_async(who)())

    gc.disable()  # The collector must not be what closes a body.
    contents = [body, lambda: chain([], body())] if is_wsgi else [async_body]
    for case in product(contents, [block, scope, lambda it: nullcontext(block(it))], [False, True]):

        def view(request, case=case):
            content, choose, is_copied = case
            with choose("south"):
                response = StreamingHttpResponse(content())
            return StreamingHttpResponse(response.streaming_content) if is_copied else response

        seen.clear()
        leave_wsgi(serve(view)) if is_wsgi else asyncio.run(leave_asgi(serve(view)))
        assert seen == ["south"], case
        assert who() == "-"


def test_a_scope_in_a_request_makes_plain_threads_name_their_tenant():
    pool = connection.pool

    def view(request):
        with scope("north"), ThreadPoolExecutor() as threads:
            refusal = threads.submit(pool.execute_query, "SELECT 1").exception()
        return HttpResponse(isinstance(refusal, TenantError))

    connection.open_pool()
    assert Client().get(serve(view)).content == b"True"


def test_a_cursor_keeps_its_tenant_through_another_s_block():
    with transaction.atomic(), block("north"), connection.chunked_cursor() as cursor:
        cursor.execute("SELECT current_setting('app.tenant') FROM generate_series(1, 4)")
        seen = cursor.fetchmany(1)
        with block("south"):
            assert who() == "south"
            seen += cursor.fetchmany(1)
            assert who() == "south"
        seen += cursor.fetchall()
    assert seen == [("north",)] * 4
