"""What `../../test_tenants.py` runs inside the project."""

import asyncio

import httpx
import pytest
import serving
from asgiref.sync import async_to_sync, sync_to_async
from box.views import path, urlpatterns
from cases.helpers import fetch
from django.db import OperationalError, connection, transaction
from django.http import JsonResponse
from django.test import Client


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
