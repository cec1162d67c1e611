"""A searcher over a fixed list of configurations."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from bubblenet.search.dimensions import Float
from bubblenet.search.optimizer import Candidate
from bubblenet.search.random import RandomSearcher
from bubblenet.search.space import Space


class FixedSearcher(RandomSearcher):
    """Issues each of `configurations` once, in order. They may have different keys, or be equal.

    The space has one placeholder dimension, which holds the relative index in the list.
    """

    def __init__(self, configurations: Sequence[Mapping[str, Any]]) -> None:
        super().__init__(Space(index=Float(0, 1)), budget=len(configurations))
        self._configurations = configurations

    @property
    def exhausted(self) -> bool:
        return len(self.candidates) >= len(self._configurations)

    def ask(self) -> Candidate:
        return self.adopt(self._configurations[len(self.candidates)])

    def adopt(self, params: Mapping[str, Any]) -> Candidate:
        point = np.array([len(self.candidates) / len(self._configurations)])
        return self._issue_candidate(dict(params), point, is_proposal=False)
