import pytest
from support import QUICK_SETTINGS
from volume_files import write_cases

import bubblenet


def sum_file_sizes(directory, pattern):
    return sum(path.stat().st_size for path in directory.rglob(pattern))


def test_estimate_predicts_disk_usage_of_run(phantom_table, tmp_path):
    settings = QUICK_SETTINGS | {"data.cache": tmp_path / "cache", "stages.sizes": [32, 64]}
    estimate = bubblenet.estimate(data=phantom_table, trials=3, settings=settings)
    assert sum_file_sizes(tmp_path, "*.npy") == 0
    bubblenet.run(data=phantom_table, out=tmp_path / "run", trials=3, settings=settings, quiet=True)
    cache_bytes = sum_file_sizes(tmp_path / "cache", "*.npy")
    assert estimate.cache_bytes == pytest.approx(cache_bytes, rel=0.05)
    assert 1 <= estimate.run_bytes / sum_file_sizes(tmp_path / "run", "*.safetensors") < 4


def test_estimate_equals_time_limit_without_trial_count(phantom_table):
    estimate = bubblenet.estimate(data=phantom_table, minutes=90, settings=QUICK_SETTINGS)
    assert estimate.seconds == 5400
    assert estimate.seconds_without_a_limit is None


def test_estimate_multiplies_disk_usage_but_not_time_limit_by_folds(phantom_table):
    arguments = {"data": phantom_table, "trials": 10**6, "minutes": 1, "settings": QUICK_SETTINGS}
    single_split = bubblenet.estimate(**arguments)
    three_folds = bubblenet.estimate(folds=3, **arguments)
    assert three_folds.run_bytes == 3 * single_split.run_bytes
    assert three_folds.seconds == 60
    assert "All trials would take about" in str(three_folds)


def test_estimate_counts_masks_for_feature_selection(phantom_table):
    settings = {"features.backbones": ["support:tiny"], "stages.sizes": [32]}
    estimate = bubblenet.estimate("wbm-dlnets", data=phantom_table, settings=settings)
    assert "4,000 masks" in str(estimate)


def test_estimate_reports_candidates_and_cache_size_for_segmentation(tmp_path):
    settings = {"volume.width": 2, "volume.patch": 32}
    cases = write_cases(tmp_path, 6)
    estimate = bubblenet.estimate("unet3d", data=cases, trials=3, settings=settings)
    assert "3 candidates" in str(estimate)
    assert estimate.cache_bytes > 0
