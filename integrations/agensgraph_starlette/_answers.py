"""Turning the database's errors into responses."""

import logging
from collections.abc import Awaitable, Callable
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

from ._request import BEGINNINGS, Phase, RequestState
from ._scope import REQUEST_KEY, route_of

logger = logging.getLogger("agensgraph_pool")

_CLIENT_GONE = http.Answer(499, "The client closed the request.", {})
_NOT_COMMITTED = http.Answer(500, "The request's changes could not be committed.", {})
_TRY_AGAIN_LATER, _INTERNAL_ERROR = 1013, 1011


class AnswerErrors:
    """Answers for a database that is busy, slow or away, and notes every other exception."""

    __slots__ = ("app",)

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, asgi: ASGIScope, receive: Receive, send: Send) -> None:
        if REQUEST_KEY not in asgi:
            return await self.app(asgi, receive, send)
        request: RequestState = asgi[REQUEST_KEY]
        if request.location.asgi is not asgi:
            request.location.move_to(asgi)
        if request.route_status or request.phase is Phase.RAISED:
            await request.start_over()
        request.note_entry()
        begun, unfinished = "", False

        def forward(message: Message) -> Awaitable[None]:
            nonlocal begun, unfinished
            unfinished = message.get("more_body", False)
            if message["type"] in BEGINNINGS:
                begun = message["type"]
                request.note_answer(message.get("status", 0))
                if begun == "http.response.start" and _is_streamed(message):
                    unfinished = True
                    return request.begin_stream(message, send)
            return send(message)

        try:
            await self.app(asgi, receive, forward)
            if unfinished:  # The client left, and the body was cancelled.
                request.note_cut_short()
        except Exception as error:
            begun = begun or request.handshake  # A route's WebSocket sends round `forward`.
            if begun:
                request.note_cut_short()
            else:
                await request.note_exception()
            if request.failure or not await _answer(error, asgi, send, begun):
                raise


def _is_streamed(start: Message) -> bool:
    headers = start["headers"] = [*start.get("headers", ())]
    return b"content-length" not in dict(headers) and start["status"] not in (204, 304)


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
        _log(asgi, code, cause)
        await send({"type": "websocket.close", "code": code, "reason": answer.message})
        return True
    response = await _call(handler, cause, asgi, send) if handler else _render(answer)
    if response:
        _log(asgi, response.status_code, cause)
        await response(asgi, request.client.receive, send)
    return True


def _can_refuse(asgi: ASGIScope) -> bool:
    return "websocket.http.response" in (asgi.get("extensions") or ())


async def answer_failure(request: RequestState, send: Send) -> None:
    """Replace the app's response. The app believes it sent, so its handlers are called here."""
    assert request.failure
    (error, withheld), asgi = request.failure, request.location.asgi
    answer, response = answer_for(error, request), None
    if not request.client.gone and (handler := _handler_for(error, asgi, answer is None)):
        await request.admit_handler()
        response = await _call(handler, error, asgi, send)
        await request.dismiss_handler()
    if response is None or response.status_code < 400:
        response = _render(answer or _NOT_COMMITTED)
    _log(asgi, response.status_code, error)
    # The middleware inside has had its turn, and without these a browser hides the answer.
    response.raw_headers += [
        (name, value)
        for name, value in withheld.get("headers", ())
        if name.lower().startswith(b"access-control-")
    ]
    await response(asgi, request.client.receive, send)


class LastResort:
    """An app's handler for `Exception`. After a failed commit, `answer_failure()` calls it."""

    def __init__(self, handler: Callable[..., Any]) -> None:
        self._handler = handler

    async def __call__(self, connection: Request, error: Exception) -> Any:
        if (request := connection.scope.get(REQUEST_KEY)) and request.failure:
            raise error
        return await _run(self._handler, connection, error)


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
    return await _run(handler, kind(asgi, asgi[REQUEST_KEY].client.receive, send), error)


async def _run(handler: Callable[..., Any], connection: object, error: BaseException) -> Any:
    response: Any
    if iscoroutinefunction(handler):
        response = handler(connection, error)
    else:
        response = await run_in_threadpool(handler, connection, error)
    return await response if isawaitable(response) else response


def _render(answer: http.Answer) -> Response:
    return JSONResponse({"detail": answer.message}, answer.status, answer.headers)


def _log(asgi: ASGIScope, status: int, error: BaseException) -> None:
    level = logging.INFO if status < 500 else logging.WARNING
    logger.log(level, "%s answered %d: %s", route_of(asgi), status, http.describe(error))
