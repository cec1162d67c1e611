"""Sample and augment training patches. Rotation, zoom and flips share one resampling."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.spatial.transform import Rotation
from torch import Tensor
from torch.nn import functional

from bubblenet.config.schema import Config
from bubblenet.config.sections.training import Augment
from bubblenet.data.volumes.case import MODALITIES, REGIONS
from bubblenet.tasks.segmentation.settings import Volume
from bubblenet.tasks.segmentation.volume_cache import VolumeDataset
from bubblenet.train.batches import generate_batch_indices
from bubblenet.train.device_cache import upload_array

# The maximum offset of the sampled tumour voxel from the patch centre, relative to the patch side.
MAX_JITTER_FRACTION = 0.3


def generate_patch_batches(
    data: VolumeDataset,
    config: Config,
    size: int,
    batch_size: int,
    rng: np.random.Generator,
    device: torch.device,
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield batches of modalities and targets. A target is a voxel's fraction in each region."""
    side = config.get_section(Volume).patch

    def sample_patch(key: str) -> Tensor:
        volume = data.cache.load_volume(key, size)
        tumour_points = data.cache.load_tumour_points(key)
        shape = np.array(volume.shape[:3])
        if len(tumour_points) and rng.random() < config.get_section(Volume).tumour_share:
            centre = rng.choice(tumour_points) * shape
            centre += rng.uniform(-MAX_JITTER_FRACTION, MAX_JITTER_FRACTION, 3) * side
        else:
            centre = rng.random(3) * shape
        # Keep most of the patch inside the volume.
        margin = np.minimum(side, shape) / 2 * (1 - MAX_JITTER_FRACTION)
        transform = _sample_transform(config.augment, rng)
        patch = extract_patch(volume, centre.clip(margin, shape - margin), transform, side, device)
        return _augment_intensities(patch, config.augment, rng)

    for indices in generate_batch_indices(partial(rng.permutation, len(data.train)), batch_size):
        patches = torch.stack([sample_patch(data.train[index]) for index in indices])
        yield patches[:, : len(MODALITIES)], patches[:, len(MODALITIES) :]


def extract_patch(
    volume: NDArray[np.float16],
    centre: NDArray,
    transform: NDArray,
    side: int,
    device: torch.device,
) -> Tensor:
    """Resample a cube of `side` voxels around `centre`, whose axes are the columns of `transform`.

    Only the cube's bounding box is read from `volume`. The channels of the result are the
    modalities, followed by the regions.
    """
    half_extents = np.abs(transform).sum(1) * side / 2 + 1
    start = np.maximum(centre - half_extents, 0).astype(int)
    stop = np.minimum(np.ceil(centre + half_extents), volume.shape[:3]).astype(int)
    block = upload_array(np.array(volume[tuple(map(slice, start, stop))]), device)
    block = block.permute(3, 0, 1, 2).float()
    region_indices = torch.arange(len(REGIONS), device=device).view(-1, 1, 1, 1)
    channels = torch.cat([block[:-1], block[-1] > region_indices])
    # torch's grid coordinates range from -1 to 1, and list the axes in reverse order.
    affine = np.c_[(transform * side)[:, ::-1], 2 * centre - start - stop] / (stop - start)[:, None]
    theta = upload_array(affine[None, ::-1].astype(np.float32), device)
    grid = functional.affine_grid(theta, [1, 1, side, side, side], align_corners=False)
    return functional.grid_sample(channels[None], grid, align_corners=False)[0]


def _sample_transform(settings: Augment, rng: np.random.Generator) -> NDArray:
    """Return a 3 x 3 matrix with a random rotation, flips and zoom."""
    axis = rng.normal(size=3)
    angle = rng.uniform(-1, 1) * settings.rotation * settings.strength
    rotation = Rotation.from_rotvec(angle * axis / np.linalg.norm(axis), degrees=True).as_matrix()
    can_flip = np.array([settings.flip, settings.flip_vertical, settings.flip_vertical])
    signs = np.where(can_flip & (rng.random(3) < 0.5), -1, 1)
    return rotation * signs * _sample_factors(settings.zoom, settings.strength, rng, 1)


def _augment_intensities(patch: Tensor, settings: Augment, rng: np.random.Generator) -> Tensor:
    """Change the contrast and brightness of each modality independently, in place.

    The modalities have unit standard deviation, so brightness is an additive offset.
    """
    modality_count = len(MODALITIES)
    factors = [
        _sample_factors(spread, settings.strength, rng, modality_count)
        for spread in (settings.contrast, settings.brightness)
    ]
    device_factors = upload_array(np.array(factors, np.float32), patch.device)
    contrast, brightness = device_factors.view(2, modality_count, 1, 1, 1)
    scans = patch[:modality_count]
    patch[:modality_count] = scans * contrast + (brightness - 1) * (scans != 0)
    return patch


def _sample_factors(
    spread: float | list[float], strength: float, rng: np.random.Generator, count: int
) -> NDArray:
    """Sample factors from a [low, high] range, or with logarithms within ±`spread`."""
    if isinstance(spread, list):
        return rng.uniform(spread[0], spread[1], count) ** strength
    return np.exp(rng.uniform(-spread, spread, count) * strength)
