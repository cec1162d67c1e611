"""Detect CT in Hounsfield units (HU), and encode it as lung, soft-tissue and bone channels."""

from functools import cache
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from bubblenet.data.imaging.contrast import sample_grid, sort_finite_values

MIN_HU = -1024
# Values outside these limits are padding: noise in air stays above the first, and the extended
# scale for metal ends below the second.
MIN_MEASURED_HU = -1200
MAX_MEASURED_HU = 31_000
MIN_PEAK_COUNT = 8

# The (HU, grey level) knots of each channel. The ranges are nearly disjoint, so that the three
# channels resolve about 750 levels. Air is black in all of them, which the crop relies on.
CHANNEL_CURVES = (
    ((-1000, 0), (-200, 190), (0, 255)),  # Lung and fat.
    ((-10, 0), (110, 255)),  # Brain, blood and other soft tissue.
    ((80, 0), (300, 90), (1500, 215), (3000, 255)),  # Contrast agent and bone.
)


def is_hounsfield(stack: NDArray, offset: float = 0) -> bool:
    """Return whether `stack - offset`, of shape (slices, height, width), has a CT histogram.

    This requires a soft-tissue peak and one of: a separate peak of air or lung, padding, or fat.
    Magnitude MRI has no negative values, and phase and subtraction images have no gap below their
    peak at 0.
    """
    grid = sample_grid(stack).astype(np.float32) - offset
    if not ((grid < -50).any() and (grid > -150).any()):
        return False
    sample = sort_finite_values(grid)

    def count_values(low: float, high: float) -> int:
        start, stop = np.searchsorted(sample, (low, high))
        return int(stop - start)

    def compute_density(low: float, high: float) -> float:
        return count_values(low, high) / (high - low)

    tissue_count = count_values(-150, 150)
    if tissue_count < MIN_PEAK_COUNT:
        return False
    if compute_density(-120, 100) < 2.5 * compute_density(150, 350):
        return False
    padding = sample[: count_values(-np.inf, MIN_MEASURED_HU)]
    if _count_non_constant(padding) > 0.1 * len(sample):
        return False
    # MRI background lies near 0, so only fat and parenchyma count as evidence.
    soft_count = count_values(-150, -30) + count_values(20, 150)
    bone_count = count_values(150, MAX_MEASURED_HU)
    if 3 * soft_count < bone_count and tissue_count < 4 * bone_count:
        return False
    measured_count = count_values(MIN_MEASURED_HU, MAX_MEASURED_HU)
    has_fat = 0.03 * measured_count <= count_values(-130, -50) <= count_values(10, 100)
    adjacent_density = max(compute_density(-30, 10), compute_density(90, 150))
    has_muscle_peak = compute_density(20, 80) > 1.2 * adjacent_density
    if has_fat and has_muscle_peak and count_values(20, 80) >= 0.1 * measured_count:
        return True
    # MRI with a constant negative border: its background noise surrounds its bright anatomy.
    has_partial_volume = count_values(-800, -200) >= 0.002 * measured_count
    if not has_partial_volume and 3 * bone_count > soft_count and _has_bright_centre(grid):
        return False
    gas_count = max(count_values(low, low + 100) for low in range(-1100, -650, 50))
    if gas_count >= max(MIN_PEAK_COUNT, 0.002 * measured_count):
        lower_peak = min(gas_count / 100, compute_density(-150, 150))
        if lower_peak > 2 * compute_density(-500, -300):
            return True
    return len(padding) >= MIN_PEAK_COUNT and soft_count >= 0.6 * measured_count


def encode_channels(stack: NDArray) -> NDArray[np.uint8]:
    """Map (slices, height, width) in HU to three channels. Padding and NaN become air."""
    pixels = np.empty((*stack.shape, 3), np.uint8)
    for plane, output in zip(stack, pixels, strict=True):
        # One pass that rounds, and saturates low padding and NaN to index 0.
        values: Any = np.ascontiguousarray(
            plane, np.int16 if plane.dtype == np.int16 else np.float32
        )
        indices: Any = cv2.addWeighted(values, 1, values, 0, -MIN_HU, dtype=cv2.CV_16U)
        packed = _build_lookup_table().take(indices, mode="wrap")  # The mode skips a bounds check.
        cv2.cvtColor(packed.view(np.uint8).reshape(*plane.shape, 4), cv2.COLOR_RGBA2RGB, output)
    return pixels


@cache
def _build_lookup_table() -> NDArray[np.uint32]:
    """Return an entry for each integer HU, with the three channels packed for a single lookup."""
    hu_values = np.arange(2**16) + MIN_HU
    table = np.zeros((len(hu_values), 4), np.uint8)
    for channel, knots in enumerate(CHANNEL_CURVES):
        table[:, channel] = np.rint(np.interp(hu_values, *np.transpose(knots)))
    table[hu_values > MAX_MEASURED_HU] = 0
    return table.view(np.uint32).ravel()


def _has_bright_centre(grid: NDArray) -> bool:
    """Return whether the pixels in the soft-tissue range surround those in the bone range."""

    def compute_spread(mask: NDArray[np.bool_]) -> float:
        _, rows, columns = np.nonzero(mask)
        return float(rows.var() + columns.var()) if len(rows) else 0

    is_bone = (grid >= 150) & (grid < MAX_MEASURED_HU)
    is_soft_tissue = (np.abs(grid) <= 150) & (grid != 0)  # 0 is also used as padding.
    return compute_spread(is_bone) < compute_spread(is_soft_tissue)


def _count_non_constant(padding: NDArray) -> int:
    """Count the sorted values that are near neither their minimum nor their median."""
    if not len(padding):
        return 0
    distances = np.abs(padding[:, None] - padding[[0, len(padding) // 2]])
    return int(np.count_nonzero(distances.min(1) > 50))
