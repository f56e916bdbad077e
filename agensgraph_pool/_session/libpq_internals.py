"""Two calls of libpq that never wait, made without letting go of the interpreter's lock.

psycopg lets go of it for each, and a borrow makes some forty. Among threads every one is a chance
to be switched out, and together they cost more than the rest of the borrow.
"""

import sys
import sysconfig
from collections.abc import Sequence
from ctypes import PyDLL, c_char_p, c_int, c_void_p
from typing import Any

from psycopg import pq
from psycopg.pq.abc import PGconn


def _function(name: str, *argument_types: Any) -> Any:
    """From the libpq that psycopg's extension is linked to. None where there is nothing to gain."""
    if pq.__impl__ == "python" or sysconfig.get_config_var("Py_GIL_DISABLED"):
        return None
    if function := getattr(PyDLL(sys.modules[pq.PGconn.__module__].__file__), name, None):
        function.argtypes = argument_types
    return function


_is_busy = _function("PQisBusy", c_void_p)
_send = _function("PQsendQueryPrepared", c_void_p, c_char_p, c_int, *[c_void_p] * 3, c_int)


class _KeepingTheLock:
    """The address is read for each call, since another thread may free the connection."""

    def __init__(self, pgconn: PGconn) -> None:
        self._pgconn = pgconn

    def is_busy(self) -> Any:
        return _is_busy(self._pgconn.pgconn_ptr)

    def send_query_prepared(self, name: bytes, values: Sequence[bytes] | None) -> None:
        # psycopg converts the values, and raises what a failure means.
        if values or not _send(self._pgconn.pgconn_ptr, name, 0, None, None, None, 0):
            self._pgconn.send_query_prepared(name, values)


Calls = PGconn | _KeepingTheLock


def keeping_the_lock(pgconn: PGconn) -> Calls:
    """Stands in for those two methods of `pgconn`. For a thread alone, its own are quicker."""
    return _KeepingTheLock(pgconn) if _is_busy and _send else pgconn
