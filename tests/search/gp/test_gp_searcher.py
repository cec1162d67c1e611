"""Behaviour of the Gaussian process searchers beyond the contract of every searcher."""

import math
import pickle

import numpy as np
import pytest

from bubblenet.errors import InputError
from bubblenet.search import Choice, Float, Int, Space, create, list_searchers
from bubblenet.search.gp import gaussian_process
from bubblenet.search.gp.history import MAX_BEST_TRIALS, MAX_LATEST_TRIALS, MAX_RANDOM_TRIALS
from bubblenet.search.gp.surrogate import ExpectedImprovement

UNIT_SQUARE = Space(x=Float(0, 1), y=Float(0, 1))
GP_SEARCHERS = ["gp", *(name for name in list_searchers() if name.endswith("+gp"))]


def compute_quadratic(params, optimum_x=0.25, optimum_y=0.8):
    return (params["x"] - optimum_x) ** 2 + (params["y"] - optimum_y) ** 2


def create_searcher(budget, name="auto", space=UNIT_SQUARE, **options):
    return create(name, space, budget=budget, seed=0, **options)


def run_trials(optimizer, trial_count, compute_loss=compute_quadratic):
    for _ in range(trial_count):
        candidate = optimizer.ask()
        optimizer.tell(candidate, compute_loss(candidate.params))
    return optimizer


def run_two_stage_search(compute_final_loss, trial_count=30):
    """Run a stage 0 with a displaced optimum, and report stage 1 for its better half."""
    optimizer = create_searcher(trial_count)
    first_stage_losses = []
    for _ in range(trial_count):
        candidate = optimizer.ask()
        loss = compute_quadratic(candidate.params, optimum_x=0.45)
        first_stage_losses.append(loss)
        optimizer.tell(candidate, loss)
        if compute_final_loss and loss <= np.median(first_stage_losses):
            optimizer.tell(candidate, compute_final_loss(candidate.params), stage=1)
    return optimizer


def list_configurations(optimizer):
    return [candidate.params for candidate in optimizer.candidates]


def compute_true_losses(optimizer):
    return [compute_quadratic(params) for params in list_configurations(optimizer)]


@pytest.mark.parametrize("name", GP_SEARCHERS)
def test_gp_searcher_locates_optimum_in_twenty_trials(name):
    # Random search reaches this loss in one of sixteen searches.
    assert run_trials(create_searcher(20, name), 20).best_loss < 1e-3


def test_gp_searcher_forwards_settings_results_and_budget_to_swarm():
    optimizer = run_trials(create_searcher(100, "dcwoa+gp", population=4), 8)
    assert optimizer.swarm.population == 4
    assert optimizer.swarm.best_loss == optimizer.best_loss
    optimizer.budget = 30
    optimizer.ask()
    assert optimizer.swarm.budget == 30


def test_gp_searcher_selects_swarm_move_with_highest_score(monkeypatch):
    optimizer = run_trials(create_searcher(100, "dcwoa+gp", population=4), 8)
    target = [0.123, 0.456]
    optimizer.swarm.propose_moves = lambda agents: np.linspace([0, 0], target, len(agents))
    monkeypatch.setattr(
        ExpectedImprovement, "score_points", lambda _, points: -np.abs(points - target).sum(axis=1)
    )
    assert optimizer.ask().params == {"x": 0.123, "y": 0.456}


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("tpe+gp", {}, r"no searcher 'tpe\+gp'"),
        ("dcwao+gp", {}, r"Did you mean 'dcwoa\+gp'"),
        ("gp", {"population": 5}, "only a swarm has settings"),
    ],
)
def test_gp_searcher_rejects_invalid_name_or_option(name, options, message):
    with pytest.raises(InputError, match=message):
        create_searcher(10, name, **options)


@pytest.mark.parametrize(("budget", "expected_size"), [(10, 3), (100, 6)])
def test_initial_design_size_follows_revised_budget(budget, expected_size):
    def run_search(sign):
        optimizer = create_searcher(100)
        optimizer.budget = budget
        run_trials(optimizer, 8, lambda params: sign * compute_quadratic(params))
        return list_configurations(optimizer)

    # Searches with opposite losses are identical until the initial design ends.
    pairs = zip(run_search(1), run_search(-1), strict=True)
    assert [first == second for first, second in pairs].index(False) == expected_size


def test_gp_searcher_uses_starts_as_initial_design():
    starts = [{"x": x, "y": y} for x in (0.1, 0.4, 0.9) for y in (0.1, 0.6, 0.95)]
    optimizer = run_trials(create_searcher(30, starts=starts), 11)
    assert list_configurations(optimizer)[:9] == starts
    assert optimizer.best_loss < min(map(compute_quadratic, starts)) / 4


def test_gp_searcher_separates_concurrent_trials():
    optimizer = run_trials(create_searcher(40), 7)
    points = np.array([optimizer.ask().point for _ in range(8)])
    distances = np.linalg.norm(points[:, None] - points, axis=-1) + np.eye(8)
    assert distances.min() > 0.02


def test_later_stage_corrects_biased_first_stage():
    two_stage_losses = compute_true_losses(run_two_stage_search(compute_quadratic))
    one_stage_losses = compute_true_losses(run_two_stage_search(None))
    assert np.median(two_stage_losses[-12:]) < np.median(one_stage_losses[-12:]) / 2


def test_gp_searcher_is_invariant_to_later_stage_scale():
    # Scaling by a power of two is exact, so rounding cannot make the searches diverge.
    scaled_down = run_two_stage_search(lambda params: compute_quadratic(params) / 1024, 15)
    scaled_up = run_two_stage_search(lambda params: compute_quadratic(params) * 1024, 15)
    assert list_configurations(scaled_down) == list_configurations(scaled_up)


def test_gp_searcher_uses_later_stage_reported_before_constant_first_stage():
    optimizer = create_searcher(25)
    for _ in range(25):
        candidate = optimizer.ask()
        optimizer.tell(candidate, compute_quadratic(candidate.params), stage=2)
        optimizer.tell(candidate, 1.0)
    assert min(compute_true_losses(optimizer)) < 1e-3


@pytest.mark.parametrize("outlier", [1e300, math.nan])
def test_gp_searcher_converges_despite_high_outliers(outlier):
    optimizer = create_searcher(40)

    def compute_loss(params):
        return outlier if len(optimizer.candidates) % 9 == 4 else compute_quadratic(params)

    assert min(compute_true_losses(run_trials(optimizer, 40, compute_loss))) < 2e-3


def test_gp_searcher_converges_despite_one_low_outlier():
    optimizer = create_searcher(40)

    def compute_loss(params):
        return -1e6 if len(optimizer.candidates) == 4 else compute_quadratic(params)

    assert min(compute_true_losses(run_trials(optimizer, 40, compute_loss))) < 2e-3


def test_gp_searcher_converges_despite_noise():
    rng = np.random.default_rng(0)
    optimizer = create_searcher(50)
    run_trials(optimizer, 50, lambda params: compute_quadratic(params) + rng.normal(0, 0.03))
    assert np.median(compute_true_losses(optimizer)[-20:]) < 0.05  # Random search gives 0.27.


def test_gp_searcher_avoids_failing_region():
    optimizer = create_searcher(40)
    run_trials(
        optimizer, 40, lambda params: None if params["x"] > 0.5 else compute_quadratic(params)
    )
    assert sum(params["x"] > 0.5 for params in list_configurations(optimizer)) <= 8


def test_gp_searcher_optimizes_conditional_parameter():
    space = Space(
        method=Choice(["adam", "sgd", "lion"]),
        x=Float(0, 1),
        y=Float(0, 1, when={"method": ["sgd"]}),
    )

    def compute_loss(params):
        if params["method"] == "sgd":
            return compute_quadratic(params)
        return 0.2 + (params["x"] - 0.25) ** 2

    assert run_trials(create_searcher(35, space=space), 35, compute_loss).best_loss < 1e-3


def test_gp_searcher_outperforms_random_search_in_thirty_dimensions():
    space = Space({f"x{index}": Int(0, 100) if index % 3 else Float(0, 100) for index in range(30)})

    def compute_loss(params):
        values = enumerate(params.values(), start=1)
        return sum((value - 25) ** 2 / index**2 for index, value in values)

    gp_searcher = run_trials(create_searcher(60, "auto", space), 60, compute_loss)
    random_searcher = run_trials(create_searcher(60, "random", space), 60, compute_loss)
    assert gp_searcher.best_loss < random_searcher.best_loss / 3


def test_gp_searcher_defers_and_bounds_fit_after_long_replay(monkeypatch):
    matrix_sizes = []
    invert_cholesky_factor = gaussian_process._invert_cholesky_factor

    def record_matrix_size(covariance, noise_variances):
        matrix_sizes.append(len(covariance))
        return invert_cholesky_factor(covariance, noise_variances)

    monkeypatch.setattr(gaussian_process, "_invert_cholesky_factor", record_matrix_size)
    optimizer = create_searcher(2000)
    for x, y in np.random.default_rng(0).random((1500, 2)):
        candidate = optimizer.adopt({"x": x, "y": y})
        optimizer.tell(candidate, compute_quadratic(candidate.params))
    assert not matrix_sizes
    best_replayed_loss = optimizer.best_loss
    assert run_trials(optimizer, 6).best_loss < best_replayed_loss
    assert max(matrix_sizes) == MAX_BEST_TRIALS + MAX_LATEST_TRIALS + MAX_RANDOM_TRIALS


def test_pickled_gp_searcher_retains_later_stages_and_running_trials():
    optimizer = run_two_stage_search(compute_quadratic, 12)
    optimizer.ask()
    restored = pickle.loads(pickle.dumps(optimizer))
    run_trials(restored, 4)
    run_trials(optimizer, 4)
    assert list_configurations(restored) == list_configurations(optimizer)
