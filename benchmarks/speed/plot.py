"""Plot test accuracy and log loss against wall-clock time."""

from pathlib import Path

import numpy as np
from arms import ARMS
from matplotlib.figure import Figure
from paired_comparison import compute_mean_curve
from results import ResultsByArm

COLOURS = dict(zip(ARMS, ["#E69F00", "#D55E00", "#56B4E9", "#0072B2", "#009E73"], strict=True))
PANELS = [("Test accuracy (%)", 100), ("Test log loss", 1)]  # Axis title and scale factor.


def plot_curves(results_by_arm: ResultsByArm, path: Path) -> None:
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    all_axes = figure.subplots(1, len(PANELS))
    for column, (title, scale) in enumerate(PANELS):
        axes = all_axes[column]
        for arm, results_by_seed in results_by_arm.items():
            results = list(results_by_seed.values())
            style = "o-" if ARMS[arm].is_baseline else "D"
            marker_size = 4 if ARMS[arm].is_baseline else 8
            if len(results) > 1:
                for result in results:
                    axes.plot(
                        np.array(result.times) / 60,
                        scale * result.scores[:, column],
                        style,
                        color=COLOURS[arm],
                        alpha=0.3,
                        linewidth=0.8,
                        markersize=marker_size / 2,
                    )
            times, scores = compute_mean_curve(results)
            axes.plot(
                times / 60,
                scale * scores[:, column],
                style,
                color=COLOURS[arm],
                markersize=marker_size,
                label=arm if column == 0 else None,
            )
        axes.set(xlabel="Minutes, start-up included", ylabel=title, xlim=(0, None))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    has_several_seeds = any(len(results) > 1 for results in results_by_arm.values())
    figure.legend(
        loc="outside upper center",
        ncols=len(results_by_arm),
        frameon=False,
        title="Bold: the mean. Faint: each seed." if has_several_seeds else None,
    )
    figure.savefig(path, dpi=100)
