"""Adapt a stage's step count to its deadline, so that the learning rate schedule completes."""

import math
import time
from collections import deque
from collections.abc import Callable

from bubblenet.train.plan import StagePlan
from bubblenet.train.workload import Workload

TIMING_WINDOW_STEPS = 8  # The step duration is a moving average over this many steps.
# A last stage is extended to the deadline if the time suffices for less than this multiple of its
# planned steps, since another last stage would not fit.
EXTENSION_THRESHOLD = 1.7
MAX_EXTENSION_FACTOR = 3.0
# Until the deadline, a stage runs at least this fraction of its planned steps. A shorter stage is
# mostly validation, cannot rank candidates, and makes the scheduler overestimate later stages.
MIN_STEP_FRACTION = 0.4


class StepBudget:
    """Tracks the progress of a stage, and re-estimates its step count before each step.

    Args:
        workload: Supplies the deadline, and whether a last stage may be extended.
        remaining_plans: The plans of this stage and of the later ones.
        planned_steps: The step count without a deadline.
        reserved_steps: The time to leave unused before the deadline, in steps.
        untimed_steps: The maximum number of steps by which the host runs ahead of the device.
        all_reduce_min: Combines the ranks' estimates, since all ranks must run the same steps.
    """

    def __init__(
        self,
        workload: Workload,
        remaining_plans: list[StagePlan],
        planned_steps: int,
        reserved_steps: float,
        untimed_steps: int = 0,
        all_reduce_min: Callable[[float], float] = float,
    ) -> None:
        self.step_count = 0
        self._progress = 0.0
        self._max_steps = planned_steps
        self._reserved_steps = reserved_steps + untimed_steps
        self._untimed_steps = untimed_steps
        self._all_reduce_min = all_reduce_min
        self._may_extend = workload.may_extend_last_stage and len(remaining_plans) == 1
        self._paused_seconds = 0.0
        self._timestamps: deque[float] = deque(maxlen=TIMING_WINDOW_STEPS * (1 + untimed_steps))
        self._run_deadline = workload.deadline or math.inf
        self._stage_deadline = self._run_deadline
        if workload.deadline is not None:
            # A stage may use up to twice its proportional time, so that a shortfall affects the
            # last stage. Truncating the earlier stages would bias the promotions.
            total_cost = sum(plan.training_cost for plan in remaining_plans)
            later_fraction = 1 - remaining_plans[0].training_cost / total_cost
            now = time.time()
            self._stage_deadline = now + (1 - later_fraction**2) * (workload.deadline - now)

    @property
    def remaining_fraction(self) -> float:
        """The fraction of the stage that has not run yet."""
        return 1 - self._progress

    @property
    def step_seconds(self) -> float:
        """The mean duration of the latest steps, or 0 until enough of them have been timed."""
        timestamps = self._timestamps
        if len(timestamps) < 2 + self._untimed_steps:
            return 0.0
        return (timestamps[-1] - timestamps[0]) / (len(timestamps) - 1)

    def start_step(self) -> float:
        """Count one step, and return the stage's progress in [0, 1] at the step's midpoint."""
        now = time.time()
        # The first steps select kernels or are only queued, so their durations are atypical.
        if self.step_count > self._untimed_steps:
            self._timestamps.append(now - self._paused_seconds)
        available_steps = self._all_reduce_min(self._estimate_available_steps(now))
        if self._may_extend and len(self._timestamps) == self._timestamps.maxlen:
            self._may_extend = False
            if self.step_count + available_steps < EXTENSION_THRESHOLD * self._max_steps:
                self._max_steps = round(MAX_EXTENSION_FACTOR * self._max_steps)
        remaining_steps = max(int(min(self._max_steps - self.step_count, available_steps)), 1)
        increment = self.remaining_fraction / remaining_steps
        midpoint = self._progress + increment / 2
        self._progress = 1.0 if remaining_steps == 1 else self._progress + increment
        self.step_count += 1
        return midpoint

    def record_pause(self, seconds: float) -> None:
        """Exclude `seconds` between two steps from the step duration."""
        self._paused_seconds += seconds

    def _estimate_available_steps(self, now: float) -> float:
        step_seconds = self.step_seconds
        if step_seconds <= 0:
            return math.inf
        stage_steps = (self._stage_deadline - now) / step_seconds - self._reserved_steps
        run_steps = (self._run_deadline - now) / step_seconds - self._reserved_steps
        min_steps = MIN_STEP_FRACTION * self._max_steps - self.step_count
        return max(stage_steps, min(min_steps, run_steps))
