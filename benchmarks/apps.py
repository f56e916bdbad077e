"""One route that finds a person, in each framework and on each pool."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Annotated, Any, Literal, NamedTuple

import agensgraph
from django.conf import settings
from django.core.wsgi import get_wsgi_application
from fastapi import Depends, FastAPI
from psycopg.conninfo import conninfo_to_dict
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route

import agensgraph_fastapi
import agensgraph_pool
import agensgraph_starlette

from .clients import IN_GRAPH, Setup, make_asyncpg_pool, numbered
from .jobs import FIND, GRAPH, person

Wiring = Literal["ours", "official", "asyncpg", "none"]
DjangoWiring = Literal["ours", "checked", "limited", "none"]


class ByHand(NamedTuple):
    """A peer's pool, as a user would wire it into an app."""

    lifespan: Callable[[Any], Any]
    borrow: Callable[[], Any]
    find: Callable[[Any, int], Awaitable[Any]]


async def _find(conn: Any, number: int) -> Any:
    return (await conn.execute_query(FIND, (number,))).records[0]


def _official(setup: Setup) -> ByHand:
    @asynccontextmanager
    async def lifespan(app: object) -> AsyncIterator[None]:
        async with pool:
            yield

    pool = setup.pool(agensgraph, "Async", graph=GRAPH)
    deadline = agensgraph.Deadline
    return ByHand(lifespan, lambda: pool.connection(deadline=deadline(setup.budget)), _find)


def _asyncpg(setup: Setup) -> ByHand:
    pool: Any = None

    @asynccontextmanager
    async def lifespan(app: object) -> AsyncIterator[None]:
        nonlocal pool
        async with make_asyncpg_pool(setup) as pool:
            yield

    def borrow() -> Any:
        return (pool.acquire if setup.autocommit else in_transaction)(timeout=setup.budget)

    @asynccontextmanager
    async def in_transaction(timeout: float) -> AsyncIterator[Any]:
        async with pool.acquire(timeout=timeout) as conn, conn.transaction():
            yield conn

    return ByHand(lifespan, borrow, lambda conn, number: conn.fetchrow(numbered(FIND), number))


_BY_HAND = {"official": _official, "asyncpg": _asyncpg}


def as_body(row: Any) -> dict[str, Any]:
    return {"name": row[0], "born": row[1]}


def fastapi_app(wiring: Wiring, setup: Setup) -> FastAPI:
    async def borrow_by_hand() -> AsyncIterator[Any]:
        async with peer.borrow() as conn:
            yield conn

    async def without_database(number: int) -> dict[str, Any]:
        return as_body(person(number))

    if wiring == "none":
        app = FastAPI()
        app.get("/people/{number}")(without_database)
        return app
    if wiring == "ours":
        pool = setup.pool(agensgraph_pool, "Async", graph=GRAPH)
        app = FastAPI(lifespan=agensgraph_fastapi.pool_lifespan(pool, deadline=setup.budget))
    else:
        peer = _BY_HAND[wiring](setup)
        app = FastAPI(lifespan=peer.lifespan)
    get_conn = agensgraph_fastapi.get_conn if wiring == "ours" else borrow_by_hand
    find = _find if wiring == "ours" else peer.find

    @app.get("/people/{number}")
    async def route(number: int, conn: Annotated[Any, Depends(get_conn)]) -> dict[str, Any]:
        return as_body(await find(conn, number))

    return app


def starlette_app(wiring: Wiring, setup: Setup) -> Starlette:
    async def ours(request: Request) -> JSONResponse:
        conn = await agensgraph_starlette.get_conn(request)
        return JSONResponse(as_body(await _find(conn, request.path_params["number"])))

    async def by_hand(request: Request) -> JSONResponse:
        async with peer.borrow() as conn:
            return JSONResponse(as_body(await peer.find(conn, request.path_params["number"])))

    path = "/people/{number:int}"
    if wiring != "ours":
        peer = _BY_HAND[wiring](setup)
        return Starlette(routes=[Route(path, by_hand)], lifespan=peer.lifespan)
    app = Starlette(routes=[Route(path, ours)])
    pool = setup.pool(agensgraph_pool, "Async", graph=GRAPH)
    app.add_middleware(agensgraph_starlette.PoolMiddleware, pool=pool, deadline=setup.budget)
    return app


def django_app(wiring: DjangoWiring, setup: Setup, orm: int = 0, atomic: bool = False) -> Any:
    """`orm` is the number of ORM queries. Settings are global, so a process has one such app."""
    server = conninfo_to_dict(setup.dsn)
    server["name"] = server.pop("dbname")
    database: dict[str, Any] = {key.upper(): value for key, value in server.items()}
    pool = {"min_size": setup.size, "max_size": setup.size}
    if wiring == "ours":
        database["ENGINE"] = "agensgraph_django"
        database["OPTIONS"] = {"graph": GRAPH, "deadline": setup.budget, "pool": pool}
    else:
        database["ENGINE"] = "django.db.backends.postgresql"
        database["OPTIONS"] = {"options": IN_GRAPH, "pool": {**pool, "timeout": setup.budget}}
        database["CONN_HEALTH_CHECKS"] = True
    database["ATOMIC_REQUESTS"] = atomic
    settings.configure(
        ALLOWED_HOSTS=["127.0.0.1"],
        DATABASES={"default": database},
        MIDDLEWARE=["agensgraph_django.middleware.PoolMiddleware"] if wiring == "ours" else [],
        ROOT_URLCONF=f"{__package__}.django_site",
        FIND_BY="orm" if orm else wiring,
        ORM_QUERIES=orm,
        SET_LIMIT=setup.set_limit if wiring == "limited" else None,
    )
    return get_wsgi_application()
