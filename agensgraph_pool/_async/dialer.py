"""Making connections: choosing a host, learning what answers, and pacing the retries."""

import logging
from collections.abc import Callable
from math import inf
from random import uniform
from threading import RLock
from time import monotonic
from typing import TYPE_CHECKING, Any

import psycopg
from psycopg.adapt import AdaptersMap
from psycopg.conninfo import conninfo_attempts_async, make_conninfo, timeout_from_conninfo
from psycopg.rows import tuple_row

from .._deadline import Deadline
from .._policy.baseline import Baseline, limit_from, literal, pooler_settings
from .._policy.conninfo import Target, parse_target
from .._policy.framing import Pooling
from .._policy.options import DEFAULT_TIMEOUT
from .._policy.restarts import IDENTITY_COLUMNS, identity_from
from .._policy.state import SessionState
from .._runtime import awaiting as runtime
from .._values import register_graph_types
from ..errors import ConfigurationError, GraphNotFound, PoolerLimit
from ..http import describe, is_connection_loss
from . import hooks
from .connection import AsyncConnection
from .link import AsyncLink, AsyncSlot
from .pooler import detect_pooling

if TYPE_CHECKING:
    from .pool import AsyncConnectionPool

logger = logging.getLogger("agensgraph_pool")

_INTRODUCTION = (
    b"""SELECT %s, pg_catalog.pg_backend_pid(), session_user,
    pg_catalog.current_setting('statement_timeout'), pg_catalog.current_setting('role'),
    pg_catalog.current_setting('graph_path', true), """
    % IDENTITY_COLUMNS
)
_GRAPH_EXISTS = b"EXISTS (SELECT FROM pg_catalog.ag_graph WHERE graphname = %s)"

_RETRY_PAUSE = (0.04, 0.12)
_UNHURRIED_PAUSE = 1.0
_LEAST_PATIENCE = 0.25
_PATIENT_EVERY = 10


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
        self._last_address: tuple[object, ...] = ()
        self._patience = _LEAST_PATIENCE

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
            await self._note_failure(error)
            return None
        self.count(link)
        if self.failure:
            logger.info("pool %r can connect again", self._pool.name)
        self.failure, self._failures, self._failing_since = None, 0, inf
        return link

    def count(self, link: AsyncLink) -> None:
        pool = self._pool
        pool._stats.totals["connections_num"] += 1
        pool._stats.totals["connections_ms"] += link.took * 1000
        if pool.on_timing:
            pool.on_timing("create", link.took)

    async def _note_failure(self, error: Exception) -> None:
        pool, now = self._pool, monotonic()
        reason = " ".join(str(error).split())
        if self.failure is None:
            logger.warning("pool %r cannot connect, and keeps trying: %s", pool.name, reason)
            self._failing_since = now
        self.failure, self.failed_at, self.pooling = reason, now, None
        self._failures += 1
        if now - self._failing_since >= pool.reconnect_timeout:
            self._failing_since = inf
            logger.error("pool %r has not connected for %g s", pool.name, pool.reconnect_timeout)
            if callback := pool.reconnect_failed:
                runtime.spawn(pool._report_to(callback), f"{pool.name}-reconnect-failed")

    async def connect(self, deadline: Deadline) -> AsyncLink:
        """One round of attempts, over every host. The error never holds the password."""
        began = monotonic()
        target = await self._target()
        try:
            link = await self._choose_host(target, deadline)
        except psycopg.Error as error:
            failure = type(error)(target.redact(str(error)))
        else:
            try:
                await self._prepare(link, target, deadline)
            except BaseException:
                link.slot.shut()
                raise
            link.took = monotonic() - began
            return link
        raise failure

    async def _target(self) -> Target:
        pool = self._pool
        try:
            conninfo, kwargs = (
                await runtime.resolve(pool.conninfo),
                await runtime.resolve(pool.kwargs),
            )
        except Exception as error:
            raise ConfigurationError(
                f"the function given as conninfo or kwargs raised {type(error).__name__}"
            ) from error
        return parse_target(conninfo, kwargs)

    async def _choose_host(self, target: Target, deadline: Deadline) -> AsyncLink:
        attempts = await conninfo_attempts_async(target.libpq)
        patient = float(timeout_from_conninfo(target.libpq))
        if len(attempts) == 1:
            return await self._dial(attempts[0], min(patient, deadline.remaining()), deadline)
        attrs = target.libpq.get("target_session_attrs")
        if attrs != "prefer-standby" and target.libpq.get("load_balance_hosts") != "random":
            attempts.sort(key=lambda attempt: _address(attempt) != self._last_address)
        wants_primary = attrs is None and len({_address(a)[:2] for a in attempts}) > 1
        # A silent host must not hold up the next, and a slow one must still get its chance.
        if self._failures % _PATIENT_EVERY != 1 + (_PATIENT_EVERY - 2) * bool(self._last_address):
            try:
                return await self._first_of(attempts, self._patience, wants_primary, deadline)
            except psycopg.errors.ConnectionTimeout:
                if self._last_address:
                    raise
        return await self._first_of(attempts, patient, wants_primary, deadline)

    async def _first_of(
        self,
        attempts: list[dict[str, Any]],
        patience: float,
        wants_primary: bool,
        deadline: Deadline,
    ) -> AsyncLink:
        errors: list[psycopg.Error] = []
        standby = None
        for attempt in attempts:
            began = monotonic()
            try:
                link = await self._dial(attempt, min(patience, deadline.remaining()), deadline)
            except psycopg.Error as error:
                errors.append(error)
                continue
            if not (wants_primary and link.identity.is_standby):
                self._last_address = _address(attempt)
                self._patience = max(_LEAST_PATIENCE, 3 * (monotonic() - began))
                return link
            link.slot.shut()
            standby = standby or attempt
            errors.append(psycopg.OperationalError(f"{link.identity.address} is a standby"))
        silent = any(isinstance(error, psycopg.errors.ConnectionTimeout) for error in errors)
        # A list of nothing but standbys is a read pool, unless it once had a primary.
        if standby and not self._pool._history.met_primary:
            return await self._dial(standby, min(patience, deadline.remaining()), deadline)
        kind = psycopg.errors.ConnectionTimeout if silent else psycopg.OperationalError
        raise kind("; ".join(map(str, errors)))

    async def _dial(self, attempt: dict[str, Any], timeout: float, deadline: Deadline) -> AsyncLink:
        """Connect to one host, and learn who it is and what state the session starts in."""
        address = f"{attempt.get('host') or 'the local socket'}:{attempt.get('port') or 5432}"
        try:
            slot = await AsyncSlot.open_one(make_conninfo("", **attempt), timeout)
        except psycopg.errors.ConnectionTimeout as error:
            raise type(error)(f"connecting to {address}: {error}") from None
        link, graph = AsyncLink(slot), self._pool.graph
        exists = _GRAPH_EXISTS % literal(graph) if graph and link.has_graphs else b"false"
        try:
            row = await link.drive_own(link.ask(_INTRODUCTION + exists), deadline.expires_at)
        except BaseException:
            slot.shut()
            raise
        link.identity = identity_from(row, address)
        link.introduction = row[3:]
        return link

    async def _prepare(self, link: AsyncLink, target: Target, deadline: Deadline) -> None:
        pool = self._pool
        pid, link.login, limit, role, graph_in_force, graph_exists = link.introduction
        if pool.graph and graph_exists != "t":
            raise GraphNotFound.named(pool.graph, on_agensgraph=link.has_graphs)
        pooled = int(pid) != link.pgconn.backend_pid
        if pooled and self.pooling is None:
            self.pooling = await detect_pooling(link, deadline)
        pooling = (pooled and self.pooling) or Pooling.SESSION
        if pooling is Pooling.SESSION:
            settings = pooler_settings(link.pgconn) if pooled else ()
            settings += (("role", role),) if role != "none" else ()
            baseline = Baseline(pool.graph or graph_in_force, limit_from(limit), settings)
        else:
            baseline = Baseline(pool.graph or "", limit_from(limit))
        link.state = SessionState(baseline, graph_in_force, link.has_graphs)
        if pooling is not Pooling.SESSION:
            link.share(pooling)
        link.client_state = AsyncConnection._template(
            _client_state(target.client, pool.guard_updates)
        )
        link.slot.forward_messages()
        link.generation = self.meet(link)
        if pool.configure:
            await self._configure(link, pool.configure, target, deadline)
        link.expires_at = link.opened_at + pool.max_lifetime * uniform(0.95, 1)
        link.heard_at = monotonic()

    async def _configure(
        self, link: AsyncLink, hook: hooks.Hook, target: Target, deadline: Deadline
    ) -> None:
        conn = AsyncConnection._lend(link, self._pool._itself(), deadline)
        try:
            await hooks.configure(conn, link, hook)
            link.client_state = conn._client_state()
        except Exception as error:
            if is_connection_loss(error) or isinstance(error, PoolerLimit):
                raise
            reason = getattr(getattr(error, "diag", None), "message_primary", None) or ""
            message = f"configure= failed with {describe(error)} {reason}".rstrip()
            raise ConfigurationError(target.redact(message)) from error
        finally:
            conn._kill()
        link.start_from_baseline()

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


def _address(attempt: dict[str, Any]) -> tuple[object, ...]:
    return attempt.get("host"), attempt.get("port"), attempt.get("hostaddr")


def _client_state(options: dict[str, Any], guards_updates: bool) -> dict[str, Any]:
    adapters = AdaptersMap((options.get("context") or psycopg.adapters).adapters)
    register_graph_types(adapters)
    return {
        "_autocommit": options["autocommit"],
        "_base_adapters": adapters,
        "_guards_updates": guards_updates,
        "prepare_threshold": options.get("prepare_threshold", 5),
        "row_factory": options.get("row_factory") or tuple_row,
        "cursor_factory": options.get("cursor_factory") or psycopg.AsyncCursor,
        "server_cursor_factory": psycopg.AsyncServerCursor,
    }
