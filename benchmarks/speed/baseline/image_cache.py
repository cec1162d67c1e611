"""Decode and resize the images once, for the tuned baseline."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

from baseline.recipe import IMAGE_SIZE


def save_resized_images(image_paths: list[str], output_path: Path) -> None:
    """Save a uint8 array of (image, channel, row, column). Greyscale sets keep one channel."""
    with ThreadPoolExecutor() as pool:
        images = list(pool.map(_load_resized_image, image_paths))
    shape = (max(len(image) for image in images), IMAGE_SIZE, IMAGE_SIZE)
    np.save(output_path, np.stack([np.broadcast_to(image, shape) for image in images]))


def _load_resized_image(path: str) -> np.ndarray:
    """Return the same pixels as torchvision's Resize, with channels first."""
    with Image.open(path) as image:
        converted = image if image.mode == "L" else image.convert("RGB")
        resized = converted.resize((IMAGE_SIZE, IMAGE_SIZE), Image.Resampling.BILINEAR)
    return np.atleast_3d(np.asarray(resized)).transpose(2, 0, 1)
