"""The objectives that hyperparameter search and ensemble selection minimise.

They are implemented in numpy because they are evaluated thousands of times, and scikit-learn's
input validation costs 50 times as much as the computation.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

Labels = NDArray[np.int64]
Probabilities = NDArray[np.float64]

MIN_PROBABILITY = float(np.finfo(float).eps)


def compute_log_loss(labels: Labels, probabilities: Probabilities) -> float:
    true_class_probabilities = probabilities[np.arange(len(labels)), labels]
    return float(-np.log(np.maximum(true_class_probabilities, MIN_PROBABILITY)).mean())


def compute_accuracy(labels: Labels, probabilities: Probabilities) -> float:
    return float((probabilities.argmax(1) == labels).mean())


def compute_balanced_accuracy(labels: Labels, probabilities: Probabilities) -> float:
    label_counts, _, true_positives = _count_by_class(labels, probabilities)
    return float(np.mean(true_positives / label_counts))


def compute_macro_f1(labels: Labels, probabilities: Probabilities) -> float:
    label_counts, prediction_counts, true_positives = _count_by_class(labels, probabilities)
    return float(np.mean(2 * true_positives / (label_counts + prediction_counts)))


def compute_auc(labels: Labels, probabilities: Probabilities) -> float:
    """Compute the macro-averaged one-vs-rest ROC AUC, or 0.5 if `labels` has only one class."""
    classes, positive_counts = np.unique(labels, return_counts=True)
    if len(classes) < 2:
        return 0.5
    from scipy import stats  # A top-level import would add a second to each worker's start-up.

    ranks = stats.rankdata(probabilities[:, classes], axis=0)
    rank_sums = (ranks * (labels[:, None] == classes)).sum(0)
    u_statistics = rank_sums - positive_counts * (positive_counts + 1) / 2
    return float(np.mean(u_statistics / (positive_counts * (len(labels) - positive_counts))))


def _count_by_class(labels: Labels, probabilities: Probabilities) -> Labels:
    """Return the label, prediction and true-positive counts of each class in `labels`."""
    predicted_labels = probabilities.argmax(1)
    class_count = probabilities.shape[1]
    label_arrays = (labels, predicted_labels, labels[predicted_labels == labels])
    counts = np.array([np.bincount(array, minlength=class_count) for array in label_arrays])
    return counts[:, counts[0] > 0]


SCORE_FUNCTIONS: dict[str, Callable[[Labels, Probabilities], float]] = {
    "accuracy": compute_accuracy,
    "balanced_accuracy": compute_balanced_accuracy,
    "macro_f1": compute_macro_f1,
    "auc": compute_auc,
    "log_loss": compute_log_loss,
}


def compute_objective_loss(objective: str, labels: Labels, probabilities: Probabilities) -> float:
    """Compute `objective` as a loss to minimise: the log loss, or 1 minus any other score."""
    score = SCORE_FUNCTIONS[objective](labels, probabilities)
    return score if objective == "log_loss" else 1 - score
