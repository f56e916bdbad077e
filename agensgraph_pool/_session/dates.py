"""Reading dates that were written under settings which the server never reported.

Behind a pooler a lone statement's settings are undone before its batch ends, and psycopg's loaders
go by what libpq was last told.
"""

from functools import partial
from types import SimpleNamespace
from typing import Any

from psycopg import postgres
from psycopg.abc import AdaptContext
from psycopg.adapt import AdaptersMap, Loader
from psycopg.pq import Format
from psycopg.types import datetime

DATE_SETTINGS = ("TimeZone", "DateStyle", "IntervalStyle")
_OIDS = [postgres.types[name].oid for name in ("date", "timestamp", "timestamptz", "interval")]


def reading_under(values: dict[str, str], context: AdaptContext) -> Any:
    """Like `context`, but its loaders of dates take the `DATE_SETTINGS` to have these values."""
    adapters = AdaptersMap(context.adapters)
    pgconn = SimpleNamespace(parameter_status=lambda name: values[name.decode().lower()].encode())
    told = SimpleNamespace(adapters=adapters, connection=SimpleNamespace(pgconn=pgconn))
    for oid in _OIDS:
        for format in Format:
            theirs: Any = adapters.get_loader(oid, format)
            if theirs.__module__.startswith(("psycopg_c.", "psycopg_binary.")):
                theirs = getattr(datetime, theirs.__name__)  # Those in C ask libpq itself.
            members = {"format": format, "__new__": partial(_make, theirs, told)}
            adapters.register_loader(oid, type("ToldLoader", (Loader,), members))
    return SimpleNamespace(adapters=adapters, connection=context.connection)


def _make(loader: Any, context: object, _: type, oid: int, *__: object) -> Any:
    return loader(oid, context)
