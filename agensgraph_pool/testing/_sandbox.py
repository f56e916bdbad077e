"""Rolling back whatever a test writes through a pool."""

from collections.abc import Iterator
from contextlib import contextmanager

from ..pool import AsyncConnectionPool, ConnectionPool


@contextmanager
def rolled_back(pool: ConnectionPool | AsyncConnectionPool) -> Iterator[None]:
    """Serve every borrow from one connection, in a transaction that is never committed.

    The pool may be open or not yet open, on any loop. Borrows take turns.
    """
    pool.set_sandboxed(True)
    try:
        yield
    finally:
        pool.set_sandboxed(False)
