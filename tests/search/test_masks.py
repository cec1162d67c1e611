import time

import numpy as np
import pytest

from bubblenet.search.masks import create_mask_searcher, search_masks
from bubblenet.search.registry import BUILTIN_SEARCHERS, is_swarm

TARGET_MASK = np.random.default_rng(0).random(2000) < 0.3


def compute_hamming_distance(mask):
    return float((mask != TARGET_MASK[: len(mask)]).mean())


@pytest.mark.parametrize("name", BUILTIN_SEARCHERS)
def test_search_masks_returns_best_mask_without_duplicates(name):
    item_count = 2000 if is_swarm(name) else 12
    evaluated_masks = []

    def compute_cost(mask):
        evaluated_masks.append(mask.copy())
        return compute_hamming_distance(mask)

    result = search_masks(create_mask_searcher(name, item_count, 5, 15, seed=1), compute_cost)
    assert len(np.unique(evaluated_masks, axis=0)) == len(evaluated_masks) == 15
    assert len(result.best_costs) == 15
    assert compute_hamming_distance(result.mask) == result.best_costs[-1]
    assert result.best_costs[-1] == min(map(compute_hamming_distance, evaluated_masks))


@pytest.mark.parametrize("item_count", [1, 3])
def test_search_masks_evaluates_every_nonempty_mask_of_small_space(item_count):
    searcher = create_mask_searcher("gwo", item_count, 4, 100, seed=0)
    result = search_masks(searcher, lambda mask: float(mask.sum()))
    assert result.mask.sum() == 1
    assert len(result.best_costs) == 2**item_count - 1


def test_search_masks_evaluates_one_mask_after_deadline():
    searcher = create_mask_searcher("woa", 50, 4, 100, seed=0)
    result = search_masks(searcher, compute_hamming_distance, deadline=time.time() - 1)
    assert len(result.best_costs) == 1
