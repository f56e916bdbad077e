"""The sync pools wait in poll() and on locks, and work in threads.

gevent may patch the standard library after this import, so its names are looked up at each use.
"""

import queue
import select
import sys
import threading
import time
from collections.abc import Callable
from contextvars import Context
from functools import partial
from time import monotonic
from typing import Annotated, Any, Generic, TypeAlias, TypeVar

from psycopg.abc import PQGen
from psycopg.waiting import Ready, Wait

from . import LONGEST_POLL, BaseWatcher, Expired
from .handshakes import handshake

__all__ = ["handshake"]

A = TypeVar("A")
T = TypeVar("T")
Outcome: TypeAlias = Annotated[T, "given at once"]

IS_ASYNC = False
_READ, _READY_TO_READ = Wait.R, Ready.R


current_loop: Callable[[], Any] = partial(getattr, select, "poll", None)
"""What the process waits with. Once gevent replaces it, a pool's threads can no longer serve."""


def is_running(loop: object) -> bool:
    return False


def spawn(work: Callable[[], object], name: str) -> None:
    threading.Thread(target=Context().run, args=(work,), name=name, daemon=True).start()


def forbids_workers() -> bool:
    """In uWSGI's master, a thread that holds the interpreter's lock at a fork hangs the child."""
    uwsgi = sys.modules.get("uwsgi")
    return uwsgi is not None and uwsgi.worker_id() == uwsgi.mule_id() == 0


def join_workers(pool_name: str, timeout: float) -> None:
    ends_at = monotonic() + timeout
    for thread in threading.enumerate():
        if thread.name.startswith(f"{pool_name}-") and thread is not threading.current_thread():
            thread.join(max(0.0, ends_at - monotonic()))


def sleep(seconds: float) -> None:
    time.sleep(seconds)


def current_worker() -> object:
    return threading.get_ident()


def waits_for(worker: object, other: object, holds_for_scope: bool) -> bool:
    """A framework moves a request between threads, and waits for each that carries its context."""
    return holds_for_scope


def without_context(work: Callable[[], object]) -> None:
    Context().run(work)


def let_others_run() -> None:
    """The interpreter switches threads by itself."""


def resolve(function: Callable[[], Any]) -> Any:
    return function()


def within(expires_at: float, work: Callable[[A], T], argument: A) -> T:
    """A thread cannot be interrupted, so the work is found late only once it returns."""
    result = work(argument)
    if monotonic() >= expires_at:
        raise Expired
    return result


def flush_soon(pgconn: object) -> None:
    """Never needed: a thread flushes before it hands a connection to another."""


def _seconds_until(expires_at: float) -> float:
    return max(0.0, min(expires_at - monotonic(), threading.TIMEOUT_MAX))


class Watcher(BaseWatcher):
    def drive(self, steps: PQGen[T], expires_at: float) -> T:
        poll = self._poller.poll
        try:
            wanted = next(steps)
            while True:
                if (seconds := expires_at - monotonic()) > LONGEST_POLL:
                    seconds = LONGEST_POLL
                elif seconds <= 0:
                    raise Expired
                if wanted != _READ:
                    wanted = steps.send(self._poll_for(wanted, seconds))
                elif poll(seconds * 1000):
                    self.receive()
                    wanted = steps.send(_READY_TO_READ)
        except StopIteration as done:
            return done.value  # type: ignore[no-any-return]


class Mutex:
    __slots__ = ("_lock", "_owner", "locked", "release")

    def __init__(self) -> None:
        self._lock = lock = threading.Lock()
        self.locked, self.release, self._owner = lock.locked, lock.release, 0

    def try_acquire(self) -> bool:
        if self.locked():
            return False
        # The owner is set first, so that a KeyboardInterrupt after the acquire leaves it known.
        self._owner = caller = threading.get_ident()
        if self._lock.acquire(False):
            return True
        if self._owner == caller:
            self._owner = 0
        return False

    def acquire(self, expires_at: float) -> None:
        if not self.try_acquire():
            if not self._lock.acquire(timeout=_seconds_until(expires_at)):
                raise Expired
            self._owner = threading.get_ident()

    def held_by_caller(self) -> bool:
        """Whether this thread has the lock, so that waiting for it would never end."""
        return self._owner == threading.get_ident() and self.locked()


class Signal:
    """Set once, awaited once."""

    __slots__ = ("_lock",)

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._lock.acquire()

    def set(self) -> None:
        self._lock.release()

    def wait(self, expires_at: float) -> None:
        self._lock.acquire(timeout=_seconds_until(expires_at))


class Inbox(Generic[T]):
    """A queue that can be fed from any thread, and from a finalizer."""

    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[T] = queue.SimpleQueue()
        self.put = self._queue.put

    def get(self, timeout: float | None = None) -> T | None:
        try:
            return self._queue.get(timeout=timeout)
        except queue.Empty:
            return None


class Block:
    """Threads share a transaction block, since a framework may move one request between them."""

    def excludes_caller(self) -> bool:
        return False

    def wait_for_end(self, expires_at: float) -> None:
        pass

    def close(self) -> None:
        pass
