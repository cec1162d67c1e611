"""Detect hardware resources, and divide those of a machine or a cluster among workers."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import joblib
import psutil

from bubblenet.config.sections.search import Cluster
from bubblenet.errors import InputError
from bubblenet.gpus import detect_gpus

MAX_CPU_WORKERS = 8
MAX_WORKERS_PER_GPU = 8
CPUS_PER_GPU_WORKER = 2
WORKER_MEMORY_BYTES = 3 * 2**30
MIN_SHARED_GPU_BYTES = 20 * 2**30  # Without a measurement, a GPU this large runs two workers.
EXTRACTOR_GPU_BYTES = 3 * 2**30  # GPU memory for a worker that only runs a frozen network.
MAX_EXTRA_CPU_RATIO = 1  # The speed-up has been measured only up to twice a worker's CPUs.
EXTRA_CPU_EFFICIENCY = 0.8
CGROUP_MEMORY_LIMIT_PATH = Path("/sys/fs/cgroup/memory.max")


@dataclass(frozen=True)
class Hardware:
    """The resources of one node."""

    cpus: int
    gpus: int
    memory_bytes: int  # 0 if unknown, as for a node that the autoscaler has not started.
    gpu_memory_bytes: int = 0  # The memory of the smallest GPU, or 0 if unknown.
    gpu_problem: str | None = None  # Why installed GPUs are excluded from `gpus`.


@dataclass(frozen=True)
class ScalingConfig:
    """The number of workers and the resources of each. A worker has at most one GPU."""

    worker_count: int
    cpus_per_worker: int
    gpus_per_worker: float
    gpu_problem: str | None = None  # Why the workers train on CPUs although there are GPUs.

    @property
    def uses_cuda(self) -> bool:
        return self.gpus_per_worker > 0 and self.gpu_problem is None

    @property
    def device(self) -> str:
        return "cuda" if self.uses_cuda else "cpu"

    def __str__(self) -> str:
        if self.gpus_per_worker:
            resources = f"{self.gpus_per_worker:g} GPU"
        elif self.cpus_per_worker > 1:
            resources = f"{self.cpus_per_worker} cores"
        else:
            resources = f"{self.cpus_per_worker} core"
        suffix = " each" if self.worker_count > 1 else ""
        return f"{self.worker_count}, with {resources}{suffix}"


@dataclass(frozen=True)
class StageResources:
    """The resources that one stage occupies.

    The stage trains in `world_size` processes with one GPU each, and reserves `workers_per_gpu`
    workers on each of those GPUs.
    """

    world_size: int = 1
    workers_per_gpu: int = 1

    @property
    def worker_count(self) -> int:
        return self.world_size * self.workers_per_gpu


def estimate_speedup(extra_cpu_ratio: float) -> float:
    """Estimate a stage's speed-up from extra CPUs, given as a multiple of its worker's CPUs."""
    return 1 + EXTRA_CPU_EFFICIENCY * min(extra_cpu_ratio, MAX_EXTRA_CPU_RATIO)


def count_usable_cpus() -> int:
    """Return the CPU count, subject to SLURM's or taskset's affinity and a container's quota."""
    return joblib.cpu_count()


def get_usable_memory_bytes() -> int:
    """Return the physical memory, or the container's memory limit if that is lower."""
    physical_bytes = psutil.virtual_memory().total
    if not CGROUP_MEMORY_LIMIT_PATH.exists():
        return physical_bytes
    limit = CGROUP_MEMORY_LIMIT_PATH.read_text().strip()
    return physical_bytes if limit == "max" else min(physical_bytes, int(limit))


def detect_hardware() -> Hardware:
    """Return the resources that this process can use."""
    gpu_status = detect_gpus()
    return Hardware(
        count_usable_cpus(),
        gpu_status.count,
        get_usable_memory_bytes(),
        gpu_status.min_memory_bytes,
        gpu_status.problem,
    )


def compute_scaling_config(
    settings: Cluster,
    hardware: Hardware,
    trials: int | None,
    cpu_bound: bool = False,
    max_workers_per_gpu: int | None = None,
) -> ScalingConfig:
    """Divide the resources of one machine among workers.

    Args:
        settings: The `cluster` section. Explicit values override the computed ones.
        hardware: The machine's resources.
        trials: The number of trials, if limited. It caps the worker count.
        cpu_bound: Whether the workers use little GPU time, so that many can share one GPU.
        max_workers_per_gpu: A power of two, from a measurement of the network.

    Raises:
        InputError: If `settings` requests more resources than the machine has.
    """
    if hardware.gpu_problem and all(settings.requested_gpus):
        cpu_settings = settings.model_copy(update={"gpus": 0.0})
        scaling = compute_scaling_config(cpu_settings, hardware, trials)
        return replace(scaling, gpu_problem=hardware.gpu_problem)
    gpu_fraction = _compute_gpu_fraction(settings, hardware, trials, max_workers_per_gpu)
    if cpu_bound and gpu_fraction and settings.ray:
        extractors_per_gpu = max(hardware.gpu_memory_bytes // EXTRACTOR_GPU_BYTES, 1)
        gpu_fraction = 1 / min(2 ** int(math.log2(extractors_per_gpu)), MAX_CPU_WORKERS)
    gpus_per_worker = _get_gpus_per_worker(settings, gpu_fraction)
    worker_count = _compute_local_worker_count(settings, hardware, trials, gpus_per_worker)
    cpus_per_worker = settings.cpus or max(hardware.cpus // worker_count, 1)
    scaling = ScalingConfig(worker_count, cpus_per_worker, gpus_per_worker)
    _check_capacity(settings, scaling, [hardware])
    return scaling


def compute_cluster_scaling_config(
    settings: Cluster, nodes: Sequence[Hardware], trials: int | None
) -> ScalingConfig:
    """Divide the resources of a cluster among workers that fit any node, since nodes may change.

    Raises:
        InputError: If `settings` requests more resources than `nodes` have.
    """
    gpus_per_worker = _get_gpus_per_worker(settings, float(any(node.gpus for node in nodes)))
    cpus_per_worker = settings.cpus or _compute_cluster_cpus(settings, nodes, gpus_per_worker)
    capacity = _count_worker_slots(nodes, cpus_per_worker, gpus_per_worker)
    max_busy_workers = _count_max_busy_workers(settings, gpus_per_worker, trials)
    worker_count = settings.workers or int(max(min(capacity, max_busy_workers), 1))
    scaling = ScalingConfig(worker_count, cpus_per_worker, gpus_per_worker)
    _check_capacity(settings, scaling, nodes)
    return scaling


def compute_stage_resources(
    settings: Cluster, scaling: ScalingConfig, stage_count: int
) -> list[StageResources]:
    """Convert `cluster.gpus` to the resources of each stage."""
    if isinstance(settings.gpus, list):
        stage_gpus = settings.gpus
    else:
        stage_gpus = [settings.gpus or 0] * stage_count
    return [_convert_gpu_request(gpus, scaling.gpus_per_worker) for gpus in stage_gpus]


def _compute_local_worker_count(
    settings: Cluster, hardware: Hardware, trials: int | None, gpus_per_worker: float
) -> int:
    if not settings.ray:
        return 1
    if settings.workers is not None:
        return settings.workers
    if gpus_per_worker:
        capacity = hardware.gpus * int(1 / gpus_per_worker)
    else:
        # Small networks have a higher throughput in single-threaded workers than in one worker
        # with all CPUs.
        capacity = min(hardware.memory_bytes // WORKER_MEMORY_BYTES, MAX_CPU_WORKERS)
    cpu_capacity = hardware.cpus // (settings.cpus or 1)
    max_busy_workers = _count_max_busy_workers(settings, gpus_per_worker, trials)
    return int(max(min(capacity, cpu_capacity, max_busy_workers), 1))


def _compute_cluster_cpus(
    settings: Cluster, nodes: Sequence[Hardware], gpus_per_worker: float
) -> int:
    """Return the default CPU count of a worker on a cluster."""
    if gpus_per_worker:
        workers_per_gpu = int(1 / gpus_per_worker)
        cpu_limits = [node.cpus // (node.gpus * workers_per_gpu) for node in nodes if node.gpus]
        return max(min([*cpu_limits, CPUS_PER_GPU_WORKER]), 1)
    # Reserve enough CPUs per worker that a node runs out of CPUs before it runs out of memory.
    cpu_requirements = [
        math.ceil(node.cpus / max(node.memory_bytes // WORKER_MEMORY_BYTES, 1))
        for node in nodes
        if node.memory_bytes
    ]
    cpu_count = max(cpu_requirements, default=1)
    if settings.workers is not None:
        cpu_count = min(cpu_count, sum(node.cpus for node in nodes) // settings.workers)
    return max(cpu_count, 1)


def _compute_gpu_fraction(
    settings: Cluster, hardware: Hardware, trials: int | None, max_workers_per_gpu: int | None
) -> float:
    """Return the default fraction of a GPU per worker.

    Workers share a GPU because a single one leaves it idle while it builds, validates and saves a
    small network.
    """
    if not hardware.gpus:
        return 0.0
    max_workers = min(
        hardware.cpus // (settings.cpus or CPUS_PER_GPU_WORKER),
        hardware.memory_bytes // WORKER_MEMORY_BYTES,
        settings.workers or math.inf,
        trials or math.inf,
    )
    is_shareable = hardware.gpu_memory_bytes >= MIN_SHARED_GPU_BYTES
    workers_per_gpu = max_workers_per_gpu or (2 if is_shareable else 1)
    while workers_per_gpu > 1 and (
        workers_per_gpu * hardware.gpus > max_workers or not settings.ray
    ):
        workers_per_gpu //= 2
    return 1 / workers_per_gpu


def _get_gpus_per_worker(settings: Cluster, default: float) -> float:
    return min([*settings.requested_gpus, 1.0]) if settings.requested_gpus else default


def _convert_gpu_request(stage_gpus: float, gpus_per_worker: float) -> StageResources:
    if not stage_gpus or not gpus_per_worker:
        return StageResources()
    workers_per_gpu = math.ceil(min(stage_gpus, 1) / gpus_per_worker - 1e-9)
    return StageResources(math.ceil(stage_gpus), min(workers_per_gpu, int(1 / gpus_per_worker)))


def _count_largest_stage_workers(settings: Cluster, gpus_per_worker: float) -> int:
    max_stage_gpus = max(settings.requested_gpus, default=0)
    return _convert_gpu_request(max_stage_gpus, gpus_per_worker).worker_count


def _count_max_busy_workers(settings: Cluster, gpus_per_worker: float, trials: int | None) -> float:
    return (trials or math.inf) * _count_largest_stage_workers(settings, gpus_per_worker)


def _count_worker_slots(
    nodes: Sequence[Hardware], cpus_per_worker: int, gpus_per_worker: float
) -> int:
    slot_count = 0
    for node in nodes:
        node_slots = node.cpus // cpus_per_worker
        if gpus_per_worker:
            node_slots = min(node_slots, node.gpus * int(1 / gpus_per_worker))
        slot_count += node_slots
    return slot_count


def _check_capacity(settings: Cluster, scaling: ScalingConfig, nodes: Sequence[Hardware]) -> None:
    stage_workers = _count_largest_stage_workers(settings, scaling.gpus_per_worker)
    worker_count = max(scaling.worker_count, stage_workers)
    if worker_count > _count_worker_slots(nodes, scaling.cpus_per_worker, scaling.gpus_per_worker):
        raise InputError(
            f"{worker_count} workers with {scaling.cpus_per_worker} CPUs and "
            f"{scaling.gpus_per_worker:g} GPUs each can never fit: there are "
            f"{_describe_nodes(nodes)}. Lower cluster.workers, cluster.cpus or cluster.gpus."
        )
    if stage_workers > scaling.worker_count:
        raise InputError(
            f"A stage with {max(settings.requested_gpus):g} GPUs requires {stage_workers} workers, "
            f"but the run has {scaling.worker_count}. Raise cluster.workers, or lower cluster.gpus."
        )


def _describe_nodes(nodes: Sequence[Hardware]) -> str:
    node_counts = Counter(f"{node.cpus} CPUs and {node.gpus} GPUs" for node in nodes)
    if len(nodes) == 1:
        return next(iter(node_counts))
    return ", and ".join(
        f"{resources} on {count} of the nodes" for resources, count in node_counts.items()
    )
