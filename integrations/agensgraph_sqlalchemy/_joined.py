"""A SQLAlchemy connection on a borrow that someone else made, and will end."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, cast

import psycopg
from psycopg.pq import TransactionStatus
from psycopg.rows import tuple_row
from sqlalchemy import URL, Connection, Engine, NullPool, event, exc
from sqlalchemy.dialects.postgresql.psycopg import PGDialectAsync_psycopg
from sqlalchemy.engine import ExceptionContext

from agensgraph_pool.request import AnyConnection

from ._dialect import BORROW_OPTIONS, Dialect, wrapping_errors
from .sqlalchemy_internals import StartsSilently, as_dbapi

_ABORT = "DO $$ BEGIN RAISE 'a flush failed part-way'; END $$"


class _TupleRows:
    """The borrow as SQLAlchemy's cursors need it, whatever rows its owner prefers."""

    def __init__(self, conn: AnyConnection) -> None:
        self._conn = conn

    def cursor(self, *args: Any, **options: Any) -> Any:
        return self._conn.cursor(*args, row_factory=tuple_row, **options)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._conn, name)


class Joined:
    """Stands where SQLAlchemy expects a connection of its own pool."""

    is_valid = True
    _keeps_work = False
    _began = False
    """Whether the session has taken the borrow out of autocommit, for a transaction of its own."""
    _is_first = False
    """Whether the running statement is the first of that transaction."""
    is_asking = False
    """Whether the session itself is asking the borrow to begin or end something."""
    is_ending_read = False

    def __init__(self, conn: AnyConnection, dialect: Dialect) -> None:
        self.driver_connection = conn
        self.info: dict[Any, Any] = {}
        self.exits: dict[str, Callable[..., object]] = {}
        """By each open savepoint's name, what leaves its `transaction()` block."""
        self._finish = dialect.finish
        self.dbapi_connection = as_dbapi(dialect, _TupleRows(conn))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.dbapi_connection, name)

    # In autocommit, as on a detached connection, the session needs a transaction of its own.

    def begin_statement(self) -> None:
        conn, self._is_first = self.driver_connection, False
        if conn.autocommit:
            self._began = False
            with suppress(psycopg.ProgrammingError):  # It is in a transaction() block.
                self._finish(conn.set_autocommit(False))
                self._began = self._is_first = True

    def end_statement(self) -> None:
        """A session that has only read holds no connection, unless it wants one snapshot."""
        conn = self.driver_connection
        if self._is_first and conn.last_was_read and conn.isolation_level is None:
            self.is_ending_read = True
            try:
                self.end_own(commit=True)
            finally:
                self.is_ending_read = False

    def _ask(self, method: Callable[..., Any], *args: Any) -> None:
        self.is_asking = True
        try:
            with wrapping_errors():
                self._finish(method(*args))
        finally:
            self.is_asking = False

    def end_own(self, *, commit: bool) -> None:
        conn, began, self._began = self.driver_connection, self._began, False
        if began and not (conn.closed and not commit) and not conn.autocommit:
            try:
                self._ask(conn.commit if commit else conn.rollback)
            finally:
                with suppress(psycopg.Error):
                    self._finish(conn.set_autocommit(True))

    def commit(self) -> None:
        self.end_own(commit=True)
        if not self.driver_connection.autocommit or not self.driver_connection.idle:
            self._ask(self.driver_connection.commit)

    def rollback(self) -> None:
        """SQLAlchemy's own rollback, after a failed flush.

        A real one would also undo the borrower's earlier writes, and let the commit that follows
        succeed. So the transaction is left aborted, as any failed statement leaves it.
        """
        conn = self.driver_connection
        if self._keeps_work or conn.closed:
            return
        if conn.info.transaction_status == TransactionStatus.INTRANS:
            with suppress(psycopg.Error):
                self._finish(conn.execute(_ABORT))

    @contextmanager
    def keeping_work(self) -> Iterator[None]:
        """Inside this, SQLAlchemy's rollback and savepoints leave the transaction as it is."""
        self._keeps_work = True
        try:
            yield
        finally:
            self._keeps_work = False

    def roll_back_borrow(self) -> None:
        self._ask(self.driver_connection.rollback)
        self.end_own(commit=False)

    # A savepoint is the borrow's transaction() block, which also works once it is detached.

    def enter_block(self, name: str) -> None:
        if self._keeps_work:
            return  # This savepoint stands for a block that the borrower has begun.
        block = self.driver_connection.transaction()
        is_async = isinstance(block, psycopg.AsyncTransaction)
        self._ask(getattr(block, "__aenter__" if is_async else "__enter__"))
        self.exits[name] = getattr(block, "__aexit__" if is_async else "__exit__")

    def leave_block(self, name: str, *, keep: bool) -> None:
        if leave := self.exits.pop(name, None):
            error = None if keep else psycopg.Rollback()
            self._ask(leave, error and type(error), error, None)
        elif not keep:
            self.rollback()


def _joined(connection: Connection) -> Joined:
    return cast(Joined, connection.connection)


class JoinedDialect(Dialect, StartsSilently):
    supports_statement_cache = True

    def before_statement(self, connection: Connection, options: Mapping[str, Any]) -> None:
        _joined(connection).begin_statement()

    def do_execute(self, cursor: Any, statement: str, parameters: Any, context: Any = None) -> None:
        super().do_execute(cursor, statement, parameters, context)
        if context and not context.execution_options.get("stream_results"):
            _joined(context.root_connection).end_statement()

    def do_savepoint(self, connection: Connection, name: str) -> None:
        _joined(connection).enter_block(name)

    def do_release_savepoint(self, connection: Connection, name: str) -> None:
        _joined(connection).leave_block(name, keep=True)

    def do_rollback_to_savepoint(self, connection: Connection, name: str) -> None:
        _joined(connection).leave_block(name, keep=False)

    def set_connection_execution_options(
        self, connection: Connection, opts: Mapping[str, Any]
    ) -> None:
        if refused := sorted(opts.keys() & {*BORROW_OPTIONS, *self.connection_characteristics}):
            raise exc.ArgumentError(
                f"a session_on() session shares its borrow, so set {', '.join(refused)} on that"
            )


class AsyncJoinedDialect(JoinedDialect, PGDialectAsync_psycopg):
    supports_statement_cache = True


@cache
def joined_engine(is_async: bool) -> Engine:
    """An engine that never connects, and holds the dialect and the compiled statements."""
    kind = AsyncJoinedDialect if is_async else JoinedDialect
    dialect, url = kind(dbapi=kind.import_dbapi()), URL.create("postgresql")  # type: ignore[no-untyped-call]
    engine = Engine(NullPool(dialect.connect, dialect=dialect), dialect, url, hide_parameters=True)
    event.listen(engine, "handle_error", _never_reconnect)
    return engine


def _never_reconnect(context: ExceptionContext) -> None:
    context.is_disconnect = False
