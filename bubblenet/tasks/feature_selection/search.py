"""The search that selects deep features, and fits classical models to the best of them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray

from bubblenet.data.manifest import format_items
from bubblenet.ensembles.members import FeatureMember
from bubblenet.errors import RunError
from bubblenet.experiment.search_runner import RunContext, SearchRunner
from bubblenet.metrics.scores import Probabilities
from bubblenet.report.formatting import format_count
from bubblenet.search.schedulers import Budget
from bubblenet.search.schedulers.dependency import DependencyScheduler
from bubblenet.search.space import Params
from bubblenet.storage.events import SearchEnded, StageFinished
from bubblenet.storage.stages import StageKey
from bubblenet.tasks.classification.explanations import MAX_EXAMPLE_COUNT
from bubblenet.tasks.classification.preparation import PreparedImages
from bubblenet.tasks.feature_selection.feature_cache import FeatureCache
from bubblenet.tasks.feature_selection.plan import SelectionPlan
from bubblenet.tasks.feature_selection.sampling import MAX_SAMPLE_SIZE
from bubblenet.tasks.feature_selection.settings import Features
from bubblenet.tasks.feature_selection.step import SELECTED_FEATURES, FeatureStep
from bubblenet.tasks.feature_selection.summary import summarize_selection
from bubblenet.train.checkpoints import CorruptCheckpointError, deserialize_checkpoint
from bubblenet.train.features.heads import get_head_type
from bubblenet.train.workload import Workload

if TYPE_CHECKING:
    from bubblenet.tasks.classification.finalization import OpenedTestSet

COLUMNS = ["step", "networks", "selection", "classifier", "kept", "cost"]
MAX_DISPLAYED_JOBS = 2


class FeatureSelectionSearch(SearchRunner[DependencyScheduler, PreparedImages]):
    """Runs a `SelectionPlan`, and implements `ClassifierSearch` with its classical models."""

    def __init__(self, prepared: PreparedImages, context: RunContext) -> None:
        self._settings = prepared.config.get_section(Features)
        self._end_events = context.journal.get_events(SearchEnded)
        self._last_end_seconds = max((e.elapsed_seconds for e in self._end_events), default=0.0)
        super().__init__(prepared, context)
        # The SVM is the model, unless `ensemble.method` says how to combine it with the baselines.
        self.eligible_count = 1 if self.config.ensemble.method == "auto" else None
        # Retry failed and truncated jobs: the cause may be fixed, or the budget may be larger.
        for result in self.results:
            is_before_end = result.elapsed_seconds <= self._last_end_seconds
            if result.error is not None or (result.completed_fraction < 1 and is_before_end):
                self.scheduler.discard_result(result.trial)

    @property
    def columns(self) -> list[str]:
        return COLUMNS

    @property
    def has_ended(self) -> bool:
        return super().has_ended and bool(self.select_members())

    def create_workload(self) -> Workload:
        # The SVM may finish after the deadline, because the run has no model without it.
        return replace(super().create_workload(), grace_seconds=60 * (self.config.minutes or 0))

    def end_search(self) -> None:
        if self._has_success and not self.select_members():
            errors = [result.error for result in self.results if result.error]
            cause = errors[-1] if errors else "the time limit expired"
            raise RunError(
                f"The SVM was not fitted: {cause}. Finished steps are kept. Fix the cause or "
                "increase --minutes, and rerun the command."
            )
        super().end_search()

    def select_members(self) -> list[StageFinished]:
        steps = [s for s in self._plan.get_join_steps() if s.selection == SELECTED_FEATURES]
        results = list(map(self._plan.get_result, steps))
        has_svm = bool(results) and results[0] is not None
        return list(filter(None, results)) if has_svm else []

    def create_member(self, result: StageFinished) -> FeatureMember:
        step = self._get_step(result)
        return FeatureMember(
            trial=result.trial,
            stage=result.stage,
            size=result.size,
            preprocess=self.config.preprocess,
            extractors={name: self._open_cache(name).extractor_path.name for name in step.networks},
            classifier=step.classifier,
            kernel=self._settings.kernel,
        )

    def load_intact_members(self) -> tuple[list[StageFinished], Probabilities]:
        """Also copy the joined networks' weights to the checkpoint directory."""
        for network in self._plan.kept_networks:
            path = self._open_cache(network).extractor_path
            self._stage_files.checkpoints.write(path.name, path.read_bytes())
        return super().load_intact_members()

    def predict_members(
        self, results: Sequence[StageFinished], rows: NDArray[np.int64], use_workers: bool = False
    ) -> tuple[Probabilities, list[float]]:
        """Predict in this process, from the features that the workers have cached."""
        caches = map(self._open_cache, self._plan.kept_networks)
        features = np.hstack([cache.load_or_extract_features()[rows] for cache in caches])
        kernel = self._settings.kernel
        probabilities = []
        for result in results:
            head_type = get_head_type(self._get_step(result).classifier, kernel)
            head = head_type(self._load_checkpoint(result), kernel)
            probabilities.append(head.predict_probabilities(features))
        return np.array(probabilities), [self._plan.get_inference_milliseconds()] * len(results)

    def build_summary_entries(self, test_set: "OpenedTestSet | None") -> dict[str, Any]:
        predictions_by_trial = {}
        if test_set is not None:
            join_results = filter(None, map(self._plan.get_result, self._plan.get_join_steps()))
            results = list(filter(self._verify_checkpoint, join_results))
            probabilities, _ = self.predict_members(results, test_set.rows)
            predictions_by_trial = {
                result.trial: test_set.ground_truth.with_probabilities(member_probabilities)
                for result, member_probabilities in zip(results, probabilities, strict=True)
            }
        return summarize_selection(self._plan, self.config, predictions_by_trial)

    def describe_plan(self) -> dict[str, str]:
        networks = format_items(self._plan.networks, 5)
        optimizers = list(dict.fromkeys(step.selection for step in self._plan.selection_steps))
        mask_count = self._settings.population * self._settings.iterations
        selection = f"{mask_count:,} masks from {format_items(optimizers, 10)}"
        return {
            "Features": f"{networks}, at up to {self.config.stages.sizes[0]} px",
            "Selection": selection if optimizers else "none",
        }

    def describe_running_jobs(self) -> str:
        steps = [str(FeatureStep(**job.params)) for job in self.scheduler.running_jobs.values()]
        return "; ".join(steps[:MAX_DISPLAYED_JOBS])

    def describe_result(self, result: StageFinished) -> str:
        step = self._get_step(result)
        if result.error:
            return str(step)
        return f"{step}, {format_count(result.metadata['kept'], 'feature')}"

    def estimate_remaining_seconds(self) -> float | None:
        deadline = self.scheduler.budget.deadline
        if deadline is None:
            return None
        return max(deadline - self.context.clock(), 0) + self._finalization_seconds

    def _create_scheduler(self, budget: Budget) -> DependencyScheduler:
        config = self.config
        fit_time_ratio = max(len(self.prepared.data.train) / MAX_SAMPLE_SIZE, 1) ** 2
        explained_count = 0
        if config.open_test:
            example_count = 2 * MAX_EXAMPLE_COUNT
            explained_count = min(config.report.grad_cam + example_count, len(self.prepared.test))
        # Resuming with a smaller budget discards no result.
        trial_limits = [budget.max_trials or 0, *(event.trials or 0 for event in self._end_events)]
        self._plan = SelectionPlan(
            config,
            replace(budget, max_trials=max(trial_limits)),
            self.context.clock,
            self._record_start,
            fit_time_ratio,
            explained_count,
            self._last_end_seconds,
        )
        return self._plan.scheduler

    def _update_scheduler(self, result: StageFinished) -> Params:
        step = self._plan.record_result(result)
        values = step.params | result.metadata | {"networks": "+".join(step.networks)}
        return {column: values[column] for column in COLUMNS if column in values}

    def _discard_result(self, key: StageKey) -> None:
        super()._discard_result(key)
        self._plan.discard_result(key[0])

    def _get_required_keys(self) -> set[StageKey]:
        results = self._stored_results
        return {key for key, result in results.items() if self._get_step(result).step == "join"}

    def _get_step(self, result: StageFinished) -> FeatureStep:
        return FeatureStep(**self.scheduler.params[result.trial])

    def _open_cache(self, network: str) -> FeatureCache:
        return FeatureCache(self.create_workload(), network, torch.device("cpu"))

    def _load_checkpoint(self, result: StageFinished) -> dict[str, torch.Tensor]:
        content = self._stage_files.read_checkpoint((result.trial, result.stage))
        return deserialize_checkpoint(content)

    def _verify_checkpoint(self, result: StageFinished) -> bool:
        """Return whether the checkpoint is intact. If it is not, record its loss."""
        try:
            self._load_checkpoint(result)
        except CorruptCheckpointError as error:
            self.record_lost_checkpoint(result.trial, result.stage, str(error))
            return False
        return True
