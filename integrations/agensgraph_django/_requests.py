"""Opens a scope when a request starts and closes it when it finishes, with no middleware."""

import asyncio
import logging
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import Any, TypeVar

import psycopg
from asgiref.sync import sync_to_async
from django.apps import apps
from django.core.handlers.asgi import ASGIHandler
from django.core.handlers.base import BaseHandler
from django.core.handlers.exception import response_for_exception
from django.core.signals import request_finished, request_started
from django.http import HttpRequest, HttpResponseBase, StreamingHttpResponse
from django.urls import Resolver404, get_urlconf, resolve

from agensgraph_pool.scope import Phase, current_scope, make_current

from . import _scopes, django_hooks
from ._scopes import Request, current_request

T = TypeVar("T")

logger = logging.getLogger("agensgraph_pool")

_REQUEST_KEY = "agensgraph.request"
_TASK_KEY = "agensgraph.task"
_LOADED_LATE = apps.ready
_found_running: dict[int, Request] = {}
"""By thread, since under ASGI their last signal comes in another context."""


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


class _File:
    """A file whose reads go through `call`."""

    def __init__(self, file: Any, call: Callable[..., Any]) -> None:
        self._file, self._call = file, call

    def read(self, *size: int) -> Any:
        return self._call(self._file.read, *size)

    def readline(self, *size: int) -> Any:
        return self._call(self._file.readline, *size)

    def __iter__(self) -> Iterator[bytes]:
        return iter(self.readline, b"")

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)


# The start.


def _open(name: object) -> Request | None:
    if not (alias := _scopes.main_alias()):
        return None
    request = Request(alias, name)
    request.open()
    return request


def _start(environ: Any = None, scope: Any = None, **_: object) -> None:
    if threading.local.__module__ != "_thread":
        django_hooks.keep_connections_per_greenlet()
    if scope and (request := current_request()) and request.thread is None:
        request.begin_here()
    elif request := _open(_Route(environ or scope or {})):
        request.thread = threading.get_ident()
        if scope:
            scope[_REQUEST_KEY] = request  # Django 5.2 drops what a signal does to the context.
        elif environ and environ.get("CONTENT_LENGTH"):
            environ["wsgi.input"] = _File(environ["wsgi.input"], partial(_refunded, request))


def _refunded(request: Request, read: Callable[..., T], *size: int) -> T:
    """WSGI reads the body when a view asks for it, which may be after the first query."""
    began = monotonic()
    try:
        return read(*size)
    finally:
        request.refund(monotonic() - began)


def notice_running_request() -> None:
    """A project with no models loads its backend in the first request, after that one's signal."""
    is_running = _LOADED_LATE and get_urlconf() is not None and current_request() is None
    if is_running and (request := _open("a request")):
        request.thread = threading.get_ident()
        _found_running[request.thread] = request


async def _handle(handle: Callable[[], Awaitable[None]], scope: dict[str, Any]) -> None:
    """When its handler is cancelled or fails, Django sends no signal, and 5.2 lets the view run on.

    That view would keep its connection, or go on in another thread without what it had set there.
    """
    if not (request := _open(_Route(scope))):
        return await handle()
    outside = request.outside
    try:
        await handle()
    finally:
        task = scope.pop(_TASK_KEY, None)
        if task and task is not asyncio.current_task() and task.cancel():
            await asyncio.wait([task])
        if request.borrows:
            await sync_to_async(request.close_connections)()
        request.finish()
        make_current(outside)


# The view, with its middleware.


def _respond(respond: Callable[[], HttpResponseBase], http_request: HttpRequest) -> Any:
    request = current_request()
    if request is None or request.has_view:  # A view may call a handler by itself, for a preview.
        return respond()
    request.has_view, outside = True, request.outside
    try:
        return _paused(request, _answered(request, http_request, respond()))
    except BaseException:
        request.finish()
        raise
    finally:
        make_current(outside)


async def _respond_async(
    respond: Callable[[], Awaitable[HttpResponseBase]], http_request: Any, handler: BaseHandler
) -> Any:
    scope = getattr(http_request, "scope", {})
    if _REQUEST_KEY in scope:
        make_current(scope.pop(_REQUEST_KEY))
    request = current_request()
    if request is None or request.has_view:
        return await respond()
    request.has_view, outside = True, request.outside
    if isinstance(handler, ASGIHandler):  # It sends the response before `_handle` goes on.
        scope[_TASK_KEY] = asyncio.current_task()
        return await _aanswered(request, http_request, await respond())
    try:
        return _paused(request, await _aanswered(request, http_request, await respond()))
    except BaseException:
        request.finish()
        raise
    finally:
        make_current(outside)


def _expect_streamed_body(response: StreamingHttpResponse) -> None:
    request = current_request()
    if request and request.phase is Phase.OPEN and "close" not in vars(response):
        request.body_tenant = {**_scopes.present_tenant(), **(request.body_tenant or {})}
        if not request.has_view:  # Nothing will tell us when its middleware is done.
            request.start_streaming()


def _answered(request: Request, http_request: HttpRequest, response: Any) -> HttpResponseBase:
    if request.lost_write and response.status_code < 400:
        try:
            raise request.lost_write
        except Exception as error:
            response = response_for_exception(http_request, error)
    if response.status_code >= 500 and request.may_have_committed:
        logger.error("%s answered %d after a write was committed", request, response.status_code)
    request.start_streaming()
    for borrow in list(request.borrows.values()) if response.streaming else ():
        with suppress(psycopg.Error):  # Its next statement finds out.
            borrow.detach_if_idle()
    return response  # type: ignore[no-any-return]


async def _aanswered(request: Request, http_request: HttpRequest, response: Any) -> Any:
    if request.lost_write or (response.streaming and request.borrows):
        return await sync_to_async(_answered)(request, http_request, response)
    return _answered(request, http_request, response)


# The response.


class _Response:
    """It may be read long after its view, and in the middle of another request."""

    def __init__(self, request: Request) -> None:
        self._request, self._scope = request, current_scope()

    def call(self, function: Callable[..., T], *args: object) -> T:
        reader = current_scope()
        if reader and reader.request is self._request:
            return function(*args)
        make_current(self._scope)
        try:
            return function(*args)
        finally:
            self._scope = current_scope()  # The body may be paused inside a block of its own.
            make_current(reader)

    def read(self, chunks: Iterator[bytes]) -> Iterator[bytes]:
        while (chunk := self.call(next, chunks, None)) is not None:
            yield chunk

    async def read_async(self, chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
        while True:
            reader = current_scope()
            make_current(self._scope)
            try:
                chunk = await anext(chunks, None)
            finally:
                self._scope = current_scope()
                make_current(reader)
            if chunk is None:
                return
            yield chunk

    def close(self, response: HttpResponseBase, close: Callable[[], None]) -> None:
        """Every receiver of `request_finished` is still inside the request."""
        vars(response).pop("close", None)
        try:
            self.call(close)
        finally:
            self._request.finish()


def _paused(request: Request, response: Any) -> Any:
    """The request is entered again only to read the response or to close it."""
    paused = _Response(request)
    vars(response)["close"] = partial(paused.close, response, response.close)
    if response.streaming:
        file = getattr(response, "file_to_stream", None)
        read = paused.read_async if response.is_async else paused.read
        response.streaming_content = read(response.streaming_content)
        if file is not None:  # A WSGI server reads it by itself, and a storage may query for it.
            response.file_to_stream = _File(file, paused.call)
    return response


def _finish(**_: object) -> None:
    """For a request that never came to `_respond`, such as one for a static file."""
    request = _found_running.pop(threading.get_ident(), None) or current_request()
    if request and not request.has_view and request.phase is not Phase.ENDED:
        make_current(request.outside)
        request.finish()


request_started.connect(_start, weak=False)
request_finished.connect(_finish, weak=False)
django_hooks.around_handlers(_respond, _respond_async, _handle)
django_hooks.on_streamed_body(_expect_streamed_body)
