"""The order of a search's events, and the callbacks that rebuild their state on resume."""

import pytest
from fake_task import corrupt_files, create_fake_search, interrupt_after_events, run_fake_search
from support import read_csv
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from bubblenet.experiment.callbacks.base import Callback
from bubblenet.experiment.callbacks.files import TensorBoardCallback, TrialsCsvCallback
from bubblenet.experiment.callbacks.terminal import TerminalCallback
from bubblenet.report.terminal import Terminal
from bubblenet.storage.events import CheckpointLost, StageFinished


class RecordingCallback(Callback):
    """Appends each call to `calls`, and checks that its event is already in the journal."""

    def __init__(self, calls):
        self._calls = calls

    def on_restore(self, search):
        self._calls.append(("restore", len(search.history)))

    def on_search_start(self, search):
        self._calls.append(("search_start", len(search.history)))

    def on_stage_start(self, search, event):
        self._record_event("stage_start", search, event)

    def on_stage_end(self, search, event, params):
        assert params == search.get_params(event.trial)
        self._record_event("stage_end", search, event)

    def on_checkpoint_lost(self, search, event, cause):
        assert "checksum" in cause
        self._record_event("checkpoint_lost", search, event)

    def _record_event(self, name, search, event):
        assert search.context.run_directory.open_journal().events[-1] == event
        self._calls.append((name, event.trial, event.stage))


def list_stage_calls(results):
    return [(name, r.trial, r.stage) for r in results for name in ("stage_start", "stage_end")]


def run_until_result(out, result_count, callbacks=()):
    """Stop after a result is in the journal, but before `callbacks` receive it."""
    with interrupt_after_events(result_count, StageFinished), pytest.raises(KeyboardInterrupt):
        run_fake_search(out, callbacks=callbacks)


def fail_second_trial(job):
    if job.trial == 1:
        raise RuntimeError("first line\nsecond line")


def test_callback_receives_each_event_in_order_including_failures(tmp_path):
    calls = []
    search = run_fake_search(tmp_path, {}, fail_second_trial, [RecordingCallback(calls)])
    assert calls == [("restore", 0), ("search_start", 0), *list_stage_calls(search.results)]


def test_all_callbacks_receive_an_event_before_the_next_one(tmp_path):
    calls = []
    run_fake_search(tmp_path, callbacks=[RecordingCallback(calls), RecordingCallback(calls)])
    assert calls[::2] == calls[1::2] != []


def test_resume_passes_earlier_results_only_to_on_restore(tmp_path):
    run_until_result(tmp_path, 3)
    calls = []
    search = run_fake_search(tmp_path, callbacks=[RecordingCallback(calls)])
    assert calls == [("restore", 3), ("search_start", 3), *list_stage_calls(search.results[3:])]


def test_callback_receives_a_lost_checkpoint_once(tmp_path):
    calls = []
    search = run_fake_search(tmp_path, callbacks=[RecordingCallback(calls)])
    member = search.select_members()[0]
    path = tmp_path / f"checkpoints/{member.trial}-{member.stage}.safetensors"
    corrupt_files([path])
    calls.clear()
    search.load_intact_members()
    restored = create_fake_search(tmp_path, callbacks=[RecordingCallback(calls)])
    assert len(restored.context.journal.get_events(CheckpointLost)) == 1
    assert calls == [
        ("checkpoint_lost", member.trial, member.stage),
        ("restore", len(search.results)),
    ]


def test_trials_csv_is_rebuilt_from_the_journal_on_resume(tmp_path):
    run_until_result(tmp_path, 3, [TrialsCsvCallback()])
    assert len(read_csv(tmp_path / "trials.csv")) == 2
    search = run_fake_search(tmp_path, callbacks=[TrialsCsvCallback()])
    rows = read_csv(tmp_path / "trials.csv")
    assert [(int(row["trial"]), float(row["loss"]), float(row["train.lr"])) for row in rows] == [
        (result.trial, result.loss, params["train.lr"]) for result, params in search.history
    ]


def test_tensorboard_has_each_point_once_after_resume(tmp_path):
    run_until_result(tmp_path, 3, [TensorBoardCallback()])
    run_fake_search(tmp_path, callbacks=[TensorBoardCallback()])
    events = EventAccumulator(str(tmp_path / "tensorboard/search")).Reload()
    assert [event.step for event in events.Scalars("best_so_far/stage_0_16px")] == [1, 2, 3, 4]


def test_terminal_compares_new_results_with_restored_ones(tmp_path, capsys):
    search = run_fake_search(tmp_path, {"trials": 4})
    earlier_count = len(search.results)
    search = run_fake_search(tmp_path, {"trials": 9}, callbacks=[TerminalCallback(Terminal())])
    output = capsys.readouterr().out
    assert f"Resuming after {earlier_count} finished stages." in output
    lines = [line for line in output.splitlines() if "val log_loss" in line]
    is_best = [
        all(result.loss < r.loss for r in search.results[:index] if r.stage == result.stage)
        for index, result in enumerate(search.results)
    ]
    assert ["best at this size" in line for line in lines] == is_best[earlier_count:]


def test_terminal_shows_the_first_line_of_an_error(tmp_path, capsys):
    run_fake_search(tmp_path, {}, fail_second_trial, [TerminalCallback(Terminal())])
    output = capsys.readouterr().out
    assert "trial   1    16 px  failed: RuntimeError: first line\n" in output
    assert "second line" not in output
