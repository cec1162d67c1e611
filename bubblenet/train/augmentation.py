"""Batched data augmentation: one affine resample on the device, with parameters for each image."""

import torch
from torch import Tensor
from torch.nn import functional

from bubblenet.config.sections.training import Augment

PADDING_MODES = {"black": "zeros", "nearest": "border", "reflect": "reflection"}


def augment_batch(
    images: Tensor, settings: Augment, crop_size: int | None = None, shard: slice = slice(None)
) -> Tensor:
    """Apply a random affine transform, crop, contrast and brightness to each image.

    Args:
        images: A (batch, channels, size, size) tensor in [0, 1].
        settings: Each scalar is the maximum magnitude, in either direction, at strength 1.
        crop_size: The side of the output, a crop at a random position that keeps the scale.
        shard: The images to return. They get the same random parameters as in the full batch.
    """
    full_batch_size = len(images)
    images = images[shard]
    image_count, _, _, image_size = images.shape
    crop_size = crop_size or image_size
    crop_fraction = crop_size / image_size

    def sample_uniform() -> Tensor:
        return torch.rand(full_batch_size, device=images.device)[shard]

    def sample_symmetric(max_magnitude: float) -> Tensor:
        return (2 * sample_uniform() - 1) * max_magnitude * settings.strength

    def sample_factor(spread: float | list[float]) -> Tensor:
        if not isinstance(spread, list):
            return sample_symmetric(spread).exp()
        low, high = spread
        return (low + (high - low) * sample_uniform()) ** settings.strength

    def sample_sign(may_flip: bool) -> Tensor | float:
        return torch.where(sample_uniform() < 0.5, -1.0, 1.0) if may_flip else 1.0

    def sample_offset(max_shift: float) -> Tensor:
        # Grid coordinates span [-1, 1], so a shift given as a fraction of the side is doubled.
        return 2 * sample_symmetric(max_shift) + (2 * sample_uniform() - 1) * (1 - crop_fraction)

    angle = torch.deg2rad(sample_symmetric(settings.rotation))
    shear = torch.deg2rad(sample_symmetric(settings.shear)).tan()
    scale = sample_factor(settings.zoom) * crop_fraction
    x_sign = sample_sign(settings.flip)
    y_sign = sample_sign(settings.flip_vertical)
    cos = angle.cos() * scale
    sin = angle.sin() * scale
    shifts = settings.shift if isinstance(settings.shift, list) else [settings.shift] * 2
    x_row = [cos * x_sign, (cos * shear - sin) * y_sign, sample_offset(shifts[0])]
    y_row = [sin * x_sign, (sin * shear + cos) * y_sign, sample_offset(shifts[1])]
    transform = torch.stack(x_row + y_row, dim=1).view(image_count, 2, 3)
    grid = _build_grid(transform, crop_size)

    mean = images.mean((1, 2, 3), keepdim=True)
    contrast = sample_factor(settings.contrast).view(-1, 1, 1, 1)
    brightness = sample_factor(settings.brightness).view(-1, 1, 1, 1)
    images = (images - mean).mul_(contrast).add_(mean).mul_(brightness).clamp_(0, 1)
    images = functional.grid_sample(
        images, grid, settings.interpolation, PADDING_MODES[settings.fill], align_corners=False
    )
    if settings.interpolation == "bicubic":  # Bicubic interpolation overshoots at edges.
        return images.clamp(0, 1)
    return images


def _build_grid(transform: Tensor, size: int) -> Tensor:
    """Compute `affine_grid` for a square output. On a CPU, an outer sum is faster."""
    if not transform.is_cpu:
        return functional.affine_grid(transform, [len(transform), 1, size, size], False)
    centres = (2 * torch.arange(size) + 1) / size - 1
    per_column, per_row, offset = transform[..., None, None].unbind(2)
    return (per_column * centres + (per_row * centres[:, None] + offset)).permute(0, 2, 3, 1)
