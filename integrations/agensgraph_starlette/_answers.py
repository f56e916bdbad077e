"""Turning the database's errors into responses."""

import logging
import sys
from collections.abc import Awaitable, Callable
from inspect import isawaitable
from typing import Any

import psycopg
from starlette.concurrency import run_in_threadpool
from starlette.middleware.errors import ServerErrorMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from starlette.websockets import WebSocket

from agensgraph_pool import http

from ._request import SCOPE_KEY, RequestBorrows, route_of

logger = logging.getLogger("agensgraph_pool")

_CLIENT_GONE = http.Answer(499, "The client closed the request.", {})
_NOT_COMMITTED = http.Answer(500, "The request's changes could not be committed.", {})
_TRY_AGAIN_LATER, _INTERNAL_ERROR = 1013, 1011


class AnswerErrors:
    """Answers for a database that is busy, slow or away, and notes every other exception."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request: RequestBorrows | None = scope.get(SCOPE_KEY)
        if request is None:
            return await self.app(scope, receive, send)
        if request.raised and not request.detached:
            await request.start_over()
        sent, callers_error = "", sys.exception()
        held: list[Message] = []

        def forward(message: Message) -> Awaitable[None]:
            nonlocal sent
            error = None if sent else sys.exception()
            if error is not None and error is not callers_error and _is_replaced(error, request):
                return _keep(held, message)
            sent = message["type"]
            return send(message)

        try:
            await self.app(scope, receive, forward)
        except Exception as error:
            request.raised = request.unwound = True
            if not request.commit_error and await _answer(error, request, scope, send, sent):
                return held.clear()
            raise
        finally:
            for message in held:
                await send(message)


async def _keep(held: list[Message], message: Message) -> None:
    held.append(message)


def _is_replaced(error: BaseException, request: RequestBorrows) -> bool:
    """Note a response that answers an exception, and say whether ours should take its place.

    Starlette tells middleware nothing of a handled exception, but it sends the handler's response
    from inside the `except`. Its last resort sends a 500 first, and raises afterwards.
    """
    catcher = error.__traceback__ and error.__traceback__.tb_frame.f_globals.get("__name__")
    if catcher == "starlette._exception_handler":
        request.raised = True
    elif catcher == ServerErrorMiddleware.__module__:
        request.raised = request.unwound = True
        return _answer_for(error, request) is not None
    return False


def _leaves(error: BaseException) -> list[BaseException]:
    if isinstance(error, BaseExceptionGroup):
        return [leaf for member in error.exceptions for leaf in _leaves(member)]
    return [error]


def _answer_for(error: BaseException, request: RequestBorrows) -> http.Answer | None:
    """In a group the first error decides: the database's later ones follow from it."""
    leaves, committed = _leaves(error), not request.is_repeatable
    answers = [http.answer_for(leaf, may_have_committed=committed) for leaf in leaves]
    for leaf, answer in zip(leaves, answers, strict=True):
        if answer is None and not isinstance(leaf, psycopg.Error):
            return None
    return _CLIENT_GONE if request.gone else answers[0]


async def _answer(
    error: Exception, request: RequestBorrows, scope: Scope, send: Send, sent: str
) -> bool:
    answer, cause = _answer_for(error, request), _leaves(error)[0]
    if answer is None:
        return False
    if sent and sent not in ("websocket.accept", "websocket.send"):
        return request.gone  # Too late for a status: the server breaks the response off.
    if sent or (scope["type"] == "websocket" and not _can_refuse(scope)):
        code = _TRY_AGAIN_LATER if answer.status == 503 else _INTERNAL_ERROR
        _log(scope, code, cause)
        await send({"type": "websocket.close", "code": code, "reason": answer.message})
        return True
    handler = None if request.gone else _handler_for(cause, scope)
    if response := await _respond(handler, answer, cause, request, scope, send):
        await response(scope, request.receive, send)
    return True


def _can_refuse(scope: Scope) -> bool:
    return "websocket.http.response" in (scope.get("extensions") or ())


async def answer_failed_commit(request: RequestBorrows, send: Send) -> None:
    """Replace the app's response. The app believes it sent, so its handlers are called here."""
    error, scope = request.commit_error, request.scope
    assert error and request.withheld
    answer = _answer_for(error, request)
    handler = None if request.gone else _handler_for(error, scope, last_resort=answer is None)
    answer = answer or _NOT_COMMITTED
    response = await _respond(handler, answer, error, request, scope, send) or _render(answer)
    if response.status_code < 400:
        response = _render(answer)
    # The middleware inside has had its turn, and without these a browser hides the answer.
    response.raw_headers += [
        (name, value)
        for name, value in request.withheld.get("headers", ())
        if name.lower().startswith(b"access-control-")
    ]
    await response(scope, request.receive, send)


def _handler_for(
    error: BaseException, scope: Scope, last_resort: bool = False
) -> Callable[..., Any] | None:
    handlers = getattr(scope.get("app"), "exception_handlers", {})
    keys: list[object] = [kind for kind in type(error).__mro__ if kind is not Exception]
    keys += [Exception, 500] * last_resort
    return next((handlers[key] for key in keys if key in handlers), None)


async def _respond(
    handler: Callable[..., Any] | None,
    answer: http.Answer,
    error: BaseException,
    request: RequestBorrows,
    scope: Scope,
    send: Send,
) -> Response | None:
    response: Any = _render(answer)
    if handler:
        kind = Request if scope["type"] == "http" else WebSocket
        response = await run_in_threadpool(handler, kind(scope, request.receive, send), error)
        response = await response if isawaitable(response) else response
    if response:
        _log(scope, response.status_code, error)
    return response  # type: ignore[no-any-return]


def _render(answer: http.Answer) -> Response:
    return JSONResponse({"detail": answer.message}, answer.status, answer.headers)


def _log(scope: Scope, status: int, error: BaseException) -> None:
    level = logging.INFO if status < 500 else logging.WARNING
    logger.log(level, "%s answered %d: %s", route_of(scope), status, http.describe(error))
