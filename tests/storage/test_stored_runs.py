"""The runs, bundles and other outputs that commit 40c8107 stored must still open and resume."""

import json
from pathlib import Path

import nibabel
import numpy as np
import pytest
from fixtures.stored_runs import (
    INTERRUPTED_TASKS,
    TASKS,
    extract_stored_runs,
    run_comparison,
    run_task,
)
from support import invoke_cli, read_absolute_rows, read_csv, write_csv

import bubblenet
from bubblenet.data.audit import descriptions

CLASSIFICATION_TASKS = ("classify", "features")


@pytest.fixture
def root(tmp_path):
    extract_stored_runs(tmp_path)
    return tmp_path


def read_summary(directory):
    return json.loads((directory / "summary.json").read_bytes())


def read_split(directory):
    rows = read_csv(directory / "split.csv")
    return {Path(row["path"]).name: row["split"] for row in rows}


def read_probabilities(path):
    return {Path(row["path"]).name: float(row["p_cancer"]) for row in read_csv(path)}


@pytest.mark.parametrize("task", CLASSIFICATION_TASKS)
def test_stored_bundle_reproduces_stored_probabilities(root, task):
    model = bubblenet.load(root / f"{task}-finished/model")
    model.predict(root / "images").to_csv(root / "predictions.csv")
    expected = read_probabilities(root / f"{task}-predictions.csv")
    assert read_probabilities(root / "predictions.csv") == pytest.approx(expected, abs=1e-4)


def test_stored_segmenter_reproduces_stored_mask(root):
    model = bubblenet.load(root / "segment-finished/model")
    model.predict(root / "cases/case00", root / "masks")
    actual = nibabel.load(root / "masks/case00.nii.gz").get_fdata()
    expected = nibabel.load(root / "segment-masks/case00.nii.gz").get_fdata()
    assert np.mean(actual == expected) > 0.999


@pytest.mark.parametrize("task", INTERRUPTED_TASKS)
def test_stored_run_resumes_without_repeating_a_stage(root, task):
    directory = root / f"{task}-interrupted"
    journal = (directory / "journal.jsonl").read_bytes()
    split = read_split(directory)
    result = run_task(root, task, "interrupted")
    assert (directory / "journal.jsonl").read_bytes().startswith(journal)
    stages = [(row["trial"], row["stage"]) for row in read_csv(directory / "trials.csv")]
    assert len(stages) == len(set(stages)) > 1
    assert read_split(directory) == split
    assert result.summary["test"]


@pytest.mark.parametrize("task", INTERRUPTED_TASKS)
def test_stored_run_reports_and_extends_without_rescoring(root, task):
    directory = root / f"{task}-finished"
    stored = read_summary(directory)
    score = "dice" if task == "segment" else "log_loss"
    summary = run_task(root, task, "finished").summary
    assert (summary["test"][score], summary["test_opened"]) == (stored["test"][score], 1)
    assert invoke_cli("report", directory).exit_code == 0
    if trial_count := TASKS[task][3]:
        run_task(root, task, "finished", trials=trial_count + 1)
        assert len({row["trial"] for row in read_csv(directory / "trials.csv")}) == trial_count + 1


def test_stored_run_keeps_a_leaking_split_and_is_labelled_leaky(root):
    directory = root / "examinations-finished"
    split = read_split(directory)
    assert not read_summary(directory)["data"]["leaky"]
    summary = run_task(root, "examinations", "finished", trials=2).summary
    assert read_split(directory) == split
    assert summary["data"]["leaky"] and summary["data"]["leaking_groups"] > 5
    assert "LEAKY" in (directory / "report.html").read_text(encoding="utf-8")


def test_stored_run_resumes_with_coarse_duplicate_detection(root, monkeypatch):
    monkeypatch.setattr(descriptions, "MAX_FINE_IMAGES", 10)
    expected = read_summary(root / "classify-finished")["test"]["log_loss"]
    assert run_task(root, "classify", "finished").summary["test"]["log_loss"] == expected


@pytest.mark.parametrize("change", ["relabel", "remove", "add"])
def test_stored_run_rejects_changed_data(root, phantom_table, change):
    rows = read_absolute_rows(root / "images/patients.csv")
    changed_rows = {
        "relabel": [rows[0] | {"label": "cancer"}, *rows[1:]],
        "remove": rows[1:],
        "add": [*rows, rows[0] | {"path": read_absolute_rows(phantom_table)[0]["path"]}],
    }[change]
    with pytest.raises(bubblenet.InputError, match="other data"):
        run_task(root, "classify", "finished", data=write_csv(root / "new.csv", changed_rows))


def test_stored_runs_can_be_ensembled_and_evaluated(root):
    runs = [root / f"{task}-finished" for task in CLASSIFICATION_TASKS]
    options = {"settings": {"report.figures": False}, "quiet": True}
    result = bubblenet.ensemble(runs, out=root / "ensemble", **options)
    assert result.summary["positive_class"] == "cancer"
    stored = read_summary(runs[0])["test"]
    cohort = root / "images/patients.csv"
    test = bubblenet.evaluate(runs[0], cohort, out=root / "evaluation", **options).summary["test"]
    assert test["cases"] == stored["cases"]
    assert test["log_loss"] == pytest.approx(stored["log_loss"], abs=1e-4)


def test_stored_audit_keeps_its_split_when_rerun(root):
    expected = read_split(root / "audit")
    bubblenet.audit(root / "images/patients.csv", out=root / "audit", quiet=True)
    assert read_split(root / "audit") == expected


def test_stored_comparison_is_extended_by_more_seeds(root):
    stored = read_summary(root / "comparison")["searches"]
    searches = run_comparison(root, seeds=3).summary["searches"]
    assert len(searches) == 6
    best_losses = {search["best_loss"] for search in searches}
    assert {search["best_loss"] for search in stored} <= best_losses


def edit_stored_settings(journal, changes):
    first_line, other_lines = journal.read_text().split("\n", 1)
    run_started = json.loads(first_line)
    run_started["settings"] |= changes
    journal.write_text(f"{json.dumps(run_started)}\n{other_lines}")


@pytest.mark.parametrize(
    ("task", "key", "message"),
    [
        ("classify", "the digest of your network's code", "network's code was"),
        ("features", "the networks' weights", "networks' weights was"),
        ("classify", "train.renamed", "does not know"),
    ],
)
def test_stored_run_checks_every_key_of_its_journal(root, task, key, message):
    edit_stored_settings(root / f"{task}-interrupted/journal.jsonl", {key: ["other"]})
    with pytest.raises(bubblenet.InputError, match=message):
        run_task(root, task, "interrupted")
