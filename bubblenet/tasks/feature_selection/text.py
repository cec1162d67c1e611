"""A feature-selection result as text, for the terminal and the report."""

from typing import Any

from bubblenet.data.manifest import format_items
from bubblenet.report.formatting import format_count

CONTROL_TITLES = {
    "all": "all features",
    "random_mask": "a random mask",
    "filter": "the ANOVA filter",
}
CLASSIFIER_TITLES = {
    "svm": "SVM",
    "linear_svm": "Linear SVM",
    "nearest_neighbours": "Nearest neighbours",
    "linear_discriminant": "Linear discriminant",
    "decision_tree": "Decision tree",
}
SIGNIFICANCE_LEVEL = 0.05
MAX_LISTED_NETWORKS = 20
VALIDATION_LEAK_NOTE = (
    "LEAKY: masks were selected on the validation images, so validation scores are inflated."
)


def list_selection_notes(features: dict[str, Any]) -> list[str]:
    """Return the limitations of a feature selection. `features` is that key of summary.json."""
    notes = _list_control_notes(features)
    unreduced_networks = [name for name, method in features["kept"].items() if method == "all"]
    if unreduced_networks:
        notes.append(
            f"No selection was made for {format_items(unreduced_networks)}: all features are used."
        )
    if features["scored_on"] == "validation":
        notes.append(VALIDATION_LEAK_NOTE)
    if features["missed_cut"]:
        notes.append("No network exceeded features.keep_above, so the best network was kept.")
    return notes + _list_incomplete_step_notes(features)


def _list_control_notes(features: dict[str, Any]) -> list[str]:
    tested_controls = [
        model
        for model in features["models"]
        if model["selection"] in CONTROL_TITLES and model["lead"]
    ]
    competitive_controls = []
    for model in tested_controls:
        difference = model["lead"]["accuracy"]["difference"]
        p_value = model["lead"]["accuracy"]["p"]
        if difference <= 0 or p_value >= SIGNIFICANCE_LEVEL:
            competitive_controls.append(
                f"{CONTROL_TITLES[model['selection']]} "
                f"({100 * difference:+.1f} percentage points, p = {p_value:.2g})"
            )
    notes = []
    if competitive_controls:
        notes.append(
            "On the test set, feature selection was not significantly more accurate than "
            f"{' or '.join(competitive_controls)}."
        )
    if features["optimizers"] and len(tested_controls) < len(CONTROL_TITLES):
        notes.append("Selection has not been compared with all three controls on the test set.")
    return notes


def _list_incomplete_step_notes(features: dict[str, Any]) -> list[str]:
    notes = []
    if features["not_extracted"]:
        networks = format_items(features["not_extracted"], MAX_LISTED_NETWORKS)
        notes.append(f"Networks excluded because of the time limit or a failure: {networks}.")
    mask_counts = [pair["curve"][-1][0] for pair in features["pairs"] if pair["completed"] < 1]
    if mask_counts:
        notes.append(
            f"{format_count(len(mask_counts), 'selection')} stopped early at the time limit, after "
            f"{min(mask_counts)} to {max(mask_counts)} masks. Increase --minutes to repeat them."
        )
    if features["not_run"]:
        notes.append(
            f"{format_count(features['not_run'], 'step')} failed or did not run within the time "
            "limit."
        )
    return notes
