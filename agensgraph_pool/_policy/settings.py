"""A borrow's `settings=`: what is admitted, and the commands that put them in force."""

import re
from collections.abc import Iterable, Mapping
from decimal import Decimal
from functools import lru_cache
from typing import TypeVar
from uuid import UUID

from msgspec import Struct

Value = TypeVar("Value")
Settings = tuple[tuple[str, str], ...]
"""Lower-case names and their values, in an order that can be replayed."""


class Tenant(Struct, frozen=True, gc=False):
    """What a borrow runs under. A graph of None is the pool's own."""

    graph: str | None = None
    settings: Settings = ()


NO_TENANT = Tenant()

_LONGEST_NAME = 63
_NAME_PART = re.compile(r"[^\W\d][\w$]*")
# A role may lack the right to set the others, so it goes last.
_REPLAYED_LAST = {"session_authorization": 1, "role": 2}
_OF_A_TRANSACTION = "use conn.isolation_level, conn.read_only or conn.deferrable"
_OWNED = {
    "graph_path": "use graph=",
    "statement_timeout": "use deadline=",
    "client_encoding": "it is always UTF8",
    "standard_conforming_strings": "set it in the connection string",
    "session_authorization": 'use "role"',
    "seed": "no reset can undo it",
    **{
        f"{prefix}transaction_{name}": _OF_A_TRANSACTION
        for prefix in ("", "default_")
        for name in ("isolation", "read_only", "deferrable")
    },
}
# SET takes each item of these as one name, where set_config() takes the whole list as one text.
_LISTS_OF_NAMES = ("search_path", "temp_tablespaces")
_LIST_ITEM = re.compile(r'"((?:[^"]|"")*)"|([^,\s]+)', re.ASCII)


def check_settings(given: object) -> Settings:
    """A user's mapping as `Settings`. An error never quotes a value."""
    if not isinstance(given, Mapping):
        raise TypeError(f"settings must be a dict of names and values, got {type(given).__name__}")
    return in_order({_checked_name(name): _as_text(name, value) for name, value in given.items()})


def in_order(values: Mapping[str, Value]) -> tuple[tuple[str, Value], ...]:
    return tuple(sorted(values.items(), key=lambda item: _REPLAYED_LAST.get(item[0], 0)))


def merged(under: Settings, over: Settings) -> Settings:
    return in_order(dict(under + over)) if under and over else under or over


@lru_cache(maxsize=256)
def _checked_name(name: object) -> str:
    if not isinstance(name, str):
        raise TypeError(f"a setting's name must be a str, got {type(name).__name__}")
    for part in name.split("."):
        if not _NAME_PART.fullmatch(part) or len(part.encode()) > _LONGEST_NAME:
            raise ValueError(
                f"{name!r} is no name of a setting: write words of at most {_LONGEST_NAME} bytes, "
                'joined by dots, such as "app.tenant"'
            )
    folded = _folded(name)
    if instead := _OWNED.get(folded):
        raise ValueError(f"settings= cannot hold {folded}, which the pool looks after: {instead}")
    return folded


def _folded(name: str) -> str:
    """The server lower-cases ASCII letters alone."""
    return name.encode().lower().decode()


def _as_text(name: str, value: object) -> str:
    if name.lower() == "role":
        _check_role(value)
    if isinstance(value, bool):
        return "on" if value else "off"
    if not isinstance(value, str | int | float | Decimal | UUID):
        raise TypeError(
            f"the setting {name} must be a str, a number, a bool or a UUID, "
            f"got {type(value).__name__}"
        )
    text = str.__str__(value) if isinstance(value, str) else str(value)
    if re.search("[\0\ud800-\udfff]", text):
        raise ValueError(f"the setting {name} holds a NUL character or a lone surrogate")
    return text


def _check_role(role: object) -> None:
    if role is None or (isinstance(role, str) and role.lower() in ("none", "")):
        raise ValueError(
            'a role of None, "none" or "" would give the login role\'s rights: name a role, or '
            'leave "role" out'
        )
    if not isinstance(role, str):
        raise TypeError(f"a role must be a str, got {type(role).__name__}")
    if len(role.encode(errors="replace")) > _LONGEST_NAME:
        raise ValueError(f"a role's name can be at most {_LONGEST_NAME} bytes")


def literal(text: str) -> bytes:
    """The E form reads the same whatever standard_conforming_strings says."""
    return b"E'%b'" % text.replace("\\", "\\\\").replace("'", "''").encode()


def set_commands(settings: Iterable[tuple[str, str | None]], local: bool) -> list[bytes]:
    """Unlike set_config(), SET takes no snapshot, so a transaction can still choose its isolation.

    None stands for the default.
    """
    verb = b"SET LOCAL" if local else b"SET"
    return [b"%b %b = %b" % (verb, _quoted(name), _value(name, value)) for name, value in settings]


@lru_cache(maxsize=256)
def _quoted(name: str) -> bytes:
    return b'"%b"' % name.replace('"', '""').replace(".", '"."').encode()


def _value(name: str, value: str | None) -> bytes:
    if value is None:
        return b"DEFAULT"
    if name not in _LISTS_OF_NAMES:
        return literal(value)
    items = [
        quoted.replace('""', '"') or _folded(bare) for quoted, bare in _LIST_ITEM.findall(value)
    ]
    return b", ".join(map(literal, items or [""]))
