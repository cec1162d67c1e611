"""The `report` command: write a finished result's report again."""

from pathlib import Path

from bubblenet.experiment.result_writer import ResultWriter
from bubblenet.experiment.results import load_summary
from bubblenet.files import to_absolute_path
from bubblenet.storage.directories import RunDirectory
from bubblenet.storage.events import StageFinished


def rewrite_report(path: str | Path) -> Path:
    """Rewrite the tables, figures and report in `path`, and return the report's path."""
    directory = RunDirectory(to_absolute_path(path))
    summary = load_summary(directory)
    with directory.lock_for_report():
        stage_results = directory.open_journal().get_events(StageFinished)
        ResultWriter(directory).write_report(summary, True, stage_results)
    return directory.report
