"""Callbacks that keep a run's trials.csv and TensorBoard files current."""

from bubblenet.experiment.callbacks.base import Callback
from bubblenet.experiment.search_runner import SearchRunner
from bubblenet.report.tensorboard import TensorBoardWriter
from bubblenet.search.space import Params
from bubblenet.storage.events import StageFinished
from bubblenet.storage.trials import TrialTable


class TrialsCsvCallback(Callback):
    """Rewrites trials.csv atomically after each stage."""

    def on_restore(self, search: SearchRunner) -> None:
        is_leaky = search.prepared.data_summary["leaky"]
        self._table = TrialTable(search.context.run_directory.trials, search.columns, is_leaky)
        for event, params in search.history:
            self._table.add_row(event, params)
        self._table.save()

    def on_stage_end(self, search: SearchRunner, event: StageFinished, params: Params) -> None:
        self._table.add_row(event, params)
        self._table.save()


class TensorBoardCallback(Callback):
    """Writes each stage's curves and hyperparameters as TensorBoard events."""

    def on_restore(self, search: SearchRunner) -> None:
        is_leaky = search.prepared.data_summary["leaky"]
        self._writer = TensorBoardWriter(search.context.run_directory.tensorboard, is_leaky)
        for event, params in search.history:
            self.on_stage_end(search, event, params)

    def on_stage_end(self, search: SearchRunner, event: StageFinished, params: Params) -> None:
        wall_time = search.context.clock.to_wall_time(event.elapsed_seconds)
        self._writer.add_result(event, params, wall_time)
