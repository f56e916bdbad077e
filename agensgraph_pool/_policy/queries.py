"""What `on_query`, `slow_query=` and the tracer are told of a statement."""

import logging
from collections.abc import Callable
from functools import lru_cache
from inspect import iscoroutine
from traceback import format_tb
from typing import Protocol

from msgspec import Struct
from psycopg import sql

from .._query.tokens import STRING, Tokens

logger = logging.getLogger("agensgraph_pool")

_LONGEST_LOGGED = 2000


class QueryEvent(Struct, frozen=True, kw_only=True):
    """One statement, just ended. Only the message of `error` can hold a parameter's value."""

    query: str
    """The text as the borrower wrote it, with its placeholders."""
    graph: str | None
    seconds: float
    error: BaseException | None
    holder: str
    """The borrower's route, or its file and line."""
    pool: str
    database: str
    host: str
    port: int
    guards: tuple[str, ...] = ()
    """The names of the guards that changed the text before it was sent."""


class Tracer(Protocol):
    """What `metrics.instrument()` sets, so that `on_query` stays the user's."""

    def on_query(self, event: QueryEvent) -> None: ...

    def on_wait(self, seconds: float, error: BaseException | None) -> None: ...


def text_of(query: object) -> str:
    """A value that was composed into the text, as by `sql.Literal`, becomes a question mark."""
    if isinstance(query, str):
        return query
    if isinstance(query, bytes):
        return query.decode(errors="replace")
    if isinstance(query, sql.Composed):
        return "".join(map(text_of, query))
    if isinstance(query, sql.SQL | sql.Identifier | sql.Placeholder):
        return query.as_string()
    return "%s".join(getattr(query, "strings", "?"))


@lru_cache(256)
def without_literals(query: str) -> str:
    """Each string and number becomes a question mark, since it may be a password or a user's."""
    tokens, parts, shown = Tokens(text := query.encode(errors="replace"), True), [], 0
    for word, (start, end) in zip(tokens.words, tokens.spans, strict=True):
        if word == STRING or word.lstrip(b".")[:1].isdigit():
            parts += [text[shown:start], b"?"]
            # Where this string ends depends on standard_conforming_strings, so the rest is dropped.
            if b"\\'" in text[start:end] and text[start] not in b"eE$":
                return b"".join(parts).decode()
            shown = end
    return b"".join([*parts, text[shown:]]).decode()


def tell(callback: Callable[[QueryEvent], object], event: QueryEvent) -> None:
    """An error of the callback must not make a committed write look as if it had failed."""
    try:
        if iscoroutine(result := callback(event)):
            result.close()
            logger.error("pool %r: on_query is not awaited: define it with plain `def`", event.pool)
    except Exception as error:
        # Its text could repeat the statement's error, which can quote a parameter.
        frames = "".join(format_tb(error.__traceback__)).rstrip()
        logger.error("pool %r: on_query raised %s\n%s", event.pool, type(error).__name__, frames)


def log_slow(event: QueryEvent) -> None:
    guards = f" (changed by the guards {', '.join(event.guards)})" if event.guards else ""
    logger.warning(
        "pool %r: a statement of %s took %.3f s%s: %r",
        *(
            event.pool,
            event.holder,
            event.seconds,
            guards,
            without_literals(event.query[:_LONGEST_LOGGED]),
        ),
    )
