"""A scope is one unit of work, such as a request or a job. Every borrow inside it inherits from it.

Programs use `pool.scope()`. An adapter makes a `Scope`, assigns its pools, opens it and closes it.
"""

import asyncio
from collections.abc import Awaitable, Callable, Generator, Hashable, Mapping
from contextvars import ContextVar, Token
from enum import Enum
from inspect import isawaitable, iscoroutine
from typing import Any, Protocol, Self

from ._deadline import UNLIMITED, Deadline
from ._policy.settings import NO_TENANT, Settings, Tenant, check_settings, merged
from ._values import check_graph_name
from .errors import DeadlineExceeded

__all__ = ["Participant", "Phase", "Scope", "Tenant", "current_scope"]

_current: ContextVar["Scope | None"] = ContextVar("agensgraph_pool_scope", default=None)
current_scope: Callable[[], "Scope | None"] = _current.get
"""The innermost scope of the running task or thread."""

Chooser = Callable[[], Any]
"""Gives a graph or settings when a borrow first needs them. It may be async."""


class Phase(Enum):
    OPEN = "one deadline for everything"
    STREAMING = "the response has begun, so each statement and each fetch gets the budget anew"
    ENDED = "a task that outlives the scope keeps its graph and settings, and has no deadline"


_OPEN, _ENDED = Phase.OPEN, Phase.ENDED


class Participant(Protocol):
    """Work, such as an ORM session, that an adapter ends before it sends a response's status."""

    is_async: bool

    def try_finish(self, commit: bool) -> bool:
        """Finish if that needs no I/O, which spares a sync session a thread."""

    def finish(self, commit: bool) -> Awaitable[None] | None: ...


class Scope:
    """`deadline` is seconds or a `Deadline`, and None inherits. `str(name)` names its borrows."""

    __slots__ = (
        *("_choices", "_deadline", "_inherits", "_name", "_outer", "_participants", "_token"),
        *("may_have_committed", "phase", "root"),
    )

    def __init__(
        self,
        deadline: Deadline | float | str | None = None,
        *,
        name: object = None,
        inherit: bool = True,
    ) -> None:
        self._deadline = deadline if isinstance(deadline, Deadline | None) else Deadline(deadline)
        self._name, self._inherits = name, inherit
        self._outer: Scope | None = None
        self._token: Token[Scope | None] | None = None
        self._choices: dict[Hashable, _Choice] = {}
        self._participants: list[Participant] = []
        self.root: Scope | None = None
        """The outermost scope that was running when this one opened, if that is another."""
        self.phase = _OPEN
        self.may_have_committed = False
        """Whether a write made inside it may be stored, so that repeating the work is not safe."""

    # Its life.

    def open(self, *, as_root: bool = False) -> None:
        """Become the running context's scope, inside the one that it had.

        A request opens `as_root`, so that one which another makes in-process commits for itself.
        """
        outer = self._outer = _current.get()
        if outer and not as_root and (root := outer.root or outer).phase is not _ENDED:
            self.root = root
        _current.set(self)

    def activate(self) -> None:
        """Become the scope of a context that a framework did not pass it on to."""
        _current.set(self)

    def start_streaming(self) -> None:
        if self.phase is _OPEN:
            self.phase = Phase.STREAMING

    def close(self) -> None:
        """End it, from any context. The running one goes back to the scope outside."""
        self.phase = _ENDED
        self._participants.clear()
        if _current.get() is self:
            _current.set(self._outer)
        if not self._inherits:
            # A server may start a request in a copy of the last one's context, without end.
            self._outer = None

    def __enter__(self) -> Self:
        if self._token or self.phase is _ENDED:
            raise RuntimeError("a scope is used once: call pool.scope() for each block")
        self._token = _current.set(_current.get())
        self.open()
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self.phase = _ENDED
        self._participants.clear()
        if not self._token:
            return  # A block outside it was left first, and has put the context back.
        innermost = _current.get()
        try:
            _current.reset(self._token)
        except ValueError:
            # The context that entered it still has it, and looks like a task started inside it.
            if self.sets_tenant:
                self._outer, self._inherits = _InDoubt(self._outer, None), True
            if error_type is None:
                raise RuntimeError(_LEFT_ELSEWHERE) from None
        else:
            if innermost is not self:
                self._overtake(innermost)

    def _overtake(self, scope: "Scope | None") -> None:
        """It was left before blocks inside it, so what runs next may be in those or outside."""
        blocks: list[Scope] = []
        while scope and scope is not self:
            blocks += scope.open_blocks()
            scope = scope.outer
        if scope is None:
            return
        for block in blocks:
            block.leave_context_alone()
        if blocks := [block for block in blocks if block.sets_tenant]:
            outer = _current.get()
            if isinstance(outer, _InDoubt) and not outer.open_blocks():
                outer = outer.outer  # Or a loop would make the chain ever longer.
            _InDoubt(outer, blocks).activate()

    def leave_context_alone(self) -> None:
        self._token = None

    @property
    def outer(self) -> "Scope | None":
        return self._outer

    def open_blocks(self) -> list["Scope"]:
        """The `with` blocks that it stands for, and that have yet to end."""
        return [self] if self._token and self.phase is not _ENDED else []

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self.__exit__(error_type)

    # What reaches every pool.

    @property
    def deadline(self) -> Deadline:
        """The budget for what starts now. Borrows that inherit it follow a replacement."""
        if self._deadline is None or self.phase is _ENDED:
            return self._outer.deadline if self._inherits and self._outer else UNLIMITED
        return self._deadline if self.phase is _OPEN else Deadline(self._deadline.total)

    @deadline.setter
    def deadline(self, deadline: Deadline | None) -> None:
        self._deadline = deadline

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
        self.may_have_committed = True
        if self._outer:
            self._outer.note_commit()

    def enlist(self, participant: Participant) -> None:
        """Have the request end `participant` before its response. After that, it is too late."""
        if self.root:
            self.root.enlist(participant)
        elif self.phase is _OPEN:
            self._participants.append(participant)

    def enlist_block(self, participant: Participant) -> None:
        """Offer an open block. Only an adapter that knows it to enclose the response takes it."""

    def take_participants(self) -> list[Participant]:
        taken, self._participants = self._participants, []
        return taken

    # What reaches only the pools that it was given.

    def assign(
        self,
        pool: Hashable,
        graph: str | Chooser | None = None,
        settings: Mapping[str, object] | Chooser | None = None,
    ) -> None:
        """Give later borrows from `pool` a graph and settings, in place of those given before."""
        self._choices[pool] = _Choice(graph, settings)

    @property
    def sets_tenant(self) -> bool:
        return not self._inherits or any(choice.is_given for choice in self._choices.values())

    def known_tenant(self, pool: Hashable, graph: str | None = None) -> Tenant | None:
        """What a borrow inherits, or None if a chooser has to run. `graph` is the borrow's own."""
        if not (self._choices or self._outer):
            return Tenant(graph) if graph else NO_TENANT
        settings: Settings = ()
        for choice in self.choices_for(pool):
            if choice.settings.chooser or (choice.graph.chooser and not graph):
                return None
            graph, settings = graph or choice.graph.value, merged(choice.settings.value, settings)
        return Tenant(graph, settings)

    def tenant(self, pool: Hashable, graph: str | None = None) -> Tenant:
        """The same, running the choosers. An async one runs on the loop that it was given on."""
        steps = self._choose(pool, graph)
        try:
            answer = next(steps)
            while True:
                answer = steps.send(answer.ask(self.deadline))
        except StopIteration as done:
            return done.value  # type: ignore[no-any-return]

    async def atenant(self, pool: Hashable, graph: str | None = None) -> Tenant:
        steps = self._choose(pool, graph)
        try:
            answer = next(steps)
            while True:
                answer = steps.send(await answer.aask(self.deadline))
        except StopIteration as done:
            return done.value  # type: ignore[no-any-return]

    def _choose(self, pool: Hashable, graph: str | None) -> Generator["_Answer", Any, Tenant]:
        settings: Settings = ()
        for choice in self.choices_for(pool):
            graph = graph or (yield choice.graph)
            settings = merged((yield choice.settings), settings)
        return Tenant(graph, settings)

    def choices_for(self, pool: Hashable) -> list["_Choice"]:
        """The innermost first."""
        outer = self._outer.choices_for(pool) if self._inherits and self._outer else []
        return [self._choices[pool], *outer] if pool in self._choices else outer


class _InDoubt(Scope):
    """Refuses every borrow until `blocks` have ended, or for good if they are None."""

    __slots__ = ("_blocks",)

    def __init__(self, outer: Scope | None, blocks: list[Scope] | None) -> None:
        super().__init__()
        self.phase, self._outer, self._blocks = _ENDED, outer, blocks
        self.root = outer and (outer.root or outer)
        self.assign(None)  # A scope with no choice at all is not asked for one.

    def open_blocks(self) -> list[Scope]:
        return [block for block in self._blocks or () if block.phase is not _ENDED]

    def choices_for(self, pool: Hashable) -> list["_Choice"]:
        if self._blocks is None or self.open_blocks():
            raise RuntimeError(_IN_DOUBT)
        return super().choices_for(pool)


class _Choice:
    __slots__ = ("graph", "settings")

    def __init__(self, graph: object, settings: object) -> None:
        self.graph = _Answer(graph, check_graph_name, None)
        self.settings = _Answer(settings, check_settings, ())

    @property
    def is_given(self) -> bool:
        return any(answer.value or answer.chooser for answer in (self.graph, self.settings))


class _Answer:
    """A value, or the chooser that has yet to give one.

    An empty answer is not kept: before a request has signed in, its chooser may know no tenant. The
    chooser's own borrows have no tenant, and spend the scope's time.
    """

    __slots__ = ("_check", "_loop", "chooser", "value")

    def __init__(self, given: Any, check: Callable[[object], Any], empty: object) -> None:
        self._check = check
        self.value: Any = empty
        self.chooser: Chooser | None = None
        if callable(given):
            self.chooser, self._loop = given, _running_loop()
        elif given is not None:
            self.value = check(given)

    def ask(self, deadline: Deadline) -> Any:
        if not (chooser := self.chooser):
            return self.value
        with Scope(deadline, inherit=False):
            given = chooser()
            return self._keep(self._wait_for(given, deadline) if isawaitable(given) else given)

    async def aask(self, deadline: Deadline) -> Any:
        if not (chooser := self.chooser):
            return self.value
        with Scope(deadline, inherit=False):
            given = chooser()
            return self._keep(await given if isawaitable(given) else given)

    def _keep(self, given: object) -> Any:
        if self.chooser and given is not None and (checked := self._check(given)):
            self.value, self.chooser = checked, None
        return self.value

    def _wait_for(self, given: Awaitable[object], deadline: Deadline) -> object:
        loop = self._loop
        if loop is None or loop is _running_loop() or not loop.is_running():
            if iscoroutine(given):
                given.close()
            raise RuntimeError(_CANNOT_RUN)
        future = asyncio.run_coroutine_threadsafe(_awaited(given), loop)
        try:
            return future.result(None if deadline is UNLIMITED else min(deadline.remaining(), 1e9))
        except TimeoutError:
            if future.cancel():
                raise DeadlineExceeded("the deadline passed while choosing the tenant") from None
            raise


async def _awaited(given: Awaitable[object]) -> object:
    return await given


def _running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


_CANNOT_RUN = (
    "the function that chooses this request's graph or settings is async, and a sync pool cannot "
    "wait for it here: borrow in a thread while the event loop runs, or define it with plain `def`"
)
_IN_DOUBT = (
    "this code's tenant is unknown: a pool.scope() block was left out of order or from another "
    "task, as when a generator yields inside one and is not run to its end. Put the block round "
    "the loop over it, or give graph= and settings= to the generator's borrow"
)
_LEFT_ELSEWHERE = (
    "this scope was entered in one context and left in another, so the code in between ran outside "
    "it. In a FastAPI dependency, use `async def`"
)
