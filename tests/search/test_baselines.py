import math

import numpy as np
import optuna
import pytest

from bubblenet.search import Choice, Float, Int, Space, create

SPACE = Space(
    rate=Float(1e-4, 1, log=True),
    width=Int(1, 64, log=True),
    depth=Int(0, 5),
    kind=Choice([0, 1]),
    momentum=Float(0, 1, when={"kind": [1]}),
)


def evaluate_trial(trial):
    rate = trial.suggest_float("rate", 1e-4, 1, log=True)
    trial.suggest_int("width", 1, 64, log=True)
    depth = trial.suggest_int("depth", 0, 5)
    momentum = 0.5
    if trial.suggest_categorical("kind", [0, 1]):
        momentum = trial.suggest_float("momentum", 0, 1)
    return math.log(rate / 0.01) ** 2 + depth + momentum


@pytest.mark.parametrize(
    ("name", "sampler_class", "trial_count"),
    [
        ("tpe", optuna.samplers.TPESampler, 40),
        ("cmaes", optuna.samplers.CmaEsSampler, 40),
        ("optuna-gp", optuna.samplers.GPSampler, 12),
    ],
)
def test_baseline_matches_unwrapped_optuna_sampler(name, sampler_class, trial_count):
    seed = int(np.random.default_rng(0).integers(2**32))
    options = {}
    if name != "tpe":
        options["independent_sampler"] = optuna.samplers.TPESampler(seed=seed)
    study = optuna.create_study(sampler=sampler_class(seed=seed, **options))
    study.optimize(evaluate_trial, n_trials=trial_count)
    optimizer = create(name, SPACE, budget=trial_count, seed=0)
    for trial in study.trials:
        candidate = optimizer.ask()
        assert candidate.params == pytest.approx(trial.params)
        optimizer.tell(candidate, trial.value)


def test_baseline_enqueues_start_without_inactive_parameters():
    start = {"rate": 0.01, "width": 7, "depth": 5, "kind": 0}
    optimizer = create("tpe", SPACE, budget=5, seed=0, starts=[start])
    optimizer.ask()
    assert optimizer.study.trials[0].params == pytest.approx(start)


@pytest.mark.parametrize("promoted_x", [0.1, 0.9])
def test_tpe_samples_near_promoted_trials(promoted_x):
    optimizer = create("tpe", Space(x=Float(0, 1)), budget=50, seed=0)
    for x in np.linspace(0, 1, 40):
        candidate = optimizer.adopt({"x": x})
        optimizer.tell(candidate, abs(x - 0.5))
        if abs(x - promoted_x) < 0.06:
            optimizer.tell(candidate, 100 + x, stage=1)
    suggestions = [optimizer.ask().params["x"] for _ in range(5)]
    assert np.median(suggestions) == pytest.approx(promoted_x, abs=0.15)
