# Generated from _async/endings.py by `make sync`. Edit that file, not this one.
"""Ending a transaction. A commit that returns has committed, and a rollback cannot fail."""

import psycopg
from psycopg.abc import PQGen

from .._protocol.session import ABORTED, IDLE
from .._runtime import Expired
from ..errors import (
    DeadlineExceeded,
    TransactionAborted,
)
from . import carrying
from .handle import Handle
from .link import Link


class Endings(Handle):
    def _end_transaction(self, commit: bool) -> None:
        unreported, self._unreported = self._unreported, None
        if unreported and commit:
            self._end_transaction(commit=False)
            raise unreported
        if not self._turns.try_acquire():
            self._wait_for_turn()
        elif self._scope and self._scope.excludes_caller():
            self._turns.release()
            self._wait_for_turn()
        try:
            self._check_live()
            if link := self._link:
                self._end_in_turn(link, commit)
        finally:
            self._leave_turn()

    def _end_in_turn(self, link: Link, commit: bool) -> None:
        if self._pipeline or self._stream_transaction:
            try:
                self._before_other_work(link)
            except psycopg.Error:
                if commit:
                    raise
        (self._commit(link) if commit else self._roll_back(link))

    def _before_other_work(self, link: Link) -> None:
        """Finish what is under way in a pipeline, and the transaction that only a stream needs."""
        if self._pipeline:
            self.wait(self._pipeline._sync_gen())
        if self._stream_transaction:
            self._end_stream_transaction(link)

    def _end_stream_transaction(self, link: Link) -> None:
        self._stream_transaction = False
        (self._roll_back(link) if link.status == ABORTED else self._commit(link))

    def _commit(self, link: Link, text: bytes | None = None) -> None:
        self._deferred = ()
        if link.status == IDLE:
            return
        if self._detached and self.changed_settings and link.status != ABORTED:
            carrying.remember(self, link)
        wrote, self._wrote = self._wrote, False
        if link.status == ABORTED:
            self._roll_back(link)
            raise TransactionAborted
        if link.broken:
            link.status = IDLE
            cause = "a statement was interrupted" if link.interrupted else "the connection was lost"
            raise psycopg.OperationalError(f"nothing was committed: {cause} first")
        if self._deadline.expired:
            self._roll_back(link)
            raise DeadlineExceeded("nothing was committed: the deadline had passed")
        if link.watcher.readable():
            self._exchange(link, link.ask(b""))  # A loss found now is no unknown outcome.
        self._exchange(link, link.end(True, text), commits=wrote)
        if wrote:
            self._note_commit()

    def _after_statement(self, link: Link) -> None:
        """A detached handle is about to give up the link."""
        if self.changed_settings and link.status == IDLE:
            carrying.remember(self, link)

    def _roll_back(self, link: Link, text: bytes | None = None) -> None:
        self._deferred, self._wrote = (), False
        if link.status != IDLE:
            self._undo(link, link.end(False, text))
        if link.broken:
            link.status = IDLE

    def _undo(self, link: Link, steps: PQGen[object]) -> None:
        """Rolling back never fails: where the server will not say so, closing does it."""
        if link.broken:
            return
        try:
            link.drive(steps, self._wind_up_by())
        except (Expired, psycopg.Error):
            link.failed = True
            link.slot.watcher.hang_up()
