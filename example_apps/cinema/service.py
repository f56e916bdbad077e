"""What the FastAPI and Starlette apps do with a request's connection.

Nothing here commits, except `log_in`: a request commits by itself when it succeeds.
"""

import os
from dataclasses import dataclass
from secrets import compare_digest
from typing import Any
from uuid import UUID

from psycopg.rows import dict_row
from starlette.exceptions import HTTPException

from agensgraph_pool import AsyncConnection, GraphId, Path, Result, Vertex

from . import GRAPH, NO_GRAPH, cypher


@dataclass
class Login:
    name: str
    password: str


async def search_films(conn: AsyncConnection, text: str) -> list[Vertex]:
    found = await _ask_graph(conn, cypher.SEARCH_FILMS, cypher.containing(text))
    return [film for (film,) in found.records]


async def people(conn: AsyncConnection) -> list[Vertex]:
    found = await _ask_graph(conn, cypher.PEOPLE)
    return [person for (person,) in found.records]


async def neighbours(conn: AsyncConnection, film: GraphId) -> Result:
    found = await _ask_graph(conn, cypher.NEIGHBOURS, [film])
    if not found.records:
        raise HTTPException(404, "There is no such film.")
    return found


async def path_between(conn: AsyncConnection, start: str, end: str) -> Path:
    names = [await _find_name(conn, start, "start"), await _find_name(conn, end, "end")]
    found = await _ask_graph(conn, cypher.PATH_BETWEEN, names)
    if not found.records:
        raise HTTPException(404, "No path joins these two.")
    path: Path = found.records[0][0]
    return path


async def _find_name(conn: AsyncConnection, typed: str, field: str) -> str:
    found = await _ask_graph(conn, cypher.FIND_NAME, cypher.named(typed))
    if not found.records:
        raise HTTPException(404, f"There is no such person to {field} with.")
    name: str = found.records[0][0]
    return name


async def _ask_graph(conn: AsyncConnection, query: str, params: Any = None) -> Result:
    if GRAPH is None:
        raise HTTPException(501, NO_GRAPH)
    return await conn.execute_query(query, params)


async def ping(conn: AsyncConnection) -> dict[str, str]:
    """Unlike `/ready`, this waits out a restart, as any other request does."""
    await conn.execute("SELECT 1")
    return {"database": "up"}


async def screenings(conn: AsyncConnection, buyer: UUID | None) -> list[dict[str, Any]]:
    query = """
        SELECT id, film, seats,
            ARRAY(SELECT seat FROM cinema_demo.ticket WHERE screening = id ORDER BY seat) AS sold,
            ARRAY(SELECT seat FROM cinema_demo.ticket WHERE screening = id AND buyer = %s
                  ORDER BY seat) AS yours
        FROM cinema_demo.screening ORDER BY film
    """
    cursor = await conn.cursor(row_factory=dict_row).execute(query, [buyer])
    return await cursor.fetchall()


async def buy_seat(
    conn: AsyncConnection, screening: int, seat: int, buyer: UUID | None
) -> dict[str, int]:
    found = await conn.execute(
        "SELECT FROM cinema_demo.screening WHERE id = %s AND %s BETWEEN 1 AND seats",
        [screening, seat],
    )
    if not found.rowcount:
        raise HTTPException(404, "There is no such seat.")
    # The primary key decides between buyers: however many try at once, one row goes in.
    sale = await conn.execute(
        "INSERT INTO cinema_demo.ticket VALUES (%s, %s, %s) ON CONFLICT DO NOTHING",
        [screening, seat, buyer],
    )
    if not sale.rowcount:
        raise HTTPException(409, "That seat is sold.")
    return {"screening": screening, "seat": seat}


async def log_in(conn: AsyncConnection, login: Login) -> dict[str, int]:
    """Tell the manager how many logins have failed."""
    if not _is_manager(login):
        await conn.execute("INSERT INTO cinema_demo.failed_login VALUES (%s)", [login.name[:100]])
        await conn.commit()  # The 401 rolls the request back, and this record has to stay.
        raise HTTPException(401, "Wrong name or password.")
    failed = await conn.execute_query("SELECT count(*) FROM cinema_demo.failed_login")
    return {"failed_logins": failed.records[0][0]}


def _is_manager(login: Login) -> bool:
    password = os.environb.get(b"CINEMA_PASSWORD", b"")
    matches = compare_digest(login.password.encode(), password)
    return bool(password) and matches and login.name == "manager"
