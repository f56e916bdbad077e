"""Noticing the end of a thread or of a job, which get no request signals."""

import sys
import threading
from collections.abc import Callable
from contextvars import ContextVar

from . import asgiref_hooks


class Job:
    """Work in one thread. It ends when its block does, or when nothing refers to it any more."""

    def __init__(self) -> None:
        self.thread = threading.get_ident()
        self._callbacks: dict[object, Callable[[], None]] = {}

    def on_end(self, key: object, callback: Callable[[], None]) -> None:
        """A callback replaces the one that had its key."""
        self._callbacks[key] = callback

    def __enter__(self) -> None:
        self._outer, _running.job = _running.job, self

    def __exit__(self, *_: object) -> None:
        _running.job = self._outer
        self._end()

    def __del__(self) -> None:
        if self._callbacks and not sys.is_finalizing():
            self._end()

    def _end(self) -> None:
        while self._callbacks:
            self._callbacks.popitem()[1]()


class _Running(threading.local):
    job: Job | None = None


_running = _Running()
_job_of_context: ContextVar[Job | None] = ContextVar("agensgraph_django_job", default=None)


def current_job() -> Job:
    """The `sync_to_async` call, or else the copy of a context, as `asyncio.to_thread` makes."""
    job = _running.job or _job_of_context.get()
    if job is None or job.thread != threading.get_ident():
        _job_of_context.set(job := Job())
    return job


def on_thread_end(callback: Callable[[], None]) -> object:
    """Call it when this thread or greenlet ends. The caller must keep the result until then."""
    local = threading.local()
    local.job = Job()
    local.job.on_end(None, callback)
    return local


asgiref_hooks.around_sync_to_async(Job)
