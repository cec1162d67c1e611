"""TIFF reader. Pages of equal size are slices, and a resolution pyramid is one image."""

import io
import itertools
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray
from tifffile import TiffFile, TiffPage

from bubblenet.data.formats.tiff_samples import (
    CORRUPT_TIFF_MESSAGE,
    decode_page,
    is_misread_by_opencv,
)
from bubblenet.data.imaging.decode_settings import Decoding
from bubblenet.data.imaging.images import (
    MAX_PIXELS,
    MAX_SLICES,
    ImageHeader,
    Scan,
    UnreadableImageError,
    check_image_size,
    read_file_bytes,
    split_into_scans,
)

MIXED_SIZES_MESSAGE = "several pages of different sizes; save each page as a separate file"
MIN_LEVEL_CORRELATION = 0.5


def read_header(path: Path, decoding: Decoding) -> ImageHeader:
    """Read the slice count."""
    return ImageHeader(len(_select_pages(path, decoding)[0]))


def read_scans(path: Path, decoding: Decoding) -> list[Scan]:
    """Decode the pages to 8-bit slices on one intensity scale."""
    indices, unconfirmed_levels = _select_pages(path, decoding)
    content = read_file_bytes(path)
    stack = _decode_pages(content, indices, decoding)
    for index in unconfirmed_levels:
        if not _is_reduced_copy(_decode_pages(content, [index], decoding)[0], stack[0]):
            raise UnreadableImageError(MIXED_SIZES_MESSAGE)
    return split_into_scans(stack, "TIFF", decoding)


def _select_pages(path: Path, decoding: Decoding) -> tuple[list[int], list[int]]:
    """Return the indices of the slices, and of pages that only their size marks as levels."""
    # Pillow cannot open colour TIFFs with over 8 bits per sample, even to read their size.
    with TiffFile(path) as file:
        pages = [page.aspage() for page in itertools.islice(file.pages, MAX_SLICES + 1)]
    indices = list(range(len(pages)))
    unconfirmed_levels: list[int] = []
    if decoding.version > 1 and len(pages) <= MAX_SLICES:
        indices, unconfirmed_levels = _select_level(pages)
    first_page = pages[indices[0]]
    bytes_per_pixel = first_page.samplesperpixel * max(first_page.bitspersample // 8, 1)
    check_image_size(first_page.imagelength, first_page.imagewidth, len(indices), bytes_per_pixel)
    if len({(pages[index].shape, pages[index].dtype) for index in indices}) > 1:
        raise UnreadableImageError(MIXED_SIZES_MESSAGE)
    return indices, unconfirmed_levels


def _select_level(pages: list[TiffPage]) -> tuple[list[int], list[int]]:
    """Exclude thumbnails, masks and lower resolutions. See `_select_pages` for the result."""
    indices = [index for index, page in enumerate(pages) if not (page.is_reduced or page.is_mask)]
    indices = indices or list(range(len(pages)))
    base = max((pages[index] for index in indices), key=_count_pixels)
    slices = [index for index in indices if _count_pixels(pages[index]) == _count_pixels(base)]
    if len(slices) > 1:
        return indices, []
    levels = [index for index, page in enumerate(pages) if _is_level(page, base)]
    # In a tiled slide, the pages without tiles are the thumbnail, label and overview.
    unflagged = [index for index in indices if index not in slices]
    if base.is_tiled:
        unflagged = [index for index in unflagged if pages[index].is_tiled]
    if not set(unflagged) <= set(levels):
        return indices, []
    if _count_pixels(base) > MAX_PIXELS:
        readable = [index for index in levels if _count_pixels(pages[index]) <= MAX_PIXELS]
        if readable:
            return [max(readable, key=lambda index: _count_pixels(pages[index]))], []
    return slices, [] if base.is_tiled else unflagged


def _count_pixels(page: TiffPage) -> int:
    return page.imagelength * page.imagewidth


def _is_level(page: TiffPage, base: TiffPage) -> bool:
    """Return whether `page` is smaller than `base` and has its aspect ratio, within rounding."""
    if page.is_mask or not 0 < _count_pixels(page) < _count_pixels(base):
        return False
    difference = page.imagelength * base.imagewidth - page.imagewidth * base.imagelength
    return abs(difference) <= base.imagewidth + base.imagelength


def _decode_pages(content: bytes, indices: list[int], decoding: Decoding) -> NDArray:
    """Return the pages at `indices` as greyscale or RGB slices."""
    with TiffFile(io.BytesIO(content)) as file:
        if decoding.version == 1 or not is_misread_by_opencv(file.pages[indices[0]].aspage()):
            pages = _decode_with_opencv(content, indices)
            if len(pages) == len(indices):
                stack = np.stack(pages)
                return stack if stack.ndim == 3 else stack[..., 2::-1]
        if decoding.version == 1:
            raise UnreadableImageError(CORRUPT_TIFF_MESSAGE)
        # OpenCV also fails on small uncompressed tiles.
        return np.stack(
            [decode_page(file.pages[index].aspage(), len(content)) for index in indices]
        )


def _decode_with_opencv(content: bytes, indices: list[int]) -> list[NDArray]:
    is_contiguous = indices[-1] - indices[0] == len(indices) - 1
    if is_contiguous:
        page_ranges = [(indices[0], indices[-1] + 1)]
    else:
        page_ranges = [(index, index + 1) for index in indices]
    buffer = np.frombuffer(content, np.uint8)
    flags = cv2.IMREAD_ANYDEPTH | cv2.IMREAD_ANYCOLOR
    pages: list[NDArray] = []
    for page_range in page_ranges:
        pages.extend(cv2.imdecodemulti(buffer, flags, range=page_range)[1])
    return pages


def _is_reduced_copy(level: NDArray, base: NDArray) -> bool:
    """Return whether `level` correlates with `base` after averaging or decimation."""
    level, base = (np.atleast_3d(image).mean(2, dtype=np.float32) for image in (level, base))
    for interpolation in (cv2.INTER_AREA, cv2.INTER_NEAREST):
        resized = cv2.resize(base, level.shape[::-1], interpolation=interpolation)
        if np.corrcoef(level.ravel(), resized.ravel())[0, 1] > MIN_LEVEL_CORRELATION:
            return True
    return False
