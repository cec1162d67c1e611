"""Reader for Jun Cheng's brain tumour slices on Figshare.

Each file holds a MATLAB struct `cjdata` with the fields image, label, PID and tumorMask.
"""

import re
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from bubblenet.data.formats.matlab import read_struct
from bubblenet.data.imaging.decode_settings import Decoding
from bubblenet.data.imaging.images import ImageHeader, NotAnImageError, Scan, UnreadableImageError
from bubblenet.data.imaging.intensities import convert_to_uint8

CLASS_NAMES = {1: "meningioma", 2: "glioma", 3: "pituitary"}


def read_header(path: Path, decoding: Decoding) -> ImageHeader:
    """Read the class name and the published patient ID."""
    fields = _read_fields(path, "label", "PID")
    label = CLASS_NAMES.get(fields["label"].item(), "") if "label" in fields else ""
    codes = fields.get("PID", np.empty(0)).ravel()
    stored_id = f"{codes[0]:.0f}" if len(codes) == 1 else "".join(map(chr, codes))
    # MR040240 and MR040240B are most likely two scans of one patient.
    patient_id = re.sub(r"(?<=\d)[A-Za-z]$", "", stored_id.strip(" \0"))
    return ImageHeader(label=label, public_id=patient_id if patient_id.isprintable() else "")


def read_scans(path: Path, decoding: Decoding) -> list[Scan]:
    """Decode the slice and its tumour mask."""
    fields = _read_fields(path, "image", "tumorMask")
    image = fields["image"]
    mask = fields.get("tumorMask")
    if mask is not None and mask.shape != image.shape:
        raise UnreadableImageError(
            f"corrupt: tumorMask has shape {mask.shape}, but image has shape {image.shape}"
        )
    if image.dtype != np.uint8:
        image = convert_to_uint8(image[None], decoding, is_ct=False)[0]
    mask = None if mask is None else mask != 0
    return [Scan(np.ascontiguousarray(image), "MATLAB", mask, has_window_channels=image.ndim == 3)]


def _read_fields(path: Path, *field_names: str) -> dict[str, NDArray]:
    fields = read_struct(path, "cjdata", field_names)
    if fields is None:
        raise NotAnImageError("a MATLAB file without Figshare's cjdata struct")
    return fields
