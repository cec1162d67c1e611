"""An elastic pool of warm workers, each of which runs many jobs in its own placement group."""

import itertools
import logging
import os
import pickle
import secrets
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import ray
from ray.util.placement_group import PlacementGroup

from bubblenet.cluster.failures import describe_worker_failure
from bubblenet.cluster.fork_server import MALLOC_ENVIRONMENT
from bubblenet.cluster.job_queue import CALL_STAGE, FunctionCall, JobQueue, WorkerInfo
from bubblenet.cluster.node_check import NodeCheck
from bubblenet.cluster.nodes import (
    create_exclusion_selector,
    create_node_selector,
    format_node_name,
    get_eligible_nodes,
    get_live_nodes,
)
from bubblenet.cluster.user_code import serialize_user_code
from bubblenet.cluster.worker import Worker, WorkerConfig
from bubblenet.config.schema import Config
from bubblenet.errors import RunError
from bubblenet.hardware import ScalingConfig, StageResources
from bubblenet.train.job_result import JobResult

logger = logging.getLogger(__name__)
logger.addHandler(logging.NullHandler())

MAX_START_FAILURES = 4  # Consecutive failures on one node, which is then excluded.
MAX_PENDING_PLACEMENT_GROUPS = 64  # An autoscaler treats pending placement groups as demand.
RECONCILE_INTERVAL_S = 1.0
NO_WORKER_WARNING_DELAY_S = 30.0
QUEUE_FAILURE_MESSAGE = "The job queue's actor has died. Rerun the command to resume."


class WorkerRun(Protocol):
    """The driver's handle to the process that runs one worker."""

    completion_ref: Any  # A Ray object reference that becomes ready when the worker exits.

    def get_error(self) -> BaseException | None:
        """Return the error that ended the worker. `completion_ref` must be ready."""

    def stop(self) -> None:
        """Kill the worker, even while it starts or hangs, and release its placement group."""


@dataclass(frozen=True)
class WorkerSpec:
    """The kind of worker that a pool runs."""

    worker_class: type[Worker]
    payload: Any  # Sent to each worker once.
    # Takes the worker's name, its config, its placement group and its environment variables.
    start_run: Callable[[str, WorkerConfig, PlacementGroup, dict[str, str]], WorkerRun]
    max_count: int
    stage_resources: Sequence[StageResources] = ()


@dataclass
class _WorkerHandle:
    run: WorkerRun
    node_id: str
    info: WorkerInfo | None = None  # Set once the worker is ready for jobs.


class WorkerPool:
    """Starts workers where resources are free, and replaces those that die or stall.

    Args:
        config: Supplies the stall timeout and the names of the user's custom code.
        scaling_config: The resources of each worker.
        spec: The kind of worker to start, and the maximum number.
        node_check: What each worker verifies on a shared cluster. None on a private cluster.
        excluded_nodes: Nodes that must not host workers: the reason, by node ID.
        warn: Shows a warning to the user.
    """

    def __init__(
        self,
        config: Config,
        scaling_config: ScalingConfig,
        spec: WorkerSpec,
        node_check: NodeCheck | None,
        excluded_nodes: Mapping[str, str],
        warn: Callable[[str], None],
    ) -> None:
        self._scaling_config = scaling_config
        self._spec = spec
        self._is_shared = node_check is not None
        self._excluded_nodes = dict(excluded_nodes)
        self._warn = warn
        thread_count = scaling_config.cpus_per_worker
        self._environment = {**MALLOC_ENVIRONMENT, "OMP_NUM_THREADS": str(thread_count)}
        if not self._is_shared:  # A private cluster's home directory lacks the user's ~/.aws.
            self._environment |= {
                name: os.environ[name] for name in ("HOME", "USERPROFILE") if name in os.environ
            }
        self._workers: dict[str, _WorkerHandle] = {}
        self._pending_groups: list[PlacementGroup] = []
        self._used_nodes: set[str] = set()  # Nodes on which a worker has started successfully.
        self._start_failure_counts: Counter[str] = Counter()
        self._call_ids = itertools.count()
        self._pending_calls: dict[Any, int] = {}  # Call IDs, by result reference.
        self._shown_warnings: set[str] = set()
        self._next_reconcile_time = 0.0
        self._last_nonempty_time = time.monotonic()
        payload = ray.put(spec.payload)
        user_code = ray.put(serialize_user_code(config.custom_code_names))
        self.job_queue: Any = (
            ray.remote(JobQueue)
            .options(num_cpus=0, max_concurrency=100_000, label_selector=create_node_selector())
            .remote(spec.stage_resources, 60 * config.cluster.stall_minutes)
        )
        self._worker_config = WorkerConfig(
            worker_class=spec.worker_class,
            job_queue=self.job_queue,
            payload=payload,
            user_code=user_code,
            node_check=node_check,
            thread_count=thread_count,
            uses_cuda=scaling_config.uses_cuda,
        )

    def __len__(self) -> int:
        """Return the number of workers that have resources, including those still starting."""
        return len(self._workers)

    def start_workers(self, worker_demand: float) -> None:
        """Request up to `worker_demand` workers, and start those whose resources are free now."""
        self._request_placement_groups(min(self._spec.max_count, worker_demand))
        for placement_group in self._pending_groups[: self._scaling_config.worker_count]:
            if not placement_group.wait(RECONCILE_INTERVAL_S):
                break
        self._start_placed_workers()

    def reconcile_workers(self, estimate_demand: Callable[[], float]) -> None:
        """Replace failed or stalled workers, and scale the pool to `estimate_demand()` workers.

        Calls within `RECONCILE_INTERVAL_S` of the previous one do nothing.

        Raises:
            RunError: If the job queue has died, or every usable node has been excluded.
        """
        if time.monotonic() < self._next_reconcile_time:
            return
        self._next_reconcile_time = time.monotonic() + RECONCILE_INTERVAL_S
        # A private cluster keeps idle workers: busy workers use their cores, and no other job can.
        target_count: float = self._spec.max_count
        if self._is_shared:
            target_count = min(target_count, estimate_demand())
        try:
            self._check_worker_health(surplus_count=int(max(len(self) - target_count, 0)))
        except ray.exceptions.RayActorError:
            raise RunError(QUEUE_FAILURE_MESSAGE) from None
        self._request_placement_groups(target_count)
        self._start_placed_workers()
        if self._workers:
            self._last_nonempty_time = time.monotonic()
        elif self._has_excluded_all_nodes():
            last_reason = list(self._excluded_nodes.values())[-1]
            raise RunError(f"{last_reason} Rerun the command to resume.")
        elif time.monotonic() > self._last_nonempty_time + NO_WORKER_WARNING_DELAY_S:
            self._warn_once(
                f"Waiting for a node with {self._scaling_config.cpus_per_worker} CPUs and "
                f"{self._scaling_config.gpus_per_worker:g} GPUs free."
            )

    def submit_call(self, payload: bytes) -> int:
        """Queue a `FunctionCall`, and return its ID."""
        call_id = next(self._call_ids)
        call = FunctionCall(call_id, CALL_STAGE, {}, payload=payload)
        self._pending_calls[self.job_queue.run_job.remote(call)] = call_id
        return call_id

    def collect_call_results(self) -> list[tuple[int, JobResult]]:
        """Wait up to `RECONCILE_INTERVAL_S` for a call to finish, and return IDs with results."""
        finished_refs, _ = ray.wait(list(self._pending_calls), timeout=RECONCILE_INTERVAL_S)
        try:
            results = ray.get(finished_refs)
        except ray.exceptions.RayActorError:
            raise RunError(QUEUE_FAILURE_MESSAGE) from None
        call_ids = [self._pending_calls.pop(result_ref) for result_ref in finished_refs]
        for call_id in call_ids:
            self.job_queue.discard_result.remote(call_id, CALL_STAGE)
        return list(zip(call_ids, results, strict=True))

    def run_functions(self, functions: Sequence[Callable[..., Any]]) -> dict[int, Any]:
        """Run each `WorkerFunction` on a worker, and return the results by index.

        A function has no result if it fails, or if no worker remains to run it.
        """
        pending_indices = {
            self.submit_call(pickle.dumps(function)): index
            for index, function in enumerate(functions)
        }
        return_values = {}
        try:
            while pending_indices and self._workers:
                for call_id, result in self.collect_call_results():
                    index = pending_indices.pop(call_id)
                    if result.error is None:
                        return_values[index] = result.return_value
                    else:
                        details = result.error_traceback or result.error
                        logger.warning("Function %d failed on a worker: %s", index, details)
                self.reconcile_workers(lambda: len(pending_indices))
        except (RunError, ray.exceptions.RayError) as error:
            logger.warning("The pool failed with %d pending calls: %s", len(pending_indices), error)
        self._pending_calls.clear()  # The caller runs the unfinished functions itself.
        return return_values

    def close(self) -> None:
        """Kill the workers and the job queue, and release all placement groups."""
        self._request_placement_groups(0)
        for worker in self._workers.values():
            worker.run.stop()
        ray.kill(self.job_queue)

    def _has_excluded_all_nodes(self) -> bool:
        if not self._excluded_nodes:
            return False
        usable_nodes = {*get_eligible_nodes(self._scaling_config), *self._used_nodes}
        return usable_nodes <= self._excluded_nodes.keys()

    def _check_worker_health(self, surplus_count: int) -> None:
        status = ray.get(self.job_queue.get_pool_status.remote(surplus_count))
        for name, info in status.ready_workers.items():
            worker = self._workers[name]
            if worker.info is None:
                worker.info = info
                worker.node_id = info.node_id
                self._start_failure_counts[info.node_id] = 0
                self._used_nodes.add(info.node_id)
        for name in status.retired_workers:
            self._workers.pop(name).run.stop()
        for name, seconds in status.stall_seconds.items():
            cause = f"it sent no heartbeat for {seconds:.0f} s (see cluster.stall_minutes)"
            self._handle_worker_failure(name, cause)
        names = {worker.run.completion_ref: name for name, worker in self._workers.items()}
        completed_refs, _ = ray.wait(list(names), num_returns=len(names) or 1, timeout=0)
        for completion_ref in completed_refs:
            name = names[completion_ref]
            worker = self._workers[name]
            error = worker.run.get_error()
            logger.warning("%s exited", name, exc_info=error)
            cause = describe_worker_failure(error, worker.info, worker.node_id in get_live_nodes())
            self._handle_worker_failure(name, cause)

    def _handle_worker_failure(self, name: str, cause: str) -> None:
        worker = self._workers.pop(name)
        nodes = {node["NodeID"]: node for node in ray.nodes()}
        dead_nodes = {node_id for node_id, node in nodes.items() if not node["Alive"]}
        job = ray.get(self.job_queue.handle_worker_failure.remote(name, cause, dead_nodes))
        worker.run.stop()
        node_clause = ""
        if self._is_shared and worker.node_id in nodes:
            node_clause = f" on {format_node_name(nodes[worker.node_id])}"
        if worker.info is not None or worker.node_id in dead_nodes:
            trial_clause = ""
            if job is not None and not isinstance(job, FunctionCall):
                trial_clause = f" during trial {job.trial}"
            self._warn(f"A worker{node_clause} failed{trial_clause}: {cause}.")
            return
        self._warn_once(f"A worker{node_clause} could not start: {cause}.")
        self._start_failure_counts[worker.node_id] += 1
        if self._start_failure_counts[worker.node_id] == MAX_START_FAILURES:
            self._excluded_nodes[worker.node_id] = (
                f"Workers failed to start {MAX_START_FAILURES} times{node_clause}: {cause}."
            )
            self._request_placement_groups(0)  # Pending groups could be placed on that node.

    def _request_placement_groups(self, target_worker_count: float) -> None:
        """Add or cancel pending placement groups, so that the pool can reach the target."""
        pending_count = min(max(target_worker_count - len(self), 0), MAX_PENDING_PLACEMENT_GROUPS)
        while len(self._pending_groups) > pending_count:
            ray.util.remove_placement_group(self._pending_groups.pop())
        bundle: dict[str, float] = {"CPU": self._scaling_config.cpus_per_worker}
        if self._scaling_config.gpus_per_worker:
            bundle["GPU"] = self._scaling_config.gpus_per_worker
        selectors = None
        if self._excluded_nodes:
            selectors = [create_exclusion_selector(self._excluded_nodes)]
        while len(self._pending_groups) < pending_count:
            self._pending_groups.append(
                ray.util.placement_group([bundle], bundle_label_selector=selectors)
            )

    def _start_placed_workers(self) -> None:
        """Start a worker in each pending placement group that Ray has now created."""
        for placement_group in list(self._pending_groups):
            table = ray.util.placement_group_table(placement_group)
            if table["state"] != "CREATED":
                continue
            name = f"worker-{secrets.token_hex(4)}"
            self.job_queue.register_worker.remote(name)
            run = self._spec.start_run(
                name, self._worker_config, placement_group, self._environment
            )
            self._workers[name] = _WorkerHandle(run, table["bundles_to_node_id"][0])
            self._pending_groups.remove(placement_group)

    def _warn_once(self, message: str) -> None:
        if message not in self._shown_warnings:
            self._shown_warnings.add(message)
            self._warn(message)
