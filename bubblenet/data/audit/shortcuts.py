"""Detection of shortcuts: features other than the anatomy that predict the class."""

import math
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bubblenet.data.audit.descriptions import ImageStats
from bubblenet.data.manifest import Sample

FOLD_COUNT = 5
# A column with more distinct values identifies files or patients, not sites or scanners.
MAX_DISTINCT_VALUES = 50
MIN_GAIN_OVER_CHANCE = 0.1  # In balanced accuracy, for a warning.


def measure_shortcuts(
    samples: Sequence[Sample], image_stats: Sequence[ImageStats]
) -> list[dict[str, Any]]:
    """Score how well each metadata feature predicts the class, and sort by descending score.

    The score is the balanced accuracy of a lookup table, cross-validated over groups.
    """
    labels = _encode_categories([sample.label for sample in samples])
    groups = _encode_categories([sample.group for sample in samples])
    folds = np.random.default_rng(0).permutation(groups.max() + 1)[groups] % FOLD_COUNT
    chance = 1 / (labels.max() + 1)
    # Twice the standard error of an uninformative feature's score, for this number of groups.
    groups_per_class = np.bincount(np.unique(np.c_[labels, groups], axis=0)[:, 0])
    error_margin = 2 * chance * math.sqrt(chance * (1 - chance) * (1 / groups_per_class).sum())
    threshold = chance + max(MIN_GAIN_OVER_CHANCE, error_margin)
    results = []
    for feature, values in _extract_features(samples, image_stats).items():
        score = _cross_validate_lookup_table(_encode_categories(values), labels, folds)
        results.append(
            {
                "feature": feature,
                "balanced_accuracy": round(score, 4),
                "chance": round(float(chance), 4),
                "warning": bool(score > threshold),
            }
        )
    return sorted(results, key=lambda result: -result["balanced_accuracy"])


def _extract_features(
    samples: Sequence[Sample], image_stats: Sequence[ImageStats]
) -> dict[str, list[Hashable]]:
    """Return each categorical feature's values, by the name that audit.json stores."""
    features: dict[str, list[Hashable]] = {
        "image size": [
            (_quantize_size(stats.width), _quantize_size(stats.height)) for stats in image_stats
        ],
        "file format": [stats.format for stats in image_stats],
        "border": [
            (stats.border_intensity // 32, round(stats.border_fraction * 10))
            for stats in image_stats
        ],
    }
    extra_rows = [dict(sample.extras) for sample in samples]
    for column in dict.fromkeys(column for row in extra_rows for column in row):
        values: list[Hashable] = [row.get(column) for row in extra_rows]
        if len(set(values)) <= MAX_DISTINCT_VALUES:
            features[f"the column '{column}'"] = values
    return features


def _cross_validate_lookup_table(values: NDArray, labels: NDArray, folds: NDArray) -> float:
    """Return the held-out balanced accuracy. Tied classes are each predicted equally often."""
    class_count = labels.max() + 1
    sample_scores = np.zeros(len(labels))
    for fold in range(FOLD_COUNT):
        is_held_out = folds == fold
        likelihoods = np.zeros((values.max() + 1, class_count))
        np.add.at(likelihoods, (values[~is_held_out], labels[~is_held_out]), 1)
        likelihoods /= np.maximum(likelihoods.sum(0), 1)
        is_best = np.isclose(likelihoods, likelihoods.max(1, keepdims=True))
        predictions = is_best / is_best.sum(1, keepdims=True)
        sample_scores[is_held_out] = predictions[values[is_held_out], labels[is_held_out]]
    return float(np.mean(np.bincount(labels, sample_scores) / np.bincount(labels)))


def _quantize_size(size: int) -> int:
    """Return the index of a logarithmic bin that is about 10% wide."""
    return round(8 * math.log2(size))


def _encode_categories(values: Sequence[Hashable]) -> NDArray[np.int64]:
    """Replace each value with an integer code, assigned in order of first appearance."""
    codes: dict[Hashable, int] = {}
    return np.array([codes.setdefault(value, len(codes)) for value in values])
