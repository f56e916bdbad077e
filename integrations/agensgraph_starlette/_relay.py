"""`BaseHTTPMiddleware` runs the app in a task of its own, which would run ahead of the commit."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

from starlette.middleware.base import DispatchFunction, RequestResponseEndpoint
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Send
from starlette.types import Scope as ASGIScope

from ._request import RequestState


class Relay:
    """Holds the app at its status line until the middleware reads the body, or has sent another."""

    def __init__(
        self, app: ASGIApp, dispatch: DispatchFunction, send: Send, request: RequestState
    ) -> None:
        self._app, self._dispatch, self._send, self._request = app, dispatch, send, request
        self._released = asyncio.Event()

    async def app(self, asgi: ASGIScope, receive: Receive, send: Send) -> None:
        async def send_and_wait(message: Message) -> None:
            await send(message)
            if message["type"] == "http.response.start":
                await self._released.wait()

        await self._app(asgi, receive, send_and_wait)

    async def dispatch(self, request: Request, call_next: RequestResponseEndpoint) -> Response:
        async def call_watched(request: Request) -> Response:
            try:
                response: Any = await call_next(request)
            finally:
                self._request.admit_caller()
            response.body_iterator = self._release_for(response.body_iterator)
            return response  # type: ignore[no-any-return]

        return await self._dispatch(request, call_watched)

    async def _release_for(self, body: AsyncIterator[Any]) -> AsyncIterator[Any]:
        self._released.set()
        async for piece in body:
            yield piece

    async def send(self, message: Message) -> None:
        if is_status := message["type"] == "http.response.start":
            self._request.note_status(message["status"])
        await self._send(message)
        if is_status:
            self._released.set()
