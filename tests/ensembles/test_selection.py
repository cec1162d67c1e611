import numpy as np
import pytest
from scipy import special
from sklearn import metrics

from bubblenet.config.sections.results import Ensemble
from bubblenet.ensembles.calibration import fit_temperature, fit_threshold
from bubblenet.ensembles.combiner import CombinationRule, Combiner
from bubblenet.ensembles.methods import HYBRID_SIZES, METHODS
from bubblenet.ensembles.selection import DEFAULT_METHOD, select_ensemble
from bubblenet.ensembles.validation_predictions import ValidationPredictions
from bubblenet.metrics.labelled_predictions import predict_labels
from bubblenet.metrics.scores import compute_accuracy, compute_log_loss, compute_objective_loss

GROUPS = np.arange(300) // 10
CLASSES = ["a", "b", "c"]
ZERO_LATENCIES_MS = [0, 0, 0]


def simulate_predictions(margins, class_count=3, seed=0, bias=0.0, **options):
    """Simulate a member for each of `margins`, which is added to the true class's logit."""
    labels = GROUPS % class_count
    noise = np.random.default_rng(seed).normal(size=(len(margins), len(labels), class_count)) + bias
    logits = np.array(margins)[:, None, None] * np.eye(class_count)[labels] + noise
    return ValidationPredictions(special.softmax(logits, axis=2), labels, GROUPS, **options)


def apply_rule(rule, validation):
    return Combiner(rules=[rule]).predict(validation.member_probabilities)


@pytest.mark.parametrize("name", METHODS)
def test_method_improves_accuracy_on_held_out_patients(name):
    validation = simulate_predictions([1.3] * 5, seed=0)
    held_out = simulate_predictions([1.3] * 5, seed=1)
    combined = apply_rule(METHODS[name](validation), held_out)
    np.testing.assert_allclose(combined.sum(1), 1)
    mean_member_accuracy = np.mean(
        [compute_accuracy(held_out.labels, member) for member in held_out.member_probabilities]
    )
    min_gain = -0.05 if name == "single" else 0.03
    assert compute_accuracy(held_out.labels, combined) > mean_member_accuracy + min_gain


@pytest.mark.parametrize("objective", ["log_loss", "accuracy", "macro_f1", "auc"])
@pytest.mark.parametrize("name", ["dcwoa", "genetic", "grid", "greedy"])
def test_weight_search_outperforms_every_member_and_their_mean(name, objective):
    validation = simulate_predictions([1.5, 1.5, -1], objective=objective)
    rule = METHODS[name](validation)
    baselines = [*validation.member_probabilities, validation.member_probabilities.mean(0)]
    baseline_losses = [
        compute_objective_loss(objective, validation.labels, baseline) for baseline in baselines
    ]
    loss = compute_objective_loss(objective, validation.labels, apply_rule(rule, validation))
    assert loss < min(baseline_losses)
    assert sum(rule.weights) == pytest.approx(1)
    assert rule.weights[2] < 0.2


@pytest.mark.parametrize(("member_count", "expected_class"), [(3, 0), (4, 1)])
def test_vote_follows_majority_and_breaks_tie_by_probability(member_count, expected_class):
    probabilities = np.array([[[0.51, 0.49]], [[0.51, 0.49]], [[0.0, 1.0]], [[0.4, 0.6]]])
    combiner = Combiner(rules=[CombinationRule.from_weights("vote", np.ones(member_count))])
    assert combiner.predict(probabilities[:member_count]).argmax() == expected_class


def test_out_of_fold_prediction_is_independent_of_patient_labels():
    original = simulate_predictions([0.5, 1, 1.5])
    # The first patient's last slice keeps its label, so the fold assignment does not change.
    labels = np.where(np.arange(300) < 5, 2, original.labels)
    relabelled = ValidationPredictions(original.member_probabilities, labels, GROUPS)
    settings = Ensemble(calibrate=False)
    expected = select_ensemble(original, settings, CLASSES, ZERO_LATENCIES_MS).fitted_methods
    actual = select_ensemble(relabelled, settings, CLASSES, ZERO_LATENCIES_MS).fitted_methods
    assert expected.keys() == {*METHODS, *HYBRID_SIZES, DEFAULT_METHOD}
    for name in METHODS:
        np.testing.assert_allclose(
            actual[name].out_of_fold_probabilities[:10],
            expected[name].out_of_fold_probabilities[:10],
        )
    assert actual["stacking"].combiner != expected["stacking"].combiner


def test_select_ensemble_keeps_default_method_without_significant_gain():
    validation = simulate_predictions([0.0] * 3)
    selection = select_ensemble(validation, Ensemble(), CLASSES, ZERO_LATENCIES_MS)
    assert selection.method == DEFAULT_METHOD


def test_select_ensemble_selects_linear_rule_for_biased_members():
    validation = simulate_predictions([1.5] * 3, bias=np.array([2.5, 0, 0]))
    selection = select_ensemble(validation, Ensemble(), CLASSES, ZERO_LATENCIES_MS)
    assert selection.method != DEFAULT_METHOD
    rules = selection.fitted_methods[selection.method].combiner.rules
    assert "linear" in {rule.kind for rule in rules}


@pytest.mark.parametrize(
    ("limits", "expected_indices"),
    [({"max_members": 1}, [2]), ({"max_milliseconds": 7}, [0, 1]), ({"max_milliseconds": 1}, [0])],
)
def test_select_ensemble_keeps_best_members_within_limits(limits, expected_indices):
    validation = simulate_predictions([1, 1.5, 3])
    selection = select_ensemble(validation, Ensemble(**limits), CLASSES, [2, 5, 20])
    assert selection.member_indices.tolist() == expected_indices


def test_select_ensemble_handles_one_hot_member_and_single_patient():
    labels = np.array([0, 1, 1])
    validation = ValidationPredictions(np.eye(2)[None, labels], labels, np.zeros(3, int))
    selection = select_ensemble(validation, Ensemble(), CLASSES[:2], [0])
    for method in selection.fitted_methods.values():
        probabilities = method.combiner.predict(validation.member_probabilities)
        assert predict_labels(probabilities, method.combiner.threshold).tolist() == [0, 1, 1]


def test_hybrid_method_averages_its_components():
    validation = simulate_predictions([0.5, 1, 1.5])
    components = ["voting", "stacking", "dcwoa"]
    settings = Ensemble(method="+".join(components), calibrate=False)
    selection = select_ensemble(validation, settings, CLASSES, ZERO_LATENCIES_MS)
    probabilities = {
        name: method.combiner.predict(validation.member_probabilities)
        for name, method in selection.fitted_methods.items()
    }
    for hybrid, names in ((selection.method, components), ("hybrid", METHODS.keys() - {"single"})):
        expected = np.mean([probabilities[name] for name in names], axis=0)
        np.testing.assert_allclose(probabilities[hybrid], expected, atol=1e-6)


@pytest.fixture(scope="module")
def calibrated_sample():
    """Logits, and labels that are drawn from their softmax."""
    rng = np.random.default_rng(0)
    logits = 1.5 * rng.normal(size=(4000, 3))
    return logits, (logits + rng.gumbel(size=logits.shape)).argmax(1)


def test_fit_temperature_recovers_overconfidence_factor(calibrated_sample):
    logits, labels = calibrated_sample
    temperature = fit_temperature(special.softmax(2 * logits, 1), labels, patient_count=4000)
    assert temperature == pytest.approx(2, rel=0.06)


def test_fit_temperature_shrinks_towards_one_for_few_patients(calibrated_sample):
    logits, labels = calibrated_sample
    assert 1 < fit_temperature(special.softmax(2 * logits, 1), labels, patient_count=3) < 1.5


def test_combiner_temperature_restores_calibrated_log_loss(calibrated_sample):
    logits, labels = calibrated_sample
    combiner = Combiner(rules=[CombinationRule(kind="mean", weights=[1])], temperature=2)
    probabilities = combiner.predict(special.softmax(2 * logits, 1)[None])
    expected = compute_log_loss(labels, special.softmax(logits, 1))
    assert compute_log_loss(labels, probabilities) == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("positive_index", [0, 1])
@pytest.mark.parametrize("sensitivity", [0.5, 0.9, 1.0])
def test_fit_threshold_maximizes_specificity_at_target_sensitivity(positive_index, sensitivity):
    validation = simulate_predictions([1], class_count=2)
    probabilities = validation.member_probabilities[0]
    is_positive = validation.labels == positive_index
    threshold = fit_threshold(probabilities, validation.labels, positive_index, sensitivity)
    is_predicted_positive = predict_labels(probabilities, threshold) == positive_index
    false_positive_rates, true_positive_rates, _ = metrics.roc_curve(
        is_positive, probabilities[:, positive_index], drop_intermediate=False
    )
    expected_rate = false_positive_rates[true_positive_rates >= sensitivity].min()
    assert is_predicted_positive[is_positive].mean() >= sensitivity
    assert is_predicted_positive[~is_positive].mean() == pytest.approx(expected_rate)


@pytest.mark.parametrize("sensitivity", [None, 0.9])
def test_fit_threshold_returns_midpoint_between_separable_classes(sensitivity):
    scores = special.expit(np.array([1.0, 1.5, 2, 4, 4.5, 5]))
    threshold = fit_threshold(np.c_[1 - scores, scores], np.arange(6) // 3, 1, sensitivity)
    assert special.logit(threshold) == pytest.approx(3, abs=0.05)
