"""The request that this thread is serving, followed without any middleware.

Django keeps a request's connections in one thread, under ASGI too, and sends its request signals
there. It has no signal for the start of a streamed body, so the response's own property tells us.
"""

import sys
import threading
from collections.abc import AsyncIterator, Iterator
from time import monotonic
from typing import TYPE_CHECKING, Any

from asgiref.sync import sync_to_async
from django.apps import apps
from django.core.signals import request_finished, request_started
from django.http import StreamingHttpResponse
from django.urls import Resolver404, resolve

from agensgraph_pool import Deadline, http

from . import _threads

if TYPE_CHECKING:
    from ._terms import Terms

SCOPE_KEY = "agensgraph.request"
_LOADED_LATE = apps.ready


class Request:
    """As the value of `http.commits`, it hears of writes and is found by its side jobs."""

    streams = is_over = may_have_committed = False

    def __init__(self, description: dict[str, Any]) -> None:
        self._description, self._began = description, monotonic()
        self.members: list[Terms] = []
        self.graphs: dict[str, str | None] = {}
        """The graph that the view chose, for each alias."""

    def __str__(self) -> str:
        """The route, which unlike the path holds no user's data. Only a busy pool asks for it."""
        given = self._description
        method = given.get("REQUEST_METHOD") or given.get("method") or "a request"
        path = given.get("PATH_INFO") or given.get("path", "")
        try:
            return f"{method} /{resolve(path.removeprefix(given.get('root_path', ''))).route}"
        except Resolver404:
            return f"{method} (no route)"

    def deadline(self, seconds: float | None) -> Deadline:
        """Every alias counts from the request's arrival."""
        deadline = Deadline(seconds)
        deadline.expires_at = self._began + deadline.total
        return deadline

    def refund(self, seconds: float) -> None:
        self._began += seconds
        for terms in self.members:
            terms.deadline.extend(seconds)


class _Current(threading.local):
    request: Request | None = None


current = _Current()


class _Upload:
    """WSGI reads the body when a view asks for it, which may be after the first query."""

    def __init__(self, stream: Any, request: Request) -> None:
        self._stream, self._request = stream, request

    def read(self, *size: int) -> Any:
        return self._refunded(self._stream.read, *size)

    def readline(self, *size: int) -> Any:
        return self._refunded(self._stream.readline, *size)

    def __iter__(self) -> Iterator[bytes]:
        return iter(self.readline, b"")

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def _refunded(self, read: Any, *size: int) -> Any:
        began = monotonic()
        try:
            return read(*size)
        finally:
            self._request.refund(monotonic() - began)


def _start(environ: Any = None, scope: Any = None, **_: object) -> None:
    if current.request is not None:
        _finish()
    request = current.request = Request(environ or scope or {})
    http.commits.set(request)
    if scope:
        scope[SCOPE_KEY] = request  # Django may drop what an ASGI signal does to the context.
    elif environ and environ.get("CONTENT_LENGTH"):
        environ["wsgi.input"] = _Upload(environ["wsgi.input"], request)


def _finish(**_: object) -> None:
    request, current.request = current.request, None
    if request is not None:
        for terms in request.members:
            terms.leave()
    elif elsewhere := in_context():
        elsewhere.is_over = True  # AsyncClient sends this signal from another thread.
    http.commits.set(None)


def in_context() -> Request | None:
    """The request that this code runs for, in whichever thread."""
    witness = http.commits.get()
    return witness if isinstance(witness, Request) else None


def in_thread() -> Request | None:
    """The request that this thread serves, which from here on is in the context too."""
    request = current.request
    if request is None:
        return None
    if request.is_over:
        _finish()
        return None
    if http.commits.get() is not request:
        http.commits.set(request)
    return request


def notice_running_request() -> None:
    """A project with no models loads its backend in the first request, after that one's signal."""
    if not _LOADED_LATE or current.request is not None:
        return
    if "django.core.handlers.asgi" in sys.modules and _threads.is_kept_for_one_request():
        current.request = Request({})
    elif handler := _threads.locals_of("WSGIHandler.__call__"):
        current.request = Request(handler["environ"])


def _start_streaming() -> None:
    request = current.request
    if request is not None and not request.streams:
        request.streams = True
        for terms in request.members:
            terms.apply_deadline()


def _streamed(parts: Iterator[bytes]) -> Iterator[bytes]:
    _start_streaming()
    yield from parts


async def _streamed_async(parts: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    await sync_to_async(_start_streaming)()
    async for part in parts:
        yield part


def _watch_streaming() -> None:
    original = vars(StreamingHttpResponse)["streaming_content"]

    def streaming_content(response: StreamingHttpResponse) -> Any:
        _start_streaming()  # A test may never read the body, and so never end its request.
        return (_streamed_async if response.is_async else _streamed)(original.fget(response))

    StreamingHttpResponse.streaming_content = original.getter(streaming_content)


request_started.connect(_start)
request_finished.connect(_finish)
_watch_streaming()
