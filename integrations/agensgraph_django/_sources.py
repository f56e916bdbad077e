"""The pools of this process, found by everything that they connect with.

An alias alone is not enough: the test runner changes NAME in place, and a pool that outlived that
would run the tests on the real database.
"""

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from operator import itemgetter
from typing import Any

from django.core.exceptions import ImproperlyConfigured
from psycopg import IsolationLevel, sql

from agensgraph_pool import Connection, ConnectionPool, Deadline, NullConnectionPool
from agensgraph_pool.errors import BorrowTimeout, GraphNotFound
from agensgraph_pool.pool import DEFAULT_TIMEOUT

from . import _settings, _time_zones
from .django_internals import PooledBackend

_MOST_PER_ALIAS = 4
# Other keys do not count: django-tenants, for one, keeps the present tenant among them.
_connects_with = itemgetter("NAME", "USER", "PASSWORD", "HOST", "PORT", "OPTIONS")

_known: dict[str, tuple["Source", ...]] = {}
_chosen_by_requests: dict[str, set[str]] = {}
_locks: dict[object, "threading.Lock"] = {}


class Source:
    """A pool, with the settings that it was made from."""

    lacks_graph = False
    """Whether the pool is open without the configured graph, which `migrate` has yet to make."""

    def __init__(self, wrapper: PooledBackend) -> None:
        self.alias, self.settings = wrapper.alias, _settings.snapshot(wrapper.settings_dict)
        self.timezone, self.timezone_name = wrapper.timezone, wrapper.timezone_name
        self.key = (_connects_with(self.settings), self.timezone, self.timezone_name)
        # The pool's threads connect through a wrapper whose settings nobody else can change.
        self._template = type(wrapper)(_settings.snapshot(self.settings), wrapper.alias)
        vars(self._template).update(timezone=self.timezone, timezone_name=self.timezone_name)
        self._template.check_settings()
        self.params = self._template.get_connection_params()
        options = self.settings["OPTIONS"]
        self.graph: str | None = options.get("graph") or None
        self.prepare_threshold: int | None = options.get("prepare_threshold", 5)
        """That of `execute_query()`. The ORM keeps Django's default."""
        try:
            _settings.check(self.settings)
            level = options.get("isolation_level")
            self.isolation_level = level and IsolationLevel(level)
            self.pool = self._make_pool(wrapper.alias, options.get("pool"))
        except (TypeError, ValueError) as error:
            raise ImproperlyConfigured(f"DATABASES[{wrapper.alias!r}]: {error}") from None

    def _make_pool(self, alias: str, given: _settings.Settings | bool | None) -> ConnectionPool:
        # Most of Django's processes, such as a sync worker or a command, use one at a time.
        options: dict[str, Any] = {"name": alias, "min_size": 1}
        options |= given if isinstance(given, dict) else {}
        self._their_configure = options.get("configure")
        kind = partial(NullConnectionPool, max_size=0) if given == 0 else ConnectionPool
        pool = kind(graph=self.graph, kwargs=self._params, close_returns=True, **options)
        pool.configure = self._configure  # Only now, so that the pool has checked theirs.
        # An alias keeps its tenant when a change of settings gives it another pool.
        mirrored = self.settings["TEST"].get("MIRROR")
        chosen = _chosen_by_requests.setdefault(mirrored or alias, set())
        pool.options.share_scopes((__name__, alias), mirrored and (__name__, mirrored), chosen)
        return pool

    def _params(self) -> dict[str, Any]:
        """Asked for each new connection, so that a subclass can hand out a fresh password."""
        fixed = {"autocommit": True, "context": self.params["context"]}
        return self._template.get_connection_params() | fixed

    def _configure(self, conn: Connection) -> None:
        _time_zones.set_on_session(conn, self.timezone_name)
        _time_zones.register_loader(conn, self.timezone, self.timezone_name)
        # Django's own way to set the role would borrow, from the pool that is being filled.
        if role := self.settings["OPTIONS"].get("assume_role"):
            conn.execute(sql.SQL("SET ROLE {}").format(role))
        conn.isolation_level = self.isolation_level
        self._template.configure_connection(conn)
        if self._their_configure:
            self._their_configure(conn)

    def open(self, deadline: Deadline, at_startup: bool = False) -> None:
        opening, open_pool = _lock(self.alias), self.pool.start if at_startup else self.pool.open
        if not opening.acquire(timeout=min(deadline.remaining(), DEFAULT_TIMEOUT)):
            raise BorrowTimeout("the deadline passed while the pool made its first connection")
        try:
            for graph in (self.graph, None) if self.pool.closed else ():
                self.pool.graph, self.lacks_graph = graph, graph != self.graph
                with suppress(GraphNotFound):
                    open_pool(timeout=max(min(deadline.remaining(), DEFAULT_TIMEOUT), 0.001))
                    return
        finally:
            opening.release()

    def found_graph(self) -> None:
        """Replace the connections that were made without the graph."""
        if self.lacks_graph:
            self.pool.graph = self.graph
            self.pool.drain()
            self.lacks_graph = False


def find(wrapper: PooledBackend) -> Source:
    if source := _look_up(wrapper):
        return source
    with _lock(None):
        if source := _look_up(wrapper):
            return source
        sources = (Source(wrapper), *_known.get(wrapper.alias, ()))
        _known[wrapper.alias] = sources[:_MOST_PER_ALIAS]
    for oldest in sources[_MOST_PER_ALIAS:]:
        oldest.pool.close()
    return sources[0]


def _look_up(wrapper: PooledBackend) -> Source | None:
    key = (_connects_with(wrapper.settings_dict), wrapper.timezone, wrapper.timezone_name)
    for source in _known.get(wrapper.alias, ()):
        if source.key == key:
            return source
    return None


def newest() -> dict[str, ConnectionPool]:
    """The newest pool of each alias that has one."""
    return {alias: sources[0].pool for alias, sources in list(_known.items())}


def close(matches: Callable[[str, _settings.Settings], bool]) -> None:
    """Close the pools whose alias and settings match. The next query opens them again."""
    for alias, sources in list(_known.items()):
        for source in sources:
            if matches(alias, source.settings):
                source.pool.close()


def _lock(name: str | None) -> "threading.Lock":
    """A lock from before a fork may be held for good, and one from before gevent would block it."""
    return _locks.setdefault((name, os.getpid(), threading.Lock), threading.Lock())
