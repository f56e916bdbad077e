"""Where we reach into FastAPI."""

from collections.abc import AsyncIterator
from contextlib import AbstractContextManager, asynccontextmanager
from contextvars import copy_context
from functools import partial, wraps
from typing import Any

from fastapi import APIRouter
from fastapi.dependencies import utils

from agensgraph_pool.scope import current_scope
from agensgraph_starlette.starlette_internals import LIFESPAN_CHECK, require

from ._yielding import enter_dependency

_solve_generator = require(utils, "_solve_generator", "FastAPI")
_in_threadpool = require(utils, "contextmanager_in_threadpool", "FastAPI")
_make_router, _include_router = APIRouter.__init__, APIRouter.include_router


class _SyncDependency:
    """FastAPI runs each half of a `def` dependency in a context that it then throws away."""

    def __init__(self, manager: AbstractContextManager[Any]) -> None:
        self._manager = manager
        self.outer = self.scope = current_scope()

    def __enter__(self) -> Any:
        self._context = copy_context()
        value = self._context.run(self._manager.__enter__)
        self.scope = self._context.run(current_scope)
        return value

    def __exit__(self, *error: Any) -> bool | None:
        if self.scope is self.outer:
            return self._manager.__exit__(*error)
        return self._context.run(self._manager.__exit__, *error)


@asynccontextmanager
async def _in_threadpool_with_scope(manager: AbstractContextManager[Any]) -> AsyncIterator[Any]:
    """A `pool.scope()` that a `def` dependency yields in reaches the route."""
    dependency = _SyncDependency(manager)
    try:
        async with _in_threadpool(dependency) as value:
            if dependency.scope:
                dependency.scope.activate()
            yield value
    finally:
        if dependency.outer and dependency.scope is current_scope():
            dependency.outer.activate()


# FastAPI hides the lifespans that it is given, so a router keeps the check of a `pool_lifespan`.


@wraps(_make_router)
def _make_marked(self: APIRouter, *args: Any, **kwargs: Any) -> None:
    _make_router(self, *args, **kwargs)
    _pass_check(kwargs.get("lifespan"), self)


@wraps(_include_router)
def _include_marked(self: APIRouter, router: APIRouter, *args: Any, **kwargs: Any) -> None:
    for each in (self.lifespan_context, router):
        _pass_check(each, self)
    _include_router(self, router, *args, **kwargs)


def _pass_check(source: object, router: APIRouter) -> None:
    if check := getattr(source, LIFESPAN_CHECK, None):
        setattr(router, LIFESPAN_CHECK, check)


utils._solve_generator = partial(enter_dependency, _solve_generator)
utils.contextmanager_in_threadpool = _in_threadpool_with_scope  # type: ignore[attr-defined, assignment]
APIRouter.__init__ = _make_marked  # type: ignore[method-assign]
APIRouter.include_router = _include_marked  # type: ignore[method-assign]
