"""Genetic algorithm (GA)."""

from typing import Any

import numpy as np

from bubblenet.search.dimensions import Array
from bubblenet.search.space import Space
from bubblenet.search.swarms.swarm import AgentIndices, Swarm, validate_setting


class GA(Swarm):
    """Genetic algorithm with binary tournaments, one-point crossover, mutation and elitism.

    Selects parents from the leaders, which are the best `population` solutions so far.

    Args:
        crossover: The probability that a child has two parents.
        mutation: The probability of resampling each gene. Defaults to 1 / the number of
            dimensions, clipped to [0.01, 0.5].
    """

    def __init__(
        self, space: Space, *, crossover: float = 0.8, mutation: float | None = None, **kwargs: Any
    ) -> None:
        super().__init__(space, **kwargs)
        self.leader_count = self.population
        self.crossover = validate_setting("crossover", crossover, 0, 1)
        if mutation is None:
            mutation = max(0.01, 1 / max(len(space), 2))
        self.mutation = validate_setting("mutation", mutation, 0, 1)

    def propose_moves(self, agents: AgentIndices) -> Array:
        child_count = len(agents)
        gene_count = len(self.space)
        first_parents = self._select_parents(child_count)
        second_parents = self._select_parents(child_count)
        crossover_points = 1 + self.rng.integers(max(gene_count - 1, 1), size=(child_count, 1))
        has_crossover = self.rng.random((child_count, 1)) < self.crossover
        is_from_second_parent = has_crossover & (np.arange(gene_count) >= crossover_points)
        children = np.where(is_from_second_parent, second_parents, first_parents)
        is_mutated = self.rng.random(children.shape) < self.mutation
        return np.where(is_mutated, self.rng.random(children.shape), children)

    def _select_parents(self, count: int) -> Array:
        """Return the winners of `count` binary tournaments."""
        ranks = self.rng.integers(len(self.leaders), size=(2, count)).min(axis=0)
        return np.array([self.leaders[rank].position for rank in ranks])
