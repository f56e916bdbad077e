"""The cinema on FastAPI."""

import os
from typing import Any
from uuid import UUID

import psycopg
from fastapi import FastAPI, Request
from fastapi.responses import FileResponse, JSONResponse, StreamingResponse
from fastapi.staticfiles import StaticFiles
from pydantic import BaseModel

from agensgraph_fastapi import Conn, pool_lifespan, readiness
from agensgraph_pool import AsyncConnectionPool, GraphId, Path, Result, Vertex

from .cinema import GRAPH, STATIC, live, service


class Problem(BaseModel):
    detail: str


def problems(reasons: dict[int, str]) -> dict[int | str, dict[str, Any]]:
    """Declare a route's error answers in OpenAPI."""
    return {status: {"model": Problem, "description": why} for status, why in reasons.items()}


pool = AsyncConnectionPool(os.environ["AGENSGRAPH_DSN"], graph=GRAPH, name="cinema", max_size=8)
app = FastAPI(title="Cinema", lifespan=pool_lifespan(pool, deadline=10.0))
app.add_api_route("/ready", readiness)
app.mount("/static", StaticFiles(directory=STATIC))


@app.get("/", include_in_schema=False)
async def page() -> FileResponse:
    return FileResponse(STATIC / "index.html")


@app.get("/films")
async def search_films(conn: Conn, q: str = "") -> list[Vertex]:
    return await service.search_films(conn, q)


@app.get("/films/{film}", responses=problems({404: "No such film"}))
async def neighbours(conn: Conn, film: GraphId) -> Result:
    return await service.neighbours(conn, film)


@app.get("/people")
async def people(conn: Conn) -> list[Vertex]:
    return await service.people(conn)


@app.get("/path", responses=problems({404: "No such person, or no path between the two"}))
async def path_between(conn: Conn, start: str, end: str) -> Path:
    return await service.path_between(conn, start, end)


@app.get("/screenings")
async def screenings(conn: Conn, buyer: UUID | None = None) -> list[dict[str, Any]]:
    return await service.screenings(conn, buyer)


@app.get("/screenings/events", response_class=StreamingResponse)
async def seat_events() -> StreamingResponse:
    return StreamingResponse(live.seat_events(pool), media_type="text/event-stream")


@app.post(
    "/screenings/{screening}/seats/{seat}",
    status_code=201,
    responses=problems({404: "No such seat", 409: "The seat is sold"}),
)
async def buy_seat(
    conn: Conn, screening: int, seat: int, buyer: UUID | None = None
) -> dict[str, int]:
    return await service.buy_seat(conn, screening, seat, buyer)


@app.post("/login", responses=problems({401: "Wrong name or password"}))
async def log_in(conn: Conn, login: service.Login) -> dict[str, int]:
    return await service.log_in(conn, login)


@app.get("/ping")
async def ping(conn: Conn) -> dict[str, str]:
    return await service.ping(conn)


@app.get("/stats")
async def stats() -> dict[str, int]:
    """This borrows nothing, so it answers while the database is down."""
    return pool.get_stats()


@app.exception_handler(psycopg.DataError)
@app.exception_handler(UnicodeEncodeError)  # JSON can spell half of a character.
async def refuse_value(request: Request, error: Exception) -> JSONResponse:
    return JSONResponse({"detail": "The database cannot hold that value."}, 400)
