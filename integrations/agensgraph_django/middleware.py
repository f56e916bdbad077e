"""Opens the pools at startup, and answers 503 or 504 when the database is busy, away or slow."""

import logging
import sys
from collections.abc import Callable
from typing import Any

from asgiref.sync import iscoroutinefunction, markcoroutinefunction, sync_to_async
from django import db
from django.core import mail
from django.core.signals import got_request_exception
from django.http import HttpRequest, HttpResponse, JsonResponse

from agensgraph_pool import Deadline, http

from . import _scopes, _sources
from ._errors import graph_is_missing
from .base import DatabaseWrapper

__all__ = ["PoolMiddleware"]

logger = logging.getLogger("agensgraph_pool")

_STARTUP_SECONDS = 10
"""Well within the time after which gunicorn takes a silent worker for dead."""


class PoolMiddleware:
    sync_capable = async_capable = True

    def __init__(self, get_response: Callable[[HttpRequest], Any]) -> None:
        self.get_response = get_response
        self._is_async = iscoroutinefunction(get_response)
        if self._is_async:
            markcoroutinefunction(self)
        got_request_exception.connect(_remember_error)
        # A test client loads middleware too, perhaps while the settings name the real database.
        if not _under_test():
            _open_pools()

    def __call__(self, request: HttpRequest) -> Any:
        if self._is_async:
            return self._call_async(request)
        response = self.get_response(request)
        if error := _unanswered_error(request, response):
            return self.process_exception(request, error) or response
        return response

    async def _call_async(self, request: HttpRequest) -> Any:
        response = await self.get_response(request)
        if error := _unanswered_error(request, response):
            return await sync_to_async(self.process_exception)(request, error) or response
        return response

    def process_exception(self, request: HttpRequest, error: BaseException) -> HttpResponse | None:
        cause = error.__cause__ if isinstance(error, db.Error) and error.__cause__ else error
        served = _scopes.current_request()
        answer = http.answer_for(cause, may_have_committed=not served or served.may_have_committed)
        if answer is None:
            return None
        http.log_answer(served or "a request", answer.status, cause)
        return JsonResponse(
            {"detail": answer.message}, status=answer.status, headers=answer.headers
        )


def _under_test() -> bool:
    return hasattr(mail, "outbox") or "pytest_django" in sys.modules


def _open_pools() -> None:
    for wrapper in db.connections.all():
        if isinstance(wrapper, DatabaseWrapper):
            source = _sources.find(wrapper)
            with wrapper.wrap_database_errors:
                source.open(Deadline(_STARTUP_SECONDS), at_startup=True)
            if source.lacks_graph:
                logger.warning("%s", graph_is_missing(wrapper.alias, source.graph))


def _remember_error(request: HttpRequest | None = None, **_: object) -> None:
    """Django turns another middleware's error into a 500 without calling process_exception()."""
    if request is not None:
        vars(request)["_agensgraph_error"] = sys.exception()


def _unanswered_error(request: HttpRequest, response: HttpResponse) -> BaseException | None:
    return vars(request).pop("_agensgraph_error", None) if response.status_code == 500 else None
