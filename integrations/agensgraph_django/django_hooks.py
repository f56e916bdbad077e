"""Every private name of Django that we use, and every patch that we make to it.

A name that is gone fails the import, since an override that Django no longer calls would not.
"""

from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager
from functools import wraps
from typing import Any, TypeVar

import django
from asgiref.local import Local
from django.core.handlers.asgi import ASGIHandler
from django.core.handlers.base import BaseHandler
from django.db import connections
from django.db.backends.postgresql import base as postgresql
from django.http import HttpRequest, HttpResponseBase, StreamingHttpResponse

from . import _settings, asgiref_hooks

T = TypeVar("T")


def _require(owner: object, *names: str) -> None:
    if missing := [name for name in names if not hasattr(owner, name)]:
        raise ImportError(
            f"agensgraph_django needs {missing[0]}, which Django {django.__version__} does not "
            "have: upgrade agensgraph-pool"
        )


_require(postgresql.DatabaseWrapper, "_nodb_cursor", "_close", "close_if_health_check_failed")
_require(postgresql.DatabaseWrapper, "run_and_clear_commit_hooks")
_require(ASGIHandler, "handle")
_require(BaseHandler, "get_response", "get_response_async")
_require(StreamingHttpResponse, "streaming_content")
_require(connections, "_connections")


class PooledBackend(postgresql.DatabaseWrapper):
    """The private methods that a backend has to override."""

    def return_connection(self) -> None:
        raise NotImplementedError

    def _close(self) -> None:
        self.return_connection()

    def _nodb_cursor(self) -> AbstractContextManager[Any]:
        """Creating and dropping databases needs no pool, and must leave none behind."""
        settings = _settings.snapshot(self.settings_dict)
        for name in _settings.OWN_OPTIONS:
            settings["OPTIONS"].pop(name, None)
        stock: Any = postgresql.DatabaseWrapper(settings, self.alias)
        cursor: AbstractContextManager[Any] = stock._nodb_cursor()
        return cursor


def around_views(
    before: Callable[[HttpRequest], T | None],
    after: Callable[[T, BaseHandler, HttpResponseBase | None], None],
) -> None:
    """Call them in the request's own task, outside all middleware. No response means it raised."""
    handlers: Any = BaseHandler
    respond, respond_async = handlers.get_response, handlers.get_response_async

    @wraps(respond)
    def get_response(handler: BaseHandler, request: HttpRequest) -> Any:
        begun, response = before(request), None
        try:
            return (response := respond(handler, request))
        finally:
            if begun:
                after(begun, handler, response)

    @wraps(respond_async)
    async def get_response_async(handler: BaseHandler, request: HttpRequest) -> Any:
        begun, response = before(request), None
        try:
            return (response := await respond_async(handler, request))
        finally:
            if begun:
                after(begun, handler, response)

    handlers.get_response, handlers.get_response_async = get_response, get_response_async


def after_asgi_request(callback: Callable[[dict[str, Any]], Awaitable[None]]) -> None:
    """Await it with the ASGI scope however the handler ends, while the request's thread lives."""
    original = ASGIHandler.handle

    @wraps(original)
    async def handle(handler: ASGIHandler, scope: Any, receive: Any, send: Any) -> None:
        try:
            await original(handler, scope, receive, send)
        finally:
            await callback(scope)

    ASGIHandler.handle = handle  # type: ignore[method-assign,assignment]


def on_streamed_body(
    made: Callable[[StreamingHttpResponse], None],
    read: Callable[[StreamingHttpResponse], None],
) -> None:
    """Django has no signal for a streamed body, so the response's own property tells us."""
    responses: Any = StreamingHttpResponse
    original = vars(responses)["streaming_content"]

    def get(response: StreamingHttpResponse) -> Any:
        read(response)
        return original.fget(response)

    def put(response: StreamingHttpResponse, content: object) -> None:
        made(response)
        original.fset(response, content)

    responses.streaming_content = property(get, put)


def keep_connections_per_greenlet() -> None:
    """If gevent patches after Django's import, all greenlets would share one connection."""
    handler: Any = connections
    if asgiref_hooks.predates_gevent(handler._connections):
        handler._connections = Local(thread_critical=True)


def around_test_cases(save: Callable[[], object], restore: Callable[[Any], None]) -> None:
    """Give each test, and each test class, the state that it began with back at its end."""
    from django.test import TestCase, TransactionTestCase  # Slow to import, and only for tests.

    _require(TestCase, "_enter_atomics", "_rollback_atomics", "_post_teardown")
    test_case: Any = TestCase
    any_case: Any = TransactionTestCase
    enter, roll_back = test_case._enter_atomics.__func__, test_case._rollback_atomics.__func__
    tear_down = any_case._post_teardown
    saved: list[object] = []

    def enter_atomics(cls: type) -> object:
        atomics = enter(cls)
        saved.append(save())
        return atomics

    def rollback_atomics(cls: type, atomics: object) -> None:
        restore(saved.pop() if saved else None)
        roll_back(cls, atomics)

    def post_teardown(test: object) -> None:
        restore(saved[-1] if saved else None)  # Cleaning up must not meet the test's deadline.
        tear_down(test)

    test_case._enter_atomics = classmethod(enter_atomics)
    test_case._rollback_atomics = classmethod(rollback_atomics)
    any_case._post_teardown = post_teardown
