"""Puts load on a client, from threads or from tasks, and checks every answer."""

import asyncio
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, AsyncExitStack, contextmanager
from itertools import cycle, islice
from math import inf
from time import perf_counter, sleep
from typing import Any, NamedTuple

from .clients import Setup
from .harness import WrongAnswer
from .jobs import Call, Job

Client = Callable[[Setup], Any]
"""Gives a context manager, sync or async, of a function from a call to its rows."""
LoopFactory = Callable[[], asyncio.AbstractEventLoop]


class Outcome(NamedTuple):
    started: float
    ended: float
    error: str

    @property
    def seconds(self) -> float:
        return self.ended - self.started


class Threads:
    def __init__(self, ask: Any, job: Job) -> None:
        self.ask = ask
        self.give(job)

    def give(self, job: Job) -> None:
        self.calls: Iterator[Call] = cycle(job.calls)
        self.read = job.read

    def repeat(self, seconds: float, callers: int = 1) -> list[float]:
        """Each caller makes one call after another, at least one. Gives each call's seconds."""
        until, took = perf_counter() + seconds, list[float]()
        if callers == 1:
            self._call_until(until, took)
            return took
        with ThreadPoolExecutor(callers) as threads:
            list(threads.map(self._call_until, [until] * callers, [took] * callers))
        return took

    def call(self, count: int) -> float:
        """Make so many calls, one after another. Gives their seconds."""
        every, self.calls = self.calls, islice(self.calls, count)
        took = self.repeat(inf)
        self.calls = every
        return sum(took)

    def arrive(self, delays: Iterable[float]) -> list[Outcome]:
        """A new caller makes one call at each delay from now, whatever became of the others."""
        start = perf_counter()
        with ThreadPoolExecutor(1000) as threads:
            attempts = []
            for delay in delays:
                sleep(max(0, start + delay - perf_counter()))
                attempts.append(threads.submit(self._attempt))
        return [attempt.result() for attempt in attempts]

    def rest_during(self, event: Callable[[], object]) -> None:
        event()

    def _call_until(self, until: float, took: list[float]) -> None:
        ask, read, started = self.ask, self.read, perf_counter()
        for call in self.calls:
            if (answer := read(ask(call))) != call.expected:
                raise WrongAnswer.of(answer, call.expected)
            took.append((now := perf_counter()) - started)
            if (started := now) >= until:
                return

    def _attempt(self) -> Outcome:
        with _recorded(outcomes := list[Outcome]()):
            self._call_until(0, [])
        return outcomes[0]


class Tasks(Threads):
    def __init__(self, ask: Any, job: Job, runner: asyncio.Runner) -> None:
        super().__init__(ask, job)
        self._run = runner.run

    def repeat(self, seconds: float, callers: int = 1) -> list[float]:
        until, took = perf_counter() + seconds, list[float]()

        async def dispatch(group: asyncio.TaskGroup) -> None:
            for _ in range(callers):
                group.create_task(self._await_until(until, took))

        self._together(dispatch)
        return took

    def arrive(self, delays: Iterable[float]) -> list[Outcome]:
        outcomes: list[Outcome] = []

        async def attempt() -> None:
            with _recorded(outcomes):
                await self._await_until(0, [])

        async def dispatch(group: asyncio.TaskGroup) -> None:
            start = perf_counter()
            for delay in delays:
                if (early := start + delay - perf_counter()) > 0:
                    await asyncio.sleep(early)
                group.create_task(attempt())

        self._together(dispatch)
        return outcomes

    def rest_during(self, event: Callable[[], object]) -> None:
        self._run(asyncio.to_thread(event))  # The loop runs on, as it would in a service.

    def _together(self, start: Callable[[asyncio.TaskGroup], Any]) -> None:
        async def supervise() -> None:
            async with asyncio.TaskGroup() as group:
                await start(group)

        try:
            self._run(supervise())
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    async def _await_until(self, until: float, took: list[float]) -> None:
        ask, read, started = self.ask, self.read, perf_counter()
        for call in self.calls:
            if (answer := read(await ask(call))) != call.expected:
                raise WrongAnswer.of(answer, call.expected)
            took.append((now := perf_counter()) - started)
            if (started := now) >= until:
                return


@contextmanager
def _recorded(outcomes: list[Outcome]) -> Iterator[None]:
    started, failure = perf_counter(), ""
    try:
        yield
    except WrongAnswer:
        raise
    except Exception as error:
        failure = type(error).__name__
    outcomes.append(Outcome(started, perf_counter(), failure))


@contextmanager
def calling(
    client: Client, setup: Setup, job: Job, loop: LoopFactory = asyncio.new_event_loop
) -> Iterator[Threads]:
    opening = client(setup)
    if isinstance(opening, AbstractContextManager):
        with opening as ask:
            yield Threads(ask, job)
        return
    with asyncio.Runner(loop_factory=loop) as runner:
        stack = AsyncExitStack()
        try:
            yield Tasks(runner.run(stack.enter_async_context(opening)), job, runner)
        finally:
            runner.run(stack.aclose())
