"""The model, view and URL of the Django app."""

import json
from collections.abc import Callable
from typing import Any

from django.conf import settings
from django.db import connection, models
from django.http import HttpRequest, JsonResponse
from django.urls import path

from .apps import as_body
from .jobs import FIND, person


class Person(models.Model):
    number = models.IntegerField(primary_key=True)
    name = models.TextField()
    born = models.IntegerField()

    class Meta:
        app_label = "benchmarks"
        db_table = "person"


def by_orm(number: int) -> Any:
    for _ in range(settings.ORM_QUERIES):
        found = Person.objects.get(number=number)
    return found.name, found.born


def by_query(number: int) -> Any:
    return connection.execute_query(FIND, (number,)).records[0]  # type: ignore[attr-defined]


def by_cursor(number: int) -> Any:
    with connection.cursor() as cursor:
        cursor.execute(FIND, (number,))
        return list(map(json.loads, cursor.fetchone()))  # Django leaves jsonb as text.


_FINDERS: dict[str, Callable[[int], Any]] = {"orm": by_orm, "ours": by_query, "none": person}
find, set_limit = _FINDERS.get(settings.FIND_BY, by_cursor), settings.SET_LIMIT


def view(request: HttpRequest, number: int) -> JsonResponse:
    if set_limit:
        with connection.cursor() as cursor:
            cursor.execute(set_limit)
    return JsonResponse(as_body(find(number)))


urlpatterns = [path("people/<int:number>", view)]
