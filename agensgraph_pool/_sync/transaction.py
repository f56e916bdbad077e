# Generated from _async/transaction.py by `make sync`. Edit that file, not this one.
"""`conn.transaction()`: its BEGIN and SAVEPOINT travel with the block's first statement."""

from types import TracebackType
from typing import Self

import psycopg
from psycopg import sql

from .._protocol.session import ABORTED, IDLE
from ..errors import TransactionAborted
from .link import Link
from .runner import Runner


class Transaction(psycopg.Transaction):
    _conn: Runner

    def __enter__(self) -> Self:
        conn = self._conn
        self._check_enter()
        link = conn._enter_turn()
        try:
            conn._before_other_work(link)
            if link.status == ABORTED:
                raise psycopg.errors.InFailedSqlTransaction(
                    "an earlier error aborted this transaction: roll it back first"
                )
            self._open(link)
        finally:
            conn._leave_turn()
        return self

    def _open(self, link: Link) -> None:
        conn = self._conn
        self._stack_index = conn._num_transactions
        self._outer_transaction = conn._autocommit and link.status == IDLE and not self._stack_index
        self._savepoint = b""
        if self._savepoint_name:
            self._savepoint = sql.Identifier(self._savepoint_name).as_bytes(conn)
        elif not self._outer_transaction:
            self._savepoint_name = f"_agp_{self._stack_index + 1}"
            self._savepoint = self._savepoint_name.encode()
        self._set_savepoint = b"SAVEPOINT " + self._savepoint
        if self._savepoint:
            conn._deferred = (*conn._deferred, self._set_savepoint)
        self._scopes = conn._open_scope()
        conn._num_transactions += 1
        conn._pins += 1
        self.status = self.Status.ACTIVE

    def __exit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool:
        conn = self._conn
        self.status = self.Status.FAILED
        if conn._released and error:
            return False
        commit = not (error or self.force_rollback)
        try:
            conn._take_turn()
        except BaseException as failure:
            self._give_up()
            if error and isinstance(failure, psycopg.Error):
                return False
            raise
        try:
            self._end(commit)
        finally:
            self._close()
            conn._leave_turn()
        asked = isinstance(error, psycopg.Rollback)
        if commit:
            self.status = self.Status.COMMITTED
        elif asked or self.force_rollback:
            self.status = self.Status.ROLLED_BACK_EXPLICITLY
        else:
            self.status = self.Status.ROLLED_BACK_WITH_ERROR
        return isinstance(error, psycopg.Rollback) and error.transaction in (None, self)

    def _end(self, commit: bool) -> None:
        conn = self._conn
        conn._check_live()
        link = conn._link
        if link is None:
            return
        if conn._num_transactions != self._stack_index + 1:
            link.interrupt()
            raise psycopg.transaction.OutOfOrderTransactionNesting(
                "transaction() blocks ended out of order, so nothing of them was committed"
            )
        if self._outer_transaction:
            conn._end_in_turn(link, commit)
        else:
            self._end_savepoint(link, commit)

    def _end_savepoint(self, link: Link, commit: bool) -> None:
        conn = self._conn
        try:
            conn._before_other_work(link)
        except psycopg.Error:
            self._roll_back(link)
            if commit:
                raise
            return
        if commit and link.status == ABORTED:
            self._roll_back(link)
            raise TransactionAborted
        if not commit:
            self._roll_back(link)
        elif link.broken and link.status != IDLE:
            conn._check_connection_ok()
        elif not self._withdraw() and link.status != IDLE:
            conn._deferred = (*conn._deferred, b"RELEASE " + self._savepoint)

    def _roll_back(self, link: Link) -> None:
        if not self._withdraw() and link.status != IDLE:
            self._conn._deferred = ()
            self._conn._undo(link, link.roll_back_to(self._savepoint))

    def _withdraw(self) -> bool:
        """Take the savepoint back if no statement has carried it to the server."""
        deferred = self._conn._deferred
        if unsent := bool(deferred) and deferred[-1] is self._set_savepoint:
            self._conn._deferred = deferred[:-1]
        return unsent

    def _give_up(self) -> None:
        """The block cannot be ended properly, so nothing of its transaction may be committed."""
        if link := self._conn._link:
            link.interrupt()
        self._close()

    def _close(self) -> None:
        conn = self._conn
        conn._num_transactions -= 1
        conn._pins -= 1
        conn._close_scope(self._scopes)
