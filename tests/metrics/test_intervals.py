import numpy as np
import pytest
from scipy import special
from simulated_cohorts import Population, measure_coverage

from bubblenet.metrics.assessment import compute_metric_report
from bubblenet.metrics.labelled_predictions import LabelledPredictions
from bubblenet.metrics.paired import compute_paired_differences
from bubblenet.tasks.segmentation.metrics import summarize_by_patient


@pytest.mark.parametrize(("rare_count", "class_count"), [(1, 2), (3, 2), (1, 3)])
def test_intervals_cover_every_metric_with_rare_class(rare_count, class_count):
    for name, coverage in measure_coverage(Population(rare_count, class_count), 150).items():
        assert coverage.min() >= 0.9, name


def test_mcc_interval_is_wide_for_one_positive_patient():
    groups = np.arange(200) // 10
    is_predicted = np.arange(200) < 5
    probabilities = np.eye(2)[is_predicted.astype(int)] * 0.8 + 0.1
    result = compute_metric_report(
        LabelledPredictions((groups == 0).astype(int), groups, probabilities, np.full(200, 0.5))
    )
    assert result["mcc_ci"][0] < 0.2
    assert result["mcc_ci"][1] > 0.95
    assert result["accuracy_ci"][0] > 0.8


@pytest.mark.parametrize("seed", range(12))
def test_paired_interval_excludes_zero_exactly_if_p_is_significant(seed):
    rng = np.random.default_rng(seed)
    predictions = Population(
        rng.integers(1, 12), 2 + seed % 2, has_slices=seed % 3 > 0
    ).draw_sample(rng)
    predictions = predictions.select_rows(predictions.groups < rng.choice([4, 7, 25, 25]))
    one_hot_labels = np.eye(predictions.probabilities.shape[1])[predictions.labels]
    for shift in (0.0, 0.05, 0.5, 1.0, 3.0):
        shifted = predictions.with_probabilities(
            special.softmax(np.log(predictions.probabilities) + shift * one_hot_labels, 1)
        )
        for name, result in compute_paired_differences(predictions, shifted).items():
            low, high = result["ci"]
            assert low <= result["difference"] <= high
            assert (low > 0 or high < 0) == (result["p"] < 0.05), (name, shift)


def test_paired_test_detects_perfect_model_against_chance():
    predictions = Population(12, separation=0.01, has_slices=False).draw_sample(
        np.random.default_rng(1)
    )
    perfect = predictions.with_probabilities(np.eye(2)[predictions.labels] * 0.98 + 0.01)
    for name, result in compute_paired_differences(predictions, perfect).items():
        assert result["p"] < 0.05, name


@pytest.mark.parametrize("patient_count", [3, 8, 25])
def test_summarize_by_patient_covers_mean_dice_with_missed_regions(patient_count):
    rng = np.random.default_rng(0)
    shape = (400, patient_count)
    samples = rng.beta(34, 6, shape) * (rng.random(shape) > 0.1)
    bounds = np.array(
        [summarize_by_patient(sample, np.arange(patient_count), 1, 0)["ci"] for sample in samples]
    )
    assert np.mean((bounds[:, 0] <= 0.765) & (bounds[:, 1] >= 0.765)) >= 0.93
