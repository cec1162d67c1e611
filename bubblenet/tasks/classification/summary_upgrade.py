"""Convert a format 1 summary, which has macro-averaged two-class rates and narrower intervals.

Metrics are recomputed from the saved predictions. A metric whose predictions are not in the result
directory is converted if the conversion is exact, and otherwise removed.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bubblenet.ensembles.prediction_store import PredictionStore
from bubblenet.metrics.assessment import compute_headline_metrics
from bubblenet.metrics.intervals import TAIL_PROBABILITY, compute_effective_patient_counts
from bubblenet.metrics.labelled_predictions import LabelledPredictions
from bubblenet.metrics.paired import compute_paired_differences, compute_t_test_p
from bubblenet.metrics.patient_statistics import RATE_METRICS, compute_patient_statistics
from bubblenet.metrics.positive_class import get_positive_index, resolve_positive_class
from bubblenet.storage.directories import OutputDirectory
from bubblenet.tasks.classification.summary import compute_scores, load_predictions

StoredSummary = dict[str, Any]  # The content of summary.json before conversion.
Comparison = dict[str, dict[str, Any]]  # By metric, as `compute_paired_differences` returns it.


def upgrade_summary(directory: OutputDirectory, summary: StoredSummary) -> None:
    """Convert `summary` in place."""
    classes = summary["classes"]
    stored_class = get_stored_positive_class(summary) or _read_nested_positive_class(directory.path)
    summary["positive_class"] = resolve_positive_class(classes, stored_class)
    positive_index = get_positive_index(classes, summary["positive_class"])
    for split in ("val", "test"):
        if not summary[split]:
            continue
        if positive_index is not None:
            _convert_rates(summary[split], positive_index)
            _convert_rates(_get_feature_models(summary), positive_index)
        if PredictionStore(directory.scored).has_split(split):
            _recompute_scores(directory, summary, split)


def get_stored_positive_class(summary: StoredSummary) -> str | None:
    """Return the `ensemble.positive` that a format 1 summary records, if any."""
    return (summary["combiner"] or summary).get("positive")


def _read_nested_positive_class(directory: Path) -> str | None:
    """Read the positive class of a cross-validation or an ablation from one of its runs."""
    for path in sorted([*directory.glob("fold-1"), *directory.glob("without-*")]):
        try:
            return get_stored_positive_class(OutputDirectory(path).read_summary())
        except (OSError, ValueError, KeyError):
            continue
    return None


def _get_feature_models(summary: StoredSummary) -> list[dict[str, Any]]:
    return (summary["features"] or {}).get("models", [])


def _convert_rates(node: Any, positive_index: int) -> None:
    """Recursively replace macro averages by the positive class's rates, or by None if unknown."""
    if isinstance(node, list):
        for child in node:
            _convert_rates(child, positive_index)
    if not isinstance(node, dict):
        return
    if "confusion" in node and "by_class" in node:
        class_metrics = node["by_class"][positive_index]
        for name in RATE_METRICS:
            node[name] = class_metrics[name]
            node[f"{name}_ci"] = class_metrics[f"{name}_ci"]
    elif isinstance(node.get("f1"), float):
        node["f1"] = None
    elif isinstance(node.get("f1"), dict) and "difference" in node["f1"]:
        del node["f1"]
    for key, child in node.items():
        if key != "by_class":
            _convert_rates(child, positive_index)


def _recompute_scores(directory: OutputDirectory, summary: StoredSummary, split: str) -> None:
    scores = summary[split]
    predictions, candidate_probabilities = load_predictions(directory, summary, split)
    scores.update(compute_scores(predictions, summary["data"]))
    if split == "test":
        for comparison in _find_comparisons(summary):
            _reconcile_comparison(comparison, predictions)
    if combiner := summary["combiner"]:
        candidates = list(map(predictions.with_probabilities, candidate_probabilities))
        scores["by_candidate"] = list(map(compute_headline_metrics, candidates))
        scores["by_method"][combiner["method"]] = compute_headline_metrics(predictions)
        if split == "test":
            best_single = candidates[combiner["best_single"]]
            scores["against_single"] = compute_paired_differences(predictions, best_single)
    for index in range(len(scores.get("by_fold", []))):
        fold_directory = OutputDirectory(directory.path / f"fold-{index + 1}")
        if PredictionStore(fold_directory.scored).has_split("test"):
            fold_predictions, _ = load_predictions(fold_directory, summary, "test")
            scores["by_fold"][index] = compute_headline_metrics(fold_predictions)


def _find_comparisons(summary: StoredSummary) -> Iterator[Comparison]:
    """Yield the paired comparisons whose other model has no saved predictions in this result."""
    test_scores = summary["test"]
    yield test_scores.get("against_other", {})
    for variant in test_scores.get("without", {}).values():
        yield variant["differences"]
    for model in test_scores.get("models", {}).values():
        if model["lead"]:
            yield {"accuracy": model["lead"]}
    for model in _get_feature_models(summary):
        yield model["lead"] or {}


def _reconcile_comparison(comparison: Comparison, predictions: LabelledPredictions) -> None:
    """Make each p-value agree with its interval.

    Format 1 stored a t interval with a permutation test's p-value, and the two can disagree.
    """
    patient_counts = compute_effective_patient_counts(
        compute_patient_statistics(predictions), predictions.positive_index
    )
    for metric, entry in comparison.items():
        if entry["ci"] is None:
            continue
        low, high = entry["ci"]
        half_width = (high - low) / 2
        t_test_p = compute_t_test_p(entry["difference"], half_width, patient_counts[metric][-1:])
        entry["p"] = max(entry["p"], t_test_p)
        if entry["p"] >= 2 * TAIL_PROBABILITY and not low <= 0 <= high:
            entry["ci"] = None
