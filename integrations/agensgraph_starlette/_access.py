"""What a handler asks of its request. Each takes a `Request`, a `WebSocket` or an ASGI scope."""

from collections.abc import Coroutine
from typing import Any

from starlette.requests import HTTPConnection
from starlette.types import Scope as ASGIScope

from agensgraph_pool import (
    AsyncConnection,
    AsyncConnectionPool,
    Connection,
    ConnectionPool,
    Deadline,
)

from ._litestar import watch_litestar
from ._location import REQUEST_KEY, SOURCES_KEY
from ._request import RequestState
from ._sources import Pool
from ._tenants import CHOOSING_KEY


async def get_conn(
    request: HTTPConnection | ASGIScope, pool: AsyncConnectionPool | None = None
) -> AsyncConnection:
    """The request's connection from `pool`, or else from the app's first async pool."""
    return await borrow(request, pool, False)  # type: ignore[no-any-return]


async def get_sync_conn(
    request: HTTPConnection | ASGIScope, pool: ConnectionPool | None = None
) -> Connection:
    """The same from a sync pool, for code that runs in a thread."""
    return await borrow(request, pool, True)  # type: ignore[no-any-return]


def get_deadline(request: HTTPConnection | ASGIScope) -> Deadline:
    """The request's deadline. Reading it borrows nothing."""
    return state_of(request).deadline


def set_deadline(request: HTTPConnection | ASGIScope, seconds: float | str | None) -> None:
    """Give this request another budget, still counted from its arrival."""
    state_of(request).set_budget(seconds)


def set_rollback(request: HTTPConnection | ASGIScope) -> None:
    """Roll this request back whatever its status, as when an error is reported inside a 200."""
    state_of(request).transaction.set_rollback()


def may_have_committed(request: HTTPConnection | ASGIScope) -> bool:
    """Whether a write of this request may be stored, so that repeating it is not safe."""
    return state_of(request).may_have_committed


def state_of(request: HTTPConnection | ASGIScope) -> RequestState:
    try:
        return getattr(request, "scope", request)[REQUEST_KEY]  # type: ignore[no-any-return]
    except KeyError:
        raise RuntimeError(
            "no pool serves this request. With `pool_lifespan`, the lifespan has to run: use "
            "`with TestClient(app)`, or put httpx's ASGITransport inside "
            "`async with app.router.lifespan_context(app)`. Or use "
            "`app.add_middleware(PoolMiddleware, pool=pool)`, which needs no lifespan, and add it "
            "after any middleware that borrows"
        ) from None


def borrow(
    request: HTTPConnection | ASGIScope, pool: Pool | None, is_sync: bool
) -> Coroutine[Any, Any, Any]:
    asgi: Any = getattr(request, "scope", request)
    state = state_of(asgi)
    if "litestar_app" in asgi:
        watch_litestar(asgi["litestar_app"])
    for source, scope in asgi[SOURCES_KEY]:
        if source.is_sync is is_sync and (pool is None or source.pool is pool):
            if asgi.get(CHOOSING_KEY) is source.pool:
                raise RuntimeError(_CHOOSER_BORROWS)
            return state.conn(source, scope)
    kind, other = ("sync", "get_conn") if is_sync else ("async", "get_sync_conn")
    named = f" {pool.name!r}" if pool else ""
    raise RuntimeError(
        f"the app has no {kind} pool{named}: give it to `pool_lifespan` or `PoolMiddleware`, or "
        f"use `{other}` for a pool of the other kind"
    )


_CHOOSER_BORROWS = (
    "the function that chooses a request's graph or settings cannot use the request's connection, "
    "which is waiting for its answer: use pool.execute_query() there"
)
