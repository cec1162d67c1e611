import math
import pickle

import optuna
import pytest
from optuna.trial import TrialState

from bubblenet.errors import InputError
from bubblenet.search import Float
from bubblenet.search.optuna import SwarmSampler


def create_study(searcher="dcwoa", seed=0, budget=None, **study_options):
    sampler = SwarmSampler(searcher, seed=seed, budget=budget)
    return optuna.create_study(sampler=sampler, **study_options)


def evaluate_quadratic(trial):
    x = trial.suggest_float("x", -5, 5)
    y = trial.suggest_float("y", -5, 5)
    return (x - 1.7) ** 2 + (y + 2.1) ** 2


def sync_optimizer(study):
    """Start one more trial, so that the searcher processes all earlier ones, and return it."""
    trial = study.ask()
    trial.suggest_float("x", -5, 5)
    return study.sampler.optimizer


def assert_optimizer_matches_study(study):
    values = sorted(trial.value for trial in study.trials)
    optimizer = sync_optimizer(study)
    assert sorted(filter(None, optimizer._losses_by_key.values())) == values
    assert len(optimizer.candidates) == len(values) + 1


def list_trial_params(study):
    return [trial.params for trial in study.trials]


@pytest.mark.parametrize(("direction", "sign"), [("minimize", 1), ("maximize", -1)])
def test_sampler_converges_with_default_searcher(direction, sign):
    study = optuna.create_study(sampler=SwarmSampler(seed=0), direction=direction)
    study.optimize(lambda trial: sign * evaluate_quadratic(trial), n_trials=35)
    assert sum(abs(trial.value) < 2 for trial in study.trials) >= 7  # Random search averages 2.


def test_sampler_is_deterministic_for_every_distribution_type():
    def evaluate_trial(trial):
        assert trial.suggest_float("drop", 0, 0.5, step=0.1) in (0, 0.1, 0.2, 0.3, 0.4, 0.5)
        assert trial.suggest_int("units", 8, 64, step=8) in range(8, 65, 8)
        assert trial.suggest_int("width", 1, 100, log=True) in range(1, 101)
        assert trial.suggest_int("fixed", 3, 3) == 3
        assert trial.suggest_categorical("batch", [64, 16, 32]) in (16, 32, 64)
        assert trial.suggest_categorical("norm", [None, "batch", True]) in (None, "batch", True)
        return trial.suggest_float("rate", 1e-5, 1, log=True)

    studies = [create_study(seed=seed) for seed in (0, 0, 1)]
    for study in studies:
        study.optimize(evaluate_trial, n_trials=25)
    params, same_seed_params, other_seed_params = map(list_trial_params, studies)
    assert params == same_seed_params != other_seed_params
    assert len(studies[0].sampler.optimizer.candidates) == 25


def test_sampler_infers_parameter_conditions():
    def evaluate_trial(trial):
        loss = trial.suggest_float("x", -5, 5) ** 2 + trial.suggest_int("noise", 0, 3)
        if trial.suggest_categorical("optimizer", ["adam", "sgd"]) == "sgd":
            loss += trial.suggest_float("momentum", 0, 1)
        for layer in range(trial.suggest_int("layers", 1, 3)):
            loss += trial.suggest_int(f"units{layer}", 4, 128) / 100
        return loss

    study = create_study("random")
    study.optimize(evaluate_trial, n_trials=40)
    space = sync_optimizer(study).space
    assert {name: dimension.when for name, dimension in space.items() if dimension.when} == {
        "momentum": {"optimizer": [1]},
        "units1": {"layers": [2, 3]},
        "units2": {"layers": [3]},
    }


def test_sampler_supports_dynamic_range_and_continuous_condition():
    def evaluate_trial(trial):
        x = trial.suggest_float("x", -5, 5)
        y = trial.suggest_float("y", -6, x)
        assert -6 <= y <= x
        return (x - 2) ** 2 + y**2 + (trial.suggest_float("z", 0, 1) if x > 0 else 2)

    study = create_study()
    study.optimize(evaluate_trial, n_trials=40)
    assert_optimizer_matches_study(study)


def test_sampler_exhausts_small_space_before_repeating():
    study = create_study()
    study.optimize(
        lambda trial: trial.suggest_int("a", 1, 4) * trial.suggest_int("b", 1, 3), n_trials=15
    )
    assert len({tuple(trial.params.values()) for trial in study.trials[:12]}) == 12


def test_sampler_uses_enqueued_and_added_trials():
    study = create_study()
    study.optimize(evaluate_quadratic, n_trials=3)
    study.enqueue_trial({"x": 1.7, "y": -2.0})
    study.enqueue_trial({"x": 4.0})
    study.optimize(evaluate_quadratic, n_trials=4)
    distributions = study.trials[0].distributions
    study.add_trial(
        optuna.trial.create_trial(params={"x": 0, "y": 0}, distributions=distributions, value=7.3)
    )
    assert_optimizer_matches_study(study)
    assert study.sampler.optimizer.best.params == {"x": 1.7, "y": -2.0}
    assert study.sampler.optimizer.candidates[4].params == study.trials[4].params


@pytest.mark.parametrize(
    "pruner", [optuna.pruners.MedianPruner(), optuna.pruners.HyperbandPruner(1, 9)]
)
def test_sampler_extrapolates_loss_of_pruned_trial(pruner):
    expected_losses = []

    def evaluate_trial(trial):
        initial_loss = evaluate_quadratic(trial)
        expected_losses.append(initial_loss + 80)
        for step in range(9):
            # The loss increases, so an early value is lower than every final value.
            trial.report(initial_loss + 10 * step, step)
            if trial.should_prune():
                raise optuna.TrialPruned
        return initial_loss + 80

    study = create_study(pruner=pruner, study_name="pruned")
    study.optimize(evaluate_trial, n_trials=30)
    assert len(study.get_trials(states=[TrialState.PRUNED])) > 5
    reported_losses = list(sync_optimizer(study)._losses_by_key.values())[:30]
    assert reported_losses == pytest.approx(expected_losses)


def test_sampler_ranks_failed_trials_last():
    def evaluate_trial(trial):
        loss = evaluate_quadratic(trial)
        if trial.number % 4 == 0:
            raise MemoryError
        if trial.number % 4 == 1:
            raise optuna.TrialPruned
        return math.nan if trial.number % 4 == 2 else loss

    study = create_study()
    study.optimize(evaluate_trial, n_trials=24, catch=MemoryError)
    assert sync_optimizer(study).best.params == study.best_params


def test_sampler_resumes_stored_study(tmp_path):
    options = {"storage": f"sqlite:///{tmp_path}/study.db", "study_name": "quadratic"}
    create_study(**options).optimize(evaluate_quadratic, n_trials=12)
    study = create_study(**options, load_if_exists=True)
    study.optimize(evaluate_quadratic, n_trials=6)
    assert len({trial.value for trial in study.trials}) == 18
    assert_optimizer_matches_study(study)


def test_sampler_adopts_narrowed_range():
    study = create_study()
    study.optimize(lambda trial: trial.suggest_float("x", -5, 5), n_trials=12)
    study.optimize(lambda trial: trial.suggest_float("x", 2, 3), n_trials=6)
    assert all(2 <= trial.value <= 3 for trial in study.trials[12:])
    assert study.sampler.optimizer.space["x"] == Float(2, 3)


def test_samplers_with_same_seed_avoid_duplicates_in_shared_study():
    options = {"storage": optuna.storages.InMemoryStorage(), "study_name": "shared"}
    studies = [create_study(**options, load_if_exists=True) for _ in range(2)]
    for _ in range(10):
        trials = [study.ask() for study in studies]
        losses = [evaluate_quadratic(trial) for trial in trials]
        for study, trial, loss in zip(studies, trials, losses, strict=True):
            study.tell(trial, loss)
    assert len({trial.value for trial in studies[0].trials}) == 20
    assert_optimizer_matches_study(studies[0])


def test_sampler_is_thread_safe():
    study = create_study()
    study.optimize(evaluate_quadratic, n_trials=60, n_jobs=4)
    assert sync_optimizer(study).best_loss == study.best_value
    assert len(study.sampler.optimizer.candidates) == 61


def test_sampler_continues_identically_after_pickling():
    study = create_study()
    study.optimize(evaluate_quadratic, n_trials=15)
    restored = pickle.loads(pickle.dumps(study))
    study.optimize(evaluate_quadratic, n_trials=10)
    restored.optimize(evaluate_quadratic, n_trials=10)
    assert list_trial_params(restored) == list_trial_params(study)


def test_sampler_resets_for_different_study():
    first_study = create_study()
    first_study.optimize(lambda trial: trial.suggest_float("z", -9, -8), n_trials=5)
    second_study = optuna.create_study(sampler=first_study.sampler)
    second_study.optimize(evaluate_quadratic, n_trials=8)
    assert_optimizer_matches_study(second_study)


@pytest.mark.parametrize(("budget", "expected"), [(None, 200), (50, 50)])
def test_sampler_doubles_only_default_budget(budget, expected):
    study = create_study(budget=budget)
    study.optimize(evaluate_quadratic, n_trials=105)
    assert study.sampler.optimizer.budget == expected


def test_sampler_rejects_unknown_searcher():
    with pytest.raises(InputError, match="Did you mean 'dcwoa'"):
        SwarmSampler("dcwao")


def test_sampler_rejects_multiple_objectives():
    with pytest.raises(InputError, match="one objective, got 2"):
        create_study(directions=["minimize"] * 2).optimize(evaluate_quadratic, n_trials=1)


def test_sampler_rejects_custom_distribution():
    class NormalDistribution(optuna.distributions.BaseDistribution):
        _contains = None
        to_internal_repr = float

        def single(self):
            return False

    with pytest.raises(InputError, match="'noise': NormalDistribution is not supported"):
        create_study().ask({"noise": NormalDistribution()})
