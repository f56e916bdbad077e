"""Naming who holds the connections of a busy pool."""

import sys
from collections.abc import Iterable
from types import CodeType, FrameType

Holder = object
"""Anything with a `str()`, or the borrowing code and its offset: a line number costs too much."""

_MOST_NAMED = 5


def calling_line(skip: tuple[str, ...] = (), frame: FrameType | None = None) -> Holder:
    """A `holder=` for whoever called the caller, past the modules that begin with one of `skip`."""
    # A greenlet that runs the caller itself has no frame above it.
    frame = frame or sys._getframe(1).f_back  # noqa: SLF001 (documented, despite its name)
    while skip and frame and frame.f_globals.get("__name__", "").startswith(skip):
        frame = frame.f_back
    return (frame.f_code, frame.f_lasti) if frame else None


def describe_holders(holds: Iterable[tuple[Holder, float]]) -> str:
    """The longest holders first, from pairs of a holder and its seconds."""
    by_name: dict[str, list[float]] = {}
    for holder, seconds in sorted(holds, key=lambda hold: -hold[1]):
        by_name.setdefault(name_of(holder), []).append(seconds)
    parts = [
        f"{name} for {times[0]:.1f} s" + (f" (and {len(times) - 1} more)" if times[1:] else "")
        for name, times in by_name.items()
    ]
    return ", ".join(parts[:_MOST_NAMED] + ["others"] * (len(parts) > _MOST_NAMED))


def name_of(holder: Holder) -> str:
    if not isinstance(holder, tuple):
        return str(holder)
    code: CodeType
    code, offset = holder
    line = next((line for start, end, line in code.co_lines() if start <= offset < end), None)
    return f"{code.co_filename}:{line} in {code.co_name}"
