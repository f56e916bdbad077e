from collections.abc import Callable
from functools import wraps
from typing import Any

from django import db
from django.http import Http404, HttpRequest, HttpResponse, JsonResponse
from django.views.decorators.http import require_safe

from agensgraph_django import connection
from agensgraph_pool import GraphId, Result, to_json
from example_apps.cinema import GRAPH, NO_GRAPH, cypher


def graph_view(view: Callable[..., object]) -> Callable[..., HttpResponse]:
    """Answer with the graph values that a view returns, as JSON."""

    @require_safe
    @wraps(view)
    def answer(request: HttpRequest, **captured: str) -> HttpResponse:
        if GRAPH is None:
            return JsonResponse({"detail": NO_GRAPH}, status=501)
        try:
            return HttpResponse(to_json(view(request, **captured)), "application/json")
        except Http404 as error:
            return JsonResponse({"detail": str(error)}, status=404)
        except db.DataError:
            return JsonResponse({"detail": "The database cannot hold that value."}, status=400)

    return answer


@graph_view
def search(request: HttpRequest) -> list[Any]:
    text = request.GET.get("q", "")
    found = connection.execute_query(cypher.SEARCH_FILMS, cypher.containing(text))
    return [film for (film,) in found.records]


@graph_view
def people(request: HttpRequest) -> list[Any]:
    return [person for (person,) in connection.execute_query(cypher.PEOPLE).records]


@graph_view
def neighbours(request: HttpRequest, film: str) -> Result:
    try:
        film_id = GraphId(film)
    except ValueError:
        raise Http404("That is no film's id.") from None
    found = connection.execute_query(cypher.NEIGHBOURS, [film_id])
    if not found.records:
        raise Http404("There is no such film.")
    return found


@graph_view
def path_between(request: HttpRequest) -> Any:
    names = [find_name(request, field) for field in ("start", "end")]
    found = connection.execute_query(cypher.PATH_BETWEEN, names)
    if not found.records:
        raise Http404("No path joins these two.")
    return found.records[0][0]


def find_name(request: HttpRequest, field: str) -> Any:
    found = connection.execute_query(cypher.FIND_NAME, cypher.named(request.GET.get(field, "")))
    if not found.records:
        raise Http404(f"There is no such person to {field} with.")
    return found.records[0][0]
