# Generated from _async/cursor.py by `make sync`. Edit that file, not this one.
"""psycopg's cursors, of whichever class, made to obey the borrow that they came from."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Self

import psycopg
from psycopg import pq
from psycopg._queries import PostgresClientQuery, PostgresQuery
from psycopg.abc import Buffer, Params, PQGen, Query
from psycopg.adapt import Transformer
from psycopg.client_cursor import ClientCursorMixin
from psycopg.pq.abc import PGconn, PGresult

from .._query import Kind, Statement, check_sent

if TYPE_CHECKING:
    from .runner import Runner


def make_cursor(conn: "Runner", name: str, binary: bool, options: dict[str, Any]) -> Any:
    theirs: type = conn.server_cursor_factory if name else conn.cursor_factory
    if name:
        cursor = _combine(theirs, NamedCursor)(conn, name, **options)
    else:
        cursor = _combine(theirs, PlainCursor)(conn, **options)
    if binary:
        cursor.format = pq.Format.BINARY
    return cursor


@lru_cache(maxsize=64)
def _combine(theirs: type, ours: type) -> Any:
    """Their overrides come first, and ours just before psycopg's own."""
    if not issubclass(theirs, psycopg.Cursor):
        raise TypeError(f"this pool's cursor class must be a kind of psycopg.Cursor: {theirs}")
    if issubclass(ours, theirs):
        return ours
    return theirs if issubclass(theirs, ours) else type(theirs.__name__, (theirs, ours), {})


def _values(converted: PostgresQuery) -> Sequence[Buffer | None] | None:
    """With client-side binding they are already in the text."""
    return None if isinstance(converted, PostgresClientQuery) else converted.params


class _Borrowed(psycopg.Cursor[Any]):
    _conn: "Runner"

    @property
    def _pgconn(self) -> PGconn:
        return self._conn.pgconn  # A handle can move to another connection.

    @_pgconn.setter
    def _pgconn(self, pgconn: PGconn) -> None:
        pass

    def _check_result_for_fetch(self) -> PGresult:
        self._conn._check_live()
        return super()._check_result_for_fetch()

    def _inspect(self, query: Query, params: Params | None) -> tuple[PostgresQuery, Statement]:
        converted = super()._convert_query(query, params)
        statement = self._conn._dialect.analyse_sent(converted.query)
        if statement.cypher:
            check_sent(statement, _values(converted), converted.types)
        return converted, statement

    def _convert_query(self, query: Query, params: Params | None = None) -> PostgresQuery:
        """Where psycopg sends the statement itself, this is our one look at it."""
        converted, statement = self._inspect(query, params)
        conn = self._conn
        conn._see(statement, _values(converted))
        if statement.cypher or statement.sets:
            return _Guarded(converted, statement, conn)  # type: ignore[return-value]
        return converted


class _Guarded:
    """executemany() converts once and then only dumps, so each dump must be looked at."""

    def __init__(self, converted: PostgresQuery, statement: Statement, conn: "Runner") -> None:
        self._converted, self._conn = converted, conn
        self._guard(statement)

    def _guard(self, statement: Statement) -> None:
        self.query = statement.text

    def dump(self, params: Params | None) -> None:
        self._converted.dump(params)
        statement = self._conn._dialect.analyse_sent(self._converted.query)
        check_sent(statement, _values(self._converted), self._converted.types)
        self._conn._see(statement, _values(self._converted))
        self._guard(statement)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._converted, name)


class PlainCursor(_Borrowed):
    def execute(
        self,
        query: Any,
        params: Params | None = None,
        *,
        prepare: bool | None = None,
        binary: bool | None = None,
    ) -> Self:
        if self._conn._pipeline or not self._execute_alone(query, params, prepare, binary):
            super().execute(query, params, prepare=prepare, binary=binary)
        return self

    def _execute_alone(
        self, query: Any, params: Params | None, prepare: bool | None, binary: bool | None
    ) -> bool:
        """Run a single statement as `execute_query()` does. Scripts are left to psycopg."""
        conn = self._conn
        if self._closed:
            raise psycopg.InterfaceError("the cursor is closed")
        link = conn._enter_turn()
        try:
            self._reset()
            if self._last_query is not query or conn._detached:
                self._last_query, self._tx = None, Transformer(self)
            converted, statement = self._inspect(query, params)
            if statement.kind is Kind.SCRIPT:
                return False
            threshold = conn.prepare_threshold
            if prepare is False or isinstance(self, ClientCursorMixin):
                threshold = None
            elif prepare and threshold is not None:
                threshold = 0
            self._query = converted
            arguments = (_values(converted), converted.types, converted.formats)
            result_format = self.format if binary is None else pq.Format(binary)
            result = conn._run(link, statement, arguments, threshold, result_format)
            if conn._link is not link:
                self._tx = Transformer(self)
            self._set_results([result])
            self._last_query = query
            return True
        finally:
            conn._leave_turn()

    def stream(self, *args: Any, **kwargs: Any) -> Iterator[Any]:
        conn = self._conn
        with conn._pinned():
            rows: Any = super().stream(*args, **kwargs)
            try:
                for row in rows:
                    yield row
                    conn._check_live()
            except GeneratorExit:
                if conn._effects.writes and not conn.closed:
                    self._read_to_end(rows)
                raise
            finally:
                rows.close()

    def _stream_send_gen(self, *args: Any, **kwargs: Any) -> PQGen[None]:
        # In autocommit psycopg would not notice a commit that fails after the last row.
        self._conn._wraps_next = True
        return super()._stream_send_gen(*args, **kwargs)

    def _read_to_end(self, rows: Iterator[Any]) -> None:
        """psycopg would cancel the statement, and its write would be lost with no error."""
        try:
            for _ in rows:
                pass
        except psycopg.Error as error:
            self._conn._unreported = error  # A generator's finalizer has nobody to raise to.


class NamedCursor(psycopg.ServerCursor[Any], _Borrowed):
    _conn: "Runner"

    def execute(self, *args: Any, **kwargs: Any) -> Self:
        conn = self._conn
        if conn._detached and not conn._num_transactions:
            raise psycopg.ProgrammingError(
                "a named cursor needs its connection to stay: open it in `conn.transaction()`"
            )
        with conn._pinned():
            return super().execute(*args, **kwargs)

    def __next__(self) -> Any:
        self._conn._check_live()
        return super().__next__()

    def close(self) -> None:
        if self._conn.closed or self._conn._link is None:
            self._close()  # The server's cursor has gone with the borrow.
        else:
            super().close()

    def __del__(self, *_: Any) -> None:
        pass  # The return closes it, so leaving it open is no leak to warn of.
