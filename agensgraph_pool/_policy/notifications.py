"""What a subscriber of `pool.listen()` receives, and how much of it may wait."""

from collections import deque

from msgspec import Struct

_MAX_BYTES = 63


class Notification(Struct, frozen=True):
    """One NOTIFY. With `missed`, it stands for any number that were lost, and has no payload."""

    channel: str
    payload: str = ""
    missed: bool = False


def check_channels(names: tuple[object, ...]) -> frozenset[str]:
    if not names:
        raise TypeError("listen() needs the name of a channel")
    return frozenset(map(_check_channel, names))


def _check_channel(name: object) -> str:
    if not isinstance(name, str):
        raise TypeError(f"a channel's name must be a str, not {type(name).__name__}")
    if not name or "\0" in name:
        raise ValueError("a channel's name cannot be empty or contain a NUL character")
    if len(name.encode()) > _MAX_BYTES:
        raise ValueError(
            f"a channel's name can be at most {_MAX_BYTES} bytes of UTF-8: the server would cut "
            "this one short, and could take it for another channel's"
        )
    return name


class Backlog:
    """Keeps the newest notifications. A gap takes the place of those that it drops."""

    def __init__(self, most: int) -> None:
        if type(most) is not int or most < 1:
            raise ValueError(f"max_queued must be a whole number, at least 1, got {most!r}")
        self._kept: deque[Notification] = deque(maxlen=most)
        self._gaps: set[str] = set()
        self._next: deque[Notification] = deque()

    def add(self, notification: Notification) -> None:
        if len(self._kept) == self._kept.maxlen:
            self._gaps.add(self._kept[0].channel)
        self._kept.append(notification)

    def take(self) -> Notification | None:
        if self._gaps and not self._next:
            # Set apart, or the queue would stay full, and each newcomer would open another gap.
            self._next.extend(Notification(name, missed=True) for name in sorted(self._gaps))
            self._next.extend(self._kept)
            self._gaps.clear()
            self._kept.clear()
        queue = self._next or self._kept
        return queue.popleft() if queue else None
