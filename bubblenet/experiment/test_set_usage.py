"""Count how often a finished run's test set is scored."""

import os
from collections.abc import Sequence
from pathlib import Path

from bubblenet.experiment.fingerprints import load_fingerprints
from bubblenet.experiment.result_writer import ResultWriter
from bubblenet.experiment.results import upgrade_results
from bubblenet.storage.directories import RunDirectory
from bubblenet.storage.events import TestOpened
from bubblenet.storage.locking import LOCK_FILE_NAME

WRITE_PERMISSION_BITS = 0o222


def count_test_openings(runs: Sequence[RunDirectory]) -> int:
    """Return how often the test set that `runs` share has been opened."""
    events = (event for run in runs for event in run.open_journal().get_events(TestOpened))
    return len({event.opening_id for event in events})


def find_runs_with_test_images(
    digests: set[str], model_directories: Sequence[Path]
) -> list[RunDirectory]:
    """Return the models' runs whose test set has an image with one of the pixel `digests`."""
    runs = map(RunDirectory, {directory.resolve().parent for directory in model_directories})
    return [
        run
        for run in runs
        if run.journal.exists()
        and any(
            fingerprint.split == "test" and fingerprint.pixels in digests
            for fingerprint in load_fingerprints(run.fingerprints)
        )
    ]


def record_test_opening(runs: Sequence[RunDirectory]) -> list[str]:
    """Record in each run's journal and summary that its test set was scored again.

    Returns:
        A note for each run that is read-only, and so cannot record it.
    """
    event = TestOpened(elapsed_seconds=0)
    notes = []
    for run in runs:
        if _is_read_only(run):
            notes.append(
                f"The run directory '{run.path.name}' is read-only, so its journal does not count "
                "this opening of the test set, and may lack others."
            )
            continue
        with run.lock():
            journal = run.open_journal()
            summary = upgrade_results(run)
            journal.append(event.model_copy(update={"elapsed_seconds": journal.elapsed_seconds}))
            summary["test_opened"] = len(journal.get_events(TestOpened))
            ResultWriter(run).write_summary(summary)
    return notes


def _is_read_only(run: RunDirectory) -> bool:
    # The mode is checked too, because root may write to a file that has no write permission.
    return any(
        not (os.access(path, os.W_OK) and path.stat().st_mode & WRITE_PERMISSION_BITS)
        for path in (run.path, run.journal, run.path / LOCK_FILE_NAME)
        if path.exists()
    )
