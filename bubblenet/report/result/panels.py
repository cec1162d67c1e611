"""The layout of a result's figures: one panel with the width of a journal column."""

from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

FIGURE_WIDTH_INCHES = 4.2
PANEL_HEIGHT_INCHES = 3.3
LEGEND_ROW_HEIGHT_INCHES = 0.18
LEGEND_COLUMN_COUNT = 2
MAX_LEGEND_ENTRIES = 28
MAX_PLOTTED_SERIES = 5
GUIDE_LINE_STYLE: Any = {"color": "grey", "lw": 0.8, "ls": ":"}


def create_panel(x_label: str, y_label: str, legend_entry_count: int = 0) -> tuple[Figure, Axes]:
    """Return a figure and its axes, with space below them for the legend."""
    height = PANEL_HEIGHT_INCHES
    if legend_entry_count <= MAX_LEGEND_ENTRIES:
        height += LEGEND_ROW_HEIGHT_INCHES * (legend_entry_count + 1) / LEGEND_COLUMN_COUNT
    figure = Figure(figsize=(FIGURE_WIDTH_INCHES, height), layout="constrained")
    return figure, figure.add_subplot(xlabel=x_label, ylabel=y_label)


def add_legend(figure: Figure, labels_by_line: dict[Any, str]) -> Figure:
    """Add a legend below the axes, unless it exceeds `MAX_LEGEND_ENTRIES`. Return `figure`."""
    if 0 < len(labels_by_line) <= MAX_LEGEND_ENTRIES:
        figure.legend(
            list(labels_by_line),
            list(labels_by_line.values()),
            loc="outside lower center",
            ncols=LEGEND_COLUMN_COUNT,
            frameon=False,
            fontsize=7,
            columnspacing=1,
        )
    return figure
