"""Ensemble methods that fit a weighted mean of the members' probabilities."""

import math
from dataclasses import replace
from itertools import combinations_with_replacement

import numpy as np

from bubblenet.ensembles.combiner import CombinationRule
from bubblenet.ensembles.validation_predictions import ValidationPredictions
from bubblenet.metrics.labelled_predictions import Array
from bubblenet.search import Float, Space, create

SEARCH_BUDGET = 200  # The DCWOA paper's 10 agents for 20 iterations.
# These limits allow a grid spacing of 0.1 for up to five members.
MAX_GRID_RESOLUTION = 10
MAX_GRID_POINT_COUNT = 1001
GREEDY_STEP_COUNT = 12
BAG_COUNT = 20
# Weights below this fraction of the largest are set to 0, since each member costs a forward pass.
MIN_RELATIVE_WEIGHT = 0.05


def fit_average(validation: ValidationPredictions) -> CombinationRule:
    """Return the unweighted mean."""
    return CombinationRule.from_weights("mean", np.ones(len(validation.member_probabilities)))


def fit_single(validation: ValidationPredictions) -> CombinationRule:
    """Select the member with the lowest loss."""
    return _select_best_weights(np.eye(len(validation.member_probabilities)), validation)


def fit_grid(validation: ValidationPredictions) -> CombinationRule:
    """Fit the weights by exhaustive search over a regular grid on the simplex."""
    member_count = len(validation.member_probabilities)
    resolution = MAX_GRID_RESOLUTION
    while (
        resolution > 1
        and math.comb(resolution + member_count - 1, resolution) > MAX_GRID_POINT_COUNT
    ):
        resolution -= 1
    multisets = combinations_with_replacement(range(member_count), resolution)
    counts = np.array([np.bincount(multiset, minlength=member_count) for multiset in multisets])
    return _select_best_weights(counts / resolution, validation)


def fit_with_searcher(searcher: str, validation: ValidationPredictions) -> CombinationRule:
    """Fit the weights with the optimizer named `searcher`.

    The mean and each single member are evaluated first, so the result is no worse than those.
    """
    member_count = len(validation.member_probabilities)
    names = [str(index) for index in range(member_count)]
    initial_points = [np.ones(member_count), *np.eye(member_count)]
    starts = [dict(zip(names, point, strict=True)) for point in initial_points]
    space = Space({name: Float(0, 1) for name in names})
    budget = SEARCH_BUDGET + len(starts)
    optimizer = create(searcher, space, budget=budget, seed=validation.seed, starts=starts)
    for _ in range(budget if member_count > 1 else 1):
        candidate = optimizer.ask()
        weights = _prune_and_normalize(candidate.point)
        optimizer.tell(candidate, validation.compute_losses(weights[None])[0])
    assert optimizer.best is not None
    return CombinationRule.from_weights("mean", _prune_and_normalize(optimizer.best.point))


def fit_greedy(validation: ValidationPredictions) -> CombinationRule:
    """Run forward selection with replacement (Caruana et al., 2004), and keep the best step."""
    identity = np.eye(len(validation.member_probabilities))
    selection_counts = np.zeros(len(identity))
    step_weights = []
    for step in range(1, GREEDY_STEP_COUNT + 1):
        losses = validation.compute_losses((selection_counts + identity) / step)
        selection_counts[losses.argmin()] += 1
        step_weights.append(selection_counts / step)
    return _select_best_weights(np.array(step_weights), validation)


def fit_bagging(validation: ValidationPredictions) -> CombinationRule:
    """Average greedy selections by log loss over bootstrap resamples of the patients."""
    rng = np.random.default_rng(validation.seed)
    validation = replace(validation, objective="log_loss")
    bags = (validation.select_rows(validation.draw_bootstrap_rows(rng)) for _ in range(BAG_COUNT))
    mean_weights = np.mean([fit_greedy(bag).weights for bag in bags], axis=0)
    return CombinationRule.from_weights("mean", _prune_and_normalize(mean_weights))


def _select_best_weights(weights: Array, validation: ValidationPredictions) -> CombinationRule:
    best_index = validation.compute_losses(weights).argmin()
    return CombinationRule.from_weights("mean", weights[best_index])


def _prune_and_normalize(weights: Array) -> Array:
    if not weights.any():
        return np.full(len(weights), 1 / len(weights))
    pruned = np.where(weights < MIN_RELATIVE_WEIGHT * weights.max(), 0.0, weights)
    return pruned / pruned.sum()
