"""Measure a network's step time and memory use on a GPU, from a few training steps."""

from dataclasses import dataclass

import torch

from bubblenet.config.schema import Config
from bubblenet.train.plan import StagePlan, plan_stages
from bubblenet.train.preflight import measure_seconds_per_image

NON_STEP_OVERHEAD = 1.2  # Augmentation and validation, as a factor on the steps' GPU time.


@dataclass(frozen=True)
class GpuProfile:
    """A linear model of step time: a fixed kernel launch overhead plus a cost per pixel."""

    fixed_step_seconds: float
    seconds_per_pixel: float
    peak_bytes: int  # The GPU memory that the largest stage reserved.
    free_bytes: int  # The free GPU memory before the measurement.

    def estimate_seconds(self, plan: StagePlan, image_count: int) -> float:
        """Estimate the duration of a stage on `image_count` training images."""
        step_seconds = self.fixed_step_seconds + self.seconds_per_pixel * _count_step_pixels(plan)
        return NON_STEP_OVERHEAD * step_seconds * plan.epochs * image_count / plan.batch_size


def profile_gpu(configs: list[Config], class_count: int, device: torch.device) -> list[GpuProfile]:
    """Fit a GpuProfile to the step times of the first and the last stage of each config."""
    free_bytes, _ = torch.cuda.mem_get_info(device)
    profiles = []
    for config in configs:
        torch.cuda.reset_peak_memory_stats(device)
        plans = plan_stages(config)
        first_seconds, last_seconds = (
            measure_seconds_per_image(config, class_count, plan, device) * plan.batch_size
            for plan in (plans[0], plans[-1])
        )
        first_pixels = _count_step_pixels(plans[0])
        last_pixels = _count_step_pixels(plans[-1])
        slope = (last_seconds - first_seconds) / (last_pixels - first_pixels or 1)
        slope = min(max(slope, 0.0), last_seconds / last_pixels)
        fixed_seconds = last_seconds - slope * last_pixels
        peak_bytes = torch.cuda.max_memory_reserved(device)
        profiles.append(GpuProfile(fixed_seconds, slope, peak_bytes, free_bytes))
    return profiles


def _count_step_pixels(plan: StagePlan) -> float:
    """Count a step's pixels: once for the forward pass, and twice for the backward pass."""
    return plan.batch_size * plan.crop_size**2 * (1 + 2 * plan.trainable_fraction)
