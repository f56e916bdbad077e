"""Writes a run's figures into the README, the manual and the full results, and draws the chart."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from .report import Results, number, summary

ROOT = Path(__file__).parent.parent
RESULTS = "benchmarks/results.md"
SUMMARISED = {
    "summary-workload": ("workload", "mix mix-tenants mix-pgbouncer"),
    "summary": ("headline", "sync one-task tasks threads delay fastapi django session"),
}
"""For each short table, its group and its cases."""
_OURS, _PEER = "#1f6feb", "#afb8c1"


def publish(tables: dict[str, str], groups: dict[str, Results], root: Path = ROOT) -> None:
    """`tables` are the sections of the full results."""
    for section, text in tables.items():
        rewrite(root / RESULTS, section, text)
    for section, (group, names) in SUMMARISED.items():
        if group in groups:
            text = summary([each for each in groups[group] if each[0].name in names.split()])
            for page in ("README.md", "docs/benchmarks.md"):
                rewrite(root / page, section, text)
    if "headline" in groups:
        draw(root / "benchmarks/results.svg", groups["headline"])


def rewrite(page: Path, section: str, text: str) -> None:
    """Replace what stands between the markers of `section`."""
    begin, end = f"<!-- begin {section} -->", f"<!-- end {section} -->"
    before, rest = page.read_text(encoding="utf-8").split(begin)
    page.write_text(f"{before}{begin}\n{text}\n{end}{rest.split(end)[1]}", encoding="utf-8")


def draw(path: Path, results: Results) -> None:
    """One panel of bars for each timed case. The same figures give the same bytes."""
    panels = {
        case.title: timed
        for case, scores in results
        if (timed := [score for score in scores if "µs" in score.figures])
    }
    heights = [len(scores) for scores in panels.values()]
    with matplotlib.rc_context({"svg.hashsalt": "chart", "svg.fonttype": "none", "font.size": 9}):
        figure = Figure((7, 0.2 * sum(heights) + 0.4 * len(heights)), layout="constrained")
        grid = figure.subplots(len(panels), height_ratios=heights, squeeze=False)
        for axes, (title, scores) in zip(grid.flat, panels.items(), strict=True):
            times = [score.figures["µs"] for score in scores]
            colours = [_OURS if score.contender.ours else _PEER for score in scores]
            bars = axes.barh([score.contender.name for score in scores], times, color=colours)
            axes.bar_label(bars, [f"{number(time)} µs" for time in times], padding=3)
            axes.set_title(title, loc="left", fontweight="bold", fontsize=10)
            axes.set(xticks=[], xlim=(0, max(times) * 1.18), frame_on=False)
            axes.tick_params(length=0)
            axes.invert_yaxis()
        figure.savefig(path, metadata={"Date": None, "Creator": None})
