"""Frozen feature extractors and a classical head, combined into one network."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from bubblenet.train.features.extractor import FeatureExtractor
from bubblenet.train.models.predictor import Predictor

if TYPE_CHECKING:
    from bubblenet.train.features.heads import FeatureHead


class FeatureModel(Predictor):
    """Applies `head` to the concatenated features of `extractors`, which are ordered best first."""

    def __init__(self, extractors: Sequence[FeatureExtractor], head: "FeatureHead") -> None:
        super().__init__()
        self.extractors = nn.ModuleList(extractors)
        self.head = head

    def forward(self, images: Tensor) -> Tensor:
        # The best extractor runs last, since Grad-CAM uses the last feature map that is computed.
        features = [extractor(images) for extractor in reversed(self.extractors)]
        return self.head(torch.cat(features[::-1], 1))
