"""Infinite iterators of training batches, before augmentation."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from bubblenet.config.sections.training import Train
from bubblenet.data.dataset import Subset
from bubblenet.train.class_balance import oversample_indices
from bubblenet.train.device_cache import ImageArray, gather_batch, upload_array


def generate_batches(
    images: ImageArray,
    train: Subset,
    generated_images_path: Path | None,
    settings: Train,
    batch_size: int,
    rng: np.random.Generator,
    device: torch.device,
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield batches of images and labels indefinitely, balanced according to `train.balance`.

    `generated_images_path` holds the GAN's (classes, count, size, size, channels) array.
    """
    generated = None
    if settings.balance == "gan":
        if generated_images_path is None:
            raise ValueError("train.balance=gan requires generated_images_path, got None")
        generated = np.load(generated_images_path, mmap_mode="r")
    shuffle_indices = partial(rng.permutation, len(train))
    if settings.balance in ("oversample", "gan"):
        shuffle_indices = partial(oversample_indices, train.labels, rng)

    for indices in generate_batch_indices(shuffle_indices, batch_size):
        labels = train.labels[indices]
        # Every class gets the same fraction of generated images. If only the minority classes
        # had them, the network could predict the class from their blur.
        generated_count = 0
        if generated is not None:
            generated_count = rng.binomial(batch_size, settings.generated_share)
        real_count = batch_size - generated_count
        inputs = gather_batch(images, train.rows[indices[:real_count]], device)
        if generated is not None and generated_count:
            images_per_class = generated.shape[1]
            offsets = rng.integers(images_per_class, size=generated_count)
            rows = labels[real_count:] * images_per_class + offsets
            synthetic = gather_batch(generated.reshape(-1, *generated.shape[2:]), rows, device)
            inputs = torch.cat([inputs, resize_images(synthetic, images.shape[1])])
        yield inputs, upload_array(labels, device)


def generate_batch_indices(
    shuffle_indices: Callable[[], NDArray[np.int64]], batch_size: int
) -> Iterator[NDArray[np.int64]]:
    """Yield batches from concatenated epochs, so that BatchNorm never gets a partial batch."""
    pending_indices = np.empty(0, dtype=np.int64)
    while True:
        while len(pending_indices) < batch_size:
            pending_indices = np.concatenate([pending_indices, shuffle_indices()])
        yield pending_indices[:batch_size]
        pending_indices = pending_indices[batch_size:]


def resize_images(images: Tensor, size: int) -> Tensor:
    """Resize a batch to `size` x `size` with antialiased bilinear interpolation."""
    return functional.interpolate(images, (size, size), mode="bilinear", antialias=True)
