"""What `on_query` and `slow_query=` are told of a statement."""

import logging
from collections.abc import Callable

from msgspec import Struct
from psycopg import sql

logger = logging.getLogger("agensgraph_pool")

_LONGEST_LOGGED = 2000


class QueryEvent(Struct, frozen=True, kw_only=True):
    """One statement, just ended. It holds no parameter's value."""

    query: str
    """The text as the borrower wrote it, with its placeholders."""
    graph: str | None
    seconds: float
    error: BaseException | None
    holder: str
    """The borrower's route, or its file and line."""
    database: str
    host: str
    port: int


def text_of(query: object) -> str:
    if isinstance(query, sql.Composable):
        return query.as_string()
    if isinstance(query, bytes):
        return query.decode(errors="replace")
    return query if isinstance(query, str) else "%s".join(getattr(query, "strings", ()))


def tell(callback: Callable[[QueryEvent], object], event: QueryEvent) -> None:
    """An error of the callback must not make a committed write look as if it had failed."""
    try:
        callback(event)
    except Exception:
        logger.exception("on_query raised")


def log_slow(event: QueryEvent) -> None:
    text = event.query[:_LONGEST_LOGGED]
    logger.warning("a statement of %s took %.3f s: %r", event.holder, event.seconds, text)
