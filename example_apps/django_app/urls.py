from django.contrib import admin
from django.http import HttpRequest, HttpResponse, JsonResponse
from django.urls import path
from django.views.decorators.csrf import ensure_csrf_cookie
from django.views.generic import TemplateView

from agensgraph_django import connection

from .films import views as films
from .tickets import views as tickets


def ping(request: HttpRequest) -> HttpResponse:
    with connection.cursor() as cursor:
        cursor.execute("SELECT 1")
    return JsonResponse({"database": "up"})


def stats(request: HttpRequest) -> HttpResponse:
    """This borrows nothing, so it answers while the database is down."""
    return JsonResponse(connection.pool.get_stats())


urlpatterns = [
    path("", ensure_csrf_cookie(TemplateView.as_view(template_name="index.html"))),
    path("films", films.search),
    path("films/<film>", films.neighbours),
    path("people", films.people),
    path("path", films.path_between),
    path("screenings", tickets.screenings),
    path("screenings/events", tickets.seat_events),
    path("screenings/<int:screening>/seats/<int:seat>", tickets.buy_seat),
    path("ping", ping),
    path("stats", stats),
    path("admin/", admin.site.urls),
]
