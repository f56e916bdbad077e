# Generated from _async/borrowing/borrow.py by `make sync`. Edit that file, not this one.
"""A borrow: one use of one connection, with one budget and one tenant.

| Phase    | It has                                                | Next             |
|----------|-------------------------------------------------------|------------------|
| HOOK     | One backend, on which `setup=` or another hook runs   | ACTIVE, ENDED    |
| ACTIVE   | One backend, replaced only while nothing can be lost  | DETACHED, ENDED  |
| DETACHED | A backend for each statement, stream or transaction   | ACTIVE, ENDED    |
| ENDED    | Nothing, and raises `ReleasedConnection`              |                  |

Only a borrow that may `keep_state()` goes back from DETACHED to ACTIVE. Every operation takes a
turn, in which the borrow has a backend that is ready for it. Ending a borrow never suspends, so a
cancellation cannot cut that short.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from enum import Enum, auto
from os import getpid
from time import monotonic
from typing import TYPE_CHECKING, Any, NoReturn, Protocol, TypeVar
from weakref import ref

import psycopg
from msgspec.structs import replace
from psycopg.abc import PQGen

from ..._claim import Claim
from ..._deadline import Deadline
from ..._policy.options import Options
from ..._query import Statement
from ..._runtime import Expired
from ..._runtime import threads as runtime
from ..._session.failures import NeverRan, from_pooler
from ..._session.health import Health
from ..._session.session import Session
from ..._session.transaction import IDLE, Footprint, TransactionState
from ..._session.wire import BAD
from ...errors import (
    CommitTimeout,
    CommitUnknown,
    DeadlineExceeded,
    ReleasedConnection,
)
from ...http import is_connection_loss
from ...scope import NOTHING, Scope, current_scope
from ..backend import CLOSED, Backend
from .tenant import SETTINGS_LOST, BorrowTenant
from .turns import Turns

if TYPE_CHECKING:
    from ..handle.connection import Connection

T = TypeVar("T")


class BorrowPhase(Enum):
    HOOK = auto()
    ACTIVE = auto()
    DETACHED = auto()
    ENDED = auto()


class Owner(Protocol):
    """The lender, as a borrow sees it."""

    @property
    def closed(self) -> bool: ...

    def attach(self, claim: Claim) -> runtime.Outcome[Backend]:
        """Another backend, on which the hooks have run."""

    def release(self, backend: Backend, budget: float) -> runtime.Signal | None:
        """Take one back without suspending. Gives what to wait on for `reset=` to finish."""


class Follower(Protocol):
    """Work that is held in memory, as by an ORM, and has to share the transaction's fate."""

    def flush(self) -> runtime.Outcome[None]:
        """Called before a `transaction()` block begins, and before any commit."""

    def holds_work(self) -> bool:
        """Whether it has anything to flush."""

    def began(self, block: object) -> runtime.Outcome[None]: ...

    def ended(self, block: object, kept: bool) -> runtime.Outcome[None]:
        """`block` is a `transaction()`, or None for the whole transaction."""


ContextExit = Callable[[type[BaseException] | None], runtime.Outcome[None]]

HOOK, ACTIVE, DETACHED, ENDED = BorrowPhase
_OUTSIDE = Scope()
"""Stands for no scope, for a borrow that tracks whichever is current."""
closes_cursor = ContextVar("agensgraph_pool_closes_cursor", default=False)
"""Whether the running code is closing a named cursor, which psycopg does with no text to see."""
_ONLY_UNDOES = re.compile(r"\s*(?:ROLLBACK|ABORT|CLOSE)\b[^;]*;?\s*", re.IGNORECASE)
_GRACE = 0.05
_LIVENESS_LASTS = 0.002
_NO_ANSWER = "the deadline passed with no answer from the server"


class Borrow(BorrowTenant):
    # Defaults are on the class, where they add nothing to the cost of a borrow.

    # Chosen by the borrower or its adapter.
    statement_budget: float | None = None
    follower: Follower | None = None
    is_managed = False
    """Whether a framework ends the transaction."""
    exit_taker: Callable[[ContextExit], None] | None = None
    """If set, leaving `pool.connection()` only detaches, and hands this function the real exit."""
    is_trusted: Callable[[], bool] | None = None
    """Set by `keep_state()`: says whether the running statement surely leaves no session state."""

    # What its statements have done.
    may_have_committed = False
    last_was_read = True
    writes = 0
    """How many statements have written, by which an adapter tells what a rollback undoes."""
    merge_failed = False
    """Whether the last statement to fail had a MERGE, which may only have lost a race."""
    error_message = ""
    """That of the last statement. libpq forgets it at the Sync that follows."""
    _fatal_error: tuple[type[Exception], str] | None = None
    _sent_by_hook: list[tuple[Statement, Any]]

    # What keeps it on its backend.
    pins = 0
    """How many transaction blocks and streams need the backend to stay."""
    sync_pipeline: Callable[[], runtime.Outcome[None]] | None = None
    """While a pipeline is open, the function that syncs it."""
    may_have_state = has_state = False
    """Under `keep_state()`: a statement may have left a lock or such; the server says it has."""
    was_detached = last_was_shared = _closed_by_borrower = False
    reset_for: float | None = None
    """Set if it has only one statement: the budget for a reset that may trail it, or else 0."""

    def __init__(
        self,
        owner: Owner | None,
        options: Options[Any],
        claim: Claim,
        backend: Backend,
        handle: "ref[Connection]",
    ) -> None:
        """With no `owner` it cannot move to another backend, and its end gives this one up."""
        self.phase, self.options, self.claim, self.tenant = ACTIVE, options, claim, claim.tenant
        self._owner, self._handle, self._pid = owner, handle, getpid()
        self._deadline_scope = None if claim.deadline else claim.scope
        self.deadline = claim.deadline or claim.budget
        self._checked, self.backend = claim.inherited, backend
        self.pgconn, self.client, self.reports = backend.pgconn, backend.client, backend.reports
        self.transaction = TransactionState(self.client.autocommit, self.client.begin)
        self.turns = Turns()
        backend.slot.lend(claim, handle)

    # What it runs under.

    def current_deadline(self) -> Deadline:
        """A scope's deadline can be replaced, renewed or lifted while the borrow lasts."""
        if self._deadline_scope and not self.statement_budget:
            if self.tracks_scope:
                self._deadline_scope = current_scope() or _OUTSIDE
            self.deadline = self._deadline_scope.deadline
        return self.deadline

    @property
    def renews_deadline(self) -> bool:
        return self._deadline_scope is not None and self._deadline_scope.renews_deadline

    def set_deadline(self, deadline: Deadline) -> None:
        self.deadline, self._deadline_scope = deadline, None

    def wind_up_by(self) -> float:
        """When clean-up must end: a moment late, since giving up would cost the connection."""
        return max(self.deadline.expires_at, monotonic() + _GRACE)

    def track_scope(self) -> None:
        """Take the current scope's tenant and deadline at each statement, as a new borrow would."""
        self.tracks_scope, self._deadline_scope = True, self._deadline_scope or _OUTSIDE

    def check_commit(self) -> None:
        if self.phase is not HOOK:
            self._check_tenant_for_commit(current_scope())

    @property
    def managed(self) -> bool:
        return self.is_managed or self.claim.has_context or self.claim.is_scopes_own

    def run_one_statement(self, others_wait: bool) -> None:
        """The next statement is the only one: it needs no BEGIN, and the reset can go with it."""
        backend, options, transaction = self.backend, self.options, self.transaction
        if backend is None or self.client.is_custom:
            return
        if backend.session.status == IDLE and transaction.begin == b"BEGIN":
            transaction.autocommit = True
        # The reset is held back if a waiter's statement can take it along, if reset= must run
        # before it, or if a retry after it would lack what a hook has set.
        trails = not (others_wait or options.reset or options.setup or backend.reconfigures)
        self.reset_for = self.deadline.total if trails else 0.0

    # Its condition.

    @property
    def status(self) -> int:
        return self.backend.session.status if self.backend else IDLE

    @property
    def is_detached(self) -> bool:
        return self.phase is DETACHED

    @property
    def can_move(self) -> bool:
        return self._owner is not None

    @property
    def pool_has_closed(self) -> bool:
        return self._owner is None or self._owner.closed

    @property
    def may_let_go(self) -> bool:
        """Whether `detach()` may give a connection back."""
        return self.phase is ACTIVE and not self.has_state

    @property
    def is_running(self) -> bool:
        return self.backend is not None and self.turns.locked()

    @property
    def has_ended(self) -> bool:
        if self._pid != getpid():  # A forked child shares the parent's socket.
            self.disown()
        return self.phase is ENDED

    @property
    def closed(self) -> bool:
        if self.has_ended or self.pgconn is CLOSED:
            return True
        session = self.backend and self.backend.session
        return bool(session and session.broken and not self._loses_nothing(session))

    def _loses_nothing(self, session: Session) -> bool:
        """Between transactions behind a pooler, any other backend is as good as a broken one."""
        is_between = session.state.shared and session.status == IDLE and not self.pins
        return is_between and self.can_move and session.health is not Health.INTERRUPTED

    @property
    def broken(self) -> bool:
        return self.closed and not (self.phase is ENDED or self._closed_by_borrower)

    @property
    def has_uncommitted_write(self) -> bool:
        return self.transaction.footprint is Footprint.WROTE and self.status != IDLE

    def check_live(self) -> None:
        if self.phase is ENDED:
            raise ReleasedConnection

    def check_usable(self) -> None:
        if not self.closed:
            return
        self.check_live()
        if self._fatal_error and self.sync_pipeline:
            # psycopg touches the connection as it unwinds, which must not hide the first error.
            raise self._fatal_error[0](self._fatal_error[1])
        if self.backend and self.backend.session.health is Health.INTERRUPTED:
            raise (DeadlineExceeded if self.deadline.expired else psycopg.OperationalError)(
                "the connection was closed because a statement on it was interrupted: borrow anew"
            )
        raise psycopg.OperationalError("the connection is closed")

    def check_between_transactions(self, attribute: str) -> None:
        self.check_live()
        if self.transaction.depth or (self.status != IDLE and not self.transaction.is_for_stream):
            raise psycopg.ProgrammingError(
                f"can't change {attribute!r} in a transaction: commit or roll back first"
            )

    # Turns.

    def enter_turn(self, query: object = None) -> Backend:
        turns = self.turns
        if not (turns.block is None and turns.try_acquire()):
            self._wait_for_turn()
        try:
            scope = current_scope()
            given, is_all = scope.known(self.options) if scope else (NOTHING, True)
            if self.tracks_scope:
                self._deadline_scope = self._deadline_scope and (scope or _OUTSIDE)
                is_all &= not (given or self.options.chosen_by_requests)
            # For a borrow's only statement, the scope's functions were asked a moment ago.
            is_stale = given is not self._checked or (not is_all and self.reset_for is None)
            if is_stale and self.phase in (ACTIVE, DETACHED) and not _only_undoes(query):
                self._check_tenant_for_statement(scope)
            if self.statement_budget:
                if not self.pins and self.status == IDLE:
                    self.deadline = Deadline(self.statement_budget)
            elif self._deadline_scope:
                self.deadline = self._deadline_scope.deadline
            backend = self.backend
            if backend and not backend.session.health and self._pid == getpid():
                is_fresh = monotonic() - backend.slot.lent_at < _LIVENESS_LASTS
                if (is_fresh or backend.session.used) and self.pgconn.status != BAD:
                    return backend
            return self._make_ready()
        except BaseException:
            turns.release()
            raise

    def take_turn(self, past_blocks: bool = True) -> None:
        """Take a turn for ending a transaction, which needs no working backend."""
        if not ((past_blocks or self.turns.block is None) and self.turns.try_acquire()):
            self._wait_for_turn(past_blocks)
        self.current_deadline()

    def wait_for_others(self) -> None:
        """Wait until other tasks' statements and transaction blocks have ended."""
        self.take_turn(past_blocks=False)
        self.turns.release()

    def _wait_for_turn(self, past_blocks: bool = False) -> None:
        self.check_live()
        renewed = monotonic() + (self.statement_budget or 0)
        self.turns.wait(max(self.current_deadline().expires_at, renewed), past_blocks)

    def leave_turn(self) -> None:
        if self.phase is DETACHED and not self.pins and self.status == IDLE:
            if self.carried:
                self.carried.forget_names()  # Settings that are still unread were rolled back.
            self._let_go()
        elif self.sync_pipeline and not self.closed:
            self.pgconn.enter_pipeline_mode()  # Each exchange of ours ends by leaving it.
        self.turns.release()

    def pin(self) -> None:
        self.pins += 1

    def unpin(self) -> None:
        self.pins -= 1
        if self.turns.try_acquire():
            self.leave_turn()

    def _make_ready(self) -> Backend:
        """Prove the backend alive, or take another where the borrow has nothing on it to lose."""
        if self.has_ended or self.pgconn is CLOSED:
            self.check_usable()
        if (backend := self.backend) is None:
            return self.replace_backend()
        session = backend.session
        was_broken, checks = session.broken, self.options.check_connections and not session.used
        if not (was_broken or self.sync_pipeline):
            if session.health is Health.SUSPECT and not session.used:
                with suppress(psycopg.Error):
                    backend.ping(self.deadline.expires_at)
            elif session.health is Health.SUSPECT and session.wire.unread:
                with suppress(NeverRan):
                    self.exchange(backend, session.settle())
            elif checks and self._owner and backend.watcher.readable():
                session.mark(Health.FAILED)  # The server has gone since the lend.
        if not session.broken:
            return backend
        if was_broken or session.used or not self._owner:
            self.check_usable()
        return self.replace_backend()

    def replace_backend(self) -> Backend:
        assert self._owner
        self._let_go()
        if self.carried and self.carried.is_lost:
            raise psycopg.ProgrammingError(SETTINGS_LOST)
        worker = runtime.current_worker()
        claim = replace(self.claim, deadline=self.deadline, tenant=self.tenant, worker=worker)
        backend = self._owner.attach(claim)
        is_alone = self.transaction.autocommit and not self.transaction.depth
        if self.phase is ENDED or (is_alone and backend.session.status != IDLE):
            self._owner.release(backend, self.deadline.total)
            self.check_live()
            raise psycopg.ProgrammingError(
                "setup= used SET LOCAL, which cannot last into a statement in autocommit. Use "
                "SET: the pool undoes it when the connection is returned"
            )
        self.backend, self.pgconn = backend, backend.pgconn
        backend.slot.lend(claim, self._handle)
        return backend

    def _let_go(self) -> None:
        backend, self.backend = self.backend, None
        if backend and self._owner:
            self.last_was_shared = backend.session.state.shared
            self._owner.release(backend, self.deadline.total)

    def settled(self, backend: Backend) -> Backend:
        """psycopg's own machinery needs the replies that nobody waited for read first."""
        while backend.session.wire.unread:
            is_untouched = not backend.session.used
            try:
                self.exchange(backend, backend.session.settle())
            except NeverRan as error:
                if not (is_untouched and self._owner):
                    raise psycopg.OperationalError(str(error)) from error
                backend = self.replace_backend()
        return backend

    def exchange(self, backend: Backend, steps: PQGen[T], commits: bool = False) -> T:
        try:
            return backend.drive(steps, self.deadline.expires_at)
        except (Expired, psycopg.Error) as error:
            self.fail(error, commits)
        except BaseException:
            if commits:
                self.note_commit()
            raise

    def fail(self, error: Exception, commits: bool) -> NoReturn:
        """Raise what an exchange's error means. `commits` says that it may have stored a write."""
        late = isinstance(error, Expired)
        if commits and (late or _leaves_doubt(error)):
            self.note_commit()
            cause = "the deadline passed" if late else "the connection was lost"
            kind, message = self._fatal_error = (
                CommitTimeout if late else CommitUnknown,
                f"{cause} before the server answered a commit, so its outcome is unknown: "
                "check whether the change is stored before you repeat it",
            )
            raise kind(message) from (None if late else error)
        self.check_live()
        if late:
            self._fatal_error = DeadlineExceeded, _NO_ANSWER
            raise DeadlineExceeded(_NO_ANSWER) from None
        try:
            raise error
        finally:
            del error  # A cycle through the traceback would keep a dropped handle's slot.

    # What its statements have done.

    def goes_on_elsewhere(self, session: Session) -> bool:
        if self.phase is HOOK:
            return False
        return self.phase is DETACHED or self.claim.is_scopes_own or session.state.shared

    def note_unwatched(self, statement: Statement) -> None:
        """No probe comes after this statement to show what its functions did."""
        self.last_was_read = False
        if statement.calls and self.phase is not HOOK:
            self.ensure_carried().functions.update(statement.calls)

    def keep_state(self, is_trusted: Callable[[], bool]) -> None:
        """When detached, attach again for a lock or a temporary table, and do not refuse it."""
        self.is_trusted = is_trusted

    def note_state(self) -> None:
        if self.is_trusted and not self.is_trusted() and self.phase in (ACTIVE, DETACHED):
            self.phase, self.may_have_state, self.has_state = ACTIVE, True, False

    def forget_writes_since(self, count: int) -> bool:
        """Take a rollback's writes off the count. Gives whether there were any."""
        had_any, self.writes = self.writes > count, count
        return had_any

    def note_write(self, session: Session) -> None:
        if session.status == IDLE:
            self.note_commit()
        else:
            self.transaction.note(Footprint.UNKNOWN if self.phase is HOOK else Footprint.WROTE)

    def note_commit(self) -> None:
        """A hook's work does not make the borrower's unsafe to repeat."""
        if self.phase is not HOOK:
            self.may_have_committed = True
            for scope in (self.claim.scope, current_scope()):
                if scope:
                    scope.note_commit()

    def note_failed(self, statement: Statement | None, error: Exception | None) -> None:
        result = getattr(error, "pgresult", None)
        self.error_message = result.get_error_message() if result else ""
        if error:
            self.last_was_read, self.merge_failed = False, bool(statement and statement.merges)

    def note_ran(self, was_read: bool) -> None:
        self.last_was_read, self.error_message = was_read, ""

    def note_sent_by_hook(self, statement: Statement, values: Any) -> None:
        self._sent_by_hook.append((statement, values))

    # Changes of phase.

    @contextmanager
    def in_hook(self) -> Iterator[list[tuple[Statement, Any]]]:
        """Gives the statements and values that the hook sends."""
        self.phase, self._sent_by_hook = HOOK, []
        try:
            yield self._sent_by_hook
        finally:
            if self.phase is HOOK:
                self.phase = ACTIVE

    def become_detached(self) -> None:
        if self.phase is not ENDED:
            self.phase = ACTIVE if self.has_state else DETACHED
            self.may_have_state, self.was_detached = self.has_state, True
            self.transaction.autocommit = True
            if self.turns.try_acquire():
                self.leave_turn()

    def interrupt(self) -> None:
        """Give up an exchange of psycopg's, which must not try to tidy it as it unwinds."""
        if self.backend:
            self.backend.interrupt()
        self.pgconn = CLOSED

    def close(self) -> None:
        """Close the connection, so that it is not lent again."""
        self.pgconn, self._closed_by_borrower = CLOSED, True
        if backend := self.backend:
            backend.session.mark(Health.FAILED)
            backend.slot.shut(cancel=self.turns.locked())

    def disown(self) -> None:
        """End without touching the connection: the backend's finalizer sees to its slot."""
        self.phase, self.backend, self.pgconn = ENDED, None, CLOSED

    def give_up_backend(self) -> Backend | None:
        """End for good, and leave the backend to the caller."""
        backend, self._owner = self.backend, None
        self.end()
        return backend

    def end(self) -> runtime.Signal | None:
        """End for good. Gives what to wait on for `reset=` to finish."""
        backend, owner = self.backend, self._owner
        self.phase, self.backend, self.pgconn = ENDED, None, CLOSED
        if backend is None or self._pid != getpid():
            return None
        if self.turns.locked() or self.sync_pipeline or self.transaction.two_phase:
            backend.interrupt()
        return owner.release(backend, self.deadline.total) if owner else None


def _only_undoes(query: object) -> bool:
    """A statement that rolls back or closes is never refused for its tenant."""
    return closes_cursor.get() or (isinstance(query, str) and bool(_ONLY_UNDOES.fullmatch(query)))


def _leaves_doubt(error: Exception) -> bool:
    """A session that the server ended for being idle had not begun to read the statement."""
    was_idle = getattr(error, "sqlstate", None) in ("57P05", "25P03")
    lost_answer = is_connection_loss(error) or from_pooler(error)
    return lost_answer and not (was_idle or isinstance(error, NeverRan))
