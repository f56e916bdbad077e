"""What psycopg sends by itself (scripts, COPY, executemany, pipelines, named cursors), kept within
the borrow's promises through the hooks that it calls on its connection."""

import re
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from time import monotonic
from typing import Any, NamedTuple, TypeVar

import psycopg
from psycopg import pq
from psycopg.abc import PQGen
from psycopg.adapt import AdaptersMap

from .._policy.framing import first_keyword
from .._protocol.failures import NeverRan
from .._protocol.session import IDLE
from .._protocol.shims import BorrowInfo, UnnamedStatements
from .._runtime import Expired
from .._values import Kind, Statement
from .endings import AsyncEndings
from .link import CLOSED, AsyncLink

T = TypeVar("T")

_ACTIVE = pq.TransactionStatus.ACTIVE
_ROLLS_BACK = re.compile(rb"\b(?:rollback|abort)\b", re.IGNORECASE)


class _Effects(NamedTuple):
    """What a statement of psycopg's may do."""

    writes: bool
    spoils_prepared: bool
    rolls_back: bool


_ANYTHING = _Effects(True, True, True)
_NO_STATEMENT = _Effects(False, False, True)


class AsyncBridge(AsyncEndings):
    _effects = _NO_STATEMENT
    _lone_transaction = False
    """Whether a transaction is open only to carry a statement of psycopg's through a pooler."""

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
        return BorrowInfo(self.pgconn, self._status, self._pipeline is not None)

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
        opening = self._opening(link)
        if not opening and link.status == IDLE and link.framing.wraps:
            opening, self._lone_transaction = (b"BEGIN",), True
        self._prepared.forget()
        commands = link.preamble(opening, self._graph_for(link), self.deadline.expires_at)
        self._deferred = ()
        link.state.plans_for = None  # Nothing will show whether this statement switches graph.
        for command in commands:
            yield from self._exec_command(command)
        if opening and self._pipeline:
            yield from self._pipeline._sync_gen()
        self._effects = _ANYTHING

    def _see(self, statement: Statement, values: Any) -> None:
        """A cursor of ours shows what psycopg is about to send."""
        if link := self._link:
            self._effects = _NO_STATEMENT
            self._admit(link, statement, values, link.status != IDLE and not self._lone_transaction)
            opaque = statement.kind in (Kind.OTHER, Kind.SCRIPT)
            self._effects = _Effects(
                writes=not statement.reads_only or self._pipeline is not None,
                spoils_prepared=opaque and first_keyword(statement.text) != b"COPY",
                rolls_back=statement.kind is not Kind.QUERY
                and bool(_ROLLS_BACK.search(statement.text)),
            )

    async def wait(self, gen: PQGen[T], interval: float = 0.1, timeout: float | None = None) -> T:
        """Run one of psycopg's exchanges under the deadline."""
        self._check_connection_ok()
        link = self._link
        assert link
        expires_at = self.deadline.expires_at
        gives_up_at = expires_at if timeout is None else monotonic() + max(timeout, 0.001)
        commits = self._effects.writes and link.status == IDLE
        link.busy = True
        try:
            return await link.watcher.drive(gen, min(expires_at, gives_up_at))
        except psycopg.Error as error:
            link.state.lose_track()
            self._raise(link, link.explain(error), commits)
        except BaseException as error:
            if link.pgconn.transaction_status == _ACTIVE:
                self._interrupt(link)
                with suppress(psycopg.Error, RuntimeError):
                    gen.close()  # Its clean-up fails, and would do so noisily when collected.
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
        if effects.writes:
            self._note_write(link)
        if self._pipeline:
            return
        self._effects = _NO_STATEMENT
        if self._lone_transaction:
            self._lone_transaction = False
            await (self._commit(link) if succeeded else self._roll_back(link))
        elif link.status == IDLE:
            link.state.committed()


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
            await self._handle._after_psycopg(error_type is None)
        finally:
            self._handle._leave_turn()
