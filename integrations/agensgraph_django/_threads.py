"""Ending the borrows that a finished thread or a fork leaves behind."""

import os
import sys
import threading
from typing import TYPE_CHECKING
from weakref import WeakSet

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


def _after_fork() -> None:
    _thread.borrowers.process = os.getpid()
    for wrapper in _thread.borrowers:
        wrapper.abandon()


os.register_at_fork(after_in_child=_after_fork)
