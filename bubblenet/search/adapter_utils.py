"""Helpers that the Ray Tune and Optuna adapters have in common."""

import math
from collections.abc import Iterable, Mapping, Sequence
from statistics import median
from typing import Any

from bubblenet.search.dimensions import Choice, Number, Ordinal
from bubblenet.search.optimizer import Optimizer
from bubblenet.search.registry import call_factory, resolve_factory
from bubblenet.search.space import Space

DEFAULT_BUDGET = 100


class SearcherSpec:
    """The arguments of a searcher whose creation is deferred until its space is available."""

    def __init__(
        self, name: str, seed: int | None, budget: int | None, settings: Mapping[str, Any]
    ) -> None:
        self.name = name
        self.seed = seed
        self.budget = budget
        self.settings = settings
        # Hold the factory itself, so that a process that unpickles this needs no registration.
        self._factory = resolve_factory(name)
        # Validate the arguments now, so that the traceback points to the caller's line.
        self.create_optimizer(Space(), seed)

    def create_optimizer(
        self, space: Space, seed: int | None, starts: Iterable[Mapping[str, Any]] = ()
    ) -> Optimizer:
        budget = DEFAULT_BUDGET if self.budget is None else self.budget
        options = dict(starts=starts, **self.settings)
        return call_factory(self.name, self._factory, space, budget, seed, options)

    def extend_default_budget(self, optimizer: Optimizer) -> None:
        """Double a used-up default budget, because a swarm stops exploring at its budget's end."""
        while self.budget is None and len(optimizer.candidates) >= optimizer.budget:
            optimizer.budget *= 2


def create_index_dimension(values: Sequence[Any]) -> Choice | Ordinal:
    """Return a dimension over the indices of `values`, which may be objects of any type.

    Neither Tune nor Optuna has an ordinal type, so three or more numbers are ordered by value.
    """
    indices = range(len(values))
    is_numeric = all(isinstance(value, Number) and not isinstance(value, bool) for value in values)
    if is_numeric and len(values) > 2:
        return Ordinal(sorted(indices, key=values.__getitem__))
    return Choice(indices)


def extrapolate_loss(loss: float, reference_losses: Iterable[tuple[float, float]]) -> float:
    """Estimate the final loss of a trial that was stopped early at `loss`.

    Losses at different steps are not comparable, so `loss` is shifted by the median change of
    `reference_losses`: other trials' pairs of (loss at the same step, final loss).
    """
    finite_pairs = [
        (step_loss, final_loss)
        for step_loss, final_loss in reference_losses
        if math.isfinite(step_loss + final_loss)
    ]
    if not finite_pairs:
        return loss
    estimate = loss + median(final_loss - step_loss for step_loss, final_loss in finite_pairs)
    # An estimate must not rank above the best measured result.
    best_final_loss = min(final_loss for _, final_loss in finite_pairs)
    return max(estimate, min(loss, best_final_loss))
