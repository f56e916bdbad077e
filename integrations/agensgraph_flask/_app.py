"""Opens the pool, and a scope around each request."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import TypeAlias, TypeVar
from wsgiref.types import StartResponse, WSGIEnvironment

import click
import flask
from flask.cli import ScriptInfo, run_command

from agensgraph_pool import ConnectionPool

from . import _values, flask_internals
from ._body import Body
from ._request import Request, new_context

T = TypeVar("T")
Choice: TypeAlias = T | Callable[[flask.Request], T | None] | None


def init_app(
    app: flask.Flask,
    pool: ConnectionPool,
    deadline: float | str | None = 30.0,
    graph: Choice[str] = None,
    settings: Choice[Mapping[str, object]] = None,
) -> None:
    """Open `pool` for `app`. `graph` and `settings` are values, or functions of the request."""
    if not isinstance(pool, ConnectionPool):
        raise TypeError(f"Flask needs a sync ConnectionPool, got {type(pool).__name__}")
    if "agensgraph" in app.extensions:
        raise RuntimeError("this app has its pool: borrow from others with pool.connection()")
    new_request = partial(Request, app, pool, deadline, graph, settings)
    new_request()  # Refuses bad values now, not at the first request.
    command = click.get_current_context(silent=True)
    if command and command.find_object(ScriptInfo) and command.command is not run_command:
        pool.open_lazily()  # A `flask` command may need no database, or be about to set it up.
    else:
        pool.start(wait=True)  # So that no thread is still connecting when a server forks.
    app.extensions["agensgraph"], inner = pool, app.wsgi_app

    def wsgi_app(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        # In a context of its own, the scope cannot stay behind for the thread's next request.
        request, context = new_request(), new_context()
        context.run(request.open)
        try:
            return Body(context.run(inner, environ, start_response), request, context)
        except BaseException:
            context.run(request.close)
            raise

    app.wsgi_app = wsgi_app  # type: ignore[method-assign]
    flask_internals.install(app, new_request)
    _values.install(app)
