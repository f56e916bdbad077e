"""Connects without ever quoting a connection string back."""

from typing import Any

import psycopg

from .._policy.conninfo import parse_target
from ._model import DoctorError


def connect(dsn: str, **overrides: Any) -> psycopg.Connection[Any]:
    try:
        params = parse_target(dsn, overrides).libpq
    except ValueError as error:
        raise DoctorError(str(error)) from None
    return psycopg.connect(autocommit=True, prepare_threshold=None, **params)
