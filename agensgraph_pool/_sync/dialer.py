# Generated from _async/dialer.py by `make sync`. Edit that file, not this one.
"""Making connections: pacing the attempts, and noticing a new server."""

import logging
from collections.abc import Callable
from functools import partial
from math import inf
from random import uniform
from threading import RLock
from time import monotonic
from typing import TYPE_CHECKING, Any

import psycopg

from .._deadline import Deadline
from .._policy.conninfo import Target, parse_target
from .._policy.framing import Pooling
from .._policy.greeting import Greeting
from .._policy.options import DEFAULT_TIMEOUT
from .._runtime import Expired
from .._runtime import blocking as runtime
from ..errors import ConfigurationError, GraphNotFound
from .hosts import Hosts
from .link import Link
from .pooler import detect_pooling
from .preparation import configure, prepare

if TYPE_CHECKING:
    from .pool import ConnectionPool

logger = logging.getLogger("agensgraph_pool")

_RETRY_PAUSE = (0.04, 0.12)
_UNHURRIED_PAUSE = 1.0


def _resolve_each(given: list[Any]) -> None:
    given[:] = [runtime.resolve(each) for each in given]


class Dialer:
    def __init__(self, pool: "ConnectionPool") -> None:
        self._pool = pool
        self.failure: str | None = None
        """Why the last attempt failed, until one succeeds."""
        self.failed_at = 0.0
        self.pooling: Pooling | None = None
        """The mode of a pooler, once learned."""
        self._failing_since = inf
        self._failures = 0
        self._one_at_a_time = runtime.Mutex()
        self._meeting = RLock()
        self._hosts = Hosts(pool._history)

    def keep_trying(self, wanted: Callable[[], bool], urgent: Callable[[], bool]) -> Link | None:
        """Connect, for as long as a connection is wanted. In an outage one caller tries for all."""
        while wanted():
            if self.failure is None:
                link = self._try()
            else:
                self._one_at_a_time.acquire(inf)
                try:
                    self._pause(wanted, urgent)
                    link = self._try() if self.failure and wanted() else None
                finally:
                    self._one_at_a_time.release()
            if link:
                return link
        return None

    def _pause(self, wanted: Callable[[], bool], urgent: Callable[[], bool]) -> None:
        while self.failure and wanted():
            runtime.sleep(uniform(*_RETRY_PAUSE))
            if urgent() or monotonic() - self.failed_at > _UNHURRIED_PAUSE:
                return

    def _try(self) -> Link | None:
        totals = self._pool._stats.totals
        try:
            link = self.connect(Deadline(DEFAULT_TIMEOUT))
        except Exception as error:
            totals["connections_num"] += 1
            totals["connections_errors"] += 1
            self._note_failure(error)
            return None
        self.count(link)
        failure, self.failure, self._failures, self._failing_since = self.failure, None, 0, inf
        if failure:
            logger.info("pool %r can connect again", self._pool.name)
        return link

    def count(self, link: Link) -> None:
        pool = self._pool
        pool._stats.totals["connections_num"] += 1
        pool._stats.totals["connections_ms"] += link.took * 1000
        if pool.on_timing:
            pool.on_timing("create", link.took)

    def _note_failure(self, error: Exception) -> None:
        pool, now = self._pool, monotonic()
        reason = " ".join(str(error).split())
        is_news, self.failure = self.failure is None, reason
        self.failed_at, self.pooling = now, None
        if is_news:
            self._failing_since = now
            logger.warning("pool %r cannot connect, and keeps trying: %s", pool.name, reason)
        self._failures += 1
        if now - self._failing_since >= pool.reconnect_timeout:
            self._failing_since = inf
            logger.error("pool %r has not connected for %g s", pool.name, pool.reconnect_timeout)
            if callback := pool.reconnect_failed:
                runtime.spawn(partial(callback, pool._itself()), f"{pool.name}-reconnect-failed")

    def connect(self, deadline: Deadline, require_graph: str | None = None) -> Link:
        """One round of attempts, over every host. The error never holds the password."""
        began = monotonic()
        target = self._target(deadline)
        try:
            link, greeting = self._hosts.reach(target, require_graph, deadline, self._failures)
        except psycopg.Error as error:
            failure = type(error)(target.redact(str(error)))
        else:
            try:
                if require_graph and not greeting.graph_exists:
                    raise GraphNotFound.named(require_graph, on_agensgraph=link.has_graphs)
                self._make_ready(link, greeting, target, deadline)
            except BaseException:
                link.slot.shut()
                raise
            link.took = monotonic() - began
            return link
        raise failure

    def _target(self, deadline: Deadline) -> Target:
        given = [self._pool.conninfo, self._pool.kwargs]
        try:
            if any(map(callable, given)):
                runtime.within(deadline.expires_at, _resolve_each, given)
        except Expired:
            raise ConfigurationError(
                f"the function given as conninfo or kwargs took more than {deadline.total:g} s"
            ) from None
        except Exception as error:
            raise ConfigurationError(
                f"the function given as conninfo or kwargs raised {type(error).__name__}"
            ) from error
        return parse_target(*given)

    def _make_ready(
        self, link: Link, greeting: Greeting, target: Target, deadline: Deadline
    ) -> None:
        pool = self._pool
        pooling = None
        if greeting.pid != link.pgconn.backend_pid:
            pooling = self.pooling = self.pooling or detect_pooling(link, deadline)
        prepare(link, pool, greeting, pooling, target)
        link.generation = self.meet(link)
        if pool.configure:
            configure(link, pool._itself(), pool.configure, target, deadline)
        link.expires_at = link.opened_at + pool.max_lifetime * uniform(0.95, 1)
        link.heard_at = monotonic()

    def meet(self, link: Link) -> int:
        """Retire the pool's connections if this one found a new server. Gives the generation."""
        pool = self._pool
        with self._meeting:
            if event := pool._history.event_for(link.identity, pool.generation):
                logger.warning(
                    "pool %r detected a %s (now at %s), and retires its connections",
                    pool.name,
                    event,
                    link.identity.address,
                )
                pool.invalidate()
            return pool.generation
