import argparse
import logging
import math
import sys

from agensgraph_pool.testing import Server, ServerError

from . import __doc__ as description
from . import report
from .scenarios import SCENARIOS
from .trial import run_trial


def seconds(text):
    if not 1 <= float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"give at least 1 second, not {text}")
    return float(text)


def parse(arguments):
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=description)
    add = parser.add_argument
    add("--scenario", nargs="+", choices=SCENARIOS, default=list(SCENARIOS), help="default: all")
    add("--seconds", type=seconds, default=45, help="of load in each scenario (default: 45)")
    add("--seed", type=int, default=1, help="fixes the jobs and faults, but not their timing")
    add("--verbose", action="store_true", help="count the faults and errors by kind")
    return parser.parse_args(arguments)


def main(arguments=None):
    options = parse(arguments)
    if not Server().has_cypher:
        print("AgensGraph's ag_ctl is not on PATH: no Cypher runs, and each tenant gets a schema.")
    trials = []
    for name in options.scenario:
        print(f"{name}: {options.seconds:g} s, seed {options.seed}", flush=True)
        trials.append(trial := run_trial(name, options.seconds, options.seed))
        if options.verbose:
            print(f"  faults: {report.tally(trial.faults)}")
            print(f"  endings: {report.tally(trial.ledger.endings)}")
    violations = [line for trial in trials for line in report.violations(trial)]
    print("", report.table(trials), "", *violations, "FAILED" if violations else "passed", sep="\n")
    return 1 if violations else 0


if __name__ == "__main__":
    logging.disable(logging.WARNING)  # The pools and psycopg warn of every fault.
    # Each 503 or refusal is an error there, and Django enables a disabled logger again.
    logging.getLogger("agensgraph_pool").addFilter(lambda record: False)
    try:
        sys.exit(main())
    except ServerError as error:
        sys.exit(str(error))
