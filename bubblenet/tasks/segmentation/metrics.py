"""Segmentation metrics: the Dice coefficient, the Hausdorff distance, and their intervals."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bubblenet.metrics.intervals import compute_t_quantile
from bubblenet.metrics.labelled_predictions import Array
from bubblenet.metrics.scores import Labels

Region = NDArray[np.bool_]

# The diagonal of a BraTS volume, which the BraTS challenge also assigns to a missed region.
MISSED_REGION_DISTANCE_MM = 373.13
MAX_SCORES = {"dice": 1.0, "hausdorff95": math.inf}
WORST_SCORES = {"dice": 0.0, "hausdorff95": MISSED_REGION_DISTANCE_MM}


def compute_dice(target: Region, prediction: Region) -> float:
    """Compute the Dice coefficient, which is 1 if both regions are empty."""
    cardinality = np.count_nonzero(target) + np.count_nonzero(prediction)
    return float(2 * np.count_nonzero(target & prediction) / cardinality) if cardinality else 1.0


def compute_hausdorff95(target: Region, prediction: Region, spacing: Sequence[float]) -> float:
    """Compute the larger of the two directed 95th-percentile surface distances, in millimetres.

    The result is 0 if both regions are empty, and `MISSED_REGION_DISTANCE_MM` if only one is.
    """
    if not (target.any() and prediction.any()):
        return MISSED_REGION_DISTANCE_MM if target.any() or prediction.any() else 0.0
    import torch
    from monai.metrics import compute_hausdorff_distance

    # MONAI triggers its own deprecation warnings.
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        distance = compute_hausdorff_distance(
            torch.from_numpy(np.array(prediction))[None, None],
            torch.from_numpy(np.array(target))[None, None],
            include_background=True,
            percentile=95,
            spacing=spacing,
        )
    return float(distance)


def summarize_cases(cases: list[dict[str, Any]], patients: Labels) -> dict[str, Any]:
    """Return `cases` with the mean, interval and median of each metric in each region."""
    summary: dict[str, Any] = {"cases": cases}
    for metric, max_score in MAX_SCORES.items():
        for region in cases[0].get(metric, ()):
            scores = np.array([case[metric][region] for case in cases])
            statistics = summarize_by_patient(scores, patients, max_score, WORST_SCORES[metric])
            for name, value in statistics.items():
                key = metric if name == "mean" else f"{metric}_{name}"
                summary.setdefault(key, {})[region] = value
    return summary


def summarize_by_patient(
    scores: Array, patients: Labels, max_score: float, worst_score: float | None = None
) -> dict[str, Any]:
    """Return the mean and median over cases, and a t interval with patients as clusters.

    A missed region gets `worst_score`. A small sample often has no such case, so that end of the
    interval adds the variance of two such patients, which approximates the rule of three.
    """
    mean = float(scores.mean())
    patient_count = int(patients.max()) + 1
    interval = None
    if patient_count > 1:
        sum_of_squares = (np.bincount(patients, scores - mean) ** 2).sum()
        total_variance = sum_of_squares * patient_count / (patient_count - 1)
        variances = np.full(2, total_variance / len(scores) ** 2)  # For the lower and upper end.
        if worst_score is not None:
            variances[int(worst_score > mean)] += 2 * ((worst_score - mean) / patient_count) ** 2
        quantile = compute_t_quantile(np.array([patient_count]))
        lower_margin, upper_margin = (quantile * np.sqrt(variances)).tolist()
        interval = [max(mean - lower_margin, 0.0), min(mean + upper_margin, max_score)]
    return {"mean": mean, "ci": interval, "median": float(np.median(scores))}
