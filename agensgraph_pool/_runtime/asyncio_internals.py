"""asyncio's private names: before Python 3.14 nothing public tells what a task is waiting for."""

import asyncio
from typing import Any

if not hasattr(asyncio.Task, "_fut_waiter"):
    raise ImportError("this Python's asyncio.Task has no _fut_waiter, which agensgraph-pool needs")


def awaits(future: Any, task: object) -> bool:
    """Whether `future` is waiting for `task`, through other tasks and gather()."""
    if future is None:
        return False
    awaited = getattr(future, "_children", None) or [getattr(future, "_fut_waiter", None)]
    return future is task or any(awaits(each, task) for each in awaited)
