"""Reading dates that were written under settings which the server never reported.

Behind a pooler a lone statement's settings are undone before its batch ends, and psycopg's loaders
go by what libpq was last told.
"""

from functools import partial
from itertools import product
from types import SimpleNamespace

from psycopg import abc, postgres
from psycopg.abc import AdaptContext
from psycopg.adapt import AdaptersMap, Loader
from psycopg.pq import Format
from psycopg.types import datetime

DATE_SETTINGS = ("TimeZone", "DateStyle", "IntervalStyle")
_OIDS = [postgres.types[name].oid for name in ("date", "timestamp", "timestamptz", "interval")]


def reading_under(values: dict[str, str], context: AdaptContext) -> AdaptContext:
    """Like `context`, but its loaders of dates take the `DATE_SETTINGS` to have these values."""
    adapters = AdaptersMap(context.adapters)
    pgconn = SimpleNamespace(parameter_status=lambda name: values[name.decode().lower()].encode())
    told = SimpleNamespace(adapters=adapters, connection=SimpleNamespace(pgconn=pgconn))
    for oid, format in product(_OIDS, Format):
        if theirs := adapters.get_loader(oid, format):
            if theirs.__module__.startswith(("psycopg_c.", "psycopg_binary.")):
                theirs = getattr(datetime, theirs.__name__)  # Those in C ask libpq itself.
            members = {"format": format, "__new__": partial(_make, theirs, told)}
            adapters.register_loader(oid, type("ToldLoader", (Loader,), members))
    return SimpleNamespace(adapters=adapters, connection=context.connection)


def _make(
    loader: type[abc.Loader], context: AdaptContext, _: type, oid: int, *__: object
) -> object:
    return loader(oid, context)
