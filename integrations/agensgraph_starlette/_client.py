"""Listening to a request's client: how long its body takes, and whether it has gone."""

import asyncio
from collections import deque
from collections.abc import Callable, Coroutine
from time import monotonic
from typing import Any

from starlette.requests import empty_receive
from starlette.types import Message, Receive

from agensgraph_pool import Deadline

_WATCH_AFTER = 0.05
_stoppers: set[asyncio.Task[None]] = set()


class Client:
    gone = False
    """Whether the client left while someone was to be told of it."""
    upload_seconds = 0.0
    _on_gone: Callable[[], Coroutine[Any, Any, None]] | None = None
    _receivers = 0
    _ahead: deque[asyncio.Task[Message]] | None = None
    """Messages that were asked for in order to hear a disconnect, kept for the app."""

    def __init__(self, receive: Receive, deadline: Deadline) -> None:
        self._receive, self._deadline = receive, deadline

    def when_gone(self, callback: Callable[[], Coroutine[Any, Any, None]] | None) -> None:
        self._on_gone = callback

    async def receive(self) -> Message:
        asked_at = monotonic()
        self._receivers += 1
        try:
            message = await (self._take_ahead() if self._ahead else self._listen())
        finally:
            self._receivers -= 1
        if message["type"] == "http.request":
            seconds = monotonic() - asked_at
            self.upload_seconds += seconds
            self._deadline.extend(seconds)
        return message

    async def _take_ahead(self) -> Message:
        assert self._ahead
        reading = self._ahead[0]
        message = await asyncio.shield(reading)
        if self._ahead and self._ahead[0] is reading:
            self._ahead.popleft()
        return message

    async def _listen(self) -> Message:
        message = await self._receive()
        if message["type"] == "http.disconnect" and self._on_gone and not self.gone:
            self.gone = True
            stopper = asyncio.create_task(self._on_gone())
            _stoppers.add(stopper)
            stopper.add_done_callback(_stoppers.discard)
        return message

    def watch(self) -> None:
        """Read ahead of the app, unless it is reading. No more than one piece of a body is held."""
        if self._receivers or self.gone or not self._on_gone:
            return
        if self._ahead is None:
            self._ahead = deque()
        if not self._ahead or (len(self._ahead) == 1 and _ends_body(self._ahead[0])):
            self._ahead.append(asyncio.create_task(self._listen()))

    def close(self) -> None:
        self._receive, self._on_gone = empty_receive, None
        while self._ahead:
            self._ahead.pop().cancel()


def _ends_body(reading: asyncio.Task[Message]) -> bool:
    if not reading.done() or reading.cancelled() or reading.exception():
        return False
    return not reading.result().get("more_body")


class InFlight:
    """The clients on one event loop. They share a timer, so a quick request pays for no watcher."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self.clients: set[Client] = set()
        self.discard = self.clients.discard
        self._ticking = False

    def add(self, client: Client) -> None:
        self.clients.add(client)
        if not self._ticking:
            self._ticking = True
            self.loop.call_later(_WATCH_AFTER, self._tick, set())

    def _tick(self, earlier: set[Client]) -> None:
        for client in earlier & self.clients:
            client.watch()
        self._ticking = bool(self.clients)
        if self._ticking:
            self.loop.call_later(_WATCH_AFTER, self._tick, self.clients.copy())
