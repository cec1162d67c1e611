"""Sine cosine algorithm (SCA)."""

import numpy as np

from bubblenet.search.dimensions import Array
from bubblenet.search.swarms.swarm import AgentIndices, Swarm


class SCA(Swarm):
    """Sine cosine algorithm (Mirjalili, 2016).

    Moves each coordinate by a sinusoidal multiple of its distance from the best position.
    """

    def propose_moves(self, agents: AgentIndices) -> Array:
        x = self.positions[agents]
        best = self.leaders[0].position
        r1 = 2 * (1 - self.progress)  # (3.4)
        r2 = 2 * np.pi * self.rng.random(x.shape)
        r3 = 2 * self.rng.random(x.shape)
        r4 = self.rng.random(x.shape)
        return x + r1 * np.where(r4 < 0.5, np.sin(r2), np.cos(r2)) * np.abs(r3 * best - x)  # (3.3)
