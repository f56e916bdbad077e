"""Running `configure=`, `setup=` and `reset=`, and keeping what they set."""

import re
from collections.abc import Callable
from typing import Any

from .._policy.baseline import (
    LEFTOVERS_QUERY,
    POOLER_SETTINGS,
    SETTINGS_QUERY,
    Baseline,
    custom_setting_names,
    limit_from,
)
from .._protocol.session import IDLE
from .._runtime import Expired
from .._runtime import awaiting as runtime
from ..errors import DeadlineExceeded, PoolerLimit
from .connection import AsyncConnection
from .link import AsyncLink

Hook = Callable[[AsyncConnection], runtime.Outcome[Any]]

_LASTS_A_TRANSACTION = re.compile(
    rb"\bSET\s+(?:LOCAL|TRANSACTION)\b|\bset_config\b[^;]{0,200}?,\s*true\s*\)", re.IGNORECASE
)
_LISTENS = re.compile(rb"(?:^|;)\s*LISTEN\b", re.IGNORECASE)


async def call(conn: AsyncConnection, hook: Hook, name: str) -> None:
    try:
        await runtime.within(conn._deadline.expires_at, hook, conn)
    except Expired:
        raise DeadlineExceeded(f"the deadline passed in {name}=") from None


async def configure(conn: AsyncConnection, link: AsyncLink, hook: Hook) -> None:
    """Run the hook on a new connection, and make what it set the state that borrows start in."""
    state = link.state
    shared = state.shared
    state.borrower_owns_limit = True  # Or our limit would be taken for the hook's.
    settings = await _record(conn, link, hook, "configure")
    graph = settings.pop("graph_path", state.baseline.graph)
    limit = settings.pop("statement_timeout", None)
    state.baseline = Baseline(
        graph, limit_from(limit) if limit else state.baseline.limit, tuple(settings.items())
    )
    link.reconfigures = await _finish_recording(conn, link, shared, "configure")


async def set_up(conn: AsyncConnection, link: AsyncLink, hook: Hook, name: str) -> None:
    """Run a hook at the start of a borrow, so that what it set holds for all of it."""
    state = link.state
    if state.shared:
        settings = await _record(conn, link, hook, name)
        limit = settings.pop("statement_timeout", "0")
        if state.borrower_owns_limit:
            state.ceiling = limit_from(limit)
        conn._graph = settings.pop("graph_path", conn._graph)
        state.local_settings = tuple(settings.items())
        await _finish_recording(conn, link, True, name)
    else:
        sent = await _call_recording(conn, hook, name)
        # Committed so that no rollback undoes it, unless the commit itself would.
        if conn._status != IDLE and not _LASTS_A_TRANSACTION.search(b";".join(sent)):
            await conn.commit()


async def _call_recording(conn: AsyncConnection, hook: Hook, name: str) -> list[bytes]:
    sent: list[bytes] = []
    conn._recording = sent
    try:
        await call(conn, hook, name)
    finally:
        conn._wrote = False  # A hook's work does not make the borrower's unsafe to repeat.
        conn._recording = None
    return sent


async def _record(conn: AsyncConnection, link: AsyncLink, hook: Hook, name: str) -> dict[str, str]:
    """Run a hook, and give the session's settings after it."""
    shared = link.state.shared
    if shared:
        await conn._exchange(link, link.nest())  # Holds on to one server connection.
    link.used = True
    sent = await _call_recording(conn, hook, name)
    await conn.commit()
    if shared and _LISTENS.search(b";".join(sent)):  # It would show only after the real commit.
        raise _cannot_last(name, "a LISTEN")
    names = custom_setting_names([*sent, *(key.encode() for key, _ in link.state.local_settings)])
    rows = await _ask(conn, SETTINGS_QUERY, (names, link.login))
    return {key: value for key, value, _ in rows if not (shared and key in POOLER_SETTINGS)}


async def _finish_recording(
    conn: AsyncConnection, link: AsyncLink, shared: bool, name: str
) -> bool:
    """Whether the hook left anything besides settings."""
    leftovers = await _ask(conn, LEFTOVERS_QUERY, None)
    if shared:
        await conn._exchange(link, link.unnest())
    if shared and leftovers:
        raise _cannot_last(name, leftovers[0][0])
    return bool(leftovers)


async def _ask(conn: AsyncConnection, query: str, params: Any) -> list[tuple[Any, ...]]:
    conn._recording = []
    records = (await conn.execute_query(query, params)).records
    await conn.commit()
    conn._recording = None
    return records


def _cannot_last(hook: str, leftover: str) -> PoolerLimit:
    return PoolerLimit(
        f"{hook}= left {leftover}, which cannot last behind a pooler in transaction mode. "
        "Only settings and the role can: connect through session mode for the rest"
    )
