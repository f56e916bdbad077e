"""The dependencies. All are coroutines without `yield`, the cheapest kind that FastAPI has."""

from collections.abc import Awaitable, Callable
from typing import Annotated, TypeAlias, overload

from fastapi import Depends
from starlette.requests import HTTPConnection

import agensgraph_starlette as asgi
from agensgraph_pool import (
    AsyncConnection,
    AsyncConnectionPool,
    Connection,
    ConnectionPool,
    Deadline,
)
from agensgraph_pool.request import AnyConnection


async def get_conn(request: HTTPConnection) -> AsyncConnection:
    """The request's connection from the app's first async pool."""
    return await asgi.get_conn(request)


async def get_sync_conn(request: HTTPConnection) -> Connection:
    """The request's connection from the app's first sync pool, for a `def` route."""
    return await asgi.get_sync_conn(request)


async def get_deadline(request: HTTPConnection) -> Deadline:
    """The request's deadline. Reading it borrows nothing."""
    return asgi.get_deadline(request)


Conn: TypeAlias = Annotated[AsyncConnection, Depends(get_conn)]
SyncConn: TypeAlias = Annotated[Connection, Depends(get_sync_conn)]


@overload
def conn_from(
    pool: AsyncConnectionPool,
) -> Callable[[HTTPConnection], Awaitable[AsyncConnection]]: ...
@overload
def conn_from(pool: ConnectionPool) -> Callable[[HTTPConnection], Awaitable[Connection]]: ...
def conn_from(pool: asgi.Pool) -> Callable[[HTTPConnection], Awaitable[AnyConnection]]:
    """Make the dependency for one of the app's several pools."""

    async def get_pool_conn(request: HTTPConnection) -> AnyConnection:
        if isinstance(pool, ConnectionPool):
            return await asgi.get_sync_conn(request, pool)
        return await asgi.get_conn(request, pool)

    return get_pool_conn


def route_deadline(seconds: float | str | None) -> Callable[[HTTPConnection], Awaitable[None]]:
    """Make a dependency that gives a route, or a router's routes, a budget of their own."""
    budget = Deadline(seconds).total

    async def set_deadline(request: HTTPConnection) -> None:
        asgi.set_deadline(request, budget)

    return set_deadline
