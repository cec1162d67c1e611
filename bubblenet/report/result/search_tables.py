"""The tables of a hyperparameter search, for any task."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bubblenet.report.result.table import Label, Table
from bubblenet.storage.summary import SearchSummary

SEARCH_TABLE_NAMES = ("stages", "leaders", "importance")


def build_search_tables(search: SearchSummary) -> Iterator[tuple[str, Table]]:
    """Yield the tables of `search`, by file name."""
    yield "stages", _build_stage_table(search)
    yield "leaders", _build_top_candidate_table(search)
    yield "importance", _build_importance_table(search)


def _build_stage_table(search: SearchSummary) -> Table:
    return Table(
        title="Stages",
        header=["Size", "Candidates", "Best loss"],
        rows=[
            [stage["scale"], stage["candidates"], stage["best_loss"]] for stage in search["stages"]
        ],
        note="Losses are comparable only at the same size.",
    )


def _build_top_candidate_table(search: SearchSummary) -> Table:
    candidates = search["leaders"]
    return Table(
        title="Top candidates, by last stage reached",
        header=list(candidates[0]),
        rows=[list(map(_strip_directory, candidate.values())) for candidate in candidates],
        note="trials.csv lists all candidates.",
    )


def _build_importance_table(search: SearchSummary) -> Table:
    ranking = sorted(search["importance"].items(), key=lambda item: -item[1]["share"])
    return Table(
        title="Hyperparameter importance",
        header=["Parameter", Label("Share", "Variance explained"), "p"],
        rows=[[name, importance["share"], importance["p"]] for name, importance in ranking],
        note=(
            "The fraction of the variance in first-stage ranks that each parameter explains alone. "
            "An effect with p > 0.05 may be due to chance."
        ),
    )


def _strip_directory(value: Any) -> Any:
    """Reduce an absolute path to its file name, because reports are shared with others."""
    return Path(value).name if isinstance(value, str) and value.startswith(("/", "~")) else value
