"""Whose borrow Django's connection has: a request's, a job's or a thread's."""

import sys
import threading
from contextvars import ContextVar
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ._borrow import Borrow
    from .base import DatabaseWrapper


class Owner:
    borrows: dict["DatabaseWrapper", "Borrow"]

    def return_borrows(self) -> None:
        """One that is inside a transaction stays with Django's connection, until that is closed."""
        while self.borrows:
            wrapper, borrow = self.borrows.popitem()
            if wrapper.borrow is not borrow:
                borrow.end()
            elif not borrow.in_transaction:
                wrapper.return_connection()

    def close_connections(self) -> None:
        for wrapper, borrow in list(self.borrows.items()):
            if wrapper.borrow is borrow:
                wrapper.close()
        self.return_borrows()


class Job(Owner):
    """Work that a request gave to another thread. It ends when its copy of the context does."""

    def __init__(self) -> None:
        self.borrows, self.thread = {}, threading.get_ident()

    def __del__(self) -> None:
        """In any thread, so it leaves Django's connection alone."""
        for borrow in self.borrows.values():
            if not (sys.is_finalizing() or borrow.in_transaction or borrow.conn.borrow.is_detached):
                borrow.end()


class Thread(Owner):
    """Kept in a thread-local, so it ends with its thread or greenlet."""

    def __init__(self) -> None:
        self.borrows = {}

    def __del__(self) -> None:
        for wrapper, borrow in self.borrows.items():
            if not (sys.is_finalizing() or wrapper.allow_thread_sharing):
                borrow.end()


_job: ContextVar[Job | None] = ContextVar("agensgraph_django_job", default=None)


def current_job() -> Job:
    job = _job.get()
    if job is None or job.thread != threading.get_ident():
        _job.set(job := Job())
    return job
