# Generated from _async/handle/transaction.py by `make sync`. Edit that file, not this one.
"""`conn.transaction()`: its BEGIN and SAVEPOINT travel with the block's first statement."""

from collections.abc import Callable
from functools import partial
from types import TracebackType
from typing import TYPE_CHECKING, Self

import psycopg
from psycopg import sql

from ..._runtime import threads as runtime
from ..._session.running import roll_back_to
from ..._session.transaction import ABORTED, IDLE
from ...errors import TransactionAborted
from ..backend import Backend
from ..borrowing import commits, statements

if TYPE_CHECKING:
    from .connection import Connection


class Transaction(psycopg.Transaction):
    def __init__(
        self, conn: "Connection", savepoint_name: str | None, force_rollback: bool
    ) -> None:
        super().__init__(conn, savepoint_name, force_rollback)
        self._borrow = conn.borrow
        self._name = savepoint_name or ""

    @property
    def savepoint_name(self) -> str | None:
        return self._name

    def __enter__(self) -> Self:
        borrow = self._borrow
        if self.status is not self.Status.NOT_STARTED:
            raise TypeError("transaction blocks can be used only once")
        if follower := borrow.follower:
            borrow.wait_for_others()
            follower.flush()
        backend = borrow.enter_turn()
        try:
            commits.finish_other_work(borrow, backend)
            if borrow.status == ABORTED:
                raise psycopg.errors.InFailedSqlTransaction(
                    "an earlier error aborted this transaction: roll it back first"
                )
            self._open()
            if borrow.client.is_custom and borrow.status == IDLE:
                self._begin_now(backend)
        finally:
            borrow.leave_turn()
        if follower:
            self._leave_if_fails(partial(follower.began, self))
        return self

    def _open(self) -> None:
        borrow, transaction = self._borrow, self._borrow.transaction
        self._depth = transaction.depth
        may_commit = transaction.autocommit or not borrow.managed
        self._is_outermost = may_commit and borrow.status == IDLE and not self._depth
        if not (self._name or self._is_outermost):
            self._name = f"_agp_{self._depth + 1}"
        self._savepoint = sql.Identifier(self._name).as_bytes() if self._name else b""
        self._set_savepoint = b"SAVEPOINT " + self._savepoint
        if self._savepoint:
            transaction.pending += (self._set_savepoint,)
        borrow.pin()
        transaction.depth += 1
        self._blocks = borrow.turns.open_block()
        self.status = self.Status.ACTIVE

    def _begin_now(self, backend: Backend) -> None:
        """A user's connection class may ask libpq itself whether a transaction is open."""
        try:
            statements.send_opening(self._borrow, backend)
        except BaseException:
            self._give_up()
            raise

    def __exit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool:
        if not (follower := self._borrow.follower):
            return self._leave(error)
        if not (error or self.force_rollback):
            self._leave_if_fails(follower.flush)
        try:
            return self._leave(error)
        finally:
            kept = self.status is self.Status.COMMITTED
            follower.ended(self, kept)
            if kept and self._is_outermost:
                follower.ended(None, kept)

    def _leave_if_fails(self, step: Callable[[], runtime.Outcome[None]]) -> None:
        try:
            step()
        except BaseException as error:
            self.__exit__(type(error), error, None)
            raise

    def _leave(self, error: BaseException | None) -> bool:
        borrow = self._borrow
        self.status = self.Status.FAILED
        if error and borrow.has_ended:
            return False
        commit = not (error or self.force_rollback)
        try:
            borrow.take_turn()
        except BaseException as failure:
            self._give_up()
            if error and isinstance(failure, psycopg.Error):
                return False
            raise
        try:
            self._end(commit)
        finally:
            self._close()
            borrow.leave_turn()
        if commit:
            self.status = self.Status.COMMITTED
        elif isinstance(error, psycopg.Rollback) or self.force_rollback:
            self.status = self.Status.ROLLED_BACK_EXPLICITLY
        else:
            self.status = self.Status.ROLLED_BACK_WITH_ERROR
        return isinstance(error, psycopg.Rollback) and error.transaction in (None, self)

    def _end(self, commit: bool) -> None:
        borrow = self._borrow
        borrow.check_live()
        if (backend := borrow.backend) is None:
            return
        if borrow.transaction.depth != self._depth + 1:
            backend.interrupt()
            raise psycopg.transaction.OutOfOrderTransactionNesting(
                "transaction() blocks ended out of order, so nothing of them was committed"
            )
        try:
            commits.finish_other_work(borrow, backend)
        except psycopg.Error:
            self._roll_back(backend)
            if commit:
                raise
            return
        if self._is_outermost:
            commits.end_in_turn(borrow, backend, commit)
        else:
            self._end_savepoint(backend, commit)

    def _end_savepoint(self, backend: Backend, commit: bool) -> None:
        borrow = self._borrow
        if commit and borrow.status == ABORTED:
            self._roll_back(backend)
            raise TransactionAborted
        if not commit:
            self._roll_back(backend)
        elif backend.session.broken and borrow.status != IDLE:
            borrow.check_usable()
        elif not borrow.transaction.withdraw(self._set_savepoint) and borrow.status != IDLE:
            borrow.transaction.pending += (b"RELEASE " + self._savepoint,)

    def _roll_back(self, backend: Backend) -> None:
        borrow, transaction = self._borrow, self._borrow.transaction
        if self._is_outermost:
            commits.roll_back(borrow, backend)
        elif not transaction.withdraw(self._set_savepoint) and borrow.status != IDLE:
            pending = transaction.take_opening(borrow.status)
            commits.undo(borrow, backend, roll_back_to(backend.session, self._savepoint, pending))

    def _give_up(self) -> None:
        """The block cannot be ended properly, so nothing of its transaction may be committed."""
        if backend := self._borrow.backend:
            backend.interrupt()
        self._close()

    def _close(self) -> None:
        self._borrow.transaction.depth -= 1
        self._borrow.turns.close_block(self._blocks)
        self._borrow.unpin()
