"""NIfTI reader. A volume is split into slices with the orientation of a DICOM viewer."""

import gzip
import io
import logging
import math
from pathlib import Path
from typing import NamedTuple

import numpy as np
from nibabel.affines import voxel_sizes
from nibabel.nifti1 import Nifti1Header
from nibabel.nifti2 import Nifti2Header
from nibabel.orientations import apply_orientation, io_orientation
from numpy.typing import NDArray

from bubblenet.data.imaging.decode_settings import DEFAULT_DECODING, Decoding
from bubblenet.data.imaging.images import (
    MAX_BYTES,
    ImageHeader,
    Scan,
    UnreadableImageError,
    check_image_size,
    create_scans,
    read_file_bytes,
)
from bubblenet.data.imaging.intensities import convert_to_uint8

AXIAL_AXIS = 2
# An axis whose spacing is this many times that of both others is the acquisition's slice axis.
MIN_ANISOTROPY = 1.5

_SILENT_LOGGER = logging.Logger("header_fixes", logging.CRITICAL + 1)


class _Geometry(NamedTuple):
    shape: tuple[int, ...]  # In storage order.
    orientation: NDArray  # The RAS axis and the direction of each stored axis.
    slice_axis: int  # The RAS axis that is normal to the slices.


def read_header(path: Path, decoding: Decoding) -> ImageHeader:
    """Read the slice count."""
    with _open_file(path) as file:
        header = _parse_header(file)
    shape, orientation, slice_axis = _compute_geometry(header, decoding)
    return ImageHeader(shape[list(orientation[:, 0]).index(slice_axis)])


def read_scans(path: Path, decoding: Decoding) -> list[Scan]:
    """Decode the volume to 8-bit slices on one intensity scale."""
    with _open_file(path) as file:
        header = _parse_header(file)
        shape, orientation, slice_axis = _compute_geometry(header, decoding)
        dtype = header.get_data_dtype()
        file.seek(min(max(header.get_data_offset(), header.single_vox_offset), MAX_BYTES))
        voxels = np.frombuffer(file.read(math.prod(shape) * dtype.itemsize), dtype)
        file.read(1)  # gzip verifies its checksum only at the end of the stream.
    volume = apply_orientation(voxels.reshape(shape, order="F"), orientation)
    stack = _orient_slices(volume, slice_axis)
    if decoding.version > 1:
        pixels = convert_to_uint8(_rescale_values(stack, header), decoding)
    else:
        pixels = convert_to_uint8(stack, decoding)
        # Contrast stretching cancels the file's linear scaling, except for its sign.
        if header["scl_slope"] < 0:
            pixels = 255 - pixels
    return create_scans(pixels, "NIfTI", is_greyscale=True)


def split_into_slices(volume: NDArray, reference_path: Path) -> NDArray:
    """Split a volume in RAS order into the slices that `read_scans(reference_path)` returns."""
    with _open_file(reference_path) as file:
        header = _parse_header(file)
    return _orient_slices(volume, _compute_geometry(header, DEFAULT_DECODING).slice_axis)


def select_affine(header: Nifti1Header) -> NDArray:
    """Return the sform if it is usable, else the qform, or raise UnreadableImageError."""
    affine = header.get_best_affine()
    if not _has_orientation(affine) and header["qform_code"]:
        affine = header.get_qform()
    if not _has_orientation(affine):
        raise UnreadableImageError("the header has no orientation; set its sform or qform")
    return affine


def _has_orientation(affine: NDArray) -> bool:
    return bool(np.isfinite(affine[:3, :3]).all() and np.linalg.matrix_rank(affine[:3, :3]) == 3)


def _orient_slices(volume: NDArray, slice_axis: int) -> NDArray:
    # A viewer reverses both in-plane RAS axes, and shows the first one horizontally.
    return np.moveaxis(volume, slice_axis, 0).swapaxes(1, 2)[:, ::-1, ::-1]


def _open_file(path: Path) -> io.BufferedIOBase:
    return gzip.open(path) if read_file_bytes(path, 2) == b"\x1f\x8b" else path.open("rb")


def _parse_header(file: io.BufferedIOBase) -> Nifti1Header:
    # `nibabel.load` selects the format by file name, and reads extensions of any size.
    prefix = file.read(Nifti2Header.sizeof_hdr)
    header_class = Nifti2Header if prefix[4:7] == b"n+2" else Nifti1Header
    header = header_class(prefix[: header_class.sizeof_hdr], check=False)
    header.check_fix(logger=_SILENT_LOGGER)
    return header


def _rescale_values(stack: NDArray, header: Nifti1Header) -> NDArray:
    """Convert to physical units. A slope of 0 or NaN means that the values are unscaled."""
    slope = float(header["scl_slope"])
    intercept = float(np.nan_to_num(header["scl_inter"], posinf=0, neginf=0))
    if not slope or not math.isfinite(slope) or (slope, intercept) == (1, 0):
        return stack
    values = np.multiply(stack, slope, dtype=np.result_type(stack.dtype, np.float32))
    values += intercept
    return values


def _compute_geometry(header: Nifti1Header, decoding: Decoding) -> _Geometry:
    dimensions = (*map(int, header.get_data_shape()), 1, 1)
    shape = dimensions[:3]
    volume_count = math.prod(dimensions[3:])
    if volume_count > 1:
        raise UnreadableImageError(
            f"a 4-D series of {volume_count:,} volumes; save one volume as a separate file"
        )
    dtype = header.get_data_dtype()
    if dtype.kind not in "iuf":
        raise UnreadableImageError("a colour or complex volume; save it with a real data type")
    affine = select_affine(header) if decoding.version > 1 else header.get_best_affine()
    orientation = io_orientation(affine)
    spacing = voxel_sizes(affine)
    if 1 in shape:
        axis = shape.index(1)
    elif spacing.max() >= MIN_ANISOTROPY * np.median(spacing):
        axis = int(spacing.argmax())
    else:
        axis = list(orientation[:, 0]).index(AXIAL_AXIS)
    check_image_size(shape[axis - 1], shape[axis - 2], shape[axis], dtype.itemsize)
    return _Geometry(shape, orientation, int(orientation[axis, 0]))
