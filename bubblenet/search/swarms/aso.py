"""Atom search optimization (ASO)."""

import math
from typing import Any

import numpy as np

from bubblenet.search.dimensions import Array
from bubblenet.search.space import Space
from bubblenet.search.swarms.swarm import AgentIndices, Swarm, validate_setting

EPSILON = np.finfo(float).eps


class ASO(Swarm):
    """Atom search optimization (Zhao, Wang and Zhang, 2019).

    Accelerates agents by Lennard-Jones forces. A lower loss gives an agent a larger mass.

    Args:
        depth: The weight of the interaction force (alpha).
        multiplier: The weight of the constraint force towards the best position (beta).
    """

    def __init__(
        self, space: Space, *, depth: float = 50, multiplier: float = 0.2, **kwargs: Any
    ) -> None:
        super().__init__(space, **kwargs)
        self.depth = validate_setting("depth", depth)
        self.multiplier = validate_setting("multiplier", multiplier)
        self.velocities = self.rng.random(self.positions.shape)

    def propose_moves(self, agents: AgentIndices) -> Array:
        return self.positions[agents] + self._compute_velocities(agents)  # (31)

    def _move_agent(self, agent: int) -> Array:
        self.velocities[agent] = self._compute_velocities(np.array([agent]))[0]
        return self.positions[agent] + self.velocities[agent]

    def _on_external_move(self, agent: int, point: Array) -> None:
        self.velocities[agent] = point - self.positions[agent]

    def _compute_velocities(self, agents: AgentIndices) -> Array:
        x = self.positions[agents]
        losses = self._get_finite_losses()
        masses = np.exp(-(losses - losses.min()) / (np.ptp(losses) or 1))  # (26)
        masses /= masses.sum()  # (27)
        constraint_force = self.multiplier * (self.leaders[0].position - x)
        force = self.depth * self._compute_interaction_force(x) + constraint_force
        acceleration = math.exp(-20 * self.progress) * force / masses[agents, None]  # (25)
        return self.rng.random(x.shape) * self.velocities[agents] + acceleration  # (30)

    def _compute_interaction_force(self, x: Array) -> Array:
        K = math.ceil(self.population - (self.population - 2) * math.sqrt(self.progress))  # (32)
        neighbours = self.positions[self.losses.argsort(kind="stable")[:K]]
        length_scale = np.linalg.norm(x - neighbours.mean(axis=0), axis=1, keepdims=True)  # (17)
        drift = 0.1 * math.sin(math.pi / 2 * self.progress)  # (19)
        force = np.zeros(x.shape)
        for neighbour in neighbours:
            distance = np.linalg.norm(neighbour - x, axis=1, keepdims=True)
            h = np.clip(distance / (length_scale + EPSILON), 1.1 + drift, 1.24)  # (16), (18)
            attraction = (1 - self.progress) ** 3 * (6 * h**-7 - 12 * h**-13)  # (14), (15)
            force += self.rng.random(x.shape) * attraction * (neighbour - x) / (distance + EPSILON)
        return force
