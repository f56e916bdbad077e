"""Opens a scope when a request starts and closes it when it finishes, with no middleware."""

import asyncio
import threading
from collections.abc import Iterator
from time import monotonic
from typing import Any

from django.apps import apps
from django.core.handlers.asgi import ASGIHandler
from django.core.signals import request_finished, request_started
from django.http import HttpRequest
from django.urls import Resolver404, get_urlconf, resolve

from agensgraph_pool.scope import Phase

from . import _scopes, _sources, asgiref_hooks, django_hooks
from ._scopes import Request, asgi_thread, current_request, request_of_context

_ASGI_KEY = "agensgraph.request"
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
    # One that has its response was never finished. Any other has called us, and goes on later.
    while (earlier := request_of_context.get()) and _has_responded(earlier):
        if earlier.thread == threading.get_ident():
            _close(earlier)
        _leave(earlier)
    if not (request := _open(_Route(environ or scope or {}), earlier)):
        return
    if scope:
        scope[_ASGI_KEY] = asgi_thread.request = request
    elif environ and environ.get("CONTENT_LENGTH"):
        environ["wsgi.input"] = _Upload(environ["wsgi.input"], request)


def _has_responded(request: Request) -> bool:
    return request.phase is not Phase.OPEN or request.has_streamed_body


def _enter_task(http_request: HttpRequest) -> None:
    """Django 5.2 drops what an ASGI signal does to the context."""
    scope = getattr(http_request, "scope", {})
    if request := scope.get(_ASGI_KEY):
        scope[_TASK_KEY] = asyncio.current_task()
        _scopes.activate(request)


async def _finish_if_abandoned(scope: dict[str, Any]) -> None:
    """When its handler is cancelled or fails, Django sends no signal, and 5.2 lets the view run on.

    That view would keep its connection, or go on in another thread without what it had set there.
    """
    request, task = scope.pop(_ASGI_KEY, None), scope.pop(_TASK_KEY, None)
    if request is None or request.phase is Phase.ENDED:
        return
    if task and task is not asyncio.current_task() and task.cancel():
        await asyncio.wait([task])
    await request_finished.asend(sender=ASGIHandler)


def finish(**_: object) -> None:
    if request := current_request():
        _close(request)
        _leave(request)


def _close(request: Request) -> None:
    request.close()
    if request.thread == threading.get_ident():  # AsyncClient finishes in another.
        request.return_connections()


def _leave(request: Request) -> None:
    request_of_context.set(request.caller)
    _scopes.switch_to(request.outside)
    if (
        request.caller
        and request.caller.thread == request.thread
        and asgi_thread.request is request
    ):
        asgi_thread.request = request.caller
    request.forget_caller()


def _expect_streamed_body() -> None:
    if request := current_request():
        request.expect_streamed_body(_sources.pools())


def _start_streaming() -> None:
    if request := current_request():
        request.start_streaming()


request_started.connect(_start, weak=False)
request_finished.connect(finish, weak=False)
django_hooks.before_async_response(_enter_task)
django_hooks.after_asgi_request(_finish_if_abandoned)
django_hooks.on_streamed_body(made=_expect_streamed_body, read=_start_streaming)
