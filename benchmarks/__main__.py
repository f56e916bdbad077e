"""The command line."""

import argparse
import logging
import sys
from dataclasses import replace

from agensgraph_pool.testing import Server, ServerError

from . import harness, jobs, report
from .cases import GROUPS
from .harness import Case, Lab


def parse_arguments() -> argparse.Namespace:
    names = {group: [case.name for case in cases] for group, cases in GROUPS.items()}
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description="Measure the pool beside its peers, on a throwaway AgensGraph server.",
        epilog="\n\n".join(f"{group}: {' '.join(cases)}" for group, cases in names.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help="a case or a group; all of them by default")
    add("--quick", action="store_true", help="fewer and shorter rounds, for rough figures")
    add("--only", default="", metavar="TEXT", help="only contenders with TEXT in their name")
    add("--profile", action="store_true", help="print a profile of each contender's rounds")
    add("--publish", action="store_true", help="rewrite the figures and the chart under docs/")
    arguments = parser.parse_intermixed_args()
    if unknown := set(arguments.names).difference(names, *names.values()):
        parser.error(f"no case or group is named {', '.join(sorted(unknown))}: --help lists them")
    partial_run = arguments.quick or arguments.only or arguments.profile
    if arguments.publish and (partial_run or set(arguments.names) - set(names)):
        parser.error("--publish takes whole groups, with no --quick, --only or --profile")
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


def publish(groups: dict[str, report.Results], environment: str) -> None:
    from .publish import DOCS, draw, rewrite  # matplotlib is slow to import.

    rewrite(DOCS / "benchmarks.md", "environment", environment)
    for group, results in groups.items():
        rewrite(DOCS / "benchmarks.md", group, report.table(results))
    if "headline" in groups:
        rewrite(DOCS / "benchmarks.md", "summary", report.summary(groups["headline"]))
        draw(DOCS / "benchmarks.svg", groups["headline"])


def main() -> None:
    arguments = parse_arguments()
    if not (selected := select(arguments.names, arguments.only)):
        sys.exit(f"no contender of these cases has {arguments.only!r} in its name")
    server = Server({"max_connections": 300, "shared_buffers": "128MB"})
    if not server.has_cypher:
        sys.exit("the benchmarks need AgensGraph: put its bin directory (with ag_ctl) on PATH")
    logging.disable(logging.WARNING)  # Every pool warns of the faults that some cases cause.
    groups = {}
    with server:
        lab = Lab(server.create_database(jobs.GRAPH), server, arguments.quick, arguments.profile)
        jobs.load(lab.dsn)
        print(environment := report.environment(lab.dsn), flush=True)
        if lab.quick:
            print("A quick run: the figures are rough, and long cases are cut short.")
        for group, cases in selected.items():
            groups[group] = measure(cases, lab)
            print(f"\n## {group}\n\n{report.table(groups[group])}\n", flush=True)
    scores = [score for results in groups.values() for _, each in results for score in each]
    if any(score.fault and score.contender.ours for score in scores):
        sys.exit("our pool failed or gave a wrong answer: see the tables")
    if arguments.publish:
        publish(groups, environment)


if __name__ == "__main__":
    try:
        main()
    except ServerError as error:
        sys.exit(f"the benchmarks need a throwaway AgensGraph server: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
