"""Making connections: pacing the attempts, noticing a new server, and readying each for borrows."""

import logging
import threading
from collections.abc import Callable
from contextlib import suppress
from math import inf
from random import uniform
from time import monotonic
from typing import Any

import psycopg
from psycopg.adapt import AdaptersMap

from ..._claim import Claim
from ..._deadline import Deadline
from ..._policy.conninfo import Target, parse_target
from ..._policy.options import DEFAULT_TIMEOUT, Options
from ..._policy.stats import Stats
from ..._psycopg_internals import ClientState
from ..._query import fault_probes
from ..._runtime import Expired, new_poller
from ..._runtime import tasks as runtime
from ..._session.baseline import SET_BY_POOLER_QUERY, pooler_settings
from ..._session.framing import PoolMode
from ..._session.restarts import Identity, ServerHistory, is_outage
from ..._session.session import Server
from ..._values import register_graph_types
from ...errors import ConfigurationError, GraphNotFound, PoolerLimit
from ...http import describe, is_connection_loss
from ..backend import AsyncBackend
from ..handle.connection import AsyncConnection
from ..handle.connection_class import handle_class
from . import user_hooks
from .hosts import AsyncHosts, Reached
from .pooler import find_mode, is_pgpool

logger = logging.getLogger("agensgraph_pool")

_RETRY_PAUSE = (0.04, 0.12)
_UNHURRIED_PAUSE = 1.0


class AsyncConnector:
    def __init__(
        self,
        options: Options[user_hooks.Hook],
        stats: Stats,
        history: ServerHistory,
        on_long_outage: Callable[[], None],
        on_wrong_setting: Callable[[Exception], None],
    ) -> None:
        new_poller()  # Raises under eventlet, now and not after many retries.
        self.failure: str | None = None
        """Why the last attempt failed, until one succeeds."""
        self._options, self._stats, self._history = options, stats, history
        self._on_long_outage, self._on_wrong_setting = on_long_outage, on_wrong_setting
        self._hosts = AsyncHosts(history)
        self._pooler_mode: PoolMode | None = None
        self._is_pgpool: dict[Identity, bool] = {}
        self._faults_absent: dict[str | None, frozenset[str]] = {}
        self._failed_at, self._failing_since, self._failures = 0.0, inf, 0
        self._one_at_a_time = runtime.Mutex()
        self._meeting = threading.RLock()

    async def keep_trying(
        self, wanted: Callable[[], bool], urgent: Callable[[], bool]
    ) -> AsyncBackend | None:
        """Connect, for as long as a connection is wanted. In an outage one caller tries for all."""
        while wanted():
            if self.failure is None:
                backend = await self._try()
            else:
                await self._one_at_a_time.acquire(inf)
                try:
                    await self._pause(wanted, urgent)
                    backend = await self._try() if self.failure and wanted() else None
                finally:
                    self._one_at_a_time.release()
            if backend:
                return backend
        return None

    async def _pause(self, wanted: Callable[[], bool], urgent: Callable[[], bool]) -> None:
        while self.failure and wanted():
            await runtime.sleep(uniform(*_RETRY_PAUSE))
            if urgent() or monotonic() - self._failed_at > _UNHURRIED_PAUSE:
                return

    async def _try(self) -> AsyncBackend | None:
        began = monotonic()
        try:
            backend = await self.connect(Deadline(DEFAULT_TIMEOUT))
        except Exception as error:
            self._stats.add("connections_num")
            self._stats.add("connections_errors")
            self._note_failure(error)
            if self._history.is_empty and not is_outage(error):
                self._on_wrong_setting(error)  # What open() would have raised.
            return None
        self.count(monotonic() - began)
        failure, self.failure, self._failures, self._failing_since = self.failure, None, 0, inf
        if failure:
            logger.info("pool %r can connect again", self._options.name)
        return backend

    def count(self, seconds: float) -> None:
        self._stats.add("connections_num")
        self._stats.add("connections_ms", seconds * 1000)
        if self._options.on_timing:
            self._options.on_timing("create", seconds)

    def _note_failure(self, error: Exception) -> None:
        name, limit, now = self._options.name, self._options.reconnect_timeout, monotonic()
        is_news, self.failure = self.failure is None, " ".join(str(error).split())
        self._failed_at, self._failures = now, self._failures + 1
        self.forget_pooler()
        if is_news:
            self._failing_since = now
            logger.warning("pool %r cannot connect, and keeps trying: %s", name, self.failure)
        if now - self._failing_since >= limit:
            self._failing_since = inf
            logger.error("pool %r has not connected for %g s", name, limit)
            self._on_long_outage()

    def forget_pooler(self) -> None:
        """A pooler that went away may come back in another mode."""
        self._pooler_mode = None

    async def connect(self, deadline: Deadline, require_graph: str | None = None) -> AsyncBackend:
        """One round of attempts, over every host. The error never holds the password."""
        target = await self._target(deadline)
        try:
            reached = await self._hosts.reach(target, require_graph, deadline, self._failures)
        except psycopg.Error as error:
            failure = type(error)(target.redact(str(error)))
        else:
            backend = reached.backend
            try:
                if require_graph and not reached.greeting.graph_exists:
                    has_graphs = backend.session.has_graphs
                    raise GraphNotFound.named(require_graph, on_agensgraph=has_graphs)
                await self._make_ready(reached, target, deadline)
            except BaseException:
                backend.slot.shut()
                raise
            return backend
        raise failure

    async def _target(self, deadline: Deadline) -> Target:
        try:
            given = [
                await runtime.within(deadline.expires_at, runtime.resolve, it)
                if callable(it)
                else it
                for it in (self._options.conninfo, self._options.kwargs)
            ]
        except Expired:
            raise ConfigurationError(
                f"the function given as conninfo or kwargs took more than {deadline.total:g} s"
            ) from None
        except Exception as error:
            raise ConfigurationError(
                f"the function given as conninfo or kwargs raised {type(error).__name__}"
            ) from error
        return parse_target(*given)

    async def _make_ready(self, reached: Reached, target: Target, deadline: Deadline) -> None:
        options, backend = self._options, reached.backend
        server = await self._learn(reached, deadline)
        backend.session.start(server, options.graph, options.guard_updates, options.skip_guards)
        if options.keeps_connections:
            await backend.drive_own(backend.session.start_keeping_plans(), deadline.expires_at)
        backend.set_client(_client_state(target.client, options.connection_class))
        generation = self.meet(backend)
        if options.configure:
            await self._configure(backend, options.configure, target, deadline)
        backend.enter_service(generation, options.max_lifetime * uniform(0.95, 1))

    async def _learn(self, reached: Reached, deadline: Deadline) -> Server:
        backend, greeting, declared = reached.backend, reached.greeting, self._options.pooler
        mode, settings, route = None, (), greeting.identity
        if route not in self._is_pgpool:
            self._is_pgpool[route] = await is_pgpool(backend, greeting, deadline)
        if self._is_pgpool[route]:
            declared = "transaction"
        if greeting.pid != backend.pgconn.backend_pid or declared == "transaction":
            mode = self._pooler_mode or await find_mode(backend, declared, deadline)
            self._pooler_mode = mode
            asking = backend.session.ask(SET_BY_POOLER_QUERY)
            (names,) = await backend.drive_own(asking, deadline.expires_at)
            settings = pooler_settings(backend.pgconn, names)  # type: ignore[assignment]
        expects_primary = self._history.met_primary or greeting.writable or reached.lacks_primary
        faults_absent = await self._probe_faults(backend, greeting.identity.started, deadline)
        return Server(greeting, mode, settings, faults_absent, expects_primary)

    async def _probe_faults(
        self, backend: AsyncBackend, run: str, deadline: Deadline
    ) -> frozenset[str]:
        """Each run of a server is asked once. A probe that fails leaves its fault assumed."""
        if run not in self._faults_absent:
            absent = set()
            for name, probe in fault_probes(backend.session.agversion).items():
                with suppress(psycopg.ProgrammingError, psycopg.DataError, psycopg.InternalError):
                    answer = await backend.drive_own(
                        backend.session.ask(probe), deadline.expires_at
                    )
                    absent |= {name} if answer in (["t"], ["true"]) else set()
            self._faults_absent[run] = frozenset(absent)
        return self._faults_absent[run]

    async def _configure(
        self, backend: AsyncBackend, hook: user_hooks.Hook, target: Target, deadline: Deadline
    ) -> None:
        claim = Claim(deadline, holder="configure=", has_context=True)
        try:
            with user_hooks.temporary_handle(backend, self._options, claim) as conn:
                await user_hooks.configure(conn, backend, hook)
        except Exception as error:
            if is_connection_loss(error) or isinstance(error, PoolerLimit):
                raise
            message = f"configure= failed with {describe(error)}"
            # This is logged. Class 42 names objects and rights; others can quote a parameter.
            if isinstance(error, psycopg.Error) and (error.sqlstate or "").startswith("42"):
                message += f" {error.diag.message_primary}"
            raise ConfigurationError(target.redact(message)) from error
        backend.slot.take_back()

    def meet(self, backend: AsyncBackend) -> int:
        """Retire the pool's connections if this one found a new server. Gives the generation."""
        identity, writable = backend.session.identity, backend.session.server.greeting.writable
        with self._meeting:
            if event := self._history.meet(identity, writable):
                logger.warning(
                    "pool %r detected a %s (now at %s), and retires its connections",
                    *(self._options.name, event, identity.address),
                )
            return self._history.generation


def _client_state(arguments: dict[str, Any], connection_class: type | None) -> ClientState:
    """What handles start with, from the arguments that `psycopg.connect()` takes for itself."""
    adapters = AdaptersMap((arguments.get("context") or psycopg.adapters).adapters)
    register_graph_types(adapters)
    attributes = {name: arguments.get(name) for name in ("row_factory", "cursor_factory")}
    attributes = {name: value for name, value in attributes.items() if value}
    if "prepare_threshold" in arguments:
        attributes["prepare_threshold"] = arguments["prepare_threshold"]
    kind = handle_class(connection_class)
    is_custom = kind is not AsyncConnection
    return ClientState(
        kind, is_custom, adapters, arguments["autocommit"], b"BEGIN", (*attributes.items(),)
    )
