"""The one line of set-up."""

from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from typing import Any, TypeAlias

from fastapi import FastAPI
from starlette.types import ASGIApp

from agensgraph_pool.pool import DEFAULT_TIMEOUT
from agensgraph_starlette import GraphChooser, Pool, PoolMiddleware, SettingsChooser
from agensgraph_starlette.starlette_internals import LIFESPAN_CHECK

from ._values import register_driver_types

Lifespan: TypeAlias = Callable[[FastAPI], AbstractAsyncContextManager[Any]]


def pool_lifespan(
    pool: Pool,
    *more_pools: Pool,
    deadline: float | str | None = DEFAULT_TIMEOUT,
    graph: GraphChooser | None = None,
    settings: SettingsChooser | Mapping[str, object] | None = None,
    lifespan: Lifespan | None = None,
) -> Lifespan:
    """Open and close the pools with the app, and make each request a scope.

    `deadline` is a request's budget in seconds, and `graph` and `settings` choose its tenant. The
    app's own `lifespan` runs while the pools are open.
    """
    options = {"pool": (pool, *more_pools), "graph": graph, "settings": settings}
    _Running(FastAPI(), deadline, options)  # A wrong setting fails where it is given.
    register_driver_types()

    @asynccontextmanager
    async def run(app: FastAPI) -> AsyncIterator[Any]:
        # It is too late for add_middleware(), so the finished stack is wrapped.
        stack = app.middleware_stack
        if isinstance(stack, _Running) and stack.options != options:
            raise RuntimeError(
                "an app and its routers take one `pool_lifespan` between them, since it serves "
                "every route: give it all the pools, and choose with `conn_from(pool)`"
            )
        middleware = _Running(stack or app.build_middleware_stack(), deadline, options)
        app.middleware_stack = middleware
        try:
            async with middleware.lifespan(), lifespan(app) if lifespan else nullcontext() as state:
                yield state
                await middleware.drain()
        finally:
            app.middleware_stack = stack

    setattr(run, LIFESPAN_CHECK, _check_running)
    return run


class _Running(PoolMiddleware):
    def __init__(self, app: ASGIApp, deadline: float | str | None, options: dict[str, Any]) -> None:
        super().__init__(app, deadline=deadline, **options)
        self.options = options


def _check_running(app: FastAPI) -> None:
    """Keeps a mounted app that names a pool of its own from being served by its parent's."""
    if type(app.middleware_stack) is _Running:
        return
    if all(each.cls is not PoolMiddleware for each in app.user_middleware):  # type: ignore[comparison-overlap]
        raise RuntimeError(
            "this app has a `pool_lifespan`, but a mounted app's lifespan never runs, so it "
            "would use its parent's pool. Replace it with "
            "`app.add_middleware(PoolMiddleware, pool=pool)`, or remove it to share that"
        )
