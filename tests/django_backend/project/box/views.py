import asyncio
import json
import os
import threading
import time
from functools import cache, partial

from asgiref.sync import iscoroutinefunction, sync_to_async
from django.conf import settings
from django.db import connection, connections, transaction
from django.http import HttpResponse, JsonResponse, StreamingHttpResponse
from django.urls import path
from django.utils.decorators import sync_and_async_middleware

from agensgraph_pool import ConnectionPool

PAUSE = "SELECT pg_sleep(0.3)"


@sync_and_async_middleware
def querying_middleware(get_response):
    async def async_middleware(request):
        if query := request.GET.get("before"):
            await connection.aexecute_query(query)
        return await get_response(request)

    def middleware(request):
        if query := request.GET.get("before"):
            connection.execute_query(query)
        return get_response(request)

    return async_middleware if iscoroutinefunction(get_response) else middleware


def handler404(request, exception):
    return JsonResponse(connection.execute_query("SELECT 404").records, safe=False, status=404)


@cache
def other_pool():
    pool = ConnectionPool(settings.DSN, min_size=1)
    pool.open()
    return pool


WAYS_IN = {
    "connection": lambda query: connection.execute_query(query),
    "pool": lambda query: connection.pool.execute_query(query),
    "other pool": lambda query: other_pool().execute_query(query),
    "replica": lambda query: connections["replica"].execute_query(query),
}


def run(request, name=None):
    """Runs each `q`, and answers with the last one's rows."""
    if "deadline" in request.GET:
        connection.set_deadline(request.GET["deadline"])
    if "graph" in request.GET:
        connection.set_graph(request.GET["graph"])
    if "settings" in request.GET:
        connection.set_settings(json.loads(request.GET["settings"]))
    execute = WAYS_IN[request.GET.get("way", "connection")]
    results = [execute(query).records for query in request.GET.getlist("q")]
    return JsonResponse(results[-1] if results else [], safe=False)


async def run_async(request):
    if "deadline" in request.GET:
        await connection.aset_deadline(request.GET["deadline"])
    if "graph" in request.GET:
        await connection.aset_graph(request.GET["graph"])
    if "settings" in request.GET:
        await connection.aset_settings(json.loads(request.GET["settings"]))
    execute = connection.aexecute_query
    if way := request.GET.get("way"):
        execute = partial(asyncio.to_thread, WAYS_IN[way])
    results = [await execute(query) for query in request.GET.getlist("q")]
    return JsonResponse(results[-1].records, safe=False)


async def same_borrow(request):
    def through_the_orm():
        with connection.cursor() as cursor:
            return cursor.execute("SHOW app.mark").fetchone()

    await connection.aexecute_query("SET app.mark = 'awaited'")
    return JsonResponse(await sync_to_async(through_the_orm)(), safe=False)


async def aside(request):
    """Runs the `aside` query in another thread than the request's, and then each `q`."""
    if "graph" in request.GET:
        await connection.aset_graph(request.GET["graph"])
    job = sync_to_async(
        lambda: connection.execute_query(request.GET["aside"]), thread_sensitive=False
    )
    result = await job()
    for query in request.GET.getlist("q"):
        await connection.aexecute_query(query)
    return JsonResponse(result.records, safe=False)


def upload(request):
    connection.execute_query("SELECT 1")
    size = len(request.body)
    return JsonResponse(connection.execute_query("SELECT %s::int", [size]).records, safe=False)


def export(request):
    def rows():
        with transaction.atomic():
            for _ in range(5):
                connection.execute_query(request.GET.get("q", PAUSE))
                yield "."

    connection.execute_query("SELECT 1")
    return StreamingHttpResponse(rows())


async def export_async(request):
    async def rows():
        for _ in range(5):
            await connection.aexecute_query(PAUSE)
            yield "."

    return StreamingHttpResponse(rows())


def hold(request, seconds):
    connection.set_deadline(None)
    connection.execute_query("SELECT 1")
    time.sleep(seconds)
    return JsonResponse({})


def sign_up(request, name):
    from agensgraph_django.graphs import migrate_graphs

    migrate_graphs(name)
    return run(request)


def borrow_again(request):
    """Waits until as many requests hold a connection as the pool has."""
    connection.execute_query("SELECT 1")
    ALL_HOLD.wait(20)
    return JsonResponse(connection.pool.execute_query("SELECT 1").records, safe=False)


def sign_in_and_stream(request):
    def body():
        yield str(connection.execute_query(request.GET["q"]).records)
        with transaction.atomic():
            yield str(connection.execute_query(request.GET["q"]).records)

    if "earlier" in request.GET:
        connection.set_settings(json.loads(request.GET["earlier"]))
    if "unused" in request.GET:
        with connection.set_settings(json.loads(request.GET["unused"])):
            StreamingHttpResponse(body())
    if "later" in request.GET:
        later = json.loads(request.GET["later"])
        with connection.set_settings(json.loads(request.GET["block"])):
            response = StreamingHttpResponse(body())
            if request.GET["by"] == "call":
                connection.set_settings(later)
                return response
            with connection.set_settings(later):
                if request.GET["by"] == "body":
                    response.streaming_content = body()
            return response
    if "wrapped_in" in request.GET:  # As GZipMiddleware does, inside a tenant's middleware.
        with connection.set_settings(json.loads(request.GET["wrapped_in"])):
            with connection.set_settings(json.loads(request.GET["block"])):
                response = StreamingHttpResponse(body())
            response.streaming_content = response.streaming_content
            return response
    if "deadline" in request.GET:
        with connection.set_deadline(request.GET["deadline"]):
            return StreamingHttpResponse(body())
    if "block" in request.GET:
        with connection.set_settings(json.loads(request.GET["block"])):
            return StreamingHttpResponse(body())
    if "scope" in request.GET:
        with connection.pool.scope(settings=json.loads(request.GET["scope"])):
            return StreamingHttpResponse(body())
    if "in_block" in request.GET:
        with connection.set_settings({"work_mem": "8MB"}):
            connection.set_settings(json.loads(request.GET["in_block"]))
    if "settings" in request.GET:
        connection.set_settings(json.loads(request.GET["settings"]))
    connection.execute_query(request.GET.get("sign_in", "SELECT 1"))
    return StreamingHttpResponse(body())


async def tasks(request):
    """One task chooses the graph, and another that began before it reads."""

    async def read(event):
        await event.wait()
        return (await connection.aexecute_query(request.GET["q"])).records

    chosen = asyncio.Event()
    sibling = asyncio.create_task(read(chosen))
    await asyncio.create_task(connection.aset_graph(request.GET["graph"]))
    chosen.set()
    return JsonResponse(await sibling, safe=False)


async def fan_out(request):
    """Jobs in other threads choose tenants of their own."""

    def job(tenant):
        connection.set_settings({"app.tenant": tenant})
        return connection.execute_query("SELECT current_setting('app.tenant'), pg_sleep(0.1)")

    await connection.aset_settings({"app.tenant": "own"})
    results = await asyncio.gather(*(asyncio.to_thread(job, it) for it in ("north", "south")))
    with connection.pool.scope(settings={"app.tenant": "block"}):
        results.append(await connection.aexecute_query("SHOW app.tenant"))
    results.append(await connection.aexecute_query("SHOW app.tenant"))
    return JsonResponse([result.records[0][0] for result in results], safe=False)


def tickets(request):
    from box.models import Ticket

    return JsonResponse(list(Ticket.objects.values_list("seat", flat=True)), safe=False)


ALL_HOLD = threading.Barrier(16)

urlpatterns = [
    path("sign_up/<name>", sign_up),
    path("borrow_again", borrow_again),
    path("sign_in_and_stream", sign_in_and_stream),
    path("tasks", tasks),
    path("fan_out", fan_out),
    path("threads_at_load", lambda _: HttpResponse(os.environ["THREADS_AT_LOAD"])),
    path("tickets", tickets),
    path("run", run),
    path("run_async", run_async),
    path("same_borrow", same_borrow),
    path("aside", aside),
    path("upload", upload),
    path("export", export),
    path("export_async", export_async),
    path("hold/<int:seconds>", hold),
]
