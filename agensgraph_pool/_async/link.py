"""One physical connection: the slot that psycopg-pool counts, and the link that a borrow owns."""

from collections.abc import Callable
from contextlib import suppress
from math import inf
from threading import Thread
from time import monotonic
from typing import TYPE_CHECKING, Any, Self, TypeVar
from weakref import ref

import psycopg
from psycopg import pq
from psycopg.abc import PQGen
from psycopg.pq.abc import PGconn, PGresult

from .._policy.holders import Holder
from .._protocol.session import BAD
from .._protocol.statements import StatementSession
from .._runtime import BaseWatcher, Expired
from .._runtime import awaiting as runtime

if TYPE_CHECKING:
    from .lender import AsyncLender

T = TypeVar("T")

CLOSED = pq.PGconn.connect_start(b"not a connection string")
"""What a dead handle and an abandoned slot point at."""
CLOSED.finish()

_CANCEL_TIMEOUT = 2.0


class AsyncSlot(psycopg.AsyncConnection[Any]):
    """The pool always holds the slot, and holds its link only while it rests.

    So whoever loses a link, at whatever point, sets off its finalizer, and the slot comes back.
    """

    watcher: runtime.Watcher
    resting: "AsyncLink | None" = None
    on_close: Callable[["AsyncSlot"], None] | None = None
    on_dropped: Callable[["AsyncSlot"], None] | None = None
    handle: "ref[Any] | None" = None
    holder: Holder = None
    lent_at = 0.0

    @classmethod
    async def connect(cls, conninfo: str = "", **kwargs: Any) -> Self:
        """psycopg-pool's way in: the pool's own dialling comes as a keyword."""
        slot: Self = await kwargs["supply"]()
        return slot

    @classmethod
    async def open_one(cls, conninfo: str, timeout: float) -> Self:
        # psycopg's connect() cannot wait less than two seconds, which is too long for a failover.
        try:
            slot = await cls._connect_attempt(conninfo, timeout=timeout)
        except psycopg.errors._WaitTimeout:
            raise psycopg.errors.ConnectionTimeout(f"no answer within {timeout:.2g} s") from None
        slot.watcher = runtime.Watcher(slot.pgconn)
        slot._pool = None
        return slot

    @staticmethod
    def _forward_notice(slot_ref: "ref[AsyncSlot]", notice: PGresult) -> None:
        if (slot := slot_ref()) and slot.handle:
            slot._notice_handler(slot.handle, notice)

    @staticmethod
    def _forward_notification(slot_ref: "ref[AsyncSlot]", notification: pq.PGnotify) -> None:
        if (slot := slot_ref()) and slot.handle:
            slot._notify_handler(slot.handle, notification)

    def forward_messages(self) -> None:
        """Send notices and notifications to whichever handle has the connection."""
        weak = ref(self)
        self.pgconn.notice_handler = lambda notice: AsyncSlot._forward_notice(weak, notice)
        self.pgconn.notify_handler = lambda note: AsyncSlot._forward_notification(weak, note)

    async def close(self) -> None:
        self.shut()

    def shut(self, *, cancel: bool = False) -> None:
        """Close without waiting. With `cancel`, also stop what the server is running."""
        pgconn, self.pgconn = self.pgconn, CLOSED
        self.resting = None
        if pgconn is not CLOSED:
            self.watcher.unwatch()
            if cancel and pgconn.status != BAD:
                Thread(target=_cancel_and_hang_up, args=(pgconn, self.watcher)).start()
            else:
                pgconn.finish()
                self.watcher.socket.close()
        if on_close := self.on_close:
            on_close(self)


def _cancel_and_hang_up(pgconn: PGconn, watcher: BaseWatcher) -> None:
    # In this order because PgBouncer cancels only for a client that is still connected. The
    # descriptors are left to their last reference, since another thread may still be using them.
    with suppress(psycopg.Error):
        canceller = pgconn.cancel_conn()
        canceller.start()
        steps = psycopg.generators.cancel(canceller)
        with suppress(psycopg.errors._WaitTimeout):
            psycopg.waiting.wait_conn(steps, interval=0.1, timeout=_CANCEL_TIMEOUT)
    watcher.hang_up()


class AsyncLink(StatementSession):
    def __init__(self, slot: AsyncSlot) -> None:
        super().__init__(slot.pgconn)
        self.slot = slot
        self.watcher = slot.watcher
        self.opened_at = self.heard_at = monotonic()
        self.expires_at = inf
        self.generation = 0
        self.lender: AsyncLender
        self.login = ""
        self.took = 0.0
        """The seconds that connecting took."""
        self.busy = False
        """Set for the length of an exchange, so one cut short at any point leaves it set."""
        self.interrupted = False
        self.cancels = 0
        """Cancel requests on their way, which must not meet the next borrower's statement."""
        self.client_state: tuple[tuple[str, Any], ...] = ()
        """The attributes that each handle starts with."""
        self.needs_configure = False
        self.reconfigures = False
        """Whether configure= leaves what a reset cannot restore, and so runs for each borrow."""

    @property
    def broken(self) -> bool:
        return self.interrupted or self.failed or self.pgconn.status == BAD

    async def drive(self, steps: PQGen[T], expires_at: float) -> T:
        """Run an exchange. One that does not reach its end costs the connection."""
        self.busy = True
        try:
            result = await self.watcher.drive(steps, expires_at)
        except psycopg.Error:
            self.busy = False
            raise
        except BaseException:
            self.interrupt()
            raise
        self.busy = False
        return result

    async def drive_own(self, steps: PQGen[T], expires_at: float) -> T:
        """Run an exchange of the pool's, for which lateness is just another failure."""
        try:
            return await self.watcher.drive(steps, expires_at)
        except Expired:
            self.failed = True
            raise psycopg.errors.ConnectionTimeout("the server stopped answering") from None

    def interrupt(self) -> None:
        self.interrupted = True
        self.slot.shut(cancel=True)

    def __del__(self) -> None:
        if on_dropped := self.slot.on_dropped:
            on_dropped(self.slot)
