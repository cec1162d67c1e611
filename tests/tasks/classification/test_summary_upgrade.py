"""Upgrade the results that version 1 stored. Their classes are cancer and normal."""

import json

import pytest
from support import read_csv

import bubblenet
from bubblenet.commands.report import rewrite_report
from bubblenet.config.resolved import load_config
from bubblenet.experiment.results import load_summary, upgrade_results
from bubblenet.storage.directories import OutputDirectory, RunDirectory

NO_FIGURES = {"report.figures": False}


def write_unvalidated_summary(run_directory, summary):
    """Write a format 1 summary, which `RunDirectory.write_summary` would reject."""
    run_directory.summary.write_text(json.dumps(summary))


@pytest.mark.parametrize("task", ["classify", "features"])
def test_report_and_ensemble_convert_format_1_to_positive_class_rates(stored_runs_directory, task):
    run_directory = RunDirectory(stored_runs_directory / f"{task}-finished")
    cancer_scores = run_directory.read_summary()["test"]["by_class"][0]
    rewrite_report(run_directory.path)
    ensemble = bubblenet.ensemble(
        run_directory.path, out=stored_runs_directory / "out", settings=NO_FIGURES, quiet=True
    )
    for path in (run_directory.path, ensemble.folder):
        summary = OutputDirectory(path).read_summary()
        assert summary["format"] == 2
        assert summary["positive_class"] == "cancer"
        rows = {row["Measure"]: row for row in read_csv(path / "tables/scores.csv")}
        assert rows["Recall"]["Positive class"] == "cancer"
    upgraded_scores = load_summary(run_directory)["test"]
    for metric in ("recall", "specificity", "precision", "f1"):
        assert upgraded_scores[metric] == cancer_scores[metric]


def test_upgrade_summary_reconciles_p_values_with_intervals(stored_runs_directory):
    run_directory = RunDirectory(stored_runs_directory / "features-finished")
    summary = run_directory.read_summary()
    comparison = summary["features"]["models"][1]["lead"]
    comparison["log_loss"] = {"difference": -0.02, "ci": [-0.082, 0.042], "p": 0.001}
    comparison["accuracy"] = {"difference": 0.2, "ci": [0.1, 0.3], "p": 0.25}
    write_unvalidated_summary(run_directory, summary)
    upgraded_comparison = load_summary(run_directory)["features"]["models"][1]["lead"]
    assert upgraded_comparison["log_loss"]["p"] > 0.05
    assert upgraded_comparison["accuracy"]["p"] == 0.25
    assert upgraded_comparison["accuracy"]["ci"] is None


def test_upgrade_results_widens_dice_interval(stored_runs_directory):
    run_directory = RunDirectory(stored_runs_directory / "segment-finished")
    summary = run_directory.read_summary()
    summary["val"]["cases"] = [{"dice": {"whole": 0.8}}] * 5
    summary["val"]["dice_ci"]["whole"] = [0.8, 0.8]
    write_unvalidated_summary(run_directory, summary)
    upgraded_summary = upgrade_results(run_directory)
    assert run_directory.read_summary()["format"] == 2
    assert upgraded_summary["val"]["dice_ci"]["whole"][0] < 0.5


def test_load_config_keeps_ignored_setting_of_stored_config(stored_runs_directory):
    text = (stored_runs_directory / "segment-finished/config.yaml").read_text()
    path = stored_runs_directory / "copy.yaml"
    path.write_text(text.replace("shear: 0.0", "shear: 5.0"))
    assert load_config(path, {}).config.augment.shear == 5


def test_load_config_accepts_every_stored_config(stored_runs_directory):
    paths = list(stored_runs_directory.glob("*/config.yaml"))
    assert paths
    for path in paths:
        load_config(path, {})
