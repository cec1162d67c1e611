"""Read and write the NIfTI files of a case. Arrays are in RAS order: right, anterior, superior."""

import gzip
import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import nibabel
import numpy as np
from nibabel.affines import apply_affine, voxel_sizes
from nibabel.orientations import apply_orientation, io_orientation, ornt_transform
from numpy.typing import NDArray

from bubblenet.data.formats.nifti import select_affine
from bubblenet.data.imaging.images import UnreadableImageError
from bubblenet.data.volumes.case import DECATHLON, MODALITIES, REGIONS, SEG, Case
from bubblenet.errors import InputError
from bubblenet.files import write_bytes

Voxels = NDArray[np.float32]
Levels = NDArray[np.uint8]  # For each voxel, the number of nested `REGIONS` that contain it.

VOLUME_CACHE_VERSION = 2  # Increment it with any change to reading or preprocessing.
MAX_VOXELS = 2**27  # 512 along each axis.
MIN_EXTENT_MM = 4
MAX_EXTENT_MM = 1000
GRID_TOLERANCE_VOXELS = 0.05  # The maximum offset between the corners of two equal grids.
RAS_ORIENTATION = np.array([[0, 1], [1, 1], [2, 1]])
NECROSIS_LABEL = 1
OEDEMA_LABEL = 2
DEFAULT_ENHANCING_LABELS = {"2018": 4, "2023": 3}  # By `Case.naming_scheme`.
LEVEL_BY_BRATS_LABEL = np.array([0, 2, 1, 3, 3], np.uint8)


@dataclass(frozen=True)
class Grid:
    """The voxel grid of a case, which its FLAIR file defines."""

    image: nibabel.Nifti1Image

    @property
    def orientation(self) -> NDArray:
        return io_orientation(self.image.affine)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape in RAS order."""
        return tuple(np.array(self.image.shape[:3])[self.orientation[:, 0].argsort()].tolist())

    @property
    def spacing(self) -> NDArray[np.float64]:
        """The voxel size in millimetres, in RAS order."""
        return voxel_sizes(self.image.affine)[self.orientation[:, 0].argsort()]

    @property
    def voxel_volume_ml(self) -> float:
        return abs(float(np.linalg.det(self.image.affine[:3, :3]))) / 1000

    def write_mask(
        self, path: Path, levels: Levels, enhancing_label: int, has_decathlon_labels: bool = False
    ) -> None:
        """Write `levels` as a gzipped NIfTI mask with the FLAIR file's orientation and header."""
        if has_decathlon_labels:
            labels = levels
            max_label = len(REGIONS)
        else:
            labels = np.array([0, OEDEMA_LABEL, NECROSIS_LABEL, enhancing_label], np.uint8)[levels]
            max_label = enhancing_label
        voxels = apply_orientation(labels, ornt_transform(RAS_ORIENTATION, self.orientation))
        mask = type(self.image)(voxels, self.image.affine, self.image.header, dtype=np.uint8)
        mask.header["cal_min"] = 0
        mask.header["cal_max"] = max_label
        write_bytes(path, gzip.compress(mask.to_bytes(), 3, mtime=0))


def read_grid(case: Case) -> Grid:
    """Read the grid of a case from the FLAIR file's header."""
    return Grid(_load_image(case, MODALITIES[0]))


def check_geometry(case: Case) -> None:
    """Raise InputError unless all files are 3-D volumes on one grid. Only headers are read."""
    images = {kind: _load_image(case, kind) for kind in case.files}
    for kind, image in images.items():
        _check_volume_header(image, _describe_file(case, kind))
    flair = images[MODALITIES[0]]
    corners = np.indices((2, 2, 2)).reshape(3, -1).T * flair.shape[:3]
    tolerance_mm = GRID_TOLERANCE_VOXELS * voxel_sizes(flair.affine).min()
    for kind, image in images.items():
        offset_mm = np.abs(apply_affine(image.affine - flair.affine, corners)).max()
        if image.shape[:3] != flair.shape[:3] or offset_mm > tolerance_mm:
            raise InputError(
                f"{_describe_file(case, kind)} is not on the grid of the flair file: the shapes "
                f"are {_format_dimensions(image.shape)} and {_format_dimensions(flair.shape)} "
                f"voxels, and the corners are {offset_mm:.3g} mm apart. Register and resample it "
                "to the flair file."
            )


def read_volume(case: Case, kind: str) -> Voxels:
    """Read a modality or the mask in RAS order. Non-finite values become 0."""
    image = _load_image(case, kind)
    with _translate_read_errors(case, kind):
        voxels = image.get_fdata(caching="unchanged", dtype=np.float32)
        voxels = voxels.reshape(image.shape[:3], order="F")
    # With a nonzero intercept, no stored integer may map to exactly 0, so round the background.
    if getattr(image.dataobj, "inter", 0):
        voxels[np.abs(voxels) <= abs(image.dataobj.slope) / 2] = 0  # type: ignore[attr-defined]
    if not np.isfinite(voxels).all():
        voxels = np.nan_to_num(voxels, posinf=0, neginf=0)
    return apply_orientation(voxels, io_orientation(image.affine))


def read_mask(case: Case) -> tuple[Levels, int | None]:
    """Return the mask's levels, and its enhancing tumour label or None if it has no such voxels."""
    voxels = read_volume(case, SEG)
    # Round, because a mask that was saved with a scale factor has values such as 1.99.
    labels = np.unique(voxels[np.abs(voxels) > 0.05].astype(float).round(1)).tolist()
    # Since BraTS 2024, label 4 is the resection cavity.
    enhancing_label = 4 if 4 in labels and case.naming_scheme not in ("2023", DECATHLON) else 3
    valid_labels = (OEDEMA_LABEL, NECROSIS_LABEL, enhancing_label)
    if unknown_labels := [f"{label:g}" for label in labels if label not in valid_labels]:
        raise InputError(
            f"{_describe_file(case, SEG)} has the unknown label {', '.join(unknown_labels[:5])}. "
            "The expected labels are 1 (necrosis), 2 (oedema) and 4 (enhancing tumour; 3 since "
            "BraTS 2023). With data.mask_labels=decathlon, they are 1 (oedema), 2 (non-enhancing "
            "core) and 3 (enhancing tumour)."
        )
    levels = np.rint(voxels).astype(np.uint8)
    if not case.has_decathlon_labels:  # The Decathlon's labels equal the levels.
        levels = LEVEL_BY_BRATS_LABEL[levels]
    return levels, enhancing_label if enhancing_label in labels else None


def _check_volume_header(image: nibabel.Nifti1Image, description: str) -> None:
    shape = image.shape
    if len(shape) < 3 or math.prod(shape[3:]) != 1 or image.get_data_dtype().kind not in "iuf":
        raise InputError(
            f"{description} must be a single 3-D volume of real numbers, got shape {shape} and "
            f"data type {image.get_data_dtype()}."
        )
    if math.prod(shape) > MAX_VOXELS:
        raise InputError(
            f"{description} has shape {shape}, which exceeds the limit of {MAX_VOXELS:,} voxels."
        )
    extents_mm = voxel_sizes(image.affine) * shape[:3]
    is_invertible = abs(np.linalg.det(image.affine)) > 0
    has_valid_extents = MIN_EXTENT_MM <= extents_mm.min() <= extents_mm.max() <= MAX_EXTENT_MM
    if not (is_invertible and has_valid_extents):
        raise InputError(
            f"{description} spans {_format_dimensions(extents_mm)} mm, or has no orientation. "
            f"Correct its header: each axis must span {MIN_EXTENT_MM} to {MAX_EXTENT_MM:,} mm."
        )


def _load_image(case: Case, kind: str) -> nibabel.Nifti1Image:
    with _translate_read_errors(case, kind):
        image = nibabel.load(case.files[kind], mmap=False)
        if not isinstance(image, nibabel.Nifti1Image):
            raise TypeError(f"expected a NIfTI image, got {type(image).__name__}")
        with suppress(UnreadableImageError):  # `check_geometry` reports a missing orientation.
            affine = select_affine(image.header)
            if not np.array_equal(affine, image.affine):
                image.set_sform(affine)
    return image


@contextmanager
def _translate_read_errors(case: Case, kind: str) -> Iterator[None]:
    try:
        yield
    except Exception:  # nibabel and gzip raise arbitrary exceptions for a corrupt file.
        raise InputError(
            f"{_describe_file(case, kind)} is corrupt or not in NIfTI format: {case.files[kind]}."
        ) from None


def _describe_file(case: Case, kind: str) -> str:
    return f"The {kind} file of {case.name}"


def _format_dimensions(dimensions: NDArray | tuple[int, ...]) -> str:
    return " x ".join(f"{dimension:g}" for dimension in dimensions)
