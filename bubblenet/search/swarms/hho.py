"""Harris hawks optimization (HHO)."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from bubblenet.search.dimensions import Array
from bubblenet.search.space import Space
from bubblenet.search.swarms.levy import LevyFlight
from bubblenet.search.swarms.swarm import AgentIndices, Swarm


class HHO(Swarm):
    """Harris hawks optimization (Heidari et al., 2019).

    Selects the paper's exploration, besiege or dive move by the decaying escape energy E.

    If the first dive (Y) does not improve the agent's loss, a second dive (Z) follows. Each dive
    costs one evaluation.

    Args:
        levy: The exponent of the Lévy flight in the second dive (beta).
    """

    def __init__(self, space: Space, *, levy: float = 1.5, **kwargs: Any) -> None:
        super().__init__(space, **kwargs)
        self.levy_flight = LevyFlight(levy)
        self._is_diving = np.zeros(self.population, dtype=bool)
        self._rejected_dives: dict[int, Array] = {}  # Y, for each agent whose next move is Z.

    def propose_moves(self, agents: AgentIndices) -> Array:
        return self._compute_moves(agents)[0]

    def _move_agent(self, agent: int) -> Array:
        points, is_dive = self._compute_moves(np.array([agent]))
        self._is_diving[agent] = is_dive[0]
        return points[0]

    def _on_external_move(self, agent: int, point: Array) -> None:
        self._is_diving[agent] = False
        self._rejected_dives.pop(agent, None)

    def _accepts_position(self, agent: int, point: Array, loss: float) -> bool:
        is_second_dive = self._rejected_dives.pop(agent, None) is not None
        if not self._is_diving[agent] or loss < self.losses[agent]:  # (10), (11)
            return True
        if not is_second_dive:
            self._rejected_dives[agent] = point
        return False

    def _compute_moves(self, agents: AgentIndices) -> tuple[Array, NDArray[np.bool_]]:
        """Return the agents' new positions, and a mask of those that are dives."""
        x = self.positions[agents]
        best = self.leaders[0].position
        mean = self.positions.mean(axis=0)  # (2)
        r0, q, r, r1, r2, r3, r4, r5 = (self.rng.random((len(x), 1)) for _ in range(8))
        E = 2 * (2 * r0 - 1) * (1 - self.progress)  # (3)
        J = 2 * (1 - r5)
        x_random = self._sample_positions(len(x))
        exploration_move = np.where(
            q >= 0.5, x_random - r1 * np.abs(x_random - 2 * r2 * x), best - mean - r3 * r4
        )  # (1)
        is_exploring = np.abs(E) >= 1
        is_soft_besiege = np.abs(E) >= 0.5
        besiege_move = np.where(
            is_soft_besiege,
            best - x - E * np.abs(J * best - x),  # (4), (5)
            best - E * np.abs(best - x),  # (6)
        )
        Y = best - E * np.abs(J * best - np.where(is_soft_besiege, x, mean))  # (7), (12)
        points = np.where(is_exploring, exploration_move, np.where(r < 0.5, Y, besiege_move))
        is_dive = (~is_exploring & (r < 0.5))[:, 0]
        for agent, first_dive in self._rejected_dives.items():
            rows = agents == agent
            shape = (int(rows.sum()), x.shape[1])
            LF = 0.01 * self.levy_flight.draw_steps(self.rng, shape)  # (9)
            points[rows] = first_dive + self.rng.random(shape) * LF  # (8), (13)
            is_dive |= rows
        return points, is_dive
