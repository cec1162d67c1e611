"""Asynchronous successive halving (ASHA; Li et al., 2020), extended with a deadline.

The same scheduler drives Ray Tune, the local loop and the simulator.
"""

import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Literal

from bubblenet.search.optimizer import Optimizer
from bubblenet.search.schedulers.cost import count_trials_per_rung
from bubblenet.search.schedulers.protocol import Budget, Job
from bubblenet.search.schedulers.rungs import MAX_PROMOTION_QUEUE_SIZE, Rungs


class SuccessiveHalvingScheduler:
    """A `Scheduler` that gives each free worker a new trial, a promotion or no job.

    It implements asynchronous successive halving with one rung per stage. With a deadline, it
    stops sampling in time for the best trials to finish the last stage. To resume a search, call
    `replay_job` and `finish_job` with the recorded jobs and results, in their original order.

    Args:
        optimizer: Proposes the trials, and receives the result of every stage.
        relative_costs: The expected cost of each stage in any unit. Measured times replace it.
        budget: The limits of the search. `max_trials`, `deadline` or both must be set.
        clock: Returns the current time in seconds, on the same scale as `budget.deadline`.
        reduction_factor: Each rung promotes its best 1/`reduction_factor` trials.
        order: "promote" interleaves promotions with sampling. "search_first" promotes only the
            best trial, after sampling has ended. "all" runs every stage of every trial.
        workers_per_stage: The number of workers that a job of each stage occupies. Defaults to 1.
        on_start: Called with each new job before `start_next_job` returns it.
        initial_promotion_count: New trials take priority until there are enough of them for this
            many promotions. The best of only three trials is rarely good, and its later stages
            would cost as much as a dozen new trials.
        min_sampling_fraction: With a deadline, the minimum fraction of worker time for stage 0.
        min_time_fraction_promotion: A trial is promoted only if this fraction of its remaining
            stages fits before the deadline. The trainer shortens the stages to fit.
        min_time_fraction_new_rung: The first promotion to a rung requires only this fraction of
            that one stage, so that even a short search reaches the last stage.
        cost_window_size: The number of latest results from which a stage's cost is estimated, so
            that the estimate follows the machine's load.
        max_queue_size: The number of trials per rung that stay eligible for promotion. It bounds
            the number of checkpoints to retain, and is ignored if `order` is "all".

    Raises:
        ValueError: If `budget` has neither `max_trials` nor `deadline`.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        relative_costs: Sequence[float],
        budget: Budget,
        clock: Callable[[], float],
        *,
        reduction_factor: int = 3,
        order: Literal["promote", "search_first", "all"] = "promote",
        workers_per_stage: Sequence[int] = (),
        on_start: Callable[[Job], None] = lambda job: None,
        initial_promotion_count: int = 4,
        min_sampling_fraction: float = 0.1,
        min_time_fraction_promotion: float = 0.6,
        min_time_fraction_new_rung: float = 0.15,
        cost_window_size: int = 12,
        max_queue_size: int = MAX_PROMOTION_QUEUE_SIZE,
    ) -> None:
        if budget.max_trials is None and budget.deadline is None:
            raise ValueError(f"budget must set max_trials, deadline or both, got {budget}.")
        stage_count = len(relative_costs)
        if order == "all":
            reduction_factor = 1
            max_queue_size = optimizer.budget
        self.optimizer = optimizer
        self.budget = budget
        self.rungs = Rungs(stage_count, reduction_factor, max_queue_size)
        self.running_jobs: dict[int, Job] = {}
        # Jobs that started before a resume and did not finish, by trial.
        self.interrupted_jobs: dict[int, Job] = {}
        self.initial_promotion_count = initial_promotion_count
        self.min_sampling_fraction = min_sampling_fraction
        self.min_time_fraction_promotion = min_time_fraction_promotion
        self.min_time_fraction_new_rung = min_time_fraction_new_rung
        self._relative_costs = relative_costs
        self._clock = clock
        self._order = order
        self._on_start = on_start
        self._workers_per_stage = workers_per_stage or [1] * stage_count
        # The workers that running jobs occupy or wait for.
        self._allocated_worker_count = 0
        # The following lists are indexed by stage. Seconds exclude warm-up, and a shortened job
        # counts as its completed fraction.
        self._total_seconds = [0.0] * stage_count
        self._completed_job_counts = [0.0] * stage_count
        self._reserved_seconds = [0.0] * stage_count
        self._recent_timings: list[deque[tuple[float, float]]] = [
            deque(maxlen=cost_window_size) for _ in range(stage_count)
        ]

    @property
    def has_job(self) -> bool:
        return self._select_job() is not None

    @property
    def is_done(self) -> bool:
        return not self.running_jobs and self._select_job() is None

    @property
    def _trial_count(self) -> int:
        """The number of trials so far, which is also the index of the next one."""
        return len(self.optimizer.candidates)

    def start_next_job(self, only_trial: int | None = None) -> Job | None:
        selection = self._select_job()
        if selection is None:
            return None
        trial, stage = selection
        if only_trial not in (None, trial):
            return None
        self._allocated_worker_count += self._workers_per_stage[stage]
        if trial in self.interrupted_jobs:
            return self.running_jobs.setdefault(trial, self.interrupted_jobs.pop(trial))
        if stage == 0:
            self.optimizer.budget = self.estimate_trial_count()
            self.optimizer.ask()
        else:
            self.rungs.dequeue_trial(trial, stage)
        job = Job(trial, stage, self.optimizer.candidates[trial].params)
        self.running_jobs[trial] = job
        self._on_start(job)
        return job

    def replay_job(self, job: Job) -> None:
        if job.stage == 0:
            self.optimizer.adopt(job.params)
        else:
            self.rungs.dequeue_trial(job.trial, job.stage)
        self.interrupted_jobs[job.trial] = job

    def finish_job(
        self,
        trial: int,
        loss: float | None,
        seconds: float,
        *,
        tiebreak: float = 0.0,
        completed_fraction: float = 1.0,
        warmup_seconds: float = 0.0,
        reserved_seconds: float = 0.0,
    ) -> None:
        """Record the result of the trial's current job.

        Args:
            trial: The trial's index.
            loss: The validation loss, or None if the job failed.
            seconds: The job's duration.
            tiebreak: A secondary loss, which orders trials with equal `loss`.
            completed_fraction: The fraction of the planned steps that was trained.
            warmup_seconds: The part of `seconds` that was a one-off cost. Estimates exclude it.
            reserved_seconds: The time to reserve for test predictions at this stage's size.
        """
        job = self._remove_job(trial)
        self.optimizer.tell(self.optimizer.candidates[trial], loss, job.stage)
        self.rungs.record_result(trial, job.stage, loss, tiebreak)
        if loss is not None:
            steady_seconds = max(seconds - warmup_seconds, 0.0)
            self._total_seconds[job.stage] += steady_seconds
            self._completed_job_counts[job.stage] += completed_fraction
            self._recent_timings[job.stage].append((steady_seconds, completed_fraction))
            self._reserved_seconds[job.stage] = reserved_seconds

    def discard_result(self, trial: int, stage: int) -> None:
        """Cancel the trial's promotion from `stage`. The optimizer keeps the reported loss."""
        job = self.running_jobs.get(trial) or self.interrupted_jobs.get(trial)
        if job is not None and job.stage == stage + 1:
            self._remove_job(trial)
        self.rungs.dequeue_trial(trial, stage + 1)

    def set_worker_count(self, worker_count: int) -> None:
        self.budget = replace(self.budget, worker_count=worker_count)

    def estimate_worker_demand(self) -> float:
        interrupted_demand = sum(
            self._workers_per_stage[job.stage] for job in self.interrupted_jobs.values()
        )
        demand = self._allocated_worker_count + interrupted_demand + max(self._workers_per_stage)
        if not (self._has_trials_left() and self._has_time_to_sample()):
            return demand
        remaining_trials = (self.budget.max_trials or math.inf) - self._trial_count
        return demand + remaining_trials * self._workers_per_stage[0]

    def get_required_checkpoints(self) -> set[tuple[int, int]]:
        """Return the (trial, stage) of each checkpoint that a current or future job may use."""
        jobs = [*self.running_jobs.values(), *self.interrupted_jobs.values()]
        in_use = {(job.trial, stage) for job in jobs for stage in (job.stage - 1, job.stage)}
        return self.rungs.get_queued_results() | in_use

    def estimate_trial_count(self) -> int:
        """Estimate the total number of trials in the search, from the timings so far."""
        stage_seconds = self._estimate_stage_seconds()
        if self.budget.deadline is None or stage_seconds is None:
            return self.budget.max_trials or max(self._trial_count + 1, self.optimizer.budget)
        # This is the marginal cost of a trial, so it has no minimum of one trial per rung.
        promotion_rate = 0.0 if self._order == "search_first" else 1 / self.rungs.reduction_factor
        worker_seconds_per_trial = sum(
            seconds * self._workers_per_stage[stage] * promotion_rate**stage
            for stage, seconds in enumerate(stage_seconds)
        )
        sampling_seconds = self._compute_sampling_deadline(stage_seconds) - self._clock()
        new_trial_count = math.ceil(
            self.budget.worker_count * sampling_seconds / worker_seconds_per_trial
        )
        trial_count = self._trial_count + max(new_trial_count, 1)
        return min(trial_count, self.budget.max_trials or trial_count)

    def estimate_remaining_seconds(self) -> float | None:
        """Estimate the time until training ends. Returns None with no deadline and no timings."""
        stage_seconds = self._estimate_stage_seconds()
        max_trials = self.budget.max_trials
        if stage_seconds is None or max_trials is None:
            return None if self.budget.deadline is None else max(self._get_available_seconds(), 0)
        # "search_first" promotes one trial, which is a reduction by the number of trials.
        reduction = max_trials if self._order == "search_first" else self.rungs.reduction_factor
        job_counts = count_trials_per_rung(max_trials, len(stage_seconds), reduction)
        remaining_seconds = 0.0
        for stage, seconds in enumerate(stage_seconds):
            remaining_jobs = max(job_counts[stage] - self._completed_job_counts[stage], 0)
            worker_demand = remaining_jobs * self._workers_per_stage[stage]
            remaining_seconds += seconds * math.ceil(worker_demand / self.budget.worker_count)
        return max(min(remaining_seconds, self._get_available_seconds()), 0)

    def _remove_job(self, trial: int) -> Job:
        if trial not in self.running_jobs:
            return self.interrupted_jobs.pop(trial)
        job = self.running_jobs.pop(trial)
        self._allocated_worker_count -= self._workers_per_stage[job.stage]
        return job

    def _select_job(self) -> tuple[int, int] | None:
        """Return the (trial, stage) with the highest priority, or None if no job can start."""
        # One free worker is enough to start a multi-worker job. No other job then starts until
        # the allocation falls below the number of workers.
        has_free_worker = self._allocated_worker_count < self.budget.worker_count
        if self._get_available_seconds() <= 0 or not has_free_worker:
            return None
        for job in self.interrupted_jobs.values():
            if job.stage == 0 or self._has_time_for_promotion(job.stage):
                return job.trial, job.stage
        feasible_stages = [
            stage
            for stage in reversed(range(1, self.rungs.stage_count))
            if self.rungs.get_next_trial(stage) is not None and self._has_time_for_promotion(stage)
        ]
        promotable_stages = []
        if self._order != "search_first":
            promotable_stages = list(filter(self.rungs.is_promotable, feasible_stages))
        min_trial_count = self.initial_promotion_count * self.rungs.reduction_factor
        prefers_sampling = not promotable_stages or self._trial_count < min_trial_count
        if prefers_sampling and self._has_trials_left() and self._has_time_to_sample():
            return self._trial_count, 0
        stages = promotable_stages or self._select_final_promotions(feasible_stages)
        if not stages:
            return self._select_backfill_job()
        trial = self.rungs.get_next_trial(stages[0])
        assert trial is not None
        return trial, stages[0]

    def _select_backfill_job(self) -> tuple[int, int] | None:
        """Use the time before the deadline to train one more candidate for the ensemble.

        The trainer shortens the stage to fit.
        """
        stage_seconds = self._estimate_stage_seconds()
        if self.running_jobs or self._order != "promote":
            return None
        if stage_seconds is None or not self._has_trials_left():
            return None
        for stage in reversed(range(len(stage_seconds))):
            trial = self.rungs.get_next_trial(stage) if stage else self._trial_count
            if stage == len(stage_seconds) - 1:
                min_seconds = self.min_time_fraction_new_rung * stage_seconds[stage]
            else:
                min_seconds = self.min_time_fraction_promotion * stage_seconds[stage]
            if trial is not None and self._get_available_seconds() >= min_seconds:
                return trial, stage
        return None

    def _select_final_promotions(self, feasible_stages: list[int]) -> list[int]:
        """Return the stages to promote to after sampling has ended, in descending priority."""
        if feasible_stages and self._order == "search_first":
            # Promote only the best trial. If it fails at a later stage, promote the next best.
            if self.running_jobs:
                return []
            has_final_result = self.rungs.has_successful_result(self.rungs.stage_count - 1)
            needs_new_trial = self.rungs.is_next_trial_best(1) or not has_final_result
            return [stage for stage in feasible_stages if stage > 1 or needs_new_trial]
        priority_stages = [
            stage
            for stage in feasible_stages
            if self.rungs.is_next_trial_best(stage) or self._is_new_rung(stage)
        ]
        if priority_stages:
            return priority_stages
        # If the deadline ended sampling, promote any trial, so that no worker idles until the end.
        return feasible_stages if self._has_trials_left() else []

    def _has_trials_left(self) -> bool:
        max_trials = self.budget.max_trials or math.inf
        return self._trial_count < max_trials and not self.optimizer.exhausted

    def _has_time_to_sample(self) -> bool:
        stage_seconds = self._estimate_stage_seconds()
        if stage_seconds is None:
            return True
        return self._clock() < self._compute_sampling_deadline(stage_seconds)

    def _compute_sampling_deadline(self, stage_seconds: list[float]) -> float:
        """Return the last time at which a new trial could finish every stage.

        It is extended if stage 0 would get less than `min_sampling_fraction` of the worker time.
        """
        if self.budget.deadline is None:
            return math.inf
        used_worker_seconds = [
            seconds * worker_count
            for seconds, worker_count in zip(
                self._total_seconds, self._workers_per_stage, strict=True
            )
        ]
        worker_count = self.budget.worker_count
        available_seconds = self._get_available_seconds()
        total_worker_seconds = sum(used_worker_seconds) + worker_count * available_seconds
        deficit = self.min_sampling_fraction * total_worker_seconds - used_worker_seconds[0]
        return self._clock() + max(available_seconds - sum(stage_seconds), deficit / worker_count)

    def _has_time_for_promotion(self, stage: int) -> bool:
        remaining_stage_seconds = (self._estimate_stage_seconds() or [])[stage:]
        # Apply the lower threshold only to the first promotion to a rung, when no job is running.
        # That trial is then the best of all results, and can use the idle workers' CPUs. One more
        # shortened stage is better than unused time.
        if self._is_new_rung(stage) and not self.running_jobs:
            min_seconds = self.min_time_fraction_new_rung * sum(remaining_stage_seconds[:1])
        else:
            min_seconds = self.min_time_fraction_promotion * sum(remaining_stage_seconds)
        return self._get_available_seconds() >= min_seconds

    def _is_new_rung(self, stage: int) -> bool:
        """Return whether `stage` has no successful result, and no job runs at or above it."""
        if self.rungs.has_successful_result(stage):
            return False
        return all(job.stage < stage for job in self.running_jobs.values())

    def _get_available_seconds(self) -> float:
        """Return the time until the deadline, minus the time reserved for test predictions."""
        if self.budget.deadline is None:
            return math.inf
        return self.budget.deadline - max(self._reserved_seconds) - self._clock()

    def _estimate_stage_seconds(self) -> list[float] | None:
        """Estimate each stage's duration, or return None until stage 0 has been timed.

        A stage without timings is scaled from the previous stage by `relative_costs`.
        """
        if not self._completed_job_counts[0]:
            return None
        stage_seconds: list[float] = []
        for stage, timings in enumerate(self._recent_timings):
            if timings:
                seconds, job_count = map(sum, zip(*timings, strict=True))
                stage_seconds.append(max(seconds / job_count, 1e-9))
            else:
                previous_cost, cost = self._relative_costs[stage - 1 : stage + 1]
                stage_seconds.append(stage_seconds[-1] * cost / previous_cost)
        return stage_seconds
