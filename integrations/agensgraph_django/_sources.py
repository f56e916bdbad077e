"""The pools of this process, found by everything that they connect with.

An alias alone is not enough: the test runner changes NAME in place, and a pool that outlived that
would run the tests on the real database.
"""

import os
from collections.abc import Callable
from threading import Lock
from typing import TYPE_CHECKING, Any

from django.core.exceptions import ImproperlyConfigured
from psycopg import sql

from agensgraph_pool import Connection, ConnectionPool, Deadline, NullConnectionPool
from agensgraph_pool.errors import BorrowTimeout, GraphNotFound

from . import _settings

if TYPE_CHECKING:
    from .base import DatabaseWrapper

_MOST_PER_ALIAS = 4
_LONGEST_OPEN = 30.0

_sources: dict[str, tuple["Source", ...]] = {}
_changing = Lock()


class Source:
    """A pool, with the settings that it was made from."""

    def __init__(self, wrapper: "DatabaseWrapper") -> None:
        self.settings = _settings.snapshot(wrapper.settings_dict)
        self.timezone, self.timezone_name = wrapper.timezone, wrapper.timezone_name
        # The pool's threads connect through a wrapper whose settings nobody else can change.
        self._template = type(wrapper)(_settings.snapshot(self.settings), wrapper.alias)
        vars(self._template).update(timezone=self.timezone, timezone_name=self.timezone_name)
        self._template.check_settings()
        self.params = self._template.get_connection_params()
        self.opening = Lock()
        self.graph: str | None = None
        """The configured graph, once it is known to exist."""
        try:
            self.options = _settings.read(self.settings)
            self.pool = self._make_pool(wrapper.alias)
        except (TypeError, ValueError) as error:
            raise ImproperlyConfigured(f"DATABASES[{wrapper.alias!r}]: {error}") from None

    def _make_pool(self, alias: str) -> ConnectionPool:
        given = self.options.pool
        # Most of Django's processes, such as a sync worker or a command, use one at a time.
        options: dict[str, Any] = {"name": alias, "min_size": 1}
        options |= {"max_size": 0} if given is None else given
        self._their_configure = options.get("configure")
        kind = NullConnectionPool if given is None else ConnectionPool
        pool = kind(graph=self.options.graph, kwargs=self._params, close_returns=True, **options)
        pool.configure = self._configure  # Only now, so that the pool has checked theirs.
        return pool

    def _params(self) -> dict[str, Any]:
        """Asked for each new connection, so that a subclass can hand out a fresh password."""
        fixed = {"autocommit": True, "context": self.params["context"]}
        return self._template.get_connection_params() | fixed

    def _configure(self, conn: Connection) -> None:
        self._template._configure_timezone(conn)  # type: ignore[attr-defined]
        # Django's own way to set the role would borrow, from the pool that is being filled.
        if role := self.settings["OPTIONS"].get("assume_role"):
            conn.execute(sql.SQL("SET ROLE {}").format(role))
        conn.isolation_level = self.options.isolation_level
        if self._their_configure:
            self._their_configure(conn)

    def open(self, deadline: Deadline) -> None:
        """Open on the configured graph, or on none while `migrate` has yet to make it."""
        if not self.opening.acquire(timeout=min(deadline.remaining(), _LONGEST_OPEN)):
            raise BorrowTimeout(
                "the deadline passed while the pool was making its first connection"
            )
        try:
            if self.pool.closed:
                self._open_on(self.options.graph, deadline)
        except GraphNotFound:
            self._open_on(None, deadline)
        finally:
            self.opening.release()

    def _open_on(self, graph: str | None, deadline: Deadline) -> None:
        self.pool.graph = self.graph = graph
        self.pool.open(timeout=max(min(deadline.remaining(), _LONGEST_OPEN), 0.001))

    @property
    def lacks_graph(self) -> bool:
        return self.graph != self.options.graph

    def found_graph(self) -> None:
        """New connections start on the graph from now on, which saves setting it each time."""
        if self.lacks_graph:
            self.pool.graph = self.graph = self.options.graph
            self.pool.invalidate()


def find(wrapper: "DatabaseWrapper") -> Source:
    return _known(wrapper) or _add(wrapper)


def _known(wrapper: "DatabaseWrapper") -> Source | None:
    for source in _sources.get(wrapper.alias, ()):
        if (
            source.settings == wrapper.settings_dict
            and source.timezone_name == wrapper.timezone_name
            and source.timezone == wrapper.timezone
        ):
            return source
    return None


def _add(wrapper: "DatabaseWrapper") -> Source:
    with _changing:
        if source := _known(wrapper):
            return source
        sources = (Source(wrapper), *_sources.get(wrapper.alias, ()))
        _sources[wrapper.alias] = sources[:_MOST_PER_ALIAS]
    for oldest in sources[_MOST_PER_ALIAS:]:
        oldest.pool.close()
    return sources[0]


def close(matches: Callable[[str, _settings.Settings], bool]) -> None:
    """Close the pools whose alias and settings match. The next query opens them again."""
    for alias, sources in list(_sources.items()):
        for source in sources:
            if matches(alias, source.settings):
                source.pool.close()


def _after_fork() -> None:
    global _changing
    _changing = Lock()
    for sources in _sources.values():
        for source in sources:
            source.opening = Lock()


os.register_at_fork(after_in_child=_after_fork)
