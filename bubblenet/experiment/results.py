"""Load finished results, converting summaries of earlier formats."""

from pathlib import Path
from typing import Any

from pydantic import ValidationError

from bubblenet.errors import InputError
from bubblenet.experiment.result_writer import ResultWriter
from bubblenet.experiment.task import get_stored_task
from bubblenet.files import to_absolute_path
from bubblenet.storage.directories import OutputDirectory, RunDirectory
from bubblenet.storage.formats import check_format_version
from bubblenet.storage.summary import SUMMARY_FORMAT, Summary, validate_summary

IDENTIFYING_KEYS = {"format", "kind"}


def load_summary(directory: OutputDirectory) -> Summary:
    """Return the summary in the current format. The stored file is not changed.

    Raises:
        InputError: The summary is missing, corrupt or of a newer format.
    """
    try:
        content = directory.read_summary()
    except (OSError, ValueError):
        content = {}
    if not isinstance(content, dict) or not content.keys() >= IDENTIFYING_KEYS:
        raise InputError(f"{directory.path} holds no finished run. Pass a run's --out directory.")
    if not isinstance(content["format"], int):
        raise _create_corruption_error(directory, "format", "Input should be a valid integer")
    check_format_version(content["format"], SUMMARY_FORMAT, directory.path)
    if content["format"] < SUMMARY_FORMAT:
        _upgrade_summary(directory, content)
    try:
        return validate_summary(content)
    except ValidationError as error:
        detail = error.errors()[0]
        key = ".".join(map(str, detail["loc"]))
        raise _create_corruption_error(directory, key, detail["msg"]) from None


def upgrade_results(directory: OutputDirectory) -> Summary:
    """Return the summary. If its format is outdated, rewrite it with its tables and report."""
    summary = load_summary(directory)
    if directory.read_summary()["format"] != SUMMARY_FORMAT:
        ResultWriter(directory).write_report(summary, draw_figures=False)
    return summary


def load_finished_run(path: str | Path, command: str) -> tuple[RunDirectory, Summary]:
    """Return the directory and summary of a single run whose task supports `command`."""
    run_directory = RunDirectory(to_absolute_path(path))
    summary = load_summary(run_directory)
    if summary["kind"] != "run":
        raise InputError(
            f"{run_directory.path} is not the directory of one run: its summary has kind "
            f"'{summary['kind']}'. Pass the --out directory of a single run."
        )
    remedy = f"Replace {run_directory.path} with a run of a supported task."
    get_stored_task(summary).settings.check_command(command, remedy)
    return run_directory, summary


def _upgrade_summary(directory: OutputDirectory, content: dict[str, Any]) -> None:
    content["positive_class"] = None
    try:
        get_stored_task(content).upgrade_summary(directory, content)
    except KeyError as error:
        raise _create_corruption_error(directory, error.args[0], "Field required") from error
    content.pop("positive", None)
    content["format"] = SUMMARY_FORMAT


def _create_corruption_error(directory: OutputDirectory, key: str, reason: str) -> InputError:
    return InputError(
        f"{directory.summary} is corrupt at '{key}': {reason}. Restore it from a backup."
    )
