"""Ending the borrows that a finished thread, a finished job or a fork leaves behind."""

import os
import sys
import threading
from traceback import walk_stack
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

from asgiref.sync import SyncToAsync

if TYPE_CHECKING:
    from .base import DatabaseWrapper


class _Borrowers(WeakSet["DatabaseWrapper"]):
    """Dies with its thread. The wrappers are in cycles, and would wait for the collector."""

    def __init__(self) -> None:
        super().__init__()
        self.process = os.getpid()

    def __del__(self) -> None:
        # A fork ends the other threads in the child, where their sockets are still the parent's.
        if not sys.is_finalizing() and self.process == os.getpid():
            for wrapper in self:
                if not wrapper.allow_thread_sharing:
                    wrapper.abandon()


class _Thread(threading.local):
    def __init__(self) -> None:
        self.borrowers = _Borrowers()


_thread = _Thread()


def watch(wrapper: "DatabaseWrapper") -> None:
    _thread.borrowers.add(wrapper)


def end_with_side_job(wrapper: "DatabaseWrapper") -> None:
    """Under ASGI, error pages run in the loop's shared threads, which get no request signals."""
    if SyncToAsync.thread_sensitive_context.get(None) is None or is_kept_for_one_request():
        return
    if job := locals_of("_WorkItem.run"):
        job["self"].future.add_done_callback(lambda _: wrapper.close_if_idle())


def is_kept_for_one_request() -> bool:
    context = SyncToAsync.thread_sensitive_context.get(None)
    executor = context and SyncToAsync.context_to_thread_executor.get(context)
    return threading.current_thread() in getattr(executor, "_threads", ())


def locals_of(*callers: str) -> dict[str, Any] | None:
    frames = (frame for frame, _ in walk_stack(sys._getframe()))
    return next((it.f_locals for it in frames if it.f_code.co_qualname in callers), None)


def _after_fork() -> None:
    _thread.borrowers.process = os.getpid()
    for wrapper in _thread.borrowers:
        wrapper.abandon()


os.register_at_fork(after_in_child=_after_fork)
