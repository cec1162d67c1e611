"""The surrogate's components, checked against independent calculations or invariants."""

import numpy as np
import pytest
from scipy.optimize import approx_fprime
from scipy.spatial.distance import pdist

from bubblenet.search import Choice, Float, Int, Space
from bubblenet.search.gp.embedding import Embedding
from bubblenet.search.gp.gaussian_process import Kernel, Posterior
from bubblenet.search.gp.history import (
    MAX_BEST_TRIALS,
    MAX_LATEST_TRIALS,
    MAX_RANDOM_TRIALS,
    History,
)
from bubblenet.search.gp.warps import warp_by_rank, warp_by_value

SPACE = Space(a=Float(0, 1), b=Choice(list("pqrs")), c=Int(0, 9), d=Float(0, 1, when={"b": ["p"]}))
EMBEDDING = Embedding(SPACE)


def sample_dataset(point_count, seed=0):
    """Return features and targets. The targets depend only on the first parameter."""
    points = SPACE.snap_points(np.random.default_rng(seed).random((point_count, len(SPACE))))
    return EMBEDDING.compute_features(points), np.sin(6 * points[:, 0])


def compute_outlier_noise(index, offset):
    features, targets = sample_dataset(60)
    targets[index] += offset
    return Posterior(Kernel(EMBEDDING), features, targets, np.ones(60)).compute_outlier_noise()


def test_embedding_makes_choice_values_equidistant():
    points = SPACE.snap_points(np.array([SPACE.encode({"b": value}) for value in "pqrs"]))
    features = EMBEDDING.compute_features(points)
    assert pdist(features.position) == pytest.approx(1)
    assert np.ptp(pdist(features.effects)) == pytest.approx(0)


def test_embedding_makes_inactive_choice_equidistant_from_its_values():
    space = Space(on=Choice([False, True]), kind=Choice(list("xyz"), when={"on": [True]}))
    configurations = [{"on": False}, *({"on": True, "kind": kind} for kind in "xyz")]
    points = np.array([space.encode(params) for params in configurations])
    inactive, *active = Embedding(space).compute_features(points).position
    assert np.ptp(np.linalg.norm(active - inactive, axis=1)) == pytest.approx(0)


def test_kernel_gradient_matches_finite_differences():
    features, targets = sample_dataset(25)
    kernel = Kernel(EMBEDDING)
    data = (features, targets, np.linspace(0.5, 3, 25))
    offsets = np.random.default_rng(1).normal(0, 0.5, len(kernel.log_params))
    log_params = kernel.log_params + offsets
    expected = approx_fprime(log_params, lambda x: kernel.compute_objective(x, *data)[0], 1e-6)
    assert kernel.compute_objective(log_params, *data)[1] == pytest.approx(expected, abs=1e-3)


@pytest.fixture(scope="module")
def fitted_kernel():
    kernel = Kernel(EMBEDDING)
    kernel.fit(*sample_dataset(40), np.ones(40), max_evaluations=30)
    return kernel


def test_kernel_fit_shortens_length_scale_of_relevant_parameter(fitted_kernel):
    assert fitted_kernel.log_params[0] < fitted_kernel.log_params[1:4].min() - 1


def test_posterior_predicts_held_out_points(fitted_kernel):
    features, expected = sample_dataset(50, seed=1)
    mean, std = Posterior(fitted_kernel, *sample_dataset(40), np.ones(40)).predict(features)
    assert np.abs(mean - expected).mean() < 0.05
    assert (np.abs(mean - expected) < 3 * std).all()


def test_posterior_adds_noise_to_high_outlier():
    assert compute_outlier_noise(index=7, offset=5).argmax() == 7


def test_posterior_adds_no_noise_to_low_outlier():
    assert compute_outlier_noise(index=7, offset=-5)[7] == 0


@pytest.mark.parametrize("warp", [warp_by_rank, warp_by_value])
@pytest.mark.parametrize(
    "losses",
    [
        [1, 2, 3, 1e300, np.inf],
        [-1e308, 0, 1e308],
        [0, 0, 0, 0, 1, 2],
        [1, 2, np.inf, np.inf, np.inf],
        [5, np.inf],
        [3, 3],
    ],
)
def test_warp_is_bounded_and_preserves_order(warp, losses):
    losses = np.array(losses, dtype=float)
    targets = warp(losses)
    assert np.abs(targets).max() < 3
    assert np.array_equal(targets[:, None] < targets, losses[:, None] < losses)


def test_history_selects_best_and_latest_trials_without_duplicates():
    rng = np.random.default_rng(0)
    history = History()
    rank_keys = {}

    def record_random_loss(trial, stage):
        loss = rng.integers(20)
        rank_keys[trial] = (-stage, loss)
        history.record_result(trial, loss, stage)

    for trial in range(600):
        history.add_trial(np.array([trial]))
        record_random_loss(trial, stage=0)
        if trial % 3 == 0:
            record_random_loss(trial // 3, stage=1)
    selected = history.sample_observations(rng).points[:, 0].tolist()
    older_trials = sorted(range(600 - MAX_LATEST_TRIALS), key=rank_keys.get)
    assert selected[:MAX_BEST_TRIALS] == older_trials[:MAX_BEST_TRIALS]
    assert selected[-MAX_LATEST_TRIALS:] == list(range(600 - MAX_LATEST_TRIALS, 600))
    assert len(set(selected)) == MAX_BEST_TRIALS + MAX_LATEST_TRIALS + MAX_RANDOM_TRIALS
