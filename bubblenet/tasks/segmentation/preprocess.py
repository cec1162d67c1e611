"""Crop a case to the brain, normalise its intensities, and resample it."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bubblenet.data.volumes.case import MODALITIES, REGIONS, Case
from bubblenet.data.volumes.nifti_io import Grid, Levels, Voxels, read_grid, read_volume
from bubblenet.errors import InputError
from bubblenet.tasks.segmentation.settings import FIELD_OF_VIEW_MM

NORMAL_IQR = 1.349  # The interquartile range of the standard normal distribution.
MAX_Z_SCORE = 8  # Clipping prevents a few outlier voxels from dominating the network's input.


@dataclass(frozen=True)
class Brain:
    """The normalised modalities of a case, cropped to the brain's bounding box."""

    grid: Grid
    box: tuple[slice, ...]  # In the coordinates of `grid`.
    voxels: Voxels  # (modality, x, y, z), within `box`.
    digest: str  # Of the unnormalised voxels, so it does not depend on the file encoding.

    def resample_voxels(self, size: int) -> Voxels:
        """Resample the modalities to isotropic voxels of `FIELD_OF_VIEW_MM / size` mm."""
        return resample_volume(self.voxels, self._compute_shape(size))

    def resample_levels(self, levels: Levels, size: int) -> Levels:
        """Crop a mask on `grid`, and resample it to the shape of `resample_voxels(size)`."""
        regions = _encode_regions(levels[self.box])
        return threshold_probabilities(resample_volume(regions, self._compute_shape(size)))

    def to_grid_levels(self, probabilities: Voxels) -> Levels:
        """Convert each region's probabilities within `box` to a mask on the full grid."""
        levels = np.zeros(self.grid.shape, np.uint8)
        levels[self.box] = threshold_probabilities(probabilities)
        return levels

    def _compute_shape(self, size: int) -> list[int]:
        extents_mm = self.voxels.shape[1:] * self.grid.spacing
        return [max(round(extent_mm * size / FIELD_OF_VIEW_MM), 1) for extent_mm in extents_mm]


def read_brain(case: Case) -> Brain:
    """Read, crop and normalise the modalities of a case.

    The scans must be skull-stripped: the brain is the set of voxels where any modality is nonzero.
    """
    volumes = [read_volume(case, modality) for modality in MODALITIES]
    for modality, volume in zip(MODALITIES, volumes, strict=True):
        if volume.min() == volume.max():
            raise InputError(
                f"The {modality} file of {case.name} is blank. Replace it, or remove the case."
            )
    box = _compute_bounding_box(np.any([volume != 0 for volume in volumes], axis=0))
    voxels = np.stack([volume[box] for volume in volumes])
    digest = hashlib.sha256(np.ascontiguousarray(voxels).data).hexdigest()
    for volume in voxels:
        _normalize_in_place(volume)
    return Brain(read_grid(case), box, voxels, digest)


def threshold_probabilities(probabilities: Voxels) -> Levels:
    """Convert region probabilities to levels. A region is limited to the one that encloses it."""
    return np.logical_and.accumulate(probabilities > 0.5).sum(0, dtype=np.uint8)


def resample_volume(channels: Voxels, shape: Sequence[int]) -> Voxels:
    """Resample (channel, x, y, z) to `shape` by linear interpolation with anti-aliasing.

    Each axis is one matrix product, so the work runs in BLAS.
    """
    for output_length in shape:
        input_length = channels.shape[1]
        step = input_length / output_length
        centres = (np.arange(output_length) + 0.5) * step - 0.5
        distances = np.abs(np.arange(input_length)[:, None] - centres)
        weights = (1 - distances / max(step, 1)).clip(0)
        # The resampled axis moves to the end, so three iterations restore the axis order.
        channels = np.tensordot(channels, (weights / weights.sum(0)).astype(np.float32), (1, 0))
    return channels


def _compute_bounding_box(mask: np.ndarray) -> tuple[slice, ...]:
    indices_by_axis = (np.flatnonzero(mask.any(axes)) for axes in ((1, 2), (0, 2), (0, 1)))
    return tuple(slice(indices[0], indices[-1] + 1) for indices in indices_by_axis)


def _normalize_in_place(volume: Voxels) -> None:
    """Replace the nonzero voxels with robust z-scores."""
    foreground = volume != 0
    values = volume[foreground]
    # Use quartiles: a large tumour would raise the mean and the standard deviation, and so reduce
    # its own contrast.
    lower_quartile, median, upper_quartile = np.percentile(values, (25, 50, 75))
    deviation = (upper_quartile - lower_quartile) / NORMAL_IQR or values.std() or 1
    z_scores = ((values - median) / deviation).clip(-MAX_Z_SCORE, MAX_Z_SCORE)
    volume[foreground] = np.where(z_scores == 0, 1e-3, z_scores)  # 0 is reserved for background.


def _encode_regions(levels: Levels) -> Voxels:
    return np.stack([levels > index for index in range(len(REGIONS))]).astype(np.float32)
