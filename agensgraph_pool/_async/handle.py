"""The life of a handle: its hold on a link, its turns, its budget and its end.

Each borrow gets a new psycopg connection object over the link's libpq connection. So client-side
changes die with it, and so does everything made from it, since psycopg does all its I/O through
the object's `lock` and `wait`. This file and its neighbours are where psycopg's private names
are used.
"""

from collections import deque
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from time import monotonic
from typing import TYPE_CHECKING, Any, NoReturn, Self, TypeVar
from weakref import ref

import psycopg
from psycopg import pq
from psycopg.abc import PQGen
from psycopg.adapt import AdaptersMap
from psycopg.rows import TupleRow

from .._deadline import Deadline
from .._protocol.session import ABORTED, BAD, IDLE, NeverRan
from .._protocol.shims import BorrowInfo, UnnamedStatements
from .._runtime import Expired
from .._runtime import awaiting as runtime
from .._values import Kind, Statement
from ..errors import (
    CommitTimeout,
    CommitUnknown,
    DeadlineExceeded,
    GraphNotFound,
    ReleasedConnection,
    TransactionAborted,
)
from .link import CLOSED, AsyncLink

if TYPE_CHECKING:
    from .pool import AsyncConnectionPool

T = TypeVar("T")

_ACTIVE = pq.TransactionStatus.ACTIVE
_ROLLBACK_GRACE = 0.05
_CLIENT_STATE = (
    "_autocommit",
    "_isolation_level",
    "_read_only",
    "_deferrable",
    "_begin_statement",
    "_notice_handlers",
    "_notify_handlers",
    "row_factory",
    "cursor_factory",
    "server_cursor_factory",
    "prepare_threshold",
    "prepared_max",
    "_guards_updates",
)


class AsyncHandle(psycopg.AsyncConnection[TupleRow]):
    # Class attributes stand in for __init__, which would cost more than the rest of a borrow.
    deadline: Deadline
    """The budget in force. It may be replaced."""
    statement_budget: float | None = None
    """When set, each statement, stream or transaction gets a new deadline of this length."""
    may_have_committed = False
    """Whether a write may be stored by now, so that repeating the work is not safe."""
    prepare_threshold: int | None = 5
    prepared_max: int | None = 100

    _owner: "AsyncConnectionPool"
    _turns: runtime.Mutex
    _base_adapters: AdaptersMap
    _holder: Any = None
    _link: AsyncLink | None = None
    _graph: str | None = None
    _released = False
    _detached = False
    _pins = 0
    """Blocks and streams that need the link to stay."""
    _streams: tuple[bytes, ...] = ()
    _wrote = False
    _guards_updates = True
    _deferred: Sequence[bytes] = ()
    """Savepoint commands that will travel with the next statement."""
    _scope: runtime.Scope | None = None
    _lone_transaction = False
    """Whether a transaction is open only to carry a statement of psycopg's through a pooler."""
    _unseen = False
    """Whether psycopg has sent a statement that no cursor of ours has shown us."""
    _psycopg_writes = False
    _stream_transaction = False
    """Whether a transaction is open only to carry a stream."""
    _recording: list[bytes] | None = None

    _pool: Any = True  # Keeps psycopg's `with conn:` from closing it.
    _closed = False
    _adapters = None
    _pipeline = None
    _tpc = None
    _num_transactions = 0
    _isolation_level = _read_only = _deferrable = None
    _begin_statement = b""
    _notice_handlers: Any = ()
    _notify_handlers: Any = ()

    @classmethod
    def _lend(cls, link: AsyncLink, owner: "AsyncConnectionPool", deadline: Deadline) -> Self:
        handle = cls.__new__(cls)
        handle.__dict__ = link.client_state.copy()
        handle._owner, handle.deadline, handle._turns = owner, deadline, runtime.Mutex()
        handle._hold(link)
        return handle

    def _hold(self, link: AsyncLink) -> None:
        self._link, self.pgconn, link.slot.handle = link, link.pgconn, ref(self)

    def _client_state(self) -> dict[str, Any]:
        state = {name: self.__dict__[name] for name in _CLIENT_STATE if name in self.__dict__}
        return state | {"_base_adapters": self._adapters or self._base_adapters}

    def __del__(self, __warn: Any = None) -> None:
        pass  # The link's finalizer reclaims a dropped borrow.

    # What psycopg expects of a connection, made when first needed.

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

    @property
    def closed(self) -> bool:
        link = self._link
        return self._released or self._closed or (link is not None and link.broken)

    @property
    def broken(self) -> bool:
        return self.closed and not (self._released or self._closed)

    @property
    def _status(self) -> int:
        return self._link.status if self._link else IDLE

    def _check_live(self) -> None:
        if self._released:
            raise ReleasedConnection

    def _check_connection_ok(self) -> None:
        self._check_live()
        if self._link and self._link.interrupted:
            raise psycopg.OperationalError(
                "the connection was closed because a statement on it was interrupted: borrow anew"
            )
        if self.closed:
            raise psycopg.OperationalError("the connection is closed")

    # Turns: one operation at a time, on a link that is ready for it.

    async def _enter_turn(self) -> AsyncLink:
        if not (self._scope is None and self._turns.try_acquire()):
            await self._wait_for_turn()
        try:
            if self.statement_budget and not self._pins and self._status == IDLE:
                self.deadline = Deadline(self.statement_budget)
            link = self._link
            if link is None or link.interrupted or link.failed or self.pgconn.status == BAD:
                return await self._attach()
            return link
        except BaseException:
            self._turns.release()
            raise

    async def _wait_for_turn(self, any_scope: bool = False) -> None:
        self._check_live()
        expires_at = max(self.deadline.expires_at, monotonic() + (self.statement_budget or 0))
        try:
            while True:
                await self._turns.acquire(expires_at)
                if any_scope or (scope := self._scope) is None or not scope.excludes_caller():
                    return
                self._turns.release()
                await scope.wait_for_end(expires_at)
        except Expired:
            raise DeadlineExceeded(
                "the deadline passed while another task, stream or COPY was using the connection"
            ) from None

    async def _take_turn(self) -> None:
        """A turn to end a transaction, which needs no working link."""
        if not self._turns.try_acquire():
            await self._wait_for_turn(any_scope=True)

    def _leave_turn(self) -> None:
        if self._detached and not self._pins and self._status == IDLE:
            self._let_go()
        elif self._pipeline and not self.closed:
            self.pgconn.enter_pipeline_mode()  # Each exchange of ours ends by leaving it.
        self._turns.release()

    async def _attach(self) -> AsyncLink:
        """Take a link, where the borrow has nothing on the old one to lose."""
        self._check_live()
        if self._closed or (self._link and not self._can_move(self._link)):
            self._check_connection_ok()
        self._let_go()
        return await self._owner._attach(self)

    def _can_move(self, link: AsyncLink) -> bool:
        return link.state.shared and link.status == IDLE and not (self._pins or link.interrupted)

    def _let_go(self) -> None:
        link, self._link = self._link, None
        if link:
            self._owner._take_back(link, self.deadline.total)

    async def _replace_link(self) -> AsyncLink:
        """The link failed before anything of this borrow could take effect on it."""
        if self._link:
            self._link.failed = True
        self._let_go()
        return await self._owner._attach(self)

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

    def _unpin(self) -> None:
        self._pins -= 1
        if self._turns.try_acquire():
            self._leave_turn()

    async def _exchange(self, link: AsyncLink, steps: PQGen[T], commits: bool = False) -> T:
        try:
            return await link.drive(steps, self.deadline.expires_at)
        except (Expired, psycopg.Error) as error:
            self._raise(link, error, commits)
        except BaseException:
            self.may_have_committed |= commits
            raise

    def _raise(self, link: AsyncLink, error: Exception, commits: bool) -> NoReturn:
        late = isinstance(error, Expired)
        if commits and (late or link.broken) and not isinstance(error, NeverRan):
            self.may_have_committed = True
            cause = "the deadline passed" if late else "the connection was lost"
            raise (CommitTimeout if late else CommitUnknown)(
                f"{cause} before the server answered a commit, so its outcome is unknown: "
                "check whether the change is stored before you repeat it"
            ) from (None if late else error)
        if late:
            raise DeadlineExceeded("the deadline passed with no answer from the server") from None
        raise error

    # Statements.

    def _opening(self, link: AsyncLink) -> Sequence[bytes]:
        if link.status == IDLE and (self._num_transactions or not self._autocommit):
            return (self._get_tx_start_command(), *self._deferred)
        return self._deferred

    def _graph_for(self, link: AsyncLink) -> str:
        if self._graph is None:
            return link.state.baseline.graph
        if not link.has_graphs:
            raise GraphNotFound.named(self._graph, on_agensgraph=False)
        return self._graph

    def _admit(self, link: AsyncLink, statement: Statement, values: Any, lasts: bool) -> None:
        if statement.kind is not Kind.QUERY or statement.session_state or statement.sets_limit:
            link.used = True
            link.state.admit(statement, lasts)
        if self._recording is not None:
            self._recording += [statement.text, *(bytes(value) for value in values or () if value)]

    async def _before_other_work(self, link: AsyncLink) -> None:
        """Finish what is under way in a pipeline, and the transaction that only a stream needs."""
        if self._pipeline:
            await self.wait(self._pipeline._sync_gen())
        if self._stream_transaction:
            await self._end_stream_transaction(link)

    async def _end_stream_transaction(self, link: AsyncLink) -> None:
        self._stream_transaction = False
        await (self._roll_back(link) if link.status == ABORTED else self._commit(link))

    def _start_query(self) -> PQGen[None]:
        """psycopg calls this before each statement that it sends by itself."""
        link = self._link
        assert link
        opening = self._opening(link)
        if not opening and link.status == IDLE and link.framing.wraps:
            opening, self._lone_transaction = (b"BEGIN",), True
        self._prepared.forget()
        self._unseen = self._psycopg_writes = True
        commands = link.preamble(opening, self._graph_for(link), self.deadline.expires_at)
        self._deferred = ()
        link.state.lose_track()
        for command in commands:
            yield from self._exec_command(command)
        if opening and self._pipeline:
            yield from self._pipeline._sync_gen()

    async def wait(self, gen: PQGen[T], interval: float = 0.1, timeout: float | None = None) -> T:
        """Run one of psycopg's own exchanges under the deadline."""
        self._check_connection_ok()
        link = self._link
        assert link
        expires_at = self.deadline.expires_at
        gives_up_at = expires_at if timeout is None else monotonic() + max(timeout, 0.001)
        commits = self._psycopg_writes and link.status == IDLE
        link.busy = True
        try:
            return await link.watcher.drive(gen, min(expires_at, gives_up_at))
        except psycopg.Error as error:
            link.state.lose_track()
            self._raise(link, link.explain(error), commits)
        except BaseException as error:
            if link.pgconn.transaction_status == _ACTIVE:
                link.interrupt()
            if not isinstance(error, Expired):
                raise
            if gives_up_at < expires_at:
                raise psycopg.errors._WaitTimeout from None
            self._raise(link, error, commits and link.interrupted)
        finally:
            link.busy = False
            link.refresh()

    async def _after_psycopg(self, succeeded: bool) -> None:
        if (link := self._link) is None or self._released:
            return
        if self._unseen:
            self._unseen = False
            link.distrust_prepared()
            link.state.reports_stale = True
        link.state.rolled_back()
        if self._psycopg_writes:
            self._psycopg_writes = self._pipeline is not None
            self._note_write(link)
        if self._lone_transaction and self._pipeline is None:
            self._lone_transaction = False
            await (self._commit(link) if succeeded else self._roll_back(link))

    def _note_write(self, link: AsyncLink) -> None:
        if link.status == IDLE:
            self.may_have_committed = True
        else:
            self._wrote = True

    # The ends of transactions and of the borrow.

    async def _commit(self, link: AsyncLink, text: bytes | None = None) -> None:
        self._deferred = ()
        if link.status == IDLE:
            return
        wrote, self._wrote = self._wrote, False
        if link.status == ABORTED:
            await self._roll_back(link)
            raise TransactionAborted
        if link.broken:
            link.status = IDLE
            raise psycopg.OperationalError("nothing was committed: the connection was lost first")
        if self.deadline.expired:
            await self._roll_back(link)
            raise DeadlineExceeded("nothing was committed: the deadline had passed")
        if link.watcher.readable():
            await self._exchange(link, link.ask(b""))  # A loss found now is no unknown outcome.
        await self._exchange(link, link.end(True, text), commits=wrote)
        self.may_have_committed |= wrote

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
            await link.drive(steps, max(self.deadline.expires_at, monotonic() + _ROLLBACK_GRACE))
        except (Expired, psycopg.Error):
            link.failed = True
            link.slot.watcher.hang_up()

    def _disown(self) -> None:
        """Die without touching the connection: the link's finalizer sees to its slot."""
        self._released, self._link, self.pgconn = True, None, CLOSED

    def _kill(self) -> AsyncLink | None:
        """End the handle for good, without waiting, and give up its link."""
        link = self._link
        self._disown()
        if link and (self._turns.locked() or self._pipeline or self._tpc):
            link.interrupt()
        return link


class _Turn:
    """psycopg takes the connection's lock around each operation, which gives us its two ends."""

    __slots__ = ("_handle",)

    def __init__(self, handle: AsyncHandle) -> None:
        self._handle = handle

    async def __aenter__(self) -> None:
        handle = self._handle
        link = await handle._enter_turn()
        try:
            link = await handle._settled(link)
            link.used = True
            if handle._stream_transaction:
                await handle._end_stream_transaction(link)
        except BaseException:
            handle._leave_turn()
            raise

    async def __aexit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        try:
            await self._handle._after_psycopg(error_type is None)
        finally:
            self._handle._leave_turn()
