"""A budget of time, spent from the moment it is made."""

from math import inf
from time import monotonic


def seconds_from(value: float | str, name: str) -> float:
    """A positive number of seconds, which may have come from an environment variable."""
    try:
        seconds = float(value)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{name} must be a number of seconds, got {value!r}") from None
    if not seconds > 0 or value is True:
        raise ValueError(f"{name} must be more than 0 seconds, got {value!r}")
    return seconds


class Deadline:
    """A budget for waiting and running together. `Deadline(None)` never runs out."""

    __slots__ = ("expires_at", "total")

    def __init__(self, seconds: float | str | None) -> None:
        if type(seconds) is not float or not seconds > 0:
            seconds = inf if seconds is None else seconds_from(seconds, "a budget")
        self.total, self.expires_at = seconds, monotonic() + seconds

    def remaining(self) -> float:
        """The seconds left: never negative, and `math.inf` when there is no limit."""
        return max(0.0, self.expires_at - monotonic())

    @property
    def expired(self) -> bool:
        return monotonic() >= self.expires_at

    def extend(self, seconds: float) -> None:
        """Give back time that should not count, such as that of an upload."""
        self.expires_at += seconds

    def __repr__(self) -> str:
        return f"<Deadline {self.remaining():.3f} s left of {self.total:g}>"


GivenDeadline = Deadline | float | str
"""A deadline, or the seconds of one that begins now."""


def as_deadline(given: GivenDeadline) -> Deadline:
    """The official driver's is taken too, since libraries built on it pass one."""
    if isinstance(given, Deadline):
        return given
    if callable(remaining := getattr(given, "remaining", None)):
        return Deadline(None if (left := remaining()) is None else max(left, 1e-9))
    return Deadline(seconds_from(given, "a deadline"))


UNLIMITED = Deadline(None)
