"""The `audit` command: run only the first step of a classification run."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bubblenet.config.schema import Config
from bubblenet.errors import InputError
from bubblenet.experiment.inputs import read_data
from bubblenet.files import to_absolute_path
from bubblenet.report.audit.audit_messages import format_audit_summary
from bubblenet.report.terminal import Terminal
from bubblenet.storage.directories import JOURNAL_FILE_NAME, SPLIT_FILE_NAME
from bubblenet.storage.locking import lock_directory
from bubblenet.tasks.classification.audit import (
    FINDINGS_FILE_NAME,
    PAGE_FILE_NAME,
    Audit,
)


@dataclass(frozen=True)
class AuditResult:
    """The result of `bubblenet.audit`.

    Attributes:
        folder: The output directory.
        split: The path of split.csv.
        report: The path of audit.html.
        findings: The content of audit.json.
    """

    folder: Path
    split: Path
    report: Path
    findings: dict[str, Any] = field(repr=False)


def run_audit(config: Config, out: str | Path, quiet: bool) -> AuditResult:
    config.task_settings.check_command("audit", "A run checks its data when it starts.")
    manifest = read_data(config)
    directory = to_absolute_path(out)
    split_path = directory / SPLIT_FILE_NAME
    report_path = directory / PAGE_FILE_NAME
    if (directory / JOURNAL_FILE_NAME).exists():
        raise InputError(f"{directory} holds a run, with an audit of its own. Give another --out.")
    if config.data.path == split_path:
        raise InputError(f"The audit would replace {config.data.path}. Give another --out.")
    terminal = Terminal(quiet)
    with (
        lock_directory(directory, directory / FINDINGS_FILE_NAME, "data audit") as record,
        terminal.show_live_status(),
    ):
        record.check_unchanged(record.list_paths())
        record.check_inputs(split_path, [(config.data.path, config.split)])
        record.untrack_file(split_path)  # If the data has changed, the old split gets a backup.
        audit = Audit(config, manifest, terminal)
        audit.write_files(directory)
    for line, is_warning in format_audit_summary(audit.findings):
        terminal.print_message(line, "yellow" if is_warning else None)
    terminal.print_message(f"{'Report':<12} {report_path}")
    audit.raise_if_invalid()
    terminal.print_message(f"{'Split':<12} {split_path}")
    return AuditResult(directory, split_path, report_path, audit.findings)
