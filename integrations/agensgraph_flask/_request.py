"""One request's scope. `agensgraph_pool.request` decides what becomes of its connection."""

from collections.abc import Callable, Mapping
from contextvars import Context, ContextVar, copy_context
from functools import partial
from threading import Lock
from typing import Any, cast

import flask

from agensgraph_pool import Connection, ConnectionPool, Deadline
from agensgraph_pool.request import BlockingSource, RequestTransaction, run
from agensgraph_pool.scope import Scope

current: ContextVar["Request | None"] = ContextVar("agensgraph_flask_request", default=None)

_NO_REQUEST = (
    "this works only in a request of an app given to init_app(): not in a Socket.IO event, another "
    "app or a tenant function. Elsewhere, use pool.connection() or pool.execute_query()"
)


class Request:
    route = "a request"
    is_complete = False
    """Whether the whole body was made."""
    flask_contexts: Mapping[ContextVar[Any], object] = {}
    """What is behind `g`, `request` and `current_app`. Empty until the app dispatches it."""

    def __init__(
        self, app: flask.Flask, pool: ConnectionPool, deadline: float | str | None, *choices: Any
    ) -> None:
        self.scope = Scope(Deadline(deadline), name=self, request=True)
        bound = (partial(self._ask, each) if callable(each) else each for each in choices)
        self.scope.assign(pool, *bound, fixed=True)
        self.transaction = RequestTransaction(self.scope)
        self._app, self.source, self._borrowing = app, BlockingSource(pool), Lock()

    def __str__(self) -> str:
        return self.route

    def open(self) -> None:
        self.scope.open()
        self.scope.start_streaming()  # A middleware may keep it from the app, as for a WebSocket.
        current.set(self)

    def check_is_served(self) -> None:
        """Before dispatching, the app runs only its session interface and its URL converters.

        Other code was reached through a WSGI middleware, and nothing would commit its work.
        """
        if not self.flask_contexts:
            is_ours = flask.has_request_context() and flask.current_app == self._app
            if not is_ours or flask.request.url_rule or flask.request.routing_exception:
                raise RuntimeError(_NO_REQUEST)

    def _ask(self, chooser: Callable[[flask.Request], object]) -> object:
        def ask() -> object:
            current.set(None)  # Its own get_conn() would wait for its answer.
            # A nested app_context() has an empty `g`, and a streamed body has none.
            for variable, context in self.flask_contexts.items():
                variable.set(context)
            return self._app.ensure_sync(chooser)(flask.request)

        self.check_is_served()
        return copy_context().run(ask)

    def conn(self) -> Connection:
        with self._borrowing:
            return cast(Connection, run(self.transaction.conn(self.source, self.scope)))

    def close(self) -> None:
        try:
            run(self.transaction.close(self.is_complete))
        finally:
            self.scope.close()
            self.flask_contexts = dict.fromkeys(self.flask_contexts)  # A task may keep the scope.


def new_context() -> Context:
    """For a request. One that another makes in-process would otherwise share that one's `g`."""
    if not (outer := current.get()):
        return copy_context()
    context = Context()
    for variable, value in copy_context().items():
        if variable not in outer.flask_contexts:
            context.run(variable.set, value)
    return context


def current_request() -> Request:
    if not (request := current.get()):
        raise RuntimeError(_NO_REQUEST)
    request.check_is_served()
    return request


def get_conn() -> Connection:
    """The request's connection. The first call borrows it."""
    return current_request().conn()


def get_deadline() -> Deadline:
    return current_request().scope.deadline


def set_deadline(seconds: float | str | None) -> None:
    """Give the request a new budget, counted from now."""
    current_request().scope.deadline = Deadline(seconds)


def set_rollback() -> None:
    """Roll the request back whatever its status. It raises once the view has answered."""
    current_request().transaction.set_rollback()


def may_have_committed() -> bool:
    """Whether a write of this request may be stored, so that repeating it is not safe."""
    return current_request().scope.may_have_committed
