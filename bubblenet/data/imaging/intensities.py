"""Convert stored values to 8-bit pixels by an intensity window, CT channels or a stretch."""

import numpy as np
from numpy.typing import NDArray

from bubblenet.data.imaging.contrast import (
    scale_linearly,
    stretch_contrast,
    stretch_contrast_version_1,
)
from bubblenet.data.imaging.decode_settings import Decoding
from bubblenet.data.imaging.hounsfield import encode_channels, is_hounsfield

UNSIGNED_HU_OFFSET = 2**15  # Added to CT in formats without signed integers, such as PNG.


def convert_to_uint8(stack: NDArray, decoding: Decoding, is_ct: bool | None = None) -> NDArray:
    """Convert slices of any data type.

    Args:
        stack: (slices, height, width) in the file's physical units, or with a last axis of RGB.
        decoding: The preprocessing version, and the windows of `preprocess.intensity_window`.
        is_ct: Whether the values are Hounsfield units. None detects it from their histogram.

    Returns:
        uint8 slices. Greyscale input gains a last axis of three channels if it is CT, or if there
        are several windows.
    """
    if decoding.version == 1:
        return stretch_contrast_version_1(stack)
    if stack.ndim == 4:
        return stretch_contrast(stack)
    if is_ct:
        return _apply_windows(stack, decoding) if decoding.windows else encode_channels(stack)
    if is_ct is None and is_hounsfield(stack):
        return convert_to_uint8(stack, decoding, is_ct=True)
    if is_ct is None and stack.dtype == np.uint16 and is_hounsfield(stack, UNSIGNED_HU_OFFSET):
        hu_values = np.subtract(stack, UNSIGNED_HU_OFFSET, dtype=np.float32)
        return convert_to_uint8(hu_values, decoding, is_ct=True)
    return _apply_windows(stack, decoding) if decoding.windows else stretch_contrast(stack)


def _apply_windows(stack: NDArray, decoding: Decoding) -> NDArray[np.uint8]:
    """Return greyscale for one window, else three channels. The last window fills the remainder."""
    windows = decoding.windows
    pixels = np.empty((*stack.shape, 1 if len(windows) == 1 else 3), np.uint8)
    for plane, output in zip(stack, pixels, strict=True):
        for channel, (centre, width) in enumerate(windows):
            minimum = centre - width / 2
            values = np.fmax(plane, minimum, dtype=np.result_type(plane.dtype, np.float32))
            output[..., channel:] = scale_linearly(values, minimum, minimum + width)[..., None]
    return pixels[..., 0] if len(windows) == 1 else pixels
