"""Wider confidence intervals for test sets in which a class has only a few patients.

Every bootstrap resample that contains a class's only patient has the same recall for that class,
so the bootstrap underestimates the variance of each metric that depends on it. The recall's
interval is propagated instead, by the method of variance estimates recovery (MOVER; Zou and
Donner, 2008).
"""

import numpy as np
from numpy.typing import NDArray

from bubblenet.metrics.labelled_predictions import Array
from bubblenet.metrics.patient_statistics import PatientStatistics, StatisticTotals, compute_metrics

Intervals = dict[str, tuple[Array, Array]]  # Lower and upper bounds, by metric.


def find_rare_classes(statistics: PatientStatistics, max_patients: int = 3) -> NDArray[np.intp]:
    """Return the indices of the classes that have between 1 and `max_patients` patients."""
    patient_counts = (statistics["label_counts"] > 0).sum(0)
    return np.flatnonzero((patient_counts > 0) & (patient_counts <= max_patients))


def widen_for_rare_classes(
    intervals: Intervals,
    totals: StatisticTotals,
    rare_classes: NDArray[np.intp],
    positive_index: int | None,
) -> Intervals:
    """Extend each interval to the values implied by the recall intervals of `rare_classes`."""
    estimates = compute_metrics(totals, positive_index)
    scenarios = [
        compute_metrics(_replace_recalls(totals, rare_classes, bound[rare_classes]), positive_index)
        for bound in intervals["recall"]
    ]
    class_count = np.count_nonzero(totals["label_counts"])
    widened = {}
    for name, (low, high) in intervals.items():
        (estimate,) = estimates[name]
        shifts = np.array([scenario[name] - estimate for scenario in scenarios])
        if name == "auc":  # AUC depends on ranks, so the per-class AUC interval is propagated.
            shifts[..., -1] = (np.array([low, high]) - estimate)[:, rare_classes] / class_count
        shifts = np.nan_to_num(shifts)
        lower_margin = np.linalg.norm(shifts.min(0).clip(max=0), axis=0)
        upper_margin = np.linalg.norm(shifts.max(0).clip(min=0), axis=0)
        widened[name] = (
            np.minimum(low, estimate - lower_margin),
            np.maximum(high, estimate + upper_margin),
        )
    # Accuracy weights each class by its size, which does vary between resamples.
    return widened | {"accuracy": intervals["accuracy"]}


def _replace_recalls(
    totals: StatisticTotals, classes: NDArray[np.intp], recalls: Array
) -> StatisticTotals:
    """Return a row of totals for each of `classes`, in which only that class's recall differs."""
    (label_counts,) = totals["label_counts"]
    (true_positives,) = totals["true_positives"]
    (prediction_counts,) = totals["prediction_counts"]
    is_target = classes[:, None] == np.arange(len(label_counts))
    changes = (recalls * label_counts[classes] - true_positives[classes])[:, None]
    # Added true positives are subtracted from the other classes' false positives. Added errors
    # are distributed over the other classes by size.
    false_positives = prediction_counts - true_positives
    fractions = np.where(changes > 0, false_positives, label_counts + 1) * ~is_target
    fractions /= np.maximum(fractions.sum(1, keepdims=True), 1)
    repeated = {name: np.repeat(total, len(classes), axis=0) for name, total in totals.items()}
    return repeated | {
        "true_positives": true_positives + changes * is_target,
        "prediction_counts": prediction_counts + changes * (is_target - fractions),
    }
