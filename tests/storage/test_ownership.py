"""Tests of the output record on a real file system."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bubblenet import InputError
from bubblenet.files import check_writable, write_bytes, write_directory, write_text
from bubblenet.ownership import RECORD_FILE_NAME, remove_output, track_directory
from bubblenet.report.tensorboard import remove_event_files
from bubblenet.storage.locking import guard_output_files

NAMES = ("split.csv", "tables/scores.csv", "model/bundle.json")


def read_visible_files(directory):
    paths = (path for path in directory.rglob("[!.]*") if path.is_file())
    return {path.relative_to(directory).as_posix(): path.read_text() for path in paths}


@given(st.lists(st.tuples(st.sampled_from(["write", "remove", "edit"]), st.sampled_from(NAMES))))
def test_track_directory_backs_up_exactly_the_user_edits(tmp_path_factory, steps):
    directory = tmp_path_factory.mktemp("output")
    expected_files = {}
    expected_backups = []
    for index, (action, name) in enumerate(steps):
        path = directory / name
        path.parent.mkdir(exist_ok=True)
        previous_content = expected_files.pop(name, "")
        if action == "edit":
            path.write_text(f"edit {index}")
        else:
            if previous_content.startswith("edit"):
                expected_backups.append(previous_content)
            with track_directory(directory):
                if action == "write":
                    write_text(path, f"write {index}")
                else:
                    remove_output(path)
        if action != "remove":
            expected_files[name] = f"{action} {index}"
    files = read_visible_files(directory)
    assert {name: files.pop(name) for name in NAMES if name in files} == expected_files
    assert sorted(files.values()) == sorted(expected_backups)


@pytest.mark.parametrize("record", [None, b"", b"\xff{", b'[1]\n["split.csv", 3, 4]\n7'])
def test_track_directory_backs_up_only_differing_files_without_a_record(tmp_path, capsys, record):
    for name in ("split.csv", "same.csv"):
        (tmp_path / name).write_text("old")
    if record is not None:
        (tmp_path / RECORD_FILE_NAME).write_bytes(record)
    with track_directory(tmp_path):
        remove_output(tmp_path / "same.csv")
        write_text(tmp_path / "same.csv", "old")
        write_text(tmp_path / "split.csv", "new")
    expected = {"same.csv": "old", "split.csv": "new", "backup-1/split.csv": "old"}
    assert read_visible_files(tmp_path) == expected
    assert f"split.csv in {tmp_path / 'backup-1'}" in capsys.readouterr().err


def test_track_directory_recognises_outputs_of_unclosed_record(tmp_path):
    with track_directory(tmp_path):  # An unclosed record simulates a killed process.
        write_text(tmp_path / "trials.csv", "first")
        with track_directory(tmp_path):
            write_text(tmp_path / "trials.csv", "second")
    assert read_visible_files(tmp_path) == {"trials.csv": "second"}


def test_guard_output_files_accepts_only_added_inputs(tmp_path):
    def write_table(*inputs):
        with guard_output_files(tmp_path / "p.csv") as record:
            record.check_inputs(tmp_path / "p.csv", inputs)
            write_text(tmp_path / "p.csv", repr(inputs))

    write_table("a")
    write_table("a", "b")
    with pytest.raises(InputError, match="other inputs"):
        write_table("a")
    (tmp_path / "p.csv").unlink()
    write_table("c")
    assert read_visible_files(tmp_path) == {"p.csv": "('c',)"}


def test_write_directory_removes_only_earlier_outputs(tmp_path):
    model = tmp_path / "model"
    with track_directory(tmp_path):
        write_directory(model, {"first.bin": b"1", "bundle.json": b"1"}, r"member-\d")
    (model / "CARD.md").write_text("card")
    (model / "member-1").write_text("unrecorded")
    with track_directory(tmp_path):
        write_directory(model, {"bundle.json": b"2"}, r"member-\d")
    assert read_visible_files(tmp_path) == {
        "model/CARD.md": "card",
        "model/bundle.json": "2",
        "backup-1/model/member-1": "unrecorded",
    }


def test_write_directory_replaces_nothing_if_a_write_fails(tmp_path):
    write_bytes(tmp_path / "weights", b"old")
    with pytest.raises(FileNotFoundError):
        write_directory(tmp_path, {"missing/file": b"new", "weights": b"new"}, "")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_remove_event_files_leaves_other_files(tmp_path):
    name = "events.out.tfevents.1700000000.bubblenet"
    event_files = [f"search/{name}", f"trial-0001/{name}", f"leaky-split/trial-0002/{name}"]
    user_files = ["notes.txt", "search/events.out.tfevents.1.host", f"older-run/search/{name}"]
    for relative_path in (*event_files, *user_files):
        (tmp_path / relative_path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / relative_path).touch()
    remove_event_files(tmp_path)
    assert sorted(read_visible_files(tmp_path)) == sorted(user_files)
    assert not (tmp_path / "leaky-split").exists()


@pytest.mark.parametrize("name", ["file/p.csv", "file/new/p.csv", "directory", "x" * 250])
def test_check_writable_rejects_an_unusable_path(tmp_path, name):
    (tmp_path / "file").touch()
    (tmp_path / "directory").mkdir()
    with pytest.raises(InputError, match="Cannot write"):
        check_writable(tmp_path / name)
