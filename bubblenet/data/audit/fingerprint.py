"""Compact per-image fingerprints that are robust to re-encoding, resizing and reflection."""

from collections.abc import Sequence

import cv2
import numpy as np
from numpy.typing import NDArray

from bubblenet.data.audit.appearance import FEATURE_COUNT
from bubblenet.data.audit.patches import PATCH_SIZE, describe_patches
from bubblenet.data.imaging.images import Pixels

# Sizes are side lengths in pixels.
THUMBNAIL_SIZE = 128
PREVIEW_SIZE = 32
WORKING_SIZE = 256
MIN_CONTENT_SIZE = 8
MIN_MATCHABLE_SIZE = 40

SIFT_KEYPOINT_COUNT = 48
SIFT_INPUT_SIZE = 88  # SIFT upsamples its input by 2, and dominates the audit's run time.
SIFT_DESCRIPTOR_LENGTH = 128
# Coarse keypoints sample almost the same scale space on a smaller grid.
COARSE_KEYPOINT_COUNT = 64
COARSE_INPUT_SIZE = 64
COARSE_SIGMA = 1.25
ANTI_ALIAS_SIGMA = 0.9

# In a drawing, a few narrow histogram peaks contain nearly all pixels.
DRAWING_PEAK_COUNT = 3
DRAWING_MAX_PEAK_RADIUS = 6  # Grey levels.
DRAWING_MIN_PIXEL_FRACTION = 0.97
BORDER_TOLERANCE = 16  # The variation, in grey levels, that JPEG compression causes in padding.


def _create_dtype(keypoint_count: int, descriptor_type: type, descriptor_length: int) -> np.dtype:
    # The field names are stored in the cache.
    return np.dtype(
        [
            # The image without its margins, resized to a square.
            ("thumbnail", np.uint8, (THUMBNAIL_SIZE, THUMBNAIL_SIZE)),
            ("look", np.uint8, (PREVIEW_SIZE, PREVIEW_SIZE)),  # A preview, margins included.
            ("appearance", np.float32, FEATURE_COUNT),  # Needs colour, so the caller fills it.
            ("points", np.float32, (keypoint_count, 2)),
            ("descriptors", descriptor_type, (keypoint_count, descriptor_length)),  # Zero-padded.
        ]
    )


FINGERPRINT_DTYPE = _create_dtype(SIFT_KEYPOINT_COUNT, np.uint8, SIFT_DESCRIPTOR_LENGTH)
COARSE_FINGERPRINT_DTYPE = _create_dtype(COARSE_KEYPOINT_COUNT, np.int8, PATCH_SIZE**2)


def downsample_to_grey(pixels: Pixels) -> Pixels:
    """Convert to greyscale, and reduce each side by an integer factor towards WORKING_SIZE."""
    grey = pixels if pixels.ndim == 2 else cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)
    height, width = (size // max(size // WORKING_SIZE, 1) for size in grey.shape)
    return _resize_image(grey, height, width)


def measure_border(grey: Pixels, content: Pixels) -> tuple[int, float]:
    """Return the median intensity of the corners, and the fraction of `grey` outside `content`."""
    corners = sorted(grey.item(row, column) for row in (0, -1) for column in (0, -1))
    return (corners[1] + corners[2]) // 2, round(1 - content.size / grey.size, 3)


def is_drawing(grey: Pixels) -> bool:
    """Return whether `grey` has few intensities, like a drawing, title card or near-empty slice.

    The peak radius scales with the intensity range, so a low-contrast scan is not a drawing.
    """
    histogram = cv2.calcHist([grey], [0], None, [256], [0, 256]).ravel().astype(np.float64)
    intensities = histogram.nonzero()[0]
    radius = min(DRAWING_MAX_PEAK_RADIUS, int(intensities[-1] - intensities[0]) // 25)
    window = np.ones(2 * radius + 1)
    for _ in range(DRAWING_PEAK_COUNT):
        peak = np.correlate(histogram, window, "same").argmax()
        histogram[max(peak - radius, 0) : peak + radius + 1] = 0
    return bool(histogram.sum() <= (1 - DRAWING_MIN_PIXEL_FRACTION) * grey.size)


def compute_fingerprint(
    grey: Pixels, content: Pixels | None = None, coarse: bool = False
) -> NDArray[np.void]:
    """Return a record of FINGERPRINT_DTYPE, or of COARSE_FINGERPRINT_DTYPE if `coarse`.

    `content` is `trim_margins(grey)`, if the caller has already computed it.
    """
    record = np.zeros((), COARSE_FINGERPRINT_DTYPE if coarse else FINGERPRINT_DTYPE)
    record["look"] = _resize_image(grey, PREVIEW_SIZE, PREVIEW_SIZE)
    if content is None:
        content = trim_margins(grey)
    # After upsampling, aliasing along the outline of a plain shape would be mistaken for texture.
    if max(content.shape) < MIN_MATCHABLE_SIZE or is_drawing(content):
        return record
    thumbnail = _resize_image(content, THUMBNAIL_SIZE, THUMBNAIL_SIZE)
    record["thumbnail"] = thumbnail
    if coarse:
        _add_coarse_keypoints(record, thumbnail)
    else:
        _add_sift_keypoints(record, thumbnail)
    return record


def trim_margins(grey: Pixels) -> Pixels:
    """Crop uniform margins, twice, because padding may surround a background of another value."""
    blurred = cv2.blur(grey, (3, 3))
    for _ in range(2):
        if min(grey.shape) <= MIN_CONTENT_SIZE:
            break
        # Ignore both ends of each row and column, which may still overlap the padding.
        rows = np.flatnonzero(np.ptp(blurred[:, 4:-4], axis=1) > BORDER_TOLERANCE)
        columns = np.flatnonzero(np.ptp(blurred[4:-4], axis=0) > BORDER_TOLERANCE)
        if min(len(rows), len(columns)) < MIN_CONTENT_SIZE:
            break
        bounding_box = np.s_[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
        grey = grey[bounding_box]
        blurred = blurred[bounding_box]
    return grey


def _add_sift_keypoints(record: NDArray[np.void], thumbnail: Pixels) -> None:
    # Histogram equalisation makes keypoint detection invariant to brightness changes.
    image = cv2.equalizeHist(_resize_image(thumbnail, SIFT_INPUT_SIZE, SIFT_INPUT_SIZE))
    keypoints, descriptors = _create_sift(SIFT_KEYPOINT_COUNT).detectAndCompute(image, None)
    if keypoints := keypoints[:SIFT_KEYPOINT_COUNT]:
        invariant_descriptors = _make_reflection_invariant(descriptors[:SIFT_KEYPOINT_COUNT])
        _store_keypoints(record, keypoints, invariant_descriptors, SIFT_INPUT_SIZE)


def _add_coarse_keypoints(record: NDArray[np.void], thumbnail: Pixels) -> None:
    blurred = cv2.GaussianBlur(cv2.equalizeHist(thumbnail), (5, 5), ANTI_ALIAS_SIGMA)
    image = _resize_image(blurred, COARSE_INPUT_SIZE, COARSE_INPUT_SIZE)
    sift = _create_sift(COARSE_KEYPOINT_COUNT, COARSE_SIGMA)
    if keypoints := sift.detect(image, None)[:COARSE_KEYPOINT_COUNT]:
        _store_keypoints(record, keypoints, describe_patches(image, keypoints), COARSE_INPUT_SIZE)


def _create_sift(keypoint_count: int, sigma: float = 1.6) -> cv2.SIFT:
    return cv2.SIFT.create(
        keypoint_count, contrastThreshold=0.01, sigma=sigma, enable_precise_upscale=True
    )


def _store_keypoints(
    record: NDArray[np.void],
    keypoints: Sequence[cv2.KeyPoint],
    descriptors: NDArray,
    input_size: int,
) -> None:
    """Store keypoints that were detected at `input_size`, in thumbnail coordinates."""
    points = np.asarray(cv2.KeyPoint.convert(keypoints))
    record["points"][: len(points)] = (points + 0.5) * THUMBNAIL_SIZE / input_size - 0.5
    record["descriptors"][: len(points)] = descriptors


def _resize_image(grey: NDArray, height: int, width: int) -> Pixels:
    interpolation = cv2.INTER_AREA if grey.size >= height * width else cv2.INTER_CUBIC
    return np.asarray(cv2.resize(grey, (width, height), interpolation=interpolation))


def _make_reflection_invariant(descriptors: NDArray) -> NDArray[np.uint8]:
    """Convert to RootSIFT (Arandjelovic and Zisserman, 2012), made invariant to reflection."""
    roots = np.sqrt(descriptors / (descriptors.sum(1, keepdims=True) + 1e-9)).reshape(-1, 4, 4, 8)
    # A reflection swaps the two halves of the patch, and negates the gradient angles.
    upper = roots[:, :2]
    lower = roots[:, :1:-1, :, -np.arange(8)]
    halves = np.concatenate([upper + lower, np.abs(upper - lower)], axis=1)
    invariant = halves.reshape(-1, SIFT_DESCRIPTOR_LENGTH)
    return np.minimum(np.rint(invariant * 400), 255).astype(np.uint8)
