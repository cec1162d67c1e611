import heapq
import math
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bubblenet.search import Choice, Float, Space, create
from bubblenet.search.schedulers import Budget
from bubblenet.search.schedulers.successive_halving import SuccessiveHalvingScheduler

STAGE_SECONDS = [1.0, 4.0, 12.0]


class FakeExecutor:
    """Runs a scheduler on a simulated clock. A job's loss is its `x`, or NaN if it fails."""

    def __init__(self, budget, seed=0, space=None, is_failure=lambda job: False, **options):
        optimizer = create("random", space or Space(x=Float(0, 1)), budget=20, seed=seed)
        self.now = 0.0
        self.idle_seconds = 0.0
        self.finished_jobs = []
        self.finish_times = []
        self.is_failure = is_failure
        self.scheduler = SuccessiveHalvingScheduler(
            optimizer, STAGE_SECONDS, budget, lambda: self.now, **options
        )

    def compute_loss(self, job):
        return math.nan if self.is_failure(job) else job.params["x"]

    def run_jobs(self, max_results=math.inf):
        running_jobs = []  # A heap, by end time.
        while len(self.finished_jobs) < max_results:
            while job := self.scheduler.start_next_job():
                heapq.heappush(running_jobs, (self.now + STAGE_SECONDS[job.stage], job.trial, job))
            if not running_jobs:
                break
            idle_worker_count = self.scheduler.budget.worker_count - len(running_jobs)
            end_time, _, job = heapq.heappop(running_jobs)
            self.idle_seconds += idle_worker_count * (end_time - self.now)
            self.now = end_time
            self.scheduler.finish_job(job.trial, self.compute_loss(job), STAGE_SECONDS[job.stage])
            self.finished_jobs.append(job)
            self.finish_times.append(end_time)
        return self

    def list_jobs(self, stage):
        return [job for job in self.finished_jobs if job.stage == stage]

    def get_best_job(self, stage):
        return min(self.list_jobs(stage), key=self.compute_loss)


@given(st.integers(1, 60), st.integers(1, 8), st.sampled_from(["promote", "search_first"]))
def test_scheduler_promotes_best_trial_through_every_stage(trial_count, worker_count, order):
    budget = Budget(trial_count, worker_count=worker_count)
    executor = FakeExecutor(budget, seed=trial_count, order=order).run_jobs()
    assert executor.scheduler.is_done
    assert len(executor.list_jobs(0)) == trial_count
    assert executor.get_best_job(2).params == executor.get_best_job(0).params
    stage_counts = Counter()
    for job in executor.finished_jobs:
        assert job.stage == stage_counts[job.trial]
        stage_counts[job.trial] += 1


def test_scheduler_saturates_thousand_workers_until_deadline():
    deadline = 10 * sum(STAGE_SECONDS)
    executor = FakeExecutor(Budget(deadline=deadline, worker_count=1000)).run_jobs()
    busy_seconds = sum(STAGE_SECONDS[job.stage] for job in executor.finished_jobs)
    assert busy_seconds > 0.9 * 1000 * deadline


def test_scheduler_starts_no_job_while_all_workers_are_allocated():
    executor = FakeExecutor(Budget(40, worker_count=4), workers_per_stage=[1, 2, 4])
    scheduler = executor.scheduler
    max_stage = 0
    while not scheduler.is_done:
        allocated_count = sum(2**job.stage for job in scheduler.running_jobs.values())
        if job := scheduler.start_next_job():
            assert allocated_count < 4
            max_stage = max(max_stage, job.stage)
        else:
            oldest_job = next(iter(scheduler.running_jobs.values()))
            scheduler.finish_job(oldest_job.trial, executor.compute_loss(oldest_job), 1.0)
    assert max_stage == 2


def test_scheduler_uses_added_workers():
    scheduler = FakeExecutor(Budget(5, worker_count=1)).scheduler
    assert scheduler.start_next_job()
    assert not scheduler.start_next_job()
    scheduler.set_worker_count(9)
    assert len(list(iter(scheduler.start_next_job, None))) == 4


def test_worker_demand_decreases_after_sampling_ends():
    scheduler = FakeExecutor(Budget(5, worker_count=1)).scheduler
    assert scheduler.estimate_worker_demand() >= 5
    scheduler.set_worker_count(9)
    assert len(list(iter(scheduler.start_next_job, None))) == 5
    for trial in range(4):
        scheduler.finish_job(trial, trial, 1.0)
    assert scheduler.estimate_worker_demand() == 2


def test_scheduler_promotes_one_third_of_trials_asynchronously():
    executor = FakeExecutor(Budget(270, worker_count=4)).run_jobs()
    get_index = executor.finished_jobs.index
    assert 80 <= len(executor.list_jobs(1)) <= 110
    assert 25 <= len(executor.list_jobs(2)) <= 45
    assert get_index(executor.list_jobs(1)[0]) >= 12
    assert get_index(executor.list_jobs(2)[0]) < get_index(executor.list_jobs(0)[-1]) / 4
    assert executor.idle_seconds < 0.05 * 4 * executor.now


def test_search_first_order_promotes_one_trial_after_sampling():
    executor = FakeExecutor(Budget(12, worker_count=3), order="search_first").run_jobs()
    assert [job.stage for job in executor.finished_jobs] == [0] * 12 + [1, 2]


@pytest.mark.parametrize("order", ["promote", "search_first"])
def test_scheduler_promotes_next_trial_after_best_trial_fails(order):
    best_trial = FakeExecutor(Budget(2), order=order).run_jobs().get_best_job(0).trial
    executor = FakeExecutor(
        Budget(2), order=order, is_failure=lambda job: (job.trial, job.stage) == (best_trial, 1)
    ).run_jobs()
    assert [job.trial for job in executor.list_jobs(2)] == [1 - best_trial]


def test_scheduler_never_promotes_failed_trial():
    budget = Budget(30, worker_count=2)
    executor = FakeExecutor(budget, is_failure=lambda job: job.params["x"] < 0.9).run_jobs()
    assert executor.list_jobs(1)
    assert all(job.params["x"] >= 0.9 for job in executor.list_jobs(1))


@given(st.integers(30, 400), st.integers(1, 6))
def test_scheduler_finishes_close_to_deadline(deadline, worker_count):
    budget = Budget(deadline=deadline, worker_count=worker_count)
    executor = FakeExecutor(budget, seed=deadline).run_jobs()
    assert executor.list_jobs(2)
    assert deadline - STAGE_SECONDS[0] <= executor.now
    # Unlike the trainer, FakeExecutor does not shorten a stage to fit. Only a last stage that runs
    # with no other job may start with less than 60% of its duration available.
    assert executor.now <= deadline + 0.85 * STAGE_SECONDS[-1]
    assert sorted(executor.finish_times)[-2] <= deadline + 0.4 * sum(STAGE_SECONDS[1:])


def test_scheduler_stops_sampling_when_space_is_exhausted():
    space = Space(x=Choice([0.1, 0.2, 0.3]))
    executor = FakeExecutor(Budget(50, worker_count=2), space=space).run_jobs()
    assert sorted(job.params["x"] for job in executor.list_jobs(0)) == [0.1, 0.2, 0.3]


@pytest.mark.parametrize(("options", "queue_size"), [({}, 6), ({"max_queue_size": 1}, 1)])
def test_scheduler_bounds_required_checkpoints(options, queue_size):
    executor = FakeExecutor(Budget(600, worker_count=2), **options).run_jobs(max_results=700)
    assert len(executor.scheduler.get_required_checkpoints()) <= 2 * queue_size + 2 * 2


def test_replayed_scheduler_repeats_only_interrupted_jobs():
    original = FakeExecutor(Budget(12, worker_count=2)).run_jobs(max_results=7)
    resumed = FakeExecutor(Budget(12, worker_count=2))
    interrupted_jobs = list(original.scheduler.running_jobs.values())
    started_jobs = original.finished_jobs + interrupted_jobs
    for job in sorted(started_jobs, key=lambda job: (job.stage, job.trial)):
        resumed.scheduler.replay_job(job)
        if job in original.finished_jobs:
            loss = original.compute_loss(job)
            resumed.scheduler.finish_job(job.trial, loss, STAGE_SECONDS[job.stage])
    resumed.run_jobs()
    assert all(job in resumed.finished_jobs for job in interrupted_jobs)
    assert not any(job in resumed.finished_jobs for job in original.finished_jobs)
    assert len(original.list_jobs(0)) + len(resumed.list_jobs(0)) == 12


def test_scheduler_promotes_only_best_trial_under_short_deadline():
    executor = FakeExecutor(Budget(deadline=9, worker_count=3)).run_jobs()
    trial_count = len(executor.list_jobs(0))
    assert trial_count >= 3
    assert executor.finished_jobs[trial_count:] == executor.list_jobs(1) + executor.list_jobs(2)
    assert [job.trial for job in executor.list_jobs(1)] == [executor.get_best_job(0).trial]
    assert len(executor.list_jobs(2)) == 1


def test_scheduler_requires_trial_limit_or_deadline():
    with pytest.raises(ValueError, match="max_trials, deadline or both"):
        FakeExecutor(Budget())


@pytest.mark.parametrize(("promotion_count", "expected"), [(1, 3), (6, 18)])
def test_initial_promotion_count_delays_first_promotion(promotion_count, expected):
    executor = FakeExecutor(Budget(30), initial_promotion_count=promotion_count).run_jobs()
    assert [job.stage for job in executor.finished_jobs].index(1) == expected


def test_min_sampling_fraction_reserves_time_for_first_stage():
    executor = FakeExecutor(Budget(deadline=20), min_sampling_fraction=0.5).run_jobs()
    assert len(executor.list_jobs(0)) >= 10


def test_full_time_fractions_prevent_deadline_overrun():
    budget = Budget(deadline=9)
    options = {"min_time_fraction_promotion": 1, "min_time_fraction_new_rung": 1}
    assert FakeExecutor(budget).run_jobs().now > 9
    assert FakeExecutor(budget, **options).run_jobs().now <= 9
