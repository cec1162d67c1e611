"""Reader for JPEG, PNG, BMP, WebP and other single-image formats.

It uses Pillow and imagecodecs, because OpenCV's decoders write to stderr.
"""

import io
from pathlib import Path

import imagecodecs
import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

from bubblenet.data.imaging.decode_settings import Decoding
from bubblenet.data.imaging.images import (
    PIXEL_LIMIT_MESSAGE,
    ImageHeader,
    Scan,
    UnreadableImageError,
    check_image_size,
    read_file_bytes,
    split_into_scans,
)

# An allow list, because Pillow starts an external program for some other formats.
PILLOW_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "WEBP", "JPEG2000", "AVIF")
DISPLAY_NAMES = {"MPO": "JPEG", "WEBP": "WebP"}
# By EXIF orientation: whether to flip horizontally, then the number of 90° anticlockwise rotations.
EXIF_TRANSFORMS = {2: (1, 0), 3: (0, 2), 4: (1, 2), 5: (1, 1), 6: (0, 3), 7: (1, 3), 8: (0, 1)}


def read_header(path: Path, decoding: Decoding) -> ImageHeader:
    """Return the default header: these formats have one slice and no patient fields."""
    return ImageHeader()


def read_scans(path: Path, decoding: Decoding) -> list[Scan]:
    """Decode the image and apply its EXIF orientation."""
    content = read_file_bytes(path)
    try:
        image = Image.open(io.BytesIO(content), formats=PILLOW_FORMATS)
    except Image.DecompressionBombError:
        raise UnreadableImageError(PIXEL_LIMIT_MESSAGE) from None
    check_image_size(image.height, image.width)
    format_name = DISPLAY_NAMES.get(str(image.format), str(image.format))
    try:
        pixels = _decode_pixels(image, content)
    except (OSError, SyntaxError, RuntimeError):
        raise UnreadableImageError(f"a corrupt or truncated {format_name} image") from None
    pixels = apply_exif_orientation(pixels, image.getexif().get(ExifTags.Base.Orientation, 1))
    return split_into_scans(pixels[None], format_name, decoding)


def apply_exif_orientation(pixels: NDArray, orientation: int) -> NDArray:
    """Return an upright view of `pixels`. An invalid `orientation` is ignored."""
    is_flipped, rotation_count = EXIF_TRANSFORMS.get(orientation, (0, 0))
    return np.rot90(pixels[:, ::-1] if is_flipped else pixels, rotation_count)


def _decode_pixels(image: Image.Image, content: bytes) -> NDArray:
    # imagecodecs is faster, but it pads a truncated file, so the end-of-image marker is required.
    if image.format == "JPEG" and image.mode == "RGB" and content.endswith(b"\xff\xd9"):
        return imagecodecs.jpeg8_decode(content)
    if image.format == "PNG":
        Image.open(io.BytesIO(content), formats=["PNG"]).verify()  # Decoding skips the checksums.
        bit_depth = content[24]
        if bit_depth == 16 and image.mode != "I;16":  # Pillow would keep only the high byte.
            pixels = imagecodecs.png_decode(content)
            return pixels[..., :3] if pixels.shape[-1] > 2 else pixels[..., 0]
    if image.mode not in ("L", "RGB", "I;16", "I", "F"):
        image = image.convert("RGB")
    return np.asarray(image)
