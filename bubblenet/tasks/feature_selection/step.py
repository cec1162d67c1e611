"""The parameters of one feature selection job. This module must not import torch."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from bubblenet.search.masks import Mask
from bubblenet.search.space import Params

# Values of `FeatureStep.selection`, besides the names of optimizers.
SELECTED_FEATURES = "selected"
ALL_FEATURES = "all"
RANDOM_MASK = "random_mask"
ANOVA_FILTER = "filter"
CONTROL_SELECTIONS = (ALL_FEATURES, RANDOM_MASK, ANOVA_FILTER)


@dataclass(frozen=True)
class FeatureStep:
    """One job of a feature selection run. The field names are stored in the journal.

    Attributes:
        step: `extract` fills the feature cache, `select` searches for a mask, and `control` builds
            a baseline mask of the same size. Each of these scores its mask with the SVM. `join`
            fits a classifier to the concatenated features, and saves it.
        networks: The backbones whose features the job uses.
        selection: An optimizer's name, one of CONTROL_SELECTIONS, or SELECTED_FEATURES.
        classifier: The type of the head.
        masks: The best mask of each network, from `encode_mask`.
    """

    step: Literal["extract", "select", "control", "join"]
    networks: list[str]
    selection: str
    classifier: str = "svm"
    masks: list[str] = field(default_factory=list)

    @property
    def params(self) -> Params:
        return dict(vars(self))

    def __str__(self) -> str:
        return f"{self.classifier} on {'+'.join(self.networks)} ({self.selection})"


def encode_mask(mask: Mask) -> str:
    """Return the bits of `mask` as a hexadecimal string."""
    return np.packbits(mask).tobytes().hex()


def decode_mask(encoded_mask: str, feature_count: int) -> Mask:
    """Invert `encode_mask`."""
    packed_bits = np.frombuffer(bytes.fromhex(encoded_mask), np.uint8)
    return np.unpackbits(packed_bits, count=feature_count).view(bool)
