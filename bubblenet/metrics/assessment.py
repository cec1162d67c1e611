"""The reported metrics: by image and by patient, for each class and each subgroup."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from sklearn import metrics

from bubblenet.metrics.intervals import compute_intervals
from bubblenet.metrics.labelled_predictions import Array, LabelledPredictions
from bubblenet.metrics.patient_statistics import (
    RATE_METRICS,
    PatientStatistics,
    compute_metrics,
    compute_patient_statistics,
    sum_statistics,
)
from bubblenet.metrics.scores import compute_auc

# Maps `<metric>` to its value and `<metric>_ci` to its interval. Both are None if it is undefined.
MetricReport = dict[str, Any]

HEADLINE_METRICS = ("accuracy", "f1", "auc", "log_loss", "calibration_error")


def assess_predictions(predictions: LabelledPredictions, has_patient_ids: bool) -> MetricReport:
    """Compute the image-level report, with the nested reports `by_patient` and `by_subgroup`."""

    def assess_subset(subset: LabelledPredictions) -> MetricReport:
        patient_report = None
        if has_patient_ids:
            patient_report = compute_metric_report(subset.aggregate_by_patient())
            patient_report["mixed"] = subset.count_mixed_label_patients()
        return compute_metric_report(subset) | {"by_patient": patient_report}

    subgroup_reports = {
        column: {
            str(name): assess_subset(predictions.select_rows(names == name))
            for name in np.unique(names)
        }
        for column, names in predictions.subgroups.items()
    }
    return assess_subset(predictions) | {"by_subgroup": subgroup_reports}


def compute_metric_report(predictions: LabelledPredictions) -> MetricReport:
    """Compute the confusion matrix and every metric with its interval, overall and by class."""
    statistics = compute_patient_statistics(predictions)
    estimates = compute_point_estimates(predictions, statistics)
    intervals = compute_intervals(statistics, positive_index=predictions.positive_index)

    def build_column_report(column: int) -> MetricReport:
        report: MetricReport = {}
        for name, values in estimates.items():
            estimate = float(values[column])
            is_defined = np.isfinite(estimate)
            bounds = [float(bound[column]) for bound in intervals[name]]
            low, _, high = sorted([estimate, *bounds])
            report[name] = estimate if is_defined else None
            report[f"{name}_ci"] = [low, high] if is_defined else None
        return report

    classes = range(predictions.probabilities.shape[1])
    confusion_matrix = metrics.confusion_matrix(
        predictions.labels, predictions.predicted_labels, labels=classes
    )
    return build_column_report(-1) | {
        "cases": len(predictions),
        "groups": int(predictions.groups.max()) + 1,
        "confusion": confusion_matrix.tolist(),
        "by_class": [build_column_report(class_index) for class_index in classes],
    }


def compute_headline_metrics(
    predictions: LabelledPredictions, names: Sequence[str] = HEADLINE_METRICS
) -> MetricReport:
    """Compute the overall metrics in `names` without intervals, for a table of many models."""
    totals = sum_statistics(compute_patient_statistics(predictions))
    estimates = {
        name: float(values[0, -1])
        for name, values in compute_metrics(totals, predictions.positive_index).items()
    }
    if np.isfinite(estimates["auc"]):  # Replace the binned approximation.
        estimates["auc"] = compute_auc(predictions.labels, predictions.probabilities)
    return {name: estimates[name] if np.isfinite(estimates[name]) else None for name in names}


def compute_point_estimates(
    predictions: LabelledPredictions, statistics: PatientStatistics | None = None
) -> dict[str, Array]:
    """Compute every metric for each class and then overall. An undefined value is NaN.

    Values come from scikit-learn where it implements the metric, and otherwise from `statistics`.
    """
    totals = sum_statistics(statistics or compute_patient_statistics(predictions))
    estimates = {name: values[0] for name, values in compute_metrics(totals).items()}
    by_class, overall = _compute_sklearn_metrics(predictions)
    present_classes = np.unique(predictions.labels)
    for name, overall_value in overall.items():
        columns = [*present_classes, -1] if name in by_class else [-1]
        sklearn_values = np.r_[by_class.get(name, []), overall_value]
        is_undefined = np.isnan(estimates[name][columns])
        estimates[name][columns] = np.where(is_undefined, np.nan, sklearn_values)
    if predictions.positive_index is not None:
        for name in RATE_METRICS:
            estimates[name][-1] = estimates[name][predictions.positive_index]
    return estimates


def _compute_sklearn_metrics(
    predictions: LabelledPredictions,
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the metrics of each class that occurs in the labels, and the overall metrics."""
    labels = predictions.labels
    predicted_labels = predictions.predicted_labels
    probabilities = predictions.probabilities
    present_classes = np.unique(labels)
    classes = range(probabilities.shape[1])
    options = {"labels": present_classes, "average": None, "zero_division": 0}
    with warnings.catch_warnings(action="ignore"):  # scikit-learn warns about undefined metrics.
        precision, recall, f1, _ = metrics.precision_recall_fscore_support(
            labels, predicted_labels, **options
        )
        by_class = {
            "precision": precision,
            "recall": recall,
            "f1": f1,
            "critical_success_index": metrics.jaccard_score(labels, predicted_labels, **options),
            "auc": [
                metrics.roc_auc_score(labels == class_index, probabilities[:, class_index])
                for class_index in present_classes
            ],
        }
        overall = {name: np.mean(values) for name, values in by_class.items()} | {
            "accuracy": metrics.accuracy_score(labels, predicted_labels),
            "balanced_accuracy": metrics.balanced_accuracy_score(labels, predicted_labels),
            "mcc": metrics.matthews_corrcoef(labels, predicted_labels),
            "kappa": metrics.cohen_kappa_score(labels, predicted_labels),
            "log_loss": metrics.log_loss(labels, probabilities, labels=classes),
            "brier": metrics.brier_score_loss(labels, probabilities, labels=classes),
        }
    return by_class, overall
