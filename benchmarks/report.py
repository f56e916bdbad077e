"""Scores as Markdown tables. Our goals are shown to whoever runs them, and are not published."""

import os
import platform
from collections.abc import Iterator, Sequence
from importlib.metadata import version

import psutil
import psycopg

from . import guards
from .drivers import pgbouncer_version
from .harness import Case, Score
from .network import TENANTS

Results = Sequence[tuple[Case, Sequence[Score]]]

_HEADINGS = ("Case", "Contender", "Measured", "Ratio", "Goal")
_PACKAGES = (
    "agensgraph-pool agensgraph-python psycopg psycopg-pool asyncpg SQLAlchemy "
    "FastAPI Starlette Django uvloop uvicorn gunicorn"
)


def environment(dsn: str) -> str:
    with psycopg.connect(dsn) as conn:
        graph, sql = map(conn.info.parameter_status, ("agversion", "server_version"))
    packages = ", ".join(f"{name} {version(name)}" for name in _PACKAGES.split())
    return (
        f"{os.cpu_count()} {platform.machine()} cores, "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB, {platform.system()}. "
        f"AgensGraph {graph} (PostgreSQL {sql}), "
        f"PgBouncer {'.'.join(map(str, pgbouncer_version()))}, "
        f"Python {platform.python_version()}.\n{packages}."
    )


def table(results: Results, goals: bool = False) -> str:
    rows = [_HEADINGS, *(row for case, scores in results for row in _rows(case, scores))]
    return _aligned(rows if goals else [row[:-1] for row in rows])


def summary(results: Results) -> str:
    """One line for each case: our first row, beside the peers that have a goal."""
    rows = [("Case", "Ours", "Times as fast as")]
    for case, (ours, *others) in results:
        time = ours.figures["µs"]
        peers = [it for it in others if it.contender.goals and not it.fault]
        ratios = (f"{_times(it.figures['µs'] / time)} {it.contender.name}" for it in peers)
        shown = f"{number(time)} µs" if time < 1000 else f"{number(time / 1000)} ms"
        rows.append((case.title, shown, "; ".join(ratios)))
    return "\n".join(f"| {' | '.join(row)} |" for row in [rows[0], ("---",) * 3, *rows[1:]])


def guard_table(results: Sequence[guards.Result], people: int, goals: bool = False) -> str:
    sizes = (
        f"{size:,}: {side}" for size in (people // TENANTS, people) for side in ("bare", "ours")
    )
    rows = [("Guard", "Statement", *sizes, "Bare answer", "Goal")]
    for result in results:
        timing, costs = result
        times = (_milliseconds(side) for cost in costs for side in cost)
        answer = result.fault or ("" if timing.bare_is_right else "may be wrong")
        goal = _met(all(cost.is_within_limit for cost in costs))
        rows.append((f"`{timing.guard}`", timing.what, *times, answer, f"≤ 1.5x + 1 ms {goal}"))
    return _aligned(rows if goals else [row[:-1] for row in rows])


def _milliseconds(side: guards.Side) -> str:
    if side.rows is not None:
        return number(side.milliseconds)
    return f"over {guards.PATIENCE} s" if side.seconds[-1] >= guards.PATIENCE else "an error"


def _times(ratio: float) -> str:
    return f"{ratio:.{2 if ratio < 1.5 else 1 if ratio < 10 else 0}f}x"


def _aligned(rows: Sequence[tuple[str, ...]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [" | ".join(map(str.ljust, row, widths)) for row in rows]
    lines.insert(1, " | ".join("-" * width for width in widths))
    return "\n".join(f"| {line} |" for line in lines)


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{round(value, 2):.3g}"


def _rows(case: Case, scores: Sequence[Score]) -> Iterator[tuple[str, ...]]:
    ours = [score for score in scores if score.contender.ours and not score.fault]
    labels = iter([case.title, f"`{case.name}`"])
    for score in scores:
        if score.fault:
            yield next(labels, ""), score.contender.name, score.fault.replace("|", "/"), "", ""
        names = iter([score.contender.name])
        for unit, value in score.figures.items():
            if score.contender.ours:
                verdict = _against_limit(case, unit, value)
            else:
                verdict = _against_peer(score, unit, ours)
            yield next(labels, ""), next(names, ""), f"{number(value)} {unit}", *verdict
    for label in labels:
        yield label, "", "", "", ""


def _against_limit(case: Case, unit: str, value: float) -> tuple[str, str]:
    if unit in case.at_most:
        return "", f"≤ {case.at_most[unit]:g} {_met(value <= case.at_most[unit])}"
    if unit in case.at_least:
        return "", f"≥ {case.at_least[unit]:g} {_met(value >= case.at_least[unit])}"
    return "", ""


def _against_peer(peer: Score, unit: str, ours: Sequence[Score]) -> tuple[str, str]:
    if not unit.startswith("µs"):
        return "", ""
    ratios = [peer.figures[unit] / score.figures[unit] for score in ours if unit in score.figures]
    goal = peer.contender.goals.get(unit)
    verdict = f"{goal:g}x {'; '.join(_met(ratio >= goal) for ratio in ratios)}" if goal else ""
    return "; ".join(f"{ratio:.2f}x" for ratio in ratios), verdict


def _met(met: bool) -> str:
    return "met" if met else "MISSED"
