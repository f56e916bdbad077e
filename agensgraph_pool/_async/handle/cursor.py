"""psycopg's cursors, of whichever class, made to obey the borrow that they came from."""

from collections.abc import AsyncIterator
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Self

import psycopg
from psycopg import pq
from psycopg.abc import Params
from psycopg.client_cursor import ClientCursorMixin

from ... import _psycopg_internals as psycopg_internals
from ..._query import Kind
from ..._session.effects import command_tag
from ..._session.wire import Execution
from ..borrowing import statements
from ..borrowing.borrow import AsyncBorrow, closes_cursor

if TYPE_CHECKING:
    from .connection import AsyncConnection

_STOOD_IN_FOR = (Kind.BEGIN, Kind.END)
"""The pool may send something else for these, or nothing."""


@lru_cache(maxsize=64)
def cursor_class(theirs: type, is_named: bool) -> Any:
    """Join a user's class with ours. Its overrides come first, then ours, then psycopg's."""
    ours = AsyncNamedCursor if is_named else AsyncPlainCursor
    if not issubclass(theirs, psycopg.AsyncCursor):
        raise TypeError(f"this pool's cursor class must be a kind of psycopg.AsyncCursor: {theirs}")
    if issubclass(ours, theirs):
        return ours
    return theirs if issubclass(theirs, ours) else type(theirs.__name__, (theirs, ours), {})


class AsyncPlainCursor(psycopg_internals.CursorOverrides, psycopg.AsyncCursor[Any]):
    _conn: "AsyncConnection"

    async def execute(
        self,
        query: Any,
        params: Params | None = None,
        *,
        prepare: bool | None = None,
        binary: bool | None = None,
    ) -> Self:
        """Run a single statement as `execute_query()` does. The rest is left to psycopg."""
        conn, borrow = self._conn, self._conn.borrow
        if borrow.sync_pipeline or self.closed:
            return await super().execute(query, params, prepare=prepare and None, binary=binary)
        backend = await borrow.enter_turn(query)
        try:
            statement, values, types, formats = psycopg_internals.convert(self, query, params)
            if statement.kind is not Kind.SCRIPT:
                threshold = conn.prepare_threshold
                if prepare is False or isinstance(self, ClientCursorMixin):
                    threshold = None
                elif prepare and threshold is not None:
                    threshold = 0
                result_format = self.format if binary is None else pq.Format(binary)
                most = conn.prepared_max
                execution = Execution(
                    statement, values, types, formats, query, threshold, most, result_format
                )
                result = await statements.run(borrow, backend, execution)
                psycopg_internals.set_result(self, query, result, borrow.backend is not backend)
                if statement.kind in _STOOD_IN_FOR:
                    psycopg_internals.set_status_message(self, command_tag(statement))
                return self
        finally:
            borrow.leave_turn()
        if statement.refused_read_only:
            await conn.lock.check_writable()
        return await super().execute(query, params, prepare=prepare, binary=binary)

    async def stream(
        self, query: Any, params: Params | None = None, **options: Any
    ) -> AsyncIterator[Any]:
        conn = self._conn
        async with conn.lock.pinned():
            if psycopg_internals.convert(self, query, params)[0].refused_read_only:
                await conn.lock.check_writable()
            rows: Any = super().stream(query, params, **options)
            try:
                async for row in rows:
                    yield row
                    conn.borrow.check_live()
            except GeneratorExit:
                if conn.lock.effects.writes and not conn.closed:
                    await _read_to_end(rows, conn.borrow)
                raise
            finally:
                await rows.aclose()


async def _read_to_end(rows: AsyncIterator[Any], borrow: AsyncBorrow) -> None:
    """psycopg would cancel the statement, and its write would be lost with no error."""
    try:
        async for _ in rows:
            pass
    except psycopg.Error as error:  # A generator's finalizer has nobody to raise to.
        borrow.transaction.deferred_error = error


class AsyncNamedCursor(psycopg_internals.NamedCursorOverrides, psycopg.AsyncServerCursor[Any]):
    _conn: "AsyncConnection"

    async def execute(self, *args: Any, **kwargs: Any) -> Self:
        conn = self._conn
        transaction = conn.borrow.transaction
        if conn.borrow.is_detached and transaction.autocommit and not conn.borrow.pins:
            raise psycopg.ProgrammingError(
                "a named cursor needs its connection to stay: open it in `conn.transaction()`"
            )
        async with conn.lock.pinned():
            return await super().execute(*args, **kwargs)

    async def __anext__(self) -> Any:
        self._conn.borrow.check_live()
        return await super().__anext__()

    async def close(self) -> None:
        conn = self._conn
        if conn.closed or conn.borrow.backend is None:
            psycopg_internals.close_on_client(self)  # The server's cursor has gone with the borrow.
        else:
            token = closes_cursor.set(True)
            try:
                await super().close()
            finally:
                closes_cursor.reset(token)

    def __del__(self, *_: Any) -> None:
        """The return closes it, so leaving it open is no leak to warn of."""
