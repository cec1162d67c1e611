"""The cache of preprocessed cases, with one array per case and size.

Arrays are memory-mapped, so training reads only the voxels of each patch.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from bubblenet.data.cache.access import (
    check_disk_space,
    load_or_compute,
    make_cache_directory,
    translate_write_errors,
)
from bubblenet.data.cache.checksums import is_intact, write_entry
from bubblenet.data.volumes.case import MODALITIES, SEG, Case
from bubblenet.data.volumes.nifti_io import VOLUME_CACHE_VERSION, read_mask
from bubblenet.digests import compute_file_digest
from bubblenet.files import serialize_array
from bubblenet.tasks.segmentation.preprocess import read_brain
from bubblenet.tasks.segmentation.settings import FIELD_OF_VIEW_MM

VOXEL_BYTES = 2 * (len(MODALITIES) + 1)  # A float16 for each modality and for the mask.
MAX_TUMOUR_POINTS = 256


@dataclass(frozen=True)
class CaseProfile:
    """The voxel digests and the properties of a case that has been read successfully."""

    scans_digest: str
    mask_digest: str
    enhancing_label: int | None
    box_volume_mm3: float  # Of the brain's bounding box.

    @property
    def key(self) -> str:
        """The cache key of the case."""
        text = f"{self.scans_digest} {self.mask_digest} {self.box_volume_mm3:.6g}"
        return hashlib.sha256(text.encode()).hexdigest()[:32]


@dataclass(frozen=True)
class VolumeCache:
    """Read access to the cached arrays of the cases in `keys`."""

    directory: Path
    keys: list[str]

    def load_volume(self, key: str, size: int) -> NDArray[np.float16]:
        """Map an (x, y, z, channel) array. The channels are the modalities and the mask levels."""
        return np.load(self.directory / f"{key}-{size}.npy", mmap_mode="r")

    def load_tumour_points(self, key: str) -> NDArray[np.float64]:
        """Load a sample of tumour voxel coordinates, as fractions of the volume's shape."""
        return np.load(self.directory / f"{key}-spots.npy")

    def list_files(self, sizes: Sequence[int]) -> list[Path]:
        """Return, for each case, the path of each size's volume and then of its tumour points."""
        suffixes = (*sizes, "spots")
        return [self.directory / f"{key}-{suffix}.npy" for key in self.keys for suffix in suffixes]


@dataclass(frozen=True)
class VolumeDataset:
    """The training and validation cases, as cache keys. It gives no access to the test set."""

    cache: VolumeCache
    train: list[str]
    val: list[str]


def profile_case(case: Case, cache_root: Path) -> CaseProfile:
    """Return the profile of a case, or raise InputError if the case cannot be read.

    The result is cached by file content, so unchanged files are not decoded again.
    """

    def compute_fields(_: Path) -> list[object]:
        brain = read_brain(case)
        levels, enhancing_label = read_mask(case)
        mask_digest = hashlib.sha256(np.ascontiguousarray(levels).data).hexdigest()
        box_volume_mm3 = 1000 * brain.grid.voxel_volume_ml * brain.voxels[0].size
        return [brain.digest, mask_digest, enhancing_label, box_volume_mm3]

    file_digests = [compute_file_digest(case.files[kind], 64) for kind in (*MODALITIES, SEG)]
    key = (VOLUME_CACHE_VERSION, file_digests, case.naming_scheme)
    return CaseProfile(*load_or_compute(cache_root, key, compute_fields))


def check_cache_space(
    profiles: Sequence[CaseProfile], sizes: Sequence[int], cache_root: Path
) -> None:
    """Raise InputError if the disk is too small for the volumes that are not yet cached."""
    directory = ensure_volume_directory(cache_root)
    missing_voxel_count = sum(
        profile.box_volume_mm3 * (size / FIELD_OF_VIEW_MM) ** 3
        for profile in profiles
        for size in sizes
        if not (directory / f"{profile.key}-{size}.npy").exists()
    )
    check_disk_space(directory, VOXEL_BYTES * missing_voxel_count, cache_root)


def cache_case(case: Case, key: str, sizes: Sequence[int], cache_root: Path) -> None:
    """Preprocess a case and write its arrays, unless all of them are cached and intact."""
    paths = VolumeCache(ensure_volume_directory(cache_root), [key]).list_files(sizes)
    if all(map(is_intact, paths)):
        return
    brain = read_brain(case)
    levels, _ = read_mask(case)
    arrays: list[NDArray] = []
    for size in sizes:
        channels: list[NDArray] = [
            brain.resample_voxels(size),
            brain.resample_levels(levels, size)[None],
        ]
        arrays.append(np.moveaxis(np.concatenate(channels), 0, 3).astype(np.float16, order="C"))
    tumour_points = np.argwhere(levels[brain.box])
    indices = np.random.default_rng(0).permutation(len(tumour_points))[:MAX_TUMOUR_POINTS]
    arrays.append((tumour_points[indices] + 0.5) / brain.voxels.shape[1:])
    with translate_write_errors(cache_root):
        for path, array in zip(paths, arrays, strict=True):
            write_entry(path, serialize_array(array))


def ensure_volume_directory(cache_root: Path) -> Path:
    """Return the directory of cached volumes, and create it if it is missing."""
    return make_cache_directory(cache_root, f"volumes-{VOLUME_CACHE_VERSION}")
