"""Every private name of Django and asgiref that we use, and every patch that we make to Django.

A name that is gone fails the import, since an override that Django no longer calls would not.
"""

import sys
import threading
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager
from functools import partial, wraps
from traceback import walk_stack
from typing import Any

import django
from asgiref import sync
from asgiref.local import Local
from django.core.handlers.asgi import ASGIHandler
from django.core.handlers.base import BaseHandler
from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.postgresql import base as postgresql
from django.http import HttpRequest, StreamingHttpResponse

from agensgraph_pool import Connection

from . import _settings


def _require(owner: object, *names: str) -> None:
    if missing := [name for name in names if not hasattr(owner, name)]:
        raise ImportError(
            f"agensgraph_django needs {missing[0]}, which Django {django.__version__} or its "
            "asgiref does not have: upgrade agensgraph-pool"
        )


_require(postgresql.DatabaseWrapper, "_nodb_cursor", "_close", "run_and_clear_commit_hooks")
_require(ASGIHandler, "handle")
_require(BaseHandler, "get_response", "get_response_async")
_require(StreamingHttpResponse, "streaming_content")
_require(connections, "_connections")
_require(sync.SyncToAsync, "thread_handler")
_require(Local(thread_critical=True), "_storage")


class PooledBackend(postgresql.DatabaseWrapper):
    """The private methods that a backend has to override."""

    def return_connection(self) -> None:
        raise NotImplementedError

    def configure_connection(self, conn: Connection) -> None:
        """For a subclass, with each new connection."""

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


def around_handlers(
    respond: Callable[[Any, HttpRequest], Any],
    respond_async: Callable[[Any, HttpRequest, BaseHandler], Awaitable[Any]],
    handle: Callable[[Any, dict[str, Any]], Awaitable[None]],
) -> None:
    """Django's signals come too early, too late or not at all. Each is given the original call."""
    base: Any = BaseHandler
    asgi: Any = ASGIHandler
    theirs, theirs_async, their_handle = base.get_response, base.get_response_async, asgi.handle

    @wraps(theirs)
    def get_response(handler: BaseHandler, request: HttpRequest) -> Any:
        return respond(partial(theirs, handler, request), request)

    @wraps(theirs_async)
    async def get_response_async(handler: BaseHandler, request: HttpRequest) -> Any:
        return await respond_async(partial(theirs_async, handler, request), request, handler)

    @wraps(their_handle)
    async def handle_asgi(handler: ASGIHandler, scope: Any, receive: Any, send: Any) -> None:
        await handle(partial(their_handle, handler, scope, receive, send), scope)

    base.get_response, base.get_response_async = get_response, get_response_async
    asgi.handle = handle_asgi


def on_streamed_body(made: Callable[[StreamingHttpResponse], None]) -> None:
    """Only while a streamed response is made can we see the `with` block that it is made in."""
    responses: Any = StreamingHttpResponse
    original = vars(responses)["streaming_content"]

    def put(response: StreamingHttpResponse, content: object) -> None:
        made(response)
        original.fset(response, content)

    responses.streaming_content = original.setter(put)


def runs_for_a_task() -> bool:
    """Whether `sync_to_async` called this. What it notes in the thread outlasts the call."""
    frames = (frame for frame, _ in walk_stack(sys._getframe()))
    return any(
        it.f_code.co_name == "thread_handler" and it.f_globals is vars(sync) for it in frames
    )


def keep_connections_per_greenlet() -> None:
    """If gevent patches after Django's import, all greenlets would share one connection."""
    handler: Any = connections
    if not isinstance(handler._connections._storage, threading.local):
        handler._connections = Local(thread_critical=True)


def block_of_test(wrapper: BaseDatabaseWrapper) -> object:
    """The innermost `atomic()` that a `TestCase` has opened, or None."""
    blocks: list[Any] = wrapper.atomic_blocks
    return next((block for block in reversed(blocks) if block._from_testcase), None)


def before_teardown(callback: Callable[[], None]) -> None:
    from django.test import TransactionTestCase  # Slow to import, and only for tests.

    _require(TransactionTestCase, "_post_teardown")
    case: Any = TransactionTestCase
    tear_down = case._post_teardown

    def post_teardown(test: object) -> None:
        callback()
        tear_down(test)

    case._post_teardown = post_teardown
