"""What the local and the Ray executor share. This module imports neither Ray nor torch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from bubblenet import hardware
from bubblenet.errors import InputError, RunError

if TYPE_CHECKING:
    from bubblenet.config.schema import Config
    from bubblenet.train.stage import WorkerFunction
    from bubblenet.train.workload import Workload

T = TypeVar("T")


class SerializationError(InputError):
    """The function of `Executor.map_unordered` cannot be pickled for the workers."""


class FunctionCallError(RunError):
    """A call of `Executor.map_unordered` raised an exception, or repeatedly killed its worker."""

    def __init__(self, item: Any, cause: str) -> None:
        super().__init__(f"The call with {item!r} failed: {cause}")
        self.item = item
        self.cause = cause


def compute_local_scaling_config(
    config: Config, cpu_bound: bool, uses_torch: bool
) -> hardware.ScalingConfig:
    """Divide this machine among workers. See `Executor.connect` for the arguments."""
    if uses_torch:
        return hardware.compute_scaling_config(
            config.cluster, hardware.detect_hardware(), config.trials, cpu_bound
        )
    # A worker that holds no network needs little memory, so only the CPU count limits the workers.
    machine = hardware.Hardware(hardware.count_usable_cpus(), 0, hardware.get_usable_memory_bytes())
    return hardware.compute_cluster_scaling_config(config.cluster, [machine], config.trials)


def warn_about_gpu_problem(
    scaling_config: hardware.ScalingConfig, warn: Callable[[str], None]
) -> None:
    """Warn if the workers will use CPUs although a GPU is present."""
    if scaling_config.gpu_problem:
        warn(f"{scaling_config.gpu_problem} This run uses the CPU.")


def call_in_process(workload: Workload, functions: Sequence[WorkerFunction[T]]) -> list[T]:
    """Call each worker function in this process, and return the results."""
    from bubblenet.train.models.predictor import select_prediction_device

    return [function(workload, select_prediction_device(), lambda: 0.0) for function in functions]
