"""Transfer cached images to the device without blocking the host."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bubblenet.data.dataset import TrainValData
from bubblenet.data.imaging.images import Pixels

ImageArray = Pixels | Tensor  # (rows, size, size, channels), memory-mapped or on the device.

# The limit for one array, relative to free GPU memory. Networks and other workers need the rest.
MAX_GPU_MEMORY_FRACTION = 0.15
UPLOAD_CHUNK_BYTES = 2**25

# Keyed by image cache, image size and device.
_device_images: dict[tuple[object, int, torch.device], Tensor] = {}


def load_to_device(data: TrainValData, size: int, device: torch.device) -> ImageArray:
    """Return the images at `size`: in GPU memory if they fit, and otherwise memory-mapped.

    Images in GPU memory stay there for the later stages of this process.
    """
    images = data.cache.load_images(size)
    key = (data.cache, size, device)
    if device.type == "cuda" and key not in _device_images:
        if any(cache != data.cache for cache, _, _ in _device_images):
            _device_images.clear()
        free_bytes, _ = torch.cuda.mem_get_info(device)
        if images.nbytes <= MAX_GPU_MEMORY_FRACTION * free_bytes:
            _device_images[key] = copy_to_device(images, device)
    return _device_images.get(key, images)


def copy_to_device(images: Pixels, device: torch.device) -> Tensor:
    """Copy memory-mapped images in chunks, so that host memory never holds all of them."""
    device_images = torch.empty(images.shape, dtype=torch.uint8, device=device)
    chunk_size = max(UPLOAD_CHUNK_BYTES // images[0].nbytes, 1)
    for start in range(0, len(images), chunk_size):
        chunk = slice(start, start + chunk_size)
        device_images[chunk] = torch.from_numpy(np.array(images[chunk]))
    return device_images


def gather_batch(images: ImageArray, rows: NDArray[np.int64], device: torch.device) -> Tensor:
    """Return `images[rows]` on `device`, as a (batch, channels, size, size) tensor in [0, 1]."""
    if isinstance(images, Tensor):
        pixels = images[upload_array(rows, device)]
    else:
        pixels = upload_array(images[rows], device)
    return pixels.permute(0, 3, 1, 2) / 255


def upload_array(array: NDArray, device: torch.device) -> Tensor:
    """Copy `array` to `device` asynchronously."""
    tensor = torch.from_numpy(array)
    if device.type == "cuda":
        tensor = tensor.pin_memory()  # A copy from pageable memory would block the host.
    return tensor.to(device, non_blocking=True)
