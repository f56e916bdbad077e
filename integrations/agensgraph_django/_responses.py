"""A streamed body runs after its view, so each of its steps enters the scope that it belongs to."""

from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import AsyncGeneratorType, GeneratorType
from typing import IO, Any

from django.http import StreamingHttpResponse

from agensgraph_pool.scope import Phase, Scope, current_scope, make_current

from ._scopes import Request, Values, WithScope, current_request
from .django_internals import replace


class File:
    """A file that is read inside `around()`."""

    def __init__(self, file: IO[bytes], around: Callable[[], AbstractContextManager[None]]) -> None:
        self._file, self._around = file, around

    def read(self, *size: int) -> bytes:
        with self._around():
            return self._file.read(*size)

    def readline(self, *size: int) -> bytes:
        with self._around():
            return self._file.readline(*size)

    def __iter__(self) -> Iterator[bytes]:
        return iter(self.readline, b"")

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)


class _Paused:
    """Reads and closes a response in a scope of its own, which the reader does not see."""

    _scope: Scope | None = None
    _chunks: object = None

    def _resume(self, reader: Scope | None) -> None:
        raise NotImplementedError

    def wrap(self, response: Any) -> None:
        close = response.close
        # With a `partial` here, CPython 3.11 crashes after some streams through the test client.
        response.close = lambda: self._close(response, close)
        if response.streaming:
            file = getattr(response, "file_to_stream", None)
            read = self._read_async if response.is_async else self._read
            self._chunks = read(response.streaming_content)
            _stock_set_body(response, self._chunks)
            if file is not None:  # A WSGI server reads it by itself, and a storage may query.
                response.file_to_stream = File(file, self._entered)

    @contextmanager
    def _entered(self) -> Iterator[None]:
        self._resume(reader := current_scope())
        try:
            yield
        finally:
            self._scope = current_scope()  # The body may be paused inside a block of its own.
            make_current(reader)

    def _read(self, chunks: Iterator[bytes]) -> Iterator[bytes]:
        while True:
            with self._entered():
                if (chunk := next(chunks, None)) is None:
                    return
            yield chunk

    async def _read_async(self, chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
        while True:
            with self._entered():
                if (chunk := await anext(chunks, None)) is None:
                    return
            yield chunk

    def _close(self, response: Any, close: Callable[[], None]) -> None:
        vars(response).pop("close", None)
        with self._entered():
            close()


class Response(_Paused):
    """A response may be read long after its view, and in the middle of another request."""

    def __init__(self, request: Request) -> None:
        self._request, self._scope = request, current_scope()

    def _resume(self, reader: Scope | None) -> None:
        if not (reader and reader.request is self._request):
            make_current(self._scope)

    def _close(self, response: Any, close: Callable[[], None]) -> None:
        """Every receiver of `request_finished` is still inside the request."""
        try:
            super()._close(response, close)
        finally:
            self._request.finish()


class Body(_Paused):
    """A body keeps what the `with` blocks around it gave, whoever wraps it or reads it."""

    def __init__(self, content: object, values: Values) -> None:
        self._content, self._values = content, values

    def _resume(self, reader: Scope | None) -> None:
        if self._scope:
            make_current(self._scope)
        elif self._values:
            WithScope(self._values)

    def close(self) -> None:
        with self._entered():
            _close_generator(self._chunks)
            _close_generator(self._content)
            if not isinstance(self._content, AsyncGeneratorType):
                self._content = None  # This closes a generator inside a `chain()` or a `map()`.

    async def aclose(self) -> None:
        if isinstance(self._content, AsyncGeneratorType) and not self._content.ag_running:
            with self._entered():
                await self._content.aclose()


def _close_generator(content: object) -> None:
    if isinstance(content, GeneratorType) and not content.gi_running:
        content.close()


def _set_body(response: StreamingHttpResponse, content: object) -> None:
    """Only while a body is set can we see the `with` blocks that it is made in."""
    _stock_set_body(response, content)
    if (request := current_request()) and request.phase is not Phase.ENDED:
        values = request.values_of_blocks()
        request.bodies.append(body := Body(content, values))
        if values or isinstance(content, AsyncGeneratorType):
            body.wrap(response)
        if not request.target:  # Nothing will tell us when its middleware is done.
            request.start_streaming()


_stock_set_body = replace(StreamingHttpResponse, "streaming_content", _set_body)
