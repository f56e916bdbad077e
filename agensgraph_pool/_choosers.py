"""An adapter's function that chooses a request's graph or settings, sync or async."""

import asyncio
from collections.abc import Awaitable, Callable
from inspect import isawaitable, iscoroutine

from ._deadline import UNLIMITED, Deadline
from .errors import DeadlineExceeded

_CANNOT_RUN = (
    "the function that chooses this request's graph or settings is async, and a sync pool cannot "
    "wait for it here: borrow in a thread while the event loop runs, or define it with plain `def`"
)


class Chooser:
    __slots__ = ("_function", "_loop", "was_asked")

    def __init__(self, function: Callable[[], object]) -> None:
        self._function, self._loop, self.was_asked = function, _running_loop(), False

    async def aask(self) -> object:
        answer = self._function()
        return await answer if isawaitable(answer) else answer

    def ask(self, deadline: Deadline) -> object:
        """An async function runs on the event loop that it was given on."""
        answer, loop = self._function(), self._loop
        if not isawaitable(answer):
            return answer
        if loop is None or loop is _running_loop() or not loop.is_running():
            if iscoroutine(answer):
                answer.close()
            raise RuntimeError(_CANNOT_RUN)
        future = asyncio.run_coroutine_threadsafe(_awaited(answer), loop)
        try:
            return future.result(None if deadline is UNLIMITED else min(deadline.remaining(), 1e9))
        except TimeoutError:
            if future.cancel():
                raise DeadlineExceeded("the deadline passed while choosing the tenant") from None
            raise


async def _awaited(answer: Awaitable[object]) -> object:
    return await answer


def _running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None
