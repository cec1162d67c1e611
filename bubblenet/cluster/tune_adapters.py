"""Drive a scheduler through Ray Tune, with thin `Searcher` and `TrialScheduler` adapters."""

import logging
import math
import os
import time
from collections import Counter, deque
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Any
from unittest.mock import patch

import ray
from ray import tune
from ray.tune.experiment import Trial
from ray.tune.schedulers import FIFOScheduler, TrialScheduler
from ray.tune.search import Searcher

from bubblenet.cluster.trainable import StageTrainable
from bubblenet.cluster.worker_pool import WorkerPool
from bubblenet.errors import RunError
from bubblenet.search.schedulers.protocol import Job, Scheduler
from bubblenet.train.job_result import JobResult

logger = logging.getLogger(__name__)

MAX_ACTOR_FAILURES = 3  # Of the Tune actors that wait for one job.
GRACE_PERIOD_S = 45
MIN_PENDING_TRIALS = 8
MAX_PENDING_TRIALS = 64


class TuneSession:
    """The state that the adapters share. Tune may copy the adapters, but never this object."""

    def __init__(
        self,
        scheduler: Scheduler,
        on_result: Callable[[Job, JobResult], None],
        pool: WorkerPool,
    ) -> None:
        self.scheduler = scheduler
        self.on_result = on_result
        self.pool = pool
        self.jobs: dict[str, Job] = {}  # By Tune trial ID.
        self.error: Exception | None = None  # Raised by `PoolMonitorCallback`.
        self.actor_manager: Any = None

    def close(self) -> None:
        """Stop Tune's actors. After Ctrl-C Tune does not, and a notebook would keep them alive."""
        if self.actor_manager is not None:
            self.actor_manager.cleanup()

    def __deepcopy__(self, memo: dict[int, Any]) -> "TuneSession":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # A run resumes from the journal, not from Tune's snapshots.


class StageSearcher(Searcher):
    """Issues a Tune trial for each new candidate, late promotion and resumed stage."""

    def __init__(self, session: TuneSession) -> None:
        super().__init__()
        self._session = session
        self._orphaned_jobs: list[Job] = []
        self._actor_failure_counts: Counter[tuple[int, int]] = Counter()

    def suggest(self, trial_id: str) -> Any:
        scheduler = self._session.scheduler
        job = self._orphaned_jobs.pop() if self._orphaned_jobs else scheduler.start_next_job()
        if job is None:
            return None if scheduler.running_jobs else Searcher.FINISHED
        self._session.jobs[trial_id] = job
        return {"job": job}

    def on_trial_complete(
        self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False
    ) -> None:
        job = self._session.jobs.pop(trial_id, None)
        if job is None:
            return
        # The Tune actor died while it waited. The job continues, and a new trial will wait for it.
        self._orphaned_jobs.append(job)
        self._actor_failure_counts[job.trial, job.stage] += 1
        if self._actor_failure_counts[job.trial, job.stage] == MAX_ACTOR_FAILURES:
            self._session.error = RunError(
                f"The Tune actor for trial {job.trial}, stage {job.stage} failed "
                f"{MAX_ACTOR_FAILURES} times. See run.log. Rerun the command to resume."
            )

    def save(self, checkpoint_path: str) -> None:
        """Save nothing, since the journal holds the state."""


class StageScheduler(FIFOScheduler):
    """Continues a trial at the next stage, or stops it.

    It never pauses a trial: `StageSearcher` issues a late promotion as a new trial instead.
    """

    def __init__(self, session: TuneSession) -> None:
        super().__init__()
        self._session = session
        self._pending_trials: deque[Trial] = deque()

    def on_trial_add(self, tune_controller: Any, trial: Trial) -> None:
        self._pending_trials.append(trial)
        self._session.actor_manager = tune_controller._tune_controller._actor_manager

    def choose_trial_to_run(self, tune_controller: Any) -> Trial | None:
        """Return the oldest pending trial. The base class scans all past trials on every call."""
        while self._pending_trials and self._pending_trials[0].status != Trial.PENDING:
            self._pending_trials.popleft()
        return self._pending_trials[0] if self._pending_trials else None

    def on_trial_result(self, tune_controller: Any, trial: Trial, result: dict[str, Any]) -> str:
        session = self._session
        job = session.jobs.pop(trial.trial_id)
        try:
            session.on_result(job, result["job_result"])
            promotion = session.scheduler.start_next_job(only_trial=job.trial)
        except Exception as error:  # Raised from here, Tune would wrap it in a TuneError.
            session.error = error
            return TrialScheduler.STOP
        session.pool.job_queue.discard_result.remote(job.trial, job.stage)
        if promotion is None:
            return TrialScheduler.STOP
        session.jobs[trial.trial_id] = promotion
        return TrialScheduler.CONTINUE


class StopTuningError(Exception):
    """Exits Tune's loop without its final snapshot of every trial, which nothing would read."""


class PoolMonitorCallback(tune.Callback):
    """Maintains the worker pool at each step of Tune's loop, and ends the loop."""

    def __init__(self, session: TuneSession, deadline: float | None) -> None:
        self._session = session
        self._abort_time = (deadline or math.inf) + GRACE_PERIOD_S

    def on_step_end(self, iteration: int, trials: list[Trial], **info: Any) -> None:
        scheduler = self._session.scheduler
        pool = self._session.pool
        if self._session.error is not None:
            raise self._session.error
        # A job meets the deadline unless it hangs or has no worker.
        if time.time() > self._abort_time:
            logger.warning("Abandoned overdue jobs: %s", list(scheduler.running_jobs.values()))
            raise StopTuningError
        if scheduler.is_done:
            raise StopTuningError
        pool.reconcile_workers(scheduler.estimate_worker_demand)
        scheduler.set_worker_count(max(len(pool), 1))
        # Tune would otherwise poll ten times a second, on a core that a worker needs.
        if not scheduler.has_job:
            wait_ref = pool.job_queue.wait_for_result.remote(len(scheduler.running_jobs))
            ray.wait([wait_ref], timeout=GRACE_PERIOD_S)


def run_tuner(
    scheduler: Scheduler,
    on_result: Callable[[Job, JobResult], None],
    pool: WorkerPool,
    worker_count: int,
    deadline: float | None,
    storage_path: str,
) -> None:
    """Start `pool`, run every job of `scheduler` on it, and pass each result to `on_result`.

    Jobs that are still running `GRACE_PERIOD_S` after `deadline` are abandoned.
    """
    max_pending_trials = min(max(worker_count, MIN_PENDING_TRIALS), MAX_PENDING_TRIALS)
    environment = {
        "RAY_AIR_NEW_OUTPUT": "0",  # The new output engine prints a banner even at verbose=0.
        "TUNE_DISABLE_SIGINT_HANDLER": "1",  # Otherwise Ctrl-C looks like the end of the search.
        "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
        "TUNE_GLOBAL_CHECKPOINT_S": "86400",
        "TUNE_MAX_PENDING_TRIALS_PG": str(max_pending_trials),
    }
    with (
        patch.dict(os.environ, environment),
        closing(TuneSession(scheduler, on_result, pool)) as session,
        suppress(StopTuningError),
    ):
        pool.start_workers(scheduler.estimate_worker_demand())
        scheduler.set_worker_count(max(len(pool), 1))
        _create_tuner(session, storage_path, deadline).fit()


def _create_tuner(session: TuneSession, storage_path: str, deadline: float | None) -> tune.Tuner:
    # Train reserves the workers' CPUs separately from the trial's, so a trial must not hold a CPU.
    # A fraction of the head node's resource also keeps the trial off nodes that may be lost.
    resources = tune.PlacementGroupFactory([{"node:__internal_head__": 0.0001}])
    trainable = tune.with_parameters(StageTrainable, job_queue=session.pool.job_queue)
    return tune.Tuner(
        tune.with_resources(trainable, resources),
        tune_config=tune.TuneConfig(
            search_alg=StageSearcher(session),
            scheduler=StageScheduler(session),
            num_samples=-1,
            reuse_actors=True,
            trial_dirname_creator=lambda trial: trial.trial_id,
        ),
        run_config=tune.RunConfig(
            name="tune",
            storage_path=storage_path,
            verbose=0,
            progress_reporter=tune.CLIReporter(),  # The notebook reporter would clear the cell.
            callbacks=[PoolMonitorCallback(session, deadline)],
            checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
        ),
    )
