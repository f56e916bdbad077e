"""Shedding load, decided from the time that borrowers have really waited.

A first-come queue under overload serves everyone just as their budget ends, so nothing completes.
A burst or a slow spell also makes borrowers wait, but then the queue drains. So shedding begins
only once every borrower, for half a budget on end, has spent over half of its own in the queue.
"""

from math import inf

_LATE = 0.5
_LATE_WHILE_SHEDDING = 0.25
_RECOVERED = 0.1
_OUTAGE = 0.25


class Admission:
    def __init__(self) -> None:
        self._noted_at = 0.0
        self.reset()

    def reset(self) -> None:
        self._late_since = inf
        self._sheds = False

    def note_new_connection(self, now: float) -> None:
        """Waiting out an outage is no overload. Replacing one late borrower's connection is."""
        if now - self._noted_at > _OUTAGE:
            self.reset()

    def note_head(self, waited: float, budget: float, now: float) -> None:
        """Look at the longest waiter, as a connection becomes free."""
        self._noted_at = now
        if waited <= budget * (_RECOVERED if self._sheds else _LATE):
            self.reset()
        elif not self._sheds:
            self._late_since = min(self._late_since, now)
            self._sheds = now - self._late_since > budget * _LATE

    def refuses(self, waited: float, budget: float) -> bool:
        """A borrower with no deadline has an infinite budget, and so is never refused."""
        return self._sheds and waited > budget * _LATE_WHILE_SHEDDING
