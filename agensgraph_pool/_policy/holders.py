"""Naming who holds the connections of a busy pool."""

from collections.abc import Iterable
from types import CodeType

Holder = str | tuple[CodeType, int] | None
"""A label such as a route, or the borrowing code and its offset: a line number costs too much."""

_MOST_NAMED = 5


def describe_holders(holds: Iterable[tuple[Holder, float]]) -> str:
    """The longest holders first, from pairs of a holder and its seconds."""
    by_name: dict[str, list[float]] = {}
    for holder, seconds in sorted(holds, key=lambda hold: -hold[1]):
        by_name.setdefault(_name(holder), []).append(seconds)
    parts = [
        f"{name} for {times[0]:.1f} s" + (f" (and {len(times) - 1} more)" if times[1:] else "")
        for name, times in by_name.items()
    ]
    return ", ".join(parts[:_MOST_NAMED] + ["others"] * (len(parts) > _MOST_NAMED))


def _name(holder: Holder) -> str:
    if not isinstance(holder, tuple):
        return str(holder)
    code, offset = holder
    line = next((line for start, end, line in code.co_lines() if start <= offset < end), None)
    return f"{code.co_filename}:{line} in {code.co_name}"
