"""The command line."""

import argparse
import logging
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from time import monotonic

from agensgraph_pool.testing import Server, ServerError

from . import guards, harness, jobs, report
from .cases import GROUPS
from .harness import Case, Lab
from .network import PEOPLE

GUARDS = "guards"
_FEWEST_PEOPLE = 2000


def parse_arguments() -> argparse.Namespace:
    names = {group: [case.name for case in cases] for group, cases in GROUPS.items()}
    names[GUARDS] = list(dict.fromkeys(timing.guard for timing in guards.TIMINGS))
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description="Measure the pool beside its peers, on a throwaway AgensGraph server.",
        epilog="\n\n".join(f"{group}: {' '.join(cases)}" for group, cases in names.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add(
        "names",
        nargs="*",
        metavar="NAME",
        help="a case, a guard or a group; all of them by default",
    )
    add("--quick", action="store_true", help="fewer and shorter rounds, for rough figures")
    add("--people", type=int, default=PEOPLE, metavar="N", help="the size of the large graph")
    add("--only", default="", metavar="TEXT", help="only contenders with TEXT in their name")
    add("--profile", action="store_true", help="print a profile of each contender's rounds")
    add("--publish", action="store_true", help="rewrite the published figures")
    arguments = parser.parse_intermixed_args()
    if unknown := set(arguments.names).difference(names, *names.values()):
        parser.error(f"no case or group is named {', '.join(sorted(unknown))}: --help lists them")
    if arguments.people < _FEWEST_PEOPLE:
        parser.error(f"--people must be at least {_FEWEST_PEOPLE}")
    partial_run = (
        arguments.quick or arguments.only or arguments.profile or arguments.people != PEOPLE
    )
    if arguments.publish and (partial_run or set(arguments.names) - set(names)):
        parser.error("--publish takes whole groups, with no --quick, --people, --only or --profile")
    return arguments


def select(names: list[str], only: str) -> dict[str, list[Case]]:
    groups: dict[str, list[Case]] = {}
    for group, cases in GROUPS.items():
        for case in cases:
            contenders = [each for each in case.contenders if only in each.name]
            if contenders and (not names or group in names or case.name in names):
                groups.setdefault(group, []).append(replace(case, contenders=contenders))
    return groups


def measure(cases: list[Case], lab: Lab) -> report.Results:
    results = []
    for case in cases:
        print(f"running {case.name}", file=sys.stderr)
        results.append((case, harness.run(case, lab)))
    return results


def run_groups(
    selected: dict[str, list[Case]], timings: list[guards.Timing], lab: Lab
) -> Iterator[tuple[str, Callable[[bool], str], report.Results, list[str]]]:
    """Each group's name, its table with or without our goals, its results, and our faults."""
    for group, cases in selected.items():
        results = measure(cases, lab)
        faults = [it.fault for _, scores in results for it in scores if it.contender.ours]
        yield group, partial(report.table, results), results, faults
    if timings:  # They come last, since their indexes and dead rows would slow the others.
        costs = list(guards.measure(timings, lab))
        yield GUARDS, partial(report.guard_table, costs, lab.people), [], [it.fault for it in costs]


def main() -> None:
    arguments = parse_arguments()
    names = arguments.names
    selected = select(names, arguments.only)
    timings = [it for it in guards.TIMINGS if not names or {GUARDS, it.guard} & set(names)]
    if not (selected or timings):
        sys.exit(f"no contender of these cases has {arguments.only!r} in its name")
    # Autovacuum would take the processor, and the plans, from whoever is being timed.
    server = Server({"max_connections": 300, "shared_buffers": "512MB", "autovacuum": "off"})
    if not server.has_cypher:
        sys.exit("the benchmarks need AgensGraph: put its bin directory (with ag_ctl) on PATH")
    logging.disable(logging.WARNING)  # Every pool warns of the faults that some cases cause.
    failed, began = False, monotonic()
    with server:
        dsn = server.create_database(jobs.GRAPH)
        lab = Lab(dsn, server, arguments.quick, arguments.profile, arguments.people)
        jobs.load(lab.dsn)
        print(environment := report.environment(lab.dsn), flush=True)
        if lab.quick:
            print("A quick run: the figures are rough, and long cases are cut short.")
        for group, table, results, faults in run_groups(selected, timings, lab):
            print(f"\n## {group}, after {monotonic() - began:.0f} s\n\n{table(True)}\n", flush=True)
            failed |= any(faults)
            if arguments.publish and not any(faults):
                from .publish import publish  # matplotlib is slow to import.

                publish({"environment": environment, group: table(False)}, {group: results})
    if failed:
        sys.exit("our pool failed or gave a wrong answer: see the tables")


if __name__ == "__main__":
    try:
        main()
    except ServerError as error:
        sys.exit(f"the benchmarks need a throwaway AgensGraph server: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
