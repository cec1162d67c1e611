"""Render a classification summary."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from bubblenet.report.result.presenter import Presenter
from bubblenet.report.result.table import Table
from bubblenet.storage.directories import OutputDirectory
from bubblenet.storage.events import StageFinished
from bubblenet.storage.summary import Summary
from bubblenet.tasks.classification import text
from bubblenet.tasks.classification.summary import load_predictions
from bubblenet.tasks.classification.tables import TABLE_NAMES, annotate_tables, build_tables

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class ClassificationPresenter(Presenter):
    template = "classification/report.html"
    table_names: tuple[str, ...] = TABLE_NAMES
    figure_names: tuple[str, ...] = (
        *Presenter.figure_names,
        "confusion",
        "roc",
        "precision_recall",
        "reliability",
    )
    validation_loss_name = "log loss"

    def format_headline(self, summary: Summary) -> str:
        return text.format_headline(summary)

    def format_details(self, summary: Summary) -> str:
        return text.format_rates(summary)

    def list_test_set_notes(self, summary: Summary) -> list[str]:
        return text.list_test_set_notes(summary) + text.list_validation_gap_notes(summary)

    def build_tables(self, summary: Summary) -> dict[str, Table]:
        return annotate_tables(summary, build_tables(summary))

    def create_figures(
        self, directory: OutputDirectory, summary: Summary, stage_results: Sequence[StageFinished]
    ) -> Iterator[tuple[str, "Figure"]]:
        from bubblenet.tasks.classification.figures import create_figures

        predictions, _ = load_predictions(directory, summary, "test" if summary["test"] else "val")
        yield from create_figures(summary, predictions)
        yield from super().create_figures(directory, summary, stage_results)

    def get_template_values(self) -> dict[str, Any]:
        return {"text": text}
