"""Where the graph, the settings and the deadline that a program sets for an alias are kept.

In a request's own thread they go on the request's scope, which all its tasks share. Elsewhere they
go on a scope of the running context, so that tasks which share a thread do not see each other's.
A request's task puts its graph and settings on both, so that it keeps them when another chooses.
"""

import threading
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import cache
from time import monotonic
from typing import Any, NamedTuple, Self

from django.db import DEFAULT_DB_ALIAS, connections

from agensgraph_pool import ConnectionPool, Deadline
from agensgraph_pool.scope import Phase, Scope, Tenant, current_scope

from . import _settings, _threads, asgiref_hooks
from .django_hooks import PooledBackend

UNLIMITED = Deadline(None)


@cache
def main_alias() -> str | None:
    """The alias whose deadline every other pool inherits."""
    aliases = sorted(connections, key=lambda alias: alias != DEFAULT_DB_ALIAS)
    return next((it for it in aliases if isinstance(connections[it], PooledBackend)), None)


@dataclass(frozen=True)
class Choice:
    """What has been set for one alias. None inherits."""

    pool: ConnectionPool
    graph: str | None = None
    settings: Mapping[str, object] = field(default_factory=dict)
    deadline: Deadline | None = None


class AliasScope(Scope):
    """A scope with a `Choice` for each alias."""

    def __init__(
        self, deadline: Deadline | None = None, name: object = None, inherit: bool = True
    ) -> None:
        super().__init__(deadline, name=name, inherit=inherit)
        self.choices: dict[str, Choice] = {}
        self.outside = current_scope()

    def choose(self, alias: str, choice: Choice) -> None:
        self.assign(choice.pool, choice.graph, choice.settings)
        self.choices[alias] = choice

    def deadline_of(self, alias: str) -> Deadline:
        raise NotImplementedError

    def _chosen_deadline(self, alias: str) -> Deadline | None:
        return self.choices[alias].deadline if alias in self.choices else None


class ViewTenant(NamedTuple):
    """What a view ran under when it committed, for its streamed body."""

    chosen: Tenant
    seen: Tenant | None
    """With what its statements set. None if that could not be read."""

    def applied_to(self, now: Tenant) -> Tenant:
        """What has been chosen anew since then wins."""
        if self.seen is None:
            return now
        before, values = dict(self.chosen.settings), dict(self.seen.settings)
        for name in before.keys() - dict(now.settings).keys():
            values.pop(name, None)
        values.update(it for it in now.settings if it not in self.chosen.settings)
        graph = self.seen.graph if now.graph == self.chosen.graph else now.graph
        # A role may lack the right to set the others, so it stays last.
        return Tenant(graph, tuple(sorted(values.items(), key=lambda item: item[0] == "role")))


class Stage(Enum):
    """Which of a request's own code is running."""

    NONE = "it has yet to reach its view, or has a whole response"
    VIEW = "its middleware or its view"
    BODY = "its streamed body"
    PAUSED = "its streamed body waits to be read, and other code runs meanwhile"


class Request(AliasScope):
    """One HTTP request. Django keeps its connections in one thread, under ASGI too."""

    def __init__(self, alias: str, name: object, thread: int, caller: "Request | None") -> None:
        """`caller` is the request whose view has made this one, in-process."""
        self._main_alias, self._began = alias, monotonic()
        self._defaults = {alias: Deadline(_settings.deadline_of(alias))}
        super().__init__(self._defaults[alias], name, inherit=caller is None)
        self.thread, self.caller = thread, caller
        self.changes = 0
        """How often a choice or the phase has changed, by which its borrows notice."""
        self.stage, self.has_streamed_body = Stage.NONE, False
        self.view_tenants: dict[str, ViewTenant] = {}
        self._body_choices: dict[str, Choice] = {}
        """The tenant under which the streamed response was made, for each alias."""
        self._returns: list[Callable[[], None]] = []
        self._pinned: dict[tuple[str, str], Any] = {}
        """What its sync code chose, by alias and field. That code has no context to keep it in."""

    def choose(self, alias: str, choice: Choice) -> None:
        super().choose(alias, choice)
        self.changes += 1
        if alias == self._main_alias:
            self.deadline = choice.deadline or self._defaults[alias]

    def pin(self, alias: str, name: str, value: Any) -> None:
        self._pinned[alias, name] = _merged(self._pinned.get((alias, name)), value)

    def unless_pinned(self, alias: str, name: str, had: Any, value: Any) -> Any:
        """What a task's choice makes of `had`, for the other tasks and for its parent."""
        pinned = self._pinned.get((alias, name))
        if name != "settings":
            return had if had and had == pinned else value
        kept = {key: it for key, it in had.items() if pinned and pinned.get(key) == it}
        return {**had, **value, **kept}

    def deadline_of(self, alias: str) -> Deadline:
        if self.phase is Phase.ENDED:
            return deadline_of(self.outside, alias)
        return _renewed(self._chosen_deadline(alias) or self._default_deadline(alias), self.phase)

    def _default_deadline(self, alias: str) -> Deadline:
        """Every alias counts from the request's arrival."""
        if alias not in self._defaults:
            deadline = self._defaults[alias] = Deadline(_settings.deadline_of(alias))
            deadline.extend(self._began - monotonic())
        return self._defaults[alias]

    def refund(self, seconds: float) -> None:
        self._began += seconds
        chosen = [choice.deadline for choice in self.choices.values() if choice.deadline]
        for deadline in (*self._defaults.values(), *chosen):
            deadline.extend(seconds)

    def return_at_end(self, return_connection: Callable[[], None]) -> None:
        self._returns.append(return_connection)

    def finish(self) -> None:
        """Django's own receiver returns connections too, but not under its test client."""
        self.close()
        while self._returns and self.thread == threading.get_ident():  # AsyncClient ends elsewhere.
            self._returns.pop()()

    def leave(self) -> None:
        """Give the running context back to whoever made the request."""
        switch_request(self.caller, self.outside)
        if self.caller:
            self.caller = self.outside = None

    def expect_streamed_body(self, pools: Mapping[str, ConnectionPool]) -> None:
        self.has_streamed_body = True
        scope = current_scope() or self
        for alias, pool in pools.items():
            if (tenant := scope.known_tenant(pool)) and (tenant.graph or tenant.settings):
                made_under = Choice(pool, tenant.graph, dict(tenant.settings))
                self._body_choices.setdefault(alias, made_under)

    def start_streaming(self) -> None:
        """A middleware's `with` block ends before the body runs, which must not lose its tenant."""
        for alias, made_under in self._body_choices.items():
            now = self.choices.get(alias) or Choice(made_under.pool)
            settings = {**made_under.settings, **now.settings}
            self.choose(alias, replace(now, graph=now.graph or made_under.graph, settings=settings))
        super().start_streaming()
        self.changes += 1


class ContextChoices(AliasScope):
    """Tasks may share one, so a change replaces it. That also keeps the chain of scopes short."""

    def __init__(self, choices: Mapping[str, Choice], replaced: Scope | None) -> None:
        super().__init__()
        self.close()  # It is no unit of work: nothing waits for its end.
        request = current_request()
        self._request = request if request and request.phase is not Phase.ENDED else None
        for alias, choice in choices.items():
            self.choose(alias, choice)
        self.after_job: Mapping[str, Choice] = choices
        if self._request and self._request.thread != threading.get_ident():
            # asgiref copies a job's context back to the view, which has a tenant of its own.
            self.after_job = replaced.after_job if isinstance(replaced, ContextChoices) else {}
            _threads.current_job().on_end(ContextChoices, self._undo_job)

    def _undo_job(self) -> None:
        for alias, choice in list(self.choices.items()):
            self.choose(alias, self.after_job.get(alias) or Choice(choice.pool))

    def deadline_of(self, alias: str) -> Deadline:
        deadline, phase = self._chosen_deadline(alias), self._deadline_phase
        if deadline is None or phase is Phase.ENDED:
            return deadline_of(self.outside, alias)
        return _renewed(deadline, phase)

    @property
    def _deadline_phase(self) -> Phase:
        return self._request.phase if self._request else Phase.OPEN

    @property  # type: ignore[misc]
    def deadline(self) -> Deadline:
        return self.deadline_of(main_alias() or DEFAULT_DB_ALIAS)

    @property
    def renews_deadline(self) -> bool:
        if self._chosen_deadline(main_alias() or DEFAULT_DB_ALIAS):
            return self._deadline_phase is Phase.STREAMING
        return super().renews_deadline


def _renewed(deadline: Deadline, phase: Phase) -> Deadline:
    return Deadline(deadline.total) if phase is Phase.STREAMING else deadline


def deadline_of(scope: Scope | None, alias: str) -> Deadline:
    if isinstance(scope, AliasScope):
        return scope.deadline_of(alias)
    return scope.deadline if scope else UNLIMITED


# The request of the running code.


class _AsgiThread(threading.local):
    """Django 5.2 sends an ASGI request's signals in its thread, but outside its context."""

    request: Request | None = None

    def running(self) -> Request | None:
        request = self.request
        if request and request.phase is not Phase.ENDED and request.stage is not Stage.PAUSED:
            return request
        return None


request_of_context: ContextVar[Request | None] = ContextVar("agensgraph_request", default=None)
asgi_thread = _AsgiThread()
_NO_SCOPE = Scope()
_NO_SCOPE.close()


def current_request() -> Request | None:
    """The request that this code runs for, in whichever thread. It may have ended."""
    if request := request_of_context.get():
        return request
    if request := asgi_thread.running():
        activate(request)
    return request


def activate(request: Request) -> None:
    request_of_context.set(request)
    request.activate()


def switch_request(request: Request | None, scope: Scope | None) -> None:
    request_of_context.set(request)
    switch_to(scope)


def switch_to(scope: Scope | None) -> None:
    if current_scope() is not scope:
        (scope or _NO_SCOPE).activate()


# Changes.

_open_blocks: ContextVar[tuple["Change", ...]] = ContextVar("agensgraph_blocks", default=())


class Change:
    """One field of an alias's `Choice`, set at once. As a `with` block, it is undone at the end."""

    def __init__(self, alias: str, pool: ConnectionPool, request: Request | None) -> None:
        """`request` is the one that this thread serves."""
        self._alias, self._nothing, self._request = alias, Choice(pool), request
        # A `pool.scope()` inside the request would hide what is set on the request alone.
        self._in_context = request is None or current_scope() is not request

    def apply(self, name: str, value: Any) -> Self:
        self._name, self._value = name, value
        is_a_tasks = name != "deadline" and asgiref_hooks.runs_for_a_task()
        self._in_context |= is_a_tasks
        if request := self._request:
            had = self._request_had = getattr(self._choice(request.choices), name)
            if is_a_tasks:
                self._set_on_request(request, request.unless_pinned(self._alias, name, had, value))
            else:
                self._set_on_request(request, _merged(had, value))
                request.pin(self._alias, name, value)
        if self._in_context:
            self._context_had = getattr(self._choice(_context_choices()), name)
            self._set_in_context(_merged(self._context_had, value))
        return self

    def __enter__(self) -> None:
        if self._in_context:
            _open_blocks.set((*_open_blocks.get(), self))

    def __exit__(self, *_: object) -> None:
        if self._request:
            undone = self._undone(self._request.choices, self._request_had)
            self._set_on_request(self._request, undone)
            if not asgiref_hooks.runs_for_a_task():
                self._request.pin(self._alias, self._name, undone)
        if self in (blocks := _open_blocks.get()):  # The collector ends a block in any context.
            _open_blocks.set(tuple(block for block in blocks if block is not self))
            self._set_in_context(self._undone(_context_choices(), self._context_had))

    def _undone(self, choices: Mapping[str, Choice], had: Any) -> Any:
        """Only the block's own settings end with it: a role that was set meanwhile stays."""
        if self._name != "settings":
            return had
        now = self._choice(choices).settings
        kept = {name: value for name, value in now.items() if name not in self._value}
        return kept | {name: value for name, value in had.items() if name in self._value}

    def _choice(self, choices: Mapping[str, Choice]) -> Choice:
        return choices.get(self._alias, self._nothing)

    def _set_on_request(self, request: Request, value: Any) -> None:
        request.choose(self._alias, replace(self._choice(request.choices), **{self._name: value}))

    def _set_in_context(self, value: Any) -> None:
        choices = _context_choices()
        choice = replace(self._choice(choices), **{self._name: value})
        _replace_context_choices({**choices, self._alias: choice})


def _merged(old: object, new: object) -> object:
    return {**old, **new} if isinstance(old, Mapping) and isinstance(new, Mapping) else new


def _context_choices() -> Mapping[str, Choice]:
    scope = current_scope()
    return scope.choices if isinstance(scope, ContextChoices) else {}


def _replace_context_choices(choices: Mapping[str, Choice]) -> None:
    old = current_scope()
    if isinstance(old, ContextChoices):
        old.close()
    try:
        if kept := {alias: it for alias, it in choices.items() if it != Choice(it.pool)}:
            ContextChoices(kept, old).open()
    except BaseException:  # A refused setting must not cost the tenant that was in force.
        switch_to(old)
        raise


def end_job(alias: str) -> None:
    """Task queues close the connection between jobs, and one's tenant must not reach the next.

    Channels closes it between a consumer's messages too, so a task keeps its tenant.
    """
    choices = _context_choices()
    if alias not in choices or _open_blocks.get() or current_request():
        return
    old = choices[alias]
    new = replace(old, deadline=None) if asgiref_hooks.runs_for_a_task() else Choice(old.pool)
    _replace_context_choices({**choices, alias: new})


def keep_past_job() -> None:
    """What was just set is the calling task's, in whichever thread asgiref ran the call."""
    _threads.current_job().on_end(ContextChoices, lambda: None)


def move_choice(alias: str, pool: ConnectionPool) -> None:
    """A change of settings gives an alias a new pool, which must not drop its tenant."""
    scope = current_scope()
    for each in (scope, request_of_context.get()):
        if isinstance(each, AliasScope) and (choice := each.choices.get(alias)):
            each.choose(alias, replace(choice, pool=pool))
