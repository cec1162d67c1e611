"""Decode the TIFF pages that OpenCV rejects or misreads, through tifffile."""

import math

import numpy as np
from numpy.typing import NDArray
from tifffile import COMPRESSION, PHOTOMETRIC, TiffPage

from bubblenet.data.formats.bitmap import apply_exif_orientation
from bubblenet.data.imaging.contrast import scale_linearly
from bubblenet.data.imaging.images import UnreadableImageError, check_image_size

CORRUPT_TIFF_MESSAGE = "a corrupt or truncated TIFF image"
SUPPORTED_PHOTOMETRICS = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.RGB)
OPENCV_COMPRESSIONS = (
    COMPRESSION.NONE,
    COMPRESSION.LZW,
    COMPRESSION.PACKBITS,
    COMPRESSION.ADOBE_DEFLATE,
    COMPRESSION.DEFLATE,
    COMPRESSION.JPEG,
    COMPRESSION.OJPEG,
)


def is_misread_by_opencv(page: TiffPage) -> bool:
    """Return whether OpenCV would decode `page` incorrectly without raising an error."""
    if page.photometric not in SUPPORTED_PHOTOMETRICS or page.bitspersample == 1:
        return False
    if page.compression not in OPENCV_COMPRESSIONS or page.bitspersample < 8:
        return True
    is_plain_grey = page.photometric == PHOTOMETRIC.MINISBLACK and page.axes == "YX"
    is_plain_colour = page.photometric == PHOTOMETRIC.RGB and page.axes == "YXS"
    return page.bitspersample > 8 and not (is_plain_grey or is_plain_colour)


def decode_page(page: TiffPage, file_size: int) -> NDArray:
    """Return upright greyscale or RGB samples, in which a higher value is brighter."""
    # tifffile would fill missing segments with zeros.
    segments = zip(page.dataoffsets, page.databytecounts, strict=True)
    is_complete = len(page.dataoffsets) == math.prod(page.chunked) and all(
        offset > 0 and size > 0 and offset + size <= file_size for offset, size in segments
    )
    is_supported = page.photometric in SUPPORTED_PHOTOMETRICS and page.axes in ("YX", "YXS", "SYX")
    if not (is_complete and is_supported):
        raise UnreadableImageError(CORRUPT_TIFF_MESSAGE)
    if page.is_tiled:
        check_image_size(page.tilelength, page.tilewidth, page.tiledepth, page.samplesperpixel)
    pixels = page.asarray(maxworkers=1)
    if page.axes != "YX":
        pixels = np.moveaxis(pixels, page.axes.index("S"), -1)
        is_colour = page.photometric == PHOTOMETRIC.RGB and pixels.shape[-1] >= 3
        pixels = pixels[..., :3] if is_colour else pixels[..., 0]
    if page.bitspersample < 8:
        pixels = scale_linearly(pixels, 0, 2**page.bitspersample - 1)
    if page.photometric == PHOTOMETRIC.MINISWHITE:
        pixels = -pixels if pixels.dtype.kind == "f" else ~pixels
    return apply_exif_orientation(pixels, page.tags.valueof("Orientation", 1))
