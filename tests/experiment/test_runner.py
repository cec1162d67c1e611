"""`run_experiment` with a fake task: budgets, interruptions, storage errors and stored results."""

import errno
import itertools
import os
import shutil
import time
from unittest.mock import patch

import pytest
from fake_task import FakeTask, corrupt_files, ignore_job, interrupt_after_events, load_fake_config
from support import read_csv, read_untimed_trials

from bubblenet import InputError, RunError
from bubblenet.data.manifest import Manifest
from bubblenet.experiment.runner import run_experiment
from bubblenet.storage.events import RunPaused, StageFinished
from bubblenet.storage.journal import Journal


def run_fake_experiment(out, settings=(), job_hook=ignore_job, quiet=True, **budget):
    """Return the summary of a run of `FakeTask`."""
    resolved = load_fake_config(dict(settings) | budget)
    with patch("bubblenet.experiment.task._load_task", return_value=FakeTask(job_hook)):
        return run_experiment(resolved, Manifest([], None), out, time.time(), quiet, None).summary


def count_candidates_and_failures(summary):
    return summary["search"]["candidates"], summary["search"]["failed"]


def raise_error(job):
    raise RuntimeError("this job fails")


def create_full_disk_fsync(successful_call_count):
    """Return an `os.fsync` that truncates the file and fails after that many calls."""
    call_counter = itertools.count()

    def sync_file(descriptor):
        if next(call_counter) >= successful_call_count:
            os.ftruncate(descriptor, os.fstat(descriptor).st_size - 5)
            raise OSError(errno.ENOSPC, "No space left on device")

    return sync_file


def test_interrupted_run_records_its_time_and_writes_no_summary(tmp_path):
    with interrupt_after_events(2, StageFinished), pytest.raises(KeyboardInterrupt):
        run_fake_experiment(tmp_path, trials=4)
    assert isinstance(Journal(tmp_path / "journal.jsonl").events[-1], RunPaused)
    assert not (tmp_path / "summary.json").exists()


def test_resumed_run_keeps_its_initial_budget(tmp_path):
    with interrupt_after_events(2, StageFinished), pytest.raises(KeyboardInterrupt):
        run_fake_experiment(tmp_path, trials=4)
    assert count_candidates_and_failures(run_fake_experiment(tmp_path)) == (4, 0)


def test_finished_run_keeps_its_latest_budget_and_results(tmp_path, capsys):
    run_fake_experiment(tmp_path, trials=2)
    summary = run_fake_experiment(tmp_path, trials=3)
    assert run_fake_experiment(tmp_path, job_hook=raise_error, quiet=False) == summary
    assert "Increase the budget to extend it" in capsys.readouterr().out


def test_larger_budget_extends_a_copied_run_and_opens_the_test_set_again(tmp_path):
    run_fake_experiment(tmp_path / "original", trials=4)
    out = shutil.copytree(tmp_path / "original", tmp_path / "copy")
    summary = run_fake_experiment(out, trials=7)
    earlier_rows = read_untimed_trials(tmp_path / "original")
    assert read_untimed_trials(out)[: len(earlier_rows)] == earlier_rows
    assert (summary["search"]["candidates"], summary["test_opened"]) == (7, 2)


def test_deleted_checkpoints_prevent_only_an_extension(tmp_path):
    summary = run_fake_experiment(tmp_path, trials=4)
    shutil.rmtree(tmp_path / "checkpoints")
    assert run_fake_experiment(tmp_path, trials=4) == summary
    with pytest.raises(InputError, match=r"cannot continue without .*safetensors"):
        run_fake_experiment(tmp_path, trials=5)


def test_run_aborts_after_five_failures_and_restarts_when_rerun(tmp_path):
    with pytest.raises(RunError, match="this job fails"):
        run_fake_experiment(tmp_path, job_hook=raise_error, trials=100)
    assert len(read_csv(tmp_path / "trials.csv")) == 5
    assert "Traceback" in (tmp_path / "run.log").read_text()
    assert count_candidates_and_failures(run_fake_experiment(tmp_path, trials=2)) == (2, 0)


@pytest.mark.parametrize("order", ["promote", "search_first"])
@pytest.mark.parametrize("directory_name", ["checkpoints", "predictions"])
def test_run_excludes_corrupt_files_and_fails_no_trial(tmp_path, capsys, directory_name, order):
    settings = {"stages.order": order}
    run_fake_experiment(tmp_path, settings, trials=4)
    corrupt_keys = corrupt_files((tmp_path / directory_name).iterdir())
    summary = run_fake_experiment(tmp_path, settings, trials=9, quiet=False)
    assert count_candidates_and_failures(summary) == (9, 0)
    assert not corrupt_keys & {(member["trial"], member["stage"]) for member in summary["ensemble"]}
    assert "The run continues without it" in capsys.readouterr().out
    assert run_fake_experiment(tmp_path, settings, trials=9) == summary


def test_full_disk_at_any_write_stops_the_run_and_loses_nothing(tmp_path):
    with patch.object(os, "fsync") as fsync:
        run_fake_experiment(tmp_path / "uninterrupted", trials=4)
    expected_rows = read_untimed_trials(tmp_path / "uninterrupted")
    assert fsync.call_count > 20
    for write_count in range(fsync.call_count):
        out = tmp_path / f"full-after-{write_count}"
        with (
            patch.object(os, "fsync", create_full_disk_fsync(write_count)),
            pytest.raises(RunError, match=r"No space left.* to resume"),
        ):
            run_fake_experiment(out, trials=4)
        assert count_candidates_and_failures(run_fake_experiment(out, trials=4)) == (4, 0)
        assert read_untimed_trials(out) == expected_rows, write_count


def test_run_rejects_a_changed_setting_and_names_it(tmp_path):
    run_fake_experiment(tmp_path, trials=1)
    with pytest.raises(InputError, match=r"stages\.reduction was 3 and is now 2"):
        run_fake_experiment(tmp_path, {"stages.reduction": 2}, trials=1)
