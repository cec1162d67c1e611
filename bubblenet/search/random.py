"""Random search, the baseline for every other method."""

from bubblenet.search.dimensions import Array
from bubblenet.search.optimizer import Optimizer


class RandomSearcher(Optimizer):
    """Samples points uniformly from the unit cube."""

    def _propose_point(self) -> Array:
        return self.rng.random(len(self.space))
