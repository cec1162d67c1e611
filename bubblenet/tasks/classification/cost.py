"""Estimate the time and disk space of a classification run from a few timed steps."""

import math
import time
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from bubblenet.config.resolved import ResolvedConfig
from bubblenet.config.schema import Config
from bubblenet.data.audit.descriptions import BYTES_PER_IMAGE
from bubblenet.data.imaging.decode_settings import Decoding
from bubblenet.data.imaging.images import UnreadableImageError
from bubblenet.data.imaging.preprocess import preprocess_image
from bubblenet.data.imaging.scans import map_scans
from bubblenet.data.manifest import Sample
from bubblenet.errors import InputError
from bubblenet.experiment.cost import CostEstimate, estimate_search_cost
from bubblenet.hardware import ScalingConfig, count_usable_cpus
from bubblenet.tasks.classification.backbone_variants import list_backbone_variants
from bubblenet.tasks.classification.fine_tuning_preparation import (
    PROBE_SIZE,
    create_gpu_profiler,
    fit_image_defaults,
)
from bubblenet.train.checkpoints import serialize_checkpoint
from bubblenet.train.models.classifier import Classifier
from bubblenet.train.plan import StagePlan, plan_stages
from bubblenet.train.preflight import (
    PROBE_BATCH_SIZE,
    check_network,
    measure_in_process,
    measure_seconds_per_image,
)

TIMED_FILE_COUNT = 32
# The audit and the cache together take this many times as long as preprocessing each image once.
PREPARATION_TIME_FACTOR = 3
MAX_CPU_PROBE_SIZE = 4 * PROBE_SIZE // 3


def estimate_fine_tuning_cost(
    resolved: ResolvedConfig, samples: Sequence[Sample], scaling_config: ScalingConfig
) -> CostEstimate:
    class_count = len({sample.label for sample in samples})
    train_count = sum(sample.split == "train" for sample in samples)
    get_profiles = create_gpu_profiler(resolved, train_count, class_count, measure_in_process)
    defaults = fit_image_defaults(resolved, train_count, class_count, scaling_config, get_profiles)
    config = resolved.with_defaults(defaults).config
    variants = [config.with_params(member) for member in config.ensemble.fixed] or [
        config.model_copy(update={"model": model}) for model in list_backbone_variants(config)
    ]
    validation_count = (len(samples) - train_count) / 2
    stage_seconds = []
    checkpoint_sizes = []
    for variant in variants:
        plans = plan_stages(variant)
        check_network(variant.model, class_count, variant.stages.sizes[:1], None)
        network = Classifier(variant.model, class_count, plans[0].size)
        checkpoint_sizes.append(len(serialize_checkpoint(network)))
        try:
            image_seconds = _measure_image_seconds(variant, class_count, plans, scaling_config)
        except Exception as error:
            raise InputError(f"'{variant.model.backbone}' fails in training: {error}") from error
        image_counts = [
            plan.epochs * train_count + plan.prediction_cost * validation_count for plan in plans
        ]
        stage_seconds.append(np.multiply(image_seconds, image_counts))
    cost = estimate_search_cost(
        config, np.mean(stage_seconds, 0), float(np.mean(checkpoint_sizes)), scaling_config
    )
    return add_preparation_cost(replace(cost, cache_bytes=sum(checkpoint_sizes)), config, samples)


def add_preparation_cost(
    cost: CostEstimate, config: Config, samples: Sequence[Sample]
) -> CostEstimate:
    """Return `cost` plus that of auditing and preprocessing `samples`."""
    sizes = sorted(set(config.stages.sizes))
    sources = [sample.source for sample in samples[:: math.ceil(len(samples) / TIMED_FILE_COUNT)]]
    start_time = time.perf_counter()
    results = map_scans(
        lambda scan: preprocess_image(scan.pixels, config.preprocess, sizes),
        sources,
        count_usable_cpus(),
        Decoding.from_settings(config.preprocess),
    )
    channel_count = max(
        (images[0].shape[-1] for images in results if not isinstance(images, UnreadableImageError)),
        default=1,
    )
    image_seconds = PREPARATION_TIME_FACTOR * (time.perf_counter() - start_time) / len(sources)
    image_bytes = BYTES_PER_IMAGE + channel_count * sum(size**2 for size in sizes)
    return replace(
        cost,
        shared_seconds=cost.shared_seconds + image_seconds * len(samples),
        cache_bytes=cost.cache_bytes + image_bytes * len(samples),
    )


def _measure_image_seconds(
    config: Config, class_count: int, plans: list[StagePlan], scaling_config: ScalingConfig
) -> list[float]:
    """Return one worker's seconds per training image, for each stage."""
    device = torch.device(scaling_config.device)
    if gpu_fraction := scaling_config.gpus_per_worker:  # The workers on one GPU take turns.
        return [
            measure_seconds_per_image(config, class_count, plan, device) / gpu_fraction
            for plan in plans
        ]
    # On a CPU the time is proportional to the cost, so one small probe covers every stage.
    size = plans[0].size if config.model.is_custom else min(plans[-1].size, MAX_CPU_PROBE_SIZE)
    probe = StagePlan(size, size, 1, PROBE_BATCH_SIZE, 0, plans[-1].trainable_fraction)
    rate = measure_seconds_per_image(config, class_count, probe, device) / probe.training_cost
    return [rate * plan.training_cost / plan.epochs for plan in plans]
