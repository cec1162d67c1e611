"""Balance the classes in training, and correct the resulting shift of the class prior."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bubblenet.config.sections.training import Train


def compute_class_weights(settings: Train, class_counts: Tensor) -> Tensor | None:
    """Return inverse-frequency loss weights, or None unless `train.balance` is `weights`.

    Their mean over the images is 1, so they do not change the effective learning rate.
    """
    if settings.balance != "weights":
        return None
    return class_counts.sum() / (len(class_counts) * class_counts)


def oversample_indices(labels: NDArray[np.int64], rng: np.random.Generator) -> NDArray[np.int64]:
    """Return shuffled indices into `labels`, with each class repeated to the largest one's size."""
    class_counts = np.bincount(labels)
    class_indices = [
        np.resize(rng.permutation(np.flatnonzero(labels == label)), class_counts.max())
        for label in range(len(class_counts))
    ]
    return rng.permutation(np.concatenate(class_indices))


def compute_prior_offsets(settings: Train, class_counts: Tensor) -> Tensor:
    """Return the logit offsets that replace a uniform prior with the class frequencies.

    This is Bayes' rule. The offsets are 0 without balancing, or if `train.restore_prior` is false.
    """
    if settings.balance == "none" or not settings.restore_prior:
        return torch.zeros(len(class_counts))
    return (class_counts * len(class_counts) / class_counts.sum()).log()
