"""A scope is one unit of work, such as a request or a job. Every borrow inside it inherits from it.

It is the one owner of a tenant. Programs use `pool.scope()`. An adapter makes a `Scope`, assigns
its pools, opens it and closes it.
"""

import asyncio
import os
from collections.abc import Awaitable, Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import suppress
from contextvars import ContextVar
from enum import Enum
from types import MappingProxyType
from typing import Any, Protocol, Self, TypeVar
from weakref import WeakKeyDictionary

from msgspec import Struct

from ._choosers import Chooser
from ._deadline import UNLIMITED, Deadline, GivenDeadline, as_deadline
from ._policy.options import Options
from ._policy.settings import NO_TENANT, Tenant, check_settings, in_order
from ._values import check_graph_name

__all__ = ["Phase", "Scope", "Tenant", "Work", "current_scope", "leave_alone", "make_current"]

T = TypeVar("T")

_current: ContextVar["Scope | None"] = ContextVar("agensgraph_pool_scope", default=None)
current_scope: Callable[[], "Scope | None"] = _current.get
"""The innermost scope of the running task or thread."""
make_current: Callable[["Scope | None"], object] = _current.set
"""Set the running scope, for an adapter whose framework does not pass a context on."""

exemptions: list[Callable[[], bool]] = []
leave_alone = exemptions.append
"""Add a test for threads that do no request's work, and so need not name a tenant."""

GRAPH = "graph_path"
"""The graph's name among a tenant's parts. No `settings=` can hold it."""


class Phase(Enum):
    OPEN = "one deadline for everything"
    STREAMING = "the response has begun, so each statement and each fetch gets the budget anew"
    ENDED = "a task that outlives the scope has no deadline, and cannot borrow as its tenant"


_OPEN, _STREAMING, _ENDED = Phase


class Pool(Protocol):
    @property
    def options(self) -> Options[Any]: ...


class Work(Protocol):
    """A request's uncommitted work beside its own connection, which a dependency may yet commit.

    The last three methods are awaited if `is_async`, and run in a thread if not.
    """

    is_async: bool

    def is_pending(self) -> bool:
        """Whether it has a write that nothing has committed. No I/O."""

    def has_failed(self) -> bool:
        """Whether its dependency, which has exited early, swallowed the failure of a commit."""

    def is_same(self, value: object) -> bool:
        """Whether `value`, which a dependency took or yielded, is this session or connection."""

    def rollback(self) -> Awaitable[None] | None: ...

    def hold(self) -> Awaitable[None] | None:
        """Its dependency is about to exit early. It must stay usable after that."""

    def finish(self, commit: bool) -> Awaitable[None] | None:
        """The request is over. Commit what was written since, if the dependency committed."""


class Given(Struct, frozen=True):
    """A graph or a setting, as a scope gives it."""

    value: str
    scope: "Scope"
    is_part: bool
    """Whether it says whose data a borrow sees. What every request has is no part of a tenant."""


Inherited = Mapping[str, Given]
"""The graph and settings by name. A mapping is never changed, so `is` tells that two are equal."""

NOTHING: Inherited = MappingProxyType({})


def is_part(name: str) -> bool:
    return name in (GRAPH, "role", "search_path") or "." in name


def kinds_of(names: Iterable[str]) -> set[str]:
    """The arguments, `graph=` and `settings=`, that give these parts."""
    return {"graph" if name == GRAPH else "settings" for name in names}


def tenant_of(values: Mapping[str, str]) -> Tenant:
    settings = {name: value for name, value in values.items() if name != GRAPH}
    return Tenant(values.get(GRAPH), in_order(settings)) if values else NO_TENANT


class _Choice(Struct):
    """What one scope gives one pool."""

    options: Options[Any]
    given: Inherited
    choosers: Mapping[str, Chooser]
    """For "graph" and "settings", the function that has yet to give an answer."""

    def announce(self) -> None:
        """Tell the pool what its requests choose, which a plain thread must give from now on."""
        parts = (name for name, each in self.given.items() if each.is_part)
        self.options.chosen_by_requests.update(self.choosers, kinds_of(parts))


class Scope:
    """`deadline` is seconds or a `Deadline`, and None inherits. `str(name)` names its borrows.

    A `request` inherits nothing, unless it says so: one that another makes in-process stands alone.
    """

    __slots__ = (
        *("_choices", "_deadline", "_inherits", "_is_request", "_name", "_outer", "_previous"),
        *("_request", "_shows_tenant", "_work", "encloses_route", "may_have_committed", "phase"),
        *("_is_closed", "failed_route", "is_in_dependency", "root"),
    )
    counts_every_scope = False
    """For a request: whether any `pool.scope()` in it turns rule 2 on, around the route or not."""

    def __init__(
        self,
        deadline: GivenDeadline | None = None,
        *,
        name: object = None,
        inherit: bool | None = None,
        request: bool = False,
    ) -> None:
        self._deadline = None if deadline is None else as_deadline(deadline)
        self._name, self._is_request, self._is_closed = name, request, False
        self._inherits = self._shows_tenant = not request if inherit is None else inherit
        self._outer: Scope | None = None
        self._previous: Scope | None = None
        """What its context had before. Unlike `_outer`, it is kept when ended scopes are merged."""
        self._request: Scope | None = None
        self._choices: dict[Hashable, _Choice] = {}
        self._work: WeakKeyDictionary[Any, tuple[Callable[[Any], Work], Any]] | None = None
        self.root: Scope | None = None
        """The outermost scope that was running when this one opened, if that is another."""
        self.phase = _OPEN
        self.encloses_route = request
        """Whether its tenant lasts until its request ends, and reaches its `conn`."""
        self.is_in_dependency = False
        """For a request: whether a dependency is running, whose scope may enclose the route."""
        self.failed_route: Scope | None = None
        """For a request: the innermost scope that enclosed its route, once that has raised."""
        self.may_have_committed = False
        """Whether a write made inside it may be stored, so that repeating the work is not safe."""

    # Its life.

    def open(self) -> None:
        """Become the running context's scope, inside the one that it had."""
        outer = self._outer = self._previous = _current.get()
        if outer:
            outer._merge_ended()
            if not self._is_request:
                root, self._request = outer.root or outer, outer.request
                self.root = None if root.phase is _ENDED else root
        _current.set(self)

    def activate(self) -> None:
        """Become the scope of a context that a framework did not pass it on to."""
        _current.set(self)

    def start_streaming(self) -> None:
        if self.phase is _OPEN:
            self.phase = _STREAMING

    def stop_streaming(self) -> None:
        """The response was given up before it was sent, and the request is tried again."""
        if self.phase is _STREAMING:
            self.phase = _OPEN

    def close(self) -> None:
        """End it, from any context. The running one goes back to the scope outside."""
        self.phase, self._is_closed = _ENDED, True
        self._work = self.failed_route = None
        if _current.get() is self:
            _current.set(self._previous)

    def __enter__(self) -> Self:
        if self._outer or self.phase is _ENDED or _current.get() is self:
            raise RuntimeError("a scope is used once: call pool.scope() for each `with`")
        self.open()
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        innermost, had_ended = _current.get(), self.phase is _ENDED
        is_here = innermost is self or (innermost and innermost.overtaken_by(self))
        self.close()
        if not (is_here or had_ended or error_type):
            raise RuntimeError(_LEFT_ELSEWHERE)

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self.__exit__(error_type)

    def overtaken_by(self, left: "Scope") -> bool:
        """Whether `left` has ended before this scope inside it, as when a generator is paused here.

        The code that runs next may be in this scope or outside `left`. So the scopes in between end
        too, and a borrow that would take a tenant from them is refused.
        """
        inside: list[Scope] = []
        for scope in self._chain():
            inside.append(scope)
            if scope._previous is left:
                scope._previous = left._previous
                for each in inside:
                    each.phase = _ENDED
                if all(each._is_closed for each in inside):  # Another task closed them.
                    left.activate()
                return True
        return False

    def _chain(self) -> Iterator["Scope"]:
        scope: Scope | None = self
        while scope:
            yield scope
            scope = scope._outer

    def _merge_ended(self) -> None:
        """Merge ended scopes, or a job that starts its successor makes the chain ever longer."""
        for scope in self._chain():
            while scope.phase is _ENDED and (outer := scope._outer) and outer.phase is _ENDED:
                choices = dict(scope._choices)
                for key, under in outer._choices.items() if scope._shows_tenant else ():
                    over = choices.get(key, under)
                    given = {**under.given, **over.given}
                    choices[key] = _Choice(over.options, given, {**under.choosers, **over.choosers})
                scope._choices = choices
                scope._inherits &= outer._inherits
                scope._shows_tenant &= outer._shows_tenant
                scope._outer, outer._previous = outer._outer, None

    # What reaches every pool.

    @property
    def request(self) -> "Scope | None":
        """The request that it is, or was opened in. That may have ended."""
        return self if self._is_request else self._request

    @property
    def deadline(self) -> Deadline:
        """The budget for what starts now. Replacing it also changes that of open borrows."""
        if self._deadline is None or self.phase is _ENDED:
            return self._outer.deadline if self._inherits and self._outer else UNLIMITED
        return self._deadline if self.phase is _OPEN else Deadline(self._deadline.total)

    @deadline.setter
    def deadline(self, deadline: GivenDeadline | None) -> None:
        self._deadline = None if deadline is None else as_deadline(deadline)

    @property
    def renews_deadline(self) -> bool:
        if self._deadline is None or self.phase is _ENDED:
            return bool(self._inherits and self._outer and self._outer.renews_deadline)
        return self.phase is not _OPEN

    @property
    def name(self) -> object:
        if self._name is None and self._inherits and self._outer:
            return self._outer.name
        return self._name

    def __str__(self) -> str:
        return str(self.name or "a scope")

    def note_commit(self) -> None:
        """Every scope outside hears of it too: `inherit=False` does not make a write repeatable."""
        for scope in self._chain():
            scope.may_have_committed = True

    def enlist(self, subject: T, kind: Callable[[T], Work]) -> None:
        """Tell its request of a session or a connection, which is held weakly."""
        if (request := self.request) and request.phase is _OPEN:
            task = None
            with suppress(RuntimeError):  # In a thread.
                task = asyncio.current_task()
            if request._work is None:
                request._work = WeakKeyDictionary()
            request._work[subject] = kind, task

    def enlisted(self, of_any_task: bool = False) -> list[Work]:
        """The request's work. That of other running tasks is only half done, and is left out."""
        return [
            kind(subject)
            for subject, (kind, task) in list(self._work.items() if self._work else ())
            if of_any_task or task is None or task.done() or task is asyncio.current_task()
        ]

    # What reaches only the pools that it was given.

    def assign(
        self,
        pool: Pool,
        graph: str | Callable[[], object] | None = None,
        settings: Mapping[str, object] | Callable[[], object] | None = None,
        *,
        fixed: bool = False,
    ) -> None:
        """Give `pool` a graph and settings, in place of those given before.

        A function is asked when a borrow needs it, and again while it gives no answer. `fixed` says
        that a value is the same for every request.
        """
        given: dict[str, Given] = {}
        choosers: dict[str, Chooser] = {}
        for kind, choice in ("graph", graph), ("settings", settings):
            if callable(choice):
                choosers[kind], self.encloses_route = Chooser(choice), True
            elif choice is not None:
                given |= self._checked(kind, choice, fixed)
        own = _Choice(pool.options, given or NOTHING, choosers)
        self._choices = {**self._choices, pool.options.scope_key: own}
        if self.encloses_route and (given or choosers):
            own.announce()

    def enclose_route(self) -> None:
        """A dependency or a middleware has opened this around a route, as the request's tenant."""
        for scope in self.lineage():
            if not scope.encloses_route:
                scope.encloses_route = True
                scope.announce()

    def announce(self) -> None:
        for choice in self._choices.values():
            choice.announce()

    @property
    def has_lapsed(self) -> bool:
        """Whether its tenant no longer holds. A stream can outlast a scope around its route."""
        request = self.request if self.encloses_route else None
        return self.phase is _ENDED and (request or self).phase is _ENDED

    def _checked(self, kind: str, choice: object, fixed: bool = False) -> dict[str, Given]:
        values = ((GRAPH, check_graph_name(choice)),) if kind == "graph" else check_settings(choice)
        return {name: Given(value, self, not fixed and is_part(name)) for name, value in values}

    def lineage(self) -> Iterator["Scope"]:
        """Itself and the scopes whose tenant it inherits, the innermost first."""
        scope: Scope | None = self
        while scope:
            yield scope
            scope = scope._outer if scope._shows_tenant else None

    @property
    def starts_clean(self) -> bool:
        """Whether this is, or is inside, a request or a scope with `inherit=False`."""
        return any(scope._is_request or not scope._shows_tenant for scope in self.lineage())

    def known(self, options: Options[Any], has_graph: bool = False) -> tuple[Inherited, bool]:
        """What a borrow inherits so far, and whether that is all: no function is left to ask."""
        given, is_all = self._known(options.scope_key, has_graph, options.require_scope)
        if options.mirrored_key and (under := self._known(options.mirrored_key)[0]):
            given = {**under, **given} if given else under
        return given, is_all

    def _known(
        self, key: Hashable, has_graph: bool = False, is_strict: bool = True
    ) -> tuple[Inherited, bool]:
        given, is_all = NOTHING, True
        scope: Scope | None = self
        while scope:  # Not lineage(), since this runs before every statement.
            if scope._choices and (choice := scope._choices.get(key)):
                if choice.choosers and scope._may_ask(is_strict):
                    is_all &= "settings" not in choice.choosers and (has_graph or GRAPH in given)
                if choice.given:
                    given = {**choice.given, **given} if given else choice.given
            scope = scope._outer if scope._shows_tenant else None
        return given, is_all

    def unanswered(self, options: Options[Any]) -> Iterator[tuple["Scope", str, Chooser]]:
        for scope in self.lineage():
            if choice := scope._choices.get(options.scope_key):
                yield from ((scope, *each) for each in choice.choosers.items())

    def inherited(self, options: Options[Any], has_graph: bool = False) -> Inherited:
        """What a borrow inherits, once the functions have been asked."""
        for scope, kind, chooser in self._to_ask(options, has_graph):
            with self._without_tenant():
                scope._take_answer(options, kind, chooser, chooser.ask(self.deadline))
        return self.known(options)[0]

    async def ainherited(self, options: Options[Any], has_graph: bool = False) -> Inherited:
        for scope, kind, chooser in self._to_ask(options, has_graph):
            with self._without_tenant():
                scope._take_answer(options, kind, chooser, await chooser.aask())
        return self.known(options)[0]

    def _to_ask(
        self, options: Options[Any], has_graph: bool
    ) -> Iterator[tuple["Scope", str, Chooser]]:
        for scope, kind, chooser in self.unanswered(options):
            graph = self.known(options)[0].get(GRAPH)
            is_overridden = has_graph or (graph and scope in graph.scope.lineage())
            if scope._may_ask(options.require_scope) and not (kind == "graph" and is_overridden):
                yield scope, kind, chooser

    def _may_ask(self, is_strict: bool) -> bool:
        return self.phase is not _ENDED or not is_strict

    def _without_tenant(self) -> "Scope":
        """The scope in which a tenant function runs: the request's deadline, and no tenant."""
        scope = Scope(None if _current.get() is self else self.deadline)
        scope._shows_tenant = False
        return scope

    def _take_answer(
        self, options: Options[Any], kind: str, chooser: Chooser, answer: object
    ) -> None:
        """An empty answer is not kept: before its user has signed in, a request has no tenant."""
        chooser.was_asked, choice = True, self._choices[options.scope_key]
        if kind in choice.choosers and answer is not None and (news := self._checked(kind, answer)):
            choice.given = {**choice.given, **news}
            choice.choosers = {name: it for name, it in choice.choosers.items() if name != kind}

    def tenant(self, pool: Pool) -> Tenant:
        """The graph and the settings that it gives `pool`, without those of unasked functions."""
        return tenant_of({name: each.value for name, each in self.known(pool.options)[0].items()})

    def own(self, pool: Pool) -> dict[str, str]:
        """What it gives `pool` by itself, with the graph under `GRAPH`."""
        choice = self._choices.get(pool.options.scope_key)
        return {name: each.value for name, each in choice.given.items()} if choice else {}


def _end_inherited_scopes() -> None:
    """A forked child, such as a process pool's worker, never sees its parent's scopes end."""
    scope = _current.get()
    for each in scope._chain() if scope else ():
        each.phase = _ENDED


os.register_at_fork(after_in_child=_end_inherited_scopes)

_LEFT_ELSEWHERE = (
    "this scope was entered in one context and left in another, so the code in between ran outside "
    "it. Enter and leave it in one task or thread"
)
