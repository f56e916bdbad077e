"""Seeing a route's answer or its exception, and turning the database's errors into responses."""

from collections.abc import Awaitable, Callable
from enum import Enum
from inspect import isawaitable, iscoroutinefunction
from typing import Any

import psycopg
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Send
from starlette.types import Scope as ASGIScope
from starlette.websockets import WebSocket

from agensgraph_pool import http
from agensgraph_pool.request import FIRST_ERROR_STATUS

from ._location import REQUEST_KEY, route_of
from ._request import BEGINNINGS, RequestState

_CLIENT_GONE = http.Answer(499, "The client closed the request.", {})
_NOT_COMMITTED = http.Answer(500, "The request's changes could not be committed.", {})
_TRY_AGAIN_LATER, _INTERNAL_ERROR = 1013, 1011


class Place(Enum):
    ROUTE = "just around a route and its dependencies"
    ROUTER = "just inside the app's exception handlers"
    OUTERMOST = "outside the app's middleware, where only a handler for `Exception` is left"


class AnswerErrors:
    """Tells the request of each status and exception, and answers for the database's errors."""

    __slots__ = ("app", "place")

    def __init__(self, app: ASGIApp, place: Place) -> None:
        self.app, self.place = app, place

    async def __call__(self, asgi: ASGIScope, receive: Receive, send: Send) -> None:
        if REQUEST_KEY not in asgi:
            return await self.app(asgi, receive, send)
        request: RequestState = asgi[REQUEST_KEY]
        is_route = self.place is Place.ROUTE
        request.enter(asgi, is_route)
        begun, unfinished = "", False
        withheld: Message = {}

        async def begin(start: Message) -> None:
            nonlocal begun, withheld, unfinished
            withheld = start
            start = await request.decide(start, is_route)
            begun, unfinished = start["type"], True
            await send(start)

        def forward(message: Message) -> Awaitable[None]:
            nonlocal begun, unfinished
            is_status = (kind := message["type"]) == "http.response.start"
            if is_status and not request.is_decided:
                return begin(message)
            unfinished = is_status or message.get("more_body", False)
            if kind in BEGINNINGS:
                begun = kind
            return send(message)

        try:
            await self.app(asgi, receive, forward)
            if unfinished:  # The client left, and the body was cancelled.
                request.transaction.cut_short()
        except Exception as error:
            begun = begun or request.handshake  # A route's WebSocket sends around `forward`.
            await request.note_exception(is_route)
            if self.place is Place.OUTERMOST and not begun and (cause := request.take_failure()):
                await _answer_failure(cause, asgi, send, withheld)
            elif not await _answer(error, asgi, send, begun):
                raise
        except BaseException:
            request.note_cancelled(is_route)
            raise


def _leaves(error: BaseException) -> list[BaseException]:
    if isinstance(error, BaseExceptionGroup):
        return [leaf for member in error.exceptions for leaf in _leaves(member)]
    return [error]


def answer_for(error: BaseException, request: RequestState) -> http.Answer | None:
    """In a group the first error decides: the database's later ones follow from it."""
    leaves, committed = _leaves(error), request.may_have_committed
    answers = [http.answer_for(leaf, may_have_committed=committed) for leaf in leaves]
    for leaf, answer in zip(leaves, answers, strict=True):
        if answer is None and not isinstance(getattr(leaf, "orig", leaf), psycopg.Error):
            return None
    return _CLIENT_GONE if request.client.gone else answers[0]


async def _answer(error: Exception, asgi: ASGIScope, send: Send, begun: str) -> bool:
    request: RequestState = asgi[REQUEST_KEY]
    answer, cause = answer_for(error, request), _leaves(error)[0]
    if answer is None:
        return False
    if begun and begun != "websocket.accept":
        return request.client.gone  # Too late for a status: the server breaks the response off.
    handler = None if request.client.gone else _handler_for(cause, asgi)
    if begun or (asgi["type"] == "websocket" and not _can_refuse(asgi)):
        if handler:
            return False
        code = _TRY_AGAIN_LATER if answer.status == 503 else _INTERNAL_ERROR
        http.log_answer(route_of(asgi), code, cause)
        await send({"type": "websocket.close", "code": code, "reason": answer.message})
        return True
    response = await _call(handler, cause, asgi, send) if handler else _render(answer)
    if response:
        http.log_answer(route_of(asgi), response.status_code, cause)
        await response(asgi, request.client.receive, send)
    return True


def _can_refuse(asgi: ASGIScope) -> bool:
    return "websocket.http.response" in (asgi.get("extensions") or ())


async def _answer_failure(error: Exception, asgi: ASGIScope, send: Send, withheld: Message) -> None:
    """A failed commit that nothing has handled. Outside, a catch-all could still answer 200."""
    request: RequestState = asgi[REQUEST_KEY]
    answer, response = answer_for(error, request), None
    if not request.client.gone and (handler := _handler_for(error, asgi, answer is None)):
        response = await _call(handler, error, asgi, send)
    if response is None or response.status_code < FIRST_ERROR_STATUS:
        response = _render(answer or _NOT_COMMITTED)
    http.log_answer(route_of(asgi), response.status_code, error)
    # Where a framework hides the route, its middleware has had its turn. Without these headers
    # a browser hides the answer.
    response.raw_headers += [
        (name, value)
        for name, value in withheld.get("headers", ())
        if name.lower().startswith(b"access-control-")
    ]
    await response(asgi, request.client.receive, send)


def _handler_for(
    error: BaseException, asgi: ASGIScope, last_resort: bool = False
) -> Callable[..., Any] | None:
    app = asgi.get("app")
    handlers = app.exception_handlers if isinstance(app, Starlette) else {}
    keys: list[object] = [kind for kind in type(error).__mro__ if kind is not Exception]
    keys += [Exception, 500] * last_resort
    return next((handlers[key] for key in keys if key in handlers), None)


async def _call(
    handler: Callable[..., Any], error: BaseException, asgi: ASGIScope, send: Send
) -> Any:
    kind = Request if asgi["type"] == "http" else WebSocket
    connection = kind(asgi, asgi[REQUEST_KEY].client.receive, send)
    response: Any
    if iscoroutinefunction(handler):
        response = handler(connection, error)
    else:
        response = await run_in_threadpool(handler, connection, error)
    return await response if isawaitable(response) else response


def _render(answer: http.Answer) -> Response:
    return JSONResponse({"detail": answer.message}, answer.status, answer.headers)
