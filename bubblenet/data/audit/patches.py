"""Oriented intensity patches as keypoint descriptors, after MOPS (Brown, Szeliski and Winder).

Between duplicates they match about as well as SIFT's gradient histograms, at a lower cost.
"""

from collections.abc import Sequence

import cv2
import numpy as np
from numpy.typing import NDArray

from bubblenet.data.imaging.images import Pixels

PATCH_SIZE = 8  # Samples per side.
PATCH_RADIUS = 2.25  # In units of `KeyPoint.size`.
BLUR_SIGMAS = (0.9, 2.0)  # In pixels, for the scale levels that larger keypoints sample.
MIN_KEYPOINT_SIZES = (2.26, 4.52)  # The smallest keypoint size for each of those levels.
QUANTISATION_SCALE = 300

_OFFSETS = np.linspace(-PATCH_RADIUS, PATCH_RADIUS, PATCH_SIZE, dtype=np.float32)
_GRID = (_OFFSETS + 1j * _OFFSETS[:, None]).ravel()  # As x + iy, with x along the orientation.


def describe_patches(image: Pixels, keypoints: Sequence[cv2.KeyPoint]) -> NDArray[np.int8]:
    """Return a reflection-invariant descriptor for each keypoint of a square image."""
    geometry = [(*keypoint.pt, keypoint.size, keypoint.angle) for keypoint in keypoints]
    x, y, sizes, angles = np.array(geometry, np.float32).T
    base_level = image.astype(np.float32)
    blurred_levels = [cv2.GaussianBlur(base_level, (0, 0), sigma) for sigma in BLUR_SIGMAS]
    levels = np.concatenate([base_level, *blurred_levels])
    level_offsets = len(image) * np.searchsorted(MIN_KEYPOINT_SIZES, sizes).astype(np.float32)
    samples = (x + 1j * y)[:, None] + (sizes * np.exp(1j * np.radians(angles)))[:, None] * _GRID
    columns = samples.real.clip(0, len(image) - 1)
    rows = samples.imag.clip(0, len(image) - 1) + level_offsets[:, None]
    patches = cv2.remap(levels, columns, rows, cv2.INTER_LINEAR).reshape(-1, PATCH_SIZE, PATCH_SIZE)
    # A reflection swaps the halves of a patch, which preserves their sum and absolute difference.
    upper = patches[:, : PATCH_SIZE // 2]
    lower = patches[:, ::-1][:, : PATCH_SIZE // 2]
    halves = np.stack([upper + lower, np.abs(upper - lower)], 1)
    descriptors = (halves - halves.mean((2, 3), keepdims=True)).reshape(len(patches), -1)
    descriptors *= QUANTISATION_SCALE / (np.linalg.norm(descriptors, axis=1, keepdims=True) + 1e-9)
    return np.rint(descriptors).clip(-127, 127).astype(np.int8)
