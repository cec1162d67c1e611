"""Firefly algorithm."""

from typing import Any

import numpy as np

from bubblenet.search.dimensions import Array
from bubblenet.search.space import Space
from bubblenet.search.swarms.swarm import AgentIndices, Swarm, validate_setting


class Firefly(Swarm):
    """Firefly algorithm (Yang, 2009).

    Attracts each agent to every agent with a lower loss, less strongly at a greater distance.

    One move applies all the attractions in turn, and costs one evaluation.

    Args:
        absorption: The decay of the attraction with squared distance (gamma).
        attraction: The attraction at distance zero (beta_0).
        noise: The initial scale of the random step (alpha).
        cooling: The factor that multiplies `noise` in each iteration (theta).
    """

    def __init__(
        self,
        space: Space,
        *,
        absorption: float = 1,
        attraction: float = 1,
        noise: float = 1,
        cooling: float = 0.97,
        **kwargs: Any,
    ) -> None:
        super().__init__(space, **kwargs)
        self.absorption = validate_setting("absorption", absorption)
        self.attraction = validate_setting("attraction", attraction)
        self.noise = validate_setting("noise", noise)
        self.cooling = validate_setting("cooling", cooling, 0, 1)

    def propose_moves(self, agents: AgentIndices) -> Array:
        x = self.positions[agents]
        alpha = self.noise * self.cooling**self.iteration
        for attractor in self.losses.argsort(kind="stable"):
            is_attracted = self.losses[agents] > self.losses[attractor]
            if not is_attracted.any():
                break
            offset = self.positions[attractor] - x[is_attracted]
            beta = self.attraction * np.exp(-self.absorption * (offset**2).sum(axis=1))  # (2)
            step = beta[:, None] * offset + alpha * (self.rng.random(offset.shape) - 0.5)  # (3)
            x[is_attracted] = np.clip(x[is_attracted] + step, 0.0, 1.0)
        # The best agent takes a random step, because it would otherwise propose a duplicate.
        is_best = self.losses[agents] == self.losses.min()
        x[is_best] += alpha * (self.rng.random(x[is_best].shape) - 0.5)
        return x
