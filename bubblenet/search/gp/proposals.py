"""The initial design, and the evolutionary search that maximises the acquisition function."""

import numpy as np

from bubblenet.search.dimensions import Array
from bubblenet.search.gp.embedding import Embedding
from bubblenet.search.gp.surrogate import ExpectedImprovement

DESIGN_RANGE_FRACTION = 0.8  # The initial design covers this central fraction of each range.
UNIFORM_PROPOSAL_COUNT = 60
LOCAL_PROPOSAL_COUNT = 160
# A local proposal mutates an observed point, whose rank is geometric with this parameter.
BEST_POINT_PROBABILITY = 0.35
REFINEMENT_ROUND_COUNT = 2
PARENT_COUNT = 5
CHILD_COUNT = 100
# The bounds of the log-uniform standard deviation of a mutation.
COARSE_STEP_RANGE = (0.02, 0.4)
FINE_STEP_RANGE = (0.005, 0.2)


class Proposer:
    """Generates the points from which the searcher selects its next candidate."""

    def __init__(self, embedding: Embedding, rng: np.random.Generator) -> None:
        self._space = embedding.space
        self._is_categorical = embedding.is_categorical
        self._rng = rng
        # A shorter step would rarely reach the next value of a discrete parameter.
        value_counts = [dimension.value_count or np.inf for dimension in self._space.values()]
        self._min_steps = 1 / np.array(value_counts)

    def sample_initial_design(self, point_count: int) -> Array:
        """Return a Latin hypercube sample."""
        shape = (point_count, len(self._space))
        points = (self._rng.random(shape).argsort(axis=0) + self._rng.random(shape)) / point_count
        return np.where(self._is_categorical, points, 0.5 + DESIGN_RANGE_FRACTION * (points - 0.5))

    def rank_proposals(self, acquisition: ExpectedImprovement, swarm_moves: Array) -> Array:
        """Return distinct proposals in descending order of expected improvement.

        They comprise `swarm_moves`, mutations of the best observed points, uniform samples, and
        refinements of the best of these.
        """
        ranks = self._rng.geometric(BEST_POINT_PROBABILITY, LOCAL_PROPOSAL_COUNT) - 1
        origins = acquisition.ranked_points[ranks % len(acquisition.ranked_points)]
        local_points = self._mutate_points(origins, COARSE_STEP_RANGE)
        uniform_points = self._rng.random((UNIFORM_PROPOSAL_COUNT, len(self._space)))
        points = self._space.snap_points(np.vstack([swarm_moves, local_points, uniform_points]))
        scores = acquisition.score_points(points)
        for _ in range(REFINEMENT_ROUND_COUNT):
            best_points = points[np.argsort(-scores)[:PARENT_COUNT]]
            parents = best_points.repeat(CHILD_COUNT // PARENT_COUNT, axis=0)
            children = self._space.snap_points(self._mutate_points(parents, FINE_STEP_RANGE))
            points = np.vstack([points, children])
            scores = np.concatenate([scores, acquisition.score_points(children)])
        _, unique_indices = np.unique(-scores, return_index=True)
        return points[unique_indices]

    def _mutate_points(self, points: Array, step_range: tuple[float, float]) -> Array:
        """Change at least one parameter of each point. Changing few is more likely than many."""
        rng = self._rng
        point_count, parameter_count = points.shape
        is_mutated = rng.random(points.shape) < rng.random((point_count, 1)) ** 2
        is_mutated[np.arange(point_count), rng.integers(parameter_count, size=point_count)] = True
        min_step, max_step = step_range
        steps = min_step * (max_step / min_step) ** rng.random((point_count, 1))
        perturbed = points + np.maximum(steps, self._min_steps) * rng.normal(size=points.shape)
        mutations = np.where(self._is_categorical, rng.random(points.shape), perturbed)
        return np.where(is_mutated, mutations, points)
