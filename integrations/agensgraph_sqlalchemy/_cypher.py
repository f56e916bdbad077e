"""Cypher in a connection's or a session's transaction."""

from collections.abc import Coroutine, Iterable
from typing import Any, overload

from psycopg import sql
from psycopg.abc import Params
from sqlalchemy import Connection
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncSession, async_scoped_session
from sqlalchemy.orm import Session, scoped_session

from agensgraph_pool import Result
from agensgraph_pool.request import AnyConnection

from ._dialect import IN_PLACE, Dialect

Query = str | sql.Composable
Names = Iterable[str]
SyncTarget = Connection | Session | scoped_session[Any]
AsyncTarget = AsyncConnection | AsyncSession | async_scoped_session[Any]

_BY_DO_EXECUTE = {"no_parameters": False, "stream_results": False, "yield_per": None}
"""The execution options under which SQLAlchemy calls `do_execute()` with a plain cursor."""


@overload
def execute_query(
    on: SyncTarget, query: Query, params: Params | None = None, *, skip_guards: Names = ()
) -> Result: ...
@overload
def execute_query(
    on: AsyncTarget, query: Query, params: Params | None = None, *, skip_guards: Names = ()
) -> Coroutine[Any, Any, Result]: ...
def execute_query(
    on: SyncTarget | AsyncTarget,
    query: Query,
    params: Params | None = None,
    *,
    skip_guards: Names = (),
) -> Result | Coroutine[Any, Any, Result]:
    """Run Cypher in the transaction of `on`. Await it where `on` is async."""
    if isinstance(on, scoped_session | async_scoped_session):
        on = on()
    if isinstance(on, AsyncConnection | AsyncSession):
        return on.run_sync(_execute, query, params, skip_guards)
    return _execute(on, query, params, skip_guards)


def _execute(
    on: Connection | Session, query: Query, params: Params | None, skip_guards: Names
) -> Result:
    if isinstance(on, Session):
        if on.autoflush:
            on.flush()
        on = on.connection()
    if not (isinstance(on, Connection) and isinstance(dialect := on.dialect, Dialect)):
        raise TypeError(
            "execute_query() takes a connection or a session that agensgraph_sqlalchemy or one of "
            f"its engines made, got {type(on).__module__}.{type(on).__name__}"
        )
    results: list[Result] = []
    text = query.as_string() if isinstance(query, sql.Composable) else query

    def run(conn: AnyConnection, sent: str) -> None:
        # The core keeps a Composable's literals out of traces. An event may have rewritten it.
        written = query if sent == text else sent
        # The method of a `connection_class` may not take skip_guards=.
        options = {"skip_guards": skip_guards} if skip_guards else {}
        results.append(dialect.finish(conn.execute_query(written, params, **options)))

    # Through SQLAlchemy, so that it begins the transaction, fires its events and wraps errors.
    on.exec_driver_sql(text, execution_options={**_BY_DO_EXECUTE, IN_PLACE: run})
    return results[0]
