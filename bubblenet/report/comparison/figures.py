"""The figures of a searcher comparison, as SVG."""

import math
import textwrap
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from scipy import stats

from bubblenet.metrics.comparison import Array, compute_residuals
from bubblenet.report.comparison.formatting import Summary, format_number, get_regret_label
from bubblenet.report.style import COLOURS, apply_style, get_colour, get_line_style, render_svg

OPTIONAL_FIGURE_NAMES = ("regret_by_task", "residuals")
FIGURE_WIDTH_INCHES = 9.0
MAX_LINEAR_AXIS_RATIO = 20  # Values that span a larger ratio get a logarithmic axis.
MAX_PANELS_PER_ROW = 4
MAX_ANNOTATED_ROWS = 40
MAX_VECTOR_POINTS = 1000  # A scatter plot with more points is rasterised.


def render_figures(summary: Summary) -> dict[str, str]:
    """Return the SVG source of each figure that applies to `summary`, by file name."""
    plotter = _ComparisonPlotter(summary)
    plot_functions = {
        "regret": plotter.plot_regret,
        "box": plotter.plot_boxes,
        "histogram": plotter.plot_histograms,
        "heat_map": plotter.plot_heat_map,
    }
    if len(summary["tasks"]) > 1:
        plot_functions["regret_by_task"] = plotter.plot_regret_by_task
    if summary["anova"]:
        plot_functions["residuals"] = plotter.plot_residuals
    with apply_style():
        return {name: render_svg(plot()) for name, plot in plot_functions.items()}


class _ComparisonPlotter:
    def __init__(self, summary: Summary) -> None:
        self._summary = summary
        self._searcher_names = [searcher["name"] for searcher in summary["searchers"]]
        self._regret_label = get_regret_label(summary)
        self._regrets = self._build_matrix("regret")
        self._ranks = self._build_matrix("rank")

    def plot_regret(self) -> Figure:
        figure = _create_figure(3.8 + 0.1 * len(self._searcher_names))
        self._draw_curves(figure.subplots(), self._summary["curves"])
        self._label_curves(figure)
        return figure

    def plot_regret_by_task(self) -> Figure:
        tasks = self._summary["tasks"]
        figure, panels = _create_panel_grid(len(tasks), row_height_inches=1.9)
        for axes, task in zip(panels, tasks, strict=True):
            self._draw_curves(axes, task["curves"])
            axes.set_title(_wrap_label(task["name"]), fontsize=9)
        self._label_curves(figure)
        return figure

    def plot_boxes(self) -> Figure:
        figure = _create_figure(1.0 + 0.4 * len(self._searcher_names))
        axes = figure.subplots()
        artists = axes.boxplot(
            self._regrets,
            orientation="horizontal",
            tick_labels=[_wrap_label(name) for name in self._searcher_names],
            widths=0.6,
            patch_artist=True,
            showmeans=True,
            medianprops={"color": "black"},
            meanprops={"marker": "D", "markerfacecolor": "white", "markeredgecolor": "black"},
            flierprops={"markersize": 3},
        )
        for index, box in enumerate(artists["boxes"]):
            box.set_facecolor((get_colour(index), 0.6))
        axes.invert_yaxis()
        self._set_regret_scale(axes)
        axes.set_xlabel(self._regret_label)
        return figure

    def plot_histograms(self) -> Figure:
        figure, panels = _create_panel_grid(len(self._searcher_names), row_height_inches=1.8)
        for axes in panels:
            self._set_regret_scale(axes)
        edges = self._compute_bin_edges(panels[0])
        counts = [np.histogram(column, edges)[0] for column in self._regrets.T]
        for index, axes in enumerate(panels):
            axes.stairs(counts[index], edges, fill=True, color=get_colour(index))
            axes.set_ylim(0, 1.05 * np.max(counts))
            axes.yaxis.set_major_locator(MaxNLocator(4, integer=True))
            axes.set_title(_wrap_label(self._searcher_names[index]), fontsize=9)
        figure.supxlabel(self._regret_label, fontsize=9)
        figure.supylabel("Number of searches", fontsize=9)
        return figure

    def plot_heat_map(self) -> Figure:
        row_labels = [_wrap_label(task["name"]) for task in self._summary["tasks"]]
        if len(row_labels) == 1:
            row_labels = [f"seed {seed}" for seed in range(len(self._regrets))]
        row_count = len(row_labels)
        searcher_count = len(self._searcher_names)
        ranks = self._ranks.reshape(row_count, -1, searcher_count).mean(axis=1)
        regrets = self._regrets.reshape(row_count, -1, searcher_count).mean(axis=1)
        figure = _create_figure(1.8 + 0.26 * min(row_count, MAX_ANNOTATED_ROWS))
        axes = figure.subplots()
        image = axes.imshow(
            ranks, cmap="YlGnBu", vmin=1, vmax=searcher_count, aspect="auto", interpolation="none"
        )
        figure.colorbar(image, label="Rank (1 is best)", ticks=MaxNLocator(integer=True))
        column_labels = [_wrap_label(name) for name in self._searcher_names]
        axes.set_xticks(
            range(searcher_count), column_labels, rotation=30, ha="right", rotation_mode="anchor"
        )
        tick_step = math.ceil(row_count / MAX_ANNOTATED_ROWS)
        axes.set_yticks(range(0, row_count, tick_step), row_labels[::tick_step])
        if row_count <= MAX_ANNOTATED_ROWS:
            _annotate_heat_map(axes, ranks, regrets)
        return figure

    def plot_residuals(self) -> Figure:
        figure = _create_figure(3.4)
        residual_axes, qq_axes = figure.subplots(1, 2)
        residuals = compute_residuals(self._regrets)
        fitted_values = self._regrets - residuals
        is_rasterized = residuals.size > MAX_VECTOR_POINTS
        marker_style: Any = {"ls": "", "marker": ".", "rasterized": is_rasterized}
        for index in range(len(self._searcher_names)):
            residual_axes.plot(
                fitted_values[:, index],
                residuals[:, index],
                color=get_colour(index),
                alpha=0.7,
                **marker_style,
            )
        residual_axes.axhline(0, color="grey", linewidth=0.8)
        residual_axes.set(title="Residuals", xlabel="Fitted regret", ylabel="Residual")
        (quantiles, sorted_residuals), (slope, intercept, _) = stats.probplot(residuals.ravel())
        qq_axes.plot(quantiles, slope * quantiles + intercept, color="grey", linewidth=0.8)
        qq_axes.plot(quantiles, sorted_residuals, color=COLOURS[-1], **marker_style)
        qq_axes.set(title="Normal QQ plot", xlabel="Normal quantile", ylabel="Residual")
        return figure

    def _build_matrix(self, key: str) -> Array:
        """Return `key` of each search, with one row per block and one column per searcher."""
        values = np.array([search[key] for search in self._summary["searches"]])
        return values.reshape(-1, len(self._searcher_names))

    def _compute_bin_edges(self, axes: Axes) -> Array:
        """Return edges that are equally spaced on the x-axis, which may be logarithmic."""
        low = self._regrets.min()
        high = self._regrets.max()
        if high == low:
            high = 2 * low or 1
        bounds = np.array([low, high])
        bin_count = int(np.clip(3 * math.sqrt(len(self._regrets)), 5, 30))
        transform = axes.xaxis.get_transform()
        start, stop = transform.transform(bounds)
        edges = transform.inverted().transform(np.linspace(start, stop, bin_count + 1))
        edges[[0, -1]] = bounds
        return edges

    def _set_regret_scale(self, axes: Axes) -> None:
        """Use a symlog x-axis, which includes zero, if outliers would compress the other values."""
        positive_regrets = self._regrets[self._regrets > 0]
        if not len(positive_regrets):
            return
        first_decile = np.quantile(positive_regrets, 0.1)
        if positive_regrets.max() > MAX_LINEAR_AXIS_RATIO * first_decile:
            axes.set_xscale("symlog", linthresh=10 ** math.floor(math.log10(first_decile)))
            axes.locator_params("x", numticks=6)
            axes.xaxis.set_major_formatter(_format_tick)
            axes.minorticks_off()

    def _draw_curves(self, axes: Axes, curves: dict[str, Any]) -> None:
        points = self._summary["curve_points"]
        means, lows, highs = (
            np.array([curves[name][statistic] for name in self._searcher_names], dtype=float)
            for statistic in ("mean", "low", "high")
        )
        for index, (mean, low, high) in enumerate(zip(means, lows, highs, strict=True)):
            axes.fill_between(points, low, high, color=get_colour(index), alpha=0.13, linewidth=0)
            axes.plot(points, mean, marker="o", ms=3, markevery=[-1], **get_line_style(index))
        min_mean = np.nanmin(means)
        max_mean = np.nanmax(means)
        if 0 < MAX_LINEAR_AXIS_RATIO * min_mean < max_mean:
            axes.set(yscale="log", ylim=(min_mean / 2, max_mean * 2))
            axes.yaxis.set_major_formatter(_format_tick)
            axes.minorticks_off()
        else:
            axes.set_ylim(0, 1.3 * max_mean or 1)
        is_trial_axis = self._summary["curve_axis"] == "trials"
        locator = MaxNLocator("auto", steps=[1, 2, 5, 10], integer=is_trial_axis)
        axes.xaxis.set_major_locator(locator)
        axes.set_xlim(0, 1.02 * points[-1])
        axes.grid(alpha=0.2)

    def _label_curves(self, figure: Figure) -> None:
        is_trial_axis = self._summary["curve_axis"] == "trials"
        x_label = "Completed trials" if is_trial_axis else "Simulated time (min)"
        figure.supxlabel(x_label, fontsize=9)
        figure.supylabel(self._regret_label, fontsize=9)
        column_count = max(100 // (max(map(len, self._searcher_names)) + 8), 1)
        figure.legend(
            figure.axes[0].lines,
            self._searcher_names,
            loc="outside upper center",
            ncols=column_count,
            frameon=False,
        )


def _annotate_heat_map(axes: Axes, ranks: Array, regrets: Array) -> None:
    searcher_count = ranks.shape[1]
    text_style: Any = {"ha": "center", "va": "center", "fontsize": min(8, 110 / searcher_count)}
    for (row, column), regret in np.ndenumerate(regrets):
        is_dark_cell = ranks[row, column] - 1 > 0.55 * (searcher_count - 1)
        colour = "white" if is_dark_cell else "black"
        axes.text(column, row, format_number(regret), color=colour, in_layout=False, **text_style)


def _create_figure(height_inches: float) -> Figure:
    return Figure(figsize=(FIGURE_WIDTH_INCHES, height_inches), layout="constrained")


def _create_panel_grid(panel_count: int, row_height_inches: float) -> tuple[Figure, list[Axes]]:
    row_count = math.ceil(panel_count / MAX_PANELS_PER_ROW)
    column_count = math.ceil(panel_count / row_count)
    figure = _create_figure(0.6 + row_height_inches * row_count)
    panels = [
        figure.add_subplot(row_count, column_count, index + 1) for index in range(panel_count)
    ]
    return figure, panels


def _format_tick(value: float, position: float) -> str:
    return f"{value:g}"


def _wrap_label(name: str) -> str:
    spaced_name = name.replace(":", ": ").replace(",", ", ")  # Allow breaks between options.
    return textwrap.fill(spaced_name, 28, max_lines=3, placeholder="…")
