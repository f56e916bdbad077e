# Generated from _async/lending/hosts.py by `make sync`. Edit that file, not this one.
"""Choosing among the hosts of a connection string."""

from functools import lru_cache
from time import monotonic
from typing import Any, NamedTuple

import psycopg
from psycopg.conninfo import conninfo_attempts, make_conninfo, timeout_from_conninfo
from psycopg.errors import ConnectionTimeout

from ..._deadline import Deadline
from ..._policy.conninfo import Target
from ..._session.greeting import Greeting, greeting_from, greeting_query
from ..._session.restarts import ServerHistory, is_outage
from ...errors import ConfigurationError
from ..backend import Backend

Attempt = dict[str, Any]


class Reached(NamedTuple):
    backend: Backend
    greeting: Greeting
    lacks_primary: bool = False
    """Whether this is a standby, chosen from several hosts of which none was the primary."""


_OLDEST_SERVER = 13
"""The first with pg_current_xact_id_if_assigned(), which follows each query."""
_SHORTEST_TIMEOUT = 0.25
_FULL_TIMEOUT_EVERY = 10
"""One round in so many gives each host its whole connect_timeout."""
_conninfo = lru_cache(8)(make_conninfo)  # It parses its result, which a null pool would feel.


class Hosts:
    def __init__(self, history: ServerHistory) -> None:
        self._history = history
        self._last_address: tuple[object, ...] = ()
        self._quick = _SHORTEST_TIMEOUT
        """The usual timeout for each of several hosts: three times what the last one needed."""

    def reach(
        self, target: Target, graph: str | None, deadline: Deadline, failures: int
    ) -> Reached:
        """A silent host must not hold up the next, and a slow one must still get its chance."""
        attempts = conninfo_attempts(target.libpq)
        full = float(timeout_from_conninfo(target.libpq))
        if len(attempts) == 1:
            return _connect(attempts[0], graph, min(full, deadline.remaining()))
        role = target.libpq.get("target_session_attrs")
        if role != "prefer-standby" and target.libpq.get("load_balance_hosts") != "random":
            attempts.sort(key=lambda attempt: _address(attempt) != self._last_address)
        wants_primary = role is None and len({_address(each)[:2] for each in attempts}) > 1
        if (failures + 1) % _FULL_TIMEOUT_EVERY:
            try:
                return self._first_of(attempts, graph, self._quick, wants_primary, deadline)
            except ConnectionTimeout:
                if self._last_address:
                    raise
        return self._first_of(attempts, graph, full, wants_primary, deadline)

    def _first_of(
        self,
        attempts: list[Attempt],
        graph: str | None,
        timeout: float,
        wants_primary: bool,
        deadline: Deadline,
    ) -> Reached:
        errors: list[psycopg.Error] = []
        standby = None
        for attempt in attempts:
            began = monotonic()
            try:
                reached = _connect(attempt, graph, min(timeout, deadline.remaining()))
            except psycopg.Error as error:
                errors.append(error)
                continue
            if not (wants_primary and reached.greeting.identity.is_standby):
                self._last_address = _address(attempt)
                self._quick = max(_SHORTEST_TIMEOUT, 3 * (monotonic() - began))
                return reached
            reached.backend.slot.shut()
            standby = standby or attempt
            address = reached.greeting.identity.address
            errors.append(psycopg.OperationalError(f"{address} is a standby"))
        # A list of nothing but standbys is a read pool, unless it once had a primary.
        if standby and not self._history.met_primary:
            reached = _connect(standby, graph, min(timeout, deadline.remaining()))
            return reached._replace(lacks_primary=True)
        for refusal in errors:
            if not is_outage(refusal):  # The other addresses' being down must not hide it.
                raise refusal
        silent = any(isinstance(error, ConnectionTimeout) for error in errors)
        raise (ConnectionTimeout if silent else psycopg.OperationalError)(
            "; ".join(map(str, errors))
        )


def _connect(attempt: Attempt, graph: str | None, timeout: float) -> Reached:
    address = f"{attempt.get('host') or 'the local socket'}:{attempt.get('port') or 5432}"
    try:
        backend = Backend.open(_conninfo(**attempt), timeout)
        asking = backend.session.ask(greeting_query(graph if backend.session.has_graphs else None))
        try:
            if (major := backend.pgconn.server_version // 10000) < _OLDEST_SERVER:
                raise ConfigurationError(
                    f"the server at {address} is based on PostgreSQL {major}, and the pool needs "
                    f"{_OLDEST_SERVER} or later: upgrade to AgensGraph 2.{_OLDEST_SERVER} at least"
                )
            greeting = greeting_from(backend.drive_own(asking, monotonic() + timeout), address)
        except BaseException:
            backend.slot.shut()
            raise
    except ConnectionTimeout as error:
        raise ConnectionTimeout(f"connecting to {address}: {error}") from None
    return Reached(backend, greeting)


def _address(attempt: Attempt) -> tuple[object, ...]:
    return attempt.get("host"), attempt.get("port"), attempt.get("hostaddr")
