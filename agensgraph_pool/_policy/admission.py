"""Shedding load: whether a queue moves fast enough for a borrower's budget.

A first-come queue under overload serves everyone just as their budget ends, so nothing completes.
The pace is judged only from an unbroken run of hand-overs, so a burst, an outage or one long
borrow refuses nobody.
"""

_EVIDENCE = 32
"""Hand-overs in a row before the pace is believed, and about how many it averages."""
_USABLE_SHARE = 0.8


class QueuePace:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._handovers = 0
        self._last_at = self._interval = self._hold = 0.0

    def note_handover(self, now: float, held_for: float) -> None:
        if count := self._handovers:
            weight = 1 / count if count < _EVIDENCE else 1 / _EVIDENCE
            self._interval += (now - self._last_at - self._interval) * weight
            self._hold += (held_for - self._hold) * weight
        self._handovers = count + 1
        self._last_at = now

    def too_long(self, ahead: int, remaining: float) -> bool:
        """Whether a newcomer would spend its budget in the queue."""
        expected = ahead * self._interval + self._hold
        return expected > remaining * _USABLE_SHARE and self._handovers > _EVIDENCE

    def too_late(self, remaining: float) -> bool:
        """Whether a waiter has less time left than borrowers have needed."""
        return remaining < self._hold * 1.25 and self._handovers > _EVIDENCE
