"""What `../../test_scopes.py` runs inside the project."""

import asyncio
import threading
import time

import httpx
import pytest
import serving
from asgiref.sync import async_to_sync, sync_to_async
from box.models import Ticket
from box.views import path, urlpatterns
from cases.helpers import fetch
from django.db import OperationalError, connection, transaction
from django.http import JsonResponse, StreamingHttpResponse
from django.test import AsyncClient, Client


def test_a_task_keeps_its_tenant_when_another_has_lost_their_connection():
    async def north():
        await connection.aset_settings({"app.tenant": "north"})
        await connection.aexecute_query("CREATE TABLE note ()")
        with pytest.raises(OperationalError):
            await connection.aexecute_query("SELECT pg_terminate_backend(pg_backend_pid())")

    async def south():
        await connection.aset_settings({"app.tenant": "south"})
        return (await connection.aexecute_query("SHOW app.tenant")).records

    asyncio.run(north())
    assert asyncio.run(south()) == [("south",)]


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


def test_a_request_s_task_keeps_what_it_chose_itself(given):
    WHO = "SELECT current_setting('graph_path'), current_setting('app.tenant')"

    def choose(tenant):
        connection.set_graph(tenant)
        connection.set_settings({"app.tenant": tenant})

    async def work(tenant, all_chose):
        if tenant == "east":
            await sync_to_async(choose)(tenant)
        else:
            await connection.aset_graph(tenant)
            await connection.aset_settings({"app.tenant": tenant})
        await all_chose.wait()
        seen = (await connection.aexecute_query(WHO)).records
        await asyncio.to_thread(choose, "moviekb")
        seen += (await connection.aexecute_query(WHO)).records
        seen += (await asyncio.to_thread(connection.pool.execute_query, WHO)).records
        return sorted({name for row in seen for name in row})

    async def view(request):
        all_chose = asyncio.Barrier(3)
        tasks = [work(it, all_chose) for it in ("north", "south", "east")]
        return JsonResponse(await asyncio.gather(*tasks), safe=False)

    urlpatterns.append(path("own", view))
    if given["name"] == "wsgi":
        answer = fetch("/own")
        assert fetch("/run", q="SHOW graph_path").json() == [["moviekb"]]
    else:
        client = httpx.AsyncClient(transport=httpx.ASGITransport(serving.asgi()))
        answer = asyncio.run(client.get("http://test/own"))
    assert answer.json() == [["north"], ["south"], ["east"]], answer.text


def test_a_request_made_inside_another_starts_clean_and_leaves_the_outer_its_tenant():
    def who():
        query = "SELECT coalesce(current_setting('app.tenant', true), '')"
        [tenant] = {way.execute_query(query).scalar() for way in (connection, connection.pool)}
        return tenant

    def inner(request, tenant=""):
        if tenant:
            connection.set_settings({"app.tenant": tenant})
        return JsonResponse([who()], safe=False)

    def outer(request):
        connection.set_settings({"app.tenant": "north"})
        with transaction.atomic():
            Ticket.objects.create(seat=1)
            seen = [*Client().get("/inner").json(), who()]
        return JsonResponse([*seen, *Client().get("/inner/south").json(), who()], safe=False)

    async def async_outer(request):
        await connection.aset_settings({"app.tenant": "north"})
        seen = []
        for url in "/inner", "/inner/south":
            seen += [*(await AsyncClient().get(url)).json(), await sync_to_async(who)()]
        return JsonResponse(seen, safe=False)

    views = {"inner": inner, "inner/<tenant>": inner, "outer": outer, "async": async_outer}
    urlpatterns.extend(path(url, view) for url, view in views.items())
    right = ["", "north", "south", "north"]
    assert Client().get("/outer").json() == Client().get("/async").json() == right
    assert asyncio.run(AsyncClient().get("/async")).json() == right
    assert (who(), Ticket.objects.count()) == ("", 1)


def test_neither_a_child_task_nor_a_later_choice_takes_the_tenant_from_earlier_code():
    def who():
        query = "SELECT coalesce(current_setting('app.tenant', true), '')"
        [tenant] = {way.execute_query(query).scalar() for way in (connection, connection.pool)}
        return tenant

    async def child(tenant):
        await connection.aset_settings({"app.tenant": "first"})
        await connection.aset_settings({"app.tenant": tenant})
        return await sync_to_async(who)()

    async def parent():
        children = await asyncio.gather(child("south"), child("west"))
        return [*children, await sync_to_async(who)()]

    def view(request):
        connection.set_settings({"app.tenant": "north"})
        seen = []
        with transaction.atomic():
            with connection.set_settings({"app.tenant": "east"}):
                transaction.on_commit(lambda: seen.append(who()))
            transaction.on_commit(lambda: seen.append(who()))
        return JsonResponse([*seen, *async_to_sync(parent)(), who()], safe=False)

    urlpatterns.append(path("", view))
    assert Client().get("/").json() == ["east", "north", "south", "west", "north", "north"]
