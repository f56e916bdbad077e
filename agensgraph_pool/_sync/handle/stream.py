# Generated from _async/handle/stream.py by `make sync`. Edit that file, not this one.
"""`conn.stream()`: a server-side cursor, so that a loop may run other statements, or stop early.

In autocommit the cursor gets a transaction of its own. Another statement ends that transaction
first, and only then does the server have to store the rows still unread (WITH HOLD).
"""

from collections.abc import Generator
from itertools import count
from typing import Any
from weakref import finalize

import psycopg
from msgspec.structs import replace
from psycopg import sql
from psycopg.abc import AdaptContext, Params

from ..._query import Kind, Statement, bind, move_caret
from ..._session.transaction import IDLE, TransactionState
from ..._session.wire import Execution
from ..._values import load
from ...errors import PoolerLimit
from ..backend import Backend
from ..borrowing import commits, statements
from ..borrowing.borrow import Borrow

Row = tuple[Any, ...]

_numbers = count()


class Stream:
    def __init__(self, borrow: Borrow, context: AdaptContext, size: int) -> None:
        if not (isinstance(size, int) and 0 < size < 2**31):
            raise ValueError(f"size must be a positive number of rows, got {size!r}")
        self._borrow, self._context, self._size = borrow, context, size
        self._name = b"_agp_stream_%d" % next(_numbers)
        self._owns_transaction = False

    def open(self, query: str | sql.Composable, params: Params | None) -> Generator[Row]:
        self._written = query if isinstance(query, sql.Composable) else sql.SQL(query)
        rows = self._rows(params)
        # An abandoned async generator is closed some time later, but a commit must know at once.
        finalize(rows, _close_cursor, self._borrow, self._name).atexit = False
        return rows

    def _rows(self, params: Params | None) -> Generator[Row]:
        check_live = self._borrow.check_live
        if (whole := self._start(params)) is not None:
            for row in whole:
                check_live()
                yield row
            return
        try:
            while True:
                batch = self._fetch()
                for row in batch:
                    check_live()
                    yield row
                if len(batch) < self._size:
                    break
        finally:
            self._close()

    def _start(self, params: Params | None) -> list[Row] | None:
        """Gives all the rows of a statement that no cursor can run, such as one that writes."""
        borrow = self._borrow
        backend = borrow.enter_turn()
        try:
            self._statement = backend.session.dialect.statement_for(self._written, params)
            values, types, formats = bind(self._statement, params, self._context)
            execution = Execution(self._statement, values, types, formats, self._written)
            if self._statement.kind is Kind.SCRIPT:
                raise psycopg.ProgrammingError("stream() takes a single statement, and no COPY")
            if self._statement.cursor_text is None:
                return load(statements.run(borrow, backend, execution), self._context).records
            self._declare(backend, execution)
            return None
        finally:
            borrow.leave_turn()

    def _command(self, text: bytes, has_values: bool = False) -> Statement:
        query = self._statement
        return Statement(
            text,
            Kind.LIGHT,
            reads_only=query.reads_only,
            session_state=query.session_state,
            sets=query.sets,
            settings=tuple(it for it in query.settings if has_values or isinstance(it, bytes)),
            sets_limit=query.sets_limit,
            calls=query.calls,
            guards=query.guards,
        )

    def _declare(self, backend: Backend, execution: Execution) -> None:
        borrow, transaction = self._borrow, self._borrow.transaction
        commits.finish_other_work(borrow, backend)
        owns = borrow.status == IDLE and transaction.autocommit and not transaction.depth
        # Behind a pooler the cursor cannot outlast its transaction anyway.
        hold = b"" if backend.session.state.shared else b"WITH HOLD "
        text = b"DECLARE %s NO SCROLL CURSOR %sFOR " % (self._name, hold)
        declare = self._command(text + (self._statement.cursor_text or b""), has_values=True)
        opening = TransactionState(False, transaction.begin) if owns else None
        try:
            statements.run(borrow, backend, replace(execution, statement=declare), opening)
        except Exception as error:
            move_caret(error, self._statement, declare.text)
            if owns and borrow.backend:
                commits.roll_back(borrow, borrow.backend)
            raise
        self._owns_transaction, self._tenant = owns, borrow.tenant_in_force()
        transaction.cursors += (self._name,)
        transaction.is_for_stream = owns
        borrow.pin()

    def _fetch(self) -> list[Row]:
        borrow = self._borrow
        backend = borrow.enter_turn()
        try:
            if backend.session.state.shared and borrow.status == IDLE:
                raise PoolerLimit(
                    "a stream cannot outlast its transaction behind a pooler in transaction mode: "
                    "put the loop and its other statements in one `conn.transaction()`"
                )
            fetch = self._command(b"FETCH %d FROM %s" % (self._size, self._name))
            shown = sql.SQL(f"FETCH {self._size} FROM (") + self._written + sql.SQL(")")
            execution = Execution(fetch, query=shown, takes_snapshot=True, tenant=self._tenant)
            return load(statements.fetch(borrow, backend, execution), self._context).records
        except psycopg.errors.InvalidCursorName:
            raise psycopg.errors.InvalidCursorName(
                "this stream ended with the transaction that it began in: finish it first"
            ) from None
        finally:
            borrow.leave_turn()

    def _close(self) -> None:
        borrow = self._borrow
        _close_cursor(borrow, self._name)
        try:
            if self._owns_transaction and borrow.transaction.is_for_stream and not borrow.has_ended:
                backend = borrow.enter_turn("CLOSE")
                try:
                    commits.end_stream_transaction(borrow, backend)
                finally:
                    borrow.leave_turn()
        except psycopg.Error:
            if not self._statement.reads_only:
                raise
        finally:
            borrow.unpin()


def _close_cursor(borrow: Borrow, name: bytes) -> None:
    """It is closed on the server along with whatever is sent next."""
    if borrow.transaction.forget_cursor(name) and borrow.backend:
        borrow.backend.session.dead_cursors.append(name)
