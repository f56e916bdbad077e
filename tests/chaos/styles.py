"""Lets work be written once, as coroutines. On a sync pool they never suspend."""

import asyncio
import inspect
import time
from contextlib import AsyncExitStack, asynccontextmanager


async def done(result):
    return await result if inspect.isawaitable(result) else result


@asynccontextmanager
async def within(manager):
    async with AsyncExitStack() as stack:
        if hasattr(manager, "__aenter__"):
            yield await stack.enter_async_context(manager)
        else:
            yield stack.enter_context(manager)


async def each(stream):
    if inspect.isasyncgen(stream):
        async for row in stream:
            yield row
    else:
        for row in stream:
            yield row


async def first_rows(stream, most):
    """Leaves the rest unread, and the stream unclosed."""
    rows = []
    while len(rows) < most:
        row = await anext(stream, None) if inspect.isasyncgen(stream) else next(stream, None)
        if row is None:
            break
        rows.append(row)
    return rows


def finish(coroutine):
    """Run a coroutine that only blocks."""
    try:
        coroutine.send(None)
    except StopIteration as stop:
        return stop.value
    raise RuntimeError("work on a sync pool tried to suspend")


def awaits(pool):
    return inspect.iscoroutinefunction(pool.getconn)


def styled(pool, function):
    """The coroutine function itself for an async pool, and a plain function for a sync one."""

    def plain(*args, **kwargs):
        return finish(function(*args, **kwargs))

    plain.__signature__ = inspect.signature(function)
    return function if awaits(pool) else plain


async def pause(seconds):
    """On an event loop it suspends, and in any other thread it blocks."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        time.sleep(seconds)
    else:
        await asyncio.sleep(seconds)
