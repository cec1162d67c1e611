"""Output warping: monotonic maps from skewed, huge or infinite losses to standardised targets."""

import numpy as np
from scipy.special import ndtri

from bubblenet.search.dimensions import Array


def compute_quantiles(losses: Array) -> Array:
    """Return the mid-rank of each loss, scaled to (0, 1). Ties get equal values."""
    sorted_losses = np.sort(losses)
    lower_ranks = sorted_losses.searchsorted(losses, "left")
    upper_ranks = sorted_losses.searchsorted(losses, "right")
    return (lower_ranks + upper_ranks) / (2 * len(losses))


def warp_by_rank(losses: Array) -> Array:
    """Map ranks to normal scores, which bounds the influence of both high and low outliers."""
    return _standardize_values(ndtri(compute_quantiles(losses)))


def warp_by_value(losses: Array) -> Array:
    """Scale the better half linearly, which helps to locate an optimum, and rank the worse half."""
    unique_losses = np.unique(losses[np.isfinite(losses)])
    if len(unique_losses) < 2:
        return warp_by_rank(losses)
    minimum = unique_losses[0]
    median = np.clip(np.sort(losses)[len(losses) // 2], unique_losses[1], unique_losses[-1])
    quantiles = compute_quantiles(losses)
    # Halve each term first, because the difference of two huge losses can overflow.
    linear_term = (np.minimum(losses, median) / 2 - minimum / 2) / (median / 2 - minimum / 2)
    rank_term = ndtri(quantiles) - ndtri(quantiles[losses <= median].max())
    return _standardize_values(linear_term + np.maximum(rank_term, 0) / 2)


def _standardize_values(values: Array) -> Array:
    return (values - values.mean()) / (values.std() or 1)
