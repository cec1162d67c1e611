"""Fit the default image sizes and epochs to the data, a CPU's speed and the time limit."""

import math
from collections.abc import Callable

import numpy as np

from bubblenet.config.layers import Settings
from bubblenet.config.resolved import ResolvedConfig
from bubblenet.config.schema import Config
from bubblenet.experiment.stage_defaults import (
    SINGLE_TRIAL_TIME_FRACTION,
    compute_training_seconds,
    count_stage_trials,
)
from bubblenet.hardware import ScalingConfig, estimate_speedup
from bubblenet.train.plan import plan_stages

CPU_SIZES = [88, 128, 216]
# Under a time limit, the last of these that leaves time for all of its epochs is used.
SIZE_SCHEDULES = (
    [64, 88, 128],
    [88, 104, 152],
    [88, 128, 176],
    [88, 128, 192],
    CPU_SIZES,
    [88, 176, 256],
)
FIRST_STAGE_EPOCHS = 1.0
LAST_STAGE_EPOCHS = 3.5
MAX_EXTRA_EPOCH_FACTOR = 4.0  # The most that spare time multiplies the epochs by.
# Few images, or random initial weights, need more epochs for the same number of steps.
REFERENCE_IMAGE_COUNT = 1000
RANDOM_WEIGHTS_EPOCH_FACTOR = 3
MAX_EPOCH_FACTOR = 16
# If each worker cannot afford `CPU_SIZES`, one trial uses all cores for this fraction of the time.
SHARED_CORES_TIME_FRACTION = 0.85


def build_stages(resolved: ResolvedConfig, sizes: list[int], epoch_factor: float) -> Settings:
    """Return defaults for those of `stages.sizes` and `stages.epochs` that are not set."""
    if resolved.is_set("stages.sizes"):
        sizes = resolved.config.stages.sizes
    epochs = np.linspace(LAST_STAGE_EPOCHS, FIRST_STAGE_EPOCHS, len(sizes))[::-1] * epoch_factor
    stages = {"stages.sizes": sizes, "stages.epochs": [float(f"{value:.2g}") for value in epochs]}
    return {key: value for key, value in stages.items() if not resolved.is_set(key)}


def compute_epoch_factor(config: Config, image_count: int) -> float:
    factor = max(REFERENCE_IMAGE_COUNT / image_count, 1)
    if config.model.may_have_random_weights:
        factor *= RANDOM_WEIGHTS_EPOCH_FACTOR
    return min(factor, MAX_EPOCH_FACTOR)


def fit_cpu_defaults(
    resolved: ResolvedConfig,
    image_count: int,
    scaling_config: ScalingConfig,
    measure_throughput: Callable[[], float | None],
) -> Settings:
    """Return defaults for `stages.sizes` and `stages.epochs`.

    `measure_throughput` is called only under a time limit.
    """
    config = resolved.config
    worker_count = scaling_config.worker_count
    epoch_factor = compute_epoch_factor(config, image_count)
    unfitted_stages = build_stages(resolved, CPU_SIZES, epoch_factor)
    if config.minutes is None or not unfitted_stages:
        return unfitted_stages
    throughput = measure_throughput()
    if throughput is None:
        return unfitted_stages
    affordable_cost = compute_training_seconds(config.minutes) * throughput / image_count

    def compute_headroom(sizes: list[int], factor: float, trial_time_fraction: float) -> float:
        """Return how many times these stages fit into the time limit."""
        fitted_config = resolved.with_defaults(build_stages(resolved, sizes, factor)).config
        costs = [plan.training_cost for plan in plan_stages(fitted_config)]
        trial_count = config.trials or 0
        if config.ensemble.fixed:  # A worker that has no member left cannot help much.
            trial_count = math.ceil(trial_count / worker_count) * worker_count
        total_cost = float(np.dot(costs, count_stage_trials(fitted_config, trial_count)))
        return affordable_cost / max(sum(costs) / trial_time_fraction, total_cost / worker_count)

    time_fraction = SINGLE_TRIAL_TIME_FRACTION
    if config.trials is not None and compute_headroom(CPU_SIZES, epoch_factor, time_fraction) >= 1:
        return unfitted_stages  # The time limit has no effect, so the run is reproducible.
    if config.cluster.address is None and compute_headroom(CPU_SIZES, 1.0, time_fraction) < 1:
        time_fraction = SHARED_CORES_TIME_FRACTION * estimate_speedup(worker_count - 1)
    for sizes in reversed(SIZE_SCHEDULES):
        headroom = compute_headroom(sizes, 1.0, time_fraction)
        if headroom >= 1:
            break
    return build_stages(resolved, sizes, min(headroom, max(MAX_EXTRA_EPOCH_FACTOR, epoch_factor)))
