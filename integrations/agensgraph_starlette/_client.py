"""Listening to a request's client: how long its body takes, and whether it has gone."""

import asyncio
from collections import deque
from time import monotonic

from starlette.types import Message, Receive, Scope

_WATCH_AFTER = 0.05
_stoppers: set[asyncio.Task[None]] = set()


class Client:
    scope: Scope
    uses_database = False
    answered = False
    """Whether the whole response is sent, after which a server reports a disconnect anyway."""
    gone = False
    """Whether the client of a safe request left before it was answered."""
    _receive: Receive
    _receivers = 0
    _ahead: deque[asyncio.Task[Message]] | None = None
    """Messages that were asked for in order to hear a disconnect, kept for the app."""

    def on_upload(self, seconds: float) -> None:
        raise NotImplementedError

    async def on_gone(self) -> None:
        raise NotImplementedError

    async def receive(self) -> Message:
        asked_at = monotonic()
        self._receivers += 1
        try:
            message = await (self._take_ahead() if self._ahead else self._listen())
        finally:
            self._receivers -= 1
        if message["type"] == "http.request":
            self.on_upload(monotonic() - asked_at)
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
        if message["type"] == "http.disconnect" and self._may_be_stopped():
            self.gone = True
            stopper = asyncio.create_task(self.on_gone())
            _stoppers.add(stopper)
            stopper.add_done_callback(_stoppers.discard)
        return message

    @property
    def is_safe(self) -> bool:
        return self.scope.get("method") in ("GET", "HEAD")

    def _may_be_stopped(self) -> bool:
        return self.is_safe and self.uses_database and not (self.answered or self.gone)

    def watch(self) -> None:
        """Read ahead of the app, unless it is reading. No more than one piece of a body is held."""
        if self._receivers or not self._may_be_stopped():
            return
        if self._ahead is None:
            self._ahead = deque()
        if not self._ahead or (len(self._ahead) == 1 and _ends_body(self._ahead[0])):
            self._ahead.append(asyncio.create_task(self._listen()))

    def stop_watching(self) -> None:
        while self._ahead:
            self._ahead.pop().cancel()


def _ends_body(reading: asyncio.Task[Message]) -> bool:
    if not reading.done() or reading.cancelled() or reading.exception():
        return False
    return not reading.result().get("more_body")


class InFlight:
    """The requests on one event loop. They share a timer, so a quick one pays for no watcher."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self.requests: set[Client] = set()
        self._ticking = False

    def add(self, request: Client) -> None:
        self.requests.add(request)
        if not self._ticking:
            self._ticking = True
            self.loop.call_later(_WATCH_AFTER, self._tick, set())

    def _tick(self, earlier: set[Client]) -> None:
        for request in earlier & self.requests:
            request.watch()
        self._ticking = bool(self.requests)
        if self._ticking:
            self.loop.call_later(_WATCH_AFTER, self._tick, self.requests.copy())
