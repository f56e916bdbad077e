# Generated from _async/handle/cursor.py by `make sync`. Edit that file, not this one.
"""psycopg's cursors, of whichever class, made to obey the borrow that they came from."""

from collections.abc import Iterator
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
from ..borrowing.borrow import Borrow, closes_cursor

if TYPE_CHECKING:
    from .connection import Connection

_STOOD_IN_FOR = (Kind.BEGIN, Kind.END)
"""The pool may send something else for these, or nothing."""


@lru_cache(maxsize=64)
def cursor_class(theirs: type, is_named: bool) -> Any:
    """Join a user's class with ours. Its overrides come first, then ours, then psycopg's."""
    ours = NamedCursor if is_named else PlainCursor
    if not issubclass(theirs, psycopg.Cursor):
        raise TypeError(f"this pool's cursor class must be a kind of psycopg.Cursor: {theirs}")
    if issubclass(ours, theirs):
        return ours
    return theirs if issubclass(theirs, ours) else type(theirs.__name__, (theirs, ours), {})


class PlainCursor(psycopg_internals.CursorOverrides, psycopg.Cursor[Any]):
    _conn: "Connection"

    def execute(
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
            return super().execute(query, params, prepare=prepare and None, binary=binary)
        backend = borrow.enter_turn(query)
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
                result = statements.run(borrow, backend, execution)
                psycopg_internals.set_result(self, query, result, borrow.backend is not backend)
                if statement.kind in _STOOD_IN_FOR:
                    psycopg_internals.set_status_message(self, command_tag(statement))
                return self
        finally:
            borrow.leave_turn()
        if statement.refused_read_only:
            conn.lock.check_writable()
        return super().execute(query, params, prepare=prepare, binary=binary)

    def stream(self, query: Any, params: Params | None = None, **options: Any) -> Iterator[Any]:
        conn = self._conn
        with conn.lock.pinned():
            if psycopg_internals.convert(self, query, params)[0].refused_read_only:
                conn.lock.check_writable()
            rows: Any = super().stream(query, params, **options)
            try:
                for row in rows:
                    yield row
                    conn.borrow.check_live()
            except GeneratorExit:
                if conn.lock.effects.writes and not conn.closed:
                    _read_to_end(rows, conn.borrow)
                raise
            finally:
                rows.close()


def _read_to_end(rows: Iterator[Any], borrow: Borrow) -> None:
    """psycopg would cancel the statement, and its write would be lost with no error."""
    try:
        for _ in rows:
            pass
    except psycopg.Error as error:  # A generator's finalizer has nobody to raise to.
        borrow.transaction.deferred_error = error


class NamedCursor(psycopg_internals.NamedCursorOverrides, psycopg.ServerCursor[Any]):
    _conn: "Connection"

    def execute(self, *args: Any, **kwargs: Any) -> Self:
        conn = self._conn
        transaction = conn.borrow.transaction
        if conn.borrow.is_detached and transaction.autocommit and not conn.borrow.pins:
            raise psycopg.ProgrammingError(
                "a named cursor needs its connection to stay: open it in `conn.transaction()`"
            )
        with conn.lock.pinned():
            return super().execute(*args, **kwargs)

    def __next__(self) -> Any:
        self._conn.borrow.check_live()
        return super().__next__()

    def close(self) -> None:
        conn = self._conn
        if conn.closed or conn.borrow.backend is None:
            psycopg_internals.close_on_client(self)  # The server's cursor has gone with the borrow.
        else:
            token = closes_cursor.set(True)
            try:
                super().close()
            finally:
                closes_cursor.reset(token)

    def __del__(self, *_: Any) -> None:
        """The return closes it, so leaving it open is no leak to warn of."""
