# Generated from _async/connection.py by `make sync`. Edit that file, not this one.
"""What a borrower can do with a handle."""

from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import psycopg
from psycopg import sql
from psycopg.abc import Params, PQGen

from .._protocol.session import IDLE
from .._query import Kind, Statement, bind
from .._values import Result, check_graph_name, load
from ..errors import CommitUnknown, GraphNotFound, TransactionAborted
from . import carrying
from .cursor import make_cursor
from .runner import CHANGED_ENCODING, Runner
from .stream import open_stream
from .transaction import Transaction

_SCRIPT = Kind.SCRIPT
_UNFINISHED = (
    "notifies(), or a cursor's stream() or copy(), was left unfinished. Finish or close it inside "
    "the block"
)
_GRAPH_EXISTS = Statement(
    b"SELECT FROM pg_catalog.ag_graph WHERE graphname = $1", Kind.QUERY, reads_only=True
)


def _as_text(query: str | sql.Composable) -> str:
    return query.as_string() if isinstance(query, sql.Composable) else query


class Connection(Runner):
    """A borrowed connection: psycopg's, with Cypher. It is dead for good once returned."""

    _listening = 0

    def execute_query(self, query: str | sql.Composable, params: Params | None = None) -> Result:
        """Run Cypher, or SQL, and give all its rows."""
        if type(query) is not str:
            query = _as_text(query)
        statement = self._dialect.analyse(query, params is not None)
        if statement.specialise:
            statement = statement.specialise(params)
        if statement.kind is _SCRIPT:
            return self._execute_script(query, params)
        link = self._enter_turn()
        try:
            if link.state.reports_stale and not link.speaks_utf8():
                raise psycopg.NotSupportedError("execute_query() needs client_encoding to be UTF8")
            arguments = bind(statement, params, self)
            result = self._run(link, statement, arguments, self.prepare_threshold)
            if not (self._link or link).speaks_utf8() and result.ntuples:
                raise psycopg.NotSupportedError(CHANGED_ENCODING)
            return load(result, self)
        finally:
            self._leave_turn()

    def _execute_script(self, query: str, params: Params | None) -> Result:
        if params:
            raise psycopg.ProgrammingError(
                "parameters need a single statement: send each with its own execute_query()"
            )
        with self._pinned():
            cursor = self.execute(query.encode(), params)
            cursor.set_result(-1)
            assert cursor.pgresult
            return load(cursor.pgresult, self)

    def stream(
        self, query: str | sql.Composable, params: Params | None = None, *, size: int = 1000
    ) -> Generator[tuple[Any, ...]]:
        """Yield the rows of `execute_query()`, holding only `size` of them at a time."""
        self._check_live()
        return open_stream(self, _as_text(query), params, size)

    def graph(self, name: str | None) -> None:
        """Use another graph, or the pool's own, for the rest of this borrow, rollbacks or not."""
        self._check_live()
        if name is not None:
            self._require_graph(check_graph_name(name))
        self._graph = name
        if self._link:
            self._link.state.graph = None  # The borrower may have set another by hand.

    def _require_graph(self, name: str) -> None:
        link = self._enter_turn()
        chosen = self._graph
        if link.status == IDLE:
            self._graph = None  # The borrow's present graph need not exist.
        try:
            arguments = ([name.encode()], (0,), None)
            if not (
                link.has_graphs
                and (self._run(link, _GRAPH_EXISTS, arguments, 0, opens=False)).ntuples
            ):
                raise GraphNotFound.named(name, on_agensgraph=link.has_graphs)
        finally:
            self._graph = chosen
            self._leave_turn()

    if not TYPE_CHECKING:  # Type checkers keep psycopg's overloads.

        def cursor(self, name="", *, binary=False, **options):
            self._check_live()
            return make_cursor(self, name, binary, options)

    def transaction(  # type: ignore[override]
        self, savepoint_name: str | None = None, force_rollback: bool = False
    ) -> Transaction:
        """A transaction, or a savepoint if the borrow is one already."""
        self._check_live()
        return Transaction(self, savepoint_name, force_rollback)

    @contextmanager
    def pipeline(self) -> Iterator[psycopg.Pipeline]:
        with self._pinned():
            scopes = self._open_scope()
            if not self._pipeline:
                self._pipeline_wrote = self._pipeline_lost_write = False
            try:
                with super().pipeline() as pipeline:
                    yield pipeline
            finally:
                self._close_scope(scopes)
            if self._pipeline_lost_write and not self._pipeline:
                raise TransactionAborted(
                    "an error in this pipeline was swallowed, and it also undid the statements "
                    "since the sync before it. Call sync() after a write that must stand alone"
                )

    def notifies(
        self, *, timeout: float | None = None, stop_after: int | None = None
    ) -> Generator[psycopg.Notify]:
        notifications = super().notifies(timeout=timeout, stop_after=stop_after)
        self._listening += 1
        try:
            for notification in notifications:
                yield notification
                self._check_live()
        finally:
            self._listening -= 1
            notifications.close()

    def commit(self) -> None:
        self._check_may_end("commit")
        self._end_transaction(commit=True)

    def rollback(self) -> None:
        self._check_may_end("rollback")
        self._end_transaction(commit=False)

    def _check_may_end(self, action: str) -> None:
        self._check_live()
        if self._tpc:
            raise psycopg.ProgrammingError(
                f"{action}() cannot end a two-phase transaction: use tpc_commit()"
            )
        if self._num_transactions and not (self._scope and self._scope.excludes_caller()):
            raise psycopg.ProgrammingError(
                f"{action}() is not allowed inside a transaction() block, which ends by itself: "
                "leave the block, or raise psycopg.Rollback"
            )

    @property
    def shares_server(self) -> bool:
        """Whether a pooler may run each transaction on another server connection."""
        return self._link is not None and self._link.state.shared

    @property
    def idle(self) -> bool:
        """Whether no transaction is open and no statement is running."""
        return self._status == IDLE and not self._turns.locked()

    def detach(self, *, commit: bool = True) -> None:
        """End the transaction and give the connection back, but stay usable.

        From here on each statement, stream or `transaction()` is a borrow of its own, with the
        settings and the role that the borrower has set.
        """
        self._check_may_end("detach")
        if self._recording is not None:
            raise psycopg.ProgrammingError("a hook cannot detach() the connection it is setting up")
        try:
            if self.changed_settings:
                self._remember_settings()
            self._end_transaction(commit)
        finally:
            self._detached = self._autocommit = True
            self._pins += 1
            self._unpin()

    def _remember_settings(self) -> None:
        try:
            self._take_turn()
        except BaseException:
            self._carried = None
            raise
        try:
            if self._link:
                carrying.remember(self, self._link)
        finally:
            self._leave_turn()

    def _finish(self) -> None:
        """Commit at the end of a borrow's block."""
        link = self._link
        if self._unreported:
            return self._end_transaction(commit=True)
        if link is None or (link.status == IDLE and not (self._turns.locked() or self._tpc)):
            return self._check_live()
        if self._turns.locked() and (self._listening or not link.busy):
            return self._refuse_unfinished(link.status != IDLE and not self._lone_transaction)
        link.dead_cursors += self._streams
        self._check_may_end("commit")
        return self._end_transaction(commit=True)

    def _refuse_unfinished(self, in_transaction: bool) -> None:
        if in_transaction:
            raise TransactionAborted(f"nothing was committed: {_UNFINISHED}")
        if self._effects.writes:
            self._note_commit()
            raise CommitUnknown(f"the last statement may not be stored: {_UNFINISHED}")

    def register_vectors(self) -> None:
        """Adapt the types of the pgvector extension. Call it from `configure=`."""
        try:
            from pgvector.psycopg import register_vector
        except ImportError as error:
            raise ImportError("vectors need an extra: install agensgraph-pool[vector]") from error
        register_vector(self)

    def close(self) -> None:
        """Close the connection, so that it is not lent again. With `close_returns`, return it."""
        if self.closed:
            return
        if self._owner.close_returns:
            self._owner.putconn(self)
            return
        self._closed = True
        if link := self._link:
            link.failed = True
            link.slot.shut(cancel=self._turns.locked())

    def cancel(self) -> None:
        """Stop the running statement. It fails with QueryCanceled, and the connection is kept."""
        with self._cancelling():
            super().cancel()

    def cancel_safe(self, *, timeout: float = 30.0) -> None:
        with self._cancelling():
            super().cancel_safe(timeout=timeout)

    @contextmanager
    def _cancelling(self) -> Iterator[None]:
        link = self._link
        self._check_live()
        if link:
            link.cancels += 1
        try:
            yield
        finally:
            if link:
                link.cancels -= 1
                link.suspect = True

    def _should_cancel(self) -> bool:
        return self._link is not None and self._turns.locked() and super()._should_cancel()

    def fileno(self) -> int:
        self._check_live()
        return super().fileno()

    # These change only the handle, so they need no turn on the connection.

    def set_autocommit(self, value: bool) -> None:
        self._change(self._set_autocommit_gen(value))

    def set_isolation_level(self, value: psycopg.IsolationLevel | None) -> None:
        self._change(self._set_isolation_level_gen(value))

    def set_read_only(self, value: bool | None) -> None:
        self._change(self._set_read_only_gen(value))

    def set_deferrable(self, value: bool | None) -> None:
        self._change(self._set_deferrable_gen(value))

    def _change(self, steps: PQGen[None]) -> None:
        next(steps, None)

    def _check_intrans_gen(self, attribute: str) -> PQGen[None]:
        self._check_live()
        if self._num_transactions or (self._status != IDLE and not self._stream_transaction):
            raise psycopg.ProgrammingError(
                f"can't change {attribute!r} in a transaction: commit or roll back first"
            )
        yield from ()

    # Handlers are replaced, not appended to, since every handle starts with those of configure=.

    def add_notice_handler(self, callback: Callable[[psycopg.errors.Diagnostic], None]) -> None:
        self._notice_handlers = [*self._notice_handlers, callback]

    def remove_notice_handler(self, callback: Callable[[psycopg.errors.Diagnostic], None]) -> None:
        self._notice_handlers = [*self._notice_handlers]
        super().remove_notice_handler(callback)

    def add_notify_handler(self, callback: Callable[[psycopg.Notify], None]) -> None:
        self._notify_handlers = [*self._notify_handlers, callback]

    def remove_notify_handler(self, callback: Callable[[psycopg.Notify], None]) -> None:
        self._notify_handlers = [*self._notify_handlers]
        super().remove_notify_handler(callback)
