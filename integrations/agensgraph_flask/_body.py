"""A response's body, which runs inside its request's scope."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from contextvars import Context
from math import inf
from threading import TIMEOUT_MAX, Event, Thread
from time import monotonic

from agensgraph_pool.errors import ReleasedConnection
from agensgraph_pool.request import run

from ._request import Request


class Body:
    """A client that stops reading may keep the request's connection for one budget."""

    _closed: Event | None = None
    _due = inf
    """When the piece that the server is sending will have taken too long."""

    def __init__(self, body: Iterable[bytes], request: Request, context: Context) -> None:
        self._body, self._request, self._run = body, request, context.run

    def __iter__(self) -> Iterator[bytes]:
        chunks = self._run(iter, self._body)
        while (chunk := self._run(next, chunks, None)) is not None:
            if self._request.source.pool.is_held_by(self._request.scope):
                self._due = monotonic() + self._request.scope.deadline.total
                if not self._closed:  # The server's own thread may get stuck in the write.
                    self._closed = Event()
                    Thread(target=self._watch, args=[self._closed], daemon=True).start()
            yield chunk
            self._due = inf
        self._request.is_complete = True

    def _watch(self, closed: Event) -> None:
        while (left := self._due - monotonic()) > 0:
            if closed.wait(min(left, self._request.scope.deadline.total, TIMEOUT_MAX)):
                return
        for conn in [*self._request.transaction.conns.values()]:
            with suppress(ReleasedConnection):
                run(self._request.source.give_back(conn))

    def close(self) -> None:
        if self._closed:
            self._closed.set()
        try:
            if hasattr(self._body, "close"):
                self._run(self._body.close)
        finally:
            self._run(self._request.close)
