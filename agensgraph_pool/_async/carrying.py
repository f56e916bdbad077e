"""Reading from the server what a borrower has set. `_session/carried.py` says why."""

from contextlib import suppress

import psycopg

from .._runtime import Expired
from .._session.carried import Carried, functions_query, name_array
from .._session.health import Health
from .._session.session import rows_of
from .._session.transaction import ABORTED, IDLE
from .backend import AsyncBackend


async def read_settings(
    backend: AsyncBackend, carried: Carried, expires_at: float
) -> dict[str, str] | None:
    """Their values, during a turn. None if they cannot be read."""
    session = backend.session
    if session.broken or session.status == ABORTED or not session.speaks_utf8():
        return None
    if carried.functions and not session.server.greeting.reads_functions:
        return None
    with suppress(Expired, psycopg.Error):
        if session.wire.unread:
            await backend.drive(session.settle(), expires_at)
        if carried.functions:
            query = functions_query(session.pgconn.server_version)
            asking = session.run_bare(query, [name_array(carried.functions)])
            carried.note_functions(rows_of(await backend.drive(asking, expires_at)))
        if not carried.names:
            return {}
        result = await backend.drive(session.run_bare(carried.read_query()), expires_at)
        return carried.values_in(rows_of(result)[0])
    session.mark(Health.FAILED)
    return None


async def last_seen(
    backend: AsyncBackend, carried: Carried, expires_at: float
) -> dict[str, str] | None:
    """What the borrower's last statement ran under."""
    session = backend.session
    if session.status == IDLE and carried.seen_before_commit is not None:
        return carried.seen_before_commit
    if session.status == IDLE and session.state.shared:  # They ended with their transaction.
        return None if session.state.lost_state or carried.functions else {}
    return await read_settings(backend, carried, expires_at)
