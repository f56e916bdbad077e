"""One server connection: the slot that the supply counts, and the backend that a borrow owns."""

import threading
from collections.abc import Callable
from contextlib import suppress
from math import inf
from time import monotonic
from typing import TYPE_CHECKING, Any, Self, TypeVar
from weakref import ref

import psycopg
from psycopg import generators, pq
from psycopg.abc import PQGen
from psycopg.pq.abc import PGconn

from .. import _psycopg_internals as psycopg_internals
from .._claim import Claim
from .._runtime import BaseWatcher, Expired, handshakes
from .._runtime import tasks as runtime
from .._session.health import Health
from .._session.session import Session
from .._session.wire import BAD

if TYPE_CHECKING:
    from .handle.connection import AsyncConnection

T = TypeVar("T")

CLOSED = pq.PGconn.connect_start(b"not a connection string")
"""What a dead handle and a closed slot point at."""
CLOSED.finish()

PING_TIMEOUT = 1.0
_REPORTED = b"""application_name client_encoding DateStyle default_transaction_read_only agversion
in_hot_standby integer_datetimes IntervalStyle is_superuser server_encoding server_version
session_authorization standard_conforming_strings TimeZone""".split()


class AsyncSlot:
    """The supply always holds the slot, and holds its backend only while that is idle.

    So whoever loses a backend, at whatever point, sets off its finalizer, and the slot comes back.
    """

    claim: Claim | None = None
    """Whom it is lent to."""
    handle: "ref[AsyncConnection] | None" = None
    lent_at = 0.0
    _on_dropped: "Watch | None" = None
    _on_closed: "Watch | None" = None

    def __init__(self, pgconn: PGconn) -> None:
        self.pgconn = pgconn
        self.watcher = runtime.Watcher(pgconn)
        weak = ref(self)
        psycopg_internals.forward_messages(pgconn, lambda: (slot := weak()) and slot.find_handle())

    @classmethod
    async def connect(cls, conninfo: str, supply: Callable[[], runtime.Outcome[Self]]) -> Self:
        """psycopg-pool calls this for a new connection, which `supply` makes."""
        return await supply()

    def find_handle(self) -> "AsyncConnection | None":
        return self.handle() if self.handle else None

    def lend(self, claim: Claim, handle: "ref[AsyncConnection] | None") -> None:
        self.claim, self.handle, self.lent_at = claim, handle, monotonic()

    def take_back(self) -> None:
        self.claim = self.handle = None

    def watch(self, on_dropped: "Watch | None", on_closed: "Watch | None") -> None:
        self._on_dropped, self._on_closed = on_dropped, on_closed

    def report_dropped(self) -> None:
        if on_dropped := self._on_dropped:
            on_dropped(self)

    async def close(self) -> None:
        self.shut()

    def shut(self, *, cancel: bool = False) -> None:
        """Close without waiting. With `cancel`, also stop what the server is running."""
        pgconn, self.pgconn = self.pgconn, CLOSED
        if pgconn is not CLOSED:
            self.watcher.unwatch()
            if cancel and pgconn.status != BAD:
                threading.Thread(target=_cancel_and_hang_up, args=(pgconn, self.watcher)).start()
            else:
                pgconn.finish()
                self.watcher.socket.close()
        if on_closed := self._on_closed:
            on_closed(self)


def _cancel_and_hang_up(pgconn: PGconn, watcher: BaseWatcher) -> None:
    # The cancel goes first, as PgBouncer cancels only for a client that is still connected. The
    # descriptors are left to their last reference, since another thread may still be using them.
    with suppress(psycopg.Error):
        handshakes.cancel(pgconn)
    watcher.hang_up()


Watch = Callable[[AsyncSlot], None]


class AsyncBackend:
    client: psycopg_internals.ClientState
    reports: dict[bytes, bytes | None]
    """The server's parameters as each borrow finds them."""

    def __init__(self, pgconn: PGconn) -> None:
        self.slot = AsyncSlot(pgconn)
        self.pgconn, self.watcher = pgconn, self.slot.watcher
        self.session = Session(pgconn)
        self.address: dict[str, Any] = {
            "database": pgconn.db.decode(),
            "host": pgconn.host.decode(),
            "port": int(pgconn.port or 5432),
        }
        self.opened_at = self.heard_at = self.returned_at = monotonic()
        self.expires_at = inf
        self.generation = 0
        self.exchanges = 0
        """How many are under way, with cancel requests. One that is cut short stays counted."""
        self.reconfigures = self.needs_configure = False
        """Whether configure= leaves what a reset cannot restore, and so runs for each borrow."""

    @classmethod
    async def open(cls, conninfo: str, timeout: float) -> Self:
        try:
            return cls(await runtime.handshake(generators.connect(conninfo), monotonic() + timeout))
        except Expired:
            raise psycopg.errors.ConnectionTimeout(f"no answer within {timeout:.2g} s") from None

    def set_client(self, client: psycopg_internals.ClientState, reconfigures: bool = False) -> None:
        self.client, self.reconfigures = client, reconfigures
        self.needs_configure = client.needs_configure
        self.reports = {name.lower(): self.pgconn.parameter_status(name) for name in _REPORTED}

    def enter_service(self, generation: int, lifetime: float) -> None:
        self.generation, self.expires_at = generation, self.opened_at + lifetime
        self.heard_at = self.returned_at = monotonic()

    def note_return(self, now: float) -> None:
        """A borrow has used it, and its reset is sent."""
        self.heard_at = self.returned_at = now
        self.needs_configure = self.reconfigures or self.client.needs_configure

    def note_configured(self) -> None:
        self.needs_configure = self.client.needs_configure

    async def drive(self, steps: PQGen[T], expires_at: float) -> T:
        """Run an exchange. One that does not reach its end costs the connection."""
        self.exchanges += 1
        try:
            result = await self.watcher.drive(steps, expires_at)
        except psycopg.Error:
            self.exchanges -= 1
            raise
        except BaseException:
            self.interrupt()
            raise
        self.exchanges -= 1
        return result

    async def drive_own(self, steps: PQGen[T], expires_at: float) -> T:
        """Run an exchange of the pool's, for which lateness is just another failure."""
        try:
            return await self.watcher.drive(steps, expires_at)
        except Expired:
            self.session.mark(Health.FAILED)
            raise psycopg.errors.ConnectionTimeout("the server stopped answering") from None

    async def ping(self, expires_at: float = inf) -> None:
        """Make a round trip, in at most half of the time left: a new connection may be needed."""
        now = monotonic()
        timeout = min(PING_TIMEOUT, max(0.02, (expires_at - now) / 2))
        try:
            await self.drive_own(self.session.settle(), now + timeout)
        except psycopg.Error:
            raise
        except BaseException:
            self.interrupt()
            raise
        self.heard_at = monotonic()

    def interrupt(self) -> None:
        self.session.mark(Health.INTERRUPTED)
        self.slot.shut(cancel=True)

    def __del__(self) -> None:
        if slot := getattr(self, "slot", None):
            slot.report_dropped()
