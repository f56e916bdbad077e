# Generated from _async/handle/work.py by `make sync`. Edit that file, not this one.
"""A connection as a scope's `Work`: a dependency's own, or one in its `transaction()`."""

from ..._runtime import threads as runtime
from ..borrowing.borrow import ContextExit
from .connection import Connection


class ConnectionWork:
    is_async = runtime.IS_ASYNC

    def __init__(self, conn: Connection) -> None:
        self._conn, self._borrow = conn, conn.borrow
        self._exits: list[ContextExit] = []

    def is_pending(self) -> bool:
        borrow, follower = self._borrow, self._borrow.follower
        if borrow.claim.is_scopes_own:  # The request commits it, once its blocks have ended.
            return bool(borrow.transaction.depth) and not borrow.turns.excludes_caller()
        if borrow.has_ended or (borrow.managed and not borrow.claim.has_context):
            return False  # An engine's connection is its session's work.
        return borrow.has_uncommitted_write or bool(follower and follower.holds_work())

    def has_failed(self) -> bool:
        return False  # Its `with` raises a failed commit.

    def is_same(self, value: object) -> bool:
        return value is self._conn

    def rollback(self) -> None:
        if not self._borrow.claim.is_scopes_own:
            self._conn.rollback()

    def hold(self) -> None:
        self._borrow.exit_taker = self._exits.append

    def finish(self, commit: bool) -> None:
        self._borrow.exit_taker = None
        while self._exits:
            self._exits.pop()(None if commit else Exception)
