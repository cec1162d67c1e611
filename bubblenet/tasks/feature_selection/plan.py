"""Plan the jobs of feature selection and their time limits. This imports neither Ray nor torch."""

import math
from collections.abc import Callable, Iterator
from itertools import product

from bubblenet.config.schema import Config
from bubblenet.search.schedulers import Budget, Job
from bubblenet.search.schedulers.dependency import DependencyScheduler, JobRequest
from bubblenet.storage.events import StageFinished
from bubblenet.tasks.feature_selection.settings import Features
from bubblenet.tasks.feature_selection.step import (
    ALL_FEATURES,
    ANOVA_FILTER,
    CONTROL_SELECTIONS,
    RANDOM_MASK,
    SELECTED_FEATURES,
    FeatureStep,
)

BASELINE_CLASSIFIERS = ("linear_svm", "nearest_neighbours", "linear_discriminant", "decision_tree")
EXTRACTION_TIME_FRACTION = 0.6
FIRST_EXTRACTION_TIME_FRACTION = 0.9  # Larger, because every other job depends on a network.
MIN_SELECTION_TIME_S = 3.0
# A join or control job takes a fixed overhead, plus a multiple of one network's SVM time.
JOB_OVERHEAD_S = 1.0
SVM_FITS_PER_JOB = 2.5


class SelectionPlan:
    """The dependency graph of a feature-selection run.

    Each network's features are extracted, each (optimizer, network) pair searches for a mask, and
    then the selected features of the best networks are joined.

    Args:
        config: The run's configuration.
        budget: The limits of the search. `max_trials` limits the number of pairs.
        clock: Returns the run's elapsed seconds.
        on_start: Called with each job before it starts.
        fit_time_ratio: The time to fit on all training images, over the time to fit on the sample.
        explained_count: The number of images that the networks process for Grad-CAM afterwards.
        start_seconds: The elapsed seconds at which an extended search restarted.

    Attributes:
        scheduler: The scheduler that runs the jobs.
        selection_steps: One step for each pair.
        networks: The backbones that the plan uses.
        best_results: The result with the lowest cost, for each extracted network.
    """

    def __init__(
        self,
        config: Config,
        budget: Budget,
        clock: Callable[[], float],
        on_start: Callable[[Job], None],
        fit_time_ratio: float = 1.0,
        explained_count: int = 0,
        start_seconds: float = 0.0,
    ) -> None:
        self.scheduler = DependencyScheduler(self._generate_requests, budget, on_start)
        self._settings = config.get_section(Features)
        self._clock = clock
        self._fit_time_ratio = fit_time_ratio
        self._explained_count = explained_count
        self._start_seconds = start_seconds
        backbones = self._settings.backbones
        pairs = list(product(config.searcher_names, backbones))[: budget.max_trials]
        self.selection_steps = [
            FeatureStep("select", [network], optimizer) for optimizer, network in pairs
        ]
        self.networks = list(dict.fromkeys(network for _, network in pairs)) or backbones
        self.best_results: dict[str, StageFinished] = {}
        self._successful_results: dict[str, StageFinished] = {}  # By the step's `repr`.

    @property
    def extracted_networks(self) -> list[str]:
        return [network for network in self.networks if network in self.best_results]

    @property
    def kept_networks(self) -> list[str]:
        """The networks to join, best first. If none exceeds `features.keep_above`, the best one."""
        ranked_networks = sorted(
            self.extracted_networks, key=lambda network: _get_cost(self.best_results[network])
        )
        accurate_networks = [
            network
            for network in ranked_networks
            if self.best_results[network].metadata["accuracy"] > self._settings.keep_above
        ]
        return (accurate_networks or ranked_networks[:1])[: self._settings.keep]

    def record_result(self, result: StageFinished) -> FeatureStep:
        """Finish the job of `result`, and return its step."""
        self.scheduler.finish_job(result.trial)
        step = FeatureStep(**self.scheduler.params[result.trial])
        if result.error is not None:
            return step
        previous_result = self.get_result(step)
        if not previous_result or result.completed_fraction >= previous_result.completed_fraction:
            self._successful_results[repr(step)] = result
        if step.step == "extract":
            self.best_results.setdefault(step.networks[0], result)
        elif step.step == "select":
            # Compare in the plan's order, so that ties do not depend on which job finished first.
            network_steps = [s for s in self.selection_steps if s.networks == step.networks]
            results = filter(None, map(self.get_result, network_steps))
            self.best_results[step.networks[0]] = min(results, key=_get_cost, default=result)
        return step

    def get_result(self, step: FeatureStep) -> StageFinished | None:
        """Return the most complete successful result of `step`, if any."""
        return self._successful_results.get(repr(step))

    def discard_result(self, trial: int) -> None:
        self._successful_results = {
            key: result for key, result in self._successful_results.items() if result.trial != trial
        }

    def get_extraction_step(self, network: str) -> FeatureStep:
        return FeatureStep("extract", [network], ALL_FEATURES)

    def get_control_steps(self, network: str) -> list[FeatureStep]:
        """Return the steps that build baseline masks of the size of the network's best mask."""
        if not self.selection_steps:
            return []
        masks = [self.best_results[network].metadata["mask"]]
        return [
            FeatureStep("control", [network], selection, masks=masks)
            for selection in (RANDOM_MASK, ANOVA_FILTER)
        ]

    def get_join_steps(self) -> list[FeatureStep]:
        """Return the steps for the SVM on the selected features, its controls and the baselines."""
        networks = self.kept_networks
        if not networks:
            return []
        masks = [self.best_results[network].metadata["mask"] for network in networks]
        models = [(SELECTED_FEATURES, "svm")]
        if self.selection_steps:
            models += [(selection, "svm") for selection in CONTROL_SELECTIONS]
        models += [(SELECTED_FEATURES, classifier) for classifier in BASELINE_CLASSIFIERS]
        return [
            FeatureStep("join", networks, selection, classifier, masks)
            for selection, classifier in models
        ]

    def get_inference_milliseconds(self) -> float:
        """Return the time per image of all kept networks together."""
        steps = map(self.get_extraction_step, self.kept_networks)
        results = filter(None, map(self.get_result, steps))
        return sum(result.metadata["milliseconds"] for result in results)

    def _generate_requests(self) -> Iterator[JobRequest]:
        """Yield the jobs whose dependencies are met, in descending priority."""
        scheduler = self.scheduler
        now = self._clock()
        deadline = scheduler.budget.deadline or math.inf
        running_steps = [FeatureStep(**job.params) for job in scheduler.running_jobs.values()]
        extraction_limits = self._compute_extraction_limits(now, deadline)
        for network, time_limit_seconds in extraction_limits.items():
            yield self.get_extraction_step(network).params, time_limit_seconds

        available_networks = {*self.best_results, *extraction_limits}
        pending_steps = [
            step
            for step in self.selection_steps
            if step.networks[0] in available_networks and not scheduler.is_finished(step.params)
        ]
        remaining_seconds = deadline - self._estimate_final_seconds() - now
        if remaining_seconds >= MIN_SELECTION_TIME_S and (pending_steps or extraction_limits):
            # Selections run in rounds of one job per worker. A running job counts as half done.
            job_count = max(len(pending_steps) - len(running_steps) / 2, 1)
            round_count = math.ceil(job_count / scheduler.budget.worker_count)
            time_limit_seconds = max(remaining_seconds / round_count, MIN_SELECTION_TIME_S)
            for step in pending_steps:
                if step.networks[0] in self.best_results:
                    yield step.params, time_limit_seconds
        elif not any(step.step == "select" for step in running_steps):
            for step in self._list_final_steps(now, deadline):
                yield step.params, math.inf

    def _compute_extraction_limits(self, now: float, deadline: float) -> dict[str, float]:
        """Return the time limit in seconds of each network that can still be extracted."""
        total_seconds = deadline - self._start_seconds
        time_limits = {}
        for network in self.networks:
            is_first = not self.best_results and network == self.networks[0]
            fraction = FIRST_EXTRACTION_TIME_FRACTION if is_first else EXTRACTION_TIME_FRACTION
            seconds = self._start_seconds + fraction * total_seconds - now
            is_finished = self.scheduler.is_finished(self.get_extraction_step(network).params)
            if seconds > 0 and not is_finished:
                time_limits[network] = seconds
        return time_limits

    def _list_final_steps(self, now: float, deadline: float) -> list[FeatureStep]:
        """Return the join and control steps, or only the SVM's step if no time remains."""
        steps = self.get_join_steps()
        for network in self.extracted_networks:
            steps += self.get_control_steps(network)
        has_time = now < deadline - self._estimate_grad_cam_seconds()
        return steps if has_time else steps[:1]

    def _estimate_final_seconds(self) -> float:
        """Return the time to reserve for the join steps, the control steps and Grad-CAM."""
        svm_seconds = [result.metadata["seconds"] for result in self.best_results.values()] or [0.0]
        fit_seconds = SVM_FITS_PER_JOB * sum(svm_seconds) / len(svm_seconds)
        join_seconds = JOB_OVERHEAD_S + fit_seconds * self._fit_time_ratio * len(self.kept_networks)
        control_seconds = JOB_OVERHEAD_S + fit_seconds
        control_count = 2 * len(self.best_results)
        total_seconds = len(self.get_join_steps()) * join_seconds + control_count * control_seconds
        job_seconds = max(total_seconds / self.scheduler.budget.worker_count, join_seconds)
        return job_seconds + self._estimate_grad_cam_seconds()

    def _estimate_grad_cam_seconds(self) -> float:
        return self._explained_count * self.get_inference_milliseconds() / 1000


def _get_cost(result: StageFinished) -> float:
    return result.metadata["cost"]
