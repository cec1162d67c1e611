"""The one writer of results: summary.json, tables, figures, report.html and the closing lines."""

from collections.abc import Callable, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from bubblenet.experiment.task import Task, get_stored_task
from bubblenet.files import to_absolute_path
from bubblenet.report.result.outputs import remove_report_files, write_page, write_report_files
from bubblenet.report.terminal import Terminal
from bubblenet.storage.directories import OutputDirectory, Result
from bubblenet.storage.events import StageFinished
from bubblenet.storage.summary import SUMMARY_FORMAT, DataSummary, ResultKind, Summary

if TYPE_CHECKING:
    from bubblenet.metrics.labelled_predictions import LabelledPredictions

REPORTED_PACKAGES = ("bubblenet", "torch", "timm", "ray", "numpy", "scikit-learn")


def create_summary(
    kind: ResultKind, task_name: str, classes: Sequence[str], data: DataSummary, **entries: Any
) -> Summary:
    """Return a summary with `entries`, and with empty values for the other required keys."""
    summary: Summary = {
        "format": SUMMARY_FORMAT,
        "kind": kind,
        "task": task_name,
        "test": None,
        "val": None,
        "ensemble": None,
        "combiner": None,
        "search": None,
        "features": None,
        "seeds": None,
        "notes": [],
        "classes": list(classes),
        "positive_class": None,
        "data": data,
        "versions": {name: version(name) for name in REPORTED_PACKAGES},
    }
    return cast(Summary, {**summary, **entries})


class ResultWriter:
    """Writes a result into `directory`, which the caller must have locked."""

    def __init__(self, directory: OutputDirectory, terminal: Terminal | None = None) -> None:
        self.directory = directory
        self.terminal = terminal or Terminal(quiet=True)

    @classmethod
    def from_arguments(cls, out: str | Path, quiet: bool) -> "ResultWriter":
        return cls(OutputDirectory(to_absolute_path(out)), Terminal(quiet))

    def clear_results(self, task: Task) -> None:
        """Delete an earlier result of `task`. Files that the user has added stay."""
        remove_report_files(self.directory, task.presenter)

    def write_report(
        self,
        summary: Summary,
        draw_figures: bool,
        stage_results: Sequence[StageFinished] = (),
        clock: Callable[[], float] | None = None,
    ) -> None:
        """Write the tables, the figures, summary.json and report.html.

        Args:
            summary: The result.
            draw_figures: Whether to draw the figures.
            stage_results: The finished stages, if the result comes from a search.
            clock: Returns the run's elapsed seconds, to be stored in the summary.
        """
        presenter = get_stored_task(summary).presenter
        write_report_files(self.directory, presenter, summary, stage_results, draw_figures)
        if clock:
            summary["seconds"] = round(clock(), 1)
        self.write_summary(summary)

    def write_summary(self, summary: Summary) -> None:
        """Write summary.json and report.html, and keep the tables and figures."""
        self.directory.write_summary(summary)
        write_page(self.directory, get_stored_task(summary).presenter, summary)

    def replace_results(
        self, summary: Summary, test_predictions: "LabelledPredictions", draw_figures: bool
    ) -> None:
        """Write a result that has test predictions but no model of its own."""
        from bubblenet.ensembles.prediction_store import PredictionStore

        self.clear_results(get_stored_task(summary))
        PredictionStore(self.directory.scored).save("test", test_predictions)
        self.write_report(summary, draw_figures)

    def print_result(
        self, summary: Summary, model_directory: Path, files: Mapping[str, Path] | None = None
    ) -> Result:
        """Print the headline, the notes and the paths, and return the command's `Result`.

        `files` are listed after the model and the report, by title.
        """
        presenter = get_stored_task(summary).presenter
        self.terminal.print_message(f"\n{presenter.format_headline(summary)}", "bold")
        if details := presenter.format_details(summary):
            self.terminal.print_message(details)
        for note in presenter.list_notes(summary):
            self.terminal.print_warning(note)
        paths = {"Report": self.directory.report, **(files or {})}
        if model_directory == self.directory.model:
            paths = {"Model": model_directory, **paths}
        for title, path in paths.items():
            self.terminal.print_message(f"{title:<12} {path}")
        return Result(self.directory.path, model_directory, cast(dict[str, Any], summary))
