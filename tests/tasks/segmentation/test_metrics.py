import numpy as np
import pytest
from scipy import stats

from bubblenet.tasks.segmentation.metrics import (
    MISSED_REGION_DISTANCE_MM,
    compute_dice,
    compute_hausdorff95,
    summarize_by_patient,
)

EMPTY_MASK = np.zeros((20, 20, 20), bool)
CUBE_MASK = np.pad(np.ones((10, 10, 10), bool), 5)
SHIFTED_CUBE_MASK = np.roll(CUBE_MASK, 2, axis=2)
UNIT_SPACING_MM = [1.0, 1.0, 1.0]


def test_dice_measures_overlap_of_shifted_cube():
    assert compute_dice(CUBE_MASK, SHIFTED_CUBE_MASK) == 0.8


def test_hausdorff95_uses_voxel_spacing():
    assert compute_hausdorff95(CUBE_MASK, SHIFTED_CUBE_MASK, [1.0, 1.0, 3.0]) == 6


def test_region_metrics_are_perfect_for_two_empty_masks():
    assert compute_dice(EMPTY_MASK, EMPTY_MASK) == 1
    assert compute_hausdorff95(EMPTY_MASK, EMPTY_MASK, UNIT_SPACING_MM) == 0


@pytest.mark.parametrize("masks", [(CUBE_MASK, EMPTY_MASK), (EMPTY_MASK, CUBE_MASK)])
def test_region_metrics_are_worst_for_one_empty_mask(masks):
    assert compute_dice(*masks) == 0
    assert compute_hausdorff95(*masks, UNIT_SPACING_MM) == MISSED_REGION_DISTANCE_MM


@pytest.mark.parametrize("scan_count", [1, 3])
def test_summarize_by_patient_does_not_narrow_interval_for_repeat_scans(scan_count):
    values = np.random.default_rng(0).uniform(0.5, 0.8, 6)
    expected = stats.ttest_1samp(values, 0).confidence_interval()
    summary = summarize_by_patient(values.repeat(scan_count), np.arange(6).repeat(scan_count), 1)
    assert summary["ci"] == pytest.approx(list(expected))
