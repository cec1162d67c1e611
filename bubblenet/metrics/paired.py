"""Paired comparison of two models on the same images, clustered by patient.

A difference must pass two tests: Student's t with a cluster-bootstrap variance, and a permutation
test that swaps the models within patients. The p-value is the larger of the two, and the interval
contains every difference that either test accepts, so it excludes 0 exactly when p < 0.05.
"""

import math
from typing import Any

import numpy as np
from scipy import special

from bubblenet.metrics.assessment import compute_point_estimates
from bubblenet.metrics.intervals import (
    PSEUDO_PATIENT_WEIGHT,
    RESAMPLE_COUNT,
    TAIL_PROBABILITY,
    WORST_CASE_LOSSES,
    compute_bootstrap_variance,
    compute_degrees_of_freedom,
    compute_effective_patient_counts,
    compute_t_quantile,
)
from bubblenet.metrics.labelled_predictions import Array, LabelledPredictions
from bubblenet.metrics.patient_statistics import (
    RESAMPLE_BATCH_SIZE,
    PatientStatistics,
    StatisticTotals,
    compute_metrics,
    compute_patient_statistics,
    generate_bootstrap_batches,
    sum_statistics,
)
from bubblenet.metrics.rare_classes import find_rare_classes
from bubblenet.metrics.scores import MIN_PROBABILITY

COMPARED_METRICS = ("accuracy", "balanced_accuracy", "f1", "auc", "log_loss", "brier")
MACRO_AVERAGED_METRICS = ("balanced_accuracy", "f1", "auc")
MAX_DIFFERENCES = {"log_loss": -math.log(MIN_PROBABILITY), "brier": 2.0}  # 1 for other metrics.
PERMUTATION_COUNT = 2000
ROUNDING_TOLERANCE = 1e-12


def compute_paired_differences(
    first: LabelledPredictions, second: LabelledPredictions
) -> dict[str, dict[str, Any]]:
    """Compute `first` minus `second` for each metric, with a 95% interval and two-sided p-value.

    For accuracy with one image per patient, the permutation test is McNemar's exact test.
    """
    positive_index = first.positive_index
    patient_count = int(first.groups.max()) + 1
    first_statistics = compute_patient_statistics(first)
    second_statistics = compute_patient_statistics(second)

    def compute_differences(weights: Array | None = None) -> dict[str, Array]:
        first_totals = sum_statistics(first_statistics, weights)
        second_totals = sum_statistics(second_statistics, weights)
        return _subtract_metrics(first_totals, second_totals, positive_index)

    observed = compute_differences()
    resampled = [
        compute_differences(weights)
        for weights in generate_bootstrap_batches(patient_count, RESAMPLE_COUNT)
    ]
    permuted, sign_means = _permute_models(first_statistics, second_statistics, positive_index)
    first_estimates = compute_point_estimates(first, first_statistics)
    second_estimates = compute_point_estimates(second, second_statistics)
    effective_counts = compute_effective_patient_counts(first_statistics, positive_index)
    class_count = len(np.unique(first.labels))
    rare_sizes = effective_counts["recall"][find_rare_classes(first_statistics)] * class_count
    results = {}
    for name in COMPARED_METRICS:
        difference = float(first_estimates[name][-1] - second_estimates[name][-1])
        if not math.isfinite(difference):
            continue
        sample_size = effective_counts[name][-1:]
        # Add a pseudo-patient, since models that agree on this sample may differ on new patients.
        max_shift = WORST_CASE_LOSSES.get(name, 1.0) / sample_size
        pseudo_variance = PSEUDO_PATIENT_WEIGHT * max_shift**2
        if name in MACRO_AVERAGED_METRICS:  # The bootstrap underestimates a rare class's variance.
            pseudo_variance += PSEUDO_PATIENT_WEIGHT * (1 / rare_sizes**2).sum()
        variance = compute_bootstrap_variance((batch[name] for batch in resampled), sample_size)
        standard_error = np.sqrt(variance + pseudo_variance)
        margin = float((compute_t_quantile(sample_size) * standard_error)[0])
        permutation_p, low, high = _invert_permutation_test(
            observed[name].item(), permuted[name], sign_means
        )
        max_difference = MAX_DIFFERENCES.get(name, 1.0)
        interval = [
            max(min(low, difference - margin), -max_difference),
            min(max(high, difference + margin), max_difference),
        ]
        results[name] = {
            "difference": difference,
            "ci": interval if patient_count > 1 else None,
            "p": max(permutation_p, compute_t_test_p(difference, margin, sample_size)),
        }
    return results


def compute_t_test_p(difference: float, margin: float, patient_counts: Array) -> float:
    """Compute the two-sided p-value that matches the 95% t interval `difference` ± `margin`."""
    statistic = abs(difference) / margin * compute_t_quantile(patient_counts)
    return float(2 * special.stdtr(compute_degrees_of_freedom(patient_counts), -statistic)[0])


def _permute_models(
    first: PatientStatistics, second: PatientStatistics, positive_index: int | None
) -> tuple[dict[str, Array], Array]:
    """Return each permutation's differences, and its mean sign over images (-1 if swapped)."""
    rng = np.random.default_rng(0)
    first_totals = sum_statistics(first)
    second_totals = sum_statistics(second)
    patient_changes = {name: second[name] - first[name] for name in first}
    image_counts = first["label_counts"].sum(1)
    batches = []
    sign_means = []
    for _ in range(PERMUTATION_COUNT // RESAMPLE_BATCH_SIZE):
        is_swapped = rng.integers(2, size=(RESAMPLE_BATCH_SIZE, len(image_counts))).astype(float)
        changes = sum_statistics(patient_changes, is_swapped)
        first_permuted = {name: first_totals[name] + changes[name] for name in changes}
        second_permuted = {name: second_totals[name] - changes[name] for name in changes}
        batches.append(_subtract_metrics(first_permuted, second_permuted, positive_index))
        sign_means.append(1 - 2 * (is_swapped @ image_counts) / image_counts.sum())
    permuted = {
        name: np.concatenate([batch[name][:, 0] for batch in batches]) for name in COMPARED_METRICS
    }
    return permuted, np.concatenate(sign_means)


@np.errstate(divide="ignore", invalid="ignore")
def _invert_permutation_test(
    observed: float, permuted: Array, sign_means: Array
) -> tuple[float, float, float]:
    """Return the p-value, and the lowest and highest shift that the test accepts.

    Under a shift d, a permutation is as extreme as the data if
    |permuted - d * sign_mean| >= |observed - d|, which holds between two roots around `observed`.
    """
    is_extreme = np.abs(permuted) >= abs(observed) - ROUNDING_TOLERANCE
    p_value = (int(is_extreme.sum()) + 1) / (len(permuted) + 1)
    roots = np.array(
        [(observed - permuted) / (1 - sign_means), (observed + permuted) / (1 + sign_means)]
    )
    roots[np.abs(roots) < 1e3 * ROUNDING_TOLERANCE] = 0
    is_always_extreme = np.abs(sign_means) == 1
    lower_roots = np.sort(np.where(is_always_extreme, -np.inf, roots.min(0)))
    upper_roots = np.sort(np.where(is_always_extreme, np.inf, roots.max(0)))
    min_extreme_count = math.ceil(2 * TAIL_PROBABILITY * (len(permuted) + 1)) - 1
    low = float(lower_roots[min_extreme_count - 1])
    high = float(upper_roots[-min_extreme_count])
    return p_value, low, high


def _subtract_metrics(
    first: StatisticTotals, second: StatisticTotals, positive_index: int | None
) -> dict[str, Array]:
    first_metrics = compute_metrics(first, positive_index)
    second_metrics = compute_metrics(second, positive_index)
    return {name: (first_metrics[name] - second_metrics[name])[:, -1:] for name in COMPARED_METRICS}
