"""Flask has no signal for a handled exception, nor a way to replace a finished response.

So three methods that it leaves to subclasses are wrapped. `args` are passed on as Flask gave them.
"""

import logging
from collections.abc import Callable
from contextvars import ContextVar, copy_context
from functools import partial
from typing import Any

import flask

from agensgraph_pool import http

from ._request import Request, current_request, undispatched_request

logger = logging.getLogger("agensgraph_pool")

_NOT_COMMITTED = http.Answer(500, "The request's changes could not be committed.", {})
_CONTEXT_VARIABLES = [each for each in vars(flask.globals).values() if type(each) is ContextVar]
"""Those behind `g`, `request` and `current_app`."""


def install(app: Any, new_request: Callable[[], Request]) -> None:
    for name, wrapper in _WRAPPERS.items():
        setattr(app, name, partial(wrapper, app, getattr(app, name)))
    app.full_dispatch_request = partial(_in_own_request, new_request, app.full_dispatch_request)


def _in_own_request(new_request: Callable[[], Request], dispatch: Any, *args: Any) -> Any:
    """A batch view dispatches requests by itself, which must not share its tenant or its commit."""
    if undispatched_request():
        return dispatch(*args)
    request, context = new_request(), copy_context()
    context.run(request.open)
    try:
        response = context.run(dispatch, *args)
        context.run(request.finish, commit=False)  # Unless it has committed.
        context.run(response.make_sequence)
        context.run(request.commit_rest)
        return response
    finally:
        context.run(request.close)


def _dispatch(app: Any, dispatch: Any, *args: Any) -> Any:
    request = current_request()
    request.note_route()
    request.note_flask_contexts({each: each.get(None) for each in _CONTEXT_VARIABLES})
    response = dispatch(*args)
    try:
        request.finish(commit=response.status_code < 400 and not request.failed)
    except Exception as error:
        response.close()
        refusal = app.make_response(app.handle_user_exception(*args, error))
        if refusal.status_code < 300:
            refusal = _render(_NOT_COMMITTED, error)
        return _no_success(app.finalize_request(*args, refusal, from_error_handler=True))
    return response


def _no_success(response: flask.Response) -> flask.Response:
    """A handler for 500, or an `after_request` function, may give any status to a failed commit."""
    if current_request().commit_failed and response.status_code < 300:
        response.status_code = _NOT_COMMITTED.status
    return response


def _handle_view_error(app: flask.Flask, handle: Any, *args: Any) -> Any:
    answer = _note(error := args[-1])
    return _render(answer, error) if answer and not _has_handler(app, error) else handle(*args)


def _handle_other_error(app: Any, handle: Any, *args: Any) -> Any:
    """An error in opening the session, in an error handler, or in an `after_request` function."""
    if answer := _note(error := args[-1]):
        response = app.finalize_request(*args[:-1], _render(answer, error), from_error_handler=True)
    else:
        response = handle(*args)
    return _no_success(response)


def _note(error: Exception) -> http.Answer | None:
    request = current_request()
    request.note_failure()
    return http.answer_for(error, may_have_committed=request.scope.may_have_committed)


def _has_handler(app: flask.Flask, error: Exception) -> bool:
    """Whether the app has one that is narrower than a catch-all."""
    return any(
        kind is not Exception and isinstance(error, kind)
        for blueprint in (*flask.request.blueprints, None)
        for kind in app.error_handler_spec[blueprint][None]
    )


def _render(answer: http.Answer, error: Exception) -> flask.Response:
    logger.warning("%s answered %d: %s", current_request(), answer.status, http.describe(error))
    return flask.make_response({"detail": answer.message}, answer.status, answer.headers)


_WRAPPERS = {
    "full_dispatch_request": _dispatch,
    "handle_user_exception": _handle_view_error,
    "handle_exception": _handle_other_error,
}
for _name in (*_WRAPPERS, "finalize_request"):
    if not hasattr(flask.Flask, _name):
        raise ImportError(f"this Flask has no Flask.{_name}: upgrade agensgraph-pool")
if not _CONTEXT_VARIABLES:
    raise ImportError("this Flask has no context variables in globals: upgrade agensgraph-pool")
