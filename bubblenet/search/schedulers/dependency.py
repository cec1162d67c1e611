"""A scheduler for planned jobs, which may depend on each other's results."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from bubblenet.search.schedulers.protocol import Budget, Job
from bubblenet.search.space import Params

JobRequest = tuple[Params, float]  # A job's parameters, and its time limit in seconds.


class DependencyScheduler:
    """A `Scheduler` that runs the jobs that a plan requests. Each job is a single-stage trial.

    Args:
        get_requests: Returns the jobs whose dependencies are met, in descending priority. Requests
            for running or finished jobs are ignored.
        budget: The limits of the search. Only `worker_count` is enforced here.
        on_start: Called with each job before `start_next_job` returns it.

    Attributes:
        params: The parameters of every started or replayed job, by trial.
    """

    def __init__(
        self,
        get_requests: Callable[[], Iterable[JobRequest]],
        budget: Budget,
        on_start: Callable[[Job], None],
    ) -> None:
        self.budget = budget
        self.running_jobs: dict[int, Job] = {}
        self.params: dict[int, Params] = {}
        self._get_requests = get_requests
        self._on_start = on_start
        self._trials_by_key: dict[str, int] = {}
        self._finished_trials: set[int] = set()

    @property
    def has_job(self) -> bool:
        has_free_worker = len(self.running_jobs) < self.budget.worker_count
        return has_free_worker and bool(self._list_pending_requests())

    @property
    def is_done(self) -> bool:
        return not self.running_jobs and not self._list_pending_requests()

    def start_next_job(self, only_trial: int | None = None) -> Job | None:
        if only_trial is not None or not self.has_job:
            return None
        requests = self._list_pending_requests()
        if not requests:  # The deadline passed after `has_job` was evaluated.
            return None
        params, time_limit_seconds = requests[0]
        trial = self._trials_by_key.get(_to_key(params), len(self.params))
        job = Job(trial, 0, params, time_limit_seconds)
        self.replay_job(job)
        self.running_jobs[trial] = job
        self._on_start(job)
        return job

    def replay_job(self, job: Job) -> None:
        """Restore a job. If it does not finish, it starts again when the plan requests it."""
        self._trials_by_key[_to_key(job.params)] = job.trial
        self.params[job.trial] = job.params

    def finish_job(self, trial: int) -> None:
        self.running_jobs.pop(trial, None)
        self._finished_trials.add(trial)

    def discard_result(self, trial: int, stage: int = 0) -> None:
        """Discard an unusable result, so that its job can run again as a new trial."""
        key = _to_key(self.params[trial])
        if self._trials_by_key.get(key) == trial:
            del self._trials_by_key[key]

    def is_finished(self, params: Params) -> bool:
        return self._trials_by_key.get(_to_key(params)) in self._finished_trials

    def set_worker_count(self, worker_count: int) -> None:
        self.budget = replace(self.budget, worker_count=worker_count)

    def estimate_worker_demand(self) -> float:
        if self.is_done:
            return 0
        # Retain the current workers, because one running job may unblock many.
        return self.budget.worker_count + len(self._list_pending_requests())

    def _list_pending_requests(self) -> list[JobRequest]:
        started_trials = self._finished_trials | self.running_jobs.keys()
        return [
            (params, time_limit_seconds)
            for params, time_limit_seconds in self._get_requests()
            if self._trials_by_key.get(_to_key(params)) not in started_trials
        ]


def _to_key(params: Params) -> str:
    return repr(sorted(params.items()))
