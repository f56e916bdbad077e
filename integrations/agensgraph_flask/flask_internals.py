"""Flask has no signal for a view's answer or its exception, so methods of the app are wrapped.

The view is watched where it is called, since extensions replace the methods that handle errors.
`args` are passed on as Flask gave them.
"""

from collections.abc import Callable
from contextvars import ContextVar, copy_context
from functools import partial
from typing import Any

import flask

from agensgraph_pool import http
from agensgraph_pool.request import run

from ._request import Request, current

_CONTEXT_VARIABLES = [each for each in vars(flask.globals).values() if type(each) is ContextVar]
if not _CONTEXT_VARIABLES:
    raise ImportError("this Flask has no context variables in globals: upgrade agensgraph-pool")


def install(app: Any, new_request: Callable[[], Request]) -> None:
    app.full_dispatch_request = partial(_dispatch, new_request, app.full_dispatch_request)
    app.preprocess_request = partial(_run_view, app.preprocess_request, may_pass=True)
    app.dispatch_request = partial(_run_view, app.dispatch_request)
    app.process_response = partial(_process_response, app.process_response)
    app.handle_exception = partial(_handle_other_error, app.handle_exception)


def _flask_contexts() -> dict[ContextVar[Any], object]:
    return {each: each.get(None) for each in _CONTEXT_VARIABLES}


def _served() -> Request | None:
    """None where a test or a view calls the app's methods in a request context of its own."""
    request = current.get()
    return request if request and request.flask_contexts == _flask_contexts() else None


def _dispatch(new_request: Callable[[], Request], dispatch: Any, *args: Any) -> Any:
    if (request := current.get()) and not request.flask_contexts:
        # Logs get the route's pattern, since the URL itself holds parameters.
        request.route = f"{flask.request.method} {flask.request.url_rule or '(no route)'}"
        request.flask_contexts = _flask_contexts()
        request.scope.stop_streaming()
        return dispatch(*args)
    # A batch view dispatches requests by itself, which must not share its tenant or its commit.
    request, context = new_request(), copy_context()
    context.run(request.open)
    try:
        response = context.run(_dispatch, new_request, dispatch, *args)
        context.run(response.make_sequence)
        request.is_complete = True
        return response
    finally:
        context.run(request.close)


def _run_view(view: Any, *args: Any, may_pass: bool = False) -> Any:
    """A `before_request` function may answer in the view's place, or pass by giving None."""
    if not (request := _served()):
        return view(*args)
    app, response = flask.current_app, None
    try:
        if (result := view(*args)) is not None or not may_pass:
            response = app.make_response(result)
            run(request.transaction.answer(response.status_code))
        return response
    except BaseException as error:
        if response and hasattr(response.response, "close"):
            response.response.close()  # The body alone: call_on_close() was meant for a success.
        if refusal := _fail(request, error, renders=not _has_handler(app, error)):
            return refusal
        raise


def _process_response(process: Any, *args: Any) -> Any:
    if not (request := _served()):
        return process(*args)
    transaction, response = request.transaction, args[-1]
    if transaction.is_open:  # A signal's receiver raised, and no view was called.
        run(transaction.fail())
    response = process(*args[:-1], _allowed(request, response))
    if transaction.forbids_retry(_allowed(request, response).status_code):
        response.headers.remove("Retry-After")
        if response.status_code == 503:
            response.status_code = 500
    return response


def _allowed(request: Request, response: flask.Response) -> flask.Response:
    """A handler or an `after_request` function may have made a success of a failed commit."""
    if (status := run(request.transaction.answer(response.status_code))) != response.status_code:
        response.status_code = status
    return response


def _handle_other_error(handle: Any, *args: Any) -> Any:
    """An error in opening the session, in an error handler, or in an `after_request` function."""
    if request := current.get():
        request.flask_contexts = request.flask_contexts or _flask_contexts()
    if (request := _served()) and (refusal := _fail(request, args[-1])):
        app: Any = flask.current_app
        return app.finalize_request(*args[:-1], refusal, from_error_handler=True)
    return handle(*args)


def _fail(request: Request, error: BaseException, renders: bool = True) -> flask.Response | None:
    """Roll back, and give the answer to an error that is the database's."""
    run(request.transaction.fail())
    answer = http.answer_for(error, may_have_committed=request.scope.may_have_committed)
    if not (answer and renders):
        return None
    http.log_answer(request, answer.status, error)
    return flask.make_response({"detail": answer.message}, answer.status, answer.headers)


def _has_handler(app: flask.Flask, error: BaseException) -> bool:
    """Whether the app has one that is narrower than a catch-all."""
    return any(
        kind is not Exception and isinstance(error, kind)
        for blueprint in (*flask.request.blueprints, None)
        for kind in app.error_handler_spec[blueprint][None]
    )
