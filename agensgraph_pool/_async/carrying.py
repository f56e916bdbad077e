"""Taking a detached handle's settings and role from each of its connections to the next.

Otherwise a streamed response or a background task would run without the role or the tenant that
its request had set, and row security would show it everyone's rows.
"""

from contextlib import suppress
from typing import TYPE_CHECKING

import psycopg

from .._policy.baseline import carried_from, read_command, set_command
from .._protocol.session import ABORTED, IDLE
from .._query import UNKNOWN_SETTING
from .._runtime import Expired
from .link import AsyncLink

if TYPE_CHECKING:
    from .connection import AsyncConnection
    from .handle import AsyncHandle

_NOT_READ = (
    "the settings or the role that were set on this connection could not be kept when it went back "
    "to the pool, because its transaction had failed or ended, or a setting's name was not plain "
    "to see. Name each in a SET or a set_config(), or borrow anew and set them again"
)


async def remember(conn: "AsyncHandle", link: AsyncLink) -> None:
    """Read, during a turn, the values of what the borrower has set."""
    known, conn._carried = conn._carried, None
    changed, conn.changed_settings = conn.changed_settings, frozenset()
    unreadable = link.broken or link.status == ABORTED or conn._pipeline or not link.speaks_utf8()
    if known is None or unreadable or UNKNOWN_SETTING in changed:
        return
    if link.state.shared and link.status == IDLE:  # They ended with their transaction.
        conn._carried = None if link.state.lost_state else known
        return
    names = sorted(changed.union(dict(known)) if "all" in changed else changed)  # RESET ALL
    with suppress(Expired, psycopg.Error):
        result = await link.drive(link.run_bare(read_command(names)), conn._wind_up_by())
        cells = {name: result.get_value(0, column) for column, name in enumerate(names)}
        values = {name: cell.decode() for name, cell in cells.items() if cell is not None}
        conn._graph = values.get("graph_path") or conn._graph
        conn._carried = carried_from(dict(known) | values)
    link.failed |= conn._carried is None


async def restore(conn: "AsyncHandle", lent: "AsyncConnection") -> None:
    """Put what `conn` remembers in force on the connection that it is about to take over."""
    if conn._carried is None:
        raise psycopg.ProgrammingError(_NOT_READ)
    assert lent._link
    if lent.shares_server:
        lent._link.state.add_local_settings(conn._carried)
    else:
        lent._autocommit, lent._recording = True, []  # As a hook's work, it counts as no write.
        await lent.execute_query(set_command(conn._carried, local=False).decode())
