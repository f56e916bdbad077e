"""Scores as Markdown tables, with each goal and whether it is met."""

import os
import platform
from collections.abc import Iterator, Sequence
from importlib.metadata import version

import psutil
import psycopg

from .harness import Case, Score

Results = Sequence[tuple[Case, Sequence[Score]]]

_HEADINGS = ("Case", "Contender", "Measured", "Goal", "Result")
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
        f"AgensGraph {graph} (PostgreSQL {sql}), Python {platform.python_version()}.\n{packages}."
    )


def table(results: Results) -> str:
    return _aligned([_HEADINGS, *(row for case, scores in results for row in _rows(case, scores))])


def summary(results: Results) -> str:
    """One line for each timed case: our first row, beside the peers that have a goal."""
    rows = [("Case", "Ours", "Times as fast as")]
    for case, (ours, *others) in results:
        if "µs" in ours.figures:
            time = ours.figures["µs"]
            peers = [it for it in others if it.contender.goals and not it.fault]
            ratios = (f"{it.figures['µs'] / time:.1f}x {it.contender.name}" for it in peers)
            rows.append((case.title, f"{number(time)} µs", "; ".join(ratios)))
    return _aligned(rows)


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
        return f"≤ {case.at_most[unit]:g}", _met(value <= case.at_most[unit])
    if unit in case.at_least:
        return f"≥ {case.at_least[unit]:g}", _met(value >= case.at_least[unit])
    return "", ""


def _against_peer(peer: Score, unit: str, ours: Sequence[Score]) -> tuple[str, str]:
    if not unit.startswith("µs"):
        return "", ""
    ratios = [peer.figures[unit] / score.figures[unit] for score in ours]
    if (goal := peer.contender.goals.get(unit)) is None:
        return "", "; ".join(f"{ratio:.2f}x" for ratio in ratios)
    return f"{goal:g}x", "; ".join(f"{ratio:.2f}x {_met(ratio >= goal)}" for ratio in ratios)


def _met(met: bool) -> str:
    return "met" if met else "MISSED"
