"""Lets work be written once, as coroutines. On a blocking pool they never suspend."""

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
    raise RuntimeError("work on a blocking pool tried to suspend")


def awaits(pool):
    return inspect.iscoroutinefunction(pool.getconn)


async def pause(pool, seconds):
    await done((asyncio.sleep if awaits(pool) else time.sleep)(seconds))
