"""Opens a scope when a request starts and closes it when it finishes, with no middleware."""

import asyncio
import threading
from collections.abc import Iterator
from time import monotonic
from typing import Any

from django.apps import apps
from django.core.handlers.asgi import ASGIHandler
from django.core.handlers.base import BaseHandler
from django.core.signals import request_finished, request_started
from django.http import HttpRequest, HttpResponseBase, StreamingHttpResponse
from django.urls import Resolver404, get_urlconf, resolve

from agensgraph_pool.scope import Phase

from . import _bodies, _scopes, _sources, asgiref_hooks, django_hooks
from ._scopes import Request, Stage, asgi_thread, current_request, request_of_context

_REQUEST_KEY = "agensgraph.request"
_TASK_KEY = "agensgraph.task"
_LOADED_LATE = apps.ready


class _Route:
    """A request's name. Unlike the path it holds no user's data, and only a log asks for it."""

    def __init__(self, description: dict[str, Any]) -> None:
        self._description = description

    def __str__(self) -> str:
        given = self._description
        method = given.get("REQUEST_METHOD") or given.get("method") or "a request"
        path = given.get("PATH_INFO") or given.get("path", "")
        try:
            return f"{method} /{resolve(path.removeprefix(given.get('root_path', ''))).route}"
        except Resolver404:
            return f"{method} (no route)"


class _Upload:
    """WSGI reads the body when a view asks for it, which may be after the first query."""

    def __init__(self, stream: Any, request: Request) -> None:
        self._stream, self._request = stream, request

    def read(self, *size: int) -> Any:
        return self._refunded(self._stream.read, *size)

    def readline(self, *size: int) -> Any:
        return self._refunded(self._stream.readline, *size)

    def __iter__(self) -> Iterator[bytes]:
        return iter(self.readline, b"")

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def _refunded(self, read: Any, *size: int) -> Any:
        began = monotonic()
        try:
            return read(*size)
        finally:
            self._request.refund(monotonic() - began)


def served_here() -> Request | None:
    """The running request, if this is the thread that Django keeps its connections in."""
    request = request_of_context.get() or current_request()
    if request and request.thread == threading.get_ident() and request.phase is not Phase.ENDED:
        return request
    return None


def notice_running_request() -> None:
    """A project with no models loads its backend in the first request, after that one's signal."""
    if _LOADED_LATE and get_urlconf() is not None and current_request() is None:
        request = _open("a request")
        if asgiref_hooks.runs_for_a_task():
            asgi_thread.request = request


def _open(name: object, caller: Request | None = None) -> Request | None:
    if not (alias := _scopes.main_alias()):
        return None
    request = Request(alias, name, threading.get_ident(), caller)
    request.open(as_root=caller is not None)
    request_of_context.set(request)
    return request


def _start(environ: Any = None, scope: Any = None, **_: object) -> None:
    if threading.local.__module__ != "_thread":
        django_hooks.keep_connections_per_greenlet()
    while (earlier := request_of_context.get()) and _is_over(earlier):
        if earlier.thread == threading.get_ident():
            earlier.finish()
        earlier.leave()
    description = environ or scope or {}
    if not (request := _open(_Route(description), earlier)):
        return
    description[_REQUEST_KEY] = request
    if scope and not asgi_thread.running():
        asgi_thread.request = request
    elif environ and environ.get("CONTENT_LENGTH"):
        environ["wsgi.input"] = _Upload(environ["wsgi.input"], request)


def _is_over(request: Request) -> bool:
    """One that has its response was never finished. Any other has called us, and goes on later."""
    has_responded = request.phase is Phase.STREAMING or request.has_streamed_body
    return request.phase is Phase.ENDED or (has_responded and request.stage is Stage.NONE)


def _before_view(http_request: HttpRequest) -> Request | None:
    """Gives None where a view calls a handler by itself, as for a preview: that is no request."""
    scope = getattr(http_request, "scope", None)
    if scope is None:
        request: Request | None = http_request.META.pop(_REQUEST_KEY, None)
    elif request := None if _TASK_KEY in scope else scope.get(_REQUEST_KEY):
        scope[_TASK_KEY] = asyncio.current_task()
        _scopes.activate(request)  # Django 5.2 drops what an ASGI signal does to the context.
    if request:
        request.stage = Stage.VIEW
    return request


def _after_view(request: Request, handler: BaseHandler, response: HttpResponseBase | None) -> None:
    streams = isinstance(response, StreamingHttpResponse)
    request.stage = Stage.BODY if streams else Stage.NONE
    if isinstance(handler, ASGIHandler):
        return  # It sends the response and finishes before its caller goes on.
    if streams:
        _bodies.pause(request, response)
    elif response is None:
        request.finish()
        request.leave()


async def _finish_if_abandoned(scope: dict[str, Any]) -> None:
    """When its handler is cancelled or fails, Django sends no signal, and 5.2 lets the view run on.

    That view would keep its connection, or go on in another thread without what it had set there.
    """
    request, task = scope.pop(_REQUEST_KEY, None), scope.pop(_TASK_KEY, None)
    if request is None or request.phase is Phase.ENDED:
        return
    if task and task is not asyncio.current_task() and task.cancel():
        await asyncio.wait([task])
    caller, outside = request.caller, request.outside
    _scopes.activate(request)
    try:
        await request_finished.asend(sender=ASGIHandler)
    finally:
        _scopes.switch_request(caller, outside)


def _finish(**_: object) -> None:
    """Closing any response sends this signal, also one that a view got from another request."""
    if (request := current_request()) and request.stage is not Stage.VIEW:
        request.finish()
        request.leave()


def _expect_streamed_body(response: StreamingHttpResponse) -> None:
    if not _bodies.was_paused(response) and (request := current_request()):
        request.expect_streamed_body(_sources.pools())


def _start_streaming(response: StreamingHttpResponse) -> None:
    if not _bodies.was_paused(response) and (request := current_request()):
        request.start_streaming()


request_started.connect(_start, weak=False)
request_finished.connect(_finish, weak=False)
django_hooks.around_views(_before_view, _after_view)
django_hooks.after_asgi_request(_finish_if_abandoned)
django_hooks.on_streamed_body(_expect_streamed_body, _start_streaming)
