import time

from asgiref.sync import iscoroutinefunction, sync_to_async
from django.db import connection, transaction
from django.http import JsonResponse, StreamingHttpResponse
from django.urls import path
from django.utils.decorators import sync_and_async_middleware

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


def run(request, name=None):
    """Runs each `q`, and answers with the last one's rows."""
    if "deadline" in request.GET:
        connection.set_deadline(request.GET["deadline"])
    if "graph" in request.GET:
        connection.set_graph(request.GET["graph"])
    results = [connection.execute_query(query).records for query in request.GET.getlist("q")]
    return JsonResponse(results[-1] if results else [], safe=False)


async def run_async(request):
    if "deadline" in request.GET:
        await connection.aset_deadline(request.GET["deadline"])
    if "graph" in request.GET:
        await connection.aset_graph(request.GET["graph"])
    results = [await connection.aexecute_query(query) for query in request.GET.getlist("q")]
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


def export_graph(request):
    connection.set_graph(request.GET["graph"])
    return StreamingHttpResponse(
        connection.execute_query("SHOW graph_path").records[0][0] for _ in range(1)
    )


def hold(request, seconds):
    connection.set_deadline(None)
    connection.execute_query("SELECT 1")
    time.sleep(seconds)
    return JsonResponse({})


urlpatterns = [
    path("run", run),
    path("run_async", run_async),
    path("same_borrow", same_borrow),
    path("aside", aside),
    path("upload", upload),
    path("export", export),
    path("export_async", export_async),
    path("export_graph", export_graph),
    path("hold/<int:seconds>", hold),
]
