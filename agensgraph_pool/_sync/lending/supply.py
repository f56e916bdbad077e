# Generated from _async/lending/supply.py by `make sync`. Edit that file, not this one.
"""How many connections exist. This is the only caller of psycopg-pool.

A supply offers backends to the queue, and fills again the slot of each that is discarded. What a
finalizer or a return must not do itself goes to its one worker.
"""

import logging
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from math import inf
from time import monotonic
from typing import Any

import psycopg
import psycopg_pool

from ..._policy import discards
from ..._policy.discards import Discard
from ..._policy.options import Options
from ..._policy.stats import Stats
from ..._runtime import threads as runtime
from ..._session.ending import nest
from ...errors import PoolClosed, PoolTimeout
from ..backend import Backend, Slot
from .connector import Connector
from .queue import Queue

logger = logging.getLogger("agensgraph_pool")

Chore = Callable[[], runtime.Outcome[None]]

_NEVER = 1e9
_SERVING_WITHIN = 0.1
_SPARE_AFTER = 5.0


class Supply(ABC):
    lends_again = True
    replaces = True
    """Whether a connection can be retired without losing anything."""

    def __init__(
        self,
        options: Options[Any],
        stats: Stats,
        queue: Queue,
        connector: Connector,
    ) -> None:
        self.slots: set[Slot] = set()
        """Every open connection, lent or not."""
        self._options, self._stats, self._queue, self._connector = options, stats, queue, connector
        self._taken: set[Slot] = set()
        """The slots that have to be freed once they are closed."""
        self._resting: dict[Slot, Backend] = {}
        self._chores = runtime.Inbox[Chore | None]()

    @property
    @abstractmethod
    def size(self) -> int:
        """The connections that exist or are being made."""

    @property
    def most(self) -> float:
        return self._options.max_size or inf

    @property
    def resting(self) -> int:
        """The idle connections that psycopg-pool has, and the queue has not."""
        return len(self._resting)

    @property
    def ready(self) -> int:
        """The connections that are lent, or can be at once."""
        return len(self._taken & self.slots)

    @property
    def on_the_way(self) -> int:
        """How many waiters will be served without any borrow ending."""
        return self.resting

    @abstractmethod
    def _serve(self) -> None:
        """Get connections on their way to the waiters, if there is room for them."""

    def _free(self, slot: Slot) -> None:
        """Give up a slot, so that it can be filled again."""
        self._serve()

    def trim(self) -> bool:
        """Take from the queue what is not needed there. Gives whether to look again later."""
        for backend in () if self.lends_again else self._queue.take_idle():
            self.discard(backend, discards.NOT_KEPT)
        return False

    def start(self, first: Backend | None, seconds: float) -> None:
        """`first` is the connection that opening the pool made, in `seconds`."""
        if first:
            first.slot.shut()
        runtime.spawn(self._work, f"{self._options.name}-supply")

    def _work(self) -> None:
        while chore := self._chores.get():
            chore()

    def demand(self) -> None:
        """Called when a borrower joins the line."""
        self._chores.put(self._serve)

    def hand_over(self) -> list[Backend]:
        """Give up the connections that must outlive this opening of the pool."""
        return []

    def take_over(self, backend: Backend) -> None:
        backend.watcher = backend.slot.watcher = runtime.Watcher(backend.pgconn)  # On this loop.
        self._adopt(backend.slot)
        self.offer(backend)

    def recall(self) -> None:  # noqa: B027
        """Bring every idle connection into the queue."""

    def resize(self) -> None:
        self._chores.put(self._serve)

    def close(self, timeout: float) -> None:
        self._chores.put(None)

    def _is_urgent(self) -> bool:
        """Whether someone waits whom no returning connection is serving."""
        return bool(self._queue.waiters) and self._queue.is_quiet(_SERVING_WITHIN)

    def _adopt(self, slot: Slot) -> None:
        """Take charge of a slot, so that it comes back even if its backend is lost."""
        self.slots.add(slot)
        self._taken.add(slot)
        slot.watch(self._reclaim, self.slots.discard)

    def offer(self, backend: Backend, cold: bool = False) -> None:
        if not self._queue.offer(backend, cold=cold):
            self.discard(backend, discards.NOT_KEPT)

    def retire_excess(self, backend: Backend) -> None:
        """Close a connection that `resize()` has made one too many."""
        self.discard(backend, discards.NOT_KEPT)

    def discard(self, backend: Backend, reason: Discard) -> None:
        self._discard_slot(backend.slot, reason, cancel=bool(backend.exchanges))

    def _discard_slot(self, slot: Slot, reason: Discard, cancel: bool = False) -> None:
        slot.shut(cancel=cancel)
        self._chores.put(partial(self._free_once, slot))
        if reason.counter:
            self._stats.add(reason.counter)
        name = self._options.name
        logger.log(reason.level, "pool %r discarded a connection: %s", name, reason.reason)

    def _reclaim(self, slot: Slot) -> None:
        """Called by a finalizer, at any moment and in any thread, so it may take no lock."""
        self._chores.put(partial(self._discard_dropped, slot))

    def _discard_dropped(self, slot: Slot) -> None:
        if slot in self._taken:
            self._discard_slot(slot, discards.DROPPED)

    def _free_once(self, slot: Slot) -> None:
        """A slot is reported twice: by its discard, and by its backend's finalizer."""
        if slot in self._taken:
            self._taken.remove(slot)
            self._free(slot)


class _Unwanted(psycopg.OperationalError):
    """The pool closed while psycopg-pool was waiting for a connection."""


def _is_news(record: logging.LogRecord) -> bool:
    """psycopg-pool would log again, without the reason, each discard that we have logged."""
    args = record.args if isinstance(record.args, tuple) else ()
    return not any(isinstance(arg, Slot | _Unwanted) for arg in args)


logging.getLogger("psycopg.pool").addFilter(_is_news)


class KeepingSupply(Supply):
    """psycopg-pool opens the connections, and closes the spare ones that are handed back to it.

    Only the worker borrows from it: it serves first-in-first-out, which leaves the warmest idle,
    and a KeyboardInterrupt inside it would lose a slot. Expiry and drain are the lender's alone.
    """

    _store: psycopg_pool.ConnectionPool[Any]

    def start(self, first: Backend | None, seconds: float) -> None:
        options = self._options
        self._first = [first] if first and options.min_size else []
        self._store = psycopg_pool.ConnectionPool(
            connection_class=Slot,
            kwargs={"supply": self._make},
            open=False,
            name=options.name,
            min_size=options.min_size,
            max_size=options.max_size,
            max_lifetime=_NEVER,
            max_idle=options.max_idle,
            num_workers=options.num_workers,
        )
        if self._first:
            self._connector.count(seconds)
        super().start(None if self._first else first, seconds)
        runtime.without_context(self._store.open)  # Its workers would keep our scope.

    def _work(self) -> None:
        try:
            super()._work()
        except BaseException:
            # The loop is ending, and psycopg-pool's scheduler can outlive its own cancellation.
            self._queue.close()
            self._store.close(0.1)
            raise

    @property
    def size(self) -> int:
        return self._store.get_stats()["pool_size"]

    def _make(self) -> Slot:
        try:
            backend: Backend | None = self._first.pop()
        except IndexError:
            backend = self._connector.keep_trying(self._is_open, self._is_urgent)
        if backend is None:
            raise _Unwanted
        self._put_to_rest(backend)
        self.slots.add(backend.slot)
        self.demand()
        return backend.slot

    def _is_open(self) -> bool:
        return not self._queue.closed

    def _put_to_rest(self, backend: Backend) -> None:
        backend.watcher.unwatch()
        backend.slot.watch(None, self._forget)
        self._resting[backend.slot] = backend
        self._taken.discard(backend.slot)

    def _forget(self, slot: Slot) -> None:
        self.slots.discard(slot)
        self._resting.pop(slot, None)

    def demand(self) -> None:
        if self._resting or len(self.slots) != self._options.max_size:
            super().demand()

    def _serve(self) -> None:
        options, store, waiters = self._options, self._store, self._queue.waiters
        while self._resting and (waiters or len(self._taken) < options.min_size):
            if not self._wake_one():
                return
        size = self.size
        being_made = size - len(self.slots)
        more = min(len(waiters), options.num_workers, options.max_size - len(self.slots))
        if more > being_made and self._is_open():
            # psycopg-pool grows by one at a time for its own waiters, but at once to its min_size.
            store.resize(min(size + more - being_made, options.max_size), options.max_size)
            store.resize(options.min_size, options.max_size)

    def _wake_one(self) -> bool:
        """Move a resting connection into the queue. False once the pool is closed."""
        if not self._store.get_stats()["pool_available"]:
            # A connection is about to arrive. Waiting for it in getconn() would grow the pool.
            runtime.sleep(0.0005)
            return self._is_open()
        with suppress(PoolTimeout, PoolClosed):
            slot = self._store.getconn(0.01)
            self._adopt(slot)
            self.offer(self._resting.pop(slot), cold=True)
        return self._is_open()

    def _free(self, slot: Slot) -> None:
        self._store.putconn(slot)

    def retire_excess(self, backend: Backend) -> None:
        """psycopg-pool would replace a closed connection, but closes an open one too many."""
        self._put_to_rest(backend)
        self.slots.discard(backend.slot)
        self._chores.put(partial(self._hand_back_excess, backend))

    def _hand_back_excess(self, backend: Backend) -> None:
        with suppress(psycopg.Error):
            backend.drive_own(backend.session.settle(), monotonic() + 0.1)
        if backend.session.broken:
            backend.slot.shut()
        self._store.putconn(backend.slot)

    def trim(self) -> bool:
        spare_since = monotonic() - min(_SPARE_AFTER, self._options.max_idle / 2)
        spares = len(self._taken) - self._options.min_size
        if spares <= 0:
            return False

        def is_spare(backend: Backend) -> bool:
            return backend.returned_at < spare_since and not backend.session.wire.unread

        for backend in self._queue.take_idle(is_spare, spares):
            self._put_to_rest(backend)
            self._chores.put(partial(self._free, backend.slot))
        return bool(self._queue.idle)

    def recall(self) -> None:
        done = runtime.Signal()

        def wake_all() -> None:
            try:
                while self._resting and self._wake_one():
                    pass
            finally:
                done.set()

        self._chores.put(wake_all)
        done.wait(monotonic() + 1)

    def resize(self) -> None:
        self._store.resize(self._options.min_size, self._options.max_size)
        if (excess := len(self.slots) - self._options.max_size) > 0:
            self.recall()
            for backend in self._queue.take_idle(most=excess):
                self.retire_excess(backend)
        super().resize()

    def close(self, timeout: float) -> None:
        super().close(timeout)
        self._store.close(timeout)
        while self._first:
            self._first.pop().slot.shut()


class NullSupply(Supply):
    """A new connection for each borrow. Workers connect, so no borrower outstays its deadline."""

    lends_again = False

    def start(self, first: Backend | None, seconds: float) -> None:
        self._connecting = 0
        self._counting = threading.RLock()
        super().start(first, seconds)

    @property
    def size(self) -> int:
        with self._counting:  # A new connection is in both counts for a moment.
            return len(self.slots) + self._connecting

    @property
    def on_the_way(self) -> int:
        return 0 if self._connector.failure else int(min(self.most - len(self.slots), _NEVER))

    def _serve(self) -> None:
        with self._counting:
            missing = int(min(len(self._queue.waiters) - self._connecting, self.most - self.size))
            self._connecting += max(0, missing)
        for _ in range(missing):
            runtime.spawn(self._connect, f"{self._options.name}-connect")

    def _connect(self) -> None:
        backend = None
        try:
            if backend := self._connector.keep_trying(self._has_waiters, self._is_urgent):
                backend = self._ready(backend)
        finally:
            with self._counting:
                if backend:
                    self._adopt(backend.slot)
                    self.offer(backend)
                self._connecting -= 1
        if self._queue.waiters:
            self._serve()

    def _ready(self, backend: Backend) -> Backend | None:
        backend.session.wire.set_prepares(False)  # Nothing here is used often enough to repay it.
        return backend

    def _has_waiters(self) -> bool:
        return bool(self._queue.waiters)


class SandboxSupply(NullSupply):
    """One connection for every borrow, in a transaction that is never committed."""

    lends_again, replaces, most = True, False, 1

    def _ready(self, backend: Backend) -> Backend | None:
        try:
            backend.drive_own(nest(backend.session), monotonic() + 5)
        except psycopg.Error:
            backend.slot.shut()
            return None
        return backend

    def hand_over(self) -> list[Backend]:
        """A test seeds rows on one event loop, and its client reads them on another."""
        for backend in (backends := self._queue.take_idle()):
            backend.watcher.unwatch()
            backend.slot.watch(None, None)
            self.slots.discard(backend.slot)
        return backends
