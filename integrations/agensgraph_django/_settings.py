"""Reading and checking one entry of DATABASES."""

from contextlib import suppress
from difflib import get_close_matches
from inspect import signature
from typing import Any

import msgspec
import psycopg
from django.db import connections

from agensgraph_pool import Connection, ConnectionPool, Deadline
from agensgraph_pool.pool import DEFAULT_TIMEOUT, LIBPQ_KEYS

Settings = dict[str, Any]

_OWN_OPTIONS = ("graph", "deadline", "pool")

_TYPED_SETTINGS: Settings = {
    "ATOMIC_REQUESTS": bool,
    "AUTOCOMMIT": bool,
    "CONN_MAX_AGE": float,
    "DISABLE_SERVER_SIDE_CURSORS": bool,
}
_TYPED_OPTIONS: Settings = {
    "isolation_level": int,
    "pool": bool,
    "prepare_threshold": int,
    "server_side_binding": bool,
}
_OPTIONS = {
    *_OWN_OPTIONS,
    *_TYPED_OPTIONS,
    *("assume_role", "cursor_factory", "row_factory"),
    *LIBPQ_KEYS,
}
_POOL_OPTIONS = set(signature(ConnectionPool).parameters)
_POOL_OPTIONS -= {"conninfo", "kwargs", "graph", "close_returns", "open"}


def convert_strings(settings: Settings) -> None:
    """In place, since Django reads these itself. What cannot be converted is left to `check`."""
    for values, types in ((settings, _TYPED_SETTINGS), (settings["OPTIONS"], _TYPED_OPTIONS)):
        for name, kind in types.items():
            if type(values.get(name)) is str:
                with suppress(msgspec.ValidationError):
                    values[name] = msgspec.convert(values[name], kind, strict=False)


def check(settings: Settings) -> None:
    """Raises ValueError or TypeError, naming the setting."""
    options = settings["OPTIONS"]
    _refuse_unknown(options, _OPTIONS, "OPTIONS")
    _refuse_strings(settings, _TYPED_SETTINGS)
    _refuse_strings(options, _TYPED_OPTIONS)
    if settings["CONN_MAX_AGE"] != 0:
        raise ValueError(
            "CONN_MAX_AGE must be 0, since each request returns its connection to the pool. "
            'Remove it; OPTIONS["pool"]["max_lifetime"] says how long the pool keeps one'
        )
    check_new_graph(options.get("graph"), 'OPTIONS["graph"]')
    _check_deadline(options.get("deadline"))
    _check_pool(options.get("pool"))
    if (level := options.get("isolation_level")) not in (None, *psycopg.IsolationLevel):
        raise ValueError(f"isolation_level must be a psycopg.IsolationLevel, got {level!r}")


def without_own(options: Settings) -> Settings:
    return {name: value for name, value in options.items() if name not in _OWN_OPTIONS}


def deadline_of(alias: str) -> Any:
    """A request's budget in seconds, as it was typed."""
    return connections.settings[alias]["OPTIONS"].get("deadline", DEFAULT_TIMEOUT)


def snapshot(settings: Settings) -> Settings:
    """A copy that later changes do not reach, and that equals the original until then."""
    return {key: snapshot(it) if isinstance(it, dict) else it for key, it in settings.items()}


def _refuse_unknown(given: Settings, known: set[str], where: str) -> None:
    for name in given:
        if name not in known:
            close = get_close_matches(str(name).lower(), known, n=1, cutoff=0.7)
            advice = f"did you mean {close[0]!r}?" if close else "remove it"
            if name in _POOL_OPTIONS:
                advice = 'move it into OPTIONS["pool"]'
            elif name in _OPTIONS:
                advice = "move it into OPTIONS"
            raise ValueError(f"{where} has the unknown option {name!r}: {advice}")


def _refuse_strings(given: Settings, types: Settings) -> None:
    for name, kind in types.items():
        if isinstance(value := given.get(name), str):
            expected = "true or false" if kind is bool else "a number"
            raise ValueError(f"{name} must be {expected}, got {value!r}")


def check_new_graph(name: object, what: str) -> None:
    """The server would take such a name, and a migration would make a second, empty graph of it."""
    if not isinstance(name, str):
        return
    if name.strip().strip("'\"") != name or " #" in name or not name.isprintable():
        raise ValueError(
            f"{what} is {name!r}: remove the quotes, spaces, comment or control characters, "
            "which a file may have left there"
        )


def _check_deadline(seconds: Any) -> None:
    try:
        Deadline(seconds)
    except (TypeError, ValueError):
        raise ValueError(
            f"deadline must be a number of seconds above 0, or None for no limit, got {seconds!r}"
        ) from None


def _check_pool(given: object) -> None:
    if isinstance(given, dict):
        _refuse_unknown(given, _POOL_OPTIONS, 'OPTIONS["pool"]')
        adapters = getattr(given.get("connection_class"), "adapters", None)
        if adapters not in (None, psycopg.Connection.adapters, Connection.adapters):
            raise ValueError(
                "this connection_class replaces the adapters that Django's ORM needs: give it a "
                "pool of its own"
            )
    elif given not in (None, True, False):
        raise TypeError(f"pool must be a dict, True or False, got {type(given).__name__}")
