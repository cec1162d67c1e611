"""The generator and the discriminator of the class-conditional GAN."""

import math
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrizations import spectral_norm

LATENT_SIZE = 64
CLASS_EMBEDDING_SIZE = LATENT_SIZE // 4
MAX_CHANNELS = 128  # At 4 x 4 px. The channel count halves each time the resolution doubles.
MIN_CHANNELS = 16


class Generator(nn.Module):
    """Maps a latent vector and a class label to an image in [0, 1]."""

    def __init__(self, class_count: int, size: int, channel_count: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(class_count, CLASS_EMBEDDING_SIZE)
        self.body = nn.Sequential(
            nn.Linear(LATENT_SIZE + CLASS_EMBEDDING_SIZE, MAX_CHANNELS * 4 * 4),
            nn.Unflatten(1, (MAX_CHANNELS, 4, 4)),
        )
        for in_channels, out_channels in pairwise([*_compute_channel_counts(size), channel_count]):
            upsampling = nn.ConvTranspose2d(in_channels, out_channels, 4, stride=2, padding=1)
            self.body.extend([nn.BatchNorm2d(in_channels), nn.ReLU(), upsampling])

    def forward(self, latents: Tensor, labels: Tensor) -> Tensor:
        return self.body(torch.cat([latents, self.embedding(labels)], dim=1)).sigmoid()


class Discriminator(nn.Module):
    """Scores an image as a real sample of its class, from features that all classes share."""

    def __init__(self, class_count: int, size: int, channel_count: int) -> None:
        super().__init__()
        self.body = nn.Sequential()
        channel_counts = [channel_count, *reversed(_compute_channel_counts(size))]
        for in_channels, out_channels in pairwise(channel_counts):
            downsampling = nn.Conv2d(in_channels, out_channels, 4, stride=2, padding=1)
            self.body.extend([spectral_norm(downsampling), nn.LeakyReLU(0.2)])
        # One unconditional score, followed by one score per class.
        self.head = spectral_norm(nn.Linear(MAX_CHANNELS * 4 * 4, 1 + class_count))

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        scores = self.head(self.body(2 * images - 1).flatten(1))
        return scores[:, 0] + scores.gather(1, 1 + labels[:, None])[:, 0]


def _compute_channel_counts(size: int) -> list[int]:
    """Return the channel count at each resolution from 4 px to `size` / 2."""
    return [max(MAX_CHANNELS >> level, MIN_CHANNELS) for level in range(int(math.log2(size)) - 2)]
