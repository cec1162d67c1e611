"""Fit the default image sizes, epochs and worker count to a GPU's measured speed and memory."""

from collections.abc import Callable, Sequence
from statistics import fmean

from bubblenet.config.layers import Settings
from bubblenet.config.resolved import ResolvedConfig
from bubblenet.config.schema import Config
from bubblenet.experiment.stage_defaults import (
    SINGLE_TRIAL_TIME_FRACTION,
    compute_training_seconds,
    count_stage_trials,
)
from bubblenet.hardware import MAX_WORKERS_PER_GPU, ScalingConfig
from bubblenet.tasks.classification.cpu_defaults import (
    SIZE_SCHEDULES,
    build_stages,
    compute_epoch_factor,
)
from bubblenet.train.gpu_profile import GpuProfile
from bubblenet.train.plan import plan_stages

GPU_SIZES = [152, 216, 296]
GPU_EPOCH_FACTOR = 3.0  # Relative to the default epochs on a CPU.
MIN_TRIAL_COUNT = 12  # Epochs, and then sizes, are reduced until this many trials fit.
TARGET_TRIAL_COUNT = 100  # Time beyond this many trials is spent on more epochs.
MAX_EXTRA_EPOCH_FACTOR = 2.0

STAGE_SETUP_TIME_S = 1.0  # Host time to build the network, capture the CUDA graph and save.
EAGER_BUSY_FRACTION = 0.3  # GPU utilisation without a CUDA graph, when Python is the bottleneck.
MAX_IDLE_FRACTION = 0.02
CUDA_CONTEXT_BYTES = 2**30
PEAK_MEMORY_FACTOR = 1.5  # A margin on a step's peak, for validation batches and fragmentation.
# A worker streams its images if they exceed about this fraction of the GPU's memory.
MAX_RESIDENT_FRACTION = 0.25

GpuProfiler = Callable[[], Sequence[GpuProfile] | None]


def build_unfitted_stages(resolved: ResolvedConfig, image_count: int) -> Settings:
    """Return the stage defaults that apply without a time limit."""
    epoch_factor = GPU_EPOCH_FACTOR * compute_epoch_factor(resolved.config, image_count)
    return build_stages(resolved, GPU_SIZES, epoch_factor)


def fit_gpu_defaults(
    resolved: ResolvedConfig,
    image_count: int,
    scaling_config: ScalingConfig,
    get_profiles: GpuProfiler,
) -> Settings:
    """Return defaults for those of `stages.sizes` and `stages.epochs` that are not set.

    `get_profiles` measures each backbone, and is called only under a time limit.
    """
    config = resolved.config
    unfitted_stages = build_unfitted_stages(resolved, image_count)
    if config.minutes is None or not unfitted_stages:
        return unfitted_stages
    profiles = get_profiles()
    if not profiles:
        return unfitted_stages
    available_seconds = compute_training_seconds(config.minutes)
    gpu_count = max(scaling_config.worker_count * scaling_config.gpus_per_worker, 1)

    def compute_headroom(stages: Settings, default_trial_count: int) -> float:
        """Return how many times these stages fit into the time limit."""
        fitted_config = resolved.with_defaults(stages).config
        stage_seconds = _estimate_stage_seconds(fitted_config, image_count, profiles)
        trial_counts = count_stage_trials(fitted_config, config.trials or default_trial_count)
        total_seconds = sum(
            count * seconds for count, seconds in zip(trial_counts, stage_seconds, strict=True)
        )
        single_trial_seconds = sum(stage_seconds) / SINGLE_TRIAL_TIME_FRACTION
        return available_seconds / max(total_seconds / gpu_count, single_trial_seconds)

    epoch_factor = GPU_EPOCH_FACTOR * compute_epoch_factor(config, image_count)
    if compute_headroom(unfitted_stages, MIN_TRIAL_COUNT) >= 1:
        if config.trials is not None:
            return unfitted_stages  # The time limit has no effect, so the run is reproducible.
        headroom = compute_headroom(unfitted_stages, TARGET_TRIAL_COUNT)
        extra_factor = min(max(headroom, 1), MAX_EXTRA_EPOCH_FACTOR)
        return build_stages(resolved, GPU_SIZES, extra_factor * epoch_factor)
    for sizes in [GPU_SIZES, *reversed(SIZE_SCHEDULES)]:
        headroom = compute_headroom(build_stages(resolved, sizes, 1.0), MIN_TRIAL_COUNT)
        if headroom >= 1:
            break
    return build_stages(resolved, sizes, min(headroom, epoch_factor))


def count_workers_per_gpu(
    config: Config, image_count: int, cache_bytes: int, profiles: Sequence[GpuProfile]
) -> int:
    """Return the smallest power of two that saturates a GPU, within the memory and time limits."""
    stage_seconds = _estimate_stage_seconds(config, image_count, profiles)
    trial_counts = count_stage_trials(config, config.trials or TARGET_TRIAL_COUNT)
    mean_seconds = fmean(stage_seconds, trial_counts)
    busy_fraction = mean_seconds / (mean_seconds + STAGE_SETUP_TIME_S)
    is_eager = config.model.is_custom or not config.train.cuda_graph
    if is_eager:
        busy_fraction *= EAGER_BUSY_FRACTION

    free_bytes = min(profile.free_bytes for profile in profiles)
    worker_bytes = CUDA_CONTEXT_BYTES + min(cache_bytes, MAX_RESIDENT_FRACTION * free_bytes)
    worker_bytes += PEAK_MEMORY_FACTOR * max(profile.peak_bytes for profile in profiles)
    max_worker_count = min(MAX_WORKERS_PER_GPU, free_bytes / worker_bytes)
    if config.minutes is not None and not is_eager:
        # Workers time-share the GPU, and one trial must still finish every stage.
        max_trial_seconds = SINGLE_TRIAL_TIME_FRACTION * compute_training_seconds(config.minutes)
        max_worker_count = min(max_worker_count, max_trial_seconds / sum(stage_seconds))

    idle_fraction = 1 - busy_fraction
    worker_count = 1
    while 2 * worker_count <= max_worker_count and idle_fraction**worker_count > MAX_IDLE_FRACTION:
        worker_count *= 2
    return worker_count


def _estimate_stage_seconds(
    config: Config, image_count: int, profiles: Sequence[GpuProfile]
) -> list[float]:
    return [
        fmean(profile.estimate_seconds(plan, image_count) for profile in profiles)
        for plan in plan_stages(config)
    ]
