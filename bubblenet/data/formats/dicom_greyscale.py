"""The greyscale pipeline of DICOM PS3.4 N.2: modality transform, VOI transform, inversion."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset
from pydicom.pixels import apply_modality_lut, apply_voi

from bubblenet.data.formats.dicom_kinds import UNSPECIFIED_MODALITIES, get_modality
from bubblenet.data.imaging.contrast import scale_linearly
from bubblenet.data.imaging.decode_settings import Decoding
from bubblenet.data.imaging.hounsfield import is_hounsfield
from bubblenet.data.imaging.images import Pixels
from bubblenet.data.imaging.intensities import convert_to_uint8


def convert_greyscale(frames: NDArray, dataset: Dataset, decoding: Decoding) -> Pixels:
    """Convert stored greyscale values to 8-bit pixels.

    For CT, the file's window and storage order are ignored, so that DICOM and NIfTI give the same
    pixels.
    """
    transforms = _get_frame_items(dataset, "PixelValueTransformationSequence", len(frames))
    windows = _get_frame_items(dataset, "FrameVOILUTSequence", len(frames))
    planes = [_rescale_frame(*pair) for pair in zip(frames, transforms, strict=True)]
    values = np.stack(planes) if len(planes) > 1 else planes[0][None]
    del planes
    if decoding.version > 1 and _is_ct(values, dataset, transforms[0]):
        return convert_to_uint8(_orient_like_nifti(values, dataset), decoding, is_ct=True)
    if decoding.windows:
        pixels = convert_to_uint8(values, decoding, is_ct=False)
    elif all(map(_has_window, windows)):
        pixels = np.stack(list(_apply_windows(values, windows, dataset, decoding)))
    elif values.dtype == np.uint8 and dataset.BitsAllocated > 1:
        pixels = expand_stored_bits(values, dataset, decoding)
    else:
        pixels = convert_to_uint8(values, decoding, is_ct=False)
    return 255 - pixels if dataset.PhotometricInterpretation == "MONOCHROME1" else pixels


def expand_stored_bits(frames: Pixels, dataset: Dataset, decoding: Decoding) -> Pixels:
    """Scale samples with fewer than 8 stored bits to the full range."""
    bit_count = dataset.get("BitsStored") or 8
    if decoding.version == 1 or bit_count >= 8:
        return frames
    return scale_linearly(frames, 0, max(2**bit_count - 1, int(frames.max())))


def _orient_like_nifti(frames: NDArray, dataset: Dataset) -> NDArray:
    """Flip and transpose the frames of a prone or decubitus scan to the standard view."""
    plane = _get_frame_items(dataset, "PlaneOrientationSequence", 1)[0]
    cosines = np.ravel(plane.get("ImageOrientationPatient") or [])
    if len(cosines) != 6:
        return frames
    # In the standard view, indices increase towards the patient's left, posterior and inferior.
    row_direction, column_direction = cosines.astype(float).reshape(2, 3) * (1, 1, -1)
    row_axis = np.abs(row_direction).argmax()
    column_axis = np.abs(column_direction).argmax()
    if column_direction[column_axis] < 0:
        frames = frames[:, ::-1]
    if row_direction[row_axis] < 0:
        frames = frames[:, :, ::-1]
    return frames.swapaxes(1, 2) if row_axis > column_axis else frames


def _is_ct(values: NDArray, dataset: Dataset, transform: Dataset) -> bool:
    modality = get_modality(dataset)
    if values.dtype == np.uint8 or modality not in ("CT", *UNSPECIFIED_MODALITIES):
        return False
    # Derived maps have other units. Some converters write "US" (unspecified) for HU as well.
    has_units = "RescaleIntercept" in transform and (transform.get("RescaleType") or "HU") == "HU"
    return (modality == "CT" and has_units) or is_hounsfield(values)


def _get_frame_items(dataset: Dataset, keyword: str, frame_count: int) -> list[Dataset]:
    """Return each frame's item of the functional group sequence `keyword`.

    Enhanced files store an item per frame or a shared one. Other files store the attributes at the
    top level, so their item is `dataset`.
    """
    per_frame = dataset.get("PerFrameFunctionalGroupsSequence") or []
    shared = dataset.get("SharedFunctionalGroupsSequence") or []
    items = []
    for index in range(frame_count):
        groups = [*per_frame[index : index + 1], *shared]
        matches = (group.get(keyword)[0] for group in groups if group.get(keyword))
        items.append(next(matches, dataset))
    return items


def _rescale_frame(frame: NDArray, transform: Dataset) -> NDArray:
    if transform.get("ModalityLUTSequence"):
        return apply_modality_lut(frame, transform)
    slope = _get_first_value(transform, "RescaleSlope", 1) or 1
    intercept = _get_first_value(transform, "RescaleIntercept", 0)
    return frame if (slope, intercept) == (1, 0) else frame.astype(np.float32) * slope + intercept


def _has_window(window: Dataset) -> bool:
    return bool(window.get("VOILUTSequence")) or _get_first_value(window, "WindowWidth", 0) > 0


def _apply_windows(
    values: NDArray, windows: list[Dataset], dataset: Dataset, decoding: Decoding
) -> Iterator[Pixels]:
    for plane, window in zip(values, windows, strict=True):
        if not window.get("VOILUTSequence"):
            yield _apply_window(plane, window)
        elif decoding.version == 1:
            yield _apply_lut_version_1(plane, window)
        else:
            yield _apply_lut(plane, window.VOILUTSequence[0], dataset)


def _apply_window(values: NDArray, window: Dataset) -> Pixels:
    """Apply a VOI window as defined in DICOM PS3.3 C.11.2."""
    # pydicom's `apply_windowing` does not report its output range.
    centre = _get_first_value(window, "WindowCenter", 0)
    width = _get_first_value(window, "WindowWidth", 0)
    function = window.get("VOILUTFunction")
    if function == "SIGMOID":
        return scale_linearly(1 / (1 + np.exp(-4 * (values - centre) / width)), 0, 1)
    # LINEAR is defined on integers, and its upper bound is lower by 1.
    offset = 1 if function != "LINEAR_EXACT" and width > 1 else 0
    return scale_linearly(values, centre - width / 2, centre + width / 2 - offset)


def _apply_lut_version_1(values: NDArray, window: Dataset) -> Pixels:
    entry_count, first_value, bit_count = window.VOILUTSequence[0].LUTDescriptor
    last_value = first_value + (entry_count or 2**16) - 1
    indices = np.rint(values).astype(np.int64).clip(first_value, last_value)
    return scale_linearly(apply_voi(indices, window), 0, 2**bit_count - 1)


def _apply_lut(values: NDArray, lut: Dataset, dataset: Dataset) -> Pixels:
    """Apply a VOI lookup table."""
    # The indices of pydicom's `apply_voi` overflow in an 8-bit table with over 256 entries.
    entry_count, first_value, bit_count = lut.LUTDescriptor
    entries = _read_lut_entries(lut, entry_count % 2**16 or 2**16, dataset)
    if first_value >= 2**15 and (dataset.get("PixelRepresentation") or values.min() < 0):
        first_value -= 2**16  # A signed value that was written with the VR US.
    table = scale_linearly(entries, 0, _get_lut_white_level(int(entries.max()), bit_count))
    return table.take(np.rint(values).astype(np.intp) - first_value, mode="clip")


def _read_lut_entries(lut: Dataset, entry_count: int, dataset: Dataset) -> NDArray:
    if isinstance(lut.LUTData, bytes):
        byte_order = "<" if dataset.file_meta.TransferSyntaxUID.is_little_endian else ">"
        words = np.frombuffer(lut.LUTData, f"{byte_order}u2")
    else:
        words = np.ravel(lut.LUTData).astype(np.uint16)
    is_packed = len(words) == (entry_count + 1) // 2 < entry_count  # Two 8-bit entries per word.
    return (words.astype("<u2").view(np.uint8) if is_packed else words)[:entry_count]


def _get_lut_white_level(max_entry: int, declared_bit_count: int) -> int:
    """Return the declared maximum, unless the entries show that the table has another depth."""
    used_bit_count = max_entry.bit_length()
    is_dim_8_bit_table = declared_bit_count == 8 and max_entry < 2**used_bit_count - 1 < 255
    if used_bit_count == declared_bit_count or is_dim_8_bit_table:
        return 2**declared_bit_count - 1
    return max_entry


def _get_first_value(dataset: Dataset, keyword: str, default: float) -> float:
    """Return the first value of an attribute. Viewers default to the first of several windows."""
    value = dataset.get(keyword)
    return default if value in (None, "") else float(np.ravel(value)[0])
