"""Giving a new connection the state, on the server and the client, that borrows start in."""

from typing import TYPE_CHECKING, Any

import psycopg
from psycopg.adapt import AdaptersMap
from psycopg.rows import tuple_row

from .._deadline import Deadline
from .._policy.baseline import Baseline, pooler_settings
from .._policy.conninfo import Target
from .._policy.framing import Pooling
from .._policy.greeting import Greeting
from .._policy.state import SessionState
from .._values import register_graph_types
from ..errors import ConfigurationError, PoolerLimit
from ..http import describe, is_connection_loss
from . import hooks
from .connection import AsyncConnection
from .link import AsyncLink

if TYPE_CHECKING:
    from .pool import AsyncConnectionPool


def prepare(
    link: AsyncLink,
    pool: "AsyncConnectionPool",
    greeting: Greeting,
    pooling: Pooling | None,
    target: Target,
) -> None:
    if pooling in (None, Pooling.SESSION):
        settings = pooler_settings(link.pgconn) if pooling else ()
        settings += (("role", greeting.role),) if greeting.role != "none" else ()
        baseline = Baseline(pool.graph or greeting.graph, greeting.limit, settings)
        link.state = SessionState(baseline, greeting.graph, link.has_graphs)
    else:
        link.state = SessionState(Baseline(pool.graph or "", greeting.limit), "", link.has_graphs)
        link.share(pooling)
    link.client_state = _client_state(target.client, pool.guard_updates)
    link.slot.forward_messages()


def _client_state(options: dict[str, Any], guards_updates: bool) -> tuple[tuple[str, Any], ...]:
    adapters = AdaptersMap((options.get("context") or psycopg.adapters).adapters)
    register_graph_types(adapters)
    state = {
        "_autocommit": options["autocommit"],
        "_base_adapters": adapters,
        "_guards_updates": guards_updates,
        "prepare_threshold": options.get("prepare_threshold", 5),
        "row_factory": options.get("row_factory") or tuple_row,
        "cursor_factory": options.get("cursor_factory") or psycopg.AsyncCursor,
        "server_cursor_factory": psycopg.AsyncServerCursor,
    }
    return tuple(state.items())


async def configure(
    link: AsyncLink,
    pool: "AsyncConnectionPool",
    hook: hooks.Hook,
    target: Target,
    deadline: Deadline,
) -> None:
    conn = AsyncConnection._lend(link, pool, deadline)
    try:
        await hooks.configure(conn, link, hook)
        link.client_state = conn._client_state()
    except Exception as error:
        if is_connection_loss(error) or isinstance(error, PoolerLimit):
            raise
        reason = error.diag.message_primary if isinstance(error, psycopg.Error) else None
        message = f"configure= failed with {describe(error)} {reason or ''}".rstrip()
        raise ConfigurationError(target.redact(message)) from error
    finally:
        conn._kill()
    link.start_from_baseline()
