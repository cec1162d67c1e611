import pytest

from bubblenet import InputError
from bubblenet.storage.comparison import ComparisonDirectory, SearchKey, SearchRecord


@pytest.fixture
def directory(tmp_path):
    directory = ComparisonDirectory(tmp_path)
    directory.initialize({"trials": 5}, {})
    return directory


def test_save_record_separates_keys_that_differ_only_in_punctuation(directory):
    keys = [
        SearchKey(task, "dcwoa:population=4", 0) for task in ("../a b", "a/b", "A-B", "脑" * 300)
    ]
    records = [SearchRecord(key=key, losses=[None, 0.1 + 0.2]) for key in keys]
    for record in records:
        directory.save_record(record)
    assert [directory.load_record(key) for key in keys] == records
    assert directory.count_records() == 4
    assert directory.load_record(SearchKey("a/b", "dcwoa:population=4", 1)) is None


def test_load_record_reports_corrupt_file(directory):
    key = SearchKey("task", "tpe", 0)
    directory.save_record(SearchRecord(key=key))
    (path,) = directory.searches.iterdir()
    path.write_text("{")
    with pytest.raises(InputError, match=f"{path.name} is corrupt"):
        directory.load_record(key)


def test_comparison_settings_allow_additions_but_not_changes(directory):
    directory.initialize({"table b": "digest"}, {})
    assert directory.read_settings() == {"trials": 5, "table b": "digest"}
    with pytest.raises(InputError, match="trials was 5 and is now None"):
        directory.check_settings_unchanged({"trials": None, "table c": "digest"})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"format": 2}', "newer bubblenet"),
        ('{"format": 0}', "corrupt"),
        ("[]", "corrupt"),
        ("", "corrupt"),
    ],
)
def test_read_settings_rejects_newer_or_corrupt_file(directory, text, message):
    directory.setup.write_text(text)
    with pytest.raises(InputError, match=message):
        directory.read_settings()


def test_lock_rejects_unrelated_directory_without_modifying_it(tmp_path):
    (tmp_path / "journal.jsonl").touch()
    expected_error = pytest.raises(
        InputError, match=r"journal\.jsonl, and is not a comparison directory"
    )
    with expected_error, ComparisonDirectory(tmp_path).lock():
        pass
    assert [path.name for path in tmp_path.iterdir()] == ["journal.jsonl"]


def test_lock_rejects_locked_directory(directory):
    with directory.lock(), pytest.raises(InputError, match="in progress"), directory.lock():
        pass
