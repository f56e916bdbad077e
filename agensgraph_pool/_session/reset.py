"""The clean-up between two borrows, or behind a pooler after each transaction.

On a direct connection it is sent with no Sync and no wait. Its replies arrive with those of the
next statement, and if it failed the server skips that statement, so nothing runs unclean.

A PREPARE or a setseed() that a function runs is not seen, and outlasts the reset.
"""

from functools import lru_cache
from random import SystemRandom

from .._policy.settings import Settings
from .baseline import NO_LIMIT, Baseline, restore_command
from .functions import DISCARD
from .state import limit_for
from .wire import Wire

Steps = tuple[bytes, ...]

_RESTORE = b"the baseline's command"
# DISCARD ALL in parts, without those that would drop the prepared statements and their plans.
_WIPE = (b"CLOSE ALL", b"RESET ALL", b"UNLISTEN *", b"DISCARD SEQUENCES")
UNDER_OURS = (*_WIPE, b"DISCARD TEMP", _RESTORE)
"""Inside a transaction of the pool's, which stays open."""
APART = (b"BEGIN", *UNDER_OURS, b"COMMIT")
"""Without its own COMMIT, an error in the next statement would undo the reset."""
WITH_COMMIT_OF_READS = (*_WIPE, _RESTORE, b"COMMIT")
"""In a borrow's only transaction. With no transaction id, it has made no temporary object."""


class Reset:
    def __init__(self, wire: Wire, pooler_settings: Settings = ()) -> None:
        self.deallocates = False
        """Whether the prepared statements must go too."""
        self._wire, self._reseeds = wire, False
        # Pgpool-II sends RESET to every server, but set_config() to the primary alone.
        self._for_pooler = (*UNDER_OURS[:-1], b"RESET ROLE", restore_command(pooler_settings))

    def distrust_prepared(self) -> None:
        """DDL, PREPARE and DEALLOCATE spoil prepared statements."""
        self._wire.prepares, self.deallocates = False, True

    def distrust_seed(self) -> None:
        """setseed() would fix what random() gives the next borrower, and no RESET undoes it."""
        self._reseeds = True

    def send(self, budget: float, steps: Steps, baseline: Baseline) -> int:
        """Restore the baseline. Gives the limit left in force, which suits the same budget."""
        if self.deallocates or self._reseeds:
            self._send_rare_parts()
        commands, values, limit = _filled_in(budget, steps, baseline)
        self._wire.send_series(commands, values)
        return limit

    def send_for_pooler(self, discards_plans: bool) -> None:
        """Leave nothing of ours on a server connection that another client gets next."""
        if discards_plans or self.deallocates:
            self._wire.send_once(DISCARD)
        self._send_rare_parts()
        for command in self._for_pooler:
            self._wire.send_once(command)

    def _send_rare_parts(self) -> None:
        if self.deallocates:
            self._wire.deallocate_all()
        if self._reseeds:
            self._wire.send_once(b"SELECT pg_catalog.setseed(%r)" % SystemRandom().random())
        self.deallocates = self._reseeds = False


@lru_cache(maxsize=64)
def _filled_in(
    budget: float, steps: Steps, baseline: Baseline
) -> tuple[Steps, list[list[bytes] | None], int]:
    after_lending = budget - min(0.0005, budget / 2)
    limit = min(limit_for(after_lending), baseline.limit)
    commands = tuple(baseline.restore() if step is _RESTORE else step for step in steps)
    values = [[b"%d" % (limit % NO_LIMIT)] if step is _RESTORE else None for step in steps]
    return commands, values, limit
