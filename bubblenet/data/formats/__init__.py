"""Image readers, selected by file content. To add a format, write a module and extend `READERS`.

A reader module defines `read_header(path, decoding) -> ImageHeader` and
`read_scans(path, decoding) -> list[Scan]`, which returns one scan per slice. It is imported on
first use, because the format libraries are slow to load.
"""

import importlib
import re
from dataclasses import replace
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from bubblenet.data.formats.diagnostics import suppress_decoder_messages
from bubblenet.data.imaging.decode_settings import DEFAULT_DECODING, Decoding
from bubblenet.data.imaging.images import ImageHeader, Scan, UnreadableImageError, read_file_bytes

SUPPORTED_FORMATS = "JPEG, PNG, TIFF, BMP, WebP, DICOM, NIfTI or Figshare .mat"
SIGNATURE_BYTES = 348  # NIfTI-1 has its magic number at the end of a 348-byte header.


class Reader(NamedTuple):
    """The registration of a reader module."""

    module: str
    format_name: str
    suffixes: str  # Separated by spaces.
    signature: bytes  # A regular expression for the first `SIGNATURE_BYTES` bytes of a file.


# DICOM comes first because its preamble may hold a TIFF signature. Legacy files have no preamble.
READERS = (
    Reader("dicom", "DICOM", ".dcm .dicom .ima", rb".{128}DICM|[\x02\x08]\0[\0-\x18]\0...\0"),
    Reader("nifti", "NIfTI", ".nii .nii.gz", rb"\x1f\x8b|.{344}n\+1\0|.{4}n\+2\0"),
    Reader("figshare", "MATLAB", ".mat", rb"MATLAB"),
    Reader("tiff", "TIFF", ".tif .tiff", rb"II[*+]\0|MM\0[*+]"),
    Reader("bitmap", SUPPORTED_FORMATS, ".jpg .jpeg .jfif .png .bmp .webp", rb""),
)
# These files are read too, so that an unsupported image is reported and not silently skipped.
OTHER_IMAGE_SUFFIXES = ".gif .pgm .ppm .jp2 .avif .heic .nrrd .mha .mgz .img"
IMAGE_SUFFIXES = (
    *(suffix for reader in READERS for suffix in reader.suffixes.split()),
    *OTHER_IMAGE_SUFFIXES.split(),
)
_SIGNATURE_PATTERNS = {reader: re.compile(reader.signature, re.DOTALL) for reader in READERS}


def is_image(path: Path) -> bool:
    """Return whether `path` has an image suffix or DICOM content.

    DICOM files are often named by a number or a UID, without a suffix.
    """
    if path.name.lower().endswith(IMAGE_SUFFIXES):
        return True
    try:
        return _detect_reader(path).module == "dicom"
    except UnreadableImageError:
        return False


def read_header(path: Path, decoding: Decoding = DEFAULT_DECODING) -> ImageHeader:
    """Read a file's metadata without decoding its pixels, or raise UnreadableImageError."""
    return _call_reader("read_header", path, decoding)


def read_scans(path: Path, decoding: Decoding = DEFAULT_DECODING) -> list[Scan]:
    """Decode a file into one scan per slice, or raise UnreadableImageError."""
    return [replace(scan, decoding=decoding) for scan in _call_reader("read_scans", path, decoding)]


def _detect_reader(path: Path) -> Reader:
    prefix = read_file_bytes(path, SIGNATURE_BYTES)
    if not prefix:
        raise UnreadableImageError("corrupt: the file is empty")
    return next(reader for reader, pattern in _SIGNATURE_PATTERNS.items() if pattern.match(prefix))


@cache
def _import_reader(module: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{module}")


def _call_reader(function_name: str, path: Path, decoding: Decoding) -> Any:
    reader = _detect_reader(path)
    function = getattr(_import_reader(reader.module), function_name)
    try:
        with np.errstate(all="ignore"), suppress_decoder_messages():
            return function(path, decoding)
    except UnreadableImageError:
        raise
    except Exception:
        # Libraries raise arbitrary exceptions for a corrupt file, and their messages may quote a
        # patient's name.
        raise UnreadableImageError(f"corrupt, or not a {reader.format_name} image") from None
