"""`conn.stream()`: a server-side cursor, so that a loop may run other statements, or stop early.

In autocommit the cursor gets a transaction of its own. Another statement ends that transaction
first, and only then does the server have to store the rows still unread (WITH HOLD).
"""

from collections.abc import AsyncGenerator
from itertools import count
from typing import TYPE_CHECKING, Any
from weakref import finalize

import psycopg
from psycopg.abc import Params

from .._protocol.session import IDLE
from .._protocol.wire import NO_ARGUMENTS
from .._query import Kind, Statement, bind
from .._values import load
from ..errors import PoolerLimit

if TYPE_CHECKING:
    from .connection import AsyncConnection

Row = tuple[Any, ...]

_numbers = count()


def open_stream(
    conn: "AsyncConnection", query: str, params: Params | None, size: int
) -> AsyncGenerator[Row]:
    if not (isinstance(size, int) and 0 < size < 2**31):
        raise ValueError(f"size must be a positive number of rows, got {size!r}")
    statement = conn._dialect.analyse(query, params is not None)
    if statement.specialise:
        statement = statement.specialise(params)
    if statement.cursor_text is None:
        return _all_at_once(conn, query, params)
    cursor = _AsyncCursor(conn, statement, params, size)
    rows = cursor.rows()
    # An abandoned awaiting generator is closed some time later, but a commit must know at once.
    finalize(rows, cursor.abandon).atexit = False
    return rows


async def _all_at_once(
    conn: "AsyncConnection", query: str, params: Params | None
) -> AsyncGenerator[Row]:
    """No cursor can run a statement that writes."""
    for row in (await conn.execute_query(query, params)).records:
        conn._check_live()
        yield row


class _AsyncCursor:
    def __init__(
        self, conn: "AsyncConnection", statement: Statement, params: Params | None, size: int
    ) -> None:
        self._conn, self._statement, self._params, self._size = conn, statement, params, size
        self._name = b"_agp_stream_%d" % next(_numbers)
        self._owns_transaction = False

    async def rows(self) -> AsyncGenerator[Row]:
        conn = self._conn
        await self._declare()
        try:
            fetch = self._command(b"FETCH %d FROM %s" % (self._size, self._name))
            while True:
                batch = await self._fetch(fetch)
                for row in batch:
                    if conn._released:
                        conn._check_live()
                    yield row
                if len(batch) < self._size:
                    break
        finally:
            await self._close()

    def _command(self, text: bytes) -> Statement:
        query = self._statement
        return Statement(
            text,
            Kind.LIGHT,
            reads_only=query.reads_only,
            sets=query.sets,
            sets_limit=query.sets_limit,
        )

    async def _declare(self) -> None:
        conn, statement = self._conn, self._statement
        link = await conn._enter_turn()
        try:
            arguments = bind(statement, self._params, conn)
            await conn._before_other_work(link)
            self._owns_transaction = link.status == IDLE and not conn._opening(link)
            # Behind a pooler the cursor cannot outlast its transaction anyway.
            hold = b"" if link.state.shared else b"WITH HOLD "
            text = b"DECLARE %s NO SCROLL CURSOR %sFOR " % (self._name, hold)
            declare = self._command(text + (statement.cursor_text or b""))
            conn._num_transactions += self._owns_transaction
            try:
                await conn._run(link, declare, arguments, None)
            except Exception:
                if self._owns_transaction and conn._link:
                    await conn._roll_back(conn._link)
                raise
            finally:
                conn._num_transactions -= self._owns_transaction
            conn._stream_transaction = self._owns_transaction
            conn._streams = (*conn._streams, self._name)
            conn._pins += 1
        finally:
            conn._leave_turn()

    async def _fetch(self, fetch: Statement) -> list[Row]:
        conn = self._conn
        link = await conn._enter_turn()
        carried, conn._stream_transaction = conn._stream_transaction, False
        try:
            if link.state.shared and link.status == IDLE:
                raise PoolerLimit(
                    "a stream cannot outlast its transaction behind a pooler in transaction mode: "
                    "put the loop and its other statements in one `conn.transaction()`"
                )
            result = await conn._run(link, fetch, NO_ARGUMENTS, None, opens=False)
            return load(result, conn).records
        except psycopg.errors.InvalidCursorName:
            raise psycopg.errors.InvalidCursorName(
                "this stream ended with the transaction that it began in: finish it first"
            ) from None
        finally:
            conn._stream_transaction = carried
            conn._leave_turn()

    def abandon(self) -> None:
        conn = self._conn
        if self._name in conn._streams:
            conn._streams = tuple(name for name in conn._streams if name != self._name)
            if conn._link:
                conn._link.dead_cursors.append(self._name)

    async def _close(self) -> None:
        conn = self._conn
        self.abandon()
        try:
            if self._owns_transaction and conn._stream_transaction and not conn._released:
                async with conn.lock:
                    pass  # Taking the lock ends a stream's transaction.
        except psycopg.Error:
            if not self._statement.reads_only:
                raise
        finally:
            conn._unpin()
