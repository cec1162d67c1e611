"""The interface through which a task renders its summary as text, tables and figures."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from bubblenet.report.formatting import format_test_openings, list_data_notes, list_search_notes
from bubblenet.report.result.search_tables import build_search_tables
from bubblenet.report.result.table import Table
from bubblenet.storage.directories import OutputDirectory
from bubblenet.storage.events import StageFinished
from bubblenet.storage.summary import Summary

if TYPE_CHECKING:
    from matplotlib.figure import Figure

NOT_TESTED_NOTE = (
    "This model has not been scored on the test set. Its validation scores are optimistic, because "
    "it was selected on them. To score it, rerun with --set open_test=true."
)


class Presenter(ABC):
    """Renders a summary. The defaults show the data and the search.

    Attributes:
        template: A Jinja template, relative to `bubblenet/report` or `bubblenet/tasks`.
        table_names: The file names of every table that `build_tables` can add to the search's.
        figure_names: The file names of every figure that `create_figures` can yield.
        validation_loss_name: What the validation points of the training curves show.
    """

    template = "result/layout.html"
    table_names: tuple[str, ...] = ()
    figure_names: tuple[str, ...] = ("search", "training")
    validation_loss_name = "loss"

    @abstractmethod
    def format_headline(self, summary: Summary) -> str:
        """Return the main result as one sentence."""

    def format_details(self, summary: Summary) -> str:
        """Return an optional sentence to follow the headline."""
        return ""

    def list_notes(self, summary: Summary) -> list[str]:
        """Return the limitations of the result."""
        is_tested = summary["test"] is not None
        notes = list(summary["notes"])
        notes += self.list_test_set_notes(summary) if is_tested else [NOT_TESTED_NOTE]
        if summary["kind"] == "evaluation":
            return notes
        if summary["kind"] != "baselines" and summary["test_opened"] > int(is_tested):
            notes.append(
                f"{format_test_openings(summary)} Choices made in between make its scores "
                "optimistic."
            )
        return notes + list_data_notes(summary["data"]) + list_search_notes(summary)

    def list_test_set_notes(self, summary: Summary) -> list[str]:
        """Return the limitations of the test scores."""
        return []

    def list_leak_notes(self, summary: Summary) -> list[str]:
        """Return the notes on leaks that also apply to an ensemble of this run's members."""
        return []

    def build_tables(self, summary: Summary) -> dict[str, Table]:
        """Return the tables, by file name. Empty ones are not written."""
        return dict(build_search_tables(summary["search"])) if summary["search"] else {}

    def create_figures(
        self, directory: OutputDirectory, summary: Summary, stage_results: Sequence[StageFinished]
    ) -> Iterator[tuple[str, "Figure"]]:
        """Yield the figures, by file name."""
        from bubblenet.report.result.search_figures import create_search_figures

        return create_search_figures(summary, stage_results)

    def get_template_values(self) -> dict[str, Any]:
        """Return further variables for `template`."""
        return {}
