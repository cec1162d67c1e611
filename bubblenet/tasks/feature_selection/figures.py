"""The convergence plot of feature selection."""

from typing import Any

from matplotlib.figure import Figure

from bubblenet.report.result.panels import (
    FIGURE_WIDTH_INCHES,
    GUIDE_LINE_STYLE,
    MAX_PLOTTED_SERIES,
    add_legend,
)
from bubblenet.report.style import get_line_style


def plot_convergence(features: dict[str, Any]) -> Figure:
    """Plot each optimizer's lowest cost against the masks evaluated, in one panel per network."""
    networks = list(features["kept"])[:MAX_PLOTTED_SERIES]
    figure = Figure(figsize=(FIGURE_WIDTH_INCHES, 1.2 + 2.2 * len(networks)), layout="constrained")
    lines_by_label = {}
    for panel_number, network in enumerate(networks, 1):
        axes = figure.add_subplot(
            len(networks), 1, panel_number, xlabel="Masks evaluated", ylabel="Lowest cost"
        )
        axes.set_title(network, fontsize=9)
        for pair in features["pairs"]:
            if pair["networks"] != [network]:
                continue
            if pair["curve"]:
                mask_counts, costs = zip(*pair["curve"], strict=True)
                style = get_line_style(features["optimizers"].index(pair["selection"]))
                (line,) = axes.step(mask_counts, costs, where="post", **style)
                lines_by_label[pair["selection"].upper()] = line
            elif pair["selection"] == "all":
                lines_by_label["All features"] = axes.axhline(pair["cost"], **GUIDE_LINE_STYLE)
    return add_legend(figure, {line: label for label, line in lines_by_label.items()})
