"""The one line of set-up."""

from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from functools import partial
from typing import Any, TypeAlias

from fastapi import FastAPI

from agensgraph_starlette import GraphChooser, Pool, PoolMiddleware

Lifespan: TypeAlias = Callable[[FastAPI], AbstractAsyncContextManager[Any]]


class _Running(PoolMiddleware):
    given: object


def pool_lifespan(
    pool: Pool,
    *more_pools: Pool,
    deadline: float | str | None = 30.0,
    graph: GraphChooser | None = None,
    lifespan: Lifespan | None = None,
) -> Lifespan:
    """Open and close the pools with the app, and make each request a borrow.

    `deadline` is a request's budget in seconds, and `graph` chooses a request's graph. The app's
    own `lifespan` runs while the pools are open.
    """
    pools = (pool, *more_pools)
    wrap = partial(_Running, pool=pools, deadline=deadline, graph=graph)
    wrap(FastAPI())  # A wrong setting fails where it is given.

    @asynccontextmanager
    async def run(app: FastAPI) -> AsyncIterator[Any]:
        # It is too late for add_middleware(), so the finished stack is wrapped.
        stack = app.middleware_stack
        if isinstance(stack, _Running) and stack.given != (pools, graph):
            raise RuntimeError(
                "an app and its routers take one `pool_lifespan` between them, since it serves "
                "every route: give it all the pools, and choose with `conn_from(pool)`"
            )
        app.middleware_stack = middleware = wrap(stack or app.build_middleware_stack())
        middleware.given = (pools, graph)
        try:
            async with middleware.lifespan(), lifespan(app) if lifespan else nullcontext() as state:
                yield state
                await middleware.drain()
        finally:
            app.middleware_stack = stack

    return run
