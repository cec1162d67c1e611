"""The cost model of successive halving, and the scheduler's use of measured durations."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bubblenet.search import Float, Space, create
from bubblenet.search.schedulers import Budget
from bubblenet.search.schedulers.cost import count_trials_per_rung
from bubblenet.search.schedulers.simulation import JobEvaluation, SimulatedClock, simulate_search
from bubblenet.search.schedulers.successive_halving import SuccessiveHalvingScheduler

# On an H100, a last stage takes 4.5 s, and cuDNN autotuning adds 24 s to each worker's first one.
STEADY_SECONDS = [0.9, 2.0, 4.5]
WARMUP_SECONDS = 24.0


def create_scheduler(relative_costs, budget, clock, **options):
    optimizer = create("random", Space(x=Float(0, 1)), budget=30, seed=0)
    return SuccessiveHalvingScheduler(optimizer, relative_costs, budget, clock, **options)


def run_search(deadline, worker_count, evaluate_job, start_time=0.0):
    """Return the finished jobs, and the time at which the last of them ended."""
    clock = SimulatedClock()
    clock.now = start_time
    scheduler = create_scheduler([1, 4.7, 15], Budget(None, deadline, worker_count), clock)
    results = simulate_search(scheduler, clock, lambda job: evaluate_job(job, clock.now))
    jobs = [job for job, _ in results]
    return jobs, clock.now


def count_trials_after_warmup(is_warmup_reported):
    started_counts = Counter()

    def evaluate_job(job, now):
        started_counts[job.stage] += 1
        warmup_seconds = WARMUP_SECONDS if started_counts[job.stage] <= 2 else 0.0
        return JobEvaluation(
            job.params["x"],
            STEADY_SECONDS[job.stage] + warmup_seconds,
            warmup_seconds=warmup_seconds if is_warmup_reported else 0.0,
        )

    jobs, _ = run_search(225, 2, evaluate_job, start_time=38)
    return sum(job.stage == 0 for job in jobs)


@pytest.mark.parametrize(
    ("trial_count", "reduction", "expected"),
    [(27, 3, [27, 9, 3]), (5, 2, [5, 2.5, 1.25]), (4, 3, [4, 4 / 3, 1]), (4, 1, [4, 4, 4])],
)
def test_count_trials_per_rung_divides_by_reduction_down_to_one(trial_count, reduction, expected):
    assert count_trials_per_rung(trial_count, 3, reduction) == expected


@pytest.mark.parametrize(
    ("order", "job_counts"),
    [("promote", [8, 3, 1]), ("search_first", [8, 1, 1]), ("all", [8, 9, 9])],
)
def test_remaining_seconds_sums_cost_of_unfinished_jobs(order, job_counts):
    scheduler = create_scheduler([1, 10, 100], Budget(9), SimulatedClock(), order=order)
    assert scheduler.estimate_remaining_seconds() is None
    scheduler.finish_job(scheduler.start_next_job().trial, 0.5, seconds=1)
    expected = job_counts[0] + 10 * job_counts[1] + 100 * job_counts[2]
    assert scheduler.estimate_remaining_seconds() == expected


@pytest.mark.parametrize(("window_size", "expected"), [(1, 2), (2, 6)])
def test_cost_window_size_limits_averaged_durations(window_size, expected):
    scheduler = create_scheduler([1], Budget(3), SimulatedClock(), cost_window_size=window_size)
    for seconds in (10, 2):
        scheduler.finish_job(scheduler.start_next_job().trial, 0.5, seconds)
    assert scheduler.estimate_remaining_seconds() == expected


def test_scheduler_continues_sampling_after_reported_warmup():
    assert count_trials_after_warmup(is_warmup_reported=True) >= 80


def test_scheduler_recovers_from_unreported_warmup():
    assert count_trials_after_warmup(is_warmup_reported=False) >= 10


@given(st.integers(120, 3000), st.integers(1, 4), st.floats(1, 4))
def test_scheduler_runs_until_deadline_after_slow_start(deadline, worker_count, slowdown):
    def evaluate_job(job, now):
        seconds = [0.02, 0.1, 0.3][job.stage] * deadline
        if now < 0.4 * deadline:
            seconds *= slowdown
        return JobEvaluation(job.params["x"], min(seconds, 0.9999 * (deadline - now)))

    _, end_time = run_search(deadline, worker_count, evaluate_job)
    assert 0.92 * deadline <= end_time <= deadline


@pytest.mark.parametrize(("reserved_seconds", "has_job"), [(0, True), (19.5, False)])
def test_scheduler_starts_no_job_in_reserved_time(reserved_seconds, has_job):
    clock = SimulatedClock()
    scheduler = create_scheduler([1], Budget(deadline=30), clock)
    job = scheduler.start_next_job()
    clock.now = 10
    scheduler.finish_job(job.trial, 0.5, 10, reserved_seconds=reserved_seconds)
    assert scheduler.has_job == has_job
