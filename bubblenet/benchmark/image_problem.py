"""The user's images as a search problem. It holds no test set."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from bubblenet.benchmark.problem import EvaluateFn, Problem
from bubblenet.config.layers import Settings
from bubblenet.config.resolved import ResolvedConfig
from bubblenet.data.manifest import Manifest
from bubblenet.errors import RunError
from bubblenet.experiment.preparation import PreparationContext, Scorer
from bubblenet.experiment.resume import MUTABLE_ON_RESUME
from bubblenet.experiment.search_space import build_optimizer
from bubblenet.experiment.task import get_task
from bubblenet.hardware import ScalingConfig
from bubblenet.report.formatting import format_split_size, list_data_notes
from bubblenet.report.terminal import Terminal
from bubblenet.search.schedulers import Job
from bubblenet.search.schedulers.simulation import JobEvaluation
from bubblenet.search.schedulers.successive_halving import SuccessiveHalvingScheduler
from bubblenet.storage.directories import RunDirectory
from bubblenet.storage.events import RunStarted
from bubblenet.storage.stages import get_checkpoint_name
from bubblenet.train.job_result import JobResult
from bubblenet.train.plan import plan_stages
from bubblenet.train.stage import try_run_stage
from bubblenet.train.train_step import limit_threads
from bubblenet.train.workload import Workload

# Stored keys of a comparison's setup. They must not change.
FITTED_DEFAULTS_KEY = "the fitted defaults"
DATA_DIGEST_KEY = "the digest of the images, labels and split"
# The prefixes of the settings that do not affect a search's result.
IGNORED_KEYS = (*MUTABLE_ON_RESUME, "ensemble.", "search.searcher", "search.options")


@dataclass(frozen=True, kw_only=True)
class ImageProblem(Problem):
    """A problem whose jobs train on the training images and score the validation images."""

    workload: Workload
    scaling_config: ScalingConfig
    scorer: Scorer

    @contextmanager
    def open_evaluator(
        self, seed: int, scheduler: SuccessiveHalvingScheduler, heartbeat: Callable[[], float]
    ) -> Iterator[EvaluateFn]:
        config = self.workload.config.model_copy(update={"seed": seed})
        device = torch.device(self.scaling_config.device)
        thread_count = self.scaling_config.cpus_per_worker
        with tempfile.TemporaryDirectory() as directory_name, limit_threads(thread_count):
            directory = Path(directory_name)
            workload = replace(self.workload, config=config, checkpoint_directory=directory)

            def evaluate_job(job: Job) -> JobEvaluation:
                required_keys = scheduler.get_required_checkpoints()
                required_paths = {directory / get_checkpoint_name(*key) for key in required_keys}
                for path in set(directory.iterdir()) - required_paths:
                    path.unlink()
                return self._score_result(job, try_run_stage(workload, job, device, heartbeat))

            yield evaluate_job

    def _score_result(self, job: Job, result: JobResult) -> JobEvaluation:
        if result.error_source == "system":
            raise RunError(f"{result.error}.")
        seconds = result.end_time - result.start_time
        warmup_seconds = result.warmup_seconds
        if self.workload.config.minutes is None:  # Planned costs make the search reproducible.
            seconds = self.stage_costs[job.stage]
            warmup_seconds = 0.0
        if result.validation_outputs is None:
            return JobEvaluation(None, seconds, error=result.error)
        score = self.scorer(result.validation_outputs)
        tiebreak = score.tiebreak_loss or 0.0
        return JobEvaluation(score.loss, seconds, tiebreak, warmup_seconds=warmup_seconds)


def create_image_problem(
    resolved: ResolvedConfig,
    manifest: Manifest,
    scaling_config: ScalingConfig,
    stored_setup: Settings,
    terminal: Terminal,
) -> tuple[ImageProblem, dict[str, bytes]]:
    """Prepare the data as `run` does. Return the problem, and its config.yaml and split.csv.

    `scaling_config` is that of one search. Sizes and epochs that were fitted to a measured speed
    come from `stored_setup`, because a second measurement would differ.
    """
    stored_defaults = stored_setup.get(FITTED_DEFAULTS_KEY, {})
    resolved = resolved.with_overrides(stored_defaults | resolved.settings)
    with tempfile.TemporaryDirectory() as directory_name:
        run_directory = RunDirectory(directory_name)
        journal = run_directory.open_journal()
        context = PreparationContext(resolved, scaling_config, run_directory, journal, terminal)
        prepared = get_task(resolved.config).prepare(manifest, context)
        paths = (run_directory.config, run_directory.split)
        files = {path.name: path.read_bytes() for path in paths}
    config = prepared.config
    (run_started,) = journal.get_events(RunStarted)
    costs = [plan.training_cost for plan in plan_stages(config)]
    problem = ImageProblem(
        name="images",
        space=build_optimizer(config).space,
        identity={
            DATA_DIGEST_KEY: run_started.data_digest,
            **{
                key: value
                for key, value in run_started.settings.items()
                if not key.startswith(IGNORED_KEYS)
            },
            FITTED_DEFAULTS_KEY: stored_defaults | run_started.defaults,
        },
        stage_costs=[cost / costs[0] for cost in costs],
        starts=config.search.starts,
        first_seed=config.seed,
        notes=[
            f"The loss is the {config.objective} objective on the validation set "
            f"({format_split_size(prepared.data_summary, 'val')}) at the last size. The best of "
            "many such losses is optimistic for every searcher, and all seeds share one split. "
            "The test set was not opened.",
            *list_data_notes(prepared.data_summary),
        ],
        workload=prepared.create_workload(Path()),
        scorer=prepared.scorer,
        scaling_config=scaling_config,
    )
    return problem, files
