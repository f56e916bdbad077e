"""Keeping the sessions on a borrow in step with its own blocks, commits and rollbacks."""

from collections.abc import Callable
from operator import call
from typing import Any
from weakref import WeakKeyDictionary

from sqlalchemy.util import greenlet_spawn

from .sqlalchemy_hooks import is_clean


class Sessions:
    """A connection's `follower`. The session that asks for a boundary sees to itself."""

    def __init__(self, is_async: bool) -> None:
        self._run: Callable[..., Any] = greenlet_spawn if is_async else call
        self._all: WeakKeyDictionary[Any, None] = WeakKeyDictionary()
        self._adding: set[Any] = set()
        """Kept alive, or the garbage collector would decide whether their objects are stored."""

    def add(self, session: Any) -> None:
        self._all[session] = None

    def hold(self, session: Any) -> None:
        self._adding.add(session)

    def release(self, session: Any) -> None:
        self._adding.discard(session)

    def holds_work(self) -> bool:
        return not all(map(is_clean, self._all))

    def flush(self) -> Any:
        return self._run(self._tell, lambda session: session.flush())

    def began(self, block: object) -> Any:
        return self._run(self._tell, lambda session: session.follow_into(block))

    def ended(self, block: object, kept: bool) -> Any:
        return self._run(self._tell, lambda session: session.follow_out_of(block, kept))

    def _tell(self, news: Callable[[Any], None]) -> None:
        sessions = [*self._all]
        if any(session.joined.is_ending_read for session in sessions):
            return  # That transaction only carried one read, and is no boundary of the borrower's.
        for session in sessions:
            if session.in_transaction() and not session.joined.is_leading:
                news(session)
