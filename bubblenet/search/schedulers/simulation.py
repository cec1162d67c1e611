"""Discrete-event simulation of a scheduler, which tests hours on many workers in seconds."""

import heapq
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from bubblenet.search.schedulers.protocol import Job, Scheduler
from bubblenet.search.schedulers.successive_halving import SuccessiveHalvingScheduler


@dataclass(frozen=True)
class JobEvaluation:
    """The result of a simulated job."""

    loss: float | None  # None if the job failed.
    seconds: float  # The simulated time for which the job occupies its worker.
    tiebreak: float = 0.0
    error: str | None = None
    warmup_seconds: float = 0.0  # The one-time cost that is included in `seconds`.


class SimulatedClock:
    """A callable that returns the simulated time in seconds."""

    def __init__(self) -> None:
        self.now = 0.0

    def __call__(self) -> float:
        return self.now


def iterate_finished_jobs(
    scheduler: Scheduler,
    clock: SimulatedClock,
    evaluate: Callable[[Job], JobEvaluation],
) -> Iterator[tuple[Job, JobEvaluation]]:
    """Yield jobs in order of simulated end time, with `clock` set to that time.

    A job is evaluated when it starts and yielded when it ends. Scheduling takes no simulated
    time, and a job that would end after the budget's deadline is never yielded. `scheduler` must
    read `clock`, and the caller must report each evaluation to it before requesting the next.
    """
    deadline = math.inf if scheduler.budget.deadline is None else scheduler.budget.deadline
    running_jobs: list[tuple[float, int, Job, JobEvaluation]] = []  # A heap, by end time.
    sequence_numbers = itertools.count()
    while True:
        while job := scheduler.start_next_job():
            evaluation = evaluate(job)
            end_time = clock.now + evaluation.seconds
            heapq.heappush(running_jobs, (end_time, next(sequence_numbers), job, evaluation))
        if not running_jobs or running_jobs[0][0] > deadline:
            return
        clock.now, _, job, evaluation = heapq.heappop(running_jobs)
        yield job, evaluation


def report_evaluation(
    scheduler: SuccessiveHalvingScheduler, job: Job, evaluation: JobEvaluation
) -> None:
    """Report a finished job to `scheduler`."""
    scheduler.finish_job(
        job.trial,
        evaluation.loss,
        evaluation.seconds,
        tiebreak=evaluation.tiebreak,
        warmup_seconds=evaluation.warmup_seconds,
    )


def simulate_search(
    scheduler: SuccessiveHalvingScheduler,
    clock: SimulatedClock,
    evaluate: Callable[[Job], JobEvaluation],
) -> Iterator[tuple[Job, JobEvaluation]]:
    """Run `iterate_finished_jobs`, and report each job to `scheduler` before yielding it."""
    for job, evaluation in iterate_finished_jobs(scheduler, clock, evaluate):
        report_evaluation(scheduler, job, evaluation)
        yield job, evaluation
