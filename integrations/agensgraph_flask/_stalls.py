"""Noticing a client that has stopped reading, while the server's thread is stuck writing to it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import TIMEOUT_MAX, Lock, Timer
from time import monotonic


class StallWatch:
    """Calls `on_stall` if one piece takes over `seconds` to send. The pieces share a timer."""

    def __init__(self, seconds: float, on_stall: Callable[[], None]) -> None:
        self._seconds, self._on_stall = min(seconds, TIMEOUT_MAX), on_stall
        self._lock = Lock()
        self._due: float | None = None
        self._timer: Timer | None = None

    @contextmanager
    def sending(self) -> Iterator[None]:
        with self._lock:
            self._due = monotonic() + self._seconds
            if not self._timer:
                self._check_in(self._seconds)
        try:
            yield
        finally:
            with self._lock:
                self._due = None

    def close(self) -> None:
        with self._lock:
            self._due = None
            if self._timer:
                self._timer.cancel()

    def _check_in(self, seconds: float) -> None:
        self._timer = Timer(seconds, self._check)
        self._timer.daemon = True
        self._timer.start()

    def _check(self) -> None:
        with self._lock:
            self._timer = None
            if self._due and (left := self._due - monotonic()) > 0:
                self._check_in(left)
            elif self._due:
                self._on_stall()
