"""An endpoint that tells a database that is down from a pool that is merely busy."""

import asyncio
import logging
from contextvars import Context

import psycopg
from starlette.requests import Request
from starlette.responses import JSONResponse

from agensgraph_pool import AsyncNullConnectionPool, Deadline, NullConnectionPool, errors, http
from agensgraph_pool.scope import Scope

from ._access import state_of
from ._location import SOURCES_KEY
from ._sources import Source

logger = logging.getLogger("agensgraph_pool")

_STATES = ("ready", "busy", "down")
_BORROW_WITHIN = 0.3
_CONNECT_WITHIN = 0.5
_probes: dict[tuple[Source, asyncio.AbstractEventLoop], asyncio.Task[str]] = {}


async def readiness(request: Request) -> JSONResponse:
    """200 while the database answers, even if the pool is busy, and 503 while it does not."""
    state_of(request)  # Names the fix if no pool serves this request.
    sources = {source.pool: source for source, _ in request[SOURCES_KEY]}.values()
    states = await asyncio.gather(*map(_shared_probe, sources))
    worst = max(states, key=_STATES.index)
    pools = {source.pool.name: state for source, state in zip(sources, states, strict=True)}
    headers = {"Cache-Control": "no-store"} | ({"Retry-After": "1"} if worst == "down" else {})
    return JSONResponse({"status": worst, "pools": pools}, 503 if worst == "down" else 200, headers)


def _shared_probe(source: Source) -> asyncio.Future[str]:
    """However many ask, one probe runs at a time."""
    key = source, asyncio.get_running_loop()
    if key not in _probes:
        # In an empty context it is outside the request's scope, so no tenant is chosen.
        _probes[key] = asyncio.create_task(_probe(source), context=Context())
        _probes[key].add_done_callback(lambda _: _probes.pop(key))
    return asyncio.shield(_probes[key])


async def _probe(source: Source) -> str:
    try:
        try:
            await _ask_through_pool(source)
        except (errors.PoolTimeout, errors.TooManyRequests, errors.DeadlineExceeded):
            await _ask_beside_pool(source)
            return "busy"
    except psycopg.Error as error:
        logger.info("pool %r is not ready: %s", source.pool.name, http.describe(error))
        return "down"
    return "ready"


async def _ask_through_pool(source: Source) -> None:
    conn = await source.borrow(Scope(_BORROW_WITHIN, name="the readiness check", inherit=False))
    try:
        conn.deadline = Deadline(_CONNECT_WITHIN)
        await source.call(conn.execute, "SELECT 1")
    finally:
        await source.give_back(conn)


async def _ask_beside_pool(source: Source) -> None:
    """Lent connections say nothing of the server, so only a new one can show that it is up."""
    pool = source.pool
    kind = NullConnectionPool if source.is_sync else AsyncNullConnectionPool
    spare = kind(pool.conninfo, kwargs=pool.kwargs, graph=pool.graph, name=f"{pool.name}-readiness")
    try:
        await source.call(spare.open, timeout=_CONNECT_WITHIN)
    except psycopg.OperationalError as error:
        if not _is_full(error):
            raise
    finally:
        await source.call(spare.close)


def _is_full(error: psycopg.OperationalError) -> bool:
    """libpq gives no SQLSTATE for a refused connection."""
    return any(
        words in str(error) for words in ("too many c", "connection slots", "max_client_conn")
    )
