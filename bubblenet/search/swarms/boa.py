"""Butterfly optimization algorithm (BOA)."""

from typing import Any

import numpy as np

from bubblenet.search.dimensions import Array
from bubblenet.search.space import Space
from bubblenet.search.swarms.swarm import AgentIndices, Swarm, validate_setting


class BOA(Swarm):
    """Butterfly optimization algorithm (Arora and Singh, 2019).

    Takes global or local steps, scaled by the fragrance: a power of the agent's loss.

    Args:
        modality: The sensory modality (c), which scales the fragrance.
        switch: The probability of a global step (p).
    """

    def __init__(
        self, space: Space, *, modality: float = 0.01, switch: float = 0.8, **kwargs: Any
    ) -> None:
        super().__init__(space, **kwargs)
        self.modality = validate_setting("modality", modality)
        self.switch = validate_setting("switch", switch, 0, 1)

    def propose_moves(self, agents: AgentIndices) -> Array:
        x = self.positions[agents]
        # Use the magnitude, because a negative loss has no real fractional power.
        intensity = np.abs(self._get_finite_losses()[agents, None])
        fragrance = self.modality * intensity ** (0.1 + 0.2 * self.progress)  # (1)
        r = self.rng.random((len(x), 1))
        j = self.rng.integers(self.population, size=len(x))
        k = (j + 1 + self.rng.integers(self.population - 1, size=len(x))) % self.population
        global_step = r**2 * self.leaders[0].position - x  # (2)
        local_step = r**2 * self.positions[j] - self.positions[k]  # (3)
        is_global = self.rng.random((len(x), 1)) < self.switch
        return x + fragrance * np.where(is_global, global_step, local_step)
