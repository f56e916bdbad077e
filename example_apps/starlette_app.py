"""The cinema on plain Starlette."""

import os
from uuid import UUID

import msgspec
import psycopg
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import FileResponse, JSONResponse, Response, StreamingResponse
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from agensgraph_pool import AsyncConnectionPool
from agensgraph_starlette import GraphResponse, PoolMiddleware, get_conn, readiness

from .cinema import GRAPH, STATIC, live, service

pool = AsyncConnectionPool(os.environ["AGENSGRAPH_DSN"], graph=GRAPH, name="cinema", max_size=8)


async def page(request: Request) -> Response:
    return FileResponse(STATIC / "index.html")


async def search_films(request: Request) -> Response:
    text = request.query_params.get("q", "")
    return GraphResponse(await service.search_films(await get_conn(request), text))


async def neighbours(request: Request) -> Response:
    film = request.path_params["film"]
    return GraphResponse(await service.neighbours(await get_conn(request), film))


async def people(request: Request) -> Response:
    return GraphResponse(await service.people(await get_conn(request)))


async def path_between(request: Request) -> Response:
    start, end = (request.query_params.get(name, "") for name in ("start", "end"))
    return GraphResponse(await service.path_between(await get_conn(request), start, end))


def buyer_of(request: Request) -> UUID | None:
    text = request.query_params.get("buyer")
    try:
        return None if text is None else UUID(text)
    except ValueError:
        raise HTTPException(422, "The buyer must be a UUID.") from None


async def screenings(request: Request) -> Response:
    return JSONResponse(await service.screenings(await get_conn(request), buyer_of(request)))


async def seat_events(request: Request) -> Response:
    return StreamingResponse(live.seat_events(pool), media_type="text/event-stream")


async def buy_seat(request: Request) -> Response:
    conn, buyer = await get_conn(request), buyer_of(request)
    return JSONResponse(await service.buy_seat(conn, buyer=buyer, **request.path_params), 201)


async def log_in(request: Request) -> Response:
    try:
        login = msgspec.json.decode(await request.body(), type=service.Login)
    except (msgspec.DecodeError, UnicodeDecodeError):
        raise HTTPException(422, "Send a name and a password as JSON.") from None
    return JSONResponse(await service.log_in(await get_conn(request), login))


async def ping(request: Request) -> Response:
    return JSONResponse(await service.ping(await get_conn(request)))


async def stats(request: Request) -> Response:
    """This borrows nothing, so it answers while the database is down."""
    return JSONResponse(pool.get_stats())


async def refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return JSONResponse({"detail": error.detail}, error.status_code, error.headers)
    return JSONResponse({"detail": "The database cannot hold that value."}, 400)


app = Starlette(
    routes=[
        Route("/", page),
        Route("/films", search_films),
        Route("/films/{film:graphid}", neighbours),
        Route("/people", people),
        Route("/path", path_between),
        Route("/screenings", screenings),
        Route("/screenings/events", seat_events),
        Route("/screenings/{screening:int}/seats/{seat:int}", buy_seat, methods=["POST"]),
        Route("/login", log_in, methods=["POST"]),
        Route("/ping", ping),
        Route("/stats", stats),
        Route("/ready", readiness),
        Mount("/static", StaticFiles(directory=STATIC)),
    ],
    middleware=[Middleware(PoolMiddleware, pool=pool, deadline=10.0)],
    exception_handlers={HTTPException: refuse, psycopg.DataError: refuse},
)
