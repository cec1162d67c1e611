"""The input and the result of `Task.prepare`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sized
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bubblenet.config.resolved import ResolvedConfig
from bubblenet.config.schema import Config
from bubblenet.errors import InputError
from bubblenet.hardware import ScalingConfig, compute_stage_resources
from bubblenet.report.terminal import Terminal
from bubblenet.storage.directories import RunDirectory
from bubblenet.storage.journal import Journal
from bubblenet.storage.summary import DataSummary
from bubblenet.train.plan import plan_stages
from bubblenet.train.preflight import GpuRunner, measure_in_process
from bubblenet.train.workload import Workload


class Score(NamedTuple):
    """The validation score of one stage."""

    loss: float  # The objective, as a value to minimise.
    tiebreak_loss: float | None
    secondary_metric: float  # `TaskSettings.secondary_metric_name` names it.


Scorer = Callable[[NDArray[np.float64]], Score]  # Takes `JobResult.validation_outputs`.


@dataclass(frozen=True)
class PreparationContext:
    """What `Task.prepare` works with.

    Attributes:
        run_on_gpu: Runs a measurement on a worker's GPU.
    """

    resolved: ResolvedConfig
    scaling_config: ScalingConfig
    run_directory: RunDirectory
    journal: Journal
    terminal: Terminal
    run_on_gpu: GpuRunner = measure_in_process


@dataclass(frozen=True)
class PreparedData(ABC):
    """Everything that a search needs from its task.

    Attributes:
        config: The configuration, with the fitted defaults.
        test: The sealed test set.
        data_summary: The `data` entry of the summary. It reveals no test label.
    """

    config: Config
    test: Sized
    data_summary: DataSummary

    @abstractmethod
    def create_workload(self, checkpoint_directory: str | Path) -> Workload:
        """Return what the workers need to run any job."""

    @property
    @abstractmethod
    def scorer(self) -> Scorer:
        """The validation scorer. It may be sent to a worker, so it must not hold the test set."""

    @property
    def target_description(self) -> dict[str, str]:
        """Lines for the terminal that say what is predicted, by title."""
        return {}

    @property
    def finalization_seconds(self) -> float:
        """Seconds reserved for test-set evaluation, excluding model inference."""
        return 0.0

    def count_workers_per_gpu(self) -> int | None:
        """Return how many workers should share a GPU, or None if the task does not measure it."""
        return None

    def has_changed_groups(self, run_directory: RunDirectory) -> bool:
        """Return whether the stored scores were computed with other patients or subgroups."""
        return False


def check_batch_sizes(config: Config, scaling_config: ScalingConfig) -> None:
    """Raise InputError if a stage has more GPUs than samples in a batch."""
    if "train.batch_size" in config.search.space:
        return
    plans = plan_stages(config)
    stage_resources = compute_stage_resources(config.cluster, scaling_config, len(plans))
    for plan, resources in zip(plans, stage_resources, strict=True):
        if plan.batch_size < resources.world_size:
            raise InputError(
                f"At {config.format_size(plan.size)}, a batch of {plan.batch_size} cannot be "
                f"shared among {resources.world_size} GPUs. Increase train.batch_size or "
                "decrease cluster.gpus."
            )
