"""Lévy flights: random steps from a heavy-tailed distribution."""

import math

import numpy as np

from bubblenet.search.dimensions import Array
from bubblenet.search.swarms.swarm import validate_setting


class LevyFlight:
    """Mantegna's algorithm: Equation (9) of Harris hawks optimization, without its factor 0.01."""

    def __init__(self, beta: float) -> None:
        self.beta = validate_setting("levy", beta, 0.3, 1.99)
        numerator = math.gamma(1 + beta) * math.sin(math.pi * beta / 2)
        denominator = math.gamma((1 + beta) / 2) * beta * 2 ** ((beta - 1) / 2)
        self.sigma = (numerator / denominator) ** (1 / beta)

    def draw_steps(self, rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
        u = rng.standard_normal(shape)
        v = rng.standard_normal(shape)
        return self.sigma * u / np.abs(v) ** (1 / self.beta)
