"""A streamed body, which may be read long after its view, and in the middle of another request."""

from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from agensgraph_pool.scope import current_scope

from ._scopes import Request, Stage, request_of_context, switch_request

_PAUSED = "_agensgraph_paused"


def pause(request: Request, response: Any) -> None:
    """Leave the request, and enter it again only to read the body or to close the response."""
    body, file = _Body(request), getattr(response, "file_to_stream", None)
    read = body.read_async if response.is_async else body.read
    response.streaming_content = read(response.streaming_content)
    if file is not None:
        response.file_to_stream = _File(file, body)
    vars(response).update({"close": partial(body.close, response.close), _PAUSED: True})
    request.start_streaming()
    request.stage = Stage.PAUSED
    switch_request(request.caller, request.outside)


def was_paused(response: object) -> bool:
    return _PAUSED in vars(response)


class _Body:
    def __init__(self, request: Request) -> None:
        self._request, self._scope = request, current_scope()

    @contextmanager
    def running(self) -> Iterator[None]:
        request, reader, scope = self._request, request_of_context.get(), current_scope()
        if reader is request:
            yield
            return
        request.stage = Stage.BODY
        switch_request(request, self._scope)
        try:
            yield
        finally:
            if request_of_context.get() is request:
                self._scope = current_scope()  # The body may be paused inside a block of its own.
            request.stage = Stage.PAUSED
            switch_request(reader, scope)

    def close(self, close_response: Callable[[], None]) -> None:
        with self.running():
            try:
                close_response()
            finally:
                # If a view has answered with another request's response, the signal ends only that.
                self._request.finish()

    def read(self, chunks: Iterator[bytes]) -> Iterator[bytes]:
        while True:
            with self.running():
                chunk = next(chunks, None)
            if chunk is None:
                return
            yield chunk

    async def read_async(self, chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
        while True:
            with self.running():
                chunk = await anext(chunks, None)
            if chunk is None:
                return
            yield chunk


class _File:
    """A WSGI server reads a `FileResponse`'s file by itself, and a storage may query for it."""

    def __init__(self, file: Any, body: _Body) -> None:
        self._file, self._body = file, body

    def read(self, *size: int) -> Any:
        with self._body.running():
            return self._file.read(*size)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)
