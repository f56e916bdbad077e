"""The clean-up between two borrows, or behind a pooler after each transaction.

On a direct connection it is sent with no Sync and no wait. Its replies arrive with those of the
next statement, and if it failed the server skips that statement, so nothing runs unclean.

A PREPARE or a setseed() that a function runs is not seen, and outlasts the reset.
"""

from random import SystemRandom

from .._policy.settings import Settings
from .baseline import NO_LIMIT, WIPE, Baseline, restore_command
from .framing import DIRECT, Framing
from .functions import DISCARD
from .state import limit_for
from .wire import Wire


class Reset:
    def __init__(self, wire: Wire, pooler_settings: Settings = ()) -> None:
        self.deallocates = False
        """Whether the prepared statements must go too."""
        self._wire, self._reseeds = wire, False
        # Pgpool-II sends RESET to every server, but set_config() to the primary alone.
        self._for_pooler = (*WIPE, b"RESET ROLE", restore_command(pooler_settings))
        self._planned_for: tuple[float, Framing, Baseline] | None = None

    def distrust_prepared(self) -> None:
        """DDL, PREPARE and DEALLOCATE spoil prepared statements."""
        self._wire.prepares, self.deallocates = False, True

    def distrust_seed(self) -> None:
        """setseed() would fix what random() gives the next borrower, and no RESET undoes it."""
        self._reseeds = True

    def send(self, budget: float, framing: Framing, baseline: Baseline) -> int:
        """Restore the baseline. Gives the limit left in force, which suits the same budget."""
        if self.deallocates:
            self._deallocate()
        if self._reseeds:
            self._reseed()
        if self._planned_for != (budget, framing, baseline):
            self._plan(budget, framing, baseline)
        self._wire.send_series(self._commands, self._values)
        return self._limit

    def send_for_pooler(self, discards_plans: bool) -> None:
        """Leave nothing of ours on a server connection that another client gets next."""
        if discards_plans or self.deallocates:
            self._wire.send_once(DISCARD)
        if self.deallocates:
            self._deallocate()
        if self._reseeds:
            self._reseed()
        for command in self._for_pooler:
            self._wire.send_once(command)

    def _deallocate(self) -> None:
        self._wire.deallocate_all()
        self.deallocates = False

    def _reseed(self) -> None:
        self._wire.send_once(b"SELECT pg_catalog.setseed($1)", [b"%r" % SystemRandom().random()])
        self._reseeds = False

    def _plan(self, budget: float, framing: Framing, baseline: Baseline) -> None:
        after_lending = budget - min(0.0005, budget / 2)
        self._limit = min(limit_for(after_lending), baseline.limit)
        restore = baseline.restore()
        self._commands: tuple[bytes, ...] = (*WIPE, restore)
        if framing is DIRECT:
            # Without its own COMMIT, an error in the next statement would undo the reset.
            self._commands = (b"BEGIN", *self._commands, b"COMMIT")
        limit = [b"%d" % (self._limit % NO_LIMIT)]
        self._values = [limit if command is restore else None for command in self._commands]
        self._planned_for = (budget, framing, baseline)
