"""Metrics as functions of per-patient sufficient statistics.

The statistics are additive over patients, so a bootstrap resample is one matrix product.

A metric is an array with a row for each resample, a column for each class (one-vs-rest), and a
last column with the overall value. The overall value of a rate is that of the positive class if
there is one, and otherwise the macro average.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from scipy import sparse, stats

from bubblenet.metrics.bootstrap import draw_bootstrap_weights
from bubblenet.metrics.labelled_predictions import Array, LabelledPredictions
from bubblenet.metrics.scores import MIN_PROBABILITY, Labels

PatientStatistics = Mapping[str, sparse.csr_array]  # Each array has a row for each patient.
StatisticTotals = Mapping[str, Array]  # Each array has a row for each resample.

CONFIDENCE_BIN_COUNT = 10
# Enough to estimate the variance of an AUC. Its point estimate is computed without binning.
MAX_RANK_BIN_COUNT = 256
RESAMPLE_BATCH_SIZE = 100
RATE_METRICS = (
    "precision",
    "recall",
    "f1",
    "specificity",
    "npv",
    "miss_rate",
    "false_discovery_rate",
    "critical_success_index",
)


def assign_confidence_bins(probabilities: Array) -> Labels:
    """Return the index of each probability's equal-width calibration bin."""
    scaled = probabilities * CONFIDENCE_BIN_COUNT
    return np.minimum(scaled, CONFIDENCE_BIN_COUNT - 1).astype(np.int64)


def compute_patient_statistics(predictions: LabelledPredictions) -> PatientStatistics:
    """Compute each patient's sufficient statistics for all metrics of `compute_metrics`."""
    labels = predictions.labels
    groups = predictions.groups
    predicted_labels = predictions.predicted_labels
    probabilities = predictions.probabilities
    class_count = probabilities.shape[1]
    one_hot_labels = np.eye(class_count)[labels]

    def sum_by_patient(columns: Any, values: Any, column_count: int) -> sparse.csr_array:
        rows, columns, values = np.broadcast_arrays(groups[:, None], columns, values)
        entries = values.ravel().astype(float), (rows.ravel(), columns.ravel())
        return sparse.csr_array(entries, shape=(groups.max() + 1, column_count))

    is_correct = predicted_labels == labels
    true_class_probabilities = (probabilities * one_hot_labels).sum(1, keepdims=True)
    log_losses = -np.log(np.maximum(true_class_probabilities, MIN_PROBABILITY))
    squared_errors = (probabilities - one_hot_labels) ** 2

    # Calibration has a column for each class, and a last one for the most probable class.
    confidences = np.c_[probabilities, probabilities.max(1)]
    outcomes = np.c_[one_hot_labels, probabilities.argmax(1) == labels]
    bin_offsets = CONFIDENCE_BIN_COUNT * np.arange(class_count + 1)
    confidence_bins = assign_confidence_bins(confidences) + bin_offsets

    rank_bin_count = min(MAX_RANK_BIN_COUNT, len(labels))
    ranks = stats.rankdata(probabilities, "min", axis=0).astype(np.int64) - 1
    rank_bins = ranks * rank_bin_count // len(labels) + rank_bin_count * np.arange(class_count)
    histogram_size = rank_bin_count * class_count
    return {
        "label_counts": sum_by_patient(labels[:, None], 1, class_count),
        "prediction_counts": sum_by_patient(predicted_labels[:, None], 1, class_count),
        "true_positives": sum_by_patient(labels[:, None], is_correct[:, None], class_count),
        "log_losses": sum_by_patient(labels[:, None], log_losses, class_count),
        "squared_errors": sum_by_patient(np.arange(class_count), squared_errors, class_count),
        "calibration_gaps": sum_by_patient(
            confidence_bins, confidences - outcomes, CONFIDENCE_BIN_COUNT * (class_count + 1)
        ),
        "positive_histograms": sum_by_patient(rank_bins, one_hot_labels, histogram_size),
        "negative_histograms": sum_by_patient(rank_bins, 1 - one_hot_labels, histogram_size),
    }


def sum_statistics(statistics: PatientStatistics, weights: Array | None = None) -> StatisticTotals:
    """Sum over patients. `weights` has shape (resamples, patients); the default is a row of 1s."""
    if weights is None:
        weights = np.ones((1, statistics["label_counts"].shape[0]))
    return {name: weights @ statistic for name, statistic in statistics.items()}


def generate_bootstrap_batches(patient_count: int, resample_count: int) -> Iterator[Array]:
    """Yield bootstrap weights of shape (RESAMPLE_BATCH_SIZE, patient_count), from a fixed seed."""
    rng = np.random.default_rng(0)
    for _ in range(resample_count // RESAMPLE_BATCH_SIZE):
        yield draw_bootstrap_weights(rng, patient_count, RESAMPLE_BATCH_SIZE).astype(float)


def compute_calibration_error(gaps: Array, sample_size: Array) -> Array:
    """Compute the expected calibration error from each bin's sum of confidence minus outcome."""
    return np.abs(gaps).reshape(len(gaps), -1, CONFIDENCE_BIN_COUNT).sum(2) / sample_size


@np.errstate(divide="ignore", invalid="ignore")
def compute_metrics(totals: StatisticTotals, positive_index: int | None = None) -> dict[str, Array]:
    """Compute every metric from summed statistics. An undefined value is NaN."""
    positives = totals["label_counts"]
    predicted_positives = totals["prediction_counts"]
    true_positives = totals["true_positives"]
    resample_count, class_count = positives.shape
    sample_size = _sum_over_classes(positives)
    is_present = positives > 0
    negatives = sample_size - positives
    predicted_negatives = sample_size - predicted_positives
    true_negatives = negatives - predicted_positives + true_positives

    def compute_macro_average(values: Array) -> Array:
        return _sum_over_classes(np.where(is_present, values, 0)) / _sum_over_classes(is_present)

    def append_macro_average(values: Array) -> Array:
        return np.c_[values, compute_macro_average(values)]

    recall = append_macro_average(true_positives / positives)
    specificity = append_macro_average(true_negatives / negatives)
    class_precision = true_positives / predicted_positives
    precision = np.c_[class_precision, compute_macro_average(np.nan_to_num(class_precision))]

    # The covariance and variances of the one-hot labels and predictions, times sample_size ** 2.
    covariance = true_positives * sample_size - positives * predicted_positives
    total_covariance = _sum_over_classes(covariance)
    label_variance = _sum_over_classes(positives * negatives)
    prediction_variance = _sum_over_classes(predicted_positives * predicted_negatives)

    positive_histograms = totals["positive_histograms"].reshape(resample_count, class_count, -1)
    negative_histograms = totals["negative_histograms"].reshape(resample_count, class_count, -1)
    negatives_below = negative_histograms.cumsum(2) - negative_histograms / 2
    u_statistics = (positive_histograms * negatives_below).sum(2)

    log_losses = totals["log_losses"]
    squared_errors = totals["squared_errors"]
    total_squared_error = _sum_over_classes(squared_errors)
    if class_count == 2:  # The binary Brier score counts only one of the two equal columns.
        total_squared_error = total_squared_error / 2

    correct_counts = np.c_[true_positives + true_negatives, _sum_over_classes(true_positives)]
    metrics = {
        "accuracy": correct_counts / sample_size,
        "balanced_accuracy": np.c_[(recall + specificity)[:, :-1] / 2, recall[:, -1]],
        "precision": precision,
        "recall": recall,
        "f1": append_macro_average(2 * true_positives / (positives + predicted_positives)),
        "specificity": specificity,
        "npv": append_macro_average(true_negatives / predicted_negatives),
        "miss_rate": 1 - recall,
        "false_discovery_rate": 1 - precision,
        "auc": append_macro_average(u_statistics / (positives * negatives)),
        "mcc": np.c_[
            covariance / np.sqrt(positives * negatives * predicted_positives * predicted_negatives),
            total_covariance / np.sqrt(label_variance * prediction_variance),
        ],
        "kappa": np.c_[
            2 * covariance / (positives * predicted_negatives + predicted_positives * negatives),
            total_covariance / _sum_over_classes(positives * predicted_negatives),
        ],
        "critical_success_index": append_macro_average(
            true_positives / (positives + predicted_positives - true_positives)
        ),
        "log_loss": np.c_[log_losses / positives, _sum_over_classes(log_losses) / sample_size],
        "brier": np.c_[squared_errors, total_squared_error] / sample_size,
        "calibration_error": compute_calibration_error(totals["calibration_gaps"], sample_size),
    }
    if positive_index is not None:
        for name in RATE_METRICS:
            metrics[name][:, -1] = metrics[name][:, positive_index]
    return metrics


def _sum_over_classes(values: Any) -> Array:
    return values.sum(1, keepdims=True)
