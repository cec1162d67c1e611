import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats
from sklearn import metrics

from bubblenet.metrics.assessment import (
    assess_predictions,
    compute_metric_report,
    compute_point_estimates,
)
from bubblenet.metrics.importance import compute_explained_variance
from bubblenet.metrics.intervals import compute_intervals
from bubblenet.metrics.labelled_predictions import LabelledPredictions, concatenate_predictions
from bubblenet.metrics.paired import compute_paired_differences
from bubblenet.metrics.patient_statistics import (
    compute_metrics,
    compute_patient_statistics,
    sum_statistics,
)


def create_predictions(labels, probabilities, groups=None, **subgroups):
    groups = np.arange(len(labels)) if groups is None else np.array(groups)
    thresholds = np.full(len(labels), 0.5)
    return LabelledPredictions(
        np.array(labels), groups, np.array(probabilities), thresholds, subgroups
    )


def create_constant_predictions(is_correct, groups=None):
    """Predict class 0 for every image, with labels that make `is_correct` hold."""
    probabilities = np.tile([0.9, 0.1], (len(is_correct), 1))
    return create_predictions(np.where(is_correct, 0, 1), probabilities, groups)


@settings(max_examples=20)
@given(st.integers(0, 1000), st.integers(2, 5))
def test_compute_metrics_matches_scikit_learn(seed, class_count):
    labels = np.arange(60) % class_count
    probabilities = np.random.default_rng(seed).dirichlet(np.ones(class_count), 60)
    predictions = create_predictions(labels, probabilities, np.arange(60) // 4)
    actual = compute_metrics(sum_statistics(compute_patient_statistics(predictions)))
    for name, expected in compute_point_estimates(predictions).items():
        np.testing.assert_allclose(actual[name][0], expected, atol=1e-12, err_msg=name)
    is_positive = labels == 1
    is_predicted = probabilities.argmax(1) == 1
    one_vs_rest = {
        "accuracy": metrics.accuracy_score(is_positive, is_predicted),
        "balanced_accuracy": metrics.balanced_accuracy_score(is_positive, is_predicted),
        "specificity": metrics.recall_score(~is_positive, ~is_predicted),
        "npv": metrics.precision_score(~is_positive, ~is_predicted),
        "miss_rate": 1 - metrics.recall_score(is_positive, is_predicted),
        "false_discovery_rate": 1 - metrics.precision_score(is_positive, is_predicted),
        "mcc": metrics.matthews_corrcoef(is_positive, is_predicted),
        "kappa": metrics.cohen_kappa_score(is_positive, is_predicted),
        "brier": metrics.brier_score_loss(is_positive, probabilities[:, 1]),
    }
    assert {name: actual[name][0, 1] for name in one_vs_rest} == pytest.approx(one_vs_rest)


def test_calibration_error_weights_bins_by_image_count():
    probabilities = [[0.95, 0.05]] * 4 + [[0.35, 0.65]] * 6
    report = compute_metric_report(create_predictions([0, 0, 0, 1] + [1] * 6, probabilities))
    assert report["calibration_error"] == pytest.approx(0.4 * 0.2 + 0.6 * 0.35)


@pytest.mark.parametrize("groups", [[0, 0, 0], [0, 1, 2]])
def test_assess_predictions_reports_undefined_metrics_as_none(groups):
    predictions = create_predictions([0, 0, 0], [[1.0, 0.0], [0.8, 0.2], [0.0, 1.0]], groups)
    report = assess_predictions(predictions, has_patient_ids=True)
    assert report["auc"] is None
    assert report["specificity_ci"] is None
    assert report["by_class"][1]["recall"] is None
    assert json.loads(json.dumps(report, allow_nan=False))["confusion"] == [[2, 1], [0, 0]]


@pytest.fixture
def mixed_label_predictions():
    scores = np.array([0.9, 0.9, 0.3, 0.2, 0.4, 0.1])
    sites = np.array(list("AAABBB"))
    probabilities = np.c_[1 - scores, scores]
    return create_predictions([0, 0, 1, 0, 1, 0], probabilities, [0, 0, 0, 1, 1, 2], site=sites)


def test_aggregate_by_patient_uses_majority_label_and_mean_probability(mixed_label_predictions):
    patients = mixed_label_predictions.aggregate_by_patient()
    assert patients.labels.tolist() == [0, 1, 0]  # The tie goes to the rarer class.
    assert patients.probabilities[:, 1] == pytest.approx([0.7, 0.3, 0.1])


def test_assess_predictions_reports_patients_and_subgroups(mixed_label_predictions):
    predictions = concatenate_predictions([mixed_label_predictions] * 2, list("aaabbcdddeef"))
    report = assess_predictions(predictions, has_patient_ids=True)
    assert report["by_patient"]["cases"] == 6
    assert report["by_patient"]["mixed"] == 4
    by_site = report["by_subgroup"]["site"]
    assert by_site["A"]["accuracy"] == 0
    assert by_site["B"]["by_patient"]["accuracy"] == 0.5


def test_accuracy_interval_widens_when_errors_cluster_by_patient():
    rows = np.arange(400)
    clustered, scattered = (
        compute_metric_report(create_constant_predictions(rows >= 80, groups))["accuracy_ci"]
        for groups in (rows // 20, rows % 20)
    )
    assert clustered[0] < 0.7 < scattered[0] < 0.8 < scattered[1] < 0.9 < clustered[1]


def test_accuracy_interval_has_nonzero_width_for_perfect_score():
    predictions = create_constant_predictions(np.ones(100, bool), np.arange(100) % 10)
    interval = compute_metric_report(predictions)["accuracy_ci"]
    assert interval == pytest.approx([0.025**0.1, 1], abs=0.05)


def test_accuracy_interval_has_nominal_coverage_for_unequal_patient_sizes():
    rng = np.random.default_rng(0)
    is_covered = []
    for _ in range(500):
        groups = np.repeat(np.arange(25), rng.lognormal(2.3, 0.85, 25).clip(1, 88).astype(int))
        noise = (rng.normal(size=25)[groups] + rng.normal(size=len(groups))) / 2**0.5
        predictions = create_constant_predictions(noise < special.ndtri(0.75), groups)
        low, high = compute_intervals(compute_patient_statistics(predictions), 100)["accuracy"]
        is_covered.append(low[-1] <= 0.75 <= high[-1])
    assert 0.92 <= np.mean(is_covered) <= 0.98


def compute_accuracy_difference(groups):
    """Compare a model that misclassifies images 0-2 with one that misclassifies images 10-19."""
    rows = np.arange(120)
    labels = rows % 2
    correct = np.eye(2)[labels] * 0.8 + 0.1
    first, second = (
        create_predictions(labels, np.where(is_error[:, None], 1 - correct, correct), groups)
        for is_error in (rows < 3, rows // 10 == 1)
    )
    return compute_paired_differences(first, second)["accuracy"]


def test_paired_test_matches_mcnemar_for_one_image_per_patient():
    result = compute_accuracy_difference(groups=np.arange(120))
    assert result["difference"] == pytest.approx(7 / 120)
    assert result["p"] == pytest.approx(stats.binomtest(3, 13).pvalue, abs=0.02)


def test_paired_test_counts_each_patient_once():
    result = compute_accuracy_difference(groups=np.arange(120) // 10)
    assert result["p"] == 1
    assert result["ci"][0] < 0 < result["ci"][1]


@pytest.fixture
def trials():
    """A parameter that determines the losses, an irrelevant parameter, and the losses."""
    rng = np.random.default_rng(0)
    relevant, irrelevant = rng.random((2, 60))
    losses = (relevant - 0.5) ** 2 + rng.normal(0, 0.01, 60)
    return relevant.tolist(), irrelevant.tolist(), losses


def test_explained_variance_separates_relevant_from_irrelevant_parameter(trials):
    relevant, irrelevant, losses = trials
    assert compute_explained_variance(relevant, losses)[0] > 0.7
    assert compute_explained_variance(irrelevant, losses)[0] < 0.1


def test_explained_variance_detects_categorical_effect(trials):
    relevant, _, losses = trials
    categories = ["far" if abs(value - 0.5) > 0.25 else "near" for value in relevant]
    assert compute_explained_variance(categories, losses)[1] < 1e-6


def test_explained_variance_is_none_for_too_few_trials(trials):
    relevant, _, losses = trials
    assert compute_explained_variance(relevant[:4], losses[:4]) is None
