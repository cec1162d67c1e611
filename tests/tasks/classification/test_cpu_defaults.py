import pytest
from hypothesis import given
from hypothesis import strategies as st

from bubblenet.config.resolved import ResolvedConfig
from bubblenet.hardware import ScalingConfig
from bubblenet.tasks.classification.cpu_defaults import fit_cpu_defaults
from bubblenet.train.plan import plan_stages

TWO_CPU_WORKERS = ScalingConfig(worker_count=2, cpus_per_worker=1, gpus_per_worker=0)
THROUGHPUT = 1.5e6  # `StagePlan.training_cost` units per second.


def fit_config(settings, image_count=2000, measure_throughput=lambda: THROUGHPUT):
    resolved = ResolvedConfig.from_settings(settings)
    defaults = fit_cpu_defaults(resolved, image_count, TWO_CPU_WORKERS, measure_throughput)
    return resolved.with_defaults(defaults).config


def estimate_trial_seconds(config, image_count):
    return sum(plan.training_cost for plan in plan_stages(config)) * image_count / THROUGHPUT


@given(st.floats(2, 600), st.integers(50, 200_000))
def test_fit_cpu_defaults_fits_one_trial_into_time_limit(minutes, image_count):
    config = fit_config({"minutes": minutes}, image_count)
    assert len(plan_stages(config)) == 3
    unfitted_seconds = estimate_trial_seconds(fit_config({"trials": 1}), image_count)
    # Under a short time limit, the trial also uses the other worker's core.
    core_count = 1 if unfitted_seconds < 20 * minutes else 2
    assert estimate_trial_seconds(config, image_count) < 0.8 * core_count * 60 * minutes


def test_fit_cpu_defaults_increases_image_size_with_time_limit():
    sizes = [fit_config({"minutes": minutes}).stages.sizes[-1] for minutes in (2, 4, 60)]
    assert sizes[0] < sizes[1] < sizes[2]


def test_fit_cpu_defaults_adds_epochs_for_small_data_set():
    assert fit_config({"trials": 1}, image_count=250).stages.epochs == [4, 9, 14]


@pytest.mark.parametrize(("image_count", "expected_epochs"), [(2000, 3), (20, 16)])
def test_fit_cpu_defaults_adds_epochs_for_random_weights(image_count, expected_epochs):
    config = fit_config({"trials": 1, "model.pretrained": False}, image_count)
    assert config.stages.epochs[0] == expected_epochs


def test_fit_cpu_defaults_keeps_explicit_sizes():
    stages = fit_config({"minutes": 15, "stages.sizes": [32, 64]}).stages
    assert stages.sizes == [32, 64]
    assert len(stages.epochs) == 2


def test_fit_cpu_defaults_keeps_explicit_epochs():
    assert fit_config({"minutes": 15, "stages.epochs": 7}).stages.epochs == 7


def test_fit_cpu_defaults_skips_measurement_without_time_limit():
    config = fit_config({"trials": 5}, measure_throughput=lambda: pytest.fail("Unexpected call."))
    assert config.minutes is None


def test_fit_cpu_defaults_ignores_time_limit_when_trials_fit():
    assert fit_config({"trials": 5, "minutes": 500}).stages == fit_config({"trials": 5}).stages


def test_config_defaults_to_30_minutes_without_budget():
    assert fit_config({}).minutes == 30
