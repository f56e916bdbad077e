"""A request's scope, and where the request is in the app."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from starlette.types import Scope as ASGIScope

from agensgraph_pool import Deadline
from agensgraph_pool.scope import Participant, Phase, Scope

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

    __slots__ = ("_blocks", "_hosts", "_takes_blocks")

    def __init__(self, deadline: Deadline, name: Location) -> None:
        super().__init__(deadline, name=name, inherit=False)
        self._hosts: list[object] = []
        self._blocks: list[tuple[object, Participant]] = []
        self._takes_blocks = True

    def note_host(self) -> None:
        """The running task is one that the response will pass through."""
        self._takes_blocks = self.phase is Phase.OPEN
        self._hosts += [asyncio.current_task()]

    def enlist_block(self, participant: Participant) -> None:
        task: object = _running_task()
        if task is None:  # In a thread, which is either a dependency's or a job's.
            task = next(iter(_entering_dependency.get(())), None)
        if task and self._takes_blocks:
            self._blocks.append((task, participant))

    def stop_taking_blocks(self) -> None:
        """A block that begins from now on is in the response's body or its background task."""
        self._takes_blocks = False

    def take_blocks(self) -> list[Participant]:
        """The innermost first. One in a job that the route started is half done, and left out."""
        blocks, hosts = self._blocks, self._hosts
        self._blocks, self._hosts, self._takes_blocks = [], [], False
        return [block for task, block in reversed(blocks) if task in hosts] if blocks else []


class MountScope(Scope):
    """The tenants that a middleware inside another chooses, as for a mounted app."""

    __slots__ = ()


@contextmanager
def entering_dependency() -> Iterator[None]:
    """Mark the code before a dependency's `yield` as this task's, though it runs in a thread."""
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
