"""What calls of `set_graph`, `set_settings` and `set_deadline` do to the core's scopes.

A call opens a scope in the running context, so that tasks which share a thread do not see each
other's choices. In a request's own thread it also goes on the request's scope, for the request's
code that runs in other contexts: its other tasks and `request_finished`.
"""

import threading
from collections import ChainMap
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from itertools import takewhile
from time import monotonic
from typing import TYPE_CHECKING, Any

from django.db import DEFAULT_DB_ALIAS, connections
from django.urls import Resolver404, resolve

from agensgraph_pool import ConnectionPool, Deadline
from agensgraph_pool.scope import GRAPH, Phase, Scope, current_scope, leave_alone, make_current

from . import _settings, _sources
from ._owners import Owner
from .django_internals import PooledBackend, runs_for_a_task

if TYPE_CHECKING:
    from ._responses import Body

Values = Mapping[tuple[str, str], Any]
"""By alias and name: a setting's, `GRAPH` or `DEADLINE`. None gives a value up."""
Choice = str | Mapping[str, object] | Deadline
"""What one call gives: a graph, settings or a deadline."""

DEADLINE = "statement_timeout"
"""No `settings=` can hold this name."""
UNLIMITED = Deadline(None)

leave_alone(runs_for_a_task)


@cache
def main_alias() -> str | None:
    """The alias whose deadline every other pool inherits."""
    aliases = sorted(connections, key=lambda alias: alias != DEFAULT_DB_ALIAS)
    return next((it for it in aliases if isinstance(connections[it], PooledBackend)), None)


class AliasScope(Scope):
    """A scope with a deadline for each alias."""

    deadlines: dict[str, Deadline]
    outside: Scope | None

    def deadline_of(self, alias: str) -> Deadline | None:
        return self.deadlines.get(alias)

    def values(self) -> Values:
        return _given_by(self) | {(alias, DEADLINE): it for alias, it in self.deadlines.items()}

    def amend(self, news: Values) -> None:
        values = {key: it for key, it in {**self.values(), **news}.items() if it is not None}
        self.deadlines = {alias: it for (alias, name), it in values.items() if name == DEADLINE}
        self.deadline = self.deadlines.get(main_alias() or DEFAULT_DB_ALIAS)
        give(self, values, news)


class Request(AliasScope, Owner):
    """One HTTP request. Django keeps its connections in one thread, under ASGI too."""

    thread: int | None = None
    target: tuple[str | None, str] | None = None
    """Its method and path, once Django's handler has it."""
    lost_write: BaseException | None = None
    """The error that the view swallowed, and that undid a write."""
    bodies: list["Body"]
    """Django leaves some unfinished ones to the collector, which runs their `finally` as anyone."""
    counts_every_scope = True

    def __init__(self, alias: str) -> None:
        self.began, self.checkouts, self.outside = monotonic(), {}, current_scope()
        self.deadlines, self.bodies = {alias: Deadline(_settings.deadline_of(alias))}, []
        # It has the tenant of a test that makes it, and never that of another request.
        inherits = self.outside is not None and self.outside.request is None
        super().__init__(self.deadlines[alias], inherit=inherits, request=True)
        self.open()

    @property
    def name(self) -> object:
        return self

    def __str__(self) -> str:
        """The route, which unlike the path holds no user's data."""
        with suppress(Resolver404):
            if self.target:
                return f"{self.target[0]} /{resolve(self.target[1]).route}"
        return "a request with no route"

    def deadline_of(self, alias: str) -> Deadline:
        """Every alias counts from the request's arrival."""
        if alias not in self.deadlines:
            deadline = self.deadlines[alias] = Deadline(_settings.deadline_of(alias))
            deadline.extend(self.began - monotonic())
        return self.deadlines[alias]

    def refund(self, since: float) -> None:
        """The time spent receiving the body does not count."""
        seconds, scopes = monotonic() - since, [self, *(current_scope() or self).lineage()]
        self.began += seconds
        ours = (it for it in scopes if isinstance(it, AliasScope) and it.request is self)
        for deadline in {each for it in ours for each in it.deadlines.values()}:
            deadline.extend(seconds)

    def values_of_blocks(self) -> Values:
        """What the running code has from scopes inside the request, which may end before it."""
        inside = list(takewhile(lambda it: it is not self, (current_scope() or self).lineage()))
        if inside and type(inside[-1]) is CallScope:
            inside.pop()  # Calls outside any block hold for the rest of the request.
        return dict(ChainMap(*map(_values_of, inside)))

    def start_streaming(self) -> None:
        super().start_streaming()
        for checkout in self.checkouts.values():
            checkout.asks_for_state = True

    def finish(self) -> None:
        """A checkout that is inside a transaction stays, until Django's connection is closed."""
        self.close()
        self.outside, self.bodies = None, []
        while self.checkouts:
            wrapper, checkout = self.checkouts.popitem()
            if wrapper.checkout is not checkout:
                checkout.end()
            elif not checkout.in_transaction:
                wrapper.return_connection()


class CallScope(AliasScope):
    """What calls have chosen. Tasks may share one, so the next call replaces it."""

    def __init__(self, values: Values) -> None:
        request = current_request()
        self._ends_with = request if request and request.phase is not Phase.ENDED else None
        super().__init__()
        self.deadlines, self.outside = {}, current_scope()
        self.amend(values)
        self.open()

    @property
    def phase(self) -> Phase:
        """Unless it ends sooner, it streams and ends when its request does."""
        follows = self._phase is not Phase.ENDED and self._ends_with
        return follows.phase if follows else self._phase

    @phase.setter
    def phase(self, phase: Phase) -> None:
        self._phase = phase

    def overtaken_by(self, left: Scope) -> bool:
        """A call inside a `with` block outlasts the block, but for what the block itself chose."""
        if isinstance(self, WithScope) or left is not self.outside:
            return super().overtaken_by(left)
        make_current(left)
        left.close()
        if isinstance(left, WithScope):
            choose({key: it for key, it in self.values().items() if key not in left.values()})
        elif self.request:
            choose(self.values())
        return True


class WithScope(CallScope):
    """What a call under `with` has chosen, which no later call replaces."""


class Call:
    """A call holds at once. Under `with`, it is taken back and holds for the block alone."""

    def __init__(self, alias: str, pool: ConnectionPool, choice: Choice) -> None:
        graph = choice if isinstance(choice, str) else None
        checked = pool.scope(None, graph, choice if isinstance(choice, Mapping) else None)
        news = {DEADLINE: choice} if isinstance(choice, Deadline) else checked.own(pool)
        self._values = {(alias, name): it for name, it in news.items()}
        self._replaced = choose(self._values)

    def __enter__(self) -> None:
        choose(*self._replaced)
        self._scope = WithScope(self._values)

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self._scope.__exit__(error_type)


def choose(news: Values, for_request: Values | None = None) -> tuple[Values, Values]:
    """Put `news` in force, and give the arguments that undo that."""
    had: Values = {}
    request_had: Values = {}
    outside = current_scope()
    if type(outside) is CallScope and outside.phase is not Phase.ENDED:
        had, outside = outside.values(), outside.outside
        make_current(outside)
    if (request := served_here()) and request is outside:
        request_had = request.values()
        request.amend(news if for_request is None else for_request)
    if values := {key: it for key, it in {**had, **news}.items() if it is not None}:
        CallScope(values)
    return {key: had.get(key) for key in news}, {key: request_had.get(key) for key in news}


def end_job(alias: str) -> None:
    """Task queues close the connection between jobs, and one job's tenant must not reach the next.

    Channels closes it between a consumer's messages too, so an async task keeps its tenant.
    """
    scope = current_scope()
    if type(scope) is not CallScope or scope.request:
        return
    if not any(isinstance(each, WithScope) for each in scope.lineage()):
        keys = [(alias, DEADLINE)] if runs_for_a_task() else scope.values()
        choose({key: None for key in keys if key[0] == alias})


def _values_of(scope: Scope) -> dict[tuple[str, str], Any]:
    return dict(scope.values()) if isinstance(scope, AliasScope) else _given_by(scope)


def present_tenant() -> Values:
    """The graph and the settings of every alias, whichever scope gives them."""
    scopes = scope.lineage() if (scope := current_scope()) else ()
    return {key: it for key, it in ChainMap(*map(_values_of, scopes)).items() if key[1] != DEADLINE}


def without_graph(alias: str, pool: ConnectionPool) -> Scope:
    """A scope in which to look for a graph: the present one may be gone, or not yet chosen."""
    scope, outside = Scope(deadline_of(alias), inherit=False), current_scope()
    scope.assign(pool, None, dict(outside.tenant(pool).settings) if outside else None)
    return scope


def give(scope: Scope, values: Values, changed: Values) -> None:
    for alias in {alias for alias, name in changed if name != DEADLINE}:
        settings = {n: it for (of, n), it in values.items() if of == alias and n != DEADLINE}
        scope.assign(_sources.newest()[alias], settings.pop(GRAPH, None), settings)


def _given_by(scope: Scope) -> dict[tuple[str, str], Any]:
    pools = _sources.newest().items()
    return {(alias, name): it for alias, pool in pools for name, it in scope.own(pool).items()}


def deadline_of(alias: str) -> Deadline:
    for each in scope.lineage() if (scope := current_scope()) else ():
        if not isinstance(each, AliasScope):
            return each.deadline
        if each.phase is not Phase.ENDED and (deadline := each.deadline_of(alias)):
            return deadline if each.phase is Phase.OPEN else Deadline(deadline.total)
    return UNLIMITED


def current_request() -> Request | None:
    """The request that this code runs for, in whichever thread. It may have ended."""
    request = scope.request if (scope := current_scope()) else None
    return request if isinstance(request, Request) else None


def served_here() -> Request | None:
    """The running request, if this is the thread that Django keeps its connections in."""
    request = current_request()
    if request and request.thread == threading.get_ident() and request.phase is not Phase.ENDED:
        return request
    return None
