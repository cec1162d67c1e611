"""Decode the colour JPEG frames whose colour space pydicom would convert incorrectly."""

import io
from itertools import islice

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from pydicom import Dataset, uid
from pydicom.encaps import generate_frames

from bubblenet.data.imaging.images import UnreadableImageError

LOSSY_SYNTAXES = (uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit)


def decode_mislabelled_frames(dataset: Dataset, frame_count: int) -> NDArray | None:
    """Return RGB frames, or None if pydicom decodes this data set correctly."""
    is_colour = (dataset.SamplesPerPixel, dataset.BitsAllocated) == (3, 8)
    if not is_colour or dataset.file_meta.TransferSyntaxUID not in LOSSY_SYNTAXES:
        return None
    frames: list[NDArray] = []
    streams = generate_frames(dataset.PixelData, number_of_frames=frame_count)
    for stream in islice(streams, frame_count):
        image = Image.open(io.BytesIO(stream), formats=["JPEG"])
        if not frames and not _is_mislabelled(image, dataset.PhotometricInterpretation):
            return None
        if image.size != (dataset.Columns, dataset.Rows) or image.mode != "RGB":
            raise UnreadableImageError("corrupt: the JPEG frames do not match the DICOM header")
        frames.append(np.asarray(image))
    if len(frames) != frame_count:
        raise UnreadableImageError(
            f"corrupt: the header declares {frame_count} frames, but the file has {len(frames)}"
        )
    return np.stack(frames)


def _is_mislabelled(image: Image.Image, photometric_interpretation: str) -> bool:
    # Each component has an ID, two sampling factors and the index of a quantisation table.
    components = getattr(image, "layer", [])
    if bytes(component[0] for component in components).upper() == b"RGB":
        return False
    if "adobe_transform" in image.info:
        # With this marker Pillow converts to RGB itself, and pydicom may convert a second time.
        return image.info["adobe_transform"] == 1 or "jfif" in image.info
    if "jfif" in image.info or photometric_interpretation != "RGB":
        return False
    # Only luma and chroma are sampled or quantised differently from each other.
    return len({component[1:] for component in components}) > 1
