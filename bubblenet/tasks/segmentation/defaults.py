"""Fit the default voxel sizes and epochs to the cases, the hardware and the time limit."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch

from bubblenet.config.layers import Settings
from bubblenet.config.resolved import ResolvedConfig
from bubblenet.config.schema import Config
from bubblenet.data.volumes.case import Case
from bubblenet.data.volumes.nifti_io import read_grid
from bubblenet.experiment.stage_defaults import (
    SINGLE_TRIAL_TIME_FRACTION,
    compute_training_seconds,
    count_stage_trials,
)
from bubblenet.hardware import ScalingConfig
from bubblenet.tasks.segmentation.settings import FIELD_OF_VIEW_MM
from bubblenet.tasks.segmentation.trainer import PATCHES_PER_CASE, measure_seconds_per_patch
from bubblenet.train.preflight import GpuRunner

MAX_GPU_CASE_VOXELS = 240 * 240 * 155  # A BraTS case. A CPU gets an eighth of this.
RELATIVE_STAGE_SIZES = (1 / 2, 2 / 3, 1)
STAGE_LENGTH_RATIO = 4  # Each stage trains on this many times the patches of the previous one.
GPU_NETWORK_DEFAULTS = {"volume.patch": 96, "volume.width": 32}
# The patches of one trial over all stages, unless the time limit decides.
CPU_PATCH_COUNT = 4000
GPU_PATCH_COUNT = 30_000


def fit_volume_defaults(
    resolved: ResolvedConfig,
    training_cases: Sequence[Case],
    scaling_config: ScalingConfig,
    reserved_seconds: float,
    run_on_gpu: GpuRunner,
) -> Settings:
    """Return the defaults. `reserved_seconds` are kept free for scoring the test set."""
    defaults: Settings = {"stages.sizes": _fit_sizes(training_cases, scaling_config.uses_cuda)}
    if scaling_config.uses_cuda:
        defaults |= GPU_NETWORK_DEFAULTS
    defaults = {
        key: value
        for key, value in defaults.items()
        if not resolved.is_set(key) and key not in resolved.config.varied_keys
    }
    if resolved.is_set("stages.epochs"):
        return defaults
    config = resolved.with_defaults(defaults).config
    stage_lengths = STAGE_LENGTH_RATIO ** np.arange(len(config.stages.sizes))
    stage_fractions = stage_lengths / stage_lengths.sum()
    patch_count = float(GPU_PATCH_COUNT if scaling_config.uses_cuda else CPU_PATCH_COUNT)
    if config.minutes is not None:
        patch_seconds = measure_patch_seconds(config, scaling_config, run_on_gpu)
        if patch_seconds is not None:
            seconds = compute_training_seconds(config.minutes, reserved_seconds)
            full_trial_count = stage_fractions @ count_stage_trials(config, config.trials or 1)
            trials_per_worker = max(
                full_trial_count / scaling_config.worker_count, 1 / SINGLE_TRIAL_TIME_FRACTION
            )
            affordable_count = seconds / patch_seconds / trials_per_worker
            if affordable_count < patch_count or not scaling_config.uses_cuda:
                patch_count = affordable_count
    epochs = stage_fractions * patch_count / (PATCHES_PER_CASE * len(training_cases))
    return defaults | {"stages.epochs": [float(f"{value:.2g}") for value in epochs]}


def measure_patch_seconds(
    config: Config, scaling_config: ScalingConfig, run_on_gpu: GpuRunner
) -> float | None:
    """Return one worker's seconds per training patch, or None if the GPU cannot be measured."""
    measure = partial(measure_seconds_per_patch, config, scaling_config.cpus_per_worker)
    if not scaling_config.uses_cuda:
        return measure(torch.device("cpu"))
    seconds = run_on_gpu(measure)
    # The workers on one GPU take turns.
    return None if seconds is None else seconds / scaling_config.gpus_per_worker


def _fit_sizes(cases: Sequence[Case], uses_cuda: bool) -> list[int]:
    grids = [read_grid(case) for case in cases]
    volume_mm3 = np.median([1000 * grid.voxel_volume_ml * np.prod(grid.shape) for grid in grids])
    affordable_spacing = np.cbrt(volume_mm3 / MAX_GPU_CASE_VOXELS) * (1 if uses_cuda else 2)
    spacing = max(affordable_spacing, np.median([grid.spacing.min() for grid in grids]))
    return [
        int(np.clip(round(fraction * FIELD_OF_VIEW_MM / spacing), 16, 2048))
        for fraction in RELATIVE_STAGE_SIZES
    ]
