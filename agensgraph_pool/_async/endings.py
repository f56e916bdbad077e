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
from .handle import AsyncHandle
from .link import AsyncLink


class AsyncEndings(AsyncHandle):
    async def _end_transaction(self, commit: bool) -> None:
        unreported, self._unreported = self._unreported, None
        if unreported and commit:
            await self._end_transaction(commit=False)
            raise unreported
        if not self._turns.try_acquire():
            await self._wait_for_turn()
        elif self._scope and self._scope.excludes_caller():
            self._turns.release()
            await self._wait_for_turn()
        try:
            self._check_live()
            if link := self._link:
                await self._end_in_turn(link, commit)
        finally:
            self._leave_turn()

    async def _end_in_turn(self, link: AsyncLink, commit: bool) -> None:
        if self._pipeline or self._stream_transaction:
            try:
                await self._before_other_work(link)
            except psycopg.Error:
                if commit:
                    raise
        await (self._commit(link) if commit else self._roll_back(link))

    async def _before_other_work(self, link: AsyncLink) -> None:
        """Finish what is under way in a pipeline, and the transaction that only a stream needs."""
        if self._pipeline:
            await self.wait(self._pipeline._sync_gen())
        if self._stream_transaction:
            await self._end_stream_transaction(link)

    async def _end_stream_transaction(self, link: AsyncLink) -> None:
        self._stream_transaction = False
        await (self._roll_back(link) if link.status == ABORTED else self._commit(link))

    async def _commit(self, link: AsyncLink, text: bytes | None = None) -> None:
        self._deferred = ()
        if link.status == IDLE:
            return
        if self._detached and self.changed_settings and link.status != ABORTED:
            await carrying.remember(self, link)
        wrote, self._wrote = self._wrote, False
        if link.status == ABORTED:
            await self._roll_back(link)
            raise TransactionAborted
        if link.broken:
            link.status = IDLE
            cause = "a statement was interrupted" if link.interrupted else "the connection was lost"
            raise psycopg.OperationalError(f"nothing was committed: {cause} first")
        if self._deadline.expired:
            await self._roll_back(link)
            raise DeadlineExceeded("nothing was committed: the deadline had passed")
        if link.watcher.readable():
            await self._exchange(link, link.ask(b""))  # A loss found now is no unknown outcome.
        await self._exchange(link, link.end(True, text), commits=wrote)
        if wrote:
            self._note_commit()

    async def _after_statement(self, link: AsyncLink) -> None:
        """A detached handle is about to give up the link."""
        if self.changed_settings and link.status == IDLE:
            await carrying.remember(self, link)

    async def _roll_back(self, link: AsyncLink, text: bytes | None = None) -> None:
        self._deferred, self._wrote = (), False
        if link.status != IDLE:
            await self._undo(link, link.end(False, text))
        if link.broken:
            link.status = IDLE

    async def _undo(self, link: AsyncLink, steps: PQGen[object]) -> None:
        """Rolling back never fails: where the server will not say so, closing does it."""
        if link.broken:
            return
        try:
            await link.drive(steps, self._wind_up_by())
        except (Expired, psycopg.Error):
            link.failed = True
            link.slot.watcher.hang_up()
