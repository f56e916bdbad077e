# Generated from _async/borrow.py by `make sync`. Edit that file, not this one.
"""`pool.connection()`: a borrow as a block."""

from time import monotonic
from typing import TYPE_CHECKING

from .._deadline import Deadline
from .._policy.holders import Holder
from .._runtime import blocking as runtime
from .connection import Connection

if TYPE_CHECKING:
    from .pool import ConnectionPool


_RESET_PATIENCE = 1.0


def wait_for_reset(done: runtime.Signal, conn: Connection) -> None:
    """A quick `reset=` has run when the return ends, and a slow one holds nobody up for long."""
    done.wait(min(conn._deadline.expires_at, monotonic() + _RESET_PATIENCE))


class Borrow:
    """Commits when its block ends, rolls back on an exception, and returns the connection."""

    __slots__ = ("_conn", "_deadline", "_graph", "_holder", "_pool", "_timeout")

    def __init__(
        self,
        pool: "ConnectionPool",
        timeout: float | None,
        deadline: Deadline | None,
        graph: str | None,
        holder: Holder,
    ) -> None:
        self._conn: Connection | None = None
        self._pool, self._timeout, self._deadline = pool, timeout, deadline
        self._graph, self._holder = graph, holder

    def __enter__(self) -> Connection:
        if self._conn:
            raise RuntimeError("this borrow is in use: call pool.connection() for each block")
        self._conn = self._pool._borrow(self._timeout, self._deadline, self._graph, self._holder)
        return self._conn

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        conn = self._conn
        assert conn
        try:
            if error_type is None:
                conn._finish()
        finally:
            reset = self._pool._end(conn)
            self._conn = None
        if reset and (error_type is None or issubclass(error_type, Exception)):
            wait_for_reset(reset, conn)

    def __del__(self) -> None:
        # A KeyboardInterrupt can land before __exit__ has done anything.
        if conn := getattr(self, "_conn", None):
            conn._disown()
