"""Train and validate one stage of a segmentation trial."""

import math
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bubblenet.config.schema import Config
from bubblenet.config.sections.training import Train
from bubblenet.data.volumes.case import MODALITIES, REGIONS
from bubblenet.tasks.segmentation.metrics import compute_dice
from bubblenet.tasks.segmentation.patches import generate_patch_batches
from bubblenet.tasks.segmentation.preprocess import resample_volume, threshold_probabilities
from bubblenet.tasks.segmentation.settings import Volume
from bubblenet.tasks.segmentation.unet import UNet
from bubblenet.tasks.segmentation.volume_cache import VolumeDataset
from bubblenet.train.precision import resolve_precision
from bubblenet.train.train_step import TrainStep, limit_threads
from bubblenet.train.trainer import Trainer, check_finite

PATCHES_PER_CASE = 16  # In one epoch.
FORWARD_TIME_FRACTION = 0.5  # A forward pass and its resampling, relative to a training step.


class SegmentationTrainer(Trainer[VolumeDataset]):
    """Trains a U-Net on random patches, and validates it on entire volumes."""

    def count_samples(self) -> int:
        return PATCHES_PER_CASE * len(self.data.train)

    def build_network(self) -> UNet:
        self.network = UNet(self.config.get_section(Volume))
        return self.network

    def build_train_step(self) -> TrainStep:
        shard = self.distributed.get_shard(self.batch_size)
        return TrainStep(
            self.network,
            _resolve_unet_precision(self.config, self.device),
            self.plan.lr,
            self.device,
            transform=lambda inputs: inputs[shard],
            distributed=self.distributed,
            loss_fn=partial(self.network.compute_losses, distributed=self.distributed),
            epochs=self.plan.epochs,
        )

    def iterate_batches(self) -> Iterator[tuple[Tensor, Tensor]]:
        return generate_patch_batches(
            self.data, self.config, self.plan.size, self.batch_size, self.rng, self.device
        )

    def estimate_validation_steps(self) -> float:
        return len(self.data.val) * self._estimate_case_steps()

    def estimate_test_steps(self) -> float:
        ensemble_size = self.workload.estimate_ensemble_size(self.job.stage)
        prediction_count = self.workload.test_image_count * ensemble_size
        return self.distributed.world_size * prediction_count * self._estimate_case_steps()

    def run_validation(self, is_final: bool) -> tuple[NDArray[np.float64], dict[str, float]]:
        """Return the Dice scores, with shape (case, region), and the metrics to log."""
        keys = self.data.val[self.distributed.get_shard(len(self.data.val))]
        shard_scores = [self._score_case(key, is_final and self.plan.flip_tta) for key in keys]
        scores = self.distributed.all_gather([np.array(shard_scores).reshape(-1, len(REGIONS))])
        region_metrics = {
            f"dice_{name}": float(mean) for name, mean in zip(REGIONS, scores.mean(0), strict=True)
        }
        return scores, {"loss": 1 - float(scores.mean()), **region_metrics}

    def _score_case(self, key: str, flip_tta: bool) -> list[float]:
        """Compute each region's Dice at the last stage's size, so that stages are comparable."""
        self.send_heartbeat()
        cache = self.data.cache
        volume = cache.load_volume(key, self.plan.size)
        scans = np.moveaxis(volume[..., :-1], 3, 0).astype(np.float32)
        with self.train_step.autocast():
            probabilities = self.network.predict_probabilities(scans, flip_tta)
        check_finite(probabilities.sum())
        target = cache.load_volume(key, self.remaining_plans[-1].size)[..., -1].astype(np.uint8)
        prediction = threshold_probabilities(resample_volume(probabilities, target.shape))
        return [compute_dice(target > index, prediction > index) for index in range(len(REGIONS))]

    def _estimate_case_steps(self) -> float:
        """Estimate the time to segment one case, in training steps."""
        shape = self.data.cache.load_volume(self.data.val[0], self.plan.size).shape[:3]
        passes_per_window = 2 if self.plan.flip_tta else 1
        pass_count = _count_windows(shape, self.config.get_section(Volume)) * passes_per_window
        return pass_count * FORWARD_TIME_FRACTION / self.batch_size


def measure_seconds_per_patch(config: Config, thread_count: int, device: torch.device) -> float:
    """Measure the training time of one patch."""
    with limit_threads(thread_count):
        return _measure_step(
            config.get_section(Volume), device, _resolve_unet_precision(config, device)
        )


def _count_windows(shape: Sequence[int], settings: Volume) -> int:
    """Count the positions of the sliding window in a volume of `shape`."""
    stride = int(settings.patch * (1 - settings.overlap))
    return math.prod(math.ceil(max(side - settings.patch, 0) / stride) + 1 for side in shape)


def _resolve_unet_precision(config: Config, device: torch.device) -> Train:
    return resolve_precision(
        config, device, "UNet", partial(_measure_step, config.get_section(Volume), device)
    )


def _measure_step(volume: Volume, device: torch.device, settings: Train) -> float:
    network = UNet(volume).to(device)
    train_step = TrainStep(network, settings, 0.0, device, loss_fn=network.compute_losses)
    inputs = torch.randn(2, len(MODALITIES), *[volume.patch] * 3, device=device)
    return train_step.measure_seconds_per_sample(inputs, (inputs[:, : len(REGIONS)] > 1).float())
