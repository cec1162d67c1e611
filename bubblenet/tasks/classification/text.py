"""A classification result as text, for the terminal and the report."""

from collections.abc import Mapping
from typing import Any

from bubblenet.data.manifest import format_items
from bubblenet.metrics.positive_class import infer_positive_class
from bubblenet.report.formatting import (
    MIN_TEST_PATIENTS,
    format_count,
    format_leak_label,
    format_split_size,
)


def format_headline(summary: Mapping[str, Any]) -> str:
    """Return the accuracy and log loss on the test set, or else on the validation set."""
    data = summary["data"]
    leak_label = format_leak_label(data)
    test_scores = summary["test"]
    if test_scores is None:
        val_scores = summary["val"]
        return (
            f"Validation accuracy {val_scores['accuracy']:.1%}, log loss "
            f"{val_scores['log_loss']:.3f}, on {format_split_size(data, 'val')}{leak_label}."
        )
    if summary["kind"] != "cross-validation":
        title = "Test accuracy"
    elif test_scores["nested"]:
        title = "Cross-validated accuracy"
    else:
        title = "Cross-validated accuracy (not nested)"
    low, high = test_scores["accuracy_ci"]
    return (
        f"{title} {test_scores['accuracy']:.1%} (95% interval {low:.1%} to {high:.1%}), "
        f"log loss {test_scores['log_loss']:.3f}, on {format_split_size(data, 'test')}{leak_label}."
    )


def format_rates(summary: Mapping[str, Any]) -> str:
    """Return the sensitivity and specificity, or an empty string if there is no positive class."""
    positive_class = summary.get("positive_class")
    if positive_class is None:
        return ""
    scores = summary["test"] or summary["val"]

    def format_rate(metric: str) -> str:
        if scores[metric] is None:
            return "undefined"
        low, high = scores[f"{metric}_ci"]
        return f"{scores[metric]:.1%} ({low:.1%} to {high:.1%})"

    text = (
        f"With {positive_class} as the positive class, sensitivity is {format_rate('recall')} and "
        f"specificity {format_rate('specificity')}{format_leak_label(summary['data'])}."
    )
    if infer_positive_class(summary["classes"]) is None:
        text += " The setting ensemble.positive selects that class."
    return text


def format_audit_result(data: Mapping[str, Any]) -> str:
    duplicates = format_count(data["copies"], "duplicate image")
    shortcut_count = sum(shortcut["warning"] for shortcut in data["shortcuts"])
    return f"The audit found {duplicates} and {format_count(shortcut_count, 'shortcut feature')}."


def describe_model(summary: Mapping[str, Any]) -> str:
    """Return the ensemble's size, method, temperature and decision threshold."""
    combiner = summary["combiner"]
    text = (
        f"The model consists of {format_count(len(summary['ensemble']), 'checkpoint')}, with the "
        f"ensemble method '{combiner['method']}' and a calibration temperature of "
        f"{combiner['temperature']:.2f}."
    )
    threshold = combiner["threshold"]  # It applies to the probability of the second class.
    if threshold is None:
        return text
    positive_class = summary["positive_class"]
    if positive_class == summary["classes"][0]:
        threshold = 1 - threshold
    if combiner["sensitivity"]:
        criterion = f"reach a sensitivity of {combiner['sensitivity']:.0%}"
    else:
        criterion = "maximise balanced accuracy"
    return (
        f"{text} The decision threshold for class '{positive_class}' is {threshold:.3g}. It was "
        f"selected to {criterion} on the validation patients."
    )


def format_differences(differences: Mapping[str, Any]) -> str:
    """Return the paired differences in accuracy and log loss, with their p-values."""
    accuracy = differences["accuracy"]
    log_loss = differences["log_loss"]
    return (
        f"accuracy {100 * accuracy['difference']:+.1f} percentage points "
        f"(p = {accuracy['p']:.2g}), "
        f"log loss {log_loss['difference']:+.3f} (p = {log_loss['p']:.2g})"
    )


def describe_grad_cam(grad_cam: Mapping[str, Any]) -> str:
    """Return the caption of the Grad-CAM maps, with the pointing-game hit rate if masks exist."""
    if not grad_cam["mapped"]:
        return "Grad-CAM requires a convolutional network, so these scans have no heat map."
    text = (
        "The heat maps show the regions that support the predicted class, according to the "
        "ensemble member with the largest weight."
    )
    if pointing := grad_cam["pointing"]:
        low, high = pointing["share_ci"]
        text += (
            f" In {format_count(pointing['images'], 'image')} with a mask (outlined in cyan), the "
            f"maximum of the heat map is inside the mask in {pointing['share']:.0%} of cases (95% "
            f"interval {low:.0%} to {high:.0%}). The chance level, for a random point of the "
            f"cropped image, is {pointing['chance']:.1%}."
        )
    if unusable_count := grad_cam["masks_unusable"]:
        text += (
            f" {format_count(unusable_count, 'mask')} excluded: missing, empty or not of the "
            "image's size."
        )
    return text


def list_validation_gap_notes(summary: Mapping[str, Any]) -> list[str]:
    """Return a note if the validation accuracy's interval lies above that of the test accuracy."""
    val_interval = (summary["val"] or {}).get("accuracy_ci")
    test_interval = (summary["test"] or {}).get("accuracy_ci")
    if not val_interval or not test_interval or val_interval[0] <= test_interval[1]:
        return []
    return [
        f"Validation accuracy ({summary['val']['accuracy']:.1%}) exceeds test accuracy by more "
        "than sampling variation explains. The test images may come from another source, or "
        "follow different labelling criteria. Use --folds to score every image."
    ]


def list_test_set_notes(summary: Mapping[str, Any]) -> list[str]:
    """Return notes on classes with few test patients, and on patients with mixed labels."""
    by_patient = summary["test"]["by_patient"]
    if not by_patient:
        return []
    notes = []
    patient_counts = zip(summary["classes"], map(sum, by_patient["confusion"]), strict=True)
    small_classes = [
        f"{name} ({count})" for name, count in patient_counts if count < MIN_TEST_PATIENTS
    ]
    if small_classes:
        notes.append(f"These classes have few test patients: {format_items(small_classes)}.")
    if by_patient["mixed"]:
        notes.append(
            f"Labels differ within {format_count(by_patient['mixed'], 'test patient')}. "
            "Patient-level metrics use the most frequent label, so they do not show whether a "
            "finding in a few slices is detected."
        )
    return notes
