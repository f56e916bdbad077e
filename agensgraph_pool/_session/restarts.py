"""What counts as an outage, a restart or a failover."""

import re
from collections import deque
from itertools import count
from typing import NamedTuple

import psycopg

from ..errors import ConfigurationError, GraphNotFound, PoolTimeout

# A crash keeps the start time but resets the statistics. Hex keeps DateStyle and TimeZone out.
IDENTITY_COLUMNS = b"""pg_catalog.pg_is_in_recovery(),
    pg_catalog.encode(pg_catalog.timestamptz_send(pg_catalog.pg_postmaster_start_time()), 'hex'),
    pg_catalog.encode(
        pg_catalog.timestamptz_send((pg_catalog.pg_stat_get_archiver()).stats_reset), 'hex')"""

# libpq gives no SQLSTATE for a failed attempt to connect, so its words have to tell.
_OUTAGE = re.compile(
    # The network.
    r"Is the server running|(resolve|translate) host|closed the connection|closed unexpectedly"
    r"|could not (receive|send)|Connection reset|SSL SYSCALL|unexpected eof|timeout expired"
    # A server that is starting, stopping or full, or not yet in the role that was asked for.
    r"|the database system is|terminating connection|not (currently )?accepting|could not fork"
    r"|too many c|connection slots|is a standby|in hot standby|session is (not )?read-only"
    # A pooler that is full, or has no server.
    r"|max_client_conn|server login has been failing(?!.*(password|does not exist))"
    r"|cannot connect to server|(query_wait|client_login)_timeout|server (conn crashed|shutting)"
    r"|failed to create a backend"
)


def is_outage(error: Exception) -> bool:
    """Whether waiting can cure a failure to connect, as it cannot a wrong password or option."""
    if isinstance(error, PoolTimeout | psycopg.errors.ConnectionTimeout):
        return True
    is_of_setup = isinstance(error, ConfigurationError | GraphNotFound)
    return not is_of_setup and bool(_OUTAGE.search(str(error)))


class Identity(NamedTuple):
    """One run of one server in one role."""

    is_standby: bool
    started: str
    statistics_reset: str
    address: str


def identity_from(row: list[str], address: str) -> Identity:
    return Identity(row[0] == "t", row[1], row[2], address)


class ServerHistory:
    """The servers that a pool has met, and its generation, which rises at each new one.

    Replicas behind one address are each news only once.
    """

    def __init__(self) -> None:
        self.generation = 0
        self.met_primary = False
        self._generations = count(1)
        self._met: deque[Identity] = deque(maxlen=64)
        self._generation_when_met = 0

    def invalidate(self) -> int:
        """Takes no lock, since a signal handler or a forked child may call it."""
        generation = next(self._generations)
        self.generation = max(self.generation, generation)
        return generation

    @property
    def is_empty(self) -> bool:
        return not self._met

    def has_met(self, identity: Identity) -> bool:
        return any(identity[:3] == known[:3] for known in reversed(tuple(self._met)))

    def meet(self, identity: Identity, writable: bool) -> str | None:
        """What has happened, if this server is news that began a new generation."""
        event = None
        if not self.has_met(identity):
            # After the user's own invalidate() nothing of the old server is left to retire.
            if self._met and self.generation == self._generation_when_met:
                last = self._met[-1]
                moved = last.address != identity.address or last.is_standby != identity.is_standby
                event = "failover" if moved else "restart"
                self.invalidate()
            self._met.append(identity)
        self.met_primary |= writable
        self._generation_when_met = self.generation
        return event
