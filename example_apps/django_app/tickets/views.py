import os

from django.contrib.postgres.expressions import ArraySubquery
from django.db.models import OuterRef
from django.http import HttpRequest, HttpResponse, JsonResponse, StreamingHttpResponse
from django.views.decorators.http import require_POST, require_safe

from agensgraph_pool import AsyncNullConnectionPool
from example_apps.cinema import live

from .models import Screening, Ticket

# Django's own pool is sync, and would need a thread for each open page. This one only listens.
listening = AsyncNullConnectionPool(os.environ["AGENSGRAPH_DSN"], name="listening")


@require_safe
def screenings(request: HttpRequest) -> HttpResponse:
    sold = Ticket.objects.filter(screening=OuterRef("pk")).order_by("seat").values("seat")
    rows = Screening.objects.annotate(sold=ArraySubquery(sold)).order_by("film").values()
    return JsonResponse(list(rows), safe=False)


@require_safe
async def seat_events(request: HttpRequest) -> StreamingHttpResponse:
    await listening.open()
    return StreamingHttpResponse(live.seat_events(listening), content_type="text/event-stream")


@require_POST
def buy_seat(request: HttpRequest, screening: int, seat: int) -> HttpResponse:
    if seat < 1 or not Screening.objects.filter(pk=screening, seats__gte=seat).exists():
        return JsonResponse({"detail": "There is no such seat."}, status=404)
    # The unique constraint decides between buyers: however many try at once, one row goes in.
    _, created = Ticket.objects.get_or_create(screening_id=screening, seat=seat)
    if not created:
        return JsonResponse({"detail": "That seat is sold."}, status=409)
    return JsonResponse({"screening": screening, "seat": seat}, status=201)
