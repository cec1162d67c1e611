"""Bootstrap resamples, represented as weights."""

import numpy as np
from numpy.typing import NDArray


def draw_bootstrap_weights(
    rng: np.random.Generator, sample_size: int, resample_count: int | None = None
) -> NDArray[np.int64]:
    """Return how often each of `sample_size` units is drawn in a resample with replacement.

    The shape is (resample_count, sample_size), or (sample_size,) if `resample_count` is None.
    """
    return rng.multinomial(sample_size, np.full(sample_size, 1 / sample_size), resample_count)
