"""Quasi-random search, which covers the space more evenly than random search."""

from typing import Any

from scipy.stats import qmc

from bubblenet.search.dimensions import Array
from bubblenet.search.optimizer import Candidate, Optimizer
from bubblenet.search.space import Space


class SobolSearcher(Optimizer):
    """Samples points from SciPy's scrambled Sobol sequence."""

    def __init__(self, space: Space, **kwargs: Any) -> None:
        super().__init__(space, **kwargs)
        self._sequence = qmc.Sobol(len(space), rng=self.rng)

    def _propose_point(self) -> Array:
        return self._sequence.random(1)[0]

    def _on_issue(self, candidate: Candidate, is_proposal: bool) -> None:
        if not is_proposal:
            # Advance the sequence, so that a replayed search continues at the same index.
            self._propose_point()
