"""The interface between a scheduler and the executor that runs its jobs."""

import math
from dataclasses import dataclass
from typing import Protocol

from bubblenet.search.space import Params


@dataclass(frozen=True)
class Job:
    """One stage of one trial.

    Attributes:
        trial: The trial's index.
        stage: The stage's index, which is the rung in successive halving.
        params: The trial's configuration.
        time_limit_seconds: A limit for a job that cannot derive one from the run's deadline.
    """

    trial: int
    stage: int
    params: Params
    time_limit_seconds: float = math.inf


@dataclass(frozen=True)
class Budget:
    """The resources of a search.

    Attributes:
        max_trials: The maximum number of trials, or None for no limit.
        deadline: The time on the scheduler's clock by which training must end, or None.
        worker_count: The number of available workers.
    """

    max_trials: int | None = None
    deadline: float | None = None
    worker_count: int = 1


class Scheduler(Protocol):
    """Decides which job runs next.

    Each implementation also has a `finish_job` method, whose arguments depend on what it needs to
    know about a result. The code that created the scheduler calls it, not the executor.

    Attributes:
        budget: The limits, with the current number of workers.
        running_jobs: The jobs that have started and not finished, by trial.
    """

    budget: Budget
    running_jobs: dict[int, Job]

    @property
    def has_job(self) -> bool:
        """Whether `start_next_job` would start a job now."""

    @property
    def is_done(self) -> bool:
        """Whether no job is running and none can start."""

    def start_next_job(self, only_trial: int | None = None) -> Job | None:
        """Mark the job with the highest priority as running, and return it.

        Returns None if no job can start now, or if `only_trial` is set and that job is not the
        next stage of `only_trial`.
        """

    def replay_job(self, job: Job) -> None:
        """Restore a job that started before a resume. If it did not finish, it can start again."""

    def discard_result(self, trial: int, stage: int) -> None:
        """Record that the output of a finished job is lost, so that no later job depends on it."""

    def set_worker_count(self, worker_count: int) -> None:
        """Update `budget.worker_count` after the worker pool has changed size."""

    def estimate_worker_demand(self) -> float:
        """Return the number of workers that the search could soon use, which may be infinite."""
