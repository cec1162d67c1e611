"""The tables of a segmentation result."""

from collections.abc import Mapping
from typing import Any

from bubblenet.report.result.search_tables import build_search_tables
from bubblenet.report.result.table import Estimate, Label, Table, format_cell
from bubblenet.tasks.segmentation.metrics import MISSED_REGION_DISTANCE_MM

REGION_TITLES = {"whole": "Whole tumour", "core": "Tumour core", "enhancing": "Enhancing tumour"}
METRIC_TITLES = {"dice": "Dice", "hausdorff95": "HD95 (mm)"}
VOLUME_TITLES = {
    "true_ml": Label("True ml", "True volume (ml)"),
    "predicted_ml": Label("Predicted ml", "Predicted volume (ml)"),
}
REGION_NOTE = (
    "Parentheses show 95% t intervals over patients, which allow for a missed region. A region "
    "that is empty in both masks has a Dice of 1 and a 95% Hausdorff distance (HD95) of 0. If it "
    f"is empty in only one mask, Dice is 0 and HD95 is {MISSED_REGION_DISTANCE_MM} mm."
)


def build_tables(summary: Mapping[str, Any]) -> dict[str, Table]:
    """Return the tables of `summary`, by file name."""
    scores = summary["test"] or summary["val"]
    scope = "the test set" if summary["test"] else "the validation set (first ensemble member)"
    tables = {
        "regions": _build_region_table(scores, f"Scores on {scope}"),
        "cases": _build_case_table(scores["cases"]),
    }
    if summary["search"]:
        tables.update(build_search_tables(summary["search"]))
    return tables


def _build_region_table(scores: Mapping[str, Any], title: str) -> Table:
    metrics = [metric for metric in METRIC_TITLES if metric in scores]
    header = ["Region"]
    for metric in metrics:
        header += [f"Mean {METRIC_TITLES[metric]}", f"Median {METRIC_TITLES[metric]}"]
    rows = []
    for region, region_title in REGION_TITLES.items():
        row: list[Any] = [region_title]
        for metric in metrics:
            row.append(Estimate(scores[metric][region], scores[f"{metric}_ci"][region]))
            row.append(scores[f"{metric}_median"][region])
        rows.append(row)
    return Table(title, header, rows, REGION_NOTE)


def _build_case_table(cases: list[dict[str, Any]]) -> Table:
    titles: dict[str, str] = {**METRIC_TITLES, **VOLUME_TITLES}
    columns = [(key, region) for key in titles if key in cases[0] for region in REGION_TITLES]
    header = ["Case"]
    for key, region in columns:
        display_title, _ = format_cell(titles[key])
        header.append(Label(f"{titles[key]}: {region}", f"{display_title}: {region}"))
    rows = [[case["case"], *(case[key][region] for key, region in columns)] for case in cases]
    return Table("Scores per case", header, rows)
