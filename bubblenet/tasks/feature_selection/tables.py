"""The tables of a feature-selection result."""

from collections.abc import Iterator, Mapping
from typing import Any

from bubblenet.report.result.table import Estimate, Label, SubsetScore, Table
from bubblenet.tasks.feature_selection.text import CLASSIFIER_TITLES, CONTROL_TITLES

# The rates that the WBM-DLNets paper reports.
RATE_ABBREVIATIONS = {
    "recall": "TPR",
    "miss_rate": "FNR",
    "precision": "PPV",
    "false_discovery_rate": "FDR",
}


def build_selection_tables(summary: Mapping[str, Any]) -> Iterator[tuple[str, Table]]:
    """Yield the tables that feature selection adds to a classification result, by file name."""
    yield "selection", _build_optimizer_table(summary["features"])
    yield "controls", _build_control_table(summary["features"]["models"], bool(summary["test"]))
    yield "rates", _build_rate_table(summary["classes"], summary["test"] or summary["val"])


def _build_optimizer_table(features: Mapping[str, Any]) -> Table:
    scores = {
        (pair["networks"][0], pair["selection"]): SubsetScore(pair["accuracy"], pair["kept"])
        for pair in features["pairs"]
    }
    column_titles = {name: name.upper() for name in features["optimizers"]} | CONTROL_TITLES
    missing_score = SubsetScore(None, None)
    rows = [
        [network, *(scores.get((network, method), missing_score) for method in column_titles)]
        for network in dict.fromkeys(network for network, _ in scores)
    ]
    subsets = ", ".join(f"{network} ({method})" for network, method in features["kept"].items())
    note = (
        "Validation accuracy of the SVM, with the number of selected features in parentheses. The "
        "random mask and the filter select as many features as the network's lowest-cost mask. "
        f"Concatenated feature subsets: {subsets}."
    )
    header = ["Network", *column_titles.values()]
    return Table("Accuracy by network and optimizer", header, rows, note)


def _build_control_table(models: list[dict[str, Any]], is_tested: bool) -> Table:
    header = ["Model", "Features", "Validation: Accuracy"]
    if is_tested:
        difference_label = Label("The first minus this", "Difference (first model - this model)")
        header += ["Test: Accuracy", "Test: Log loss", difference_label, "p"]
    note = (
        "Models use the concatenated features, before temperature scaling and thresholding. "
        "Differences in test accuracy have 95% confidence intervals over patients. The p-values "
        "are not corrected for multiple comparisons."
    )
    rows = [_build_control_row(model, is_tested) for model in models]
    return Table("Controls and baselines", header, rows, note)


def _build_control_row(model: dict[str, Any], is_tested: bool) -> list[Any]:
    subset_title = CONTROL_TITLES.get(model["selection"], "the selected features")
    model_title = f"{CLASSIFIER_TITLES[model['classifier']]} on {subset_title}"
    row = [model_title, model["kept"], model["accuracy"]]
    if is_tested:
        comparison = (model["lead"] or {}).get("accuracy", {})
        row += [
            model["test"]["accuracy"],
            model["test"]["log_loss"],
            Estimate(comparison.get("difference"), comparison.get("ci")),
            comparison.get("p"),
        ]
    return row


def _build_rate_table(classes: list[str], scores: Mapping[str, Any]) -> Table:
    rows = [
        [name, *(Estimate(rates[key], rates[f"{key}_ci"]) for key in RATE_ABBREVIATIONS)]
        for name, rates in zip(classes, scores["by_class"], strict=True)
    ]
    note = (
        "Recall (TPR), miss rate (FNR), precision (PPV) and false discovery rate (FDR), with 95% "
        "confidence intervals over patients."
    )
    return Table("Rates by class", ["Class", *RATE_ABBREVIATIONS.values()], rows, note)
