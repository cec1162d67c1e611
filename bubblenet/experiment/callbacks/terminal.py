"""A callback that prints a search's plan, progress and results."""

import math

from bubblenet.experiment.callbacks.base import Callback
from bubblenet.experiment.search_runner import SearchRunner
from bubblenet.hardware import compute_stage_resources
from bubblenet.report.formatting import (
    MIN_COMPLETE_FRACTION,
    SPLIT_TITLES,
    format_count,
    format_duration,
    format_split_size,
    list_data_notes,
)
from bubblenet.report.terminal import Terminal
from bubblenet.search.space import Params
from bubblenet.storage.events import CheckpointLost, RunStarted, StageFinished, StageStarted

MAX_ERROR_LENGTH = 200


class TerminalCallback(Callback):
    """Prints a line for each stage, and keeps the status line current."""

    def __init__(self, terminal: Terminal) -> None:
        self._terminal = terminal
        self._best_losses: dict[int, float] = {}  # By stage.

    def on_restore(self, search: SearchRunner) -> None:
        for event in search.results:
            self._update_best_loss(event)

    def on_search_start(self, search: SearchRunner) -> None:
        self._print_plan(search)
        for note in list_data_notes(search.prepared.data_summary):
            self._terminal.print_warning(note)
        if search.results:
            stages = format_count(len(search.results), "finished stage")
            self._terminal.print_message(f"Resuming after {stages}.")
        self._warn_about_fitted_stages(search)
        self._update_status(search)

    def on_stage_start(self, search: SearchRunner, event: StageStarted) -> None:
        self._update_status(search)

    def on_stage_end(self, search: SearchRunner, event: StageFinished, params: Params) -> None:
        self._update_status(search)
        title = search.describe_result(event)
        prefix = f"{format_duration(event.elapsed_seconds):>7}  trial {event.trial:>3}"
        if not title:
            prefix += f"  {search.config.format_size(event.size):>7}"
        if event.loss is None:
            cause = str(event.error).splitlines()[0][:MAX_ERROR_LENGTH]
            message = f"{title} failed: {cause}".lstrip()
            self._terminal.print_message(f"{prefix}  {message}", "red")
            return
        config = search.config
        value = event.loss if config.objective.endswith("loss") else 1 - event.loss
        scores = (
            f"val {config.objective} {value:.3f}  "
            f"{config.task_settings.secondary_metric_name} {event.secondary_metric:6.1%}"
        )
        remarks = ", ".join(self._list_remarks(search, event, title))
        time_left = self._terminal.format_time_left()
        self._terminal.print_message(f"{prefix}  {scores}  {time_left:<12} {remarks}".rstrip())

    def on_checkpoint_lost(self, search: SearchRunner, event: CheckpointLost, cause: str) -> None:
        size = search.config.format_size(search.config.stages.sizes[event.stage])
        self._terminal.print_warning(
            f"The checkpoint of trial {event.trial} at {size} is corrupt ({cause}). "
            "The run continues without it."
        )

    def _list_remarks(self, search: SearchRunner, event: StageFinished, title: str) -> list[str]:
        is_best = self._update_best_loss(event)
        remarks = []
        if search.config.split.by == "slice":
            remarks.append("leaky split")
        if title:
            remarks.append(title)
        elif is_best:
            remarks.append("best at this size")
        if event.completed_fraction < MIN_COMPLETE_FRACTION:
            remarks.append(f"stopped at {event.completed_fraction:.0%} by the time limit")
        return remarks

    def _update_best_loss(self, event: StageFinished) -> bool:
        """Return whether `event` has the lowest loss of its stage so far."""
        if event.loss is None or event.loss >= self._best_losses.get(event.stage, math.inf):
            return False
        self._best_losses[event.stage] = event.loss
        return True

    def _update_status(self, search: SearchRunner) -> None:
        self._terminal.set_status(search.describe_running_jobs() or "Starting the workers")
        self._terminal.set_eta(search.estimate_remaining_seconds())

    def _print_plan(self, search: SearchRunner) -> None:
        config = search.config
        scaling_config = search.context.executor.scaling_config
        split_sizes = {
            title: format_split_size(search.prepared.data_summary, split)
            for split, title in SPLIT_TITLES.items()
        }
        lines = search.prepared.target_description | split_sizes | search.describe_plan()
        lines["Workers"] = str(scaling_config)
        for title, line in lines.items():
            self._terminal.print_message(f"{title:<11} {line}")
        sizes = config.stages.sizes
        stage_resources = compute_stage_resources(config.cluster, scaling_config, len(sizes))
        for size, resources in zip(sizes, stage_resources, strict=True):
            if resources.worker_count > 1:
                self._terminal.print_message(
                    f"{'':<11} A stage at {config.format_size(size)} uses "
                    f"{resources.worker_count} of them"
                )

    def _warn_about_fitted_stages(self, search: SearchRunner) -> None:
        run_started = search.context.journal.get_events(RunStarted)[0]
        initial_minutes = run_started.settings["minutes"]
        has_more_time = (search.config.minutes or 0) > (initial_minutes or math.inf)
        if has_more_time and "stages.epochs" in run_started.defaults:
            self._terminal.print_warning(
                f"The stages were fitted to --minutes {initial_minutes:g}. Use a new --out to "
                "fit them to the larger budget."
            )
