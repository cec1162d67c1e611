"""Whale optimization algorithm (WOA).

The equation numbers are those of section 3.4 of the paper cited in `dcwoa`.
"""

import numpy as np

from bubblenet.search.dimensions import Array
from bubblenet.search.swarms.swarm import AgentIndices, Swarm

SPIRAL_SHAPE = 1.0  # b


class WOA(Swarm):
    """Whale optimization algorithm (Mirjalili and Lewis, 2016).

    Moves each agent around the best or a random agent, or on a spiral around the best.
    """

    def propose_moves(self, agents: AgentIndices) -> Array:
        x = self.positions[agents]
        best = self.leaders[0].position
        a = 2 * (1 - self.progress)
        # Draw per dimension. One scalar for all dimensions would confine the step to a diagonal.
        A = 2 * a * self._draw_coefficients(x.shape) - a  # (3)
        C = 2 * self._draw_coefficients(x.shape)  # (4)
        phase = 2 * self._draw_coefficients((len(x), 1)) - 1  # l
        p = self._draw_switch_values(len(x))
        target = np.where(np.abs(A) < 1, best, self._sample_positions(len(x)))
        encircling_move = target - A * np.abs(C * target - x)  # (1), (2) or (7), (8)
        radius = np.abs(best - x) * np.exp(SPIRAL_SHAPE * phase)
        spiral_move = radius * np.cos(2 * np.pi * phase) + best  # (5)
        return np.where(p < 0.5, encircling_move, spiral_move)  # (6)

    def _draw_coefficients(self, shape: tuple[int, ...]) -> Array:
        """Draw the values in [0, 1] from which A, C and l are computed."""
        return self.rng.random(shape)

    def _draw_switch_values(self, count: int) -> Array:
        """Draw p, which selects the encircling move or the spiral move."""
        return self._draw_coefficients((count, 1))
