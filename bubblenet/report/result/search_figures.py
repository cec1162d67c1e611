"""The figures of a hyperparameter search, for any task."""

from collections.abc import Iterator, Sequence

import numpy as np
from matplotlib.figure import Figure

from bubblenet.report.result.panels import MAX_PLOTTED_SERIES, add_legend, create_panel
from bubblenet.report.style import get_colour, get_line_style
from bubblenet.storage.events import StageFinished
from bubblenet.storage.summary import StageSummary, Summary


def create_search_figures(
    summary: Summary, stage_results: Sequence[StageFinished]
) -> Iterator[tuple[str, Figure]]:
    """Yield the search progress and the members' training curves, by file name."""
    successes = [result for result in stage_results if result.error is None]
    search = summary["search"]
    if not successes or not search:
        return
    yield "search", plot_search_progress(successes, summary["objective"], search["stages"])
    members = sorted(summary["ensemble"] or [], key=lambda member: -member["weight"])
    trials = list(dict.fromkeys(member["trial"] for member in members))[:MAX_PLOTTED_SERIES]
    if trials and all("train/loss" in result.curves for result in successes):
        yield "training", plot_training_curves(successes, trials)


def plot_search_progress(
    results: list[StageFinished], objective: str, stage_summaries: list[StageSummary]
) -> Figure:
    """Plot each result's loss against time, with the running minimum of each stage."""
    stages = sorted({result.stage for result in results})
    loss_name = objective.replace("_", " ") if objective.endswith("loss") else f"1 - {objective}"
    figure, axes = create_panel("Elapsed time (min)", f"Validation {loss_name}", len(stages))
    labels_by_line = {}
    for stage in stages:
        stage_results = [result for result in results if result.stage == stage]
        minutes = [result.elapsed_seconds / 60 for result in stage_results]
        losses = np.array([result.loss for result in stage_results])
        (line,) = axes.plot(minutes, losses, ".", color=get_colour(stage))
        axes.step(minutes, np.minimum.accumulate(losses), where="post", **get_line_style(stage))
        labels_by_line[line] = stage_summaries[stage]["scale"]
    return add_legend(figure, labels_by_line)


def plot_training_curves(results: list[StageFinished], trials: list[int]) -> Figure:
    """Plot the training and validation losses of `trials`, concatenated over their stages."""
    figure, axes = create_panel("Training samples processed (thousands)", "Loss", len(trials))
    labels_by_line = {}
    for index, trial in enumerate(trials):
        colour = get_colour(index)
        step_offset = 0
        for curves in (result.curves for result in results if result.trial == trial):
            train_steps, train_losses = np.array(curves["train/loss"]).T
            val_steps, val_losses = np.array(curves.get("val/log_loss") or curves["val/loss"]).T
            (line,) = axes.plot(
                (step_offset + train_steps) / 1000, train_losses, color=colour, lw=0.9
            )
            axes.plot((step_offset + val_steps) / 1000, val_losses, "o", color=colour, mec="white")
            step_offset += val_steps[-1]
        labels_by_line[line] = f"trial {trial}"
    axes.set_ylim(bottom=0)
    return add_legend(figure, labels_by_line)
