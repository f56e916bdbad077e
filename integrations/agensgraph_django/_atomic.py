"""What `atomic()` must not do in silence, and the tenant that its callbacks run with."""

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from agensgraph_pool.errors import TransactionAborted
from agensgraph_pool.scope import Phase, Scope, current_scope

from . import _scopes, _testing
from .django_internals import PooledBackend

if TYPE_CHECKING:
    from ._checkout import Checkout

_LOST_WRITE = (
    "an error was caught inside atomic(), and has undone the block's earlier writes. To carry on "
    "after an error, put the call that may fail in an atomic() of its own. To give the writes up, "
    "call transaction.set_rollback(True)"
)
_CLOSED = (
    "the connection was closed inside atomic(), as close_old_connections() and Channels' "
    "database_sync_to_async do, and that has undone the block's writes"
)


class Transactions(PooledBackend):
    """Django marks a block for rollback when a `save()` fails, and at its end tells nobody."""

    checkout: "Checkout | None" = None
    _needs_rollback = _rollback_is_wanted = _had_state = False
    _marked_by: BaseException | None = None
    _lost_write: BaseException | None = None
    _begun: dict[str | None, tuple[int, BaseException | None]]
    """For the transaction (None) and each savepoint: the writes before it, and the error then."""

    @property
    def needs_rollback(self) -> bool:
        return self._needs_rollback

    @needs_rollback.setter
    def needs_rollback(self, value: bool) -> None:
        self._needs_rollback = value
        if value:
            self._marked_by = self._marked_by or sys.exception()

    def set_rollback(self, rollback: bool) -> None:
        super().set_rollback(rollback)
        self._rollback_is_wanted, self._marked_by = rollback, None
        _testing.after_set_rollback(self)

    def _begin(self, savepoint: str | None) -> None:
        if self.checkout:
            self._begun[savepoint] = self.checkout.borrow.writes, sys.exception()

    def _undo(self, savepoint: str | None) -> None:
        error, is_wanted = self._marked_by, self._rollback_is_wanted
        self._marked_by, self._rollback_is_wanted = None, False
        if not (self.checkout and savepoint in self._begun):
            return
        borrow, (writes, handled) = self.checkout.borrow, self._begun[savepoint]
        # While the block is still marked, the program itself is rolling back to a savepoint.
        is_quiet = is_wanted or self._needs_rollback or sys.exception() is not handled
        if borrow.forget_writes_since(writes) and not is_quiet:
            self._lost_write = error

    def _report_lost_write(self) -> None:
        """A request may yet answer with an error status, which hides nothing."""
        error, self._lost_write = self._lost_write, None
        lost = TransactionAborted(_LOST_WRITE)
        lost.__cause__ = error
        request = _scopes.served_here()
        if not (request and request.target and request.phase is Phase.OPEN):
            raise lost
        request.lost_write = lost

    def close(self) -> None:
        """Django lets the block end as though it had committed."""
        request, checkout = _scopes.served_here(), self.checkout
        has_write = self.in_atomic_block and checkout and checkout.borrow.has_uncommitted_write
        if request and has_write and not self._rollback_is_wanted:
            request.lost_write = TransactionAborted(_CLOSED)
        super().close()

    def set_autocommit(self, autocommit: bool, *args: Any, **kwargs: Any) -> None:
        super().set_autocommit(autocommit, *args, **kwargs)
        if not autocommit and (checkout := self.checkout):
            self._begun, self._marked_by, self._rollback_is_wanted = {}, None, False
            self._had_state = checkout.borrow.may_have_state or bool(checkout.borrow.carried)
            self._begin(None)
        elif self.checkout and self.checkout.conn.closed and not self._had_state:
            self.return_connection()  # Only the transaction was lost, so another can take over.
        if autocommit and self._lost_write:
            with self.wrap_database_errors:
                self._report_lost_write()

    def rollback(self) -> None:
        super().rollback()
        self._undo(None)

    def savepoint(self) -> str | None:
        if savepoint := super().savepoint():
            self._begin(savepoint)
        return savepoint

    def savepoint_rollback(self, sid: str) -> None:
        super().savepoint_rollback(sid)
        self._undo(sid)

    def savepoint_commit(self, sid: str) -> None:
        super().savepoint_commit(sid)
        if self._begun.pop(sid, None) and self._lost_write:
            self._report_lost_write()  # As the pool's class alone: atomic() swallows Django's here.

    def commit(self) -> None:
        """The commit ends a view's local role and settings, and its streamed body is yet to run."""
        checkout = self.checkout
        if checkout and (request := checkout.request) and request.bodies:
            self.validate_no_atomic_block()
            if request.phase is Phase.OPEN and checkout.conn.changed_settings:
                with self.wrap_database_errors:
                    checkout.detach()
        super().commit()

    def on_commit(self, func: Callable[[], object], robust: bool = False) -> None:
        # A callback with no tenant is wrapped only when it runs, since tests may look at it.
        if self.in_atomic_block and callable(func) and (tenant := _scopes.present_tenant()):
            func = _Callback(func, tenant)
        super().on_commit(func, robust)

    def run_and_clear_commit_hooks(self) -> None:
        self.run_on_commit = [
            (savepoints, func if isinstance(func, _Callback) else _Callback(func, {}), robust)
            for savepoints, func, robust in self.run_on_commit
        ]
        super().run_and_clear_commit_hooks()


class _Callback:
    """A callback with its tenant. It passes for the callback in `captureOnCommitCallbacks()`."""

    def __init__(self, callback: Callable[[], object], tenant: _scopes.Values) -> None:
        self.__wrapped__, self._tenant = callback, tenant

    def __call__(self) -> object:
        if _scopes.present_tenant() == self._tenant:
            return self.__wrapped__()
        with Scope(outer.deadline if (outer := current_scope()) else None, inherit=False) as scope:
            _scopes.give(scope, self._tenant, self._tenant)
            return self.__wrapped__()

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "__wrapped__"), name)

    def __eq__(self, other: object) -> bool:
        return other == self.__wrapped__

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)
