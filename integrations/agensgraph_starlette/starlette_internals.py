"""Where we reach into Starlette, which tells middleware nothing of an exception that it handles.

From outside, a handler's redirect looks like a success. So `AnswerErrors` goes just inside each
place that turns an exception into a response. There it ends the transaction ahead of the handlers
and the middleware. An app that no pool serves is left as it is.
"""

import sys
from collections.abc import AsyncIterator, Generator, Iterable
from contextvars import copy_context
from functools import partial
from inspect import GEN_SUSPENDED, getgeneratorstate
from types import AsyncGeneratorType
from typing import Any

import anyio
from starlette import responses, routing
from starlette.applications import Starlette
from starlette.middleware import exceptions
from starlette.middleware.errors import ServerErrorMiddleware
from starlette.requests import HTTPConnection
from starlette.responses import StreamingResponse
from starlette.types import ASGIApp, Receive, Send
from starlette.types import Scope as ASGIScope

from agensgraph_pool.scope import current_scope

from ._answers import AnswerErrors, Place
from ._location import REQUEST_KEY

LIFESPAN_CHECK = "check_pool_lifespan"
"""An attribute of a `pool_lifespan` and its router: raises if the app's lifespan is not running."""

_WRAPPER, _ITERATE = "wrap_app_handling_exceptions", "iterate_in_threadpool"
_END = object()


def require(owner: Any, name: str, library: str = "Starlette") -> Any:
    """A hook that is missing must stop the import: without it, a failed request could commit."""
    if not hasattr(owner, name):
        raise ImportError(
            f"this release of {library} has no {getattr(owner, '__name__', type(owner).__name__)}"
            f".{name}, which agensgraph-pool needs: upgrade agensgraph-pool, or pin {library}"
        )
    return getattr(owner, name)


_wrap = require(routing, _WRAPPER)
require(exceptions, _WRAPPER)
require(ServerErrorMiddleware(routing.Router()), "app")
_catch_all = ServerErrorMiddleware.__call__
_stream, _iterate = StreamingResponse.__call__, require(responses, _ITERATE)


def _wrap_answering(place: Place, app: ASGIApp, request: HTTPConnection, *args: Any) -> Any:
    inner = AnswerErrors(app, place) if REQUEST_KEY in request.scope else app
    return _wrap(inner, request, *args)


async def _catch_all_answering(
    self: ServerErrorMiddleware, scope: ASGIScope, receive: Receive, send: Send
) -> None:
    if REQUEST_KEY in scope:
        app: Any = scope.get("app")
        if isinstance(app, Starlette):
            for owner in (app.router, app.router.lifespan_context):
                if check := getattr(owner, LIFESPAN_CHECK, None):
                    check(app)
                    break
        if type(self.app) is not AnswerErrors:
            self.app = AnswerErrors(self.app, Place.OUTERMOST)
    await _catch_all(self, scope, receive, send)


async def _stream_and_close(
    self: StreamingResponse, scope: ASGIScope, receive: Receive, send: Send
) -> None:
    """Starlette leaves an unfinished body to the collector, which runs its `finally` as anyone."""
    try:
        await _stream(self, scope, receive, send)
    finally:
        request, body = scope.get(REQUEST_KEY), self.body_iterator
        is_paused = isinstance(body, AsyncGeneratorType) and body.ag_frame and not body.ag_running
        if request and (is_paused or request.stalled) and hasattr(body, "aclose"):
            with anyio.move_on_after(request.deadline.total, shield=True):
                await body.aclose()


def _iterate_in_scope(body: Iterable[Any]) -> AsyncIterator[Any]:
    """Starlette gives each piece of a sync body a new context, which would lose a pool.scope()."""
    return _closing(_in_one_context(body)) if current_scope() else _iterate(body)


async def _closing(pieces: Generator[Any]) -> AsyncIterator[Any]:
    try:
        async for piece in _iterate(pieces):
            yield piece
    finally:
        if getgeneratorstate(pieces) == GEN_SUSPENDED:
            with anyio.CancelScope(shield=True):
                await anyio.to_thread.run_sync(pieces.close)


def _in_one_context(body: Iterable[Any]) -> Generator[Any]:
    run, held = copy_context().run, [iter(body)]
    del body
    try:
        while (piece := run(next, held[0], _END)) is not _END:
            yield piece
    finally:
        run(held.clear)  # An unfinished generator's `finally` runs where it loses its last owner.


def _install() -> None:
    # FastAPI copies the wrapper when it is imported, which may be before this or after.
    for name in (_wrap.__module__, routing.__name__, exceptions.__name__, "fastapi.routing"):
        if module := sys.modules.get(name):
            require(module, _WRAPPER, name.partition(".")[0])
            place = Place.ROUTER if module is exceptions else Place.ROUTE
            setattr(module, _WRAPPER, partial(_wrap_answering, place))
    for name in (responses.__name__, _iterate.__module__, "fastapi.routing"):
        if hasattr(sys.modules.get(name), _ITERATE):
            setattr(sys.modules[name], _ITERATE, _iterate_in_scope)
    ServerErrorMiddleware.__call__ = _catch_all_answering  # type: ignore[method-assign]
    StreamingResponse.__call__ = _stream_and_close  # type: ignore[method-assign]


_install()
