"""The pool's counters."""

COUNTERS = (
    "requests_num",
    "requests_queued",
    "requests_wait_ms",
    "requests_errors",
    "usage_ms",
    "returns_bad",
    "connections_num",
    "connections_ms",
    "connections_errors",
    "connections_lost",
)
"""The statistics that accumulate, and that `pop_stats()` starts again."""

_TOTALS = ("connections_retired", "connections_interrupted")


class Stats:
    """Times are summed as fractions, since most borrows take less than a millisecond."""

    def __init__(self) -> None:
        self.totals: dict[str, float] = dict.fromkeys(COUNTERS + _TOTALS, 0)
        self._popped = dict.fromkeys(self.totals, 0)

    def add(self, name: str, amount: float = 1) -> None:
        self.totals[name] += amount

    def read(self, *, pop: bool = False, lifetime: bool = False) -> dict[str, int]:
        totals = {name: int(value) for name, value in self.totals.items()}
        if lifetime:
            return totals
        since_pop = {name: value - self._popped[name] for name, value in totals.items()}
        if pop:
            self._popped.update((name, totals[name]) for name in COUNTERS)
        return since_pop
