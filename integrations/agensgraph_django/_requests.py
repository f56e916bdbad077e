"""Opens a scope when a request starts and closes it when it finishes, with no middleware.

Django's signals come too early, too late or not at all, so the last lines replace three methods.
"""

import asyncio
import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from time import monotonic
from typing import Any

import psycopg
from asgiref.sync import sync_to_async
from django.apps import apps
from django.core.handlers.asgi import ASGIHandler
from django.core.handlers.base import BaseHandler
from django.core.handlers.exception import response_for_exception
from django.core.signals import request_finished, request_started
from django.http import HttpRequest, HttpResponseBase
from django.urls import get_urlconf

from agensgraph_pool.request import FIRST_ERROR_STATUS
from agensgraph_pool.scope import Phase, current_scope, make_current

from ._responses import File, Response
from ._scopes import Request, current_request, main_alias
from .django_internals import keep_connections_per_greenlet, replace

logger = logging.getLogger("agensgraph_pool")

_REQUEST_KEY = "agensgraph.request"
_TASK_KEY = "agensgraph.task"
_LOADED_LATE = apps.ready
_found_running: dict[int, Request] = {}
"""Requests by thread, since under ASGI their last signal comes in another context."""


# The start.


def _start(environ: Any = None, scope: Any = None, **_: object) -> None:
    if threading.local.__module__ != "_thread":
        keep_connections_per_greenlet()
    if scope and (request := current_request()) and request.thread is None:
        request.thread = threading.get_ident()
        request.refund(request.began)  # Under ASGI the body has arrived by now.
    elif alias := main_alias():
        request = Request(alias)
        request.thread = threading.get_ident()
        if scope:
            scope[_REQUEST_KEY] = request  # Django 5.2 drops what a signal does to the context.
        elif environ and environ.get("CONTENT_LENGTH"):
            environ["wsgi.input"] = File(environ["wsgi.input"], partial(_refunded, request))


@contextmanager
def _refunded(request: Request) -> Iterator[None]:
    """WSGI reads the body when a view asks for it, which may be after the first query."""
    began = monotonic()
    try:
        yield
    finally:
        request.refund(began)


def notice_running_request() -> None:
    """A project with no models loads its backend in the first request, after that one's signal."""
    is_running = _LOADED_LATE and get_urlconf() is not None and current_request() is None
    if is_running and (alias := main_alias()):
        request = _found_running[threading.get_ident()] = Request(alias)
        request.thread = threading.get_ident()


async def _handle(handler: ASGIHandler, scope: dict[str, Any], receive: Any, send: Any) -> None:
    """When its handler is cancelled or fails, Django sends no signal, and 5.2 lets the view run on.

    That view would keep its connection, or go on in another thread without what it had set there.
    """
    if not (alias := main_alias()):
        return await _stock_handle(handler, scope, receive, send)
    outside, request, is_done = current_scope(), Request(alias), False
    try:
        await _stock_handle(handler, scope, receive, send)
        is_done = True
    finally:
        try:
            task = scope.pop(_TASK_KEY, None)
            if task and task is not asyncio.current_task() and task.cancel():
                await asyncio.wait([task])
            for body in reversed(request.bodies):
                await body.aclose()
        finally:  # anyio cancels again at each `await`.
            make_current(outside)
            if is_done and not request.checkouts:
                request.finish()
            else:
                await asyncio.shield(_end_in_its_thread(request))


@sync_to_async
def _end_in_its_thread(request: Request) -> None:
    """This queues behind a view that is still running, or waiting for a connection."""
    try:
        for wrapper, checkout in list(request.checkouts.items()):
            if wrapper.checkout is checkout:
                wrapper.close()
    finally:
        request.finish()


# The view, with its middleware.


def _respond(handler: BaseHandler, request: HttpRequest) -> HttpResponseBase:
    served = current_request()
    if served is None or served.target:  # A view may call a handler by itself, for a preview.
        return _stock_respond(handler, request)
    served.target, outside = (request.method, request.path_info), served.outside
    try:
        return _paused(served, _answered(served, request, _stock_respond(handler, request)))
    except BaseException:
        served.finish()
        raise
    finally:
        make_current(outside)


async def _respond_async(handler: BaseHandler, request: HttpRequest) -> HttpResponseBase:
    scope = getattr(request, "scope", {})
    if _REQUEST_KEY in scope:
        make_current(scope.pop(_REQUEST_KEY))
    served = current_request()
    if served is None or served.target:
        return await _stock_respond_async(handler, request)
    served.target, outside = (request.method, request.path_info), served.outside
    if isinstance(handler, ASGIHandler):  # It sends the response before `_handle` goes on.
        scope[_TASK_KEY] = asyncio.current_task()
        return await _answer_async(served, handler, request)
    try:
        return _paused(served, await _answer_async(served, handler, request))
    except BaseException:
        served.finish()
        raise
    finally:
        make_current(outside)


async def _answer_async(
    served: Request, handler: BaseHandler, request: HttpRequest
) -> HttpResponseBase:
    response = await _stock_respond_async(handler, request)
    if served.lost_write or (response.streaming and served.checkouts):
        return await sync_to_async(_answered)(served, request, response)
    return _answered(served, request, response)


def _answered(
    served: Request, request: HttpRequest, response: HttpResponseBase
) -> HttpResponseBase:
    if served.lost_write and response.status_code < FIRST_ERROR_STATUS:
        try:
            raise served.lost_write
        except Exception as error:
            response = response_for_exception(request, error)
    if response.status_code >= 500 and served.may_have_committed:
        logger.error("%s answered %d after a write was committed", served, response.status_code)
    served.start_streaming()
    for checkout in list(served.checkouts.values()) if response.streaming else ():
        with suppress(psycopg.Error):  # The body's next statement finds out.
            checkout.detach_if_idle()
    return response


def _paused(request: Request, response: HttpResponseBase) -> HttpResponseBase:
    """The request is entered again only to read the response or to close it."""
    Response(request).wrap(response)
    return response


# The end.


def _finish(**_: object) -> None:
    """Close its bodies, and end a request that never came to `_respond`, as for a static file."""
    request = _found_running.pop(threading.get_ident(), None) or current_request()
    if request and request.target:
        for body in reversed(request.bodies):
            body.close()
    elif request and request.phase is not Phase.ENDED:
        make_current(request.outside)
        request.finish()


request_started.connect(_start, weak=False)
request_finished.connect(_finish, weak=False)
_stock_handle = replace(ASGIHandler, "handle", _handle)
_stock_respond = replace(BaseHandler, "get_response", _respond)
_stock_respond_async = replace(BaseHandler, "get_response_async", _respond_async)
