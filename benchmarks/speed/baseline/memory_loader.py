"""The tuned baseline's data loader: resized images in memory, with batched augmentation."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from baseline import recipe

MEAN = torch.tensor(recipe.IMAGENET_MEAN).view(1, 3, 1, 1)
STD = torch.tensor(recipe.IMAGENET_STD).view(1, 3, 1, 1)


class MemoryLoader:
    """Yields shuffled, augmented batches if `strength` is set, and otherwise ordered ones."""

    def __init__(self, path: Path, examples: list, strength: float | None = None) -> None:
        self._images = torch.from_numpy(np.load(path))
        self._labels = torch.tensor([label for _, label in examples])
        self._strength = strength
        self._batch_size = min(recipe.BATCH_SIZE, len(examples))

    def __len__(self) -> int:
        full_batch_count, remainder = divmod(len(self._labels), self._batch_size)
        if remainder and self._strength is None:
            return full_batch_count + 1
        return full_batch_count

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        image_count = len(self._labels)
        order = torch.arange(image_count) if self._strength is None else torch.randperm(image_count)
        for indices in order.split(self._batch_size)[: len(self)]:
            images = self._images[indices] / 255
            if self._strength is not None:
                images = _augment_images(images, self._strength)
            images = (images - MEAN) / STD  # Broadcasting also expands greyscale to three channels.
            yield images.contiguous(memory_format=torch.channels_last), self._labels[indices]


def _augment_images(images: Tensor, strength: float) -> Tensor:
    """Apply the stock baseline's augmentations, with independent parameters for each image."""

    def sample_uniform(limit: float) -> Tensor:
        return torch.empty(len(images)).uniform_(-1, 1) * limit * strength

    brightness = 1 + sample_uniform(recipe.MAX_BRIGHTNESS_CHANGE)
    images = (images * brightness.view(-1, 1, 1, 1)).clamp_(0, 1)
    contrast = 1 + sample_uniform(recipe.MAX_CONTRAST_CHANGE)
    means = images.mean((1, 2, 3), keepdim=True)
    images = means.lerp(images, contrast.view(-1, 1, 1, 1)).clamp_(0, 1)

    zoom = sample_uniform(recipe.MAX_LOG_ZOOM).exp()
    rotation = torch.polar(zoom, sample_uniform(recipe.MAX_ROTATION_DEGREES).deg2rad())
    flip_sign = torch.randint(2, (len(images),)) * 2 - 1
    shift_x = 2 * sample_uniform(recipe.MAX_SHIFT)  # The grid spans [-1, 1].
    shift_y = 2 * sample_uniform(recipe.MAX_SHIFT)
    first_row = [rotation.real * flip_sign, -rotation.imag, shift_x]
    second_row = [rotation.imag * flip_sign, rotation.real, shift_y]
    matrices = torch.stack(first_row + second_row, dim=1).view(-1, 2, 3)
    grid = functional.affine_grid(matrices, list(images.shape), align_corners=False)
    return functional.grid_sample(images, grid, align_corners=False)
