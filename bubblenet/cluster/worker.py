"""The workers' job loops. Train's controller imports this module too, so torch loads lazily."""

from __future__ import annotations

import functools
import gc
import pickle
import time
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

import ray
from threadpoolctl import threadpool_limits

from bubblenet.cluster.job_queue import Assignment, FunctionCall, WorkerInfo
from bubblenet.cluster.node_check import NodeCheck, find_gpu_problem
from bubblenet.cluster.nodes import get_current_node_id
from bubblenet.cluster.thread_budget import ThreadBudget
from bubblenet.cluster.user_code import load_user_code
from bubblenet.errors import RunError
from bubblenet.train.job_result import JobResult

if TYPE_CHECKING:
    from bubblenet.cluster.file_sync import FileSync
    from bubblenet.train.workload import Workload

HEARTBEAT_INTERVAL_S = 1.0


@dataclass(frozen=True)
class WorkerConfig:
    """The arguments that all workers of a pool share."""

    worker_class: type[Worker]
    job_queue: Any  # A handle to the `JobQueue` actor.
    payload: ray.ObjectRef  # What `worker_class` needs for its jobs.
    user_code: ray.ObjectRef  # From `serialize_user_code`.
    node_check: NodeCheck | None  # Set only on a shared cluster.
    thread_count: int
    uses_cuda: bool


@dataclass(frozen=True)
class TrainingPayload:
    """The payload of a `TrainingWorker`."""

    workload: Workload
    file_sync: FileSync | None  # Set only on a shared cluster.
    is_distributed: bool  # Whether any stage has more than one rank.
    stage_function: str  # The function that runs a stage, as `module:name`.


def run_worker(name: str, config: WorkerConfig) -> None:
    """Run jobs from the queue until the worker is removed from it or killed."""
    gc.disable()  # Garbage collection would take a fifth of the import time.
    try:
        worker = config.worker_class(name, config)
    finally:
        gc.freeze()
        gc.enable()
    worker.run_jobs()


class Worker(ABC):
    """Checks its node, then acquires jobs from the queue and reports their results."""

    def __init__(self, name: str, config: WorkerConfig) -> None:
        self._name = name
        self._job_queue = config.job_queue
        self._next_heartbeat_time = 0.0
        self._rendezvous_address: tuple[str, int] | None = None
        # The driver has not checked a node that joined after it connected.
        if config.uses_cuda and (problem := find_gpu_problem()):
            raise RunError(problem)
        if config.node_check is not None:
            config.node_check.verify_current_node()

    def run_jobs(self) -> None:
        info = WorkerInfo(
            node_id=get_current_node_id(),
            device_id=str(ray.get_gpu_ids() or self._name),
            rendezvous_address=self._rendezvous_address,
            stderr_path=ray._private.worker.global_worker.get_err_file_path(),
        )
        while assignment := ray.get(self._job_queue.acquire_job.remote(self._name, info)):
            # From this heartbeat on, the queue attributes a crash to the job.
            ray.get(self._job_queue.send_heartbeat.remote(self._name))
            # Report before leaving the process group, so that the queue receives the cause of a
            # failure before the other ranks' connection errors.
            with ExitStack() as job_stack:
                result = self._run_job(assignment, job_stack)
                ray.get(self._job_queue.report_result.remote(self._name, result))
            if result.error_source == "system" and assignment.world_size > 1:
                # `init_process_group` cannot be retried in this process, so exit and let the pool
                # replace the worker.
                raise RunError(result.error)

    @abstractmethod
    def _run_job(self, assignment: Assignment, job_stack: ExitStack) -> JobResult:
        """Run one job. Contexts on `job_stack` exit after the result has been reported."""

    def _send_heartbeat_if_due(self) -> ray.ObjectRef | None:
        """Return a reference to the queue's thread multiplier, or None if nothing was sent."""
        if time.monotonic() <= self._next_heartbeat_time:
            return None
        self._next_heartbeat_time = time.monotonic() + HEARTBEAT_INTERVAL_S
        return self._job_queue.send_heartbeat.remote(self._name)


class MapWorker(Worker):
    """Applies one function to the items in each `FunctionCall`. Its payload is that function."""

    def __init__(self, name: str, config: WorkerConfig) -> None:
        super().__init__(name, config)
        self._pickled_function: bytes = ray.get(config.payload)
        load_user_code(ray.get(config.user_code))
        if config.thread_count > 1:  # The fork server loads BLAS with a single thread.
            threadpool_limits(config.thread_count)

    @functools.cached_property
    def _function(self) -> Callable[..., Any]:
        """Unpickled by the first call, so that a failed import is reported as that call's error."""
        return pickle.loads(self._pickled_function)

    def _run_job(self, assignment: Assignment, job_stack: ExitStack) -> JobResult:
        call = assignment.job
        assert isinstance(call, FunctionCall)
        items = pickle.loads(call.payload)
        return _capture_result(
            lambda: [self._function(item, self._send_heartbeat) for item in items]
        )

    def _send_heartbeat(self) -> float:
        """Return 0 extra CPUs: a call's result must not depend on how many workers are idle."""
        self._send_heartbeat_if_due()
        return 0.0


class TrainingWorker(Worker):
    """Runs stages, and the `WorkerFunction` in each `FunctionCall`."""

    def __init__(self, name: str, config: WorkerConfig) -> None:
        import torch

        from bubblenet.cluster.rendezvous import RendezvousServer

        super().__init__(name, config)
        self._thread_count = config.thread_count
        self._thread_budget = ThreadBudget(config.thread_count)
        self._device = torch.device("cpu")
        if config.uses_cuda:
            self._device = torch.device("cuda", 0)  # Ray hides the other GPUs.
            torch.cuda.set_device(self._device)
        torch.set_num_threads(config.thread_count)
        payload: TrainingPayload = ray.get(config.payload)
        self._workload = payload.workload
        if payload.file_sync is not None:
            self._workload = payload.file_sync.download_files(self._workload, self._send_heartbeat)
        load_user_code(ray.get(config.user_code))
        self._stage_function = resolve_name(payload.stage_function)
        resolve_name(self._workload.runner)  # Keep its slow imports out of the first stage's time.
        if payload.is_distributed:
            self._rendezvous_server = RendezvousServer(ray.util.get_node_ip_address())
            self._rendezvous_address = self._rendezvous_server.address

    def _run_job(self, assignment: Assignment, job_stack: ExitStack) -> JobResult:
        self._thread_budget.reset()
        job = assignment.job
        if isinstance(job, FunctionCall):
            arguments = (self._workload, self._device, self._send_heartbeat)
            return _capture_result(lambda: pickle.loads(job.payload)(*arguments))
        return self._run_stage(assignment, job_stack)

    def _run_stage(self, assignment: Assignment, job_stack: ExitStack) -> JobResult:
        import torch

        from bubblenet.cluster.rendezvous import join_process_group
        from bubblenet.train.distributed import DistributedContext

        workload = self._workload
        context = DistributedContext(assignment.rank, assignment.world_size)
        if workload.deadline is not None:
            clock_offset = time.time() - assignment.driver_time
            workload = replace(workload, deadline=workload.deadline + clock_offset)
        process_group = join_process_group(
            assignment.rendezvous_address,
            assignment.attempt_id,
            context,
            self._device,
            60 * workload.config.cluster.stall_minutes,
        )
        try:
            job_stack.enter_context(process_group)
        except RuntimeError as error:
            cause = str(error).splitlines()[0]
            return JobResult(
                0,
                0,
                error=f"The workers of a stage cannot connect to each other: {cause}",
                error_traceback=traceback.format_exc(),
                error_source="system",
            )
        result = self._stage_function(
            workload, assignment.job, self._device, self._send_heartbeat, context
        )
        if result.error is not None and self._device.type == "cuda" and context.world_size == 1:
            # This raises after a sticky CUDA error, which would fail every later stage.
            torch.cuda.synchronize()
        return result

    def _send_heartbeat(self) -> float:
        """Adjust the thread count, and return the ratio of extra threads to reserved threads."""
        import torch

        multiplier_ref = self._send_heartbeat_if_due()
        if multiplier_ref is not None and self._device.type == "cpu":
            thread_count = self._thread_budget.update_thread_count(ray.get(multiplier_ref))
            if thread_count != torch.get_num_threads():
                torch.set_num_threads(thread_count)
        return torch.get_num_threads() / self._thread_count - 1


def _capture_result(function: Callable[[], Any]) -> JobResult:
    """Call `function`, and return its value or its exception as a `JobResult`."""
    try:
        return JobResult(0, 0, return_value=function())
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        return JobResult(0, 0, error=cause, error_traceback=traceback.format_exc())
