"""The Ray actor that leases jobs to workers. It imports no torch."""

import asyncio
import bisect
import itertools
import time
from collections import Counter, defaultdict, deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

from bubblenet.hardware import StageResources
from bubblenet.search.schedulers.protocol import Job
from bubblenet.train.job_result import JobResult

JobKey = tuple[int, int]  # (trial, stage)
DeviceKey = tuple[str, str]  # (node_id, device_id)

CALL_STAGE = -1

MIN_IDLE_TIME_S = 1.0  # A shorter wait is only the gap between two jobs.
IDLE_TIMEOUT_S = 60.0  # A worker that has been idle this long may be retired.
POLL_TIMEOUT_S = 1.0
STARTUP_TIMEOUT_S = 600.0
EXIT_TIMEOUT_S = 30.0  # To leave a job that has ended, or in which another rank has failed.
# After this long without a worker joining or failing, cap world_size at the number of devices.
MEMBERSHIP_TIMEOUT_S = 60.0

# Fail a job after this many worker crashes. Crashes caused by node loss do not count.
MAX_JOB_ATTEMPTS = 3


@dataclass(frozen=True)
class WorkerInfo:
    """The location of a worker that is ready for jobs."""

    node_id: str
    device_id: str  # Equal for all workers on one GPU.
    rendezvous_address: tuple[str, int] | None = None  # Used when this worker has rank 0.
    stderr_path: str = ""


@dataclass(frozen=True, kw_only=True)
class FunctionCall(Job):
    """A single-worker job outside the schedule. `trial` is its ID, and `stage` is CALL_STAGE."""

    payload: bytes  # Pickled, because unpickling it in the queue could import torch.


@dataclass(frozen=True)
class Assignment:
    """One worker's role in one attempt at a job."""

    job: Job
    attempt_id: int  # Unique within the queue.
    rank: int
    world_size: int
    rendezvous_address: tuple[str, int] | None
    driver_time: float  # `time.time()` on the driver's node, which a worker's clock may not match.


@dataclass(frozen=True)
class PoolStatus:
    """The workers' states, by worker name."""

    ready_workers: dict[str, WorkerInfo]
    stall_seconds: dict[str, float]  # The time since the last heartbeat of each stalled worker.
    retired_workers: list[str]


@dataclass
class _Lease:
    job: Job
    start_time: float
    leader: str  # The worker with rank 0.
    pending_workers: set[str]  # Ranks that have neither reported nor failed.
    # Ranks that sent a heartbeat. The others may have died before they were assigned the job.
    started_workers: set[str] = field(default_factory=set)
    result: JobResult | None = None
    failure_time: float | None = None  # When the first rank reported an error or died.
    crash_result: JobResult | None = None  # Recorded if the job has no attempts left.


@dataclass
class _WorkerState:
    name: str
    last_heartbeat: float = field(default_factory=time.monotonic)
    info: WorkerInfo | None = None  # None while the worker starts.
    next_assignment: asyncio.Future[Assignment | None] | None = None  # Set while it waits.
    lease: _Lease | None = None

    @property
    def is_free(self) -> bool:
        return self.next_assignment is not None and self.lease is None


class JobQueue:
    """Leases each job to as many workers as its stage needs, and requeues it if one fails.

    Args:
        stage_resources: The resources that a job needs, by stage.
        stall_timeout_s: A worker that sends no heartbeat for this long during a job is stalled.
    """

    def __init__(self, stage_resources: Sequence[StageResources], stall_timeout_s: float) -> None:
        self._stage_resources = stage_resources
        self._stall_timeout_s = stall_timeout_s
        self._queued_jobs: deque[Job] = deque()
        self._results: dict[JobKey, asyncio.Future[JobResult]] = {}
        self._crash_nodes: dict[JobKey, list[str]] = defaultdict(list)  # A node ID for each crash.
        self._workers: dict[str, _WorkerState] = {}
        self._attempt_ids = itertools.count()
        self._last_membership_change = time.monotonic()

    async def run_job(self, job: Job) -> JobResult:
        """Queue `job` and return its result. A repeated call does not run the job again."""
        key = (job.trial, job.stage)
        if key not in self._results:
            self._results[key] = asyncio.get_running_loop().create_future()
            if isinstance(job, FunctionCall):  # Ray may deliver a burst of calls out of order.
                bisect.insort(self._queued_jobs, job, key=lambda queued_job: queued_job.trial)
            else:
                self._queued_jobs.append(job)
            self._dispatch_jobs()
        return await self._results[key]

    async def wait_for_result(self, running_count: int) -> None:
        """If all `running_count` jobs are queued, block until one finishes or a timeout elapses."""
        if 0 < running_count == len(self._results):
            await asyncio.wait(
                self._results.values(), timeout=POLL_TIMEOUT_S, return_when=asyncio.FIRST_COMPLETED
            )

    async def discard_result(self, trial: int, stage: int) -> None:
        """Release the state of a job whose result the driver has recorded."""
        self._results.pop((trial, stage), None)
        self._crash_nodes.pop((trial, stage), None)

    async def register_worker(self, name: str) -> None:
        """Record that a worker is starting."""
        self._workers[name] = _WorkerState(name)

    async def acquire_job(self, name: str, info: WorkerInfo) -> Assignment | None:
        """Wait for the worker's next assignment. Returns None if the worker has been removed."""
        worker = self._workers.get(name)
        if worker is None:
            return None
        worker.last_heartbeat = time.monotonic()
        if worker.info is None:
            worker.info = info
            self._last_membership_change = worker.last_heartbeat
        assignment = asyncio.get_running_loop().create_future()
        worker.next_assignment = assignment
        self._dispatch_jobs()
        return await assignment

    async def send_heartbeat(self, name: str) -> float:
        """Record a heartbeat.

        Returns:
            The thread multiplier: 1 + idle workers / busy workers on the worker's node.
        """
        worker = self._workers.get(name)
        if worker is None:
            return 1
        now = time.monotonic()
        worker.last_heartbeat = now
        if worker.lease is not None:
            worker.lease.started_workers.add(name)
        node_id = worker.info.node_id if worker.info else None
        node_workers = [
            other
            for other in self._workers.values()
            if other.info and other.info.node_id == node_id
        ]
        idle_count = sum(
            other.is_free and other.last_heartbeat < now - MIN_IDLE_TIME_S for other in node_workers
        )
        return 1 + idle_count / max(len(node_workers) - idle_count, 1)

    async def report_result(self, name: str, result: JobResult) -> None:
        """Record the result of one rank. The job ends when all ranks have reported or failed."""
        worker = self._workers.get(name)
        if worker is None or worker.lease is None:
            return
        worker.last_heartbeat = time.monotonic()
        lease = worker.lease
        # Keep the first error, since it causes the errors of the other ranks.
        if lease.result is None and (name == lease.leader or result.error is not None):
            lease.result = result
        self._finish_rank(name, lease, has_failed=result.error is not None)

    async def handle_worker_failure(
        self, name: str, cause: str, dead_nodes: Collection[str] = ()
    ) -> Job | None:
        """Remove a worker that died or was killed, and return the job that it was running."""
        worker = self._remove_worker(name)
        self._last_membership_change = time.monotonic()
        if worker is None or worker.info is None or worker.lease is None:
            return None
        lease = worker.lease
        if name not in lease.pending_workers:
            return None
        is_blocked_by_peer = lease.failure_time is not None and self._get_stall_seconds(worker) > 0
        if lease.crash_result is None and not is_blocked_by_peer:
            crash_nodes = self._crash_nodes[lease.job.trial, lease.job.stage]
            if name in lease.started_workers:
                crash_nodes.append(worker.info.node_id)
            # Filter earlier crashes too: Ray may report a dead node later than its dead workers.
            crash_nodes[:] = [node_id for node_id in crash_nodes if node_id not in dead_nodes]
            error = f"its worker failed {MAX_JOB_ATTEMPTS} times: {cause}"
            lease.crash_result = JobResult(0, 0, error=error)
        self._finish_rank(name, lease, has_failed=True)
        return lease.job

    async def get_pool_status(self, surplus_count: int = 0) -> PoolStatus:
        """Return the workers' states, after retiring up to `surplus_count` idle workers."""
        self._dispatch_jobs()
        workers = list(self._workers.values())
        idle_cutoff = time.monotonic() - IDLE_TIMEOUT_S
        idle_workers = [
            worker.name
            for worker in workers
            if worker.is_free and worker.last_heartbeat < idle_cutoff and not self._queued_jobs
        ]
        retired_workers = idle_workers[:surplus_count]
        for name in retired_workers:
            self._remove_worker(name)
        stall_seconds = {worker.name: self._get_stall_seconds(worker) for worker in workers}
        return PoolStatus(
            ready_workers={worker.name: worker.info for worker in workers if worker.info},
            stall_seconds={name: seconds for name, seconds in stall_seconds.items() if seconds},
            retired_workers=retired_workers,
        )

    def _remove_worker(self, name: str) -> _WorkerState | None:
        worker = self._workers.pop(name, None)
        if worker is not None and worker.next_assignment is not None:
            worker.next_assignment.set_result(None)
        return worker

    def _get_stall_seconds(self, worker: _WorkerState) -> float:
        """Return the time since the last heartbeat if the worker is stalled, and otherwise 0."""
        if worker.next_assignment is not None:
            return 0
        lease = worker.lease
        timer_start = worker.last_heartbeat
        timeout = self._stall_timeout_s
        if worker.info is None:
            timeout = max(timeout, STARTUP_TIMEOUT_S)
        elif lease is None or worker.name not in lease.pending_workers:
            timeout = EXIT_TIMEOUT_S
        elif lease.failure_time is not None:
            timer_start = max(timer_start, lease.failure_time)
            timeout = EXIT_TIMEOUT_S
        now = time.monotonic()
        return now - worker.last_heartbeat if now - timer_start > timeout else 0

    def _finish_rank(self, name: str, lease: _Lease, has_failed: bool) -> None:
        """Remove one rank from `lease`. After the last rank, finish or requeue the job."""
        lease.pending_workers.discard(name)
        if has_failed and lease.failure_time is None:
            lease.failure_time = time.monotonic()
        if lease.pending_workers:
            return
        for worker in self._workers.values():
            if worker.lease is lease:
                worker.lease = None
        result = lease.result
        key = (lease.job.trial, lease.job.stage)
        if lease.crash_result is not None and (result is None or result.error is not None):
            has_attempts_left = len(self._crash_nodes[key]) < MAX_JOB_ATTEMPTS
            result = None if has_attempts_left else lease.crash_result
        if result is None:
            self._queued_jobs.appendleft(lease.job)
        else:
            self._results[key].set_result(
                replace(result, start_time=lease.start_time, end_time=time.time())
            )
        self._dispatch_jobs()

    def _dispatch_jobs(self) -> None:
        """Lease jobs in FIFO order, so that small jobs cannot starve a large one."""
        while self._queued_jobs:
            workers_by_device = self._select_workers(self._get_resources(self._queued_jobs[0]))
            if not workers_by_device:
                return
            self._lease_job(self._queued_jobs.popleft(), workers_by_device)

    def _lease_job(self, job: Job, workers_by_device: list[list[_WorkerState]]) -> None:
        """Run `job` on the first worker of each device, and reserve the others until it ends."""
        ranks = [workers[0] for workers in workers_by_device]
        leader = ranks[0]
        lease = _Lease(job, time.time(), leader.name, {worker.name for worker in ranks})
        for worker in itertools.chain(*workers_by_device):
            worker.lease = lease
        attempt_id = next(self._attempt_ids)
        address = leader.info.rendezvous_address if leader.info else None
        for rank, worker in enumerate(ranks):
            assert worker.next_assignment is not None
            worker.next_assignment.set_result(
                Assignment(job, attempt_id, rank, len(ranks), address, time.time())
            )
            worker.next_assignment = None
            worker.last_heartbeat = time.monotonic()

    def _get_resources(self, job: Job) -> StageResources:
        if isinstance(job, FunctionCall):
            return StageResources()
        return self._stage_resources[job.stage]

    def _select_workers(self, resources: StageResources) -> list[list[_WorkerState]]:
        """Return free workers grouped by device, or an empty list if too few devices are free."""
        device_workers: dict[DeviceKey, list[_WorkerState]] = defaultdict(list)
        for worker in self._workers.values():
            if worker.info is not None:
                device_workers[worker.info.node_id, worker.info.device_id].append(worker)
        free_workers = {
            device: [worker for worker in workers if worker.is_free]
            for device, workers in device_workers.items()
        }
        free_devices = [
            device
            for device, workers in device_workers.items()
            if len(free_workers[device]) >= min(resources.workers_per_gpu, len(workers))
        ]
        world_size = resources.world_size
        if time.monotonic() - self._last_membership_change > MEMBERSHIP_TIMEOUT_S:
            world_size = min(world_size, len(device_workers))
        if len(free_devices) < world_size:
            return []
        free_device_counts = Counter(node_id for node_id, _ in free_devices)

        def get_sort_key(device: DeviceKey) -> tuple[int, int, str]:
            """Prefer the least busy devices, and fill one node before using the next."""
            node_id, _ = device
            busy_count = len(device_workers[device]) - len(free_workers[device])
            return busy_count, -free_device_counts[node_id], node_id

        selected_devices = sorted(free_devices, key=get_sort_key)[:world_size]
        return [free_workers[device][: resources.workers_per_gpu] for device in selected_devices]
