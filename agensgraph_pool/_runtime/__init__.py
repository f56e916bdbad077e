"""Waiting, locking and background work. `tasks` and `threads` offer the same names."""

import select
import socket
from contextlib import suppress
from os import dup
from select import POLLIN, POLLOUT

import psycopg
from psycopg.pq.abc import PGconn
from psycopg.waiting import Ready, Wait

from ..errors import ConfigurationError

LONGEST_POLL = 86_400.0


class Expired(Exception):
    """A wait ran out of time."""


def new_poller() -> "select.poll":
    """select.poll is looked up at each use, since gevent may patch it after this import."""
    if not hasattr(select, "poll"):
        raise ConfigurationError(
            "the pool waits with select.poll(), which eventlet's monkey patching removes: "
            "use gevent, threads or asyncio"
        )
    return select.poll()


class BaseWatcher:
    """Watches a connection through a descriptor of its own, which libpq cannot close under it."""

    def __init__(self, pgconn: PGconn) -> None:
        self.pgconn = pgconn
        self.socket = socket.socket(fileno=dup(pgconn.socket))
        self._poller = new_poller()
        self._poller.register(self.socket, POLLIN)

    def __del__(self) -> None:
        if own := getattr(self, "socket", None):
            own.close()

    def readable(self) -> bool:
        """A resting session is silent, so anything to read is a farewell or a failed reset."""
        return bool(self._poller.poll(0))

    def receive(self) -> bool:
        """Hand libpq what has arrived. It tells of a loss itself, after the server's last words."""
        try:
            self.pgconn.consume_input()
        except psycopg.OperationalError:
            return False
        return True

    def _poll_for(self, wanted: int, seconds: float) -> int:
        self._poller.modify(self.socket, POLLOUT | (POLLIN if wanted & Wait.R else 0))
        try:
            events = sum(event for _, event in self._poller.poll(seconds * 1000))
        finally:
            self._poller.modify(self.socket, POLLIN)
        return (Ready.W if events & POLLOUT else 0) | (Ready.R if events & ~POLLOUT else 0)

    def unwatch(self) -> None:
        pass

    def hang_up(self) -> None:
        """End the connection and wake whoever waits on it. Safe from any thread."""
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)
