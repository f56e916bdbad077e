# Generated from _async/borrow.py by `make sync`. Edit that file, not this one.
"""A borrow: one use of one connection, with one budget and one tenant.

Every operation takes a turn, in which the borrow has a backend that is ready for it. A commit that
returns has committed, a rollback cannot fail, and the end never suspends.
"""

import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from copy import deepcopy
from enum import Enum
from os import getpid
from time import monotonic
from typing import Any, NoReturn, Protocol, TypeVar
from weakref import ref

import psycopg
from msgspec.structs import replace
from psycopg import pq
from psycopg.abc import PQGen
from psycopg.pq.abc import PGresult

from .._claim import Claim
from .._deadline import Deadline
from .._policy import queries
from .._policy.holders import name_of
from .._policy.options import Options
from .._policy.settings import Settings, Tenant
from .._query import Kind, Statement, settings_named
from .._runtime import Expired
from .._runtime import threads as runtime
from .._session.carried import Carried
from .._session.effects import effects_for
from .._session.failures import NeverRan
from .._session.framing import NESTED
from .._session.health import Health
from .._session.retries import Retries, as_retryable
from .._session.session import BAD, NO_EXTRAS, Extras, Rows, Session, rows_of
from .._session.transaction import ABORTED, IDLE, Footprint, TransactionState
from .._session.wire import Execution
from ..errors import (
    CommitTimeout,
    CommitUnknown,
    DeadlineExceeded,
    PoolerLimit,
    ReleasedConnection,
    TransactionAborted,
)
from ..http import is_connection_loss
from ..scope import current_scope
from . import carrying
from .backend import CLOSED, Backend
from .turns import Blocks, Turns

T = TypeVar("T")

logger = logging.getLogger("agensgraph_pool")


class Phase(Enum):
    HOOK = "a hook is running, whose work is not the borrower's"
    ACTIVE = "it holds one backend"
    DETACHED = "it takes a backend for each statement, stream or transaction"
    ENDED = "it is dead for good"


class Owner(Protocol):
    def attach(self, claim: Claim) -> runtime.Outcome[Backend]:
        """Another backend, on which the hooks have run."""

    def release(self, backend: Backend, budget: float) -> runtime.Signal | None:
        """Take one back without suspending. Gives what to wait on for `reset=` to finish."""


HOOK, ACTIVE, DETACHED, ENDED = Phase
_QUERY, _END = Kind.QUERY, Kind.END
_READ = Footprint.READ
_GRACE = 0.05
_LIVENESS_LASTS = 0.002
_LOOKS_INTO_CALLS = Extras(looks_into_calls=True)
_ONLY_OPENING = Execution(Statement(b"", Kind.BEGIN, reads_only=True))
_NO_ANSWER = "the deadline passed with no answer from the server"
CHANGED_ENCODING = (
    "the statement ran, but it changed client_encoding, so its rows cannot be read: leave it UTF8"
)
_ENDS_WITH_STATEMENT = (
    "each statement on this connection is a borrow of its own, as on a WebSocket or after the "
    "status line, so a local setting, a LISTEN, a session's lock or a temporary table would end "
    "with it. Use SET or settings=, put the work in `conn.transaction()`, or borrow from the pool"
)
_SETTINGS_LOST = (
    "the settings or the role that were set on this connection could not be kept when it went back "
    "to the pool, because its transaction had failed or ended, or a setting's name was not plain "
    "to see. Give them as settings=, or borrow anew and set them again"
)


class Borrow:
    # Most borrows never change these, so they cost nothing to make.
    statement_budget: float | None = None
    may_have_committed = False
    last_was_read = True
    carried: Carried | None = None
    merge_failed = False
    """Whether the last statement to fail had a MERGE, which may only have lost a race."""
    error_message = ""
    """The last statement's. libpq forgets it at the Sync that follows."""
    carries_stream = False
    """Whether the open transaction exists only to carry a stream."""
    _managed = _closed_by_borrower = False
    _pins = 0
    """Blocks and streams that need the backend to stay."""
    _cursors: tuple[bytes, ...] = ()
    _sync_pipeline: Callable[[], runtime.Outcome[None]] | None = None
    _unreported: psycopg.Error | None = None
    """The failure of a write that the borrower was no longer watching, for the next commit."""
    _ended_by: tuple[type[Exception], str] | None = None
    _sent_by_hook: list[bytes]
    _extras = NO_EXTRAS

    def __init__(
        self,
        owner: Owner | None,
        options: Options[Any],
        claim: Claim,
        backend: Backend,
        handle: "ref[Any]",
    ) -> None:
        """With no `owner` it cannot move to another backend, and its end gives this one up."""
        self.phase, self.options, self.claim, self.tenant = ACTIVE, options, claim, claim.tenant
        self._owner, self._handle, self._pid = owner, handle, getpid()
        self._follows = None if claim.deadline else claim.scope
        self.deadline = claim.deadline or claim.budget
        self.backend: Backend | None = backend
        self.pgconn, self.client, self.reports = backend.pgconn, backend.client, backend.reports
        self.transaction = TransactionState(self.client.autocommit, self.client.begin)
        self.turns = Turns()
        backend.slot.lend(claim, handle)

    # What it runs under.

    def current_deadline(self) -> Deadline:
        """A scope's deadline can be replaced, renewed or lifted while the borrow lasts."""
        if self._follows and not self.statement_budget:
            self.deadline = self._follows.deadline
        return self.deadline

    @property
    def renews_deadline(self) -> bool:
        return self._follows is not None and self._follows.renews_deadline

    def set_deadline(self, deadline: Deadline) -> None:
        self.deadline, self._follows = deadline, None

    def set_statement_budget(self, seconds: float | None) -> None:
        self.statement_budget = seconds

    def _wind_up_by(self) -> float:
        """Tidying gets a moment past the deadline, since giving up would cost the connection."""
        return max(self.deadline.expires_at, monotonic() + _GRACE)

    def use_graph(self, graph: str | None) -> None:
        self.tenant = Tenant(graph, self.tenant.settings)
        if self.carried:
            self.carried.override(["graph_path"])
        if self.backend:
            self.backend.session.state.forget_graph()

    def use_settings(self, settings: Settings) -> None:
        if self.carried:
            self.carried.override(name for name, _ in settings + self.tenant.settings)
        self.tenant = Tenant(self.tenant.graph, settings)

    def tenant_in_force(self) -> Tenant:
        if self.carried is None:
            return self.tenant
        if self.carried.is_lost:
            raise psycopg.ProgrammingError(_SETTINGS_LOST)
        self.carried.note_statement()
        return self.carried.applied_to(self.tenant)

    @property
    def managed(self) -> bool:
        return self._managed or self.claim.is_block or self.claim.is_scopes_own

    def set_managed(self, managed: bool) -> None:
        self._managed = managed

    def run_one_statement(self, others_wait: bool) -> None:
        """The next statement is the only one, so it needs no BEGIN, and the reset can trail it."""
        backend, options, transaction = self.backend, self.options, self.transaction
        if backend is None or self.client.is_brought:
            return
        if backend.session.status == IDLE and transaction.begin == b"BEGIN":
            transaction.set_autocommit(True)
        # Unless a waiter will carry it, reset= must come first, or a retry would miss a hook.
        trails = not (others_wait or options.reset or options.setup or backend.reconfigures)
        self._extras = Extras(self.deadline.total if trails else 0.0)

    # Its condition.

    @property
    def status(self) -> int:
        return self.backend.session.status if self.backend else IDLE

    @property
    def is_detached(self) -> bool:
        return self.phase is DETACHED

    @property
    def is_running(self) -> bool:
        return self.backend is not None and self.turns.locked()

    @property
    def in_pipeline(self) -> bool:
        return self._sync_pipeline is not None

    @property
    def has_ended(self) -> bool:
        if self._pid != getpid():  # A forked child shares the parent's socket.
            self.disown()
        return self.phase is ENDED

    @property
    def closed(self) -> bool:
        if self.has_ended or self.pgconn is CLOSED:
            return True
        return self.backend is not None and self.backend.session.broken

    @property
    def broken(self) -> bool:
        return self.closed and not (self.phase is ENDED or self._closed_by_borrower)

    def check_live(self) -> None:
        if self.phase is ENDED:
            raise ReleasedConnection

    def check_usable(self) -> None:
        if not self.closed:
            return
        self.check_live()
        if self._ended_by and self._sync_pipeline:
            # psycopg touches the connection as it unwinds, which must not hide the first error.
            raise self._ended_by[0](self._ended_by[1])
        if self.backend and self.backend.session.health is Health.INTERRUPTED:
            raise psycopg.OperationalError(
                "the connection was closed because a statement on it was interrupted: borrow anew"
            )
        raise psycopg.OperationalError("the connection is closed")

    def check_between_transactions(self, attribute: str) -> None:
        self.check_live()
        if self.transaction.depth or (self.status != IDLE and not self.carries_stream):
            raise psycopg.ProgrammingError(
                f"can't change {attribute!r} in a transaction: commit or roll back first"
            )

    def check_may_end(self, action: str) -> None:
        self.check_live()
        if self.transaction.two_phase:
            raise psycopg.ProgrammingError(
                f"{action}() cannot end a two-phase transaction: use tpc_commit()"
            )
        if self.transaction.depth and not self.turns.excludes_caller():
            raise psycopg.ProgrammingError(
                f"{action}() is not allowed inside a transaction() block, which ends by itself: "
                "leave the block, or raise psycopg.Rollback"
            )

    # Turns.

    def enter_turn(self) -> Backend:
        turns = self.turns
        if not (turns.block is None and turns.try_acquire()):
            self._wait_for_turn()
        try:
            if self.statement_budget:
                if not self._pins and self.status == IDLE:
                    self.deadline = Deadline(self.statement_budget)
            elif self._follows:
                self.deadline = self._follows.deadline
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
        """A turn to end a transaction, which needs no working backend."""
        if not ((past_blocks or self.turns.block is None) and self.turns.try_acquire()):
            self._wait_for_turn(past_blocks)
        self.current_deadline()

    def _wait_for_turn(self, past_blocks: bool = False) -> None:
        self.check_live()
        renewed = monotonic() + (self.statement_budget or 0)
        self.turns.wait(max(self.current_deadline().expires_at, renewed), past_blocks)

    def leave_turn(self) -> None:
        if self.phase is DETACHED and not self._pins and self.status == IDLE:
            if self.carried:
                self.carried.forget_names()  # What was not read by now was rolled back.
            self._let_go()
        elif self._sync_pipeline and not self.closed:
            self.pgconn.enter_pipeline_mode()  # Each exchange of ours ends by leaving it.
        self.turns.release()

    def pin(self) -> None:
        self._pins += 1

    def unpin(self) -> None:
        self._pins -= 1
        if self.turns.try_acquire():
            self.leave_turn()

    def enter_block(self) -> Blocks:
        self.pin()
        self.transaction.enter_block()
        return self.turns.open_block()

    def leave_block(self, blocks: Blocks) -> None:
        self.transaction.leave_block()
        self.turns.close_block(blocks)
        self.unpin()

    def set_pipeline(self, sync: Callable[[], runtime.Outcome[None]] | None) -> None:
        self._sync_pipeline = sync

    def _make_ready(self) -> Backend:
        """Prove the backend alive, or take another where the borrow has nothing on it to lose."""
        if self.has_ended or self.pgconn is CLOSED:
            self.check_usable()
        if (backend := self.backend) is None:
            return self._replace_backend()
        session = backend.session
        was_broken, checks = session.broken, self.options.check_connections and not session.used
        if not (was_broken or self._sync_pipeline):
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
        is_between = session.state.shared and session.status == IDLE and not self._pins
        moves = (is_between and session.health is not Health.INTERRUPTED) or not (
            was_broken or session.used
        )
        if not (moves and self._owner):
            self.check_usable()
        return self._replace_backend()

    def _replace_backend(self) -> Backend:
        assert self._owner
        self._let_go()
        if self.carried and self.carried.is_lost:
            raise psycopg.ProgrammingError(_SETTINGS_LOST)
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
                backend = self._replace_backend()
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
            kind, message = self._ended_by = (
                CommitTimeout if late else CommitUnknown,
                f"{cause} before the server answered a commit, so its outcome is unknown: "
                "check whether the change is stored before you repeat it",
            )
            raise kind(message) from (None if late else error)
        self.check_live()
        if late:
            self._ended_by = DeadlineExceeded, _NO_ANSWER
            raise DeadlineExceeded(_NO_ANSWER) from None
        try:
            raise error
        finally:
            del error  # A cycle through the traceback would keep a dropped handle's slot.

    # Statements.

    def run(
        self, backend: Backend, execution: Execution, opening: TransactionState | None = None
    ) -> PGresult:
        """Run a statement during a turn, again where nothing can be lost or repeated.

        `opening` stands in for the borrower's own choice of whether to begin a transaction.
        """
        statement, transaction = execution.statement, opening or self.transaction
        options = self.options
        if (options.on_query or options.tracer or options.slow_query) and execution.query:
            return self._run_observed(backend, execution, opening)
        if self._sync_pipeline or self.carries_stream:
            self.finish_other_work(backend)
        if statement.kind is _END:
            return self._run_end(backend, statement)
        is_plain = statement.kind is _QUERY and statement.reads_only and not statement.sets
        retries = None
        while True:
            session = backend.session
            untouched, first, pending = (
                not session.used,
                session.status == IDLE,
                transaction.pending,
            )
            alone = first and transaction.autocommit and not transaction.depth
            extras = self._extras
            if not is_plain or self.phase is HOOK:
                self.admit(session, statement, execution.values, not alone)
                extras = self._extras_for(session, statement)
            tenant = self.tenant_in_force() if self.carried else self.tenant
            expires_at = self.deadline.expires_at
            steps = session.run(execution, transaction, tenant, expires_at, extras)
            try:
                result = backend.drive(steps, expires_at)
                break
            except (Expired, psycopg.Error) as error:
                if alone and session.state.shared and getattr(error, "sqlstate", "") == "25001":
                    return self._run_unwrapped(backend, statement)
                retries = retries or Retries(self.deadline, self.options.patience)
                retries.note_failure()
                self.last_was_read = False
                undone = untouched and (not alone or session.stopped_before_commit)
                if first and self._may_move(error, statement, retries, undone, untouched):
                    session.mark(Health.READ_ONLY if session.health else Health.FAILED)
                    backend = self._replace_backend()
                elif first and self._may_repeat(error, statement, retries):
                    self._prepare_retry(backend, retries)
                else:
                    self._fail_statement(error, statement, alone)
                self.transaction.end()
                transaction.defer(*pending)
            except BaseException:
                if alone and not statement.reads_only:
                    self.note_commit()
                raise
        self.last_was_read, self.error_message = is_plain, ""
        if session.footprint or not is_plain:
            self._after_statement(backend, statement)
        if session.rows_unreadable and result.ntuples:
            raise psycopg.NotSupportedError(CHANGED_ENCODING)
        return result

    def ask(self, query: bytes, values: Sequence[bytes] | None = None) -> Rows:
        """Run a read of the pool's own, as a statement of this borrow."""
        backend = self.enter_turn()
        try:
            statement = Statement(query, _QUERY, reads_only=True)
            execution = Execution(statement, values, (0,) * len(values or ()))
            return rows_of(self.run(backend, execution))
        finally:
            self.leave_turn()

    def send_opening(self, backend: Backend) -> None:
        """Send the BEGIN and savepoints that would have travelled with the next statement."""
        self.run(backend, _ONLY_OPENING)

    def admit(self, session: Session, statement: Statement, values: Any, lasts: bool) -> None:
        """Note what a statement will leave behind, or refuse it if that cannot last."""
        if statement.kind is not _QUERY or statement.session_state or statement.sets:
            session.mark_used()
            session.state.admit(statement, lasts)
        if "setseed" in statement.calls or (statement.sets and b"seed" in statement.text.lower()):
            session.reset.distrust_seed()
        if self.phase is HOOK:
            self._sent_by_hook += [statement.text, *(bytes(it) for it in values or () if it)]
        elif statement.sets and (statement.session_state or self.phase is not DETACHED):
            self._carried().note_names(settings_named(statement, values), statement.session_state)
        elif self.phase is DETACHED and not lasts and (statement.sets or statement.session_state):
            raise psycopg.ProgrammingError(_ENDS_WITH_STATEMENT)

    def _carried(self) -> Carried:
        self.carried = self.carried or Carried()
        return self.carried

    def _extras_for(self, session: Session, statement: Statement) -> Extras:
        """What a function sets matters only to a borrow that will go on elsewhere."""
        looks = statement.calls and self._extras is NO_EXTRAS and self._goes_on_elsewhere(session)
        can_look = statement.kind is _QUERY and session.server.greeting.reads_functions
        return _LOOKS_INTO_CALLS if looks and can_look else self._extras

    def _goes_on_elsewhere(self, session: Session) -> bool:
        if self.phase is HOOK:
            return False
        return self.phase is DETACHED or self.claim.is_scopes_own or session.state.shared

    def note_unwatched(self, statement: Statement) -> None:
        """Nothing follows this statement to show what its functions did."""
        self.last_was_read = False
        if statement.calls and self.phase is not HOOK:
            self._carried().note_calls(statement.calls)

    def _after_statement(self, backend: Backend, statement: Statement) -> None:
        session = backend.session
        # Under a transaction of the pool's, the id may be that of an earlier borrow's write.
        wrote = session.footprint is Footprint.WROTE and session.framing is not NESTED
        if wrote or not statement.reads_only:
            self.last_was_read = False
            self.note_write(session)
        elif session.status != IDLE:
            self.transaction.note(Footprint.UNKNOWN)
        seen = None
        if session.function_settings is None and statement.calls:
            self.note_unwatched(statement)
        elif session.function_settings:
            seen = self._carried().note_functions(session.function_settings)
        if session.status == IDLE:
            self.keep_settings(backend, seen)

    def keep_settings(self, backend: Backend, seen: dict[str, str] | None = None) -> None:
        """A statement has committed by itself, and the next may run on another connection."""
        carried, shared = self.carried, backend.session.state.shared
        if not (carried and (carried.names or carried.functions)):
            return
        if self.phase is DETACHED and not shared:
            seen = carrying.read_settings(backend, carried, self._wind_up_by())
            carried.committed(seen, leaves_connection=True)
        elif shared and (seen is not None or carried.functions):
            carried.committed(seen, leaves_connection=True)
        carried.note_statement()

    def note_write(self, session: Session) -> None:
        if session.status == IDLE:
            self.note_commit()
        else:
            self.transaction.note(Footprint.UNKNOWN if self.phase is HOOK else Footprint.WROTE)

    def note_transaction_ended(self) -> None:
        """psycopg may have ended it, as a script can."""
        if not self.transaction.depth:
            self.transaction.end()

    def note_commit(self) -> None:
        """A hook's work does not make the borrower's unsafe to repeat."""
        if self.phase is not HOOK:
            self.may_have_committed = True
            for scope in (self.claim.scope, current_scope()):
                if scope:
                    scope.note_commit()

    def _may_move(
        self,
        error: Exception,
        statement: Statement,
        retries: Retries,
        undone: bool,
        untouched: bool,
    ) -> bool:
        """Whether to send the statement again, on another connection.

        `undone` says that it was the borrow's first and cannot have committed, which matters even
        for a read: a view can write.
        """
        if not (self._owner and self.backend):
            return False
        session = self.backend.session
        if isinstance(error, NeverRan):
            return untouched or session.state.shared
        if session.health is Health.READ_ONLY:  # A connection made since then may find a primary.
            return undone and self.backend.opened_at < retries.began
        rereads = undone and retries.failures == 1 and self.options.check_connections
        return rereads and statement.reads_only and is_connection_loss(error)

    def _may_repeat(self, error: Exception, statement: Statement, retries: Retries) -> bool:
        if not isinstance(error, psycopg.Error) or self._sync_pipeline or self.closed:
            return False
        return retries.may_repeat(error, statement, self.options.guard_updates)

    def _prepare_retry(self, backend: Backend, retries: Retries) -> None:
        self.roll_back(backend)
        self.check_usable()
        runtime.sleep(retries.pause())
        self.check_live()

    def _fail_statement(self, error: Exception, statement: Statement, alone: bool) -> NoReturn:
        if self.status != IDLE:
            self.transaction.note(Footprint.UNKNOWN)
        self.note_failed(statement, error)
        try:
            if isinstance(error, NeverRan):
                raise psycopg.OperationalError(str(error)) from error
            self.fail(as_retryable(statement, error), alone and not statement.reads_only)
        finally:
            del error

    def note_failed(self, statement: Statement | None, error: Exception | None) -> None:
        result = getattr(error, "pgresult", None)
        self.error_message = result.get_error_message() if result else ""
        if error:
            self.merge_failed = bool(statement and statement.merges)

    def _run_end(self, backend: Backend, statement: Statement) -> PGresult:
        words = statement.commands[0].words
        if words[0] == b"prepare" and backend.session.framing is NESTED:
            raise PoolerLimit(
                "a transaction under rolled_back() is a savepoint, and cannot prepare"
            )
        if words[0] == b"prepare" or (b"chain" in words and b"no" not in words):
            if self.status == IDLE:  # Unlike a plain end, these need a transaction.
                if self.transaction.autocommit and not self.transaction.depth:
                    raise psycopg.errors.NoActiveSqlTransaction("no transaction is in progress")
                self.send_opening(backend)
                backend = self.backend or backend
            if words[0] == b"prepare":
                self.transaction.note(Footprint.WROTE)
        end = self.commit if effects_for(statement).commits else self.roll_back
        end(backend, statement.text)
        return backend.pgconn.make_empty_result(pq.ExecStatus.COMMAND_OK)

    def _run_unwrapped(self, backend: Backend, statement: Statement) -> PGresult:
        """VACUUM and its like refuse the transaction that a pooler makes us put around them."""
        session = backend.session
        if statement.cypher or session.state.local_settings or self.tenant_in_force().settings:
            raise PoolerLimit(
                "this statement cannot run in a transaction, and behind a pooler in transaction "
                "mode only a transaction carries the graph and settings. Connect directly for it, "
                'or give the pool pooler="session" if the pooler is in session mode'
            )
        self.note_commit()
        return self.exchange(backend, session.run_bare(statement.text))

    def _run_observed(
        self, backend: Backend, execution: Execution, opening: TransactionState | None
    ) -> PGresult:
        query, began = execution.query, monotonic()
        try:
            result = self.run(backend, replace(execution, query=None), opening)
        except BaseException as error:
            self.report(backend, query, began, error)
            raise
        self.report(backend, query, began, None)
        return result

    def report(
        self, backend: Backend, query: object, began: float, error: BaseException | None
    ) -> None:
        """Tell `on_query`, `slow_query=` and the tracer of a statement."""
        options, seconds = self.options, monotonic() - began
        is_slow = options.slow_query is not None and seconds >= options.slow_query
        if not (is_slow or options.on_query or options.tracer):
            return
        event = queries.QueryEvent(
            query=queries.text_of(query),
            graph=self.tenant.graph or backend.session.state.baseline.graph or None,
            seconds=seconds,
            error=error,
            holder=name_of(self.claim.holder),
            pool=options.name,
            **backend.address,
        )
        if is_slow:
            queries.log_slow(event)
        if options.tracer:
            queries.tell(options.tracer.on_query, event)
        if options.on_query:
            queries.tell(options.on_query, event)

    # Streams.

    def open_cursor(self, name: bytes, owns_transaction: bool) -> None:
        self._cursors += (name,)
        self.carries_stream = owns_transaction
        self.pin()

    def close_cursor(self, name: bytes) -> None:
        """It is closed on the server along with whatever is sent next."""
        if name in self._cursors:
            self._cursors = tuple(each for each in self._cursors if each != name)
            if self.backend:
                self.backend.session.close_cursor_soon(name)

    def fetch(self, backend: Backend, execution: Execution) -> PGresult:
        """Unlike any other statement, a stream's own leaves its transaction open."""
        carries, self.carries_stream = self.carries_stream, False
        try:
            return self.run(backend, execution, TransactionState(True, b""))
        finally:
            self.carries_stream = carries

    def report_at_commit(self, error: psycopg.Error) -> None:
        self._unreported = error

    def finish_other_work(self, backend: Backend) -> None:
        """Finish what is under way in a pipeline, and the transaction that only a stream needs."""
        if self._sync_pipeline:
            self._sync_pipeline()
        self.end_stream_transaction(backend)

    def end_stream_transaction(self, backend: Backend) -> None:
        if self.carries_stream:
            self.carries_stream = False
            (self.roll_back if self.status == ABORTED else self.commit)(backend)

    # Ending a transaction.

    def end_transaction(self, commit: bool) -> None:
        if unreported := self._unreported:
            self._unreported = None
            if commit:
                self.end_transaction(commit=False)
                raise unreported
        self.take_turn(past_blocks=False)
        try:
            if self.has_ended:
                raise ReleasedConnection
            if backend := self.backend:
                self.end_in_turn(backend, commit)
        finally:
            self.leave_turn()

    def end_in_turn(self, backend: Backend, commit: bool) -> None:
        if self._sync_pipeline or self.carries_stream:
            try:
                self.finish_other_work(backend)
            except psycopg.Error:
                if commit:
                    raise
        elif self._end_without_waiting(backend, commit):
            with suppress(psycopg.OperationalError):  # The next statement finds out.
                backend.pgconn.flush()  # Or its locks would be held until then.
            return
        (self.commit(backend) if commit else self.roll_back(backend))

    def _end_without_waiting(self, backend: Backend, commit: bool) -> bool:
        """A transaction that only read has nothing that its end could fail to store."""
        session, transaction = backend.session, self.transaction
        if transaction.footprint or session.status == IDLE or session.status == ABORTED:
            return False
        if session.health or self.carried or monotonic() >= self.deadline.expires_at:
            return False
        if session.state.shared and not self.options.keeps_connections:
            return False  # A pooler drops what a client sent just before it hung up.
        if transaction.pending:
            transaction.end()
        return self.pgconn.status != BAD and session.end_without_waiting(commit)

    def commit(self, backend: Backend, text: bytes | None = None) -> None:
        session, carried = backend.session, self.carried
        wrote = self.transaction.end() is Footprint.WROTE
        if session.status == IDLE:
            return
        if session.status == ABORTED:
            self.roll_back(backend)
            raise TransactionAborted
        seen = None
        if not (carried and (carried.names or carried.functions)):
            carried = None
        elif self._goes_on_elsewhere(session):
            seen = carrying.read_settings(backend, carried, self._wind_up_by())
        if session.broken:
            session.give_up_transaction()
            interrupted = session.health is Health.INTERRUPTED
            cause = "a statement was interrupted" if interrupted else "the connection was lost"
            raise psycopg.OperationalError(f"nothing was committed: {cause} first")
        if self.deadline.expired:
            self.roll_back(backend)
            raise DeadlineExceeded("nothing was committed: the deadline had passed")
        if backend.watcher.readable():
            self.exchange(backend, session.ask(b""))  # A loss now is no unknown outcome.
        self.exchange(backend, session.end(True, text), commits=wrote)
        if wrote:
            self.note_commit()
        if carried and self._goes_on_elsewhere(session):
            carried.committed(seen, self.phase is DETACHED or session.state.shared)

    def roll_back(self, backend: Backend, text: bytes | None = None) -> None:
        session = backend.session
        self.transaction.end()
        if session.status != IDLE:
            self.undo(backend, session.end(False, text))
        if session.broken:
            session.give_up_transaction()

    def undo(self, backend: Backend, steps: PQGen[object]) -> None:
        """Rolling back never fails: where the server will not say so, closing does it."""
        if backend.session.broken:
            return
        try:
            backend.drive(steps, self._wind_up_by())
        except (Expired, psycopg.Error):
            backend.session.mark(Health.FAILED)
            backend.watcher.hang_up()

    def try_finish(self, commit: bool = True) -> bool:
        """End the transaction if that needs no waiting. The reset must follow, to flush it."""
        backend, transaction = self.backend, self.transaction
        if self._unreported or transaction.depth or transaction.two_phase or self.turns.locked():
            return False
        if backend is None or backend.session.status == IDLE:
            return self.phase is not ENDED
        if self._pins:
            return False
        if self._follows:
            self.current_deadline()
        return self._end_without_waiting(backend, commit)

    def finish(self) -> None:
        """Commit at the end of a borrow's block."""
        if not self._unreported:
            if self.backend is None:
                return self.check_live()
            for name in self._cursors:
                self.backend.session.close_cursor_soon(name)
            self.check_may_end("commit")
        if self.status != IDLE and not self.claim.is_scopes_own:
            self.carried = None  # Nothing follows that would need it.
        return self.end_transaction(commit=True)

    # Changes of phase.

    @contextmanager
    def in_hook(self) -> Iterator[list[bytes]]:
        """Gives the statements and values that the hook sends."""
        self.phase, self._sent_by_hook = HOOK, []
        try:
            yield self._sent_by_hook
        finally:
            if self.phase is HOOK:
                self.phase = ACTIVE

    def try_detach(self, commit: bool) -> bool:
        if self.phase is HOOK or self._has_unread_settings() or not self.try_finish(commit):
            return False
        self._become_detached()
        return True

    def detach(self, commit: bool) -> None:
        self.check_may_end("detach")
        if self.phase is HOOK:
            raise psycopg.ProgrammingError("a hook cannot detach() the connection it is setting up")
        try:
            if self._has_unread_settings():
                self._keep_all_settings(self._carried())
            self.end_transaction(commit)
        finally:
            self._become_detached()

    def _has_unread_settings(self) -> bool:
        if self.backend and self.backend.session.state.strayed:
            self._carried().note_names(["graph_path"], lasts=False)
        return bool(self.carried and (self.carried.names or self.carried.functions))

    def read_tenant(self) -> Tenant:
        """The graph and settings that the last statement ran under, however they were set."""
        self._has_unread_settings()
        carried = deepcopy(self._carried())
        if carried.names or carried.functions:
            self._keep_all_settings(carried)
        if carried.is_lost:
            raise psycopg.ProgrammingError(_SETTINGS_LOST)
        return carried.applied_to(self.tenant)

    def _keep_all_settings(self, carried: Carried) -> None:
        seen = None
        try:
            self.take_turn()
            try:
                if self.backend and not self._sync_pipeline:
                    seen = carrying.last_seen(self.backend, carried, self._wind_up_by())
            finally:
                self.leave_turn()
        finally:
            carried.keep_all(seen)

    def _become_detached(self) -> None:
        if self.phase is not ENDED:
            self.phase = DETACHED
            self.transaction.set_autocommit(True)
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

    def warn_of_lost_write(self) -> None:
        wrote = self.transaction.footprint is Footprint.WROTE and self.status != IDLE
        if wrote and not self.closed and sys.exception() is None:
            name = self.options.name
            logger.warning("pool %r rolled back a transaction left open at putconn()", name)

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
        if self.turns.locked() or self._sync_pipeline or self.transaction.two_phase:
            backend.interrupt()
        return owner.release(backend, self.deadline.total) if owner else None


def _leaves_doubt(error: Exception) -> bool:
    """A session that the server ended for being idle had not begun to read the statement."""
    was_idle = getattr(error, "sqlstate", None) in ("57P05", "25P03")
    return is_connection_loss(error) and not (was_idle or isinstance(error, NeverRan))
