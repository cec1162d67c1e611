"""Run one search: one searcher on one problem with one seed, under the scheduler of `run`."""

import json
import math
import time
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from typing import Any

from bubblenet.benchmark.problem import Problem
from bubblenet.benchmark.searchers import SearcherSpec
from bubblenet.config.schema import Config
from bubblenet.experiment.executor import SimulatedExecutor
from bubblenet.experiment.search_space import INITIAL_TRIAL_BUDGET
from bubblenet.search.schedulers.protocol import Budget, Job
from bubblenet.search.schedulers.simulation import JobEvaluation, report_evaluation
from bubblenet.search.schedulers.successive_halving import SuccessiveHalvingScheduler
from bubblenet.storage.comparison import SearchKey, SearchRecord

RECORDED_PACKAGES = ("bubblenet", "numpy", "optuna", "scipy")
MAX_RECORDED_ERRORS = 5
MAX_ERROR_LENGTH = 300


@dataclass(frozen=True)
class SearchSimulator:
    """Runs any search of a comparison. Each worker receives a copy."""

    problems: Mapping[str, Problem]  # By name.
    searchers: Mapping[str, SearcherSpec]  # By label.
    config: Config
    simulated_workers: int

    def run_search(
        self, key: SearchKey, heartbeat: Callable[[], float] = lambda: 0.0
    ) -> SearchRecord:
        """Run the search that `key` identifies on a simulated clock, and return its record."""
        problem = self.problems[key.task]
        seed = problem.first_seed + key.seed
        executor = SimulatedExecutor(self.config)
        scheduler = self._create_scheduler(problem, key.searcher, seed, executor.clock)
        recorder = _SearchRecorder(key, last_stage=len(problem.stage_costs) - 1)
        evaluation_seconds = 0.0

        def on_result(job: Job, evaluation: JobEvaluation) -> None:
            report_evaluation(scheduler, job, evaluation)
            recorder.add_evaluation(job, evaluation, executor.clock.now)

        with problem.open_evaluator(seed, scheduler, heartbeat) as evaluate:

            def evaluate_job(job: Job) -> JobEvaluation:
                nonlocal evaluation_seconds
                evaluation_start = time.perf_counter()
                heartbeat()
                evaluation = evaluate(job)
                evaluation_seconds += time.perf_counter() - evaluation_start
                return evaluation

            start_time = time.perf_counter()
            executor.run_schedule(scheduler, on_result, evaluate_job)
            searcher_seconds = time.perf_counter() - start_time - evaluation_seconds
        return recorder.finish_record(searcher_seconds)

    def _create_scheduler(
        self, problem: Problem, searcher_label: str, seed: int, clock: Callable[[], float]
    ) -> SuccessiveHalvingScheduler:
        config = self.config
        optimizer = self.searchers[searcher_label].create_optimizer(
            problem.space, config.trials or INITIAL_TRIAL_BUDGET, seed, starts=problem.starts
        )
        deadline = None if config.minutes is None else 60 * config.minutes
        return SuccessiveHalvingScheduler(
            optimizer,
            problem.stage_costs,
            Budget(config.trials, deadline, self.simulated_workers),
            clock,
            reduction_factor=config.stages.reduction,
            order=config.stages.order,
        )


class _SearchRecorder:
    """Accumulates the evaluations of one search into a `SearchRecord`."""

    def __init__(self, key: SearchKey, last_stage: int) -> None:
        self._record = SearchRecord(key=key, versions=_get_package_versions())
        self._last_stage = last_stage
        self._error_counts: Counter[str] = Counter()
        self._best_score = (math.inf, 0.0)  # (loss, tiebreak)
        self._best_params: dict[str, Any] | None = None

    def add_evaluation(self, job: Job, evaluation: JobEvaluation, finish_time: float) -> None:
        record = self._record
        record.trials.append(job.trial)
        record.stages.append(job.stage)
        record.losses.append(evaluation.loss)
        record.finish_times.append(finish_time)
        record.cost += evaluation.seconds
        if evaluation.loss is None:
            self._error_counts[_sanitize_error(str(evaluation.error))] += 1
            return
        score = (evaluation.loss, evaluation.tiebreak)
        if job.stage == self._last_stage and score < self._best_score:
            self._best_score = score
            self._best_params = job.params

    def finish_record(self, searcher_seconds: float) -> SearchRecord:
        record = self._record
        record.searcher_seconds = searcher_seconds
        record.errors = dict(self._error_counts.most_common(MAX_RECORDED_ERRORS))
        # A Choice may contain any object, and the record is stored as JSON.
        params_json = json.dumps(self._best_params, default=str)
        record.best_params = json.loads(params_json, parse_constant=str)
        return record


def _sanitize_error(message: str) -> str:
    """Return `message` as one line of valid UTF-8, truncated to `MAX_ERROR_LENGTH`."""
    return " ".join(message.split())[:MAX_ERROR_LENGTH].encode(errors="replace").decode()


@cache
def _get_package_versions() -> dict[str, str]:
    return {name: version(name) for name in RECORDED_PACKAGES}
