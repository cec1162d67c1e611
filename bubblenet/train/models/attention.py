"""The two attention blocks that the DCWOA paper inserts between the backbone and the head."""

import torch
from torch import Tensor, nn


class SqueezeExcite(nn.Module):
    """Channel attention by squeeze-and-excitation (Hu et al., 2018)."""

    def __init__(self, channel_count: int, reduction: int = 16) -> None:
        super().__init__()
        hidden_size = max(channel_count // reduction, 4)
        self.gate = nn.Sequential(
            nn.Linear(channel_count, hidden_size),
            nn.ReLU(),
            nn.Linear(hidden_size, channel_count),
            nn.Sigmoid(),
        )

    def forward(self, features: Tensor) -> Tensor:
        return features * self.gate(features.mean((2, 3)))[:, :, None, None]


class SpatialAttention(nn.Module):
    """The spatial attention of CBAM (Woo et al., 2018), from the channel mean and maximum."""

    def __init__(self) -> None:
        super().__init__()
        self.gate = nn.Sequential(nn.Conv2d(2, 1, kernel_size=7, padding=3), nn.Sigmoid())

    def forward(self, features: Tensor) -> Tensor:
        channel_statistics = torch.stack([features.mean(1), features.amax(1)], dim=1)
        return features * self.gate(channel_statistics)
