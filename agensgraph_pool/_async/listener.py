"""`pool.listen()`: any number of subscribers, served from one connection outside the pool.

One worker does all of that connection's I/O, so a subscriber that is cancelled harms no other.
"""

import logging
import threading
from collections.abc import Callable
from contextlib import suppress
from copy import copy
from math import inf
from os import getpid
from time import monotonic
from typing import Any, Self, TypeVar

import psycopg
from psycopg import sql
from psycopg.abc import PQGen
from psycopg.waiting import Wait

from .._policy.notifications import Backlog, Notification
from .._policy.options import Options
from .._policy.stats import Stats
from .._runtime import Expired
from .._runtime import tasks as runtime
from .._session.restarts import ServerHistory
from ..errors import PoolClosed, PoolerLimit, PoolTimeout, ReleasedConnection
from ..http import describe, is_connection_loss
from ..scope import current_scope
from .backend import AsyncBackend
from .lending.connector import AsyncConnector

logger = logging.getLogger("agensgraph_pool")

T = TypeVar("T")

_TICK = 0.05
"""How often the worker looks up from its socket, to see whether the channels have changed."""
_PING_AFTER = 2.0
_TIMEOUT = 3.0
_LONGEST_PAUSE = 1.0
_DELIVERED_AT_ONCE = 50
_NEEDS_SESSION = (
    "listen() needs a server connection of its own, but a pooler in transaction mode would lose "
    "the notifications. Listen on a pool that connects directly, or, if the pooler is in session "
    'mode, say so with pooler="session"'
)


class AsyncSubscription:
    """Where the worker leaves one subscriber's notifications, and the subscriber waits for them."""

    def __init__(self, channels: frozenset[str], backlog: Backlog) -> None:
        self.channels = channels
        self.has_begun = False
        self.backlog = backlog
        self._error: Exception | None = None
        self._waiters: set[runtime.Signal] = set()
        # Reentrant, since the collector can close a subscriber's generator at any point.
        self._lock = threading.RLock()

    def deliver(self, notification: Notification) -> None:
        with self._lock:
            self.backlog.add(notification)
            self._wake()

    def confirm(self) -> None:
        """The server now listens on its channels. After the first time, there has been a gap."""
        with self._lock:
            for channel in sorted(self.channels) if self.has_begun else ():
                self.backlog.add(Notification(channel, missed=True))
            self.has_begun = True
            self._wake()

    def end(self, error: Exception) -> None:
        with self._lock:
            self._error = self._error or error
            self._wake()

    def _wake(self) -> None:
        while self._waiters:
            self._waiters.pop().set()

    async def wait_for(self, look: Callable[[], T], timeout: float) -> T | None:
        """The first true answer of `look`, or None after `timeout` seconds."""
        expires_at = monotonic() + timeout
        while True:
            with self._lock:
                if found := look():
                    return found
                if self._error:
                    raise copy(self._error)
                if monotonic() >= expires_at:
                    return None
                self._waiters.add(signal := runtime.Signal())
            try:
                await signal.wait(expires_at)
            finally:
                with self._lock:
                    self._waiters.discard(signal)


class AsyncListener:
    """A pool's listener in one process and on one loop. It is connected while anyone subscribes."""

    def __init__(self, options: Options[Any], stats: Stats, history: ServerHistory) -> None:
        self.pid, self._loop = getpid(), runtime.current_loop()
        self._options, self._history = options, history
        self._connector = AsyncConnector(options, stats, history, lambda: None, lambda _: None)
        self._subscribers: dict[str, set[AsyncSubscription]] = {}
        self._listening: set[str] = set()
        """The channels on which the server listens."""
        self._unconfirmed: set[AsyncSubscription] = set()
        """The subscriptions that wait for a LISTEN."""
        self._failure: str | None = None
        self._is_working = self._is_connected = self._is_closed = False
        self._lock = threading.RLock()

    def is_here(self) -> bool:
        return self.pid == getpid() and self._loop is runtime.current_loop()

    async def subscribe(self, subscription: AsyncSubscription) -> None:
        """Return once the server listens. It waits as long as a borrow would."""
        scope, name = current_scope(), self._options.name
        timeout = min(self._options.wait_limit, scope.deadline.remaining() if scope else inf)
        try:
            self._add(subscription)
            if not await subscription.wait_for(lambda: subscription.has_begun, timeout):
                reason = self._connector.failure or self._failure or "the server has not answered"
                raise PoolTimeout(
                    f"the pool {name!r} was not listening after {timeout:.2f} s: {reason}"
                )
        except BaseException:
            self.unsubscribe(subscription)
            raise

    def _add(self, subscription: AsyncSubscription) -> None:
        with self._lock:
            if self._is_closed:
                raise PoolClosed(f"the pool {self._options.name!r} is closed")
            for channel in subscription.channels:
                self._subscribers.setdefault(channel, set()).add(subscription)
            if subscription.channels <= self._listening:
                subscription.confirm()
            else:
                self._unconfirmed.add(subscription)
            if not self._is_working:
                runtime.spawn(self._work, f"{self._options.name}-listener")
                self._is_working = True

    def unsubscribe(self, subscription: AsyncSubscription, reason: Exception | None = None) -> None:
        if self.pid != getpid():
            return
        with self._lock:
            self._unconfirmed.discard(subscription)
            for channel in subscription.channels:
                self._subscribers.get(channel, set()).discard(subscription)
                if not self._subscribers.get(channel):
                    self._subscribers.pop(channel, None)
        subscription.end(reason or ReleasedConnection("this feed's block has ended"))

    def _refuse_newcomers(self, reason: Exception, channel: str | None = None) -> None:
        """End the subscriptions to `channel`, or to any, that have not begun."""
        with self._lock:
            for subscription in tuple(self._unconfirmed):
                if not subscription.has_begun and channel in (None, *subscription.channels):
                    self.unsubscribe(subscription, reason)

    async def close(self, timeout: float) -> None:
        with self._lock:
            self._is_closed = True
            closed = PoolClosed(f"the pool {self._options.name!r} is closed")
            for subscription in set().union(*self._subscribers.values()):
                self.unsubscribe(subscription, closed)
        expires_at = monotonic() + timeout
        while self._is_connected and monotonic() < expires_at:
            await runtime.sleep(0.002)

    # The worker.

    async def _work(self) -> None:
        while self._keeps_working():
            backend = await self._connector.keep_trying(self._is_wanted, urgent=lambda: True)
            if backend and not await self._use(backend):
                await runtime.sleep(_TICK if self._failure is None else _LONGEST_PAUSE)

    def _is_wanted(self) -> bool:
        return bool(self._subscribers) and self.pid == getpid()  # A greenlet outlives a fork.

    def _keeps_working(self) -> bool:
        with self._lock:
            self._is_working = self._is_wanted()
            return self._is_working

    async def _use(self, backend: AsyncBackend) -> bool:
        """Serve from one connection, and close it. False if it failed."""
        self._is_connected = True
        try:
            await self._serve(backend)
        except Exception as error:
            self._note_failure(error)
            return False
        finally:
            if self.pid == getpid():
                with self._lock:
                    self._listening.clear()
                    self._unconfirmed = set().union(*self._subscribers.values())
                backend.slot.shut()
            self._is_connected = False
        return True

    def _note_failure(self, error: Exception) -> None:
        """A lost connection is replaced at once. What a new one may not cure is remembered."""
        reason = str(error) if isinstance(error, PoolerLimit) else describe(error)
        if self._subscribers and reason != self._failure:
            logger.warning("pool %r is not listening, and retries: %s", self._options.name, reason)
        self._failure = None if is_connection_loss(error) else reason

    async def _serve(self, backend: AsyncBackend) -> None:
        if backend.session.state.shared:
            self._connector.forget_pooler()
            self._refuse_newcomers(refusal := PoolerLimit(_NEEDS_SESSION))
            raise refusal
        pinged_at = monotonic()
        while self.pid == getpid() and backend.generation == self._history.generation:
            has_changed = self._unconfirmed or len(self._listening) != len(self._subscribers)
            if (has_changed or not self._listening) and not await self._update_channels(backend):
                return
            # Ping even while notifications arrive: idle_session_timeout does not count those.
            if monotonic() - pinged_at > _PING_AFTER:
                await _run(backend, sql.SQL("SELECT 1"))
                pinged_at = monotonic()
            await self._deliver(backend)
            with suppress(Expired):
                await backend.watcher.drive(_receive(backend), monotonic() + _TICK)

    async def _deliver(self, backend: AsyncBackend) -> None:
        """One read can bring more than a queue holds, so the subscribers get turns in between."""
        for number, received in enumerate(iter(backend.pgconn.notifies, None), 1):
            channel = received.relname.decode(errors="replace")
            notification = Notification(channel, received.extra.decode(errors="replace"))
            with self._lock:
                for subscription in tuple(self._subscribers.get(channel, ())):
                    subscription.deliver(notification)
            if number % _DELIVERED_AT_ONCE == 0:
                await runtime.let_others_run()

    async def _update_channels(self, backend: AsyncBackend) -> bool:
        """Send each LISTEN and UNLISTEN that is due. False once nobody subscribes."""
        with self._lock:
            wanted = self._subscribers.keys() - self._listening
        added = {channel for channel in wanted if await self._listen(backend, channel)}
        with self._lock:
            self._listening |= added
            for subscription in [it for it in self._unconfirmed if it.channels <= self._listening]:
                self._unconfirmed.discard(subscription)
                subscription.confirm()
            unwanted = self._listening - self._subscribers.keys()
            self._listening -= unwanted  # From now on a newcomer to one waits for a LISTEN.
            if not self._subscribers:
                return False
        for channel in unwanted:
            await _run(backend, sql.SQL("UNLISTEN {}").format(sql.Identifier(channel)))
        self._failure = None
        return True

    async def _listen(self, backend: AsyncBackend, channel: str) -> bool:
        """A name that the database's encoding lacks must fail its own subscribers alone."""
        try:
            await _run(backend, sql.SQL("LISTEN {}").format(sql.Identifier(channel)))
        except psycopg.Error as error:
            if not is_connection_loss(error):
                self._refuse_newcomers(error, channel)
            if is_connection_loss(error) or channel in self._subscribers:
                raise
            return False
        return True


async def _run(backend: AsyncBackend, command: sql.Composable) -> None:
    await backend.drive_own(backend.session.run_bare(command.as_bytes()), monotonic() + _TIMEOUT)


def _receive(backend: AsyncBackend) -> PQGen[None]:
    """The watcher reads what arrives. Reading again raises if the connection has ended."""
    yield Wait.R
    backend.pgconn.consume_input()


class AsyncFeed:
    """`pool.listen()`: the notifications that arrive while it is entered.

    Entering waits for the pool's timeout or the scope's deadline. After that it has no deadline.
    """

    def __init__(
        self,
        find_listener: Callable[[], runtime.Outcome[AsyncListener]],
        subscription: AsyncSubscription,
    ) -> None:
        self._find_listener, self._subscription = find_listener, subscription
        self._listener: AsyncListener | None = None

    async def __aenter__(self) -> Self:
        if self._listener:
            raise RuntimeError("a feed is entered once: call pool.listen() for each block")
        self._listener = await self._find_listener()
        await self._listener.subscribe(self._subscription)
        return self

    async def __aexit__(self, *_: object) -> None:
        assert self._listener
        self._listener.unsubscribe(self._subscription)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Notification:
        with suppress(PoolClosed):
            if notification := await self.get():
                return notification
        raise StopAsyncIteration

    async def get(self, timeout: float | None = None) -> Notification | None:
        """The next notification, or None after `timeout` seconds. PoolClosed at the end."""
        if self._listener is None:
            raise RuntimeError("this feed is not listening: enter the block of pool.listen() first")
        if self._listener.pid != getpid():
            raise ReleasedConnection("this feed is the parent process's: call pool.listen() again")
        if timeout is not None and not timeout >= 0:
            raise ValueError(f"timeout must be at least 0 seconds, got {timeout!r}")
        take = self._subscription.backlog.take
        return await self._subscription.wait_for(take, inf if timeout is None else timeout)
