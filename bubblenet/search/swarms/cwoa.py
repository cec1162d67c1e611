"""Chaotic whale optimization algorithm (CWOA): Algorithm 2 of the paper cited in `dcwoa`."""

import math
from typing import Any, Literal

import numpy as np

from bubblenet.errors import InputError
from bubblenet.search.dimensions import Array
from bubblenet.search.space import Space
from bubblenet.search.swarms.woa import WOA

# The sequence is reseeded when it comes this close to a fixed point, to 0 or to 1.
FIXED_POINT_TOLERANCE = 1e-12


def apply_logistic_map(x: float) -> float:
    return 4 * x * (1 - x)  # (9)


def apply_sine_map(x: float) -> float:
    return math.sin(math.pi * x)  # (10)


class CWOA(WOA):
    """Chaotic whale optimization algorithm.

    Replaces the uniform draws of WOA with a chaotic sequence.

    Args:
        chaos: With "all", the sequence supplies A, C, l and p. With "p", it supplies only p.
    """

    def __init__(self, space: Space, *, chaos: Literal["all", "p"] = "all", **kwargs: Any) -> None:
        super().__init__(space, **kwargs)
        if chaos not in ("all", "p"):
            raise InputError(f"chaos must be 'all' or 'p', got {chaos!r}.")
        self.chaos = chaos
        self.chaotic_map = apply_logistic_map
        self._chaotic_state = self.rng.random()

    def _draw_coefficients(self, shape: tuple[int, ...]) -> Array:
        if self.chaos == "all":
            return self._draw_chaotic_values(shape)
        return super()._draw_coefficients(shape)

    def _draw_switch_values(self, count: int) -> Array:
        return self._draw_chaotic_values((count, 1))

    def _draw_chaotic_values(self, shape: tuple[int, ...]) -> Array:
        # Advance the map for every value. The pseudocode advances it once per iteration, which
        # would give every agent the same move.
        state = self._chaotic_state
        values = []
        for _ in range(math.prod(shape)):
            next_state = self.chaotic_map(state)
            is_fixed_point = abs(next_state - state) < FIXED_POINT_TOLERANCE
            is_interior = FIXED_POINT_TOLERANCE < next_state < 1 - FIXED_POINT_TOLERANCE
            state = self.rng.random() if is_fixed_point or not is_interior else next_state
            values.append(state)
        self._chaotic_state = state
        return np.reshape(values, shape)
