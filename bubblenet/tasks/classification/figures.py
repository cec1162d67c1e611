"""The figures of a classification result. Each is one panel with the width of a journal column."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray
from sklearn import metrics

from bubblenet.metrics.labelled_predictions import (
    LabelledPredictions,
    compute_group_means,
    encode_as_integers,
)
from bubblenet.metrics.patient_statistics import assign_confidence_bins
from bubblenet.report.result.panels import (
    FIGURE_WIDTH_INCHES,
    GUIDE_LINE_STYLE,
    MAX_LEGEND_ENTRIES,
    add_legend,
    create_panel,
)
from bubblenet.report.style import get_colour, get_line_style
from bubblenet.storage.summary import Summary

MAX_CLASS_NAME_LENGTH = 22
MAX_CLASSES_WITH_ZERO_ANNOTATIONS = 5  # A larger confusion matrix leaves its empty cells blank.
UNIT_AXIS_LIMITS = (-0.02, 1.02)


def create_figures(
    summary: Summary, predictions: LabelledPredictions
) -> Iterator[tuple[str, Figure]]:
    """Yield the figures of `predictions`, by file name."""
    class_names = [_truncate_class_name(name) for name in summary["classes"]]
    yield "confusion", _plot_confusion_matrix(predictions, class_names)
    yield "roc", _plot_roc_curves(predictions, class_names)
    yield "precision_recall", _plot_precision_recall_curves(predictions, class_names)
    yield "reliability", _plot_reliability_diagram(predictions)


def _truncate_class_name(name: str) -> str:
    """Remove the middle of a long name, because names often differ only at one end."""
    if len(name) <= MAX_CLASS_NAME_LENGTH:
        return name
    half_length = MAX_CLASS_NAME_LENGTH // 2
    return f"{name[:half_length]}…{name[-half_length:]}"


def _plot_confusion_matrix(predictions: LabelledPredictions, class_names: list[str]) -> Figure:
    class_count = len(class_names)
    indices = range(class_count)
    counts = metrics.confusion_matrix(
        predictions.labels, predictions.predicted_labels, labels=indices
    )
    row_fractions = counts / np.maximum(counts.sum(1, keepdims=True), 1)
    width_inches = float(np.clip(2 + 0.25 * class_count, FIGURE_WIDTH_INCHES, 9))
    figure = Figure(figsize=(width_inches, width_inches - 0.4), layout="constrained")
    axes = figure.add_subplot(xlabel="Predicted class", ylabel="True class")
    axes.imshow(row_fractions, cmap="Blues", vmin=0, vmax=1, interpolation="none")
    if class_count > MAX_LEGEND_ENTRIES:
        return figure
    axes.set_xticks(indices, class_names, rotation=45, ha="right", rotation_mode="anchor")
    axes.set_yticks(indices, class_names)
    text_style: Any = {"ha": "center", "va": "center", "fontsize": 9 if class_count < 8 else 7}
    min_count = 1 if class_count > MAX_CLASSES_WITH_ZERO_ANNOTATIONS else 0
    for row, column in np.argwhere(counts >= min_count):
        colour = "white" if row_fractions[row, column] > 0.55 else "black"
        axes.text(column, row, counts[row, column], color=colour, in_layout=False, **text_style)
    return figure


def _split_one_vs_rest(predictions: LabelledPredictions) -> Iterator[tuple[int, NDArray, NDArray]]:
    """Yield the index, binary labels and probabilities of each class, or of the positive class."""
    class_indices = np.unique(predictions.labels).tolist()
    if len(class_indices) < 2:
        return
    for index in class_indices:
        if predictions.positive_index in (None, index):
            yield index, predictions.labels == index, predictions.probabilities[:, index]


def _plot_roc_curves(predictions: LabelledPredictions, class_names: list[str]) -> Figure:
    figure, axes = create_panel("1 - specificity", "Sensitivity", len(class_names))
    axes.plot([0, 1], [0, 1], **GUIDE_LINE_STYLE)
    labels_by_line = {}
    for index, is_positive, probabilities in _split_one_vs_rest(predictions):
        false_positive_rates, true_positive_rates, _ = metrics.roc_curve(is_positive, probabilities)
        (line,) = axes.plot(false_positive_rates, true_positive_rates, **get_line_style(index))
        auc = metrics.auc(false_positive_rates, true_positive_rates)
        labels_by_line[line] = f"{class_names[index]} ({auc:.3f})"
    axes.set(xlim=UNIT_AXIS_LIMITS, ylim=UNIT_AXIS_LIMITS)
    return add_legend(figure, labels_by_line)


def _plot_precision_recall_curves(
    predictions: LabelledPredictions, class_names: list[str]
) -> Figure:
    figure, axes = create_panel("Recall", "Precision", len(class_names))
    labels_by_line = {}
    for index, is_positive, probabilities in _split_one_vs_rest(predictions):
        precision, recall, _ = metrics.precision_recall_curve(
            is_positive, probabilities, drop_intermediate=True
        )
        (line,) = axes.step(recall, precision, where="post", **get_line_style(index))
        average_precision = metrics.average_precision_score(is_positive, probabilities)
        labels_by_line[line] = f"{class_names[index]} ({average_precision:.3f})"
    axes.set(xlim=UNIT_AXIS_LIMITS, ylim=UNIT_AXIS_LIMITS)
    return add_legend(figure, labels_by_line)


def _plot_reliability_diagram(predictions: LabelledPredictions) -> Figure:
    figure, axes = create_panel("Confidence (highest class probability)", "Accuracy")
    confidences = predictions.probabilities.max(1)
    is_correct = predictions.probabilities.argmax(1) == predictions.labels
    bin_indices = encode_as_integers(assign_confidence_bins(confidences))
    points = compute_group_means(bin_indices, np.c_[confidences, is_correct])
    axes.plot([0, 1], [0, 1], **GUIDE_LINE_STYLE)
    axes.plot(*points.T, marker="o", color=get_colour(0))
    for point, count in zip(points, np.bincount(bin_indices), strict=True):
        axes.annotate(str(count), point, (4, -11), textcoords="offset points", fontsize=7)
    axes.set(xlim=UNIT_AXIS_LIMITS, ylim=UNIT_AXIS_LIMITS)
    return figure
