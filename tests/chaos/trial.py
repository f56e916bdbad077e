"""One scenario from start to verdict."""

import faulthandler
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from random import Random
from threading import Barrier, Event

from tests.driving import eventually

from .ledger import Fault, Ledger, Outcome
from .load import OPENING_SECONDS, Load, Stage
from .plans import KeptPlans
from .scenarios import SCENARIOS
from .tenants import create_tenants

LONGEST_OUTAGE = 3.0
HUNG_AFTER = 120


@dataclass
class Trial:
    scenario: str
    ledger: Ledger
    faults: Counter = field(default_factory=Counter)
    plans_reused: int = 0


def run_trial(name, seconds, seed):
    from .entrances import entrances  # Not earlier, since it configures Django.

    trial = Trial(name, Ledger())
    # A borrower that hangs for good cannot be stopped: show where it is, and fail.
    faulthandler.dump_traceback_later(seconds + HUNG_AFTER, exit=True, file=sys.__stderr__)
    try:
        with SCENARIOS[name](
            Random(f"{seed} {name}"), min(LONGEST_OUTAGE, seconds / 6)
        ) as scenario:
            scenario.start()
            tenants = create_tenants(scenario.dsn, scenario.server.has_cypher)
            stage = Stage(tenants, trial.ledger, seed)
            ways_in = entrances(scenario.pool_dsn, scenario.pooler, scenario.server.has_cypher)
            loads = [Load(each, stage) for each in ways_in]
            plans = KeptPlans(scenario, trial.ledger, seed)
            with plans.running():
                _work_through_faults(scenario, loads, seconds, trial)
            trial.plans_reused = plans.reused
            # First, so that no commit is still on its way during the audit.
            _check_nothing_is_left(scenario, trial.ledger)
            trial.ledger.audit({tenant.number: tenant.read(scenario.dsn) for tenant in tenants})
    finally:
        faulthandler.cancel_dump_traceback_later()
    return trial


def _work_through_faults(scenario, loads, seconds, trial):
    opened, healed = Barrier(len(loads) + 1), Event()
    stops_at = time.monotonic() + seconds + OPENING_SECONDS
    with ThreadPoolExecutor(len(loads)) as threads:
        lives = [threads.submit(load.run, opened, lambda: stops_at, healed) for load in loads]
        try:
            opened.wait(OPENING_SECONDS)
            rehearsed = len(trial.ledger.writes)
            _inject(scenario, time.monotonic() + seconds, trial.faults)
        finally:
            stops_at = 0
            healed.set()
            for life in lives:
                life.result()
    _check_progress(loads, trial.ledger.writes[rehearsed:], trial.ledger)


def _inject(scenario, stops_at, injected):
    for fault in scenario.faults():
        time.sleep(scenario.random.uniform(0.5, 1.2))
        if injected and time.monotonic() >= stops_at:
            return
        fault()
        injected[fault.__name__] += 1


def _check_progress(loads, writes, ledger):
    """A pool that failed every borrow would break no other promise."""
    authors = {w.author.split()[0] for w in writes if w.outcome is Outcome.ACKNOWLEDGED}
    for name in sorted({load.name for load in loads} - authors):
        ledger.violate(Fault.STARVED, f"{name} wrote nothing")


def _check_nothing_is_left(scenario, ledger):
    try:
        eventually(lambda: not scenario.connections_left())
    except AssertionError:
        ledger.violate(Fault.SLOT, f"{scenario.connections_left()} connections outlived close()")
