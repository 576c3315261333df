"""Draws each program's speed-up over stock XLA:CPU."""

import statistics
from pathlib import Path

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from suites.common import Result, Row, passed
from suites.programs import group_of

# Mid-tones on no background, so that one picture reads on light and dark pages.
INK, CORE, OTHER, LOSS = "#7b838d", "#2f81f7", "#2a9d8f", "#e5484d"
TICKS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000)
STYLE = {
    "font.family": "sans-serif",
    "font.size": 9,
    "text.color": INK,
    "xtick.color": INK,
    "ytick.color": INK,
    "svg.hashsalt": "tenon",  # the same figures give the same file
}


def _ratio(row: Row) -> float:
    return 0.0 if "failed" in row else float(row["stock"] / row["tenon"])


def _label(ratio: float) -> str:
    return f"{ratio:.{0 if ratio >= 10 else 1 if ratio >= 1.1 else 2}f}x"


def _draw_group(axes: Axes, group: str, rows: list[Row], lines: int, limits: tuple[float, float]) -> None:
    rows = sorted(rows, key=_ratio, reverse=True)
    for y, row in enumerate(rows):
        ratio = _ratio(row)
        lost = round(ratio, 2) < 1
        colour = LOSS if lost else CORE if row["core"] else OTHER
        if ratio:
            axes.barh(y, ratio - 1, left=1, height=0.68, color=colour)
        text = "failed" if not ratio else f"{_label(ratio)} (slower)" if lost else _label(ratio)
        axes.annotate(
            text,
            (max(ratio, 1), y),
            xytext=(4, 0),
            textcoords="offset points",
            va="center",
            color=LOSS if lost else INK,
            weight="bold" if lost else "normal",
        )
    axes.set_xscale("log")
    ticks = [tick for tick in TICKS if limits[0] <= tick <= limits[1]]
    axes.set_xticks(ticks, [f"{tick:g}x" for tick in ticks])
    axes.set_yticks(range(len(rows)), [row["name"].partition("/")[2] for row in rows])
    axes.set(xlim=limits, ylim=(lines - 0.4, -0.6), axisbelow=True)
    axes.tick_params(which="both", length=0)
    axes.grid(axis="x", color=INK, alpha=0.2)
    axes.axvline(1, color=INK, linewidth=1)
    axes.spines[:].set_visible(False)
    ratios = [_ratio(row) for row in passed(rows)]
    mean = f": {_label(statistics.geometric_mean(ratios))}" if ratios else ""
    axes.set_title(f"{group.capitalize()}{mean}", loc="left", weight="bold", fontsize=10)


def draw(result: Result, path: Path) -> None:
    """A column for the core programs and one for the others, and in each a panel for each group."""
    rows = result["rows"]
    groups = list(dict.fromkeys(map(group_of, rows)))
    kinds = [core for core in (True, False) if any(row["core"] == core for row in rows)]
    panels = {
        (group, core): [row for row in rows if group_of(row) == group and row["core"] == core]
        for group in groups
        for core in kinds
    }
    lines = [max(len(panels[group, core]) for core in kinds) for group in groups]
    ratios = [_ratio(row) for row in passed(rows)]
    limits = min([0.9, *ratios]) / 1.15, max([3, *ratios]) * 2
    with mpl.rc_context(STYLE):
        figure = Figure(figsize=(9, 0.2 * sum(lines) + 0.55 * len(groups) + 0.5), layout="constrained")
        grid = figure.subplots(len(groups), len(kinds), height_ratios=lines, squeeze=False)
        for (group, core), chosen in panels.items():
            index = groups.index(group)
            title = f"{group}, {'core' if core else 'other'} programs"
            _draw_group(grid[index, kinds.index(core)], title, chosen, lines[index], limits)
        figure.suptitle("Tenon's speed-up over stock XLA:CPU (log scale; geometric means)", weight="bold")
        figure.savefig(path, transparent=True, metadata={"Date": None, "Creator": None})
