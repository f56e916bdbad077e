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
from .._runtime import awaiting as runtime
from ..errors import ConfigurationError, GraphNotFound
from .hosts import AsyncHosts
from .link import AsyncLink
from .pooler import detect_pooling
from .preparation import configure, prepare

if TYPE_CHECKING:
    from .pool import AsyncConnectionPool

logger = logging.getLogger("agensgraph_pool")

_RETRY_PAUSE = (0.04, 0.12)
_UNHURRIED_PAUSE = 1.0


async def _resolve_each(given: list[Any]) -> None:
    given[:] = [await runtime.resolve(each) for each in given]


class AsyncDialer:
    def __init__(self, pool: "AsyncConnectionPool") -> None:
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
        self._hosts = AsyncHosts(pool._history)

    async def keep_trying(
        self, wanted: Callable[[], bool], urgent: Callable[[], bool]
    ) -> AsyncLink | None:
        """Connect, for as long as a connection is wanted. In an outage one caller tries for all."""
        while wanted():
            if self.failure is None:
                link = await self._try()
            else:
                await self._one_at_a_time.acquire(inf)
                try:
                    await self._pause(wanted, urgent)
                    link = await self._try() if self.failure and wanted() else None
                finally:
                    self._one_at_a_time.release()
            if link:
                return link
        return None

    async def _pause(self, wanted: Callable[[], bool], urgent: Callable[[], bool]) -> None:
        while self.failure and wanted():
            await runtime.sleep(uniform(*_RETRY_PAUSE))
            if urgent() or monotonic() - self.failed_at > _UNHURRIED_PAUSE:
                return

    async def _try(self) -> AsyncLink | None:
        totals = self._pool._stats.totals
        try:
            link = await self.connect(Deadline(DEFAULT_TIMEOUT))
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

    def count(self, link: AsyncLink) -> None:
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

    async def connect(self, deadline: Deadline, require_graph: str | None = None) -> AsyncLink:
        """One round of attempts, over every host. The error never holds the password."""
        began = monotonic()
        target = await self._target(deadline)
        try:
            link, greeting = await self._hosts.reach(
                target, require_graph, deadline, self._failures
            )
        except psycopg.Error as error:
            failure = type(error)(target.redact(str(error)))
        else:
            try:
                if require_graph and not greeting.graph_exists:
                    raise GraphNotFound.named(require_graph, on_agensgraph=link.has_graphs)
                await self._make_ready(link, greeting, target, deadline)
            except BaseException:
                link.slot.shut()
                raise
            link.took = monotonic() - began
            return link
        raise failure

    async def _target(self, deadline: Deadline) -> Target:
        given = [self._pool.conninfo, self._pool.kwargs]
        try:
            if any(map(callable, given)):
                await runtime.within(deadline.expires_at, _resolve_each, given)
        except Expired:
            raise ConfigurationError(
                f"the function given as conninfo or kwargs took more than {deadline.total:g} s"
            ) from None
        except Exception as error:
            raise ConfigurationError(
                f"the function given as conninfo or kwargs raised {type(error).__name__}"
            ) from error
        return parse_target(*given)

    async def _make_ready(
        self, link: AsyncLink, greeting: Greeting, target: Target, deadline: Deadline
    ) -> None:
        pool = self._pool
        pooling = None
        if greeting.pid != link.pgconn.backend_pid:
            pooling = self.pooling = self.pooling or await detect_pooling(link, deadline)
        prepare(link, pool, greeting, pooling, target)
        link.generation = self.meet(link)
        if pool.configure:
            await configure(link, pool._itself(), pool.configure, target, deadline)
        link.expires_at = link.opened_at + pool.max_lifetime * uniform(0.95, 1)
        link.heard_at = monotonic()

    def meet(self, link: AsyncLink) -> int:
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
