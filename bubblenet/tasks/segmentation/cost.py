"""Estimate the time and disk space of a segmentation run."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from bubblenet.config.resolved import ResolvedConfig
from bubblenet.data.manifest import Sample
from bubblenet.data.volumes.case import Case
from bubblenet.data.volumes.nifti_io import read_grid
from bubblenet.experiment.cost import CostEstimate, estimate_search_cost
from bubblenet.hardware import ScalingConfig, count_usable_cpus
from bubblenet.tasks.segmentation.defaults import fit_volume_defaults
from bubblenet.tasks.segmentation.preparation import CASE_SCORING_TIME_S
from bubblenet.tasks.segmentation.settings import FIELD_OF_VIEW_MM, Volume
from bubblenet.tasks.segmentation.trainer import PATCHES_PER_CASE, measure_seconds_per_patch
from bubblenet.tasks.segmentation.unet import UNet
from bubblenet.tasks.segmentation.volume_cache import VOXEL_BYTES
from bubblenet.train.checkpoints import serialize_checkpoint
from bubblenet.train.plan import plan_stages
from bubblenet.train.preflight import measure_in_process

BRAIN_VOLUME_FRACTION = 0.4  # The fraction of a scan that is in the brain's bounding box.


def estimate_segmentation_cost(
    resolved: ResolvedConfig, samples: Sequence[Sample], scaling_config: ScalingConfig
) -> CostEstimate:
    cases = [Case.from_row(sample) for sample in samples if sample.split == "train"]
    defaults = fit_volume_defaults(resolved, cases, scaling_config, 0.0, measure_in_process)
    config = resolved.with_defaults(defaults).config
    device = torch.device(scaling_config.device)
    patch_seconds = measure_seconds_per_patch(config, scaling_config.cpus_per_worker, device)
    patch_seconds /= scaling_config.gpus_per_worker or 1
    epoch_seconds = PATCHES_PER_CASE * len(cases) * patch_seconds
    stage_seconds = [plan.epochs * epoch_seconds for plan in plan_stages(config)]
    checkpoint_bytes = len(serialize_checkpoint(UNet(config.get_section(Volume))))

    grid = read_grid(cases[0])
    brain_mm3 = BRAIN_VOLUME_FRACTION * 1000 * grid.voxel_volume_ml * math.prod(grid.shape)
    voxels_per_mm3 = sum((size / FIELD_OF_VIEW_MM) ** 3 for size in set(config.stages.sizes))
    return replace(
        estimate_search_cost(config, stage_seconds, checkpoint_bytes, scaling_config),
        cache_bytes=VOXEL_BYTES * voxels_per_mm3 * brain_mm3 * len(samples),
        shared_seconds=CASE_SCORING_TIME_S * len(samples) / count_usable_cpus(),
    )
