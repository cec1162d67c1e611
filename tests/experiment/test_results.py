"""Summaries are validated against `storage.summary.Summary` when they are written or loaded."""

import json
from functools import reduce
from operator import getitem

import pytest
from fixtures.stored_runs import TASKS, extract_stored_runs
from pydantic import ValidationError

from bubblenet import InputError
from bubblenet.experiment.results import load_summary
from bubblenet.experiment.task import get_stored_task
from bubblenet.storage.directories import OutputDirectory
from bubblenet.storage.summary import SUMMARY_FORMAT, validate_summary


@pytest.fixture(scope="module")
def stored_runs(tmp_path_factory):
    """The directories of the stored finished runs, by task. Tests must not modify them."""
    root = tmp_path_factory.mktemp("stored")
    extract_stored_runs(root)
    return {task: OutputDirectory(root / f"{task}-finished") for task in TASKS}


@pytest.fixture
def summary(stored_runs):
    return load_summary(stored_runs["segment"])


def load_from_json(directory, content):
    (directory / "summary.json").write_text(json.dumps(content))
    return load_summary(OutputDirectory(directory))


@pytest.mark.parametrize("task", TASKS)
def test_stored_summary_is_valid_after_upgrade(stored_runs, task):
    directory = stored_runs[task]
    summary = load_summary(directory)
    assert validate_summary(summary)["format"] == SUMMARY_FORMAT
    assert directory.read_summary()["format"] == 1


@pytest.mark.parametrize(
    ("task", "class_name"),
    [
        ("classify", "ClassificationTask"),
        ("features", "FeatureSelectionTask"),
        ("segment", "SegmentationTask"),
    ],
)
def test_get_stored_task_identifies_a_stored_summary(stored_runs, task, class_name):
    assert type(get_stored_task(stored_runs[task].read_summary())).__name__ == class_name


def test_get_stored_task_names_an_unknown_task(summary):
    with pytest.raises(InputError, match=r"no task 'detect'\. Upgrade"):
        get_stored_task(summary | {"task": "detect"})


def test_load_summary_keeps_keys_that_a_task_adds(summary, tmp_path):
    summary["boxes"] = [1, 2]
    assert load_from_json(tmp_path, summary)["boxes"] == [1, 2]


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("format", "2"),
        ("kind", "other"),
        ("classes", "tumour"),
        ("data.leaky", "no"),
        ("data.test.images", 1.5),
        ("search.best.trial", None),
    ],
)
def test_load_summary_names_a_key_with_an_invalid_value(summary, tmp_path, key, value):
    *parent_keys, name = key.split(".")
    reduce(getitem, parent_keys, summary)[name] = value
    with pytest.raises(InputError, match=rf"summary\.json is corrupt at '{key}'"):
        load_from_json(tmp_path, summary)


@pytest.mark.parametrize("format_version", [1, SUMMARY_FORMAT])
@pytest.mark.parametrize("key", ["task", "test", "versions"])
def test_load_summary_names_a_missing_key(summary, tmp_path, key, format_version):
    summary["format"] = format_version
    del summary[key]
    with pytest.raises(InputError, match=f"is corrupt at '{key}': Field required"):
        load_from_json(tmp_path, summary)


def test_load_summary_rejects_a_newer_format(summary, tmp_path):
    with pytest.raises(InputError, match="newer bubblenet"):
        load_from_json(tmp_path, summary | {"format": SUMMARY_FORMAT + 1})


@pytest.mark.parametrize("text", ["", '{"format": 2', "[]", "{}"])
def test_load_summary_rejects_a_file_that_is_no_summary(tmp_path, text):
    (tmp_path / "summary.json").write_text(text)
    with pytest.raises(InputError, match="holds no finished run"):
        load_summary(OutputDirectory(tmp_path))


def test_write_summary_writes_nothing_if_invalid(summary, tmp_path):
    directory = OutputDirectory(tmp_path)
    with pytest.raises(ValidationError, match="notes"):
        directory.write_summary(summary | {"notes": None})
    assert not directory.summary.exists()
