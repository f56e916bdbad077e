"""What `../../test_nested_requests.py` runs inside the project."""

import asyncio
import io
import json
import sys
from functools import partial
from wsgiref.util import FileWrapper, setup_testing_defaults

import httpx
import serving
from asgiref.sync import sync_to_async
from box.models import Ticket
from django.conf import settings
from django.core.handlers.wsgi import WSGIHandler
from django.db import connection, transaction
from django.http import FileResponse, JsonResponse, StreamingHttpResponse
from django.test import AsyncClient, Client, TestCase
from django.urls import path


def who(ways=("orm", "pool")):
    query = "SELECT coalesce(current_setting('app.tenant', true), '')"
    runs = {"orm": connection, "pool": connection.pool}
    [tenant] = {runs[way].execute_query(query).scalar() for way in ways}
    return tenant


def be(tenant):
    connection.set_settings({"app.tenant": tenant})


def chunks(ways=("orm", "pool")):
    yield who(ways)
    yield who(ways)


async def async_chunks():
    for _ in range(2):
        yield await sync_to_async(who)()


class Stored(io.RawIOBase):
    def read(self, size=-1):
        return next(vars(self).setdefault("chunks", chunks()), "").encode()


BODIES = {
    "whole": lambda: JsonResponse(who() * 2, safe=False),
    "stream": lambda: StreamingHttpResponse(chunks()),
    "async": lambda: StreamingHttpResponse(async_chunks()),
    "file": lambda: FileResponse(Stored()),
    "raise": lambda: sys.exit(),
}


def inner(request, kind, tenant):
    be(tenant)
    assert who() == tenant
    return BODIES[kind]()


def serve(view):
    urlpatterns.append(path(view.__name__, view))
    return view


def text(response):
    return b"".join(response).decode()


urlpatterns = [path("inner/<kind>/<tenant>", inner)]
settings.ROOT_URLCONF, settings.ALLOWED_HOSTS = __name__, ["*"]


def test_a_view_keeps_its_tenant_whatever_becomes_of_its_own_request():
    @serve
    def outer(request):
        be("north")
        for kind in "whole", "stream", "file":
            response = Client().get(f"/inner/{kind}/south")
            assert who() == "north", kind
            assert next(iter(response)).strip(b'"').startswith(b"south"), kind
            assert who() == "north", kind
            for _ in range(0 if connection.in_atomic_block else 2):  # Django would close it.
                response.close()
            assert who() == "north", kind
        try:
            Client().get("/inner/raise/south")
        except SystemExit:
            assert who() == "north"
        made_first = StreamingHttpResponse(chunks())
        Client().get("/inner/whole/south")
        return made_first

    assert text(Client().get("/outer")) == "north" * 2
    assert who() == ""


def test_open_bodies_each_keep_their_tenant():
    def fetch_two():
        for kind in "stream", "file":
            one, other = (iter(Client().get(f"/inner/{kind}/{it}")) for it in ("east", "west"))
            assert [next(one), next(other), *one, *other] == [b"east", b"west"] * 2

    @serve
    def outer(request):
        be("north")
        fetch_two()

        def body():
            yield text(Client().get("/inner/stream/south"))
            yield who()

        return StreamingHttpResponse(body())

    @serve
    def proxy(request):
        be("north")
        return Client().get("/inner/stream/south")

    fetch_two()
    assert text(Client().get("/outer")) == "southsouthnorth"
    assert text(Client().get("/proxy")) == "southsouth"
    assert who() == ""
    stats = connection.pool.get_stats()
    assert stats["pool_available"] == stats["pool_size"], stats


def test_what_a_view_set_by_sql_reaches_its_own_body_and_no_later_request():
    @serve
    def by_sql(request):
        connection.execute_query("SET app.tenant = 'north'")
        return StreamingHttpResponse(chunks(["orm"]))

    @serve
    def plain(request):
        return JsonResponse(who(), safe=False)

    unread = Client().get("/by_sql")
    assert Client().get("/plain").json() == ""
    assert text(unread) == "north" * 2


def test_a_file_that_the_server_reads_by_itself_has_its_tenant():
    environ = {"PATH_INFO": "/inner/file/south", "wsgi.file_wrapper": FileWrapper}
    setup_testing_defaults(environ)
    body = WSGIHandler()(environ, lambda *_: None)
    assert isinstance(body, FileWrapper) and who() == ""
    assert text(body) == "south" * 2
    body.close()
    assert connection.connection is None


def test_a_response_s_own_close_has_its_tenant():
    class Download(StreamingHttpResponse):
        def close(self):
            closed_as.append(who())
            super().close()

    closed_as, BODIES["download"] = [], lambda: Download(chunks())
    assert text(Client().get("/inner/download/south")) == "south" * 2
    assert closed_as == ["south"]


def test_an_async_view_keeps_its_tenant_too():
    app = serving.asgi()

    async def by_asgi(url):
        client = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://test")
        return (await client.get(url)).text

    @serve
    async def outer(request):
        await connection.aset_settings({"app.tenant": "north"})
        responses = [await AsyncClient().get(f"/inner/async/{it}") for it in ("east", "west")]
        seen = [await sync_to_async(who)()]
        for response in responses:
            seen += [chunk.decode() async for chunk in response]
        seen += [await by_asgi("/inner/async/south"), await sync_to_async(who)()]
        return JsonResponse(seen, safe=False)

    async def main():
        right = ["north", "east", "east", "west", "west", "southsouth", "north"]
        assert (await AsyncClient().get("/outer")).json() == right
        assert json.loads(await by_asgi("/outer")) == right
        unread = await AsyncClient().get("/inner/async/east")
        assert await sync_to_async(who)() == ""
        assert [chunk async for chunk in unread] == [b"east"] * 2
        assert await sync_to_async(who)() == ""

    asyncio.run(main())
    stats = connection.pool.get_stats()
    assert stats["pool_available"] == stats["pool_size"], stats


def test_a_callback_that_was_registered_with_no_tenant_gets_none():
    seen = []

    def note(label):
        seen.append((label, who()))

    @serve
    @transaction.atomic
    def sign_in(request):
        transaction.on_commit(partial(note, "before"))
        be("north")
        with TestCase.captureOnCommitCallbacks() as captured:
            transaction.on_commit(callback := partial(note, "after"), robust=True)
        assert captured == [callback] and captured[0].args == ("after",)
        return JsonResponse({})

    Client().get("/sign_in")
    assert seen == [("before", ""), ("after", "north")]


def test_a_request_made_inside_another_starts_clean_and_leaves_the_outer_its_tenant():
    def asked(request, tenant=""):
        if tenant:
            connection.set_settings({"app.tenant": tenant})
        return JsonResponse([who()], safe=False)

    def outer(request):
        connection.set_settings({"app.tenant": "north"})
        with transaction.atomic():
            Ticket.objects.create(seat=1)
            seen = [*Client().get("/asked").json(), who()]
        return JsonResponse([*seen, *Client().get("/asked/south").json(), who()], safe=False)

    async def async_outer(request):
        await connection.aset_settings({"app.tenant": "north"})
        seen = []
        for url in "/asked", "/asked/south":
            seen += [*(await AsyncClient().get(url)).json(), await sync_to_async(who)()]
        return JsonResponse(seen, safe=False)

    views = {"asked": asked, "asked/<tenant>": asked, "outer": outer, "async": async_outer}
    urlpatterns.extend(path(url, view) for url, view in views.items())
    right = ["", "north", "south", "north"]
    assert Client().get("/outer").json() == Client().get("/async").json() == right
    assert asyncio.run(AsyncClient().get("/async")).json() == right
    assert (who(), Ticket.objects.count()) == ("", 1)
