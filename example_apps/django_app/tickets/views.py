import os
from uuid import UUID

from django.contrib.postgres.expressions import ArraySubquery
from django.core.exceptions import BadRequest
from django.db.models import OuterRef
from django.http import HttpRequest, HttpResponse, JsonResponse, StreamingHttpResponse
from django.views.decorators.http import require_POST, require_safe

from agensgraph_pool import AsyncNullConnectionPool
from example_apps.cinema import live

from .models import Screening, Ticket

# Django's own pool is sync, and would need a thread for each open page. This one only listens.
listening = AsyncNullConnectionPool(os.environ["AGENSGRAPH_DSN"], name="listening")


def buyer_of(request: HttpRequest) -> UUID | None:
    text = request.GET.get("buyer")
    try:
        return None if text is None else UUID(text)
    except ValueError:
        raise BadRequest("The buyer must be a UUID.") from None


@require_safe
def screenings(request: HttpRequest) -> HttpResponse:
    sold = Ticket.objects.filter(screening=OuterRef("pk")).order_by("seat").values("seat")
    yours = sold.filter(buyer=buyer_of(request), buyer__isnull=False)
    rows = Screening.objects.annotate(sold=ArraySubquery(sold), yours=ArraySubquery(yours))
    return JsonResponse(list(rows.order_by("film").values()), safe=False)


@require_safe
async def seat_events(request: HttpRequest) -> StreamingHttpResponse:
    await listening.open()
    return StreamingHttpResponse(live.seat_events(listening), content_type="text/event-stream")


@require_POST
def buy_seat(request: HttpRequest, screening: int, seat: int) -> HttpResponse:
    if seat < 1 or not Screening.objects.filter(pk=screening, seats__gte=seat).exists():
        return JsonResponse({"detail": "There is no such seat."}, status=404)
    # The unique constraint decides between buyers: however many try at once, one row goes in.
    _, created = Ticket.objects.get_or_create(
        screening_id=screening, seat=seat, defaults={"buyer": buyer_of(request)}
    )
    if not created:
        return JsonResponse({"detail": "That seat is sold."}, status=409)
    return JsonResponse({"screening": screening, "seat": seat}, status=201)
