"""Writes a run's figures into the manual, and draws its chart."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from .report import Results, number

DOCS = Path(__file__).parent.parent / "docs"
_OURS, _PEER = "#1f6feb", "#afb8c1"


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
