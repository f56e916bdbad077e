"""The terms of a borrow, `deadline` and `graph`, as SQLAlchemy's execution options give them."""

import sys
from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from time import monotonic
from types import FrameType
from typing import Any

from greenlet import getcurrent  # type: ignore[import-untyped]

from agensgraph_pool import Deadline

_PLUMBING = ("sqlalchemy", "agensgraph_sqlalchemy", "contextlib")


@dataclass
class Terms:
    deadline: Deadline | float | str | None
    graph: str | None
    began: float = field(default_factory=monotonic, compare=False)

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> "Terms":
        return cls(options.get("deadline"), options.get("graph"))

    def budget(self) -> Deadline:
        """Seconds count from the checkout, even when they are set after it."""
        if isinstance(self.deadline, Deadline):
            return self.deadline
        budget = Deadline(self.deadline)
        budget.extend(self.began - monotonic())
        return budget


asked: ContextVar[Terms] = ContextVar("asked")
"""SQLAlchemy passes nothing from an engine through its pool to the dialect that connects."""


def calling_line() -> str:
    """The application's line that asks for a connection, to name it when the pool is busy."""
    awaiter = getcurrent().parent
    for innermost in (sys._getframe(), awaiter.gr_frame if awaiter else None):
        frame: FrameType | None = innermost
        while frame and frame.f_globals.get("__name__", "").partition(".")[0] in _PLUMBING:
            frame = frame.f_back
        if frame:
            return f"{frame.f_code.co_filename}:{frame.f_lineno} in {frame.f_code.co_name}"
    return "SQLAlchemy"
