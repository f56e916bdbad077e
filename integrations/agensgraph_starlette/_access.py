"""What a handler asks of its request. Each takes a `Request`, a `WebSocket` or an ASGI scope."""

from collections.abc import Coroutine
from typing import Any

from starlette.requests import HTTPConnection
from starlette.types import Scope

from agensgraph_pool import (
    AsyncConnection,
    AsyncConnectionPool,
    Connection,
    ConnectionPool,
    Deadline,
)

from ._request import SCOPE_KEY, SOURCES_KEY, RequestBorrows
from ._sources import Pool


async def get_conn(
    request: HTTPConnection | Scope, pool: AsyncConnectionPool | None = None
) -> AsyncConnection:
    """The request's connection from `pool`, or else from the app's first awaiting pool."""
    return await _borrow(request, pool, False)  # type: ignore[no-any-return]


async def get_sync_conn(
    request: HTTPConnection | Scope, pool: ConnectionPool | None = None
) -> Connection:
    """The same from a blocking pool, for code that runs in a thread."""
    return await _borrow(request, pool, True)  # type: ignore[no-any-return]


def get_deadline(request: HTTPConnection | Scope) -> Deadline:
    """The request's deadline. Reading it borrows nothing."""
    return borrows_of(request).deadline


def set_deadline(request: HTTPConnection | Scope, seconds: float | str | None) -> None:
    """Give this request another budget, still counted from its arrival."""
    borrows_of(request).set_budget(seconds)


def may_have_committed(request: HTTPConnection | Scope) -> bool:
    """Whether a write of this request may be stored, so that repeating it is not safe."""
    return not borrows_of(request).is_repeatable


def borrows_of(request: HTTPConnection | Scope) -> RequestBorrows:
    try:
        return request[SCOPE_KEY]  # type: ignore[no-any-return]
    except KeyError:
        raise RuntimeError(
            "no pool serves this request. With `pool_lifespan`, the lifespan has to run: use "
            "`with TestClient(app)`, or put httpx's ASGITransport inside "
            "`async with app.router.lifespan_context(app)`. Or use "
            "`app.add_middleware(PoolMiddleware, pool=pool)`, which needs no lifespan, and add it "
            "after any middleware that borrows"
        ) from None


def _borrow(
    request: HTTPConnection | Scope, pool: Pool | None, blocks: bool
) -> Coroutine[Any, Any, Any]:
    scope: Any = getattr(request, "scope", request)
    borrows = borrows_of(scope)
    for source in scope[SOURCES_KEY]:
        if source.blocks is blocks and (pool is None or source.pool is pool):
            return borrows.conn(source, scope)
    kind, other = ("blocking", "get_conn") if blocks else ("awaiting", "get_sync_conn")
    named = f" {pool.name!r}" if pool else ""
    raise RuntimeError(
        f"the app has no {kind} pool{named}: give it to `pool_lifespan` or `PoolMiddleware`, or "
        f"use `{other}` for a pool of the other kind"
    )
