"""What the client knows of a borrower's transaction, and what it has yet to send of it."""

from enum import IntEnum

from msgspec import Struct
from psycopg import pq

IDLE = int(pq.TransactionStatus.IDLE)
IN_TRANSACTION = int(pq.TransactionStatus.INTRANS)
ABORTED = int(pq.TransactionStatus.INERROR)


class Footprint(IntEnum):
    """The most that the open transaction may have done."""

    READ = 0
    """The server has shown that every statement only read, so its end need not be waited for."""
    UNKNOWN = 1
    WROTE = 2


class TransactionState(Struct):
    autocommit: bool
    begin: bytes
    footprint: Footprint = Footprint.READ
    depth: int = 0
    """How many `transaction()` blocks are open."""
    pending: tuple[bytes, ...] = ()
    """SAVEPOINT and RELEASE commands that will travel with the next statement."""
    savepoints: int = 0
    """How many statements have had one of the pool's, so that they could be tried again."""
    two_phase: object = None
    """psycopg's record of a two-phase transaction."""
    is_for_stream: bool = False
    """Whether the transaction is open only for a stream's cursor."""
    cursors: tuple[bytes, ...] = ()
    """The cursors of the unfinished streams."""
    deferred_error: Exception | None = None
    """The failure of a write that the borrower was no longer watching, for the next commit."""

    @property
    def read_only(self) -> bool:
        return b"READ ONLY" in self.begin

    def take_opening(self, status: int) -> list[bytes]:
        """The commands that must precede the next statement, which the caller is about to send."""
        pending, self.pending = self.pending, ()
        begins = status == IDLE and (self.depth or not self.autocommit)
        return [self.begin, *pending] if begins else [*pending]

    def take_savepoint(self, most: int) -> bool:
        """With one snapshot for the whole transaction, a retry would meet the same conflict."""
        if self.savepoints >= most or b"REPEATABLE" in self.begin or b"SERIALIZABLE" in self.begin:
            return False
        self.savepoints += 1
        return True

    def withdraw(self, command: bytes) -> bool:
        """Take back this very command, if no statement has carried it to the server."""
        if unsent := bool(self.pending) and self.pending[-1] is command:
            self.pending = self.pending[:-1]
        return unsent

    def forget_cursor(self, name: bytes) -> bool:
        """Whether the cursor was open."""
        was_open, self.cursors = name in self.cursors, tuple(c for c in self.cursors if c != name)
        return was_open

    def note(self, footprint: Footprint) -> None:
        if footprint > self.footprint:
            self.footprint = footprint

    def end(self) -> Footprint:
        footprint = self.footprint
        self.footprint, self.pending, self.savepoints = Footprint.READ, (), 0
        return footprint


NO_OPENING = TransactionState(True, b"")
"""For a statement of the pool's own, which joins an open transaction but begins none."""
