"""Subset selection, such as wrapper feature selection, as a search over binary masks."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bubblenet.search.dimensions import Array, Ordinal
from bubblenet.search.optimizer import Optimizer
from bubblenet.search.registry import create, is_swarm
from bubblenet.search.space import Params, Space

Mask = NDArray[np.bool_]


def to_mask(point: Array) -> Mask:
    return point > 0.5


class MaskSpace(Space):
    """A space of one boolean per item, with vectorised methods for thousands of items."""

    def __init__(self, item_count: int) -> None:
        super().__init__(dict.fromkeys(map(str, range(item_count)), Ordinal([False, True])))

    def compute_key(self, point: Array) -> bytes:
        return np.packbits(to_mask(point)).tobytes()

    def decode(self, point: Array) -> Params:
        return dict(zip(self, to_mask(point).tolist(), strict=True))


@dataclass(frozen=True)
class MaskSearchResult:
    """The best mask of a search, and the running minimum of the cost after each evaluation."""

    mask: Mask
    best_costs: list[float]


def create_mask_searcher(
    name: str, item_count: int, population: int, evaluation_count: int, seed: int, **options: Any
) -> Optimizer:
    """Create a searcher over masks. `population` applies only to swarms."""
    if is_swarm(name):
        options = {"population": population} | options
    return create(name, MaskSpace(item_count), budget=evaluation_count, seed=seed, **options)


def search_masks(
    searcher: Optimizer, compute_cost: Callable[[Mask], float], deadline: float = math.inf
) -> MaskSearchResult:
    """Minimise `compute_cost` until the searcher's budget or `deadline` (Unix time) is reached.

    At least one mask is evaluated, no mask is evaluated twice, and the empty mask is skipped.
    """
    planned_budget = searcher.budget
    start_time = time.time()
    best_costs: list[float] = []
    while len(best_costs) < searcher.budget and not searcher.exhausted:
        candidate = searcher.ask()
        mask = to_mask(candidate.point)
        if not mask.any():
            searcher.tell(candidate, None)
            continue
        searcher.tell(candidate, compute_cost(mask))
        best_costs.append(searcher.best_loss)
        # A swarm's step size depends on its progress, so reduce the budget to fit the deadline.
        elapsed_seconds = time.time() - start_time + 1e-9
        feasible_budget = len(best_costs) * (deadline - start_time) / elapsed_seconds
        searcher.budget = max(int(min(planned_budget, feasible_budget)), 1)
    assert searcher.best is not None
    return MaskSearchResult(to_mask(searcher.best.point), best_costs)
