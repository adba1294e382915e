"""Draws the workloads that have peers, as bars with their ranges."""

from pathlib import Path

import matplotlib as mpl
from matplotlib.figure import Figure

from contenders import Limit, Tpload
from results import Result

COLOURS = {Tpload.name: "#1f6fd0", Limit.name: "#c9ced6"}
PEER_COLOUR = "#7d8794"
COLUMNS = 2
INCHES_PER_BAR = 0.29


def draw_chart(results: list[Result], path: Path) -> None:
    shown = [result for result in results if result.peers()] or results
    rows = -(-len(shown) // COLUMNS)
    most_bars = max(len(result.seconds) for result in shown)
    figure = Figure(figsize=(10, (0.3 + INCHES_PER_BAR * most_bars) * rows), layout="constrained")
    for number, result in enumerate(shown, 1):
        axes = figure.add_subplot(rows, COLUMNS, number)
        names = sorted(result.seconds, key=result.median)
        medians = [result.median(name) for name in names]
        below = [result.median(name) - min(result.seconds[name]) for name in names]
        above = [max(result.seconds[name]) - result.median(name) for name in names]
        colours = [COLOURS.get(name, PEER_COLOUR) for name in names]
        bars = axes.barh(names, medians, xerr=[below, above], color=colours)
        axes.bar_label(bars, [f"{median:.2f} s" for median in medians], padding=4)
        axes.set_title(result.title, loc="left", fontweight="bold")
        axes.set_ylim(most_bars - 0.5, -0.5)
        axes.margins(x=0.15)
        axes.set_xticks([])
        axes.tick_params(left=False)
        axes.spines[:].set_visible(False)
    # Text stays text, and equal results give an equal file.
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
