"""The tables of a classification result."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from bubblenet.metrics.assessment import HEADLINE_METRICS
from bubblenet.metrics.comparison import apply_holm_correction
from bubblenet.metrics.descriptive import compute_descriptive_statistics
from bubblenet.metrics.patient_statistics import RATE_METRICS
from bubblenet.report.formatting import SPLIT_TITLES, format_leak_label
from bubblenet.report.result.search_tables import build_search_tables
from bubblenet.report.result.table import Estimate, Label, Table

Summary = Mapping[str, Any]
Scores = Mapping[str, Any]
NamedTables = Iterator[tuple[str, Table]]

METRIC_TITLES = {
    "accuracy": "Accuracy",
    "balanced_accuracy": "Balanced accuracy",
    "precision": "Precision",
    "recall": "Recall",
    "f1": "F1",
    "specificity": "Specificity",
    "npv": "NPV",
    "miss_rate": "Miss rate",
    "false_discovery_rate": "False discovery rate",
    "auc": "AUC",
    "mcc": "MCC",
    "kappa": "Cohen's kappa",
    "critical_success_index": "Critical success index",
    "log_loss": "Log loss",
    "brier": "Brier score",
    "calibration_error": "Calibration error",
}
BASELINE_RATE_TITLES = {
    "recall": "Sensitivity",
    "specificity": "Specificity",
    "precision": "PPV",
    "npv": "NPV",
    "f1": "F1",
}
REFERENCE_MODEL_TITLES = {
    "against_single": "the best checkpoint on the validation set (uncalibrated)",
    "against_other": "the other model",
}
TABLE_NAMES = (
    "scores",
    "classes_by_image",
    "classes_by_patient",
    "confusion_by_image",
    "confusion_by_patient",
    "subgroups_by_image",
    "subgroups_by_patient",
    "against_single",
    "against_other",
    "folds",
    "ablation",
    "ensembles",
    "sizes",
    "models",
    "runs",
)
METRIC_COLUMN = Label("Measure", "Metric")
HOLM_P_COLUMN = "Holm's p"
INTERVAL_NOTE = "Parentheses show 95% confidence intervals from a bootstrap over patients."
PAIRED_TEST_NOTE = (
    "Parentheses show 95% confidence intervals over patients, which exclude 0 if and only if "
    "p < 0.05. Intervals and p-values combine a bootstrap with a permutation test that exchanges "
    "the two models within patients."
)
SELECTION_NOTE = "The final model was selected on validation scores only."


def build_tables(summary: Summary) -> dict[str, Table]:
    """Return the tables of `summary`, by file name. Those that do not apply have no rows."""
    split = "test" if summary["test"] else "val"
    scores = summary[split]
    positive_class = summary["positive_class"]
    tables = dict(_build_score_tables(scores, summary["classes"], positive_class, split))
    for name, reference_title in REFERENCE_MODEL_TITLES.items():
        differences = scores.get(name, {})
        tables[name] = _build_difference_table(differences, reference_title, positive_class)
    tables["folds"] = _build_fold_table(scores, positive_class)
    tables["ablation"] = _build_ablation_table(scores.get("without", {}), positive_class)
    if summary["combiner"]:
        tables["ensembles"] = _build_method_table(summary)
        tables["sizes"] = _build_checkpoint_table(summary)
    if summary["search"]:
        tables.update(build_search_tables(summary["search"]))
    if "models" in scores:
        tables["models"] = _build_baseline_table(scores["models"], positive_class)
        tables["runs"] = _build_repeated_run_table(scores["models"])
    return tables


def annotate_tables(summary: Summary, tables: dict[str, Table]) -> dict[str, Table]:
    """Mark a leaky split in each title, and name the resampling unit in each note."""
    leak_label = format_leak_label(summary["data"])
    unit = "patients" if summary["data"]["patients_known"] else "groups of similar images"
    return {
        name: replace(
            table, title=table.title + leak_label, note=table.note.replace("patients", unit)
        )
        for name, table in tables.items()
    }


def _label_metric(metric: str, positive_class: str | None, title: str | None = None) -> str:
    """Return the title of `metric`. A rate's title shows the positive class in HTML and LaTeX."""
    title = title or METRIC_TITLES[metric]
    if positive_class is None or metric not in RATE_METRICS:
        return title
    return Label(title, f"{title} ({positive_class})")


def _describe_rates(positive_class: str | None) -> str:
    if positive_class is None:
        return "macro-averaged over the classes"
    return f"those of the positive class, {positive_class}"


def _get_estimate(scores: Scores, metric: str) -> Estimate:
    return Estimate(scores[metric], scores[f"{metric}_ci"])


def _list_estimates(scores: Scores) -> list[Estimate]:
    return [_get_estimate(scores, metric) for metric in METRIC_TITLES]


def _build_score_tables(
    scores: Scores, classes: list[str], positive_class: str | None, split: str
) -> NamedTables:
    scores_by_level = {"image": scores}
    if scores["by_patient"]:
        scores_by_level["patient"] = scores["by_patient"]
    yield "scores", _build_overall_table(scores_by_level, positive_class, split)
    for level, level_scores in scores_by_level.items():
        yield f"classes_by_{level}", _build_class_table(level_scores, classes, level)
        yield f"confusion_by_{level}", _build_confusion_table(level_scores, classes, level)
        yield f"subgroups_by_{level}", _build_subgroup_table(scores, positive_class, level)


def _format_score_note(positive_class: str | None) -> str:
    rates = _describe_rates(positive_class)
    return f"{INTERVAL_NOTE} Precision, recall and the other rates are {rates}."


def _build_overall_table(
    scores_by_level: dict[str, Scores], positive_class: str | None, split: str
) -> Table:
    title = f"Scores on the {SPLIT_TITLES[split].lower()} set"
    header = [METRIC_COLUMN, *(f"By {level}" for level in scores_by_level)]
    rows = [
        [
            _label_metric(metric, positive_class),
            *(_get_estimate(scores, metric) for scores in scores_by_level.values()),
        ]
        for metric in METRIC_TITLES
    ]
    return Table(title, header, rows, _format_score_note(positive_class), positive_class)


def _build_class_table(scores: Scores, classes: list[str], level: str) -> Table:
    header = ["Class", f"{level.title()}s", *METRIC_TITLES.values()]
    rows = [
        [name, sum(counts), *_list_estimates(class_scores)]
        for name, counts, class_scores in zip(
            classes, scores["confusion"], scores["by_class"], strict=True
        )
    ]
    return Table(f"One-vs-rest scores, by {level}", header, rows, INTERVAL_NOTE)


def _build_confusion_table(scores: Scores, classes: list[str], level: str) -> Table:
    rows = [[name, *counts] for name, counts in zip(classes, scores["confusion"], strict=True)]
    note = "Rows are true classes, and columns are predicted classes."
    return Table(f"Confusion matrix, by {level}", ["True class", *classes], rows, note)


def _build_subgroup_table(scores: Scores, positive_class: str | None, level: str) -> Table:
    rows = []
    for column, scores_by_value in scores["by_subgroup"].items():
        for value, image_scores in scores_by_value.items():
            subgroup = image_scores if level == "image" else image_scores["by_patient"]
            rows.append([f"{column}: {value}", subgroup["cases"], *_list_estimates(subgroup)])
    metric_labels = [_label_metric(metric, positive_class) for metric in METRIC_TITLES]
    header = ["Subgroup", f"{level.title()}s", *metric_labels]
    note = _format_score_note(positive_class)
    return Table(f"Subgroup scores, by {level}", header, rows, note, positive_class)


def _build_difference_table(
    differences: Scores, reference_title: str, positive_class: str | None
) -> Table:
    rows = [
        [
            _label_metric(metric, positive_class),
            Estimate(comparison["difference"], comparison["ci"]),
            comparison["p"],
        ]
        for metric, comparison in differences.items()
    ]
    title = f"Paired differences: this model minus {reference_title}"
    return Table(title, [METRIC_COLUMN, "Difference", "p"], rows, PAIRED_TEST_NOTE, positive_class)


def _build_fold_table(scores: Scores, positive_class: str | None) -> Table:
    header = ["Fold", *(_label_metric(metric, positive_class) for metric in HEADLINE_METRICS)]
    rows = [
        [fold_number, *map(fold_scores.get, HEADLINE_METRICS)]
        for fold_number, fold_scores in enumerate(scores.get("by_fold", []), 1)
    ]
    note = ""
    if not scores.get("nested"):
        note = (
            "The cross-validation is not nested: all folds use the hyperparameters selected in the "
            "first fold."
        )
    return Table("Scores per fold", header, rows, note, positive_class)


def _build_ablation_table(variants: Mapping[str, Scores], positive_class: str | None) -> Table:
    metrics = next(iter(variants.values()))["differences"] if variants else {}
    rows = []
    for metric in metrics:
        p_values = [variant["differences"][metric]["p"] for variant in variants.values()]
        corrected_p_values = apply_holm_correction(np.array(p_values)).tolist()
        for component, corrected_p in zip(variants, corrected_p_values, strict=True):
            comparison = variants[component]["differences"][metric]
            rows.append(
                [
                    component,
                    _label_metric(metric, positive_class),
                    variants[component]["scores"][metric],
                    Estimate(comparison["difference"], comparison["ci"]),
                    comparison["p"],
                    corrected_p,
                ]
            )
    rows.sort(key=lambda row: str(row[0]))
    header = [
        Label("Without", "Removed component"),
        METRIC_COLUMN,
        "Value",
        Label("Minus the whole run", "Difference (variant - full model)"),
        "p",
        HOLM_P_COLUMN,
    ]
    note = f"{PAIRED_TEST_NOTE} {HOLM_P_COLUMN} is corrected for the number of components."
    return Table("Ablation", header, rows, note, positive_class)


def _build_baseline_table(models: Mapping[str, Scores], positive_class: str | None) -> Table:
    p_values = {name: model["lead"]["p"] for name, model in models.items() if model["lead"]}
    corrected_p_values = apply_holm_correction(np.array(list(p_values.values()))).tolist()
    corrected_p_by_model = dict(zip(p_values, corrected_p_values, strict=True))
    rows = []
    for name, model in models.items():
        comparison = model["lead"] or {}
        accuracies = model["accuracies"]
        rows.append(
            [
                name,
                _get_estimate(model, "accuracy"),
                *(_get_estimate(model, metric) for metric in BASELINE_RATE_TITLES),
                float(np.std(accuracies, ddof=1)) if len(accuracies) > 1 else None,
                Estimate(comparison.get("difference"), comparison.get("ci")),
                comparison.get("p"),
                corrected_p_by_model.get(name),
            ]
        )
    header = [
        "Model",
        "Accuracy",
        *(
            _label_metric(metric, positive_class, title)
            for metric, title in BASELINE_RATE_TITLES.items()
        ),
        "SD of accuracy",
        Label("The first minus this", "Difference (first model - this model)"),
        "p",
        HOLM_P_COLUMN,
    ]
    note = (
        "Scores are pooled over runs, and the SD is between runs; the classical models ran once. "
        f"Rates are {_describe_rates(positive_class)}. {PAIRED_TEST_NOTE} {HOLM_P_COLUMN} is "
        "corrected for the number of models."
    )
    return Table("Comparison with the baselines", header, rows, note, positive_class)


def _build_repeated_run_table(models: Mapping[str, Scores]) -> Table:
    statistics_by_model = {
        name: compute_descriptive_statistics(np.array(model["accuracies"]))
        for name, model in models.items()
        if len(model["accuracies"]) > 1
    }
    columns = list(statistics_by_model.values())
    statistic_titles = list(columns[0]) if columns else []
    rows = [[title, *(column[title] for column in columns)] for title in statistic_titles]
    note = "All runs use the same test set, so the variation is due to the random seed only."
    return Table("Accuracy over repeated runs", ["Statistic", *statistics_by_model], rows, note)


def _build_method_table(summary: Summary) -> Table:
    rows = []
    for method in summary["val"]["by_method"]:
        title = f"{method} (selected)" if method == summary["combiner"]["method"] else method
        rows.append([title, *_list_split_scores(summary, "by_method", method)])
    header = ["Method", *_list_split_score_labels(summary)]
    note = f"Validation scores are cross-validated over patients. {SELECTION_NOTE}"
    return Table("Ensemble methods", header, rows, note, _get_test_positive_class(summary))


def _build_checkpoint_table(summary: Summary) -> Table:
    weights = {_get_checkpoint_key(member): member["weight"] for member in summary["ensemble"]}
    rows = [
        [
            candidate["size"],
            candidate["backbone"],
            candidate["run"] + 1,
            candidate["trial"],
            weights.get(_get_checkpoint_key(candidate), 0.0),
            summary["milliseconds"]["candidates"][index],
            *_list_split_scores(summary, "by_candidate", index),
        ]
        for index, candidate in enumerate(summary["combiner"]["candidates"])
    ]
    rows.sort(key=lambda row: row[0])
    header = [
        "Size (px)",
        "Backbone",
        "Run",
        "Trial",
        "Weight",
        Label("ms for an image", "Inference time (ms/image)"),
        *_list_split_score_labels(summary),
    ]
    note = f"Scores are uncalibrated. {SELECTION_NOTE}"
    return Table("Checkpoints by image size", header, rows, note, _get_test_positive_class(summary))


def _get_checkpoint_key(checkpoint: Mapping[str, Any]) -> tuple[int, int, int]:
    return checkpoint["run"], checkpoint["trial"], checkpoint["stage"]


def _get_test_positive_class(summary: Summary) -> str | None:
    """Return the positive class if there are test columns, whose F1 is the only rate shown."""
    return summary["positive_class"] if summary["test"] else None


def _list_split_metrics(summary: Summary) -> list[tuple[str, str]]:
    """Return the (split, metric) columns of the method and checkpoint tables."""
    columns = [("val", "accuracy"), ("val", "log_loss")]
    if summary["test"]:
        columns += [("test", metric) for metric in HEADLINE_METRICS]
    return columns


def _list_split_score_labels(summary: Summary) -> list[str]:
    positive_class = _get_test_positive_class(summary)
    return [
        _label_metric(metric, positive_class, f"{SPLIT_TITLES[split]}: {METRIC_TITLES[metric]}")
        for split, metric in _list_split_metrics(summary)
    ]


def _list_split_scores(summary: Summary, section: str, key: str | int) -> list[Any]:
    return [summary[split][section][key][metric] for split, metric in _list_split_metrics(summary)]
