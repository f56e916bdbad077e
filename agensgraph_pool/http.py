"""The HTTP answer that a database error deserves, for every adapter alike."""

import logging
from collections import defaultdict, deque
from time import monotonic
from typing import NamedTuple

import psycopg

from ._query import is_conflict
from .errors import (
    CommitUnknown,
    DeadlineExceeded,
    PoolClosed,
    PoolTimeout,
    TooManyRequests,
    UnsafeStatement,
)

__all__ = ["Answer", "answer_for", "describe", "is_connection_loss", "log_answer"]

logger = logging.getLogger("agensgraph_pool")

_OUR_PACKAGES = ("agensgraph_pool", "agensgraph_starlette")
_OF_CONNECTING = (
    *(PoolClosed, PoolTimeout, TooManyRequests),
    *(psycopg.OperationalError, psycopg.errors.ConnectionTimeout),
)
_ERRORS_A_MINUTE = 10
_logged_at = defaultdict[int, deque[float]](lambda: deque(maxlen=_ERRORS_A_MINUTE))
"""For each status, when its last errors were logged."""


class Answer(NamedTuple):
    status: int
    message: str
    """Fixed text that is safe to show: no query, parameter or connection string."""
    headers: dict[str, str]


def answer_for(error: BaseException, *, may_have_committed: bool) -> Answer | None:
    """None when the error is not the database's being slow, busy or away."""
    error = unwrapped(error)
    if isinstance(error, PoolTimeout | TooManyRequests | PoolClosed):
        message = "No database connection is available."
    elif isinstance(error, DeadlineExceeded):
        return Answer(504, "The database did not answer in time.", {})
    elif is_connection_loss(error):
        message = "The connection to the database was lost."
    elif isinstance(error, psycopg.Error) and is_conflict(error):
        message = "The request conflicted with another."
    else:
        return None
    if may_have_committed or isinstance(error, CommitUnknown):
        return Answer(500, f"{message} Some of the request's changes may have been saved.", {})
    return Answer(503, message, {"Retry-After": "1"})


def log_answer(route: object, status: int, error: BaseException) -> None:
    """A 5xx is an error, so that it raises an alert. In a flood, only the first few of a minute."""
    level, times, now = logging.INFO, _logged_at[status], monotonic()
    if status >= 500 and (len(times) < _ERRORS_A_MINUTE or now - times[0] > 60):
        level = logging.ERROR
        times.append(now)
    # With no exc_info, since the error's text and its frames can hold a query's values.
    # Sentry groups by the template, so the status is a part of that.
    logger.log(level, f"%s answered {status}: %s", str(route), describe(error))


def unwrapped(error: BaseException) -> BaseException:
    """SQLAlchemy raises an error of its own, with the driver's as `orig`."""
    original = getattr(error, "orig", None)
    return original if isinstance(original, psycopg.Error) else error


def is_connection_loss(error: BaseException) -> bool:
    if isinstance(error, CommitUnknown):
        return True
    if not isinstance(error, psycopg.Error):
        return False
    if error.sqlstate is None:
        return type(error) in (psycopg.OperationalError, psycopg.errors.ConnectionTimeout)
    # PgBouncer sends only the localized severity.
    return (error.diag.severity_nonlocalized or error.diag.severity) in ("FATAL", "PANIC")


def describe(error: BaseException) -> str:
    """An error for a log. Its text is left out, unless that is known to quote no query or value."""
    error = unwrapped(error)
    kind = type(error)
    if isinstance(error, psycopg.Error) and error.sqlstate:
        return f"{kind.__name__} (SQLSTATE {error.sqlstate})"
    is_ours = kind.__module__.partition(".")[0] in _OUR_PACKAGES and kind is not UnsafeStatement
    return f"{kind.__name__}: {error}" if is_ours or kind in _OF_CONNECTING else kind.__name__
