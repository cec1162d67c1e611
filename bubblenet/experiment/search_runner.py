"""The journal-backed search: every job and result is recorded before anything acts on it."""

import logging
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from bubblenet.errors import RunError
from bubblenet.experiment.callbacks.base import Callback
from bubblenet.experiment.clock import RunClock
from bubblenet.experiment.executor import Executor
from bubblenet.experiment.preparation import PreparedData
from bubblenet.search.schedulers import Budget, Job
from bubblenet.search.schedulers.protocol import Scheduler
from bubblenet.search.space import Params
from bubblenet.storage.backend import StorageError
from bubblenet.storage.directories import RunDirectory
from bubblenet.storage.events import (
    CheckpointLost,
    RunAborted,
    SearchEnded,
    StageFinished,
    StageStarted,
    TestOpened,
)
from bubblenet.storage.journal import Journal
from bubblenet.storage.stages import StageKey
from bubblenet.train.checkpoints import CorruptCheckpointError, deserialize_checkpoint
from bubblenet.train.job_result import JobResult
from bubblenet.train.workload import Workload

logger = logging.getLogger(__name__)

MAX_INITIAL_FAILURES = 5  # Abort after this many failures with one cause and no success.
# Reserved from --minutes for stopping Ray, fitting the ensemble and writing the results.
FINALIZATION_TIME_S = 10.0
FINALIZATION_TIME_FRACTION = 0.005
FIGURES_TIME_S = 4.0
# A further margin, because finalisation takes longer on a slow machine.
MAX_MARGIN_S = 6.0
MAX_MARGIN_FRACTION = 0.02

SchedulerT = TypeVar("SchedulerT", bound=Scheduler)
DataT = TypeVar("DataT", bound=PreparedData)


@dataclass(frozen=True)
class RunContext:
    """The storage, clock, executor and observers of one run."""

    run_directory: RunDirectory
    journal: Journal
    clock: RunClock
    executor: Executor
    callbacks: Sequence[Callback] = ()

    def record_test_opening(self) -> None:
        """Append a `TestOpened` event. Pass this to `SealedTestSet.open`."""
        self.journal.append(TestOpened(elapsed_seconds=self.clock()))

    def count_test_openings(self) -> int:
        return len(self.journal.get_events(TestOpened))


class SearchRunner(ABC, Generic[SchedulerT, DataT]):
    """Records a scheduler's jobs and results, and restores them from the journal.

    A subclass supplies the scheduler and selects the ensemble's candidates.

    Attributes:
        history: Each finished stage, with its values for `columns`.
    """

    def __init__(self, prepared: DataT, context: RunContext) -> None:
        self.prepared = prepared
        self.context = context
        self.config = prepared.config
        self.history: list[tuple[StageFinished, Params]] = []
        self._stage_files = context.run_directory.stages
        self._stored_results: dict[StageKey, StageFinished] = {}  # Those whose files are kept.
        self._has_success = False
        self._finalization_seconds = FINALIZATION_TIME_S + prepared.finalization_seconds
        if self.config.report.figures:
            self._finalization_seconds += FIGURES_TIME_S
        worker_count = context.executor.scaling_config.worker_count
        budget = Budget(self.config.trials, self._compute_deadline(), worker_count)
        self.scheduler = self._create_scheduler(budget)
        self._replay_journal()
        self._stage_files.delete_all_except(self._stored_results)
        for callback in context.callbacks:
            callback.on_restore(self)

    @property
    @abstractmethod
    def columns(self) -> list[str]:
        """The parameter columns of trials.csv."""

    @abstractmethod
    def select_members(self) -> list[StageFinished]:
        """Return the results that are candidates for the ensemble."""

    @abstractmethod
    def describe_plan(self) -> dict[str, str]:
        """Return lines that describe the search, by title."""

    @abstractmethod
    def describe_running_jobs(self) -> str:
        """Return a status line, or an empty string if no job is running."""

    @abstractmethod
    def estimate_remaining_seconds(self) -> float | None:
        """Return the time until the run ends, or None if it is unknown."""

    def describe_result(self, result: StageFinished) -> str:
        """Return a title for a result that is not a rung of successive halving."""
        return ""

    @abstractmethod
    def _create_scheduler(self, budget: Budget) -> SchedulerT:
        """Return a new scheduler that calls `_record_start` for each job."""

    @abstractmethod
    def _update_scheduler(self, result: StageFinished) -> Params:
        """Report `result` to the scheduler, and return its values for `columns`."""

    @abstractmethod
    def _get_required_keys(self) -> set[StageKey]:
        """Return the stages whose files may still be used."""

    @property
    def results(self) -> list[StageFinished]:
        return [result for result, _ in self.history]

    @property
    def has_ended(self) -> bool:
        """Whether the journal records the end of the search, under a budget at least this large."""
        for event in reversed(self.context.journal.events):
            if isinstance(event, StageStarted):
                return False
            if isinstance(event, SearchEnded):
                limits = [(self.config.minutes, event.minutes), (self.config.trials, event.trials)]
                return all((new or math.inf) <= (old or math.inf) for new, old in limits)
        return False

    def create_workload(self) -> Workload:
        workload = self.prepared.create_workload(self._stage_files.checkpoints.location)
        deadline = self.scheduler.budget.deadline
        if deadline is None:
            return workload
        return replace(workload, deadline=self.context.clock.to_wall_time(deadline))

    def check_files(self) -> None:
        """Raise InputError if a required checkpoint or prediction file was deleted."""
        self._stage_files.check_files_exist(self._stored_results)

    def start_search(self) -> None:
        for callback in self.context.callbacks:
            callback.on_search_start(self)

    def record_result(self, job: Job, job_result: JobResult) -> None:
        """Score and journal a job's result.

        Raises:
            StorageError: The job failed because of storage or the network.
            RunError: The first `MAX_INITIAL_FAILURES` jobs failed with the same cause.
        """
        if job_result.error_source == "system":
            logger.error("%s\n%s", job_result.error, job_result.error_traceback)
            raise StorageError(job_result.error)
        if job_result.error_source == "checkpoint":
            self.record_lost_checkpoint(job.trial, job.stage - 1, str(job_result.error))
            return
        result = self._create_event(job, job_result)
        outputs = job_result.validation_outputs
        if outputs is None:
            size = self.config.format_size(result.size)
            details = job_result.error_traceback or job_result.error
            logger.error("Trial %d failed at %s:\n%s", job.trial, size, details)
        else:
            self._stage_files.save_predictions((job.trial, job.stage), outputs)
            score = self.prepared.scorer(outputs)
            result.loss, result.tiebreak_loss, result.secondary_metric = score
        self.context.journal.append(result)
        for key in self._apply_result(result):
            self._stage_files.delete(key)
        for callback in self.context.callbacks:
            callback.on_stage_end(self, *self.history[-1])
        if self._is_failing_repeatedly():
            raise self._abort_run()

    def record_lost_checkpoint(self, trial: int, stage: int, cause: str) -> None:
        """Continue without the corrupt files of a stage."""
        event = CheckpointLost(elapsed_seconds=self.context.clock(), trial=trial, stage=stage)
        self.context.journal.append(event)
        self._discard_result((trial, stage))
        self._stage_files.delete((trial, stage))
        for callback in self.context.callbacks:
            callback.on_checkpoint_lost(self, event, cause)

    def end_search(self) -> None:
        """Record the end of the search. Raise RunError if no job succeeded."""
        if not self._has_success:
            raise self._abort_run()
        event = SearchEnded(
            elapsed_seconds=self.context.clock(),
            minutes=self.config.minutes,
            trials=self.config.trials,
        )
        self.context.journal.append(event)

    def load_intact_members(self) -> tuple[list[StageFinished], NDArray[np.float64]]:
        """Return `select_members()` and their validation outputs, replacing corrupt members."""
        while members := self.select_members():
            outputs = []
            for member in members:
                try:
                    outputs.append(self._load_verified_outputs((member.trial, member.stage)))
                except CorruptCheckpointError as error:
                    self.record_lost_checkpoint(member.trial, member.stage, str(error))
                    break
            else:
                return members, np.array(outputs)
        raise RunError(
            f"Every checkpoint in {self.context.run_directory.storage.location} is corrupt. Check "
            "that storage, and then extend the run with a larger budget or use a new --out."
        )

    def _load_verified_outputs(self, key: StageKey) -> NDArray[np.float64]:
        deserialize_checkpoint(self._stage_files.read_checkpoint(key))
        outputs = self._stage_files.load_predictions(key)
        if outputs is None:
            raise CorruptCheckpointError("its validation predictions cannot be read")
        return outputs

    def _compute_deadline(self) -> float | None:
        """Return the elapsed seconds by which training must end."""
        if self.config.minutes is None:
            return None
        time_limit = 60 * self.config.minutes
        margin = min(MAX_MARGIN_S, MAX_MARGIN_FRACTION * time_limit)
        return time_limit * (1 - FINALIZATION_TIME_FRACTION) - self._finalization_seconds - margin

    def _replay_journal(self) -> None:
        for event in self.context.journal.events:
            if isinstance(event, StageStarted):
                self.scheduler.replay_job(Job(event.trial, event.stage, event.params))
            elif isinstance(event, StageFinished):
                self._apply_result(event)
            elif isinstance(event, CheckpointLost):
                self._discard_result((event.trial, event.stage))

    def _record_start(self, job: Job) -> None:
        event = StageStarted(
            elapsed_seconds=self.context.clock(),
            trial=job.trial,
            stage=job.stage,
            params=job.params,
        )
        self.context.journal.append(event)
        for callback in self.context.callbacks:
            callback.on_stage_start(self, event)

    def _create_event(self, job: Job, job_result: JobResult) -> StageFinished:
        clock = self.context.clock
        elapsed_seconds = clock()
        return StageFinished(
            elapsed_seconds=elapsed_seconds,
            start_seconds=min(job_result.start_time - clock.to_wall_time(0), elapsed_seconds),
            trial=job.trial,
            stage=job.stage,
            size=self.config.stages.sizes[job.stage],
            completed_fraction=job_result.completed_fraction,
            extra_cpu_ratio=job_result.extra_cpu_ratio,
            warmup_seconds=job_result.warmup_seconds,
            reserved_seconds=job_result.reserved_seconds,
            curves=job_result.curves,
            metadata=job_result.metadata,
            error=job_result.error,
        )

    def _apply_result(self, result: StageFinished) -> set[StageKey]:
        """Update the state, and return the stages whose files are no longer needed."""
        self.history.append((result, self._update_scheduler(result)))
        if result.error is None:
            self._has_success = True
            self._stored_results[result.trial, result.stage] = result
        obsolete_keys = self._stored_results.keys() - self._get_required_keys()
        for key in obsolete_keys:
            del self._stored_results[key]
        return obsolete_keys

    def _discard_result(self, key: StageKey) -> None:
        self.scheduler.discard_result(*key)
        self._stored_results.pop(key, None)

    def _is_failing_repeatedly(self) -> bool:
        if self._has_success or len(self.history) < MAX_INITIAL_FAILURES:
            return False
        # Numbers, such as the size of a failed allocation, differ between trials with one cause.
        recent_results = self.results[-MAX_INITIAL_FAILURES:]
        return len({re.sub(r"[\d.]+", "", result.error or "") for result in recent_results}) == 1

    def _abort_run(self) -> RunError:
        self.context.journal.append(RunAborted(elapsed_seconds=self.context.clock()))
        if not self.history:
            return RunError(
                "The time limit expired before any candidate was trained. "
                "Rerun the command with a larger --minutes."
            )
        run_directory = self.context.run_directory
        log_location = run_directory.storage.get_location(run_directory.log.name)
        return RunError(
            f"Every stage so far has failed ({len(self.history)}), the last with: "
            f"{self.results[-1].error}\nThe tracebacks are in {log_location}. "
            "Fix the cause and rerun the command, which restarts the run."
        )
