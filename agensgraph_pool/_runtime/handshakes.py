"""Connecting and cancelling, which libpq does in steps, on a socket that may change between them.

psycopg picks its way of waiting for those at import, before gevent may have patched it.
"""

import select
from contextlib import closing
from time import monotonic
from typing import TypeVar

import psycopg
from psycopg import generators
from psycopg.abc import PQGenConn
from psycopg.pq.abc import PGconn
from psycopg.waiting import Wait

from . import LONGEST_POLL, Expired, new_poller

T = TypeVar("T")

_CANCEL_TIMEOUT = 2.0


def handshake(steps: PQGenConn[T], expires_at: float) -> T:
    with closing(steps):
        try:
            descriptor, wanted = next(steps)
            while (seconds := expires_at - monotonic()) > 0:
                poller = new_poller()
                poller.register(descriptor, select.POLLIN if wanted == Wait.R else select.POLLOUT)
                if poller.poll(min(seconds, LONGEST_POLL) * 1000):
                    descriptor, wanted = steps.send(wanted)
        except StopIteration as done:
            return done.value  # type: ignore[no-any-return]
    raise Expired


def cancel(pgconn: PGconn) -> None:
    """PQcancel would wait for a silent peer without end, and keep the interpreter's lock."""
    request = pgconn.cancel_conn()
    try:
        request.start()
        handshake(generators.cancel(request), monotonic() + _CANCEL_TIMEOUT)
    except Expired:
        raise psycopg.errors.CancellationTimeout(
            f"the server did not answer the cancel request within {_CANCEL_TIMEOUT:g} s"
        ) from None
    finally:
        request.finish()
