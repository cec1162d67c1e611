"""The contract that every built-in searcher satisfies."""

import math
import pickle
import random

import pytest

from bubblenet.search import Choice, Float, Int, Ordinal, Space, create, list_searchers

MIXED_SPACE = Space(
    rate=Float(1e-4, 1e-1, log=True),
    units=Int(16, 256, step=16),
    batch=Ordinal([16, 32, 64]),
    optimizer=Choice(["adam", "sgd"]),
    momentum=Float(0.5, 0.99, when={"optimizer": ["sgd"]}),
)


@pytest.fixture(params=list_searchers())
def searcher_name(request):
    return request.param


@pytest.fixture
def trial_count(searcher_name):
    """A count that exceeds the initial design. GPSampler gets fewer, because it is then slow."""
    return 14 if searcher_name == "optuna-gp" else 30


@pytest.fixture
def optimizer(searcher_name, trial_count):
    return create(searcher_name, MIXED_SPACE, budget=trial_count, seed=0)


def compute_mixed_loss(params):
    """Return a loss that is negative near the optimum, which every method must support."""
    return (math.log10(params["rate"]) + 3) ** 2 + params.get("momentum", 1) - 2


def run_trials(optimizer, trial_count, compute_loss=compute_mixed_loss):
    configurations = []
    for _ in range(trial_count):
        candidate = optimizer.ask()
        optimizer.tell(candidate, compute_loss(candidate.params))
        configurations.append(candidate.params)
    return configurations


def count_distinct_configurations(configurations):
    return len({tuple(params.items()) for params in configurations})


def assert_valid_configurations(configurations):
    for params in configurations:
        assert 1e-4 <= params["rate"] <= 1e-1
        assert type(params["rate"]) is float
        assert params["units"] in range(16, 257, 16)
        assert type(params["units"]) is int
        assert params["batch"] in (16, 32, 64)
        assert ("momentum" in params) == (params["optimizer"] == "sgd")
        assert 0.5 <= params.get("momentum", 0.5) <= 0.99
    assert count_distinct_configurations(configurations) == len(configurations)


def test_searcher_respects_bounds_beyond_budget(searcher_name, trial_count):
    optimizer = create(searcher_name, MIXED_SPACE, budget=trial_count - 8, seed=0)
    configurations = run_trials(optimizer, trial_count)
    assert_valid_configurations(configurations)
    assert optimizer.best.params == min(configurations, key=compute_mixed_loss)


def test_searcher_is_deterministic_for_seed(searcher_name, trial_count):
    def create_seeded_searcher(seed):
        return create(searcher_name, MIXED_SPACE, budget=trial_count, seed=seed)

    configurations = run_trials(create_seeded_searcher(1), trial_count)
    assert run_trials(create_seeded_searcher(1), trial_count) == configurations
    assert run_trials(create_seeded_searcher(2), 3) != configurations[:3]


def test_searcher_accepts_results_out_of_order(optimizer, trial_count):
    rng = random.Random(0)
    pending = [optimizer.ask() for _ in range(12)]  # More than the default population.
    for result_index in range(trial_count + 11):
        candidate = pending.pop(rng.randrange(len(pending)))
        optimizer.tell(candidate, compute_mixed_loss(candidate.params))
        if result_index < trial_count - 1:
            pending.append(optimizer.ask())
    configurations = [candidate.params for candidate in optimizer.candidates]
    assert_valid_configurations(configurations)
    assert optimizer.best_loss == min(map(compute_mixed_loss, configurations))


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("initial_failure_count", [0, 12])
def test_searcher_ranks_failures_last(optimizer, trial_count, initial_failure_count):
    losses = []
    for index in range(trial_count):
        candidate = optimizer.ask()
        if index < initial_failure_count or index % 3 == 0:
            optimizer.tell(candidate, [None, math.nan, math.inf, -math.inf][index % 4])
        else:
            losses.append(compute_mixed_loss(candidate.params))
            optimizer.tell(candidate, losses[-1])
    assert_valid_configurations([candidate.params for candidate in optimizer.candidates])
    assert optimizer.best_loss == min(losses)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_searcher_handles_constant_loss(optimizer, trial_count):
    assert_valid_configurations(run_trials(optimizer, trial_count, lambda _: 0))


def test_searcher_continues_identically_after_pickling(optimizer, trial_count):
    initial_count = trial_count * 2 // 3 + 2
    run_trials(optimizer, initial_count)
    pending = optimizer.ask()
    restored = pickle.loads(pickle.dumps(optimizer))
    optimizer.tell(pending, compute_mixed_loss(pending.params))
    restored.tell(pending, compute_mixed_loss(pending.params))
    remaining_count = trial_count - initial_count - 1
    assert run_trials(restored, remaining_count) == run_trials(optimizer, remaining_count)


def test_searcher_accepts_starts_and_later_stages(searcher_name, trial_count):
    starts = [{"rate": 0.003, "optimizer": "sgd", "momentum": 0.9}, {"units": 48}]
    optimizer = create(searcher_name, MIXED_SPACE, budget=trial_count, seed=0, starts=starts)
    configurations = run_trials(optimizer, trial_count - 2)
    for index, start in enumerate(starts):
        assert start.items() <= configurations[index].items()
    best = optimizer.best
    for index, loss in enumerate([-100, None]):
        optimizer.tell(optimizer.candidates[index], loss, stage=1)
    assert optimizer.best is best
    assert_valid_configurations(configurations + run_trials(optimizer, 2))


def test_searcher_supports_one_dimensional_space(searcher_name, trial_count):
    optimizer = create(searcher_name, Space(x=Float(-5, 5)), budget=trial_count, seed=0)
    configurations = run_trials(optimizer, trial_count, lambda params: (params["x"] - 1.7) ** 2)
    assert count_distinct_configurations(configurations) == trial_count
    assert all(-5 <= params["x"] <= 5 for params in configurations)


def test_searcher_supports_categorical_space(searcher_name, trial_count):
    values = ["a", None, (1, 2), 3.5]
    space = Space({name: Choice(values) for name in "xyz"})
    optimizer = create(searcher_name, space, budget=trial_count, seed=0)
    configurations = run_trials(
        optimizer, trial_count, lambda params: sum(map(values.index, params.values()))
    )
    assert count_distinct_configurations(configurations) == trial_count


@pytest.mark.parametrize(
    ("space", "configuration_count"),
    [
        (Space(), 1),
        (Space(x=Float(2, 2), y=Choice(["only"])), 1),
        (Space(a=Choice([True, False]), b=Int(1, 3, when={"a": [True]})), 4),
    ],
    ids=["empty", "fixed", "conditional"],
)
def test_searcher_exhausts_small_space_before_repeating(searcher_name, space, configuration_count):
    optimizer = create(searcher_name, space, budget=20, seed=0)
    configurations = run_trials(optimizer, configuration_count - 1, len)
    assert not optimizer.exhausted
    configurations += run_trials(optimizer, 1, len)
    assert optimizer.exhausted
    assert count_distinct_configurations(configurations) == configuration_count
    assert all(params in configurations for params in run_trials(optimizer, 12, len))
