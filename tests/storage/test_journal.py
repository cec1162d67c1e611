import pytest

from bubblenet import InputError, RunError
from bubblenet.storage.events import RunPaused, StageStarted
from bubblenet.storage.journal import Journal


def test_journal_discards_only_incomplete_line_after_truncation(tmp_path):
    path = tmp_path / "journal.jsonl"
    params = {"name": "é\n", "lr": 0.1}
    events = [
        StageStarted(elapsed_seconds=trial, trial=trial, stage=0, params=params)
        for trial in range(2)
    ]
    journal = Journal(path)
    for event in events:
        journal.append(event)
    content = path.read_bytes()
    appended_event = RunPaused(elapsed_seconds=9)
    for length in range(0, len(content) + 1, 3):
        path.write_bytes(content[:length])
        Journal(path).append(appended_event)
        complete_line_count = content[:length].count(b"\n")
        assert Journal(path).events == [*events[:complete_line_count], appended_event]


def test_journal_rejects_second_writer_without_file_lock(tmp_path):
    path = tmp_path / "journal.jsonl"
    first = Journal(path)
    second = Journal(path)
    first.append(RunPaused(elapsed_seconds=1))
    with pytest.raises(RunError, match="Another driver"):
        second.append(RunPaused(elapsed_seconds=2))
    assert Journal(path).events == [RunPaused(elapsed_seconds=1)]


@pytest.mark.parametrize(
    ("line", "message"),
    [("invalid", "Line 1 of .* is corrupt"), ('{"format": 99}', "newer .*format version 99")],
)
def test_journal_rejects_corrupt_or_newer_file(tmp_path, line, message):
    path = tmp_path / "journal.jsonl"
    path.write_text(f"{line}\n")
    with pytest.raises(InputError, match=message):
        Journal(path)
