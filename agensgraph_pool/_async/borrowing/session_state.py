"""Reading from the server, and keeping, what a borrower has set. `_session/carried.py` says why."""

from contextlib import suppress
from copy import deepcopy

import psycopg

from ..._policy.settings import Tenant
from ..._query import UNKNOWN_SETTING
from ..._runtime import Expired
from ..._session.baseline import LEFTOVERS_QUERY
from ..._session.carried import FUNCTIONS_QUERY, Carried, name_list
from ..._session.health import Health
from ..._session.running import ask_watched
from ..._session.transaction import ABORTED, IDLE
from ..._session.wire import rows_of
from ..backend import AsyncBackend
from .borrow import DETACHED, AsyncBorrow
from .tenant import SETTINGS_LOST


async def read_settings(
    backend: AsyncBackend, carried: Carried, expires_at: float
) -> dict[str, str] | None:
    """The values of what `carried` names, during a turn. None if they cannot be read."""
    session = backend.session
    if session.broken or session.status == ABORTED or not session.speaks_utf8():
        return None if carried.has_unread else session.overridden()
    if carried.functions and not session.server.greeting.reads_functions:
        return None
    with suppress(Expired, psycopg.Error):
        if session.wire.unread:
            await backend.drive(session.settle(), expires_at)
        if session.can_ask_more:
            await backend.drive(ask_watched(session), expires_at)
        carried.note_names(session.overridden(), lasts=False)
        if carried.functions:
            asking = session.run_bare(FUNCTIONS_QUERY, [name_list(carried.functions)])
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


async def keep_settings(
    borrow: AsyncBorrow, backend: AsyncBackend, seen: dict[str, str] | None = None
) -> None:
    """A statement has committed by itself, and the next may run on another connection."""
    await keep_lasting_parts(borrow, backend)
    carried, shared = borrow.carried, backend.session.state.shared
    if not (carried and carried.has_unread):
        return
    if is_read := borrow.phase is DETACHED and not shared:
        seen = await read_settings(backend, carried, borrow.wind_up_by())
    if is_read or (shared and (seen is not None or carried.functions)):
        carried.committed(seen, leaves_connection=True)
    carried.seen_before_commit = None


async def keep_lasting_parts(borrow: AsyncBorrow, backend: AsyncBackend) -> None:
    """After a commit: the role, graph and search_path that the server says have outlasted it."""
    session = backend.session
    lasting: dict[str, str] | None = {}
    if session.state.shared:
        lasting, session.outlasted = session.outlasted, {}
    elif borrow.phase is DETACHED and (session.can_ask_more or session.overridden()):
        lasting = await read_settings(backend, Carried(), borrow.wind_up_by())
    if lasting != {}:
        borrow.ensure_carried().keep(lasting)


def has_unread_settings(borrow: AsyncBorrow) -> bool:
    carried, backend = borrow.carried, borrow.backend
    has_overrides = backend and (backend.session.can_ask_more or backend.session.overridden())
    return bool(has_overrides or (carried and carried.has_unread))


async def keep_all_settings(borrow: AsyncBorrow, carried: Carried) -> None:
    """Keep all that the last statement ran under, the local settings too."""
    seen = None
    try:
        await borrow.take_turn()
        try:
            if borrow.backend and not borrow.sync_pipeline:
                seen = await last_seen(borrow.backend, carried, borrow.wind_up_by())
        finally:
            borrow.leave_turn()
    finally:
        carried.keep(None if UNKNOWN_SETTING in carried.names else seen)
        carried.forget_names()


async def look_for_state(borrow: AsyncBorrow) -> None:
    """Whether the session has what cannot be carried, such as a lock. In doubt, assume so."""
    backend = borrow.backend
    if backend is None or backend.session.state.shared:
        return
    borrow.has_state, session = True, backend.session
    await borrow.take_turn()
    try:
        if session.wire.unread:
            await backend.drive(session.settle(), borrow.wind_up_by())
        found = await backend.drive(session.run_bare(LEFTOVERS_QUERY), borrow.wind_up_by())
        borrow.has_state = bool(found.ntuples)
    except (Expired, psycopg.Error):
        session.mark(Health.FAILED)
    finally:
        borrow.leave_turn()


async def read_tenant(borrow: AsyncBorrow) -> Tenant:
    """The graph and settings that the last statement ran under, however they were set."""
    carried = deepcopy(borrow.ensure_carried())
    if has_unread_settings(borrow):
        await keep_all_settings(borrow, carried)
    if carried.is_lost:
        raise psycopg.ProgrammingError(SETTINGS_LOST)
    return carried.applied_to(borrow.tenant)
