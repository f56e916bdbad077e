"""Whose checkout Django's connection has: a request's, an executor call's or a thread's.

One thread may work for several owners in turn, and what one has set must not reach another.
"""

import sys
import threading
from contextvars import ContextVar
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ._checkout import Checkout
    from .base import DatabaseWrapper


class Owner:
    checkouts: dict["DatabaseWrapper", "Checkout"]


class ExecutorCall(Owner):
    """Work that a request gave to another thread. It ends when its copy of the context does."""

    def __init__(self) -> None:
        self.checkouts, self.thread = {}, threading.get_ident()

    def __del__(self) -> None:
        """This runs in any thread, so it leaves Django's connection alone."""
        for checkout in self.checkouts.values():
            if not (sys.is_finalizing() or checkout.in_transaction or checkout.borrow.is_detached):
                checkout.end()


class Thread(Owner):
    """A thread or a greenlet outside any request. It is kept in a thread-local, and so ends."""

    def __init__(self) -> None:
        self.checkouts = {}

    def __del__(self) -> None:
        for wrapper, checkout in self.checkouts.items():
            if not (sys.is_finalizing() or wrapper.allow_thread_sharing):
                checkout.end()


_call: ContextVar[ExecutorCall | None] = ContextVar("agensgraph_django_call", default=None)


def current_executor_call() -> ExecutorCall:
    call = _call.get()
    if call is None or call.thread != threading.get_ident():
        _call.set(call := ExecutorCall())
    return call
