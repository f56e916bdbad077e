"""Putting a connection, and the times that it reads, in Django's time zone."""

from contextlib import suppress
from datetime import datetime, tzinfo
from functools import cache
from zoneinfo import ZoneInfo

from psycopg.abc import AdaptContext, Buffer
from psycopg.types.datetime import TimestamptzLoader

from agensgraph_pool import Connection


def set_on_session(conn: Connection, name: str) -> bool:
    """Gives whether the session had another."""
    differs = bool(name) and conn.info.parameter_status("TimeZone") != name
    if differs:
        conn.execute("SELECT set_config('TimeZone', %s, false)", [name])
    return differs


def register_loader(context: AdaptContext, timezone: tzinfo | None, name: str | None) -> None:
    """Django's own loader would shift each time wherever the server reports another zone.

    It does behind a pooler, where ours is set for each transaction only.
    """
    context.adapters.register_loader("timestamptz", _loader(timezone, name))


@cache
def _loader(timezone: tzinfo | None, name: str | None) -> type[TimestamptzLoader]:
    """Without USE_TZ, `timezone` is None, and times are naive ones in the named zone."""
    zone = timezone or (ZoneInfo(name) if name else None)

    class Loader(TimestamptzLoader):
        def load(self, data: Buffer) -> datetime:
            moment = super().load(data)
            if zone and moment.tzinfo is not zone:
                with suppress(OverflowError):  # In the years 1 and 9999.
                    moment = moment.astimezone(zone)
            return moment if moment.tzinfo is timezone else moment.replace(tzinfo=timezone)

    return Loader
