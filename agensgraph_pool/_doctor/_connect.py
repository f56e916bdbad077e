"""Connects without ever quoting a connection string back."""

import re
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict

from ._model import DoctorError

_MALFORMED = (
    "the DSN is neither a URL (postgresql://user:password@host/database) nor key=value pairs. "
    "In a URL, percent-encode any @, / or % in the password. In pairs, quote a value with spaces"
)


def connect(dsn: str, **overrides: Any) -> psycopg.Connection[Any]:
    params = {"connect_timeout": 10, **_parse(dsn), "client_encoding": "utf8", **overrides}
    return psycopg.connect(autocommit=True, prepare_threshold=None, **params)


def _parse(dsn: str) -> dict[str, Any]:
    try:
        params = conninfo_to_dict(dsn)
    except (psycopg.Error, UnicodeError):
        raise DoctorError(_MALFORMED) from None
    # An unescaped @ or / puts part of a URL's password where a connection error would print it.
    spilled = re.match(r"\w+://[^?]*[@/][^?]*@", dsn)
    if spilled or not re.fullmatch(r"[\d,]*", str(params.get("port", ""))):
        raise DoctorError(_MALFORMED)
    return params
