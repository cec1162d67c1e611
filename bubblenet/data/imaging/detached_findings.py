"""Extend a crop to solid regions outside the main anatomy, ignoring text, specks and noise."""

from collections.abc import Sequence

import cv2
import numpy as np
from numpy.typing import NDArray

from bubblenet.data.imaging.images import Pixels

MIN_LEVEL = 8  # A finding's grey level must exceed this.
MIN_CONTRAST = 3  # A finding's grey level relative to the background's 99th percentile.
MAX_NOISE_LEVEL = 10  # Caps the threshold at 30, so a textured background hides no finding.
MARGIN_PIXELS = 2
MIN_COMPACTNESS = 0.35  # The area of the largest inscribed circle divided by the region's area.
MIN_THICKNESS_PIXELS = 4  # Applies to non-compact regions. Text strokes are thinner.
MIN_THICKNESS_FRACTION = 0.015  # Of the image's shorter side, since text scales with the image.
FLOOD_FILL_FLAGS = (
    8 | cv2.FLOODFILL_FIXED_RANGE | cv2.FLOODFILL_MASK_ONLY
)  # Writes 1 into the mask.
VISITED = 2


def include_detached_findings(
    region: tuple[slice, slice], grey: Pixels, contours: Sequence[NDArray]
) -> tuple[slice, slice]:
    """Return the bounding box of `region` and of every finding outside it.

    Args:
        region: The rows and columns of the anatomy's bounding box.
        grey: The uncropped greyscale image.
        contours: The contours of the anatomy.
    """
    rows, columns = region
    seeds = cv2.erode(grey, np.ones((3, 3), np.uint8))
    seeds[region] = 0
    if seeds.max() <= MIN_LEVEL:
        return region
    min_level = max(MIN_CONTRAST * _estimate_noise_level(grey, region), MIN_LEVEL)
    if seeds.max() <= min_level:
        return region
    padded_mask = np.zeros((grey.shape[0] + 2, grey.shape[1] + 2), np.uint8)  # For `floodFill`.
    for thickness in (cv2.FILLED, 2 * MARGIN_PIXELS + 1):
        cv2.drawContours(padded_mask, contours, -1, (VISITED,), thickness, offset=(1, 1))
    mask = padded_mask[1:-1, 1:-1]
    is_seed = (seeds > min_level) & (mask == 0)
    min_thickness = max(MIN_THICKNESS_PIXELS, MIN_THICKNESS_FRACTION * min(grey.shape))
    image = grey.copy()  # `floodFill` rejects a read-only array.
    seed_contours, _ = cv2.findContours(
        is_seed.view(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE
    )
    for contour in seed_contours:
        x, y = contour[0, 0].tolist()
        if mask[y, x]:
            continue
        # Fill the pixels that are connected to the seed and at least half as bright.
        tolerance = (int(grey[y, x]) // 2,)
        box = cv2.floodFill(image, padded_mask, (x, y), (0,), tolerance, (255,), FLOOD_FILL_FLAGS)[
            3
        ]
        left, top, width, height = box
        filled = mask[top : top + height, left : left + width]
        if _is_solid(filled == 1, min_thickness):
            rows = _extend_range(rows, top, top + height, grey.shape[0])
            columns = _extend_range(columns, left, left + width, grey.shape[1])
        filled[filled == 1] = VISITED
    return rows, columns


def _estimate_noise_level(grey: Pixels, region: tuple[slice, slice], step: int = 2) -> int:
    """Return the 99th percentile of the dark pixels outside `region`."""
    is_outside = np.ones(grey.shape, bool)
    is_outside[region] = False
    counts = np.bincount(grey[::step, ::step][is_outside[::step, ::step]], minlength=256)
    cumulative = counts[: 2 * MAX_NOISE_LEVEL].cumsum()
    return min(int(np.searchsorted(cumulative, 0.99 * cumulative[-1])), MAX_NOISE_LEVEL)


def _is_solid(mask: NDArray[np.bool_], min_thickness: float) -> bool:
    """Return whether a region is thick or compact."""
    distances = cv2.distanceTransform(np.pad(mask, 1).view(np.uint8), cv2.DIST_L2, 5)
    diameter = 2 * float(distances.max()) - 1
    return diameter >= min_thickness or np.pi * diameter**2 / 4 >= MIN_COMPACTNESS * mask.sum()


def _extend_range(current: slice, start: int, stop: int, length: int) -> slice:
    start = max(start - MARGIN_PIXELS, 0)
    stop = min(stop + MARGIN_PIXELS, length)
    return slice(min(current.start, start), max(current.stop, stop))
