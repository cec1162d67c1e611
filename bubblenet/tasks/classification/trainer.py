"""The trainer of the task `classify`."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial
from itertools import islice

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bubblenet.data.dataset import TrainValData
from bubblenet.metrics.scores import SCORE_FUNCTIONS
from bubblenet.train.augmentation import augment_batch
from bubblenet.train.batches import generate_batches
from bubblenet.train.class_balance import compute_class_weights, compute_prior_offsets
from bubblenet.train.device_cache import ImageArray, load_to_device
from bubblenet.train.models.classifier import Classifier
from bubblenet.train.precision import resolve_classifier_precision
from bubblenet.train.train_step import TrainStep
from bubblenet.train.trainer import Trainer
from bubblenet.train.workload import get_weights_key

MAX_HEAD_STATISTICS_IMAGES = 256
VALIDATION_IMAGES_PER_HEARTBEAT = 512
MIN_CUDA_GRAPH_STEPS = 30  # A shorter stage does not amortise the capture.
CURVE_METRICS = ("log_loss", "accuracy")


class ClassificationTrainer(Trainer[TrainValData]):
    """Trains a Classifier. Its validation outputs are class probabilities."""

    def count_samples(self) -> int:
        return len(self.data.train)

    def build_network(self) -> Classifier:
        model = self.config.model
        is_first_stage = self.job.stage == 0
        weights_path = None
        if is_first_stage:
            weights_path = self.workload.weight_paths[get_weights_key(model)]
        size = self.config.stages.sizes[0]
        self.network = Classifier(
            model, len(self.data.classes), size, weights_path, initialize=is_first_stage
        )
        if self.network.fixed_input_size and self.config.augment.window is None:
            # The network would upscale a crop more than a full image, so it would be trained and
            # evaluated at different scales.
            self.plan = replace(self.plan, crop_size=self.plan.size)
        return self.network

    def build_train_step(self) -> TrainStep:
        config = self.config
        self.frozen_modules = self.network.freeze_backbone(self.plan.trainable_fraction)
        class_counts = torch.from_numpy(np.bincount(self.data.train.labels))
        self.network.offsets.copy_(compute_prior_offsets(config.train, class_counts))
        transform = partial(
            augment_batch,
            settings=config.augment,
            crop_size=self.plan.crop_size,
            shard=self.distributed.get_shard(self.batch_size),
        )
        # A graph would record only one path through the control flow of a custom network.
        is_capturable = config.train.cuda_graph and not config.model.is_custom
        return TrainStep(
            self.network,
            resolve_classifier_precision(config, len(self.data.classes), self.device),
            self.plan.lr,
            self.device,
            class_weights=compute_class_weights(config.train, class_counts),
            transform=transform,
            use_cuda_graph=is_capturable and self.planned_steps >= MIN_CUDA_GRAPH_STEPS,
            distributed=self.distributed,
            epochs=self.plan.epochs,
        )

    def iterate_batches(self) -> Iterator[tuple[Tensor, Tensor]]:
        return generate_batches(
            self._images,
            self.data.train,
            self.workload.generated_images_path,
            self.config.train,
            self.batch_size,
            self.rng,
            self.device,
        )

    def estimate_validation_steps(self) -> float:
        # DDP shards the training steps and the validation images, but every rank processes all
        # images for the head's statistics.
        statistics_images = self.distributed.world_size * self._head_statistics_image_count / 2
        image_count = len(self.data.val) + statistics_images
        return self.plan.prediction_cost * image_count / self.batch_size

    def estimate_test_steps(self) -> float:
        image_count = self.workload.estimate_evaluation_images(self.job.stage)
        return self.plan.prediction_cost * image_count / self.batch_size

    def run_validation(self, is_final: bool) -> tuple[NDArray[np.float64], dict[str, float]]:
        if is_final and self._head_statistics_image_count:
            self._update_head_statistics()
        val = self.data.val
        shard_rows = val.rows[self.distributed.get_shard(len(val))]
        flip_tta = is_final and self.plan.flip_tta
        chunks = []
        for start in range(0, len(shard_rows), VALIDATION_IMAGES_PER_HEARTBEAT):
            self.send_heartbeat()
            rows = shard_rows[start : start + VALIDATION_IMAGES_PER_HEARTBEAT]
            with self.train_step.autocast():
                chunks.append(self.network.predict_probabilities(self._images, rows, flip_tta))
        probabilities = self.distributed.all_gather(chunks)
        metrics = {name: SCORE_FUNCTIONS[name](val.labels, probabilities) for name in CURVE_METRICS}
        return probabilities, metrics

    def _update_head_statistics(self) -> None:
        """Recompute the head's BatchNorm statistics on full images, which differ from crops."""
        batch_count = math.ceil(self._head_statistics_image_count / self.batch_size)
        micro_batches = (
            micro_batch
            for images, _ in islice(self.batch_iterator, batch_count)
            for micro_batch in images.tensor_split(self.train_step.accumulation_steps)
        )
        with self.train_step.autocast():
            self.network.update_head_statistics(micro_batches)

    @property
    def _head_statistics_image_count(self) -> int:
        if self.plan.crop_size >= self.plan.size:
            return 0
        return min(MAX_HEAD_STATISTICS_IMAGES, self.count_samples())

    @cached_property
    def _images(self) -> ImageArray:
        return load_to_device(self.data, self.plan.size, self.device)
