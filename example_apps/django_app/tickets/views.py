from django.contrib.postgres.expressions import ArraySubquery
from django.db.models import OuterRef
from django.http import HttpRequest, HttpResponse, JsonResponse
from django.views.decorators.http import require_POST, require_safe

from .models import Screening, Ticket


@require_safe
def screenings(request: HttpRequest) -> HttpResponse:
    sold = Ticket.objects.filter(screening=OuterRef("pk")).order_by("seat").values("seat")
    rows = Screening.objects.annotate(sold=ArraySubquery(sold)).order_by("film").values()
    return JsonResponse(list(rows), safe=False)


@require_POST
def buy_seat(request: HttpRequest, screening: int, seat: int) -> HttpResponse:
    if seat < 1 or not Screening.objects.filter(pk=screening, seats__gte=seat).exists():
        return JsonResponse({"detail": "There is no such seat."}, status=404)
    # The unique constraint decides between buyers: however many try at once, one row goes in.
    _, created = Ticket.objects.get_or_create(screening_id=screening, seat=seat)
    if not created:
        return JsonResponse({"detail": "That seat is sold."}, status=409)
    return JsonResponse({"screening": screening, "seat": seat}, status=201)
