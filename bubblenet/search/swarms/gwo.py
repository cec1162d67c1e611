"""Grey wolf optimizer (GWO)."""

import numpy as np

from bubblenet.search.dimensions import Array
from bubblenet.search.swarms.swarm import AgentIndices, Swarm


class GWO(Swarm):
    """Grey wolf optimizer (Mirjalili, Mirjalili and Lewis, 2014).

    Moves each agent to the mean of three random steps, one around each of the three leaders.
    """

    leader_count = 3

    def propose_moves(self, agents: AgentIndices) -> Array:
        x = self.positions[agents]
        leaders = self._get_leader_positions()[:, None]
        a = 2 * (1 - self.progress)
        A = 2 * a * self.rng.random((3, *x.shape)) - a  # (3.3)
        C = 2 * self.rng.random((3, *x.shape))  # (3.4)
        D = np.abs(C * leaders - x)  # (3.5)
        return (leaders - A * D).mean(axis=0)  # (3.6), (3.7)

    def _get_leader_positions(self) -> Array:
        """Return alpha, beta and delta. With fewer than three leaders, the last one is repeated."""
        last_rank = len(self.leaders) - 1
        return np.array([self.leaders[min(rank, last_rank)].position for rank in range(3)])
