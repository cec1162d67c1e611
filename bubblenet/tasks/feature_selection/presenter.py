"""Render a feature-selection summary: a classification summary with the selection's results."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from bubblenet.report.result.table import Table
from bubblenet.storage.directories import OutputDirectory
from bubblenet.storage.events import StageFinished
from bubblenet.storage.summary import Summary
from bubblenet.tasks.classification.presenter import ClassificationPresenter
from bubblenet.tasks.classification.tables import annotate_tables
from bubblenet.tasks.feature_selection.tables import build_selection_tables
from bubblenet.tasks.feature_selection.text import VALIDATION_LEAK_NOTE

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class FeatureSelectionPresenter(ClassificationPresenter):
    template = "feature_selection/report.html"
    table_names = (*ClassificationPresenter.table_names, "selection", "controls", "rates")
    figure_names = (*ClassificationPresenter.figure_names, "convergence")

    def list_leak_notes(self, summary: Summary) -> list[str]:
        assert summary["features"] is not None
        return [VALIDATION_LEAK_NOTE] if summary["features"]["scored_on"] == "validation" else []

    def build_tables(self, summary: Summary) -> dict[str, Table]:
        tables = super().build_tables(summary)
        if len(summary["ensemble"] or []) == 1:  # These would compare the SVM with itself.
            tables.pop("ensembles", None)
            tables.pop("against_single", None)
        return tables | annotate_tables(summary, dict(build_selection_tables(summary)))

    def create_figures(
        self, directory: OutputDirectory, summary: Summary, stage_results: Sequence[StageFinished]
    ) -> Iterator[tuple[str, "Figure"]]:
        from bubblenet.tasks.feature_selection.figures import plot_convergence

        assert summary["features"] is not None
        yield from super().create_figures(directory, summary, stage_results)
        yield "convergence", plot_convergence(summary["features"])
