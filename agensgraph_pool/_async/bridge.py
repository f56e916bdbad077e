"""What psycopg sends by itself (scripts, COPY, executemany, pipelines, named cursors), kept within
the borrow's promises through the hooks that it calls on its connection."""

import re
import sys
from collections import deque
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from time import monotonic
from typing import Any, TypeVar

import psycopg
from psycopg import pq
from psycopg.abc import PQGen
from psycopg.adapt import AdaptersMap
from psycopg.sql import Composable

from .._policy.transactions import COMMIT, NO_STATEMENT, UNSEEN, effects_for
from .._protocol.failures import NeverRan
from .._protocol.session import ABORTED, IDLE
from .._protocol.shims import BorrowInfo, UnnamedStatements
from .._query import Statement
from .._runtime import Expired
from ..errors import CommitUnknown, PoolerLimit, TransactionAborted, UnsafeStatement
from .endings import AsyncEndings
from .link import CLOSED, AsyncLink

T = TypeVar("T")

_ACTIVE = pq.TransactionStatus.ACTIVE
_PIPELINE_ABORTED = pq.PipelineStatus.ABORTED
_PLACEHOLDER = re.compile(rb"%(?:\([^()]*\))?[sbt]")
_ENDS_ELSEWHERE = (
    "behind a pooler in transaction mode, or under rolled_back(), the pool has to end each "
    "transaction itself: use conn.commit() or conn.transaction(), not a COMMIT or ROLLBACK in a "
    "script or a pipeline, nor two-phase commit"
)


class AsyncBridge(AsyncEndings):
    _effects = NO_STATEMENT
    _lone_transaction = False
    """Whether a transaction is open only to carry one statement of psycopg's."""
    _wraps_next = False
    _pipeline_wrote = _pipeline_lost_write = False
    """In autocommit, an error also undoes the statements since the pipeline's last sync."""

    @property
    def adapters(self) -> AdaptersMap:
        if self._adapters is None:
            self._adapters = AdaptersMap(self._base_adapters)
        return self._adapters

    @property
    def _notifies_backlog(self) -> deque[psycopg.Notify] | None:
        backlog: deque[psycopg.Notify] | None = self.__dict__.setdefault("_backlog", deque())
        return backlog

    @_notifies_backlog.setter
    def _notifies_backlog(self, backlog: deque[psycopg.Notify] | None) -> None:
        self.__dict__["_backlog"] = backlog

    @property
    def _prepared(self) -> UnnamedStatements:  # type: ignore[override]
        if "_unnamed" not in self.__dict__:
            self._unnamed = UnnamedStatements()
        return self._unnamed

    @property
    def lock(self) -> "_Turn":  # type: ignore[override]
        return _Turn(self)

    @property
    def info(self) -> psycopg.ConnectionInfo:
        self._check_live()
        return BorrowInfo(self)

    async def _settled(self, link: AsyncLink) -> AsyncLink:
        """psycopg's own machinery needs the last reset's replies read first."""
        while link.wire.unread:
            try:
                await self._exchange(link, link.settle())
            except NeverRan:
                link = await self._replace_link()
        return link

    @asynccontextmanager
    async def _pinned(self) -> AsyncIterator[None]:
        """Keep one link, ready for psycopg, across several turns."""
        async with self.lock:
            self._pins += 1
        try:
            yield
        finally:
            self._unpin()

    def _start_query(self) -> PQGen[None]:
        """psycopg calls this before each statement."""
        link = self._link
        assert link
        self._refuse_unguarded(sys._getframe(1).f_locals)
        opening = self._opening(link)
        wraps, self._wraps_next = self._wraps_next or link.framing.wraps, False
        if not opening and link.status == IDLE and wraps:
            opening, self._lone_transaction = (b"BEGIN",), True
        self._prepared.forget()
        commands = link.preamble(opening, self._graph_for(link), self._deadline.expires_at)
        self._deferred = ()
        link.state.plans_for = None  # Nothing will show whether this statement switches graph.
        for command in commands:
            yield from self._exec_command(command)
        if opening and self._pipeline:
            yield from self._pipeline._sync_gen()
        self._effects = UNSEEN

    def _refuse_unguarded(self, caller: Mapping[str, Any]) -> None:
        """A cursor made by calling its class shows us its query only in its own frame."""
        query = caller.get("query")
        if hasattr(caller.get("self"), "_inspect") or not isinstance(
            query, str | bytes | Composable
        ):
            return
        text = query.as_bytes(self) if isinstance(query, Composable) else query
        text = _PLACEHOLDER.sub(b"$1", text.encode() if isinstance(text, str) else text)
        if (statement := self._dialect.analyse_sent(text)).hazards or statement.rewritten:
            raise UnsafeStatement(
                "a cursor made by calling its class bypasses the guards that this Cypher needs: "
                "make it with conn.cursor(), and choose the class with conn.cursor_factory"
            )

    def _see(self, statement: Statement, values: Any) -> None:
        """A cursor of ours shows what psycopg is about to send."""
        if link := self._link:
            self._effects = NO_STATEMENT
            self._admit(link, statement, values, link.status != IDLE and not self._lone_transaction)
            if (effects := effects_for(statement)).ends:
                self._check_can_end(link, effects.commits and not effects.rolls_back)
            self._pipeline_wrote |= effects.writes
            self._effects = effects._replace(writes=True) if self._pipeline else effects

    def _check_can_end(self, link: AsyncLink, commits: bool) -> None:
        if link.framing.wraps:
            raise PoolerLimit(_ENDS_ELSEWHERE)
        if commits and link.status == ABORTED:
            raise TransactionAborted

    async def tpc_begin(self, xid: psycopg.Xid | str) -> None:
        async with self._pinned():
            assert self._link
            self._check_can_end(self._link, commits=False)
            await super().tpc_begin(xid)

    async def tpc_prepare(self) -> None:
        self._expect_commit()
        await super().tpc_prepare()

    async def tpc_commit(self, xid: psycopg.Xid | str | None = None) -> None:
        self._expect_commit()
        await super().tpc_commit(xid)

    def _expect_commit(self) -> None:
        if self._status == ABORTED:
            raise TransactionAborted
        self._effects = COMMIT

    async def wait(self, gen: PQGen[T], interval: float = 0.1, timeout: float | None = None) -> T:
        """Run one of psycopg's exchanges under the deadline."""
        link = self._link  # Read first, since another thread may end the borrow at any moment.
        self._check_connection_ok()
        assert link
        expires_at = self._deadline.expires_at
        gives_up_at = expires_at if timeout is None else monotonic() + max(timeout, 0.001)
        commits = self._effects.commits or (self._effects.writes and link.status == IDLE)
        link.busy = True
        try:
            return await link.watcher.drive(gen, min(expires_at, gives_up_at))
        except psycopg.Error as error:
            _abandon(gen)
            link.state.lose_track()
            if self._pipeline and link.pgconn.pipeline_status == _PIPELINE_ABORTED:
                self._pipeline_lost_write |= self._pipeline_wrote and link.status == IDLE
            self._raise(link, link.explain(error), commits)
        except BaseException as error:
            if link.pgconn.transaction_status == _ACTIVE or self._pipeline:
                self._interrupt(link)
            _abandon(gen)
            if not isinstance(error, Expired):
                raise
            if gives_up_at < expires_at:
                raise psycopg.errors._WaitTimeout from None
            self._raise(link, error, commits and link.interrupted)
        finally:
            link.busy = False
            link.refresh()

    def _interrupt(self, link: AsyncLink) -> None:
        link.interrupt()
        self.pgconn = CLOSED  # So that psycopg, unwinding, does not try to tidy it.
        if self._pipeline:
            self._pipeline.pgconn = CLOSED

    async def _before_psycopg(self, link: AsyncLink) -> None:
        link = await self._settled(link)
        link.used = True
        if self._stream_transaction:
            await self._end_stream_transaction(link)

    async def _after_psycopg(self, succeeded: bool) -> None:
        if (link := self._link) is None:
            return
        effects = self._effects
        if effects.spoils_prepared:
            link.distrust_prepared()
            link.state.reports_stale = True
        if effects.rolls_back or not succeeded:
            link.state.rolled_back()
        if effects.commits:
            self._note_commit()
        if effects.writes:
            self._note_write(link)
        if self._pipeline:
            return
        self._effects = NO_STATEMENT
        if link.pgconn.transaction_status == _ACTIVE and not link.interrupted:
            self._interrupt(link)  # A COPY was left half read.
            if succeeded and effects.writes and link.status == IDLE:
                raise CommitUnknown("this COPY's write may not be stored: read it to its end")
        if self._lone_transaction:
            self._lone_transaction = False
            await (self._commit(link) if succeeded else self._roll_back(link))
        elif link.status == IDLE:
            link.state.committed()
        if self._detached and succeeded:
            await self._after_statement(link)


def _abandon(steps: PQGen[Any]) -> None:
    """Its clean-up may fail, and would do so noisily when collected."""
    with suppress(psycopg.Error, RuntimeError):
        steps.close()


class _Turn:
    """psycopg takes the connection's lock around each operation, which gives us its two ends."""

    __slots__ = ("_handle",)

    def __init__(self, handle: AsyncBridge) -> None:
        self._handle = handle

    async def __aenter__(self) -> None:
        link = await self._handle._enter_turn()
        try:
            await self._handle._before_psycopg(link)
        except BaseException:
            self._handle._leave_turn()
            raise

    async def __aexit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        try:
            # A stream that is closed early has not failed, unless closing it aborted something.
            closed = error_type is GeneratorExit and self._handle._status != ABORTED
            await self._handle._after_psycopg(error_type is None or closed)
        finally:
            self._handle._leave_turn()
