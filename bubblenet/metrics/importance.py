"""Hyperparameter importance, estimated from a small number of trials."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import stats

from bubblenet.metrics.labelled_predictions import encode_as_integers

MIN_RESIDUAL_DEGREES_OF_FREEDOM = 3


def compute_explained_variance(
    values: Sequence[Any], losses: Sequence[float]
) -> tuple[float, float] | None:
    """Regress the ranks of `losses` on one parameter, and return adjusted R² and its F-test p.

    A numeric parameter is fitted with a quadratic in its ranks, and any other with a mean for each
    value. Trials whose value is None are excluded. The result is None if too few trials remain.
    """
    losses = [loss for value, loss in zip(values, losses, strict=True) if value is not None]
    values = [value for value in values if value is not None]
    if not values:
        return None
    if all(type(value) in (int, float) for value in values):
        design_matrix = np.vander(stats.rankdata(values) / len(values), 3)
    else:
        categories = encode_as_integers([repr(value) for value in values])
        design_matrix = (categories[:, None] == np.unique(categories)).astype(float)
    ranks = stats.rankdata(losses)
    coefficients, _, term_count, _ = np.linalg.lstsq(design_matrix, ranks)
    model_df = term_count - 1
    residual_df = len(ranks) - term_count
    if model_df < 1 or residual_df < MIN_RESIDUAL_DEGREES_OF_FREEDOM or not ranks.var():
        return None
    residuals = ranks - design_matrix @ coefficients
    unexplained_fraction = max(np.mean(residuals**2) / ranks.var(), 1e-12)
    f_statistic = (1 - unexplained_fraction) / model_df / (unexplained_fraction / residual_df)
    adjusted_r_squared = max(1 - unexplained_fraction * (len(ranks) - 1) / residual_df, 0)
    return float(adjusted_r_squared), float(stats.f.sf(f_statistic, model_df, residual_df))
