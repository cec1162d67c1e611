"""95% confidence intervals from a cluster bootstrap over patients.

Percentile intervals would be too narrow: with 25 patients of unequal size and few errors, their
coverage is about 80%. The bootstrap therefore only estimates a variance, which sets the width of
a beta or gamma interval, as in Korn and Graubard (1998) for survey data.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import special

from bubblenet.metrics.labelled_predictions import Array
from bubblenet.metrics.patient_statistics import (
    RATE_METRICS,
    PatientStatistics,
    compute_calibration_error,
    compute_metrics,
    generate_bootstrap_batches,
    sum_statistics,
)
from bubblenet.metrics.rare_classes import Intervals, find_rare_classes, widen_for_rare_classes
from bubblenet.metrics.scores import MIN_PROBABILITY, Labels

RESAMPLE_COUNT = 1000
TAIL_PROBABILITY = 0.025
# Errors concentrate in a few patients, and a small sample often contains none of those. Each bound
# therefore includes a worst-case or best-case pseudo-patient with this weight.
PSEUDO_PATIENT_WEIGHT = 0.1
# For a proportion of images, the weight is this coefficient times sqrt(patients), and decreases to
# 0 at one image per patient. Both constants were tuned by simulation.
PROPORTION_PSEUDO_PATIENT_COEFFICIENT = 0.013
# The losses of the worst-case pseudo-patient.
WORST_CASE_LOSSES = {"log_loss": 3.0, "brier": 1.5, "calibration_error": 1.0}
SIGNED_METRICS = ("mcc", "kappa")  # Their range is [-1, 1].


def compute_intervals(
    statistics: PatientStatistics,
    resample_count: int = RESAMPLE_COUNT,
    positive_index: int | None = None,
) -> Intervals:
    """Compute the lower and upper bounds of every metric of `compute_metrics`."""
    totals = sum_statistics(statistics)
    image_count = totals["label_counts"].sum()
    class_count = totals["label_counts"].shape[1]
    effective_counts = compute_effective_patient_counts(statistics, positive_index)
    metric_batches, calibration_noise = _run_bootstrap(statistics, resample_count, positive_index)
    proportion_weight = _compute_pseudo_patient_weight(
        effective_counts["accuracy"][-1], image_count
    )
    max_losses: dict[str, Any] = {
        "log_loss": -np.log(MIN_PROBABILITY),
        "calibration_error": 1,
        "brier": [1] * class_count + [2 if class_count > 2 else 1],
    }
    intervals = {}
    for name, (estimate,) in compute_metrics(totals, positive_index).items():
        patient_counts = effective_counts[name]
        resampled_values = (batch[name] for batch in metric_batches)
        variance = compute_bootstrap_variance(resampled_values, patient_counts)
        if name in WORST_CASE_LOSSES:
            low, high = _compute_gamma_bounds(
                estimate, variance, patient_counts, WORST_CASE_LOSSES[name]
            )
            high = np.minimum(high, max_losses[name])
        elif name in SIGNED_METRICS:
            bounds = _compute_beta_bounds(
                (estimate + 1) / 2, variance / 4, patient_counts, proportion_weight
            )
            low, high = (2 * bound - 1 for bound in bounds)
        else:
            # A single image can lower an AUC substantially, so it gets the constant weight.
            weight = PSEUDO_PATIENT_WEIGHT if name == "auc" else proportion_weight
            low, high = _compute_beta_bounds(estimate, variance, patient_counts, weight)
        if name == "calibration_error":  # Sampling noise in the bins biases it upwards.
            max_bias = np.quantile(calibration_noise, 1 - TAIL_PROBABILITY, axis=0)
            low = np.maximum(estimate - max_bias, 0)
        intervals[name] = np.minimum(low, estimate), np.maximum(high, estimate)
    rare_classes = find_rare_classes(statistics)
    if len(rare_classes):
        return widen_for_rare_classes(intervals, totals, rare_classes, positive_index)
    return intervals


def compute_proportion_interval(
    is_success: NDArray[np.bool_], groups: Labels
) -> tuple[float, float]:
    """Compute the interval for the mean of `is_success`. `groups` are patient indices from 0."""
    success_counts = np.bincount(groups, is_success)
    image_counts = np.bincount(groups)
    resampled_proportions = (
        (weights @ success_counts / (weights @ image_counts))[:, None]
        for weights in generate_bootstrap_batches(len(image_counts), RESAMPLE_COUNT)
    )
    proportion = is_success.mean(keepdims=True)
    patient_counts = _compute_effective_sample_size(image_counts[:, None])
    variance = compute_bootstrap_variance(resampled_proportions, patient_counts)
    weight = _compute_pseudo_patient_weight(patient_counts[0], len(is_success))
    low, high = _compute_beta_bounds(proportion, variance, patient_counts, weight)
    return float(min(low[0], proportion[0])), float(max(high[0], proportion[0]))


def compute_bootstrap_variance(batches: Iterable[Array], patient_counts: Array) -> Array:
    """Compute the variance over resamples, corrected for its bias of (n - 1) / n for n patients."""
    variance = np.ma.masked_invalid(np.concatenate(list(batches))).var(0).filled(0)
    return variance * patient_counts / compute_degrees_of_freedom(patient_counts)


def compute_degrees_of_freedom(patient_counts: Array) -> Array:
    return np.maximum(patient_counts - 1, 0.5)


def compute_t_quantile(patient_counts: Array) -> Array:
    """Compute the critical value of Student's t for a two-sided 95% interval."""
    return special.stdtrit(compute_degrees_of_freedom(patient_counts), 1 - TAIL_PROBABILITY)


def compute_effective_patient_counts(
    statistics: PatientStatistics, positive_index: int | None = None
) -> dict[str, Array]:
    """Compute each metric's effective sample size in patients, by class and then overall."""
    positives = statistics["label_counts"].toarray()
    predicted_positives = statistics["prediction_counts"].toarray()
    true_positives = statistics["true_positives"].toarray()
    image_counts = positives.sum(1, keepdims=True)
    is_present = positives.any(0)
    (overall_size,) = _compute_effective_sample_size(image_counts)

    def compute_sizes(denominators: Array) -> Array:
        """Return the effective size for each class, and then for the macro average."""
        class_sizes = _compute_effective_sample_size(denominators)
        macro_size = is_present.sum() ** 2 / (1 / class_sizes[is_present]).sum()
        return np.r_[class_sizes, min(macro_size, overall_size)]

    positive_sizes = compute_sizes(positives)
    negative_sizes = compute_sizes(image_counts - positives)
    predicted_sizes = compute_sizes(predicted_positives)
    union_sizes = compute_sizes(positives + predicted_positives - true_positives)
    min_sizes = np.minimum(positive_sizes, negative_sizes)
    overall_sizes = np.full(len(positive_sizes), overall_size)
    sizes = {
        **dict.fromkeys(("accuracy", "brier", "calibration_error"), overall_sizes),
        **dict.fromkeys(("recall", "miss_rate"), positive_sizes),
        **dict.fromkeys(("precision", "false_discovery_rate"), predicted_sizes),
        **dict.fromkeys(("f1", "critical_success_index"), union_sizes),
        **dict.fromkeys(("balanced_accuracy", "auc"), min_sizes),
        **dict.fromkeys(SIGNED_METRICS, np.r_[min_sizes[:-1], overall_size]),
        "specificity": negative_sizes,
        "npv": compute_sizes(image_counts - predicted_positives),
        "log_loss": np.r_[positive_sizes[:-1], overall_size],
    }
    if len(is_present) == 2:  # These metrics are then equal for both classes and overall.
        symmetric_metrics = ("balanced_accuracy", "auc", *SIGNED_METRICS)
        sizes |= dict.fromkeys(symmetric_metrics, np.full(3, min_sizes[0]))
    if positive_index is not None:
        for name in RATE_METRICS:
            sizes[name] = np.r_[sizes[name][:-1], sizes[name][positive_index]]
    return sizes


def _run_bootstrap(
    statistics: PatientStatistics, resample_count: int, positive_index: int | None
) -> tuple[list[dict[str, Array]], Array]:
    """Return the metrics of each batch of resamples, and the calibration error of their noise."""
    totals = sum_statistics(statistics)
    observed_gaps = totals["calibration_gaps"] / totals["label_counts"].sum()
    metric_batches = []
    noise_batches = []
    for weights in generate_bootstrap_batches(statistics["label_counts"].shape[0], resample_count):
        resampled = sum_statistics(statistics, weights)
        metric_batches.append(compute_metrics(resampled, positive_index))
        gaps = resampled["calibration_gaps"] / resampled["label_counts"].sum(1)[:, None]
        noise_batches.append(compute_calibration_error(gaps - observed_gaps, np.ones(1)))
    return metric_batches, np.concatenate(noise_batches)


def _compute_effective_sample_size(weights: Any) -> Array:
    """Compute Kish's (1965) effective sample size for each column of `weights`, at least 1."""
    return np.maximum(weights.sum(0) ** 2 / np.maximum((weights**2).sum(0), 1), 1)


def _compute_variance_inflation(patient_counts: Array) -> Array:
    """Compute (t / z) ** 2, which accounts for the uncertainty of an estimated variance."""
    return (compute_t_quantile(patient_counts) / special.ndtri(1 - TAIL_PROBABILITY)) ** 2


def _compute_pseudo_patient_weight(patient_count: float, image_count: float) -> float:
    max_weight = PROPORTION_PSEUDO_PATIENT_COEFFICIENT * patient_count**0.5
    return max_weight * (1 - patient_count / image_count)


def _compute_beta_bounds(
    proportion: Array, variance: Array, patient_counts: Array, pseudo_patient_weight: float
) -> tuple[Array, Array]:
    """Compute a Jeffreys interval at the effective sample size that `variance` implies."""
    inflation = _compute_variance_inflation(patient_counts)

    def compute_lower_bound(p: Array) -> Array:
        pseudo_variance = pseudo_patient_weight * p**2 / patient_counts + 1e-12
        total_variance = variance + pseudo_variance / patient_counts
        size = (p * (1 - p) + pseudo_variance) / total_variance / inflation
        return special.betaincinv(p * size + 0.5, (1 - p) * size + 0.5, TAIL_PROBABILITY)

    proportion = proportion.clip(0, 1)
    return compute_lower_bound(proportion), 1 - compute_lower_bound(1 - proportion)


def _compute_gamma_bounds(
    loss: Array, variance: Array, patient_counts: Array, worst_case_loss: float
) -> tuple[Array, Array]:
    """Compute an interval for a non-negative loss from a moment-matched gamma distribution."""
    inflation = _compute_variance_inflation(patient_counts)

    def compute_bound(pseudo_patient_loss: float, quantile: float) -> Array:
        mean = loss + PSEUDO_PATIENT_WEIGHT * pseudo_patient_loss / patient_counts + 1e-12
        max_shift = np.maximum(pseudo_patient_loss, loss) / patient_counts
        pseudo_variance = PSEUDO_PATIENT_WEIGHT * max_shift**2 + 1e-24
        scale = inflation * (variance + pseudo_variance) / mean
        shape = mean / scale
        # For a small shape, the Jeffreys prior of 0.5 would put the lower bound above the mean.
        prior = np.minimum(shape, 0.5) if quantile < 0.5 else 0.5
        return scale * special.gammaincinv(shape + prior, quantile)

    return compute_bound(0, TAIL_PROBABILITY), compute_bound(worst_case_loss, 1 - TAIL_PROBABILITY)
