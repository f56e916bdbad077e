"""Shedding load: whether a queue moves fast enough for a borrower's budget.

A first-come queue under overload serves everyone just as their budget ends, so nothing completes.
The pace is judged only from an unbroken run of hand-overs, less one slow borrow for each
connection, so that neither a burst nor a stall refuses anybody.
"""

_EVIDENCE = 32
_USABLE_SHARE = 0.8


class QueuePace:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._holds: list[float] = []
        self._interval = self._hold = 0.0

    def note_handover(self, held_for: float, connections: int) -> None:
        holds = self._holds
        holds.append(held_for)
        if len(holds) >= _EVIDENCE + connections:
            self._hold = sum(sorted(holds)[:_EVIDENCE]) / _EVIDENCE
            self._interval = self._hold / connections
            del holds[: _EVIDENCE // 2]

    def too_long(self, ahead: int, remaining: float) -> bool:
        """Whether a newcomer would spend its budget in the queue."""
        return ahead * self._interval + self._hold > remaining * _USABLE_SHARE

    def too_late(self, remaining: float) -> bool:
        """Whether a waiter has less time left than borrowers have needed."""
        return self._hold > 0 and remaining < self._hold * 1.25
