"""The `Executor` protocol, its in-process implementations, and the factory that selects one.

Importing this module imports neither Ray nor torch. `RayExecutor` is in `bubblenet.cluster`.
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import TYPE_CHECKING, Any, Protocol, Self, TypeVar

from bubblenet.cluster.local import (
    call_in_process,
    compute_local_scaling_config,
    warn_about_gpu_problem,
)
from bubblenet.cluster.logs import suppress_widget_messages
from bubblenet.search.schedulers.simulation import SimulatedClock, iterate_finished_jobs

if TYPE_CHECKING:
    import torch

    from bubblenet.cluster.fork_server import ForkServer
    from bubblenet.config.schema import Config
    from bubblenet.hardware import ScalingConfig
    from bubblenet.search.schedulers.protocol import Job, Scheduler
    from bubblenet.search.schedulers.simulation import JobEvaluation
    from bubblenet.storage.backend import Storage
    from bubblenet.train.job_result import JobResult
    from bubblenet.train.stage import WorkerFunction
    from bubblenet.train.workload import Workload

T = TypeVar("T")
ItemT = TypeVar("ItemT")
WorkloadT_contra = TypeVar("WorkloadT_contra", contravariant=True)
ResultT_co = TypeVar("ResultT_co", covariant=True)


class Executor(Protocol[WorkloadT_contra, ResultT_co]):
    """Runs a scheduler's jobs and other functions: in this process, in simulation or on Ray.

    An executor is a context manager that owns its workers and its cluster connection. The type
    parameters are the input and the per-job result of `run_schedule`.

    Attributes:
        scaling_config: The number of workers and the resources of each. `connect` sets it.
    """

    scaling_config: ScalingConfig

    def connect(self, storage: Storage | None, cpu_bound: bool, *, uses_torch: bool = True) -> None:
        """Attach to the configured cluster, if any, check the hardware and set `scaling_config`.

        Args:
            storage: Storage that every node must be able to read and write, or None.
            cpu_bound: Whether jobs need so little GPU memory that many workers can share a GPU.
            uses_torch: If False, skip GPU detection and allow one worker for each local CPU.

        Raises:
            InputError: If the cluster is unreachable, a node fails its check, or the requested
                resources cannot fit.
        """

    @property
    def can_share_gpus(self) -> bool:
        """Whether `share_gpus` decides the number of workers per GPU."""

    def share_gpus(self, max_workers_per_gpu: int) -> None:
        """Recompute `scaling_config` with at most `max_workers_per_gpu` workers per GPU."""

    def measure_on_gpu(self, measure: Callable[[torch.device], T]) -> T | None:
        """Return `measure(device)` for a worker's GPU, or None if it cannot be measured."""

    def run_schedule(
        self,
        scheduler: Scheduler,
        on_result: Callable[[Job, ResultT_co], None],
        workload: WorkloadT_contra,
    ) -> None:
        """Run every job of `scheduler`. `on_result` must report each result to the scheduler."""

    def call_workers(self, workload: Workload, functions: Sequence[WorkerFunction[T]]) -> list[T]:
        """Return each function's result, using the warm workers of `run_schedule` if possible."""

    def map_unordered(
        self, function: Callable[[ItemT, Callable[[], float]], T], items: Sequence[ItemT]
    ) -> Generator[T]:
        """Yield `function(item, heartbeat)` for each item, in order of completion.

        `function` must call `heartbeat` at least once in every `cluster.stall_minutes`. In this
        process its exceptions propagate unchanged.

        Raises:
            SerializationError: On Ray, if `function` cannot be pickled.
            FunctionCallError: On Ray, if a call fails.
        """

    def enter_context(self, context: AbstractContextManager[T], /) -> T:
        """Enter `context`, and exit it when the executor closes."""

    def close(self) -> None:
        """Stop the workers and disconnect from the cluster."""

    def __enter__(self) -> Self: ...

    def __exit__(self, exc_type: Any, exc_value: Any, traceback: Any, /) -> bool | None: ...


class _InProcessExecutor(ExitStack):
    """The methods that the local and the simulated executor share."""

    scaling_config: ScalingConfig
    can_share_gpus = False

    def __init__(self, config: Config) -> None:
        super().__init__()
        self._config = config

    def connect(self, storage: Storage | None, cpu_bound: bool, *, uses_torch: bool = True) -> None:
        self.scaling_config = compute_local_scaling_config(self._config, cpu_bound, uses_torch)

    def share_gpus(self, max_workers_per_gpu: int) -> None:
        """Do nothing, since this process is the only worker."""

    def measure_on_gpu(self, measure: Callable[[torch.device], T]) -> T | None:
        from bubblenet.train.preflight import measure_in_process

        return measure_in_process(measure)

    def call_workers(self, workload: Workload, functions: Sequence[WorkerFunction[T]]) -> list[T]:
        return call_in_process(workload, functions)

    def map_unordered(
        self, function: Callable[[ItemT, Callable[[], float]], T], items: Sequence[ItemT]
    ) -> Generator[T]:
        return (function(item, lambda: 0.0) for item in items)


class LocalExecutor(_InProcessExecutor):
    """Runs one job at a time in this process, where a debugger can follow it."""

    def __init__(self, config: Config, warn: Callable[[str], None]) -> None:
        super().__init__(config)
        self._warn = warn

    def connect(self, storage: Storage | None, cpu_bound: bool, *, uses_torch: bool = True) -> None:
        super().connect(storage, cpu_bound, uses_torch=uses_torch)
        warn_about_gpu_problem(self.scaling_config, self._warn)

    def run_schedule(
        self,
        scheduler: Scheduler,
        on_result: Callable[[Job, JobResult], None],
        workload: Workload,
    ) -> None:
        import torch

        from bubblenet.train.stage import try_run_stage
        from bubblenet.train.train_step import limit_threads

        device = torch.device(self.scaling_config.device)
        with limit_threads(self.scaling_config.cpus_per_worker):
            while job := scheduler.start_next_job():
                on_result(job, try_run_stage(workload, job, device))


class SimulatedExecutor(_InProcessExecutor):
    """Runs jobs in a discrete-event simulation. Its workload is a function that evaluates a job.

    Attributes:
        clock: The simulated time. The scheduler must be constructed with this clock.
    """

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.clock = SimulatedClock()

    def run_schedule(
        self,
        scheduler: Scheduler,
        on_result: Callable[[Job, JobEvaluation], None],
        workload: Callable[[Job], JobEvaluation],
    ) -> None:
        for job, evaluation in iterate_finished_jobs(scheduler, self.clock, workload):
            on_result(job, evaluation)


def create_executor(
    config: Config, fork_server: ForkServer | None, warn: Callable[[str], None]
) -> Executor[Workload, JobResult]:
    """Return a `RayExecutor` if `config.cluster.ray` is set, and otherwise a `LocalExecutor`.

    Args:
        config: The resolved configuration.
        fork_server: The server from which a private Ray cluster forks its processes, if any.
        warn: Shows a warning to the user.
    """
    if not config.cluster.ray:
        return LocalExecutor(config, warn)
    with suppress_widget_messages():
        from bubblenet.cluster.executor import RayExecutor

    return RayExecutor(config, fork_server, warn)
