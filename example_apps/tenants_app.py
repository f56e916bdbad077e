"""Two cinemas on one pool. Each has a graph for its films, and a role that sees only its reviews.

Run this file once to add them to the database in AGENSGRAPH_DSN, then serve `app`.
"""

import os

from fastapi import FastAPI, HTTPException
from fastapi.responses import JSONResponse
from psycopg.sql import SQL, Identifier
from sqlalchemy import select
from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column
from starlette.requests import HTTPConnection

from agensgraph_fastapi import Conn, pool_lifespan
from agensgraph_pool import AsyncConnectionPool, NullConnectionPool
from agensgraph_sqlalchemy import session_on

# The graph of each tenant. A real service would check who is asking, too.
TENANTS = {"north.localhost": "cinema_north", "south.localhost": "cinema_south"}


def tenant_of(request: HTTPConnection) -> str:
    if tenant := TENANTS.get(request.url.hostname or ""):
        return tenant
    raise HTTPException(404, "There is no such cinema.")


def role_of(request: HTTPConnection) -> dict[str, str]:
    return {"role": f"{tenant_of(request)}_staff"}


# With no graph of its own, Cypher that runs outside a request fails, and reaches nobody's films.
pool = AsyncConnectionPool(os.environ["AGENSGRAPH_DSN"])
app = FastAPI(lifespan=pool_lifespan(pool, graph=tenant_of, settings=role_of))


class Base(DeclarativeBase):
    pass


class Review(Base):
    __tablename__ = "review"
    __table_args__ = ({"schema": "cinema_tenants"},)
    id: Mapped[int] = mapped_column(primary_key=True)
    film: Mapped[str]
    stars: Mapped[int]


@app.post("/reviews", status_code=201)
async def add_review(conn: Conn, film: str, stars: int) -> None:
    """One transaction: the film and its review are both stored, or neither is."""
    await conn.execute_query("MERGE (:movie {title: %s})", [film])
    session_on(conn).add(Review(film=film, stars=stars))


@app.get("/reviews")
async def reviews(conn: Conn) -> list[tuple[str, int]]:
    rows = await session_on(conn).execute(select(Review.film, Review.stars).order_by(Review.id))
    return [(film, stars) for film, stars in rows]


@app.get("/films")
async def films() -> list[str]:
    """The request's tenant also reaches a query that does not use `conn`."""
    found = await pool.execute_query("MATCH (film:movie) RETURN film.title AS t ORDER BY t")
    return [title for (title,) in found.records]


@app.exception_handler(IntegrityError)
async def refuse_review(request: HTTPConnection, error: Exception) -> JSONResponse:
    """The session is flushed after the route has returned, and still in time for this."""
    return JSONResponse({"detail": "A review has 1 to 5 stars."}, 422)


SHARED = """
    CREATE SCHEMA cinema_tenants;
    CREATE TABLE cinema_tenants.review (
        id integer GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
        tenant name NOT NULL DEFAULT current_user,
        film text NOT NULL,
        stars integer NOT NULL CHECK (stars BETWEEN 1 AND 5)
    );
    ALTER TABLE cinema_tenants.review ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;
    CREATE POLICY own ON cinema_tenants.review USING (tenant = current_user)
"""
# The role makes its graph itself, and so owns all of it. No other tenant has any right there.
EACH_TENANT = """
    CREATE ROLE {role} ROLE CURRENT_USER;
    GRANT USAGE ON SCHEMA cinema_tenants TO {role};
    GRANT SELECT, INSERT ON cinema_tenants.review TO {role};
    GRANT CREATE ON DATABASE {database} TO {role};
    SET ROLE {role};
    CREATE GRAPH {graph};
    SET graph_path = {graph};
    CREATE VLABEL movie;
    CREATE UNIQUE PROPERTY INDEX ON movie (title);
    RESET ROLE;
    REVOKE CREATE ON DATABASE {database} FROM {role}
"""

if __name__ == "__main__":
    with NullConnectionPool(os.environ["AGENSGRAPH_DSN"]) as admin, admin.connection() as setup:
        setup.execute(SHARED)
        database = Identifier(setup.info.dbname)
        for name in TENANTS.values():
            graph, role = Identifier(name), Identifier(f"{name}_staff")
            setup.execute(SQL(EACH_TENANT).format(graph=graph, role=role, database=database))
