"""What counts as a restart or a failover."""

from collections import deque
from typing import NamedTuple

# A crash keeps the start time but resets the statistics. Hex keeps DateStyle and TimeZone out.
IDENTITY_COLUMNS = b"""pg_catalog.pg_is_in_recovery(),
    pg_catalog.encode(pg_catalog.timestamptz_send(pg_catalog.pg_postmaster_start_time()), 'hex'),
    pg_catalog.encode(
        pg_catalog.timestamptz_send((pg_catalog.pg_stat_get_archiver()).stats_reset), 'hex')"""


class Identity(NamedTuple):
    """One run of one server in one role."""

    is_standby: bool
    started: str
    statistics_reset: str
    address: str


def identity_from(row: list[str], address: str) -> Identity:
    return Identity(row[0] == "t", row[1], row[2], address)


class ServerHistory:
    """The servers that a pool has met. Replicas behind one address are each news only once."""

    def __init__(self) -> None:
        self._met: deque[Identity] = deque(maxlen=64)
        self._generation = 0
        self.met_primary = False

    def has_met(self, identity: Identity) -> bool:
        return any(identity[:3] == known[:3] for known in reversed(tuple(self._met)))

    def event_for(self, identity: Identity, generation: int) -> str | None:
        """What has happened, if meeting this server must retire the pool's other connections."""
        is_news = not self.has_met(identity)
        # After the user's own invalidate() nothing of the old server is left to retire.
        is_event = is_news and bool(self._met) and generation == self._generation
        event = None
        if is_event:
            last = self._met[-1]
            moved = last.address != identity.address or last.is_standby != identity.is_standby
            event = "failover" if moved else "restart"
        if is_news:
            self._met.append(identity)
        self.met_primary |= not identity.is_standby
        self._generation = generation + is_event
        return event
