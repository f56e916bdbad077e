"""Telling a pooler's mode, which it does not announce, from how it deals out server processes."""

from time import monotonic

import psycopg
from psycopg.conninfo import make_conninfo

from .._deadline import Deadline
from .._policy.framing import Pooling
from .link import AsyncLink, AsyncSlot

_PID = b"SELECT pg_catalog.pg_backend_pid()"
_ROUNDS = 4
_PATIENCE = 0.5


async def detect_pooling(link: AsyncLink, deadline: Deadline) -> Pooling:
    """Only in session mode do two clients each keep a server process that the other never gets."""
    options = {o.keyword.decode(): o.val.decode() for o in link.pgconn.info if o.val is not None}
    try:
        other = AsyncLink(await AsyncSlot.open_one(make_conninfo(**options), deadline.remaining()))
    except psycopg.OperationalError:
        return Pooling.TRANSACTION  # What is right for it is never wrong for the others.
    try:
        ours, theirs = await _processes(link, other, deadline)
        if len(ours) == 1 and len(theirs) <= 1 and ours != theirs:
            return Pooling.SESSION
        return await _shared_mode(other, deadline)
    finally:
        other.slot.shut()


async def _processes(
    link: AsyncLink, other: AsyncLink, deadline: Deadline
) -> tuple[set[str], set[str]]:
    ours: set[str] = set()
    theirs: set[str] = set()
    for _ in range(_ROUNDS):
        for _ in range(2):
            ours.update(await link.drive_own(link.ask(_PID), deadline.expires_at))
        if not other.broken:
            try:
                theirs.update(await other.drive_own(other.ask(_PID), monotonic() + _PATIENCE))
            except psycopg.OperationalError:
                other.failed = True  # In session mode it may wait for the process that we hold.
    return ours, theirs


async def _shared_mode(other: AsyncLink, deadline: Deadline) -> Pooling:
    if not other.broken:
        try:
            await other.drive_own(other.ask(b"BEGIN"), deadline.expires_at)
            await other.drive_own(other.ask(b"ROLLBACK"), deadline.expires_at)
        except psycopg.OperationalError as error:
            if "statement pooling" in str(error):
                return Pooling.STATEMENT
    return Pooling.TRANSACTION
