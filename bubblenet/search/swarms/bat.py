"""Bat algorithm."""

import math
from typing import Any

import numpy as np

from bubblenet.search.dimensions import Array
from bubblenet.search.space import Space
from bubblenet.search.swarms.swarm import AgentIndices, Swarm, validate_setting


class Bat(Swarm):
    """Bat algorithm (Yang, 2010).

    Moves agents by velocity, or by a random walk around the best position.

    Each accepted move reduces the agent's loudness and raises its pulse rate.

    Args:
        min_frequency: The lower bound of the random factor in the velocity update.
        max_frequency: The upper bound of that factor.
        max_loudness: The upper bound of the initial loudness, which is the acceptance probability.
        max_pulse_rate: The upper bound of the initial pulse rate, which is the probability of a
            move by velocity.
        cooling: The decay of the loudness (alpha) and the growth of the pulse rate (gamma).
    """

    def __init__(
        self,
        space: Space,
        *,
        min_frequency: float = 0,
        max_frequency: float = 2,
        max_loudness: float = 2,
        max_pulse_rate: float = 1,
        cooling: float = 0.9,
        **kwargs: Any,
    ) -> None:
        super().__init__(space, **kwargs)
        self.min_frequency = validate_setting("min_frequency", min_frequency)
        self.max_frequency = validate_setting("max_frequency", max_frequency, min_frequency)
        self.cooling = validate_setting("cooling", cooling, 0, 1)
        validate_setting("max_loudness", max_loudness, 1)
        validate_setting("max_pulse_rate", max_pulse_rate, 0, 1)
        self.loudness = self.rng.uniform(1, max_loudness, self.population)
        self.pulse_rates = self.rng.uniform(0, max_pulse_rate, self.population)
        self.velocities = np.zeros(self.positions.shape)
        self._initial_pulse_rates = self.pulse_rates.copy()

    def propose_moves(self, agents: AgentIndices) -> Array:
        return self._compute_moves(agents)[0]

    def _move_agent(self, agent: int) -> Array:
        points, velocities = self._compute_moves(np.array([agent]))
        self.velocities[agent] = velocities[0]
        return points[0]

    def _compute_moves(self, agents: AgentIndices) -> tuple[Array, Array]:
        """Return the agents' new positions and velocities."""
        x = self.positions[agents]
        best = self.leaders[0].position
        bandwidth = self.max_frequency - self.min_frequency
        frequency = self.min_frequency + bandwidth * self.rng.random((len(x), 1))  # (2)
        velocities = self.velocities[agents] + (x - best) * frequency  # (3)
        is_local = self.rng.random((len(x), 1)) > self.pulse_rates[agents, None]
        random_walk = best + (2 * self.rng.random(x.shape) - 1) * self.loudness.mean()  # (5)
        return np.where(is_local, random_walk, x + velocities), velocities  # (4)

    def _accepts_position(self, agent: int, point: Array, loss: float) -> bool:
        if loss > self.losses[agent] or self.rng.random() >= self.loudness[agent]:
            return False
        self.loudness[agent] *= self.cooling  # (6)
        growth = 1 - math.exp(-self.cooling * (self.iteration + 1))
        self.pulse_rates[agent] = self._initial_pulse_rates[agent] * growth  # (6)
        return True
