from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bubblenet.config.resolved import ResolvedConfig
from bubblenet.config.sections.search import Cluster
from bubblenet.hardware import Hardware, ScalingConfig, compute_scaling_config
from bubblenet.tasks.classification.gpu_defaults import (
    GPU_SIZES,
    count_workers_per_gpu,
    fit_gpu_defaults,
)
from bubblenet.train.gpu_profile import GpuProfile
from bubblenet.train.plan import plan_stages

GIB = 2**30
FAST_GPU = GpuProfile(2e-3, 1.3e-9, peak_bytes=2 * GIB, free_bytes=78 * GIB)
TWO_WORKERS_ON_ONE_GPU = ScalingConfig(worker_count=2, cpus_per_worker=8, gpus_per_worker=0.5)
IMAGE_COUNT = 1700


def create_slow_profile(slowdown):
    return replace(
        FAST_GPU,
        fixed_step_seconds=FAST_GPU.fixed_step_seconds * slowdown,
        seconds_per_pixel=FAST_GPU.seconds_per_pixel * slowdown,
    )


def fit_config(settings, profile=FAST_GPU, image_count=IMAGE_COUNT):
    resolved = ResolvedConfig.from_settings(settings)
    profiles = [profile] if profile else None
    defaults = fit_gpu_defaults(resolved, image_count, TWO_WORKERS_ON_ONE_GPU, lambda: profiles)
    return resolved.with_defaults(defaults).config


def count_workers(settings, profile=FAST_GPU, cache_bytes=GIB // 2):
    return count_workers_per_gpu(fit_config(settings, profile), IMAGE_COUNT, cache_bytes, [profile])


@given(st.floats(2, 600), st.integers(50, 200_000), st.floats(1, 50))
def test_fit_gpu_defaults_fits_one_trial_into_time_limit(minutes, image_count, slowdown):
    profile = create_slow_profile(slowdown)
    plans = plan_stages(fit_config({"minutes": minutes}, profile, image_count))
    assert sum(profile.estimate_seconds(plan, image_count) for plan in plans) < 0.7 * 60 * minutes


def test_fit_gpu_defaults_reduces_epochs_before_sizes_on_slower_gpu():
    fast_stages = fit_config({"minutes": 4}).stages
    slow_stages = fit_config({"minutes": 4}, create_slow_profile(12)).stages
    slowest_stages = fit_config({"minutes": 4}, create_slow_profile(40)).stages
    assert fast_stages.sizes == slow_stages.sizes == GPU_SIZES
    assert slow_stages.epochs[-1] < fast_stages.epochs[-1]
    assert slowest_stages.sizes[-1] < GPU_SIZES[-1]


def test_fit_gpu_defaults_increases_epochs_with_time_limit():
    short_run_epochs = fit_config({"minutes": 4}).stages.epochs[-1]
    long_run_epochs = fit_config({"minutes": 60}).stages.epochs[-1]
    assert 1.5 * short_run_epochs < long_run_epochs <= 2.1 * short_run_epochs


def test_fit_gpu_defaults_ignores_time_limit_when_trials_fit():
    unfitted_stages = fit_config({"minutes": 60}, profile=None).stages
    assert fit_config({"trials": 5}).stages == unfitted_stages
    assert fit_config({"trials": 5, "minutes": 60}).stages == unfitted_stages


def test_fit_gpu_defaults_keeps_explicit_sizes():
    stages = fit_config({"minutes": 2, "stages.sizes": [320, 512]}, create_slow_profile(30)).stages
    assert stages.sizes == [320, 512]
    assert len(stages.epochs) == 2


def test_count_workers_per_gpu_decreases_with_stage_duration():
    assert count_workers({"minutes": 4}) == 8
    assert count_workers({"minutes": 600}, create_slow_profile(10)) == 2


def test_count_workers_per_gpu_respects_gpu_memory():
    assert count_workers({"minutes": 4}, replace(FAST_GPU, free_bytes=12 * GIB)) == 2
    assert count_workers({"minutes": 4}, replace(FAST_GPU, peak_bytes=40 * GIB)) == 1
    assert count_workers({"minutes": 4}, cache_bytes=100 * GIB) == 2


@pytest.mark.parametrize(
    ("cpu_count", "memory_gib", "trial_count", "expected_worker_count"),
    [(16, 128, None, 8), (4, 128, None, 2), (16, 14, None, 4), (16, 128, 3, 2), (1, 128, None, 1)],
)
def test_compute_scaling_config_limits_gpu_sharing_by_host_resources(
    cpu_count, memory_gib, trial_count, expected_worker_count
):
    hardware = Hardware(cpu_count, 1, memory_gib * GIB, 80 * GIB)
    scaling_config = compute_scaling_config(Cluster(), hardware, trial_count, max_workers_per_gpu=8)
    assert scaling_config.worker_count == expected_worker_count
    assert scaling_config.worker_count * scaling_config.gpus_per_worker == 1
