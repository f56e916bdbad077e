"""The life of a handle: its hold on a link, its turns, its budget and its end.

Each borrow gets a new psycopg connection object over the link's libpq connection. So client-side
changes die with it, and so does everything made from it, since psycopg does all its I/O through
the object's `lock` and `wait`.
"""

from collections.abc import Sequence
from time import monotonic
from typing import TYPE_CHECKING, Any, NoReturn, Self, TypeVar
from weakref import ref

import psycopg
from psycopg.abc import PQGen
from psycopg.adapt import AdaptersMap
from psycopg.rows import TupleRow

from .. import http
from .._deadline import Deadline, check_deadline
from .._policy.baseline import Settings
from .._policy.holders import Holder
from .._protocol.failures import NeverRan
from .._protocol.session import BAD, IDLE
from .._query import Dialect, Kind, Statement, dialect_for, settings_named
from .._runtime import Expired
from .._runtime import awaiting as runtime
from ..errors import (
    CommitTimeout,
    CommitUnknown,
    DeadlineExceeded,
    GraphNotFound,
    ReleasedConnection,
)
from .link import CLOSED, AsyncLink

if TYPE_CHECKING:
    from .pool import AsyncConnectionPool

T = TypeVar("T")

_QUERY = Kind.QUERY
_GRACE = 0.05
_NO_ANSWER = "the deadline passed with no answer from the server"
_ENDS_WITH_STATEMENT = (
    "each statement on this connection is a borrow of its own, as on a WebSocket or after the "
    "status line, so a local setting, a LISTEN, a session's lock or a temporary table would end "
    "with it. Use SET or setup=, put the work in `conn.transaction()`, or borrow from the pool"
)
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
    # `_lend` and class attributes stand in for __init__, which would cost more than a whole borrow.
    statement_budget: float | None
    """When set, each statement, stream or transaction gets a new deadline of this length."""
    may_have_committed = False
    """Whether a write may be stored by now, so that repeating the work is not safe."""
    changed_settings: frozenset[str] = frozenset()
    """The settings that the borrower has set, whose values `detach()` has yet to read."""
    prepare_threshold: int | None = 5
    prepared_max: int | None = 100

    _owner: "AsyncConnectionPool"
    _deadline: Deadline
    _turns: runtime.Mutex
    _base_adapters: AdaptersMap
    _holder: Holder
    _link: AsyncLink | None
    _graph: str | None
    _released: bool
    _detached: bool
    _last_in: float
    """The borrow's budget, when its next statement is known to be its last."""
    _unreported: psycopg.Error | None
    """The failure of a write that the borrower was no longer watching, for the next commit."""
    _carried: Settings | None = ()
    """What a detached handle sets on each connection. None when that could not be read."""
    _pins = 0
    """Blocks and streams that need the link to stay."""
    _streams: tuple[bytes, ...] = ()
    _wrote = False
    _guards_updates = True

    @property
    def _dialect(self) -> Dialect:
        return dialect_for(
            "2.15", frozenset(), guard_updates=self._guards_updates, standard_strings=True
        )

    _deferred: Sequence[bytes]
    """Savepoint commands that will travel with the next statement."""
    _scope: runtime.Scope | None
    _stream_transaction: bool
    """Whether a transaction is open only to carry a stream."""
    _ended_by: tuple[type[Exception], str] | None = None
    _recording: list[bytes] | None

    _pool: Any = True  # Keeps psycopg's `with conn:` from closing it.
    _closed = False
    _adapters: AdaptersMap | None = None
    _isolation_level = _read_only = _deferrable = None
    _begin_statement = b""
    _notice_handlers: Any = ()
    _notify_handlers: Any = ()

    @classmethod
    def _lend(
        cls,
        link: AsyncLink,
        owner: "AsyncConnectionPool",
        deadline: Deadline,
        graph: str | None = None,
        holder: Holder = None,
    ) -> Self:
        handle = cls.__new__(cls)
        # What each borrow reads goes on the object, where the interpreter finds it fastest. That
        # holds for thirty attributes at most, and only while nothing asks for `__dict__`.
        handle._owner, handle._deadline, handle._turns = owner, deadline, runtime.Mutex()
        handle._released = handle._detached = handle._stream_transaction = False
        handle._scope = handle._pipeline = handle._tpc = None
        handle._recording = handle._unreported = handle.statement_budget = None
        handle._graph, handle._deferred, handle._num_transactions, handle._last_in = graph, (), 0, 0
        for name, value in link.client_state:
            setattr(handle, name, value)
        handle._holder = link.slot.holder = holder
        handle._hold(link)
        return handle

    def _hold(self, link: AsyncLink) -> None:
        self._link, self.pgconn, link.slot.handle = link, link.pgconn, ref(self)

    def _client_state(self) -> tuple[tuple[str, Any], ...]:
        """What `configure=` changed on this handle, for later ones to start with."""
        state = {name: value for name, value in vars(self).items() if name in _CLIENT_STATE}
        return *state.items(), ("_base_adapters", self._adapters or self._base_adapters)

    def __del__(self, __warn: Any = None) -> None:
        pass  # The link's finalizer reclaims a dropped borrow.

    @property
    def deadline(self) -> Deadline:
        """The budget in force. It may be replaced."""
        return self._deadline

    @deadline.setter
    def deadline(self, deadline: Deadline) -> None:
        self._deadline = check_deadline(deadline)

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

    def _wind_up_by(self) -> float:
        """Tidying gets a moment past the deadline, since giving up would cost the connection."""
        return max(self._deadline.expires_at, monotonic() + _GRACE)

    def _check_live(self) -> None:
        if self._released:
            raise ReleasedConnection

    def _check_connection_ok(self) -> None:
        self._check_live()
        if not self.closed:
            return
        if self._ended_by and self._pipeline:
            # psycopg touches the connection as it unwinds, which must not hide the first error.
            raise self._ended_by[0](self._ended_by[1])
        if self._link and self._link.interrupted:
            raise psycopg.OperationalError(
                "the connection was closed because a statement on it was interrupted: borrow anew"
            )
        raise psycopg.OperationalError("the connection is closed")

    # Turns: one operation at a time, on a link that is ready for it.

    async def _enter_turn(self) -> AsyncLink:
        if not (self._scope is None and self._turns.try_acquire()):
            await self._wait_for_turn()
        try:
            if self.statement_budget and not self._pins and self._status == IDLE:
                self._deadline = Deadline(self.statement_budget)
            link = self._link
            if link is None or link.interrupted or link.failed or self.pgconn.status == BAD:
                return await self._attach()
            return link
        except BaseException:
            self._turns.release()
            raise

    async def _wait_for_turn(self, any_scope: bool = False) -> None:
        self._check_live()
        if self._turns.held_by_caller():
            raise psycopg.ProgrammingError(
                "this thread has not finished a cursor's stream() or copy(), or notifies(), on "
                "this connection, or was interrupted in a statement: finish it, or borrow anew"
            )
        expires_at = max(self._deadline.expires_at, monotonic() + (self.statement_budget or 0))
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
            self.changed_settings = frozenset()  # What was not read by now was rolled back.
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
            self._owner._take_back(link, self._deadline.total)

    async def _replace_link(self) -> AsyncLink:
        """The link failed before anything of this borrow could take effect on it."""
        if self._link:
            self._link.failed = True
        self._let_go()
        return await self._owner._attach(self)

    def _open_scope(self) -> tuple[runtime.Scope | None, runtime.Scope]:
        """Keep other tasks' statements out of a block that could undo them."""
        outer, self._scope = self._scope, runtime.Scope()
        return outer, self._scope

    def _close_scope(self, scopes: tuple[runtime.Scope | None, runtime.Scope]) -> None:
        self._scope, inner = scopes
        inner.close()

    def _unpin(self) -> None:
        self._pins -= 1
        if self._turns.try_acquire():
            self._leave_turn()

    async def _exchange(self, link: AsyncLink, steps: PQGen[T], commits: bool = False) -> T:
        try:
            return await link.drive(steps, self._deadline.expires_at)
        except (Expired, psycopg.Error) as error:
            self._raise(link, error, commits)
        except BaseException:
            if commits:
                self._note_commit()
            raise

    def _raise(self, link: AsyncLink, error: Exception, commits: bool) -> NoReturn:
        late = isinstance(error, Expired)
        if commits and (late or http.is_connection_loss(error)) and not isinstance(error, NeverRan):
            self._note_commit()
            cause = "the deadline passed" if late else "the connection was lost"
            kind, message = self._ended_by = (
                CommitTimeout if late else CommitUnknown,
                f"{cause} before the server answered a commit, so its outcome is unknown: "
                "check whether the change is stored before you repeat it",
            )
            raise kind(message) from (None if late else error)
        self._check_live()
        if late:
            self._ended_by = DeadlineExceeded, _NO_ANSWER
            raise DeadlineExceeded(_NO_ANSWER) from None
        try:
            raise error
        finally:
            del error  # A cycle through the traceback would keep a dropped handle's slot.

    # Statements.

    def _opening(self, link: AsyncLink) -> Sequence[bytes]:
        if link.status == IDLE and (self._num_transactions or not self._autocommit):
            return (self._get_tx_start_command(), *self._deferred)
        return self._deferred

    def _graph_for(self, link: AsyncLink) -> str:
        graph = self._graph or link.state.baseline.graph
        if graph and not link.has_graphs:
            raise GraphNotFound.named(graph, on_agensgraph=False)
        return graph

    def _admit(self, link: AsyncLink, statement: Statement, values: Any, lasts: bool) -> None:
        if statement.kind is not _QUERY or statement.session_state or statement.sets:
            link.used = True
            link.state.admit(statement, lasts)
            if self._recording is None:
                self._note_state(statement, values, lasts)
        if self._recording is not None:
            self._recording += [statement.text, *(bytes(value) for value in values or () if value)]

    def _note_state(self, statement: Statement, values: Any, lasts: bool) -> None:
        if statement.sets and (statement.session_state or not self._detached):
            self.changed_settings |= settings_named(statement, values)
        elif self._detached and not lasts and (statement.sets or statement.session_state):
            raise psycopg.ProgrammingError(_ENDS_WITH_STATEMENT)

    def _note_commit(self) -> None:
        if self._recording is None:
            self.may_have_committed = True
            if (witness := http.commits.get()) is not None:
                witness.may_have_committed = True

    def _note_write(self, link: AsyncLink) -> None:
        if link.status == IDLE:
            self._note_commit()
        else:
            self._wrote = True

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
