"""A request's tenant and deadline reach everything that it does."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, nullcontext

import httpx
import pytest

from agensgraph_pool.testing import PgBouncer
from tests.django_backend.web import each_server, run, serving
from tests.driving import ask

NORTH = json.dumps({"role": "pg_monitor", "app.tenant": "north"})
WHO = "SELECT current_user = 'pg_monitor', coalesce(current_setting('app.tenant', true), '')"
LIMIT = "SELECT setting::int FROM pg_settings WHERE name = 'statement_timeout'"
SIGN_IN = """
CREATE FUNCTION sign_in(tenant text, local bool) RETURNS void LANGUAGE plpgsql AS $$ BEGIN
    PERFORM set_config('app.tenant', tenant, local);
    PERFORM set_config('role', 'pg_monitor', local);
END $$
"""


@each_server
def test_every_way_in_has_the_request_s_deadline_and_its_own_pool_has_the_tenant(
    migrated, graph, name
):
    migrated.options["deadline"] = 20
    migrated.settings = {"MIDDLEWARE": [], "REPLICA": {"OPTIONS": {"deadline": 100}}}
    tenant = {"settings": NORTH} | ({"graph": "north"} if graph else {})
    ask(migrated.dsn, "CREATE GRAPH north" if graph else "SELECT 1")
    with serving(migrated, name) as client:
        for view in "/run", "/run_async":
            for way in "connection", "pool", "other pool", "replica":
                own = way in ("connection", "pool")
                answer = run(client, WHO, view=view, way=way, **tenant).json()
                assert answer == [[True, "north"] if own else [False, ""]], way
                assert run(client, WHO, view=view, way=way).json() == [[False, ""]]
                for given, seconds in ({}, 20), ({"deadline": 50}, 50):
                    [[limit]] = run(client, LIMIT, view=view, way=way, **given).json()
                    assert 0.7 < limit / 1000 / (100 if way == "replica" else seconds) <= 1, way
                if graph and own:
                    answer = run(client, "SHOW graph_path", view=view, way=way, **tenant)
                    assert answer.json() == [["north"]]
        assert client.get("/fan_out").json() == ["north", "south", "east", "own"]


@each_server
def test_when_every_holder_borrows_again_one_fails_at_once(project, name, tmp_path):
    with (
        (tmp_path / "log").open("w") as log,
        serving(project, name, stderr=log) as client,
        ThreadPoolExecutor(16) as threads,
    ):
        answers = list(threads.map(client.get, ["/borrow_again"] * 16))
    assert sorted(answer.status_code for answer in answers) == [200] * 15 + [503]
    assert max(answer.elapsed.total_seconds() for answer in answers) < 20
    assert "GET /borrow_again for" in (tmp_path / "log").read_text()


@pytest.mark.parametrize(
    ("name", "pooler"), [("gunicorn", False), ("uvicorn", False), ("gunicorn", True)]
)
def test_a_streamed_body_sees_what_the_view_saw(migrated, server, name, pooler):
    ask(migrated.dsn, SIGN_IN)
    migrated.database = {"ATOMIC_REQUESTS": True}
    with PgBouncer(server, "transaction") if pooler else nullcontext() as bouncer:
        migrated.dsn = bouncer.dsn_for(migrated.dsn) if pooler else migrated.dsn
        with serving(migrated, name) as client:
            for given in [
                {"settings": NORTH},
                {"block": NORTH},
                {"scope": NORTH},
                {"in_block": NORTH},
                {"sign_in": "SELECT sign_in('north', true)"},
                {"sign_in": "SELECT sign_in('north', false)"},
                {"sign_in": "SET LOCAL app.tenant = north; SET LOCAL ROLE pg_monitor"},
            ]:
                answer = run(client, WHO, view="/sign_in_and_stream", **given)
                assert answer.text == "[(True, 'north')]" * 2, given
                assert run(client, WHO).json() == [[False, ""]]
            hidden = "SELECT set_config('app.' || 'tenant', 'north', true)"
            with pytest.raises(httpx.HTTPError):
                run(client, WHO, view="/sign_in_and_stream", sign_in=hidden).raise_for_status()


@pytest.mark.cypher
def test_a_request_s_tasks_share_its_graph_and_keep_it_when_they_outlive_it(migrated):
    ask(migrated.dsn, "CREATE GRAPH north")
    query = f"SELECT current_setting('graph_path'), ({LIMIT}) > 0"
    with serving(migrated, "uvicorn") as client:
        assert run(client, query, view="/tasks", graph="north").json() == [["north", True]]
        assert client.get("/outlived").json() == [["north", False]]


def test_what_a_job_in_another_thread_sets_ends_with_the_job(project):
    project.options |= {"deadline": 10, "pool": {"min_size": 1, "max_size": 1}}
    with serving(project, "uvicorn") as client:
        sign_in = "SET app.tenant = north"
        assert run(client, WHO, view="/aside", aside=sign_in).status_code == 200
        answer = run(client, sign_in, WHO, view="/run_async", way="connection")
        assert answer.json() == [[False, ""]]
        assert run(client, sign_in, view="/run_async", way="connection").status_code == 200
        assert run(client, WHO).json() == [[False, ""]]


@pytest.mark.cypher
def test_a_hot_vertex_takes_every_write_under_a_tenant_s_settings(migrated):
    migrated.database = {"ATOMIC_REQUESTS": True}
    ask(migrated.dsn, "SET graph_path = moviekb; CREATE (:counter {n: 0})")
    tenant = json.dumps({"app.tenant": "north"})
    with serving(migrated, "gunicorn") as client, ThreadPoolExecutor(16) as threads:
        queries = ["MATCH (c:counter) SET c.n = c.n + 1"] * 100
        answers = threads.map(lambda q: run(client, q, settings=tenant).status_code, queries)
        assert set(answers) == {200}
    assert ask(migrated.dsn, "SELECT properties FROM moviekb.counter") == {"n": 100}


@pytest.mark.cypher
def test_each_channels_consumer_writes_to_its_own_graph(migrated):
    pytest.importorskip("channels")
    from websockets.sync.client import connect

    def write(socket, tenant):
        for _ in range(10):
            socket.send(tenant)
            assert socket.recv(20) == "written"

    ask(migrated.dsn, "CREATE GRAPH north; CREATE VLABEL note")
    ask(migrated.dsn, "CREATE GRAPH south; CREATE VLABEL note")
    tenants = ["north", "south"] * 2
    with serving(migrated, "channels") as client, ExitStack() as stack:
        client.get("/run")
        url = f"ws://127.0.0.1:{client.base_url.port}"
        sockets = [
            stack.enter_context(connect(f"{url}/{kind}/{tenant}", proxy=None))
            for kind, tenant in zip(["async"] * 2 + ["sync"] * 2, tenants, strict=True)
        ]
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(write, sockets, tenants))
    for tenant in "north", "south":
        notes = ask(migrated.dsn, f"SELECT array_agg(properties) FROM {tenant}.note")
        assert notes == [{"tenant": tenant, "setting": tenant}] * 20


def test_a_task_keeps_its_tenant_when_another_has_lost_their_connection(project, server):
    with PgBouncer(server, "transaction") as bouncer:
        project.dsn = bouncer.dsn_for(project.dsn)
        project.script("""
            import asyncio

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
        """)


def test_a_cancelled_asgi_request_ends_its_view_and_returns_its_connection(project):
    project.options |= {"deadline": 5, "pool": {"min_size": 1, "max_size": 1}}
    project.script("""
        import asyncio, httpx, serving, threading, time
        from box.views import path, urlpatterns
        from django.http import StreamingHttpResponse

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

        urlpatterns += [path("sync", sync_view), path("async", async_view)]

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
    """)


@pytest.mark.cypher
@pytest.mark.parametrize("name", ["wsgi", "asgi"])
def test_a_request_s_task_keeps_what_it_chose_itself(migrated, name):
    ask(migrated.dsn, "CREATE GRAPH north; CREATE GRAPH south; CREATE GRAPH east")
    migrated.script(f"""
        import asyncio, httpx, serving
        from asgiref.sync import sync_to_async
        from box.views import path, urlpatterns
        from django.http import JsonResponse

        WHO = "SELECT current_setting('graph_path'), current_setting('app.tenant')"

        def choose(tenant):
            connection.set_graph(tenant)
            connection.set_settings({{"app.tenant": tenant}})

        async def work(tenant, all_chose):
            if tenant == "east":
                await sync_to_async(choose)(tenant)
            else:
                await connection.aset_graph(tenant)
                await connection.aset_settings({{"app.tenant": tenant}})
            await all_chose.wait()
            seen = (await connection.aexecute_query(WHO)).records
            await sync_to_async(choose, thread_sensitive=False)("moviekb")
            seen += (await connection.aexecute_query(WHO)).records
            seen += (await asyncio.to_thread(connection.pool.execute_query, WHO)).records
            return sorted({{name for row in seen for name in row}})

        async def view(request):
            all_chose = asyncio.Barrier(3)
            tasks = [work(it, all_chose) for it in ("north", "south", "east")]
            return JsonResponse(await asyncio.gather(*tasks), safe=False)

        urlpatterns.append(path("own", view))
        if {name!r} == "wsgi":
            answer = fetch("/own")
            assert fetch("/run", q="SHOW graph_path").json() == [["moviekb"]]
        else:
            client = httpx.AsyncClient(transport=httpx.ASGITransport(serving.asgi()))
            answer = asyncio.run(client.get("http://test/own"))
        assert answer.json() == [["north"], ["south"], ["east"]], answer.text
    """)


def test_a_request_made_inside_another_starts_clean_and_leaves_the_outer_its_tenant(migrated):
    migrated.script("""
        import asyncio, sys
        from asgiref.sync import sync_to_async
        from django.conf import settings
        from django.http import JsonResponse
        from django.test import AsyncClient, Client
        from django.urls import path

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
        urlpatterns = [path(url, view) for url, view in views.items()]
        settings.ROOT_URLCONF, settings.ALLOWED_HOSTS = "__main__", ["*"]
        right = ["", "north", "south", "north"]
        assert Client().get("/outer").json() == Client().get("/async").json() == right
        assert asyncio.run(AsyncClient().get("/async")).json() == right
        assert (who(), Ticket.objects.count()) == ("", 1)
    """)


def test_neither_a_child_task_nor_a_later_choice_takes_the_tenant_from_earlier_code(migrated):
    migrated.script("""
        import asyncio
        from asgiref.sync import async_to_sync, sync_to_async
        from django.conf import settings
        from django.http import JsonResponse
        from django.test import Client
        from django.urls import path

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

        urlpatterns = [path("", view)]
        settings.ROOT_URLCONF, settings.ALLOWED_HOSTS = "__main__", ["*"]
        assert Client().get("/").json() == ["east", "north", "south", "west", "north", "north"]
    """)
