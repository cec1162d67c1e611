"""Adaptive dynamic sine cosine fitness grey wolf optimizer (ADSCFGWO).

Source: "Brain Tumor Detection and Classification Using Deep Learning and Sine-Cosine Fitness Grey
Wolf Optimization", section 3.2, Algorithm 1.
"""

import numpy as np

from bubblenet.search.dimensions import Array
from bubblenet.search.swarms.gwo import GWO
from bubblenet.search.swarms.swarm import AgentIndices

MAX_STALLED_ITERATIONS = 3
MAX_EXPLORER_FRACTION = 0.7
MIN_EXPLORER_FRACTION = 0.3
# Weights by rank. Applied to a loss, Equation (3) would give the worst leader the most weight.
LEADER_WEIGHTS = np.array([3, 2, 1]) / 6


class ADSCFGWO(GWO):
    """Adaptive dynamic sine cosine fitness grey wolf optimizer.

    Combines grey wolf moves with sine moves for explorers and cosine moves for exploiters.
    """

    @property
    def explorer_fraction(self) -> float:
        """The fraction of the agents, worst first, that explore."""
        if self.stalled_iterations >= MAX_STALLED_ITERATIONS:
            return MAX_EXPLORER_FRACTION
        decrease = (MAX_EXPLORER_FRACTION - MIN_EXPLORER_FRACTION) * self.progress
        return MAX_EXPLORER_FRACTION - decrease

    def propose_moves(self, agents: AgentIndices) -> Array:
        x = self.positions[agents]
        leaders = self._get_leader_positions()
        a = 2 * (1 - self.progress)
        A = 2 * a * self.rng.random((3, *x.shape)) - a
        C = 2 * self.rng.random(x.shape)
        D = np.abs(C * (LEADER_WEIGHTS @ leaders) - x)  # (3)
        wolf_move = (leaders[:, None] - A * D).mean(axis=0)  # (1), (2)

        r1 = a * (1 - self.progress)
        # Use the sine cosine algorithm's ranges. With the paper's [0, 1], every step is positive.
        r2 = 2 * np.pi * self.rng.random(x.shape)
        r3 = 2 * self.rng.random(x.shape)
        r4 = self.rng.random((len(x), 1))
        ranks = self.losses.argsort(kind="stable").argsort()[agents, None]
        is_explorer = ranks >= self.population - round(self.explorer_fraction * self.population)
        oscillation = np.where(is_explorer, np.sin(r2), np.cos(r2))
        sine_cosine_move = x + r1 * oscillation * np.abs(r3 * leaders[0] - x)
        # Lines 11, 12, 19 and 20 of Algorithm 1.
        return np.where(is_explorer == (r4 < 0.5), sine_cosine_move, wolf_move)
