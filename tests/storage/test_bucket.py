"""Runs that are stored in a bucket on a local S3 server."""

import shutil
import threading
from types import SimpleNamespace

import pytest
from support import read_untimed_trials, run_quick_search

from bubblenet import InputError, RunError
from bubblenet.storage import mirror
from bubblenet.storage.backend import Storage
from bubblenet.storage.directories import RunDirectory
from bubblenet.storage.events import RunPaused, StageFinished
from bubblenet.storage.journal import Journal

pytestmark = pytest.mark.usefixtures("s3_server")


@pytest.fixture
def uri(tmp_path, monkeypatch):
    monkeypatch.setattr(mirror, "LEASE_RENEWAL_INTERVAL_S", 1.0)
    return f"s3://scans/runs/{tmp_path.name}"


def read_bucket_files(uri):
    storage = Storage(uri)
    return {name: storage.read(name) for name in storage.list_files()}


@pytest.fixture(scope="module")
def bucket_run(phantom_table, s3_server):
    """A completed run in a bucket, with a snapshot of its files."""
    uri = "s3://scans/runs/completed"
    result = run_quick_search(uri, phantom_table)
    return SimpleNamespace(uri=uri, directory=result.folder, files=read_bucket_files(uri))


def test_bucket_run_matches_local_run(bucket_run, completed_run):
    assert read_untimed_trials(bucket_run.directory) == read_untimed_trials(completed_run.folder)
    for path in completed_run.model.iterdir():
        assert bucket_run.files[f"model/{path.name}"] == path.read_bytes()
    assert {"report.html", "summary.json", "trials.csv"} < bucket_run.files.keys()


def test_bucket_run_does_not_store_secret_key(bucket_run, s3_server):
    secret_key = s3_server["AWS_SECRET_ACCESS_KEY"].encode()
    assert not any(secret_key in content for content in bucket_run.files.values())


def test_bucket_run_is_unchanged_by_rejected_resume(bucket_run, phantom_table):
    with pytest.raises(InputError, match="seed was 0"):
        run_quick_search(bucket_run.uri, phantom_table, seed=1)
    assert read_bucket_files(bucket_run.uri) == bucket_run.files


def test_bucket_run_resumes_locally_after_download(bucket_run, phantom_table, tmp_path):
    for name, content in bucket_run.files.items():
        path = tmp_path / "run" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    result = run_quick_search(tmp_path / "run", phantom_table, trials=5)
    assert result.summary["search"]["candidates"] == 5


def test_bucket_run_resumes_on_new_machine_after_driver_crash(
    phantom_table, uri, tmp_path, monkeypatch
):
    original_append = Journal.append

    def append_and_exit_after_three_stages(journal, event):
        original_append(journal, event)
        if len(journal.get_events(StageFinished)) == 3:
            raise SystemExit

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Journal, "append", append_and_exit_after_three_stages)
        patch.setattr(mirror.BucketMirror, "publish", lambda self: None)
        run_quick_search(uri, phantom_table)
    Storage(uri).write(mirror.LEASE_FILE_NAME, b"never released")
    journal_storage = Storage(uri) / "journal"
    events = b"".join(map(journal_storage.read, sorted(journal_storage.list_files())))
    monkeypatch.setattr(mirror, "LEASE_TIMEOUT_S", 0.2)
    result = run_quick_search(uri, phantom_table, {"data.cache": tmp_path / "another machine"})
    assert events.count(b'"event":"finished"') == 3
    assert Storage(uri).read("journal.jsonl").startswith(events)
    stages = [(row["trial"], row["stage"]) for row in read_untimed_trials(result.folder)]
    assert len(set(stages)) == len(stages) > 4


def test_lease_rejects_second_driver(uri, tmp_path):
    first = RunDirectory(uri, tmp_path / "first")
    second = RunDirectory(uri, tmp_path / "second")
    with first.lock(), pytest.raises(InputError, match="in progress"), second.lock():
        pass
    assert not [thread for thread in threading.enumerate() if "repeat" in thread.name]


def test_bucket_journal_rejects_append_after_takeover(uri, tmp_path):
    first = RunDirectory(uri, tmp_path / "first")
    second = RunDirectory(uri, tmp_path / "second")
    with first.lock():
        second.path.mkdir(parents=True)  # Simulate a takeover after the lease has timed out.
        first_journal = first.open_journal()
        second.open_journal().append(RunPaused(elapsed_seconds=2))
        with pytest.raises(RunError, match="Another driver"):
            first_journal.append(RunPaused(elapsed_seconds=1))
    with first.lock():
        assert first.open_journal().events == [RunPaused(elapsed_seconds=2)]


def test_mirror_does_not_publish_after_losing_lease(uri, tmp_path, monkeypatch):
    monkeypatch.setattr(mirror, "LEASE_RENEWAL_INTERVAL_S", 3600)
    directory = RunDirectory(uri, tmp_path)
    with directory.lock():
        Storage(uri).write(mirror.LEASE_FILE_NAME, b"other driver")
        directory.summary.write_text("stale")
    assert read_bucket_files(uri) == {mirror.LEASE_FILE_NAME: b"other driver"}


def test_mirror_recovers_from_cleared_cache_and_corrupt_journal_replica(uri, tmp_path):
    directory = RunDirectory(uri, tmp_path)
    with directory.lock():
        directory.open_journal().append(RunPaused(elapsed_seconds=1))
        directory.model.mkdir()
        (directory.model / "bundle.json").write_text("{}")
        directory.publish()
        shutil.rmtree(directory.path)
    Storage(uri).write("journal.jsonl", b"invalid\n")
    with directory.lock():
        assert directory.open_journal().events == [RunPaused(elapsed_seconds=1)]
        assert (directory.model / "bundle.json").exists()


def test_run_rejects_prefix_with_unrelated_files(phantom_table, uri):
    Storage(uri).write("thesis.tex", b"user content")
    with pytest.raises(InputError, match=r"such as thesis\.tex"):
        run_quick_search(uri, phantom_table)
    assert read_bucket_files(uri) == {"thesis.tex": b"user content"}


@pytest.mark.parametrize(
    ("out", "message"),
    [
        ("s3://no-such-bucket/run", "bucket does not exist"),
        ("s3://scans", "requires a prefix"),
        ("gs://scans/run", "got gs://"),
        ("s3://me:hunter2@scans/run", "must not contain credentials"),
        ("s3://scans/run?secret_key=hunter2", "must not contain credentials"),
    ],
)
def test_run_rejects_invalid_uri_without_revealing_credentials(phantom_table, out, message):
    with pytest.raises(InputError, match=message) as error:
        run_quick_search(out, phantom_table)
    assert "hunter2" not in str(error.value)
