"""The results of a search, and the bounded subset of them that the surrogate is fitted on."""

from bisect import bisect_left, insort
from collections import defaultdict
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bubblenet.search.dimensions import Array

# Fitting a Gaussian process takes cubic time, so it sees at most these numbers of trials.
MAX_BEST_TRIALS = 100
MAX_LATEST_TRIALS = 50
MAX_RANDOM_TRIALS = 50
MAX_RUNNING_TRIALS = 100


class Observations(NamedTuple):
    """The training data of the surrogate.

    Attributes:
        points: The snapped points of finished trials.
        losses: The stage-0 loss of each point.
        later_stages: For each later stage, the rows of `points` that reached it and their losses.
        running_points: The snapped points of trials with no stage-0 result yet.
    """

    points: Array
    losses: Array
    later_stages: list[tuple[NDArray[np.intp], Array]]
    running_points: Array


class History:
    """Stores every trial's point and losses, and maintains their ranking incrementally."""

    def __init__(self) -> None:
        self._points: list[Array] = []
        self._running_points: dict[int, Array] = {}
        self._losses_by_stage: defaultdict[int, dict[int, float]] = defaultdict(dict)
        # By trial: (-stage, loss) at its highest stage, so that higher stages sort first.
        self._scores: dict[int, tuple[int, float]] = {}
        self._finished_trials: list[int] = []
        self._finish_indices: dict[int, int] = {}  # Each trial's index in `_finished_trials`.
        # The finished trials except the latest MAX_LATEST_TRIALS, best first.
        self._ranked_trials: list[int] = []

    def __len__(self) -> int:
        """Return the number of results across all stages."""
        return sum(map(len, self._losses_by_stage.values()))

    def add_trial(self, snapped_point: Array) -> None:
        """Add a running trial. Trials are numbered consecutively, like candidates."""
        self._running_points[len(self._points)] = snapped_point
        self._points.append(snapped_point)

    def record_result(self, trial: int, loss: float, stage: int) -> None:
        self._losses_by_stage[stage][trial] = loss
        ranked_trials = self._ranked_trials
        finish_index = self._finish_indices.get(trial)
        is_ranked = finish_index is not None and finish_index < len(ranked_trials)
        if is_ranked:
            rank = bisect_left(ranked_trials, self._get_rank_key(trial), key=self._get_rank_key)
            del ranked_trials[rank]
        score = (-stage, loss)
        self._scores[trial] = min(score, self._scores.get(trial, score))
        if is_ranked:
            insort(ranked_trials, trial, key=self._get_rank_key)
        if stage == 0:
            del self._running_points[trial]
            self._finish_indices[trial] = len(self._finished_trials)
            self._finished_trials.append(trial)
            if len(self._finished_trials) > MAX_LATEST_TRIALS:
                older_trial = self._finished_trials[-MAX_LATEST_TRIALS - 1]
                insort(ranked_trials, older_trial, key=self._get_rank_key)

    def sample_observations(self, rng: np.random.Generator) -> Observations | None:
        """Return the surrogate's training data, or None until two losses of one stage differ."""
        trials = self._select_trials(rng)
        stages = []
        for _, losses_by_trial in sorted(self._losses_by_stage.items()):
            rows = np.flatnonzero([trial in losses_by_trial for trial in trials])
            stages.append((rows, np.array([losses_by_trial[trials[row]] for row in rows])))
        if not stages:
            return None
        _, first_stage_losses = stages[0]
        later_stages = [(rows, losses) for rows, losses in stages[1:] if _has_variation(losses)]
        if not later_stages and not _has_variation(first_stage_losses):
            return None
        points = np.array([self._points[trial] for trial in trials])
        latest_running = list(self._running_points.values())[-MAX_RUNNING_TRIALS:]
        running_points = np.reshape(latest_running, (-1, points.shape[1]))
        return Observations(points, first_stage_losses, later_stages, running_points)

    def _get_rank_key(self, trial: int) -> tuple[tuple[int, float], int]:
        return self._scores[trial], self._finish_indices[trial]

    def _select_trials(self, rng: np.random.Generator) -> list[int]:
        if len(self._finished_trials) <= MAX_BEST_TRIALS + MAX_LATEST_TRIALS + MAX_RANDOM_TRIALS:
            return self._finished_trials
        # Resample the random trials on every call, so that no region is excluded permanently.
        remaining_count = len(self._ranked_trials) - MAX_BEST_TRIALS
        ranks = MAX_BEST_TRIALS + rng.choice(remaining_count, MAX_RANDOM_TRIALS, replace=False)
        return [
            *self._ranked_trials[:MAX_BEST_TRIALS],
            *(self._ranked_trials[rank] for rank in ranks),
            *self._finished_trials[-MAX_LATEST_TRIALS:],
        ]


def _has_variation(losses: Array) -> bool:
    return bool((losses != losses[:1]).any())
