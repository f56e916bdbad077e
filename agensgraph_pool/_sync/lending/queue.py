# Generated from _async/lending/queue.py by `make sync`. Edit that file, not this one.
"""Who gets which backend next: a stack of idle backends, and a line of waiters.

The stack is empty whenever someone waits, so nobody overtakes the line.
"""

import threading
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from copy import copy
from math import inf
from time import monotonic

from ..._claim import Claim
from ..._policy.admission import Admission
from ..._runtime import threads as runtime
from ...errors import Overloaded, PoolClosed
from ..backend import Backend

Answer = Backend | Exception


class Waiter:
    __slots__ = ("_signal", "asked_at", "budget", "claim", "outcome")

    def __init__(self, asked_at: float, budget: float, claim: Claim) -> None:
        """`budget` is infinite for a waiter that must not be shed."""
        self.asked_at, self.budget, self.claim = asked_at, budget, claim
        self.outcome: Answer | None = None
        self._signal = runtime.Signal()

    def answer(self, outcome: Answer) -> None:
        self.outcome = outcome
        self._signal.set()

    def take_outcome(self) -> Answer | None:
        outcome, self.outcome = self.outcome, None
        return outcome

    def wait(self, expires_at: float) -> runtime.Outcome[None]:
        return self._signal.wait(expires_at)


class Queue:
    def __init__(self, name: str, on_idle: Callable[[], None]) -> None:
        """`on_idle` is called for the next idle backend after each `watch_idle()`."""
        self.name = name
        self.closed = False
        self.idle: list[Backend] = []
        self.pop = self.idle.pop
        """Takes the backend that came back last, with no lock, or raises IndexError."""
        self.waiters: OrderedDict[Waiter, None] = OrderedDict()
        self._on_idle, self._watches_idle = on_idle, True
        self._lock = threading.RLock()
        self._admission, self._returned_at = Admission(), 0.0

    def join(self, waiter: Waiter, first: bool) -> Backend | None:
        """Gives an idle backend, or puts the waiter in line: `first` if its turn came before."""
        with self._lock:
            if self.closed:
                raise self._closed_error()
            if self.idle:
                with suppress(IndexError):
                    return self.pop()
            if not self.waiters:
                self._admission.reset()
            self.waiters[waiter] = None
            if first:
                self.waiters.move_to_end(waiter, last=False)
        return None

    def leave(self, waiter: Waiter) -> Answer | None:
        with self._lock:
            self.waiters.pop(waiter, None)
            return waiter.take_outcome()

    def give_way(self, waiter: Waiter, is_needed: Callable[[], object]) -> bool:
        """Leave the line if that is still needed, so that of several waiters only one does."""
        with self._lock:
            if leaves := waiter in self.waiters and bool(is_needed()):
                del self.waiters[waiter]
            return leaves

    def put_first(self, is_chosen: Callable[[Claim], bool]) -> None:
        with self._lock:
            for waiter in [it for it in reversed(self.waiters) if is_chosen(it.claim)]:
                self.waiters.move_to_end(waiter, last=False)

    def bring_up(self, is_wanted: Callable[[Backend], bool]) -> None:
        """Put the most recently used backend that is wanted on top of the stack."""
        backend = next(filter(is_wanted, self.idle[::-1]), None)
        if backend and [backend] != self.idle[-1:]:
            with self._lock, suppress(ValueError):  # Another thread has just lent it.
                self.idle.remove(backend)
                self.idle.append(backend)

    def in_line(self) -> list[Waiter]:
        with self._lock:
            return [*self.waiters]

    def is_quiet(self, seconds: float) -> bool:
        """Whether nothing has come back for so long."""
        return monotonic() - self._returned_at > seconds

    def unstick(self) -> None:
        """Free the lock after an interrupt, which from Python 3.14 can get past a `with`."""
        with suppress(RuntimeError):  # This thread does not hold it.
            self._lock.release()

    def offer(self, backend: Backend, *, returned_at: float = 0.0, cold: bool = False) -> bool:
        """Hand a backend to the first waiter, or put it on the stack. False once closed.

        `returned_at` is when a borrower gave it back. A `cold` one goes under the others.
        """
        if returned_at:
            self._returned_at = returned_at
        try:
            with self._lock:
                if self.waiters:
                    now = returned_at or monotonic()
                    if not returned_at:
                        self._admission.note_new_connection(now)
                    self._shed(now)
                    self.waiters.popitem(False)[0].answer(backend)
                    return True
                if self.closed:
                    return False
                self.idle.insert(0 if cold else len(self.idle), backend)
        except BaseException:
            self.unstick()
            raise
        if self._watches_idle:
            self._watches_idle = False
            self._on_idle()
        return True

    def watch_idle(self) -> None:
        self._watches_idle = True

    def _shed(self, now: float) -> None:
        """Refuse those at the head who are too late, for the sake of fresher ones behind them."""
        waiters = self.waiters
        head = next(iter(waiters))
        if head.budget == inf:
            return
        self._admission.note_head(now - head.asked_at, head.budget, now)
        while len(waiters) > 1 and self._admission.refuses(now - head.asked_at, head.budget):
            del waiters[head]
            head.answer(
                Overloaded(
                    f"the pool {self.name!r} is overloaded: with {len(waiters)} more borrowers "
                    "waiting, this one could not be served within its budget"
                )
            )
            head = next(iter(waiters))

    def take_idle(
        self, wanted: Callable[[Backend], bool] = bool, most: int | None = None
    ) -> list[Backend]:
        """Remove backends from the stack, the longest idle first."""
        taken = []
        for backend in [*filter(wanted, self.idle[:])][:most]:
            with suppress(ValueError):  # Another thread has just lent it.
                self.idle.remove(backend)
                taken.append(backend)
        return taken

    def close(self) -> None:
        with self._lock:
            self.closed = True
            self.fail(self._closed_error())

    def fail(self, error: Exception, is_chosen: Callable[[Claim], bool] = bool) -> None:
        """Give each waiter a copy of the error."""
        with self._lock:
            for waiter in [it for it in self.waiters if is_chosen(it.claim)]:
                del self.waiters[waiter]
                waiter.answer(copy(error))

    def _closed_error(self) -> PoolClosed:
        return PoolClosed(f"the pool {self.name!r} is closed")
