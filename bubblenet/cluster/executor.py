"""The `Executor` that runs jobs on a private or a shared Ray cluster.

torch, Ray Tune and Ray Train are imported only by the methods that need them, because
`map_unordered` needs none of them and they take seconds to load.
"""

from __future__ import annotations

import functools
import logging
import tempfile
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

import ray
from ray import cloudpickle

from bubblenet.cluster.actor_run import ActorRun
from bubblenet.cluster.batching import map_in_batches
from bubblenet.cluster.connection import attach_to_cluster, start_private_cluster
from bubblenet.cluster.local import (
    SerializationError,
    call_in_process,
    compute_local_scaling_config,
    warn_about_gpu_problem,
)
from bubblenet.cluster.logs import suppress_widget_messages
from bubblenet.cluster.node_check import NodeCheck, check_nodes, prepare_node_check
from bubblenet.cluster.nodes import (
    create_exclusion_selector,
    format_node_name,
    get_eligible_nodes,
)
from bubblenet.cluster.user_code import load_user_code, serialize_user_code
from bubblenet.cluster.worker import MapWorker, TrainingPayload, TrainingWorker
from bubblenet.cluster.worker_pool import WorkerPool, WorkerSpec
from bubblenet.hardware import (
    compute_cluster_scaling_config,
    compute_scaling_config,
    compute_stage_resources,
    count_usable_cpus,
    detect_hardware,
    get_usable_memory_bytes,
)

if TYPE_CHECKING:
    import torch

    from bubblenet.cluster.fork_server import ForkServer
    from bubblenet.config.schema import Config
    from bubblenet.hardware import Hardware, ScalingConfig, StageResources
    from bubblenet.search.schedulers.protocol import Job, Scheduler
    from bubblenet.storage.backend import Storage
    from bubblenet.train.job_result import JobResult
    from bubblenet.train.stage import WorkerFunction
    from bubblenet.train.workload import Workload

logger = logging.getLogger(__name__)

T = TypeVar("T")
ItemT = TypeVar("ItemT")

STAGE_FUNCTION = "bubblenet.train.stage:try_run_stage"
MEASUREMENT_TIMEOUT_S = 90
# The memory that Train's and Tune's processes use on the driver's node, for each worker.
DRIVER_BYTES_PER_WORKER = 2**29


class RayExecutor(ExitStack):
    """Starts Ray and the workers when they are first needed, and keeps them until `close`.

    `bubblenet.experiment.executor.Executor` documents the methods.

    Args:
        config: The resolved configuration.
        fork_server: The server from which a private cluster forks its processes, if any.
        warn: Shows a warning to the user.
    """

    scaling_config: ScalingConfig

    def __init__(
        self, config: Config, fork_server: ForkServer | None, warn: Callable[[str], None]
    ) -> None:
        super().__init__()
        self._config = config
        self._fork_server = fork_server
        self._warn = warn
        self._node_check: NodeCheck | None = None  # Set only on a shared cluster.
        self._excluded_nodes: dict[str, str] = {}  # The reason, by node ID.
        self._warm_pool: WorkerPool | None = None

    def connect(self, storage: Storage | None, cpu_bound: bool, *, uses_torch: bool = True) -> None:
        nodes = self.enter_context(attach_to_cluster(self._config.cluster.address))
        if nodes is None:
            self.scaling_config = compute_local_scaling_config(self._config, cpu_bound, uses_torch)
        else:
            self._node_check = self.enter_context(prepare_node_check(storage))
            self.scaling_config = self._plan_shared_cluster(self._node_check, nodes)
        warn_about_gpu_problem(self.scaling_config, self._warn)

    @property
    def can_share_gpus(self) -> bool:
        return (
            self._node_check is None
            and self.scaling_config.uses_cuda
            and not self._config.cluster.requested_gpus
        )

    def share_gpus(self, max_workers_per_gpu: int) -> None:
        self.scaling_config = compute_scaling_config(
            self._config.cluster, detect_hardware(), self._config.trials, False, max_workers_per_gpu
        )

    def measure_on_gpu(self, measure: Callable[[torch.device], T]) -> T | None:
        """Run `measure` in a separate process, which leaves no CUDA context behind."""
        self._start_ray()
        if not get_eligible_nodes(self.scaling_config).keys() - self._excluded_nodes.keys():
            return None
        task: Any = ray.remote(
            num_gpus=1,
            max_calls=1,
            max_retries=0,
            label_selector=create_exclusion_selector(self._excluded_nodes),
        )(_measure_in_task)
        result_ref: Any = task.remote(measure, serialize_user_code(self._config.custom_code_names))
        try:
            return ray.get(result_ref, timeout=MEASUREMENT_TIMEOUT_S)
        except ray.exceptions.RayError as error:
            logger.info("The GPU measurement failed: %s", error)
            ray.cancel(result_ref, force=True)
            return None

    def run_schedule(
        self,
        scheduler: Scheduler,
        on_result: Callable[[Job, JobResult], None],
        workload: Workload,
    ) -> None:
        """Drive `scheduler` through Ray Tune, and run its jobs on Ray Train workers."""
        with suppress_widget_messages():
            from bubblenet.cluster.file_sync import FileSync
            from bubblenet.cluster.train_run import TrainRun
            from bubblenet.cluster.tune_adapters import run_tuner

        self._start_ray()
        # Tune and Train require a storage directory, although nothing in it is read back.
        storage_path = self.enter_context(
            tempfile.TemporaryDirectory(prefix="bubblenet", ignore_cleanup_errors=True)
        )
        config = workload.config
        stage_resources = compute_stage_resources(
            config.cluster, self.scaling_config, len(config.stages.sizes)
        )
        payload = TrainingPayload(
            workload,
            file_sync=None if self._node_check is None else FileSync(workload),
            is_distributed=any(resources.world_size > 1 for resources in stage_resources),
            stage_function=STAGE_FUNCTION,
        )
        spec = WorkerSpec(
            TrainingWorker,
            payload,
            start_run=functools.partial(TrainRun, storage_path=storage_path),
            max_count=self._get_max_training_workers(stage_resources),
            stage_resources=stage_resources,
        )
        pool = self._create_pool(config, spec)
        self.enter_context(closing(pool))
        deadline = workload.deadline and workload.deadline + workload.grace_seconds
        run_tuner(
            scheduler, on_result, pool, self.scaling_config.worker_count, deadline, storage_path
        )
        if scheduler.running_jobs:  # Overdue jobs still occupy their workers.
            pool.close()
        else:
            self._warm_pool = pool
            self.callback(setattr, self, "_warm_pool", None)

    def call_workers(self, workload: Workload, functions: Sequence[WorkerFunction[T]]) -> list[T]:
        """Use the warm workers. A function that has no result from them runs in this process."""
        results = {} if self._warm_pool is None else self._warm_pool.run_functions(functions)
        return [
            results[index] if index in results else call_in_process(workload, [function])[0]
            for index, function in enumerate(functions)
        ]

    def map_unordered(
        self, function: Callable[[ItemT, Callable[[], float]], T], items: Sequence[ItemT]
    ) -> Generator[T]:
        """Run the calls on a pool of plain actors, and send `function` to each of them once."""
        try:
            pickled_function = cloudpickle.dumps(function)
        except Exception as error:
            raise SerializationError(str(error)) from None
        self._start_ray()
        max_count = min(self.scaling_config.worker_count, len(items))
        spec = WorkerSpec(MapWorker, pickled_function, ActorRun, max_count)
        with closing(self._create_pool(self._config, spec)) as pool:
            pool.start_workers(len(items))
            yield from map_in_batches(pool, items)

    def _start_ray(self) -> None:
        if not ray.is_initialized():
            self.enter_context(start_private_cluster(count_usable_cpus(), self._fork_server))

    def _create_pool(self, config: Config, spec: WorkerSpec) -> WorkerPool:
        return WorkerPool(
            config, self.scaling_config, spec, self._node_check, self._excluded_nodes, self._warn
        )

    def _get_max_training_workers(self, stage_resources: Sequence[StageResources]) -> int:
        if self._node_check is None:
            return self.scaling_config.worker_count
        # A shared cluster may grow, so the default limit is set by the driver's memory.
        return self._config.cluster.workers or max(
            get_usable_memory_bytes() // DRIVER_BYTES_PER_WORKER,
            *(resources.worker_count for resources in stage_resources),
        )

    def _plan_shared_cluster(self, node_check: NodeCheck, nodes: list[Hardware]) -> ScalingConfig:
        """Exclude nodes whose GPUs are unusable, or fall back to CPUs if that is all of them."""
        settings = self._config.cluster
        trials = self._config.trials
        scaling_config = compute_cluster_scaling_config(settings, nodes, trials)
        eligible_nodes = get_eligible_nodes(scaling_config)
        gpu_problems = check_nodes(node_check, scaling_config)
        # List the nodes again: one that left during the check has no usable GPU either.
        if gpu_problems and get_eligible_nodes(scaling_config).keys() <= gpu_problems.keys():
            if not settings.requested_gpus:  # Explicitly requested GPUs still constrain placement.
                cpu_nodes = [replace(node, gpus=0) for node in nodes]
                scaling_config = compute_cluster_scaling_config(settings, cpu_nodes, trials)
                check_nodes(node_check, scaling_config)
            return replace(scaling_config, gpu_problem=next(iter(gpu_problems.values())))
        for node_id, problem in gpu_problems.items():
            message = f"Node {format_node_name(eligible_nodes[node_id])} is excluded. {problem}"
            self._excluded_nodes[node_id] = message
            self._warn(message)
        return scaling_config


def _measure_in_task(measure: Callable[[torch.device], T], user_code: bytes) -> T:
    import torch

    load_user_code(user_code)
    return measure(torch.device("cuda", 0))
