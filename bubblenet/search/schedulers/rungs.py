"""The ranked results and the promotion queue of each rung in successive halving."""

import math
from bisect import bisect_left, insort
from typing import NamedTuple

MAX_PROMOTION_QUEUE_SIZE = 6


class RankKey(NamedTuple):
    """The sort key of a result. `tiebreak` is a secondary loss."""

    loss: float
    tiebreak: float
    trial: int


class Rungs:
    """Tracks which trials can be promoted. There is one rung per stage.

    The best 1/`reduction_factor` of a rung's results so far are promotable. Losses are compared
    only within a rung. Each rung's queue holds its best `max_queue_size` unpromoted trials, which
    bounds the number of checkpoints to retain.
    """

    def __init__(
        self,
        stage_count: int,
        reduction_factor: int,
        max_queue_size: int = MAX_PROMOTION_QUEUE_SIZE,
    ) -> None:
        self.stage_count = stage_count
        self.reduction_factor = reduction_factor
        self._max_queue_size = max_queue_size
        self._results: list[list[RankKey]] = [[] for _ in range(stage_count)]
        # The queue at index k holds results of stage k, which wait for stage k + 1.
        self._queues: list[list[RankKey]] = [[] for _ in range(stage_count)]

    def record_result(
        self, trial: int, stage: int, loss: float | None, tiebreak: float = 0.0
    ) -> None:
        """Rank a result. A failure (None or a non-finite loss) ranks last and is never queued."""
        if loss is None or not math.isfinite(loss):
            insort(self._results[stage], RankKey(math.inf, 0.0, trial))
            return
        key = RankKey(loss, tiebreak, trial)
        insort(self._results[stage], key)
        if stage + 1 < self.stage_count:
            insort(self._queues[stage], key)
            del self._queues[stage][self._max_queue_size :]

    def dequeue_trial(self, trial: int, stage: int) -> None:
        """Remove `trial` from the queue for promotion to `stage`."""
        self._queues[stage - 1] = [key for key in self._queues[stage - 1] if key.trial != trial]

    def get_next_trial(self, stage: int) -> int | None:
        """Return the best trial that is queued for `stage`, whether or not it is promotable."""
        queue = self._queues[stage - 1]
        return queue[0].trial if queue else None

    def is_promotable(self, stage: int) -> bool:
        """Return whether the next trial for `stage` is in the top 1/`reduction_factor`."""
        promotion_count = len(self._results[stage - 1]) // self.reduction_factor
        return self._get_next_trial_rank(stage) < promotion_count

    def is_next_trial_best(self, stage: int) -> bool:
        """Return whether the next trial for `stage` is the best of the previous stage."""
        return self._get_next_trial_rank(stage) == 0

    def has_successful_result(self, stage: int) -> bool:
        return bool(self._results[stage]) and self._results[stage][0].loss < math.inf

    def get_queued_results(self) -> set[tuple[int, int]]:
        """Return the (trial, stage) of every result from which a later stage may still start."""
        return {(key.trial, stage) for stage, queue in enumerate(self._queues) for key in queue}

    def _get_next_trial_rank(self, stage: int) -> float:
        queue = self._queues[stage - 1]
        return bisect_left(self._results[stage - 1], queue[0]) if queue else math.inf
