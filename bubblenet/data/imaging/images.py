"""The types and size limits that all image readers share.

Decoded pixels are uint8, with the shape (height, width) for greyscale or (height, width, 3).
"""

import io
import stat
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray

from bubblenet.data.imaging.decode_settings import DEFAULT_DECODING, Decoding
from bubblenet.data.imaging.intensities import convert_to_uint8

Pixels = NDArray[np.uint8]

MAX_PIXELS = 100_000_000
MAX_SLICES = 5_000
MAX_BYTES = 2**30
GREY_TOLERANCE_LEVELS = 3  # Lossy compression makes a greyscale image's channels differ slightly.

PIXEL_LIMIT_MESSAGE = f"larger than the limit of {MAX_PIXELS:,} pixels"
DECOMPRESSED_LIMIT_MESSAGE = "larger than the limit of 1 GiB when decompressed"

# Reasons why a valid image is not a scan. They are stored in split.csv and compared by value.
LABEL_MAP = "a DICOM label map, not a scan"
LOCALISER = "a DICOM localiser, not a diagnostic scan"
SCREEN_SAVE = "a DICOM screen save or dose report, not a scan"
NON_SCAN_REASONS = (LABEL_MAP, LOCALISER, SCREEN_SAVE)


class UnreadableImageError(Exception):
    """A file cannot be decoded.

    The message gives the reason. It never contains the file name or text from the header.
    """


class NotAnImageError(UnreadableImageError):
    """A file is valid but contains no scan, such as a DICOM report."""


@dataclass(frozen=True)
class Scan:
    """One decoded image, or one slice of a volume."""

    pixels: Pixels
    format: str  # Detected from the content, such as "JPEG", "16-bit PNG" or "DICOM".
    mask: NDArray[np.bool_] | None = None  # The lesion mask, if the file contains one.
    decoding: Decoding = DEFAULT_DECODING  # The settings that produced `pixels`.
    has_window_channels: bool = False  # The channels are intensity windows, not colours.
    may_have_annotation: bool = False  # Burnt-in text may identify the patient: never display it.
    non_scan_reason: str = ""  # One of `NON_SCAN_REASONS`, if it applies.

    @property
    def display_pixels(self) -> Pixels:
        """The pixels for display, with window channels merged into greyscale."""
        if not self.has_window_channels:
            return self.pixels
        return np.asarray(cv2.cvtColor(self.pixels, cv2.COLOR_RGB2GRAY))

    @property
    def is_blank(self) -> bool:
        """Whether all pixels are equal."""
        first_row = self.pixels[0]
        return bool((first_row == first_row[0]).all() and (self.pixels == first_row).all())


@dataclass(frozen=True, slots=True)
class ImageHeader:
    """The metadata of an image file that can be read without decoding its pixels."""

    slice_count: int = 1
    label: str = ""
    public_id: str = ""  # The patient ID in a published data set, which may be displayed.
    # Digests that distinguish patients. Never display them: a short ID can be brute-forced.
    private_id: str = ""
    private_name: str = ""
    study: str = ""


def read_file_bytes(path: Path, max_bytes: int = -1) -> bytes:
    """Read up to `max_bytes` of a regular file (all if negative), or raise UnreadableImageError."""
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):  # Reading a pipe could block forever.
            raise UnreadableImageError("not a regular file")
        if status.st_size > MAX_BYTES:
            raise UnreadableImageError("larger than the limit of 1 GiB")
        with io.FileIO(path) as file:
            return file.read(max_bytes)
    except OSError as error:
        raise UnreadableImageError(str(error.strerror).lower()) from None


def check_image_size(
    height: int, width: int, slice_count: int = 1, bytes_per_pixel: int = 1
) -> None:
    """Raise UnreadableImageError if a declared size is invalid. Call it before allocating."""
    if min(height, width, slice_count) < 1:
        raise UnreadableImageError("corrupt: the header declares no image size")
    if height * width > MAX_PIXELS:
        raise UnreadableImageError(PIXEL_LIMIT_MESSAGE)
    if slice_count > MAX_SLICES:
        raise UnreadableImageError(f"more than the limit of {MAX_SLICES:,} slices")
    if height * width * slice_count * bytes_per_pixel > MAX_BYTES:
        raise UnreadableImageError(DECOMPRESSED_LIMIT_MESSAGE)


def split_into_scans(
    stack: NDArray, format_name: str, decoding: Decoding = DEFAULT_DECODING
) -> list[Scan]:
    """Create scans from slices of any bit depth. 8-bit slices are unchanged."""
    is_greyscale = stack.ndim == 3
    if stack.dtype == np.uint8:
        return create_scans(stack, format_name, is_greyscale)
    depth = "float" if stack.dtype.kind == "f" else f"{8 * stack.itemsize}-bit"
    return create_scans(convert_to_uint8(stack, decoding), f"{depth} {format_name}", is_greyscale)


def create_scans(pixels: Pixels, format_name: str, is_greyscale: bool) -> list[Scan]:
    """Create one scan per slice. If the file `is_greyscale`, any channels are intensity windows."""
    if is_greyscale and pixels.ndim == 4:
        return [Scan(plane, format_name, has_window_channels=True) for plane in pixels]
    return [Scan(_collapse_grey_channels(plane), format_name) for plane in pixels]


def _collapse_grey_channels(pixels: Pixels) -> Pixels:
    """Return one channel if all three are equal within `GREY_TOLERANCE_LEVELS`."""
    pixels = np.ascontiguousarray(pixels)
    if pixels.ndim == 2:
        return pixels
    red, green, blue = cv2.split(pixels)
    max_difference = max(cv2.norm(green, channel, cv2.NORM_INF) for channel in (red, blue))
    return np.asarray(green) if max_difference <= GREY_TOLERANCE_LEVELS else pixels
