"""Marine predators algorithm (MPA)."""

from typing import Any

import numpy as np

from bubblenet.search.dimensions import Array
from bubblenet.search.space import Space
from bubblenet.search.swarms.levy import LevyFlight
from bubblenet.search.swarms.swarm import AgentIndices, Swarm, validate_setting


class MPA(Swarm):
    """Marine predators algorithm (Faramarzi et al., 2020).

    Takes Brownian and Lévy steps, in three phases of the budget.

    Each agent alternates between the current phase's move and the paper's FADs (fish aggregating
    devices) move. Each move costs one evaluation.

    Args:
        fads: The probability of a long jump in the FADs move.
        step: The step size of the phase moves (P).
        levy: The exponent of the Lévy flight.
    """

    def __init__(
        self,
        space: Space,
        *,
        fads: float = 0.2,
        step: float = 0.5,
        levy: float = 1.5,
        **kwargs: Any,
    ) -> None:
        super().__init__(space, **kwargs)
        self.fads = validate_setting("fads", fads, 0, 1)
        self.step = validate_setting("step", step)
        self.levy_flight = LevyFlight(levy)

    def propose_moves(self, agents: AgentIndices) -> Array:
        CF = (1 - self.progress) ** (2 * self.progress)
        phase_moves = self._compute_phase_moves(agents, CF)
        fads_moves = self._compute_fads_moves(agents, CF)
        return np.where(self._result_counts[agents, None] % 2 == 1, phase_moves, fads_moves)

    def _compute_phase_moves(self, agents: AgentIndices, CF: float) -> Array:
        x = self.positions[agents]
        elite = self.leaders[0].position
        RB = self.rng.standard_normal(x.shape)
        RL = 0.05 * self.levy_flight.draw_steps(self.rng, x.shape)
        R = self.rng.random(x.shape)

        def step_from_agent(random_steps: Array) -> Array:
            return x + self.step * R * random_steps * (elite - random_steps * x)

        def step_from_elite(random_steps: Array) -> Array:
            return elite + self.step * CF * random_steps * (random_steps * elite - x)

        if self.progress < 1 / 3:
            return step_from_agent(RB)  # (12)
        if self.progress < 2 / 3:
            is_first_half = agents[:, None] < self.population // 2
            return np.where(is_first_half, step_from_agent(RL), step_from_elite(RB))  # (13), (14)
        return step_from_elite(RL)  # (15)

    def _compute_fads_moves(self, agents: AgentIndices, CF: float) -> Array:
        x = self.positions[agents]
        U = self.rng.random(x.shape) < self.fads
        jump = CF * self.rng.random(x.shape) * U
        r = self.rng.random((len(x), 1))
        difference = self._sample_positions(len(x)) - self._sample_positions(len(x))
        differential_step = (self.fads * (1 - r) + r) * difference
        is_jump = self.rng.random((len(x), 1)) < self.fads
        return x + np.where(is_jump, jump, differential_step)  # (16)

    def _accepts_position(self, agent: int, point: Array, loss: float) -> bool:
        return loss <= self.losses[agent]  # The paper's "marine memory".
