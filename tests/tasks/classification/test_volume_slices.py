"""The bcm-cnn recipe, which classifies the slices of BraTS volumes."""

import numpy as np
import pytest
from support import read_csv

import bubblenet

SMALL_SETTINGS = {
    "model.backbone": "support:tiny",
    "stages.sizes": [24],
    "stages.epochs": 1,
    "data.slice_step": 2,
    "cluster.cpus": 1,
    "report.figures": False,
}


@pytest.fixture(scope="module")
def comparison(cases_directory, tmp_path_factory):
    return bubblenet.compare(
        "bcm-cnn",
        data=cases_directory,
        out=tmp_path_factory.mktemp("comparison"),
        seeds=2,
        trials=2,
        ray=False,
        settings=SMALL_SETTINGS,
        quiet=True,
    )


def test_compare_scores_tuned_network_and_baselines(comparison):
    rows = read_csv(comparison.folder / "tables/models.csv")
    assert [row["Model"] for row in rows[:3]] == ["Tuned network", "Untuned network", "Linear SVM"]
    assert len(rows) == 6
    assert float(rows[2]["Sensitivity"]) > 0.7


def test_compare_aggregates_accuracy_over_seeds(comparison):
    scores = comparison.summary["test"]["models"]["Tuned network"]
    assert scores["accuracy"] == pytest.approx(np.mean(scores["accuracies"]))
    rows = {row["Statistic"]: row for row in read_csv(comparison.folder / "tables/runs.csv")}
    assert float(rows["Sum"]["Tuned network"]) == pytest.approx(sum(scores["accuracies"]))


def test_compare_counts_each_test_patient_once(comparison):
    scores = comparison.summary["test"]["models"]["Tuned network"]
    assert scores["groups"] == comparison.summary["data"]["test"]["groups"]
