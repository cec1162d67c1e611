"""Preprocess a decoded image: crop it, adjust its contrast and sharpness, and resize it.

Bundles depend on these exact pixels. Any change here or in decoding needs a new
`preprocess.version`.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import cv2
import numpy as np

from bubblenet.config.sections.preprocess import Preprocess
from bubblenet.data.imaging.decode_settings import DEFAULT_DECODING
from bubblenet.data.imaging.detached_findings import include_detached_findings
from bubblenet.data.imaging.images import Pixels

Region = tuple[slice, slice]

FULL_IMAGE = (slice(None), slice(None))
OUTLINE_THRESHOLD = 20
EXTREME_POINTS_THRESHOLD = 45
MIN_CONTOUR_FRACTION = 0.1  # Of the largest contour's area.
MIN_CROP_FRACTION = 0.1  # Of the image's area. A smaller box is a bright spot, not the anatomy.
SHARPEN_KERNEL = np.array([[0, -1, 0], [-1, 5, -1], [0, -1, 0]], np.float32)


def preprocess_image(image: Pixels, settings: Preprocess, sizes: Sequence[int]) -> list[Pixels]:
    """Return the preprocessed image at each size, as (size, size, 1) or (size, size, 3)."""
    for _, output in iterate_steps(image, settings):
        image = output
    return [_resize_image(image, size) for size in sizes]


def iterate_steps(image: Pixels, settings: Preprocess) -> Iterator[tuple[str, Pixels]]:
    """Yield each enabled step's name and output. Only the crop, the first step, changes shape."""
    outline_crop = partial(crop_to_outline, version=settings.version)
    # The names are stored in audit.json.
    steps: list[tuple[bool, str, Callable[[Pixels], Any]]] = [
        (settings.crop is True, "crop to outline", outline_crop),
        (settings.crop == "extreme_points", "crop to extreme points", crop_to_extreme_points),
        (settings.sharpen, "sharpening", _sharpen_image),
        (settings.complement, "complement", np.invert),
        (settings.equalise, "histogram equalisation", _equalize_histogram),
        (settings.clahe, "CLAHE", _apply_clahe),
        (settings.bilateral, "bilateral filter", _apply_bilateral_filter),
    ]
    for is_enabled, name, transform in steps:
        if is_enabled:
            image = transform(image)
            yield name, image


def compute_crop_region(image: Pixels, settings: Preprocess) -> Region:
    """Return the rows and columns that `settings.crop` keeps."""
    if not settings.crop:
        return FULL_IMAGE
    if settings.crop is True:
        return _compute_outline_region(image, settings.version)
    return _compute_extreme_points_region(image)


def crop_to_outline(image: Pixels, version: int = DEFAULT_DECODING.version) -> Pixels:
    """Crop to the bounding box of the large contours and, from version 2, detached findings."""
    return image[_compute_outline_region(image, version)]


def crop_to_extreme_points(image: Pixels) -> Pixels:
    """Crop to the bounding box of the largest contour, as in the papers of docs/papers.md."""
    return image[_compute_extreme_points_region(image)]


def _compute_outline_region(image: Pixels, version: int) -> Region:
    channel_maximum = image if image.ndim == 2 else np.maximum.reduce(cv2.split(image))
    contours = _find_contours(channel_maximum, OUTLINE_THRESHOLD)
    if not contours:
        return FULL_IMAGE
    # Keep every large contour, because the anatomy may have several connected components.
    areas = [cv2.contourArea(contour) for contour in contours]
    min_area = MIN_CONTOUR_FRACTION * max(areas)
    large_contours = [
        contour for contour, area in zip(contours, areas, strict=True) if area >= min_area
    ]
    region = _compute_bounding_region(np.concatenate(large_contours), image)
    if version == 1 or region == FULL_IMAGE:
        return region
    return include_detached_findings(region, channel_maximum, large_contours)


def _compute_extreme_points_region(image: Pixels) -> Region:
    grey: Any = image if image.ndim == 2 else cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)
    contours = _find_contours(grey, EXTREME_POINTS_THRESHOLD)
    if not contours:
        return FULL_IMAGE
    return _compute_bounding_region(max(contours, key=cv2.contourArea), image)


def _find_contours(grey: Pixels, threshold: int) -> Sequence[Any]:
    blurred = cv2.GaussianBlur(grey, (5, 5), 0)
    _, foreground = cv2.threshold(blurred, threshold, 255, cv2.THRESH_BINARY)
    # Morphological opening removes noise and burnt-in text, which would widen the bounding box.
    foreground = cv2.morphologyEx(foreground, cv2.MORPH_OPEN, np.ones((5, 5), np.uint8))
    return cv2.findContours(foreground, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]


def _compute_bounding_region(points: Any, image: Pixels) -> Region:
    left, top, width, height = cv2.boundingRect(points)
    if width * height < MIN_CROP_FRACTION * (image.shape[0] * image.shape[1]):
        return FULL_IMAGE
    return slice(top, top + height), slice(left, left + width)


def _sharpen_image(image: Pixels) -> Any:
    return cv2.filter2D(image, -1, SHARPEN_KERNEL)


def _equalize_histogram(image: Pixels) -> Any:
    return _apply_to_luma(cv2.equalizeHist, image)


def _apply_clahe(image: Pixels) -> Any:
    return _apply_to_luma(cv2.createCLAHE(clipLimit=2.0, tileGridSize=(8, 8)).apply, image)


def _apply_bilateral_filter(image: Pixels) -> Any:
    return cv2.bilateralFilter(image, d=5, sigmaColor=30, sigmaSpace=3)


def _apply_to_luma(transform: Callable[[Any], Any], image: Pixels) -> Any:
    """Transform only the luma, because equalising each RGB channel would shift the hues."""
    if image.ndim == 2:
        return transform(image)
    luma, *chroma = cv2.split(cv2.cvtColor(image, cv2.COLOR_RGB2YCrCb))
    return cv2.cvtColor(cv2.merge([transform(luma), *chroma]), cv2.COLOR_YCrCb2RGB)


def _resize_image(image: Pixels, size: int) -> Pixels:
    is_downsampling = min(image.shape[:2]) >= size
    interpolation = cv2.INTER_AREA if is_downsampling else cv2.INTER_LINEAR
    resized = cv2.resize(image, (size, size), interpolation=interpolation)
    return np.asarray(resized, np.uint8).reshape(size, size, -1)
