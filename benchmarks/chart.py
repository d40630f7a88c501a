"""Draws every ratio to a peer, in one panel for each group."""

import importlib
from pathlib import Path

from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.page import PAGE, ratio_text, rows_of
from benchmarks.rows import Row
from benchmarks.running import GROUPS, Results

CHART = PAGE.parent / "images" / "performance.png"
_FASTER, _SLOWER = {"color": "#2a6fbb", "marker": "o"}, {"color": "#d1600a", "marker": "D"}
_LEAST = 1 / 200  # a smaller ratio is drawn here
_HEADING = 1.6  # rows of height


def _panel(axes: Axes, group: str, rows: list[Row]) -> None:
    for y, row in enumerate(rows):
        style = _FASTER if row.ratio <= 1 else _SLOWER
        shown = max(row.ratio, _LEAST)
        axes.plot([1, shown], [y, y], color=style["color"], alpha=0.35, linewidth=2)
        axes.plot(shown, y, markersize=5.5, zorder=3, **style)
        where = axes.get_yaxis_transform()
        axes.text(
            1.01, y, ratio_text(row.ratio), transform=where, va="center", size=8.5, color=style["color"]
        )
    axes.set_yticks(range(len(rows)), [f"{row.work}  vs  {row.peer}".replace("`", "") for row in rows])
    axes.set_ylim(len(rows) - 0.4, -0.6)
    axes.axvline(1, color="#999999", linewidth=0.8)
    axes.set_title(importlib.import_module(f"benchmarks.{group}").TITLE, loc="left", size=9.5, weight="bold")
    axes.tick_params(labelsize=8.5, length=0)
    axes.grid(axis="x", color="#e8e8e8")
    axes.spines[:].set_visible(False)


def draw(results: Results, path: Path = CHART) -> None:
    has_peer = lambda row: row.peer != "a tenth of the data"
    groups = {g: list(filter(has_peer, rows_of(results, g))) for g in GROUPS if g != "overheads"}
    groups = {group: rows for group, rows in groups.items() if rows}
    if not groups:
        return
    heights = [len(rows) for rows in groups.values()]
    figure = Figure((11, 1 + 0.19 * (sum(heights) + _HEADING * len(heights))), layout="constrained")
    panels = figure.subplots(len(groups), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    for axes, (group, rows) in zip(panels, groups.items()):
        _panel(axes, group, rows)
    axes.set_xscale("log")
    axes.xaxis.set_major_locator(ticker.FixedLocator([0.01, 1 / 30, 0.1, 1 / 3, 1, 3, 10]))
    axes.xaxis.set_major_formatter(ticker.FixedFormatter(["1/100", "1/30", "1/10", "1/3", "1", "3", "10"]))
    axes.xaxis.set_minor_locator(ticker.NullLocator())
    axes.set_xlabel("ppl's cost as a multiple of its peer's (left is better)", size=9.5)
    figure.savefig(path, dpi=100, bbox_inches="tight")
