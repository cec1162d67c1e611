"""The searcher behind the names `auto`, `gp` and `<swarm>+gp`."""

from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

from bubblenet.search.dimensions import Array
from bubblenet.search.gp.embedding import Embedding
from bubblenet.search.gp.history import History
from bubblenet.search.gp.proposals import Proposer
from bubblenet.search.gp.surrogate import Surrogate
from bubblenet.search.gp.warps import warp_by_rank, warp_by_value
from bubblenet.search.optimizer import Candidate, Optimizer
from bubblenet.search.space import Space
from bubblenet.search.swarms.swarm import Swarm

# The initial design takes a third of the budget, within these bounds.
MIN_DESIGN_SIZE = 3
MAX_DESIGN_SIZE = 6
SWARM_PROPOSAL_COUNT = 150

# Cached, because discovering the thread pools takes longer than a suggestion.
_get_threadpool_controller = cache(ThreadpoolController)


class GPSearcher(Optimizer):
    """Bayesian optimization with a Gaussian process and expected improvement.

    Args:
        space: The search space.
        budget: The expected number of evaluations. It sets the size of the initial design.
        seed: The random seed, or None for a non-reproducible search.
        starts: Configurations to issue first. They count towards the initial design.
        swarm: A swarm class whose moves are added to the proposals. Its agents move to the
            selected points, whether or not the swarm proposed them.
        **swarm_settings: Keyword arguments for `swarm`.
    """

    def __init__(
        self,
        space: Space,
        *,
        budget: int,
        seed: int | None = None,
        starts: Iterable[Mapping[str, Any]] = (),
        swarm: type[Swarm] | None = None,
        **swarm_settings: Any,
    ) -> None:
        super().__init__(space, budget=budget, seed=seed, starts=starts)
        if swarm_settings and swarm is None:
            raise TypeError("only a swarm has settings, so remove them or use '<swarm>+gp'")
        embedding = Embedding(space)
        self._history = History()
        self._proposer = Proposer(embedding, self.rng)
        self._initial_design = self._proposer.sample_initial_design(MAX_DESIGN_SIZE)
        # The surrogates alternate, so a loss that one of them models badly costs half the trials.
        self._surrogates = (
            Surrogate(embedding, warp_by_value, std_multiplier=1.1, improvement_margin=0.0),
            Surrogate(embedding, warp_by_rank, std_multiplier=1.5, improvement_margin=0.15),
        )
        swarm_seed = int(self.rng.integers(2**32))
        self.swarm: Swarm | None = None
        if swarm is not None:
            self.swarm = swarm(space, budget=budget, seed=swarm_seed, **swarm_settings)

    def _propose_point(self) -> Array:
        trial = len(self.candidates)
        design_size = np.clip(self.budget // 3, MIN_DESIGN_SIZE, MAX_DESIGN_SIZE)
        if trial < design_size and not self.has_tried(self._initial_design[trial]):
            return self._initial_design[trial]
        if self.exhausted:
            return self.rng.random(len(self.space))
        observations = self._history.sample_observations(self.rng)
        if observations is None:
            return self._sample_untried_point()
        surrogate = self._surrogates[trial % len(self._surrogates)]
        # Multithreaded BLAS is slower on matrices this small, especially while training is running.
        with _get_threadpool_controller().limit(limits=1, user_api="blas"):
            acquisition = surrogate.build_acquisition(observations, len(self._history))
            proposals = self._proposer.rank_proposals(acquisition, self._propose_swarm_moves())
        for point in proposals:
            if not self.has_tried(point):
                return point
        return self._sample_untried_point()

    def _propose_swarm_moves(self) -> Array:
        if self.swarm is None or not self.swarm.leaders:
            return np.empty((0, len(self.space)))
        self.swarm.budget = self.budget
        return self.swarm.propose_moves(np.arange(SWARM_PROPOSAL_COUNT) % self.swarm.population)

    def _on_issue(self, candidate: Candidate, is_proposal: bool) -> None:
        self._history.add_trial(self.space.snap_points(candidate.point))
        if self.swarm:
            self.swarm.adopt(candidate.params)

    def _on_result(self, candidate: Candidate, loss: float) -> None:
        self._history.record_result(candidate.id, loss, 0)
        if self.swarm:
            self.swarm.tell(self.swarm.candidates[candidate.id], loss)

    def _on_later_stage_result(self, candidate: Candidate, loss: float, stage: int) -> None:
        self._history.record_result(candidate.id, loss, stage)
