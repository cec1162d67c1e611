"""Estimate the time and disk space of a feature-selection run."""

import time
from collections.abc import Sequence

import numpy as np
import torch

from bubblenet.config.resolved import ResolvedConfig
from bubblenet.config.schema import Config
from bubblenet.data.manifest import Sample
from bubblenet.experiment.cost import CostEstimate
from bubblenet.hardware import ScalingConfig
from bubblenet.report.formatting import format_count
from bubblenet.tasks.classification.cost import add_preparation_cost
from bubblenet.tasks.feature_selection.job_runner import get_svm_settings
from bubblenet.tasks.feature_selection.mask_cost import MaskCost
from bubblenet.tasks.feature_selection.preparation import fit_extraction_size
from bubblenet.tasks.feature_selection.sampling import MAX_SAMPLE_SIZE
from bubblenet.tasks.feature_selection.settings import (
    Features,
    get_extractor_models,
)
from bubblenet.train.checkpoints import serialize_checkpoint
from bubblenet.train.features.extractor import TIMING_IMAGE_COUNT, FeatureExtractor
from bubblenet.train.preflight import check_network

BYTES_PER_FEATURE = 4
TIMED_MASK_COUNT = 4


def estimate_selection_cost(
    resolved: ResolvedConfig, samples: Sequence[Sample], scaling_config: ScalingConfig
) -> CostEstimate:
    config = resolved.with_defaults(fit_extraction_size(resolved)).config
    settings = config.get_section(Features)
    size = config.stages.sizes[0]
    class_count = len({sample.label for sample in samples})
    train_count = sum(sample.split == "train" for sample in samples)
    blank_images = np.zeros((TIMING_IMAGE_COUNT, size, size, 1), np.uint8)
    image_seconds = 0.0
    feature_counts = []
    checkpoint_sizes = []
    for model in get_extractor_models(config).values():
        check_network(model, class_count, [size], None)
        extractor = FeatureExtractor(model, size).to(torch.device(scaling_config.device))
        image_seconds += extractor.measure_latency_ms(blank_images) / 1000
        feature_counts.append(extractor.extract_features(blank_images, np.arange(1)).size)
        checkpoint_sizes.append(len(serialize_checkpoint(extractor)))

    network_count = len(feature_counts)
    pair_count = network_count * len(config.searcher_names)
    mask_count = pair_count * settings.population * settings.iterations
    mask_seconds = _measure_mask_seconds(
        config, class_count, min(train_count, MAX_SAMPLE_SIZE), int(np.mean(feature_counts))
    )
    image_bytes = BYTES_PER_FEATURE * sum(feature_counts)
    kept_bytes = sum(sorted(checkpoint_sizes, reverse=True)[: settings.keep])
    worker_count = scaling_config.worker_count
    cost = CostEstimate(
        f"{format_count(network_count, 'network')}, and {format_count(mask_count, 'mask')} of "
        "their features",
        seconds=mask_count * mask_seconds / worker_count,
        cache_bytes=2 * sum(checkpoint_sizes) + len(samples) * image_bytes,
        run_bytes=2 * kept_bytes + train_count * image_bytes,
        shared_seconds=len(samples) * image_seconds / min(worker_count, network_count),
    )
    return add_preparation_cost(cost, config, samples)


def _measure_mask_seconds(
    config: Config, class_count: int, image_count: int, feature_count: int
) -> float:
    """Time the evaluation of a mask on synthetic features whose classes overlap a little."""
    rng = np.random.default_rng(0)
    labels = rng.integers(class_count, size=image_count)
    latent_size = 4 * class_count
    latents = rng.normal(size=(image_count, latent_size))
    latents += 3 * np.eye(class_count, latent_size)[labels]
    features = (latents @ rng.normal(size=(latent_size, feature_count))).astype(np.float32)
    fold_count = config.get_section(Features).folds
    folds = [np.arange(image_count) % fold_count == fold for fold in range(fold_count)]
    compute_cost = MaskCost(features, labels, folds, get_svm_settings(config), 0.0)
    masks = rng.random((TIMED_MASK_COUNT, feature_count)) < 0.5
    start_time = time.perf_counter()
    for mask in masks:
        compute_cost(mask)
    return (time.perf_counter() - start_time) / TIMED_MASK_COUNT
