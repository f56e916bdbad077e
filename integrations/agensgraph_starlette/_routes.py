"""Reaching an app's routes, and those of the apps mounted in it, behind their own middleware."""

from contextlib import suppress
from inspect import isfunction
from typing import Any

from starlette.applications import Starlette
from starlette.routing import Router
from starlette.types import ASGIApp, Receive, Scope, Send

from ._answers import AnswerErrors
from ._request import SCOPE_KEY


def prepare_routes(app: object, ours: type) -> None:
    """Put `AnswerErrors` inside any middleware other than `ours`.

    From outside, an exception that a handler answered looks like a success, and our own answers
    would miss middleware such as CORS.
    """
    seen: set[int] = set()

    def visit(node: Any) -> None:
        if id(node) in seen:
            return
        seen.add(id(node))
        if isinstance(node, Starlette):
            _prepare_app(node, ours)
            visit(node.router)
        elif isinstance(node, Router):
            _prepare_layers(node, "middleware_stack")
            for route in node.routes:
                visit(route)
        elif hasattr(node, "original_router"):  # What FastAPI's include_router() leaves.
            visit(node.original_router)
        elif hasattr(node, "app"):
            visit(node.app)
            if hasattr(node, "matches"):
                _prepare_layers(node, "app")

    visit(app)


def _prepare_app(app: Starlette, ours: type) -> None:
    kinds: list[object] = [each.cls for each in app.user_middleware]
    in_between = any(kind is not ours for kind in kinds)
    has_last_resort = app.debug or app.exception_handlers.keys() & {Exception, 500}
    router = app.router
    if isinstance(router.middleware_stack, AnswerErrors):
        return
    has_pools = ours in kinds or isinstance(app.middleware_stack, ours)
    if not has_pools and _uses_pool_lifespan(router.lifespan_context, set()):
        router.middleware_stack = _NeedsItsLifespan(router.middleware_stack, app, ours)
    elif in_between or has_last_resort:
        router.middleware_stack = AnswerErrors(router.middleware_stack)


def _prepare_layers(owner: object, attribute: str) -> None:
    """For the `middleware=` of a route, a mount or a router."""
    layers = [getattr(owner, attribute)]
    while not _is_routing(layers[-1]):
        inner = getattr(layers[-1], "app", None)
        if inner is None or inner in layers:
            return  # An app of another kind, such as WSGI.
        layers.append(inner)
    if len(layers) > 1 and not isinstance(layers[-2], AnswerErrors):
        layers[-2].app = AnswerErrors(layers[-1])


def _is_routing(app: object) -> bool:
    """Whether it is a router, or what the framework makes of an endpoint."""
    made_in = getattr(app, "__module__", None)
    return isinstance(app, Router) or made_in in ("starlette.routing", "fastapi.routing")


def _uses_pool_lifespan(function: object, seen: set[object]) -> bool:
    """FastAPI keeps an app's lifespan only inside the closures that merge it with others."""
    if not isfunction(function) or function in seen:
        return False
    seen.add(function)
    names = function.__code__.co_names
    if "pool_lifespan" in (*names, function.__qualname__.partition(".")[0]):
        return True
    used = [function.__globals__.get(name) for name in names]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # Not assigned yet.
            used.append(cell.cell_contents)
    return any(_uses_pool_lifespan(each, seen) for each in used)


class _NeedsItsLifespan(AnswerErrors):
    """Keeps a mounted app that names a pool of its own from being served by its parent's."""

    def __init__(self, routes: ASGIApp, mounted: Starlette, ours: type) -> None:
        super().__init__(routes)
        self._mounted, self._ours = mounted, ours

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if SCOPE_KEY in scope and not isinstance(self._mounted.middleware_stack, self._ours):
            raise RuntimeError(
                "this app has a `pool_lifespan`, but a mounted app's lifespan never runs, so it "
                "would use its parent's pool. Replace it with "
                "`app.add_middleware(PoolMiddleware, pool=pool)`, or remove it to share that"
            )
        await super().__call__(scope, receive, send)
