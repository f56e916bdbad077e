"""The table of results, with a column for each scenario."""

from collections import Counter

from .ledger import Fault, Outcome

EXAMPLES = 3


def _figures(trial):
    ledger = trial.ledger
    outcomes = Counter(write.outcome for write in ledger.writes)
    found = Counter(fault for fault, _ in ledger.violations)
    return {
        "": trial.scenario,
        "faults injected": trial.faults.total(),
        "jobs": ledger.endings.total(),
        "jobs cancelled": ledger.endings["CancelledError"],
        **{f"writes {outcome.value}": outcomes[outcome] for outcome in Outcome},
        "answers from kept plans": trial.plans_reused,
        "worst lateness, ms": round(ledger.worst_lateness * 1000),
        **{fault.value: found[fault] for fault in Fault},
    }


def table(trials):
    columns = [_figures(trial) for trial in trials]
    return "\n".join(
        f"{row:26}" + "".join(f"{column[row]:>{len(column['']) + 3}}" for column in columns)
        for row in columns[0]
    )


def tally(counter):
    return ", ".join(f"{name} {number}" for name, number in counter.most_common())


def violations(trial):
    """The first few of each kind."""
    for fault in Fault:
        details = [detail for kind, detail in trial.ledger.violations if kind is fault]
        for detail in details[:EXAMPLES]:
            yield f"{trial.scenario}, {fault.value}: {detail}"
