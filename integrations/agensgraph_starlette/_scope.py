"""A request's scope, and where the request is in the app."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from starlette.types import Scope as ASGIScope

from agensgraph_pool import Deadline
from agensgraph_pool.scope import Participant, Scope

REQUEST_KEY = "agensgraph_pool.request"
SOURCES_KEY = "agensgraph_pool.sources"
"""In an ASGI scope: its sources, the innermost first, each with the scope that has its tenant."""

_entering_dependency: ContextVar[list[object]] = ContextVar("entering_dependency")


class Location:
    """The innermost ASGI scope that a request has reached. It names the request's borrows."""

    __slots__ = ("asgi",)

    def __init__(self, asgi: ASGIScope) -> None:
        self.asgi = asgi

    def move_to(self, asgi: ASGIScope) -> None:
        self.asgi = asgi

    def leave(self) -> None:
        """Keep a copy for tasks that outlive the request. The original points back here."""
        self.asgi = {**self.asgi}
        del self.asgi[REQUEST_KEY], self.asgi[SOURCES_KEY]

    def __str__(self) -> str:
        return route_of(self.asgi)


def route_of(asgi: ASGIScope) -> str:
    """A name for logs: the route's pattern, since the URL itself holds parameters."""
    # FastAPI's own route lacks the prefix that include_router() gave it.
    included = asgi["fastapi"].get("effective_route_context") if "fastapi" in asgi else None
    name = (
        getattr(included or asgi.get("route"), "path", None)
        or asgi.get("path_template")  # Litestar's.
        or getattr(asgi.get("endpoint"), "__qualname__", "request")
    )
    return f"{asgi.get('method', 'WebSocket')} {name}"


class RequestScope(Scope):
    """Also collects the sessions whose begin() block encloses the response."""

    __slots__ = ("_blocks", "_task")

    def __init__(self, deadline: Deadline, name: Location) -> None:
        super().__init__(deadline, name=name, inherit=False)
        self._task = asyncio.current_task()
        self._blocks: list[Participant] = []

    def open(self) -> None:
        super().open()
        self.root = None  # A request that another makes in-process still commits for itself.

    def enlist_block(self, participant: Participant) -> None:
        """A block in a task or thread that the route started is half done, and is left alone."""
        task = _running_task()
        dependency = _entering_dependency.get(None)
        if (task and task is self._task) or (dependency and task in (None, *dependency)):
            self._blocks.append(participant)

    def stop_taking_blocks(self) -> None:
        """A block that begins from now on is in the response's body or its background task."""
        self._task = None

    def take_blocks(self) -> list[Participant]:
        taken, self._blocks, self._task = self._blocks, [], None
        return taken[::-1]  # The innermost first, as they would end.


class MountScope(Scope):
    """The tenants that a middleware inside another chooses, as for a mounted app."""

    __slots__ = ()


@contextmanager
def entering_dependency() -> Iterator[None]:
    """Mark the code before a dependency's `yield`, whether it runs in this task or in a thread."""
    task: list[object] = [asyncio.current_task()]
    token = _entering_dependency.set(task)
    try:
        yield
    finally:
        task.clear()  # For contexts that were copied meanwhile.
        _entering_dependency.reset(token)


def _running_task() -> asyncio.Task[Any] | None:
    try:
        return asyncio.current_task()
    except RuntimeError:
        return None
